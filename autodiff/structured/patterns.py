"""The sparsity pattern of a graph: which elements of its first inputs each element of its outputs can depend on.

The only values that shape a pattern are indices and masks that do not come from the point of differentiation.
The inputs that were read for them are reported, so that a pattern is used again only while they stay the same.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from autodiff.debug.single_ops import computed
from autodiff.structured.couplings import through
from autodiff.structured.dependence import Sets, TooDense, as_matrix, on_one_table, singletons, union
from tape.ir.graph import Graph
from tape.ir.schema import ITEM, Signature
from tape.ops.arithmetic import WHERE
from tape.ops.control import COND, SCAN, WHILE
from tape.recorder.tensor import Tensor


class _Fixed:
    """A value that the point does not affect, computed only if an op needs it as an index or mask."""

    __slots__ = ("compute", "from_floats", "operands", "value")

    def __init__(self, compute: Callable[..., Any], operands: Sequence[Any], from_floats: bool = False) -> None:
        self.compute, self.operands = compute, operands
        self.from_floats: bool = from_floats or any(operand.from_floats for operand in operands)
        self.value: Any = None

    def get(self) -> np.ndarray | None:
        stack = [self]
        while stack:
            top = stack[-1]
            if waiting := [operand for operand in top.operands if operand.value is None]:
                stack += waiting
            elif stack.pop().value is None:
                try:
                    top.value = top.compute(*[operand.value for operand in top.operands])
                except IndexError:  # in a branch that is not taken
                    return None
        return np.asarray(self.value)


class _Flow(NamedTuple):
    """What is known of a value: the unknowns that it depends on, or how to compute it, or neither."""

    sets: Sets | None = None
    fixed: _Fixed | None = None


def _derived(compute: Callable[..., Any], operands: Sequence[_Flow]) -> _Fixed | None:
    return _Fixed(compute, [x.fixed for x in operands]) if all(x.fixed for x in operands) else None


def pattern(graph: Graph, operands: Sequence[Tensor], moving: Collection[int]) -> tuple[sparse.csr_array, list[int]]:
    """A boolean matrix from the inputs before `operands` to the outputs, and which operands were read for it.

    The operands at `moving` are never read.
    """
    read: list[int] = []

    def value(index: int) -> np.ndarray:
        read.append(index)
        return operands[index]._array()

    *unknowns, nothing = singletons([*[t.shape for t in graph.input_types[: graph.arity - len(operands)]], (0,)])
    flows = [_Flow(sets) for sets in unknowns]
    for index, x in enumerate(operands):
        flows.append(_Flow(None, None if index in moving else _Fixed(partial(value, index), (), x.type.inexact)))
    results = zip(_follow(graph, flows), graph.output_types, strict=True)
    parts = [flow.sets or nothing.with_ids(np.zeros(type_.shape, np.int64)) for flow, type_ in results]
    return as_matrix([*parts, nothing]), sorted(read)


def _follow(graph: Graph, inputs: Sequence[_Flow]) -> list[_Flow]:
    last_use = {operand: position for position, node in enumerate(graph.nodes) for operand in node[1:]}
    last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    flows: list[Any] = list(inputs)
    for position, (signature, *operands) in enumerate(graph.nodes[graph.arity :], graph.arity):
        given = [flows[operand] for operand in operands]
        if signature.schema is ITEM:
            flows.append(given[0][signature.attrs["index"]])
        else:
            results = _step(signature, given)
            flows.append(results[0] if signature.items is None else results)
        for operand in operands:
            if last_use[operand] == position:
                flows[operand] = None
    return [flows[position] for position in graph.outputs]


def _step(signature: Signature, given: list[_Flow]) -> list[_Flow]:
    if fixed := _derived(partial(computed, signature), given):
        if signature.items is None:
            return [_Flow(None, fixed)]
        return [_Flow(None, _Fixed(partial(_pick, index), [fixed])) for index in range(len(signature.items))]
    depends = any(flow.sets for flow in given)
    # A loop that does not depend on the unknowns may still count its steps, for a later one to index with.
    if signature.schema in _LOOPS and (depends or not all(type_.inexact for type_ in signature.outputs)):
        return _LOOPS[signature.schema](signature, given)
    if not depends:
        return [_Flow()] * len(signature.outputs)

    def look(index: int) -> np.ndarray | None:
        fixed = given[index].fixed
        # A mask such as `t > 1` would ask for a new pattern at every `t`, and the union of its sides is still sparse.
        return None if fixed is None or (signature.schema is WHERE and fixed.from_floats) else fixed.get()

    try:
        return [_Flow(sets) for sets in through(signature, [flow.sets for flow in given], look)]
    except TooDense as error:
        error.args = (*error.args, signature)
        raise


def _pick(index: int, value: Any) -> Any:
    return value[index] if isinstance(value, tuple) else value[index, ...]


def _stacked(steps: Sequence[_Flow], shape: tuple[int, ...]) -> _Flow:
    parts = on_one_table([flow.sets for flow in steps if flow.sets])
    if not parts:
        return _Flow(None, _derived(lambda *values: np.stack(values), steps) if steps else None)
    ids = np.zeros(shape, np.int64)
    ids[[flow.sets is not None for flow in steps]] = [part.ids for part in parts]
    return _Flow(parts[0].with_ids(ids))


def _scan(signature: Signature, given: list[_Flow]) -> list[_Flow]:
    attrs = signature.attrs
    count, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
    carries, steps = given[:count], {}
    for step in range(attrs["length"])[:: -1 if attrs["reverse"] else 1]:
        slices = [
            _Flow(x.sets and x.sets.with_ids(x.sets.ids[step]), _derived(partial(_pick, step), [x]))
            for x in given[count:end]
        ]
        results = _follow(attrs["body"], [*carries, *slices, *given[end:]])
        carries, steps[step] = results[:count], results[count:]
    outputs = enumerate(signature.outputs[count:])
    return [*carries, *[_stacked([steps[step][i] for step in sorted(steps)], type_.shape) for i, type_ in outputs]]


def _either(signature: Signature, *sides: Sequence[_Flow]) -> list[_Flow]:
    pairs = zip(signature.outputs, *sides, strict=True)
    return [_Flow(union([flow.sets for flow in flows], type_.shape)) for type_, *flows in pairs]


def _cond(signature: Signature, given: list[_Flow]) -> list[_Flow]:
    return _either(signature, *[_follow(branch, given[1:]) for branch in signature.graphs])


def _while(signature: Signature, given: list[_Flow]) -> list[_Flow]:
    """The number of steps depends on values, so take as many as still add something."""
    count = len(signature.outputs)
    carries, sizes = [_Flow(flow.sets) for flow in given[:count]], None
    while sizes != (sizes := [flow.sets.entries() if flow.sets else 0 for flow in carries]):
        carries = _either(signature, carries, _follow(signature.attrs["body"], [*carries, *given[count:]]))
    return carries


_LOOPS = {SCAN: _scan, COND: _cond, WHILE: _while}
