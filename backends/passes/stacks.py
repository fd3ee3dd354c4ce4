"""`stack` and its gradient as fewer, more regular ops.

`stack` records a Reshape for each part and a Concat, and its gradient a Slice and a Reshape for each part. Here the
first becomes one Stack, and each pair of the second becomes a read by index, which rerolling can see through.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.passes.rewriter import Rewriter
from backends.registry import Array, kernel
from tape.ir.graph import Graph, Node
from tape.ir.schema import Schema, Signature
from tape.ir.types import Shape
from tape.ops.indexing import INDEX, SLICE
from tape.ops.shapes import CONCAT, RESHAPE, TRANSPOSE

MIN_PARTS = 8

STACK = Schema("Stack", lambda *rows: rows[0].with_shape((len(rows), *rows[0].shape)), kind="movement", listed=False)


@kernel(STACK)
def _stack(xp: Any, *parts: Array) -> Array:
    return np.array(parts) if xp is np else xp.stack(parts)


def with_stacks(graph: Graph) -> Graph:
    if not any(node[0].schema is CONCAT and len(node) > MIN_PARTS for node in graph.body):
        return graph
    return _Stacker(graph.nodes[: graph.arity]).rewrite(graph)


def row_key(shape: Shape, axis: int = 0) -> tuple[Any, ...]:
    """The key of a Slice that takes one index along an axis."""
    return tuple(INDEX if a == axis else (0, size, 1) for a, size in enumerate(shape))


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _row_taken(op: Signature) -> tuple[int, int] | None:
    """The axis and the index, if this Slice is `x[i : i + 1]` along one long axis."""
    (x, *starts), key = op.inputs, op.attrs["key"]
    if starts or len(key) != x.ndim or None in key:
        return None
    partial = [axis for axis, entry in enumerate(key) if entry != (0, x.shape[axis], 1)]
    if len(partial) != 1 or key[partial[0]][1] != 1 or type(x.size) is not int or x.shape[partial[0]] < MIN_PARTS:
        return None
    return partial[0], key[partial[0]][0]


class _Stacker(Rewriter):
    __slots__ = ("rows",)

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs)
        self.rows: dict[int, tuple[int, int]] = {}  # for a Slice of one row: its axis, and its index as a node

    def add(self, node: Node) -> int:
        op, *operands = node
        if op.schema is CONCAT and len(operands) >= MIN_PARTS and (stacked := self._stacked(op, operands)) is not None:
            return stacked
        if op.schema is RESHAPE and operands[0] in self.rows:
            (axis, index), x = self.rows[operands[0]], self.nodes[operands[0]][1]
            if op.type.shape == _without(self.type(x).shape, axis):
                return self.op(SLICE, x, index, key=row_key(self.type(x).shape, axis))
        position = super().add(node)
        if op.schema is SLICE and (row := _row_taken(op)):
            # The index is made here, since among a loop's steps it would make each differ from the last.
            self.rows[position] = row[0], self.integers(row[1])
        return position

    def _stacked(self, op: Signature, operands: list[int]) -> int | None:
        axis, parts = op.attrs["axis"], [self.operand_of(RESHAPE, position) for position in operands]
        part = op.type.with_shape(_without(op.type.shape, axis))
        if op.type.shape[axis] != len(parts) or any(p is None or self.type(p) is not part for p in parts):
            return None
        stack = self.op(STACK, *parts)  # type: ignore[arg-type]
        return (
            self.op(TRANSPOSE, stack, axes=(*range(1, axis + 1), 0, *range(axis + 1, op.type.ndim))) if axis else stack
        )
