"""An op and its slope from one kernel, where they have most of their work in common."""

from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph
from tape.ir.schema import Schema
from tape.ir.types import Type
from tape.ops.nn import GELU, GELU_SLOPE, SPARSE_CROSS_ENTROPY, SPARSE_CROSS_ENTROPY_SLOPE


def _both(value: Schema, slope: Schema) -> Schema:
    def infer(*types: Type) -> tuple[Type, Type]:
        return value.infer(*types), slope.infer(*types)

    return Schema(f"{value.name}AndSlope", infer, operands=value.operands, listed=False)


GELU_AND_SLOPE = _both(GELU, GELU_SLOPE)
CROSS_ENTROPY_AND_SLOPE = _both(SPARSE_CROSS_ENTROPY, SPARSE_CROSS_ENTROPY_SLOPE)
_RESULTS = {
    GELU: (GELU_AND_SLOPE, 0),
    GELU_SLOPE: (GELU_AND_SLOPE, 1),
    SPARSE_CROSS_ENTROPY: (CROSS_ENTROPY_AND_SLOPE, 0),
    SPARSE_CROSS_ENTROPY_SLOPE: (CROSS_ENTROPY_AND_SLOPE, 1),
}


def with_shared_slopes(graph: Graph) -> Graph:
    found = {(*_RESULTS[node[0].schema], *node[1:]) for node in graph.body if node[0].schema in _RESULTS}
    if not (shared := {(both, *rest) for both, index, *rest in found if index and (both, 0, *rest) in found}):
        return graph
    rewriter, moved = Rewriter(graph.nodes[: graph.arity]), list(range(graph.arity))
    for op, *operands in graph.body:
        both, index = _RESULTS.get(op.schema, (None, 0))
        if both is not None and (both, *operands) in shared and op.type.dtype == op.inputs[0].dtype:
            moved.append(rewriter.items(rewriter.op(both, *map(moved.__getitem__, operands)))[index])
        else:
            moved.append(rewriter.add((op, *map(moved.__getitem__, operands))))
    return rewriter.graph([moved[position] for position in graph.outputs]).pruned()
