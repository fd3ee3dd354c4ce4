"""Merging a short last axis, such as an image's colours, into the one before it, for XLA on a CPU.

A fused loop over slices of `[height, width, 3]` does not vectorise, and one over `[height, 3 * width]` does.
"""

from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph, Node
from tape.ir.schema import Signature
from tape.ir.types import Shape
from tape.ops.control import AFTER
from tape.ops.indexing import SLICE, SLICE_UPDATE
from tape.ops.shapes import RESHAPE

SHORT, MIN_BYTES = 8, 1 << 15


def with_merged_axes(graph: Graph) -> Graph:
    """Only arrays like those that are sliced are reshaped: elsewhere, a broadcast would need a division by element."""
    kinds = {_kind(node[0].inputs[0].shape) for node in graph.body if _is_mergeable_slice(node[0])}
    return _Merger(graph, kinds).rewrite(graph) if kinds else graph


def _kind(shape: Shape) -> tuple[int, Shape]:
    return len(shape), shape[-1:]


def _merged(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-2] * shape[-1])


def _is_mergeable_slice(op: Signature) -> bool:
    """Whether an op reads or writes a large fixed box that has all of a short last axis, and part of the one before."""
    if op.schema not in (SLICE, SLICE_UPDATE) or len(op.inputs) != 1 + op.schema.writes or op.inputs[0].ndim < 2:
        return False
    key, (*_, width, last) = op.attrs["key"], op.inputs[0].shape
    if None in key or key[-1] != (0, last, 1) or key[-2][2] != 1:
        return False
    return last < SHORT <= key[-2][1] < width and min(op.nbytes, op.inputs[-1].nbytes) >= MIN_BYTES


class _Merger(Rewriter):
    __slots__ = ("kinds", "merged")

    def __init__(self, graph: Graph, kinds: set[tuple[int, Shape]]) -> None:
        super().__init__(graph.nodes[: graph.arity])
        self.kinds = kinds
        self.merged: dict[int, int] = {}  # from a result in its own shape to the same with the axes merged

    def add(self, node: Node) -> int:
        op, *operands = node
        if _is_mergeable_slice(op):
            *others, (start, length, _), (_, last, _) = op.attrs["key"]
            attrs = op.attrs | {"key": (*others, (start * last, length * last, 1))}
        elif self._is_mergeable_elementwise(op):
            attrs = op.attrs
        else:
            return super().add(node)
        merged = self.op(op.schema, *map(self._operand, operands), **attrs)
        # After is a barrier. Without it, the loop would have the shape of the Reshape that it is fused with.
        position = self.op(RESHAPE, self.op(AFTER, merged), shape=op.type.shape)
        self.merged[position] = merged
        return position

    def _is_mergeable_elementwise(self, op: Signature) -> bool:
        if op.schema.kind != "elementwise" or op.items or op.schema.user_defined or op.nbytes < MIN_BYTES:
            return False
        shape = op.type.shape
        return _kind(shape) in self.kinds and all(type_.shape == shape or type_.size == 1 for type_ in op.inputs)

    def _operand(self, position: int) -> int:
        if position in self.merged:
            return self.merged[position]
        type_ = self.type(position)
        return self.shaped(RESHAPE, position, () if type_.size == 1 else _merged(type_.shape))
