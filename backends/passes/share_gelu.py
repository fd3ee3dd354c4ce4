"""GELU and its slope from one evaluation of the normal distribution function, which is most of the work of each."""

from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph
from tape.ir.schema import Schema
from tape.ops.nn import GELU, GELU_SLOPE

GELU_AND_SLOPE = Schema("GeluAndSlope", lambda x: (x, x), listed=False)


def with_shared_gelu(graph: Graph) -> Graph:
    values, slopes = (
        {node[1] for node in graph.body if node[0].schema is schema and node[0].inputs[0] is node[0].type}
        for schema in (GELU, GELU_SLOPE)
    )
    if not (shared := values & slopes):
        return graph
    rewriter, moved = Rewriter(graph.nodes[: graph.arity]), list(range(graph.arity))
    for op, *operands in graph.body:
        if op.schema in (GELU, GELU_SLOPE) and operands[0] in shared:
            moved.append(rewriter.items(rewriter.op(GELU_AND_SLOPE, moved[operands[0]]))[op.schema is GELU_SLOPE])
        else:
            moved.append(rewriter.add((op, *map(moved.__getitem__, operands))))
    return rewriter.graph([moved[position] for position in graph.outputs]).pruned()
