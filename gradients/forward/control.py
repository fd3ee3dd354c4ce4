"""Forward mode of any order through loops and branches: the same op, carrying derivatives beside its values.

Transposing their gradient rules, as is done for other ops, would store every step.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

from gradients.activity import over_steps, varied_outputs
from tape import ops
from tape.ir.graph import Builder, Graph
from tape.ir.schema import Signature
from tape.ops.control import COND, SCAN, WHILE, cond, scan
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

# A Tensor, then its derivatives in order: for `jvp`, just its tangent. One that is None, or left off the end, is zero.
Series = Sequence[Any]
Expand = Callable[[Graph, Sequence[Series]], Sequence[Series]]  # from the series of a graph's inputs to its outputs'


def filled(series: Series) -> Series:
    """Zeros in place of None. Integers and booleans have no derivatives."""
    if not series[0].type.inexact:
        return series[:1]
    return [ops.zeros_like(series[0]) if x is None else x for x in series]


def through_control_flow(signature: Signature, inputs: Sequence[Series], expand: Expand) -> list[Series]:
    """The series of the results of a Scan, If or While. All the series have one length."""
    attrs, length = signature.attrs, len(inputs[0])
    varied = [any(x is not None for x in series[1:]) for series in inputs]
    results: Sequence[Tensor]
    if signature.schema is COND:
        branches = attrs["if_true"], attrs["if_false"]
        wanted = list(map(any, zip(*[varied_outputs(branch, varied[1:]) for branch in branches], strict=True)))
        sides = [_lifted(branch, inputs[1:], wanted, expand) for branch in branches]
        results = cond(inputs[0][0], sides, _entries(inputs[1:]))
    else:
        count = attrs["carries"] if signature.schema is SCAN else len(signature.outputs)
        varied = over_steps(varied_outputs, attrs["body"], varied, count)
        wanted = varied[:count] + varied_outputs(attrs["body"], varied)[count:]
        # A carry that gets derivatives in a later step starts with zeros.
        inputs = [filled(series) if index < count and varied[index] else series for index, series in enumerate(inputs)]
        loop = _scan if signature.schema is SCAN else _while
        results = loop(signature, inputs, *_lifted(attrs["body"], inputs, wanted, expand))
    rest = iter(results)
    return [[next(rest) if flag or not k else None for k in range(length)] for flag in wanted]


def _entries(inputs: Iterable[Series]) -> list[Tensor]:
    return [x for x in chain.from_iterable(inputs) if x is not None]


def _lifted(
    graph: Graph, inputs: Sequence[Series], wanted: Sequence[bool], expand: Expand
) -> tuple[Graph, list[Tensor]]:
    """A graph from the entries of the inputs' series to the outputs, each wanted one followed by its derivatives.

    Its last inputs are the tensors returned with it, which users' rules have brought in.
    """

    def whole(*arguments: Tensor) -> list[Tensor]:
        rest = iter(arguments)
        outputs = expand(graph.without_effects(), [[x if x is None else next(rest) for x in each] for each in inputs])
        return _entries([filled(each) if flag else each[:1] for each, flag in zip(outputs, wanted, strict=True)])

    types = [type_ for type_, each in zip(graph.input_types, inputs, strict=True) for _ in _entries([each])]
    traced = trace(whole, types).with_literals()
    return traced.graph, traced.captured


def _scan(signature: Signature, inputs: Sequence[Series], body: Graph, captured: list[Tensor]) -> Sequence[Tensor]:
    attrs = signature.attrs
    count, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
    carries, sliced, fixed = map(_entries, (inputs[:count], inputs[count:end], inputs[end:]))
    return scan(body, carries, sliced, fixed + captured, attrs["length"], attrs["reverse"])


def _while(signature: Signature, inputs: Sequence[Series], body: Graph, captured: list[Tensor]) -> Sequence[Tensor]:
    builder = Builder(body.nodes[: body.arity])
    values = list(accumulate([len(_entries([each])) for each in inputs], initial=0))[:-1]
    keep_going = builder.graph(signature.attrs["keep_going"].without_effects().emit(builder, values))
    return apply(WHILE, *_entries(inputs), *captured, keep_going=keep_going, body=body)
