"""Working out, once, what depends on no input: small arrays, and masks such as a triangle's or a slice's."""

from backends.numpy import QUIET, Plan
from tape.graph import Builder, Graph, extract
from tape.ops.arithmetic import NOT_EQUAL, WHERE
from tape.ops.creation import SIZE
from tape.ops.indexing import SLICE_UPDATE
from tape.ops.shapes import BROADCAST
from tape.schema import ITEM, signature
from tape.tracing import CONSTANT
from tape.types import HOST

SMALL_BYTES, MASK_BYTES = 1 << 10, 16 << 20  # of one array, and of all the masks of a program


def folded(graph: Graph) -> Graph:
    """The graph with those as constants. A stencil's gradient is half masks, and the ones that hide nothing go."""
    nodes = graph.nodes
    constant: dict[int, bool] = {}  # the nodes that depend on no input, and whether a slice went into each
    chosen, size = [], 0
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        if (
            all(p in constant for p in operands)
            and op.schema is not SIZE
            and not (op.effect or op.graphs or op.schema.user_defined or "line" in op.attrs)
        ):
            constant[position] = op.schema is SLICE_UPDATE or any(constant[p] for p in operands)
            if op.items or op.type.device != HOST:
                continue
            if (op.schema is NOT_EQUAL and constant[position]) or (op.type.kind == "b" and op.light and operands):
                size += op.nbytes
                chosen += [position] * (size <= MASK_BYTES)
            elif op.nbytes <= SMALL_BYTES and op.schema not in (CONSTANT, BROADCAST, ITEM):
                chosen.append(position)
    if not chosen:
        return graph
    arrays = dict(zip(chosen, QUIET.copy().run(Plan(extract(nodes, [], chosen, effects=False)), []), strict=True))
    builder, moved = Builder(nodes[: graph.arity]), list(range(graph.arity))
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        if position in arrays:
            moved.append(builder.add((signature(CONSTANT, (), type=op.type, data=arrays[position].tobytes()),)))
        elif (
            op.schema is WHERE
            and operands[0] in arrays
            and arrays[operands[0]].all()
            and op.inputs[1].dtype == op.type.dtype
        ):
            moved.append(builder.add((signature(BROADCAST, (op.inputs[1],), shape=op.type.shape), moved[operands[1]])))
        else:
            moved.append(builder.add((op, *map(moved.__getitem__, operands))))
    return builder.graph([moved[position] for position in graph.outputs]).pruned()
