"""A stencil's gradient as a stencil, for XLA on a CPU.

The gradient of `u[2:] + u[:-2]` adds one array into another at several offsets. XLA would pad it for each, inside a
loop that then does not vectorise. Here it is padded once, and each term is a slice of that.
"""

from collections import Counter
from typing import Any

import numpy as np

from backends.passes.rewriter import Rewriter
from backends.registry import Array, barrier, kernel
from tape.ir.graph import Graph, Node
from tape.ir.schema import Schema, Signature
from tape.ir.types import Shape
from tape.ops.arithmetic import ADD
from tape.ops.indexing import SLICE, SLICE_UPDATE

MIN_BYTES = 1 << 15
MAX_GROWTH = 1.25  # of the array that is written, over the values

# Zeros on both sides of each axis. It is fused with nothing, since that would keep the other ops from vectorising.
PAD = Schema(
    "Pad",
    lambda x, *, margins: x.with_shape(tuple(size + 2 * margin for size, margin in zip(x.shape, margins, strict=True))),
    listed=False,
)


@kernel(PAD, halves=True)
def _pad(xp: Any, x: Array, *, margins: Shape) -> Array:
    widths = [(margin, margin) for margin in margins]
    return np.pad(x, widths) if xp is np else barrier(xp.pad(barrier(x), widths))


def with_shifted_reads(graph: Graph) -> Graph:
    """It pays only for the terms of a sum in which one array comes at several offsets. They are told by their shape."""
    uses = Counter([node[2] for node in graph.body if _adds_shifted(node[0])])
    shapes = {graph.nodes[position][0].type.shape for position, count in uses.items() if count > 1}
    return _Shifter(graph, shapes).rewrite(graph) if shapes else graph


def _adds_shifted(op: Signature) -> bool:
    """Whether an op adds values to nearly all of a large array, at a fixed offset."""
    if op.schema is not SLICE_UPDATE or not op.attrs["add"] or len(op.inputs) > 2:
        return False
    (x, values), key = op.inputs, op.attrs["key"]
    is_box = all(entry is not None and entry[2] == 1 for entry in key) and values.dtype == x.dtype
    return is_box and x.inexact and MIN_BYTES <= values.nbytes < x.nbytes <= MAX_GROWTH * values.nbytes


class _Shifter(Rewriter):
    __slots__ = ("shapes",)

    def __init__(self, graph: Graph, shapes: set[Shape]) -> None:
        super().__init__(graph.nodes[: graph.arity])
        self.shapes = shapes

    def add(self, node: Node) -> int:
        if not _adds_shifted(node[0]) or node[0].inputs[1].shape not in self.shapes:
            return super().add(node)
        op, x, values = node
        key, shape = op.attrs["key"], op.type.shape
        margins = [size - length for size, (_, length, _) in zip(shape, key, strict=True)]
        padded = self.op(PAD, values, margins=tuple(margins))
        shifted = tuple((m - start, size, 1) for m, size, (start, _, _) in zip(margins, shape, key, strict=True))
        return self.op(ADD, x, self.op(SLICE, padded, key=shifted))
