"""Loops and branches that carry whole Taylor series along. Differentiating their tangents would double them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from tape import ops
from tape.ir.graph import Builder, Graph
from tape.ir.schema import Signature
from tape.ops.control import COND, SCAN, WHILE, cond, scan
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

Series = Sequence[Any]  # a Tensor, then its derivatives. One that is None, or is left off the end, is zero.
Expand = Callable[[Graph, Sequence[Series]], list[Series]]


def _present(inputs: Iterable[Series]) -> list[Tensor]:
    return [x for x in chain.from_iterable(inputs) if x is not None]


def filled(series: Series) -> Series:
    """Zeros in place of None. Integers and booleans have no derivatives."""
    if not series[0].type.inexact:
        return series[:1]
    return [ops.zeros_like(series[0]) if x is None else x for x in series]


def _lifted(graph: Graph, inputs: Sequence[Series], expand: Expand) -> tuple[Graph, list[Tensor]]:
    """A graph from the entries present in the inputs' series, and the tensors returned, to its outputs' series."""

    def whole(*arguments: Tensor) -> list[Tensor]:
        rest = iter(arguments)
        series = [[None if x is None else next(rest) for x in each] for each in inputs]
        return _present(map(filled, expand(graph.without_effects(), series)))

    types = [type_ for type_, each in zip(graph.input_types, inputs, strict=True) for _ in _present([each])]
    traced = trace(whole, types).with_literals()
    return traced.graph, traced.captured


def _scan(signature: Signature, inputs: list[Series], expand: Expand) -> Sequence[Tensor]:
    attrs = signature.attrs
    count, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
    inputs[:count] = map(filled, inputs[:count])
    body, captured = _lifted(attrs["body"], inputs, expand)
    carries, sliced, fixed = map(_present, (inputs[:count], inputs[count:end], inputs[end:]))
    return scan(body, carries, sliced, fixed + captured, attrs["length"], attrs["reverse"])


def _cond(signature: Signature, inputs: list[Series], expand: Expand) -> Sequence[Tensor]:
    sides = [_lifted(signature.attrs[name], inputs[1:], expand) for name in ("if_true", "if_false")]
    return cond(inputs[0][0], sides, _present(inputs[1:]))


def _while(signature: Signature, inputs: list[Series], expand: Expand) -> Sequence[Tensor]:
    count = len(signature.outputs)
    inputs[:count] = map(filled, inputs[:count])
    body, captured = _lifted(signature.attrs["body"], inputs, expand)
    builder = Builder(body.nodes[: body.arity])
    places = [len(_present(inputs[:index])) for index in range(len(inputs))]
    keep_going = builder.graph(signature.attrs["keep_going"].without_effects().emit(builder, places))
    return apply(WHILE, *_present(inputs), *captured, keep_going=keep_going, body=body)


# Each gives the entries of its results' series, one after the other.
LOOPS = {SCAN: _scan, COND: _cond, WHILE: _while}
