"""Constant folding, for small arrays and for masks such as a triangle's or a slice's."""

import numpy as np

from backends.numpy.plan import QUIET, Plan
from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph, extract
from tape.ir.schema import ITEM, signature
from tape.ir.symbolic_sizes import holds_unknown
from tape.ir.types import HOST, Type
from tape.ops.arithmetic import NOT_EQUAL, WHERE
from tape.ops.creation import SIZE
from tape.ops.indexing import SLICE_UPDATE
from tape.ops.shapes import BROADCAST
from tape.recorder.tracing import CONSTANT

SMALL_BYTES, MASK_BYTES = 1 << 10, 16 << 20  # of one array, and of all the masks of a program
COMPACTED_BYTES = 1 << 16  # a larger mask that repeats along an axis is kept once, and broadcast


def folded(graph: Graph) -> Graph:
    """The graph with those computed now. A `where` whose mask turns out to be all true is dropped."""
    nodes = graph.nodes
    constant: dict[int, bool] = {}  # the nodes that depend on no input, and whether a slice went into each
    chosen, size = [], 0
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        if (
            all(p in constant for p in operands)
            and not holds_unknown((*op.attrs.values(), *[type_.shape for type_ in op.outputs]))
            and op.schema is not SIZE
            and not (op.effect or op.graphs or op.schema.user_defined or op.can_fail)
        ):
            constant[position] = op.schema is SLICE_UPDATE or any(constant[p] for p in operands)
            if op.items or op.type.device != HOST:
                continue
            if (op.schema is NOT_EQUAL and constant[position]) or (
                op.type.kind == "b" and op.light and op.nbytes <= 1 << 18 and operands
            ):
                size += op.nbytes
                chosen += [position] * (size <= MASK_BYTES)
            elif op.nbytes <= SMALL_BYTES and op.schema not in (CONSTANT, BROADCAST, ITEM):
                chosen.append(position)
    if not chosen:
        return graph
    arrays = dict(zip(chosen, QUIET.copy().run(Plan(extract(nodes, [], chosen, effects=False)), []), strict=True))
    rewriter, moved = Rewriter(nodes[: graph.arity]), list(range(graph.arity))
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        if position in arrays:
            moved.append(_constant(rewriter, arrays[position], op.type))
        elif (
            op.schema is WHERE
            and operands[0] in arrays
            and arrays[operands[0]].all()
            and op.inputs[1].dtype == op.type.dtype
        ):
            moved.append(rewriter.add((signature(BROADCAST, (op.inputs[1],), shape=op.type.shape), moved[operands[1]])))
        else:
            moved.append(rewriter.add((op, *map(moved.__getitem__, operands))))
    return rewriter.graph([moved[position] for position in graph.outputs]).pruned()


def _constant(rewriter: Rewriter, array: np.ndarray, type_: Type) -> int:
    if array.nbytes > COMPACTED_BYTES:
        for axis in range(array.ndim):
            first = array.take([0], axis)
            array = first if (array == first).all() else array
    stored = type_ if array.shape == type_.shape else type_.with_shape(array.shape)
    return rewriter.shaped(BROADCAST, rewriter.op(CONSTANT, type=stored, data=array.tobytes()), type_.shape)
