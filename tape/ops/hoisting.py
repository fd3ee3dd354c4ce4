"""Hoisting: taking out of a graph the work that stays the same from one run to the next."""

from tape.ir.graph import Graph, extract, needed
from tape.ir.schema import input_node
from tape.ops.shapes import BROADCAST


def hoisted(graph: Graph, changing: int) -> tuple[Graph, Graph]:
    """What a graph computes without its first `changing` inputs, and the rest as a graph of those and these results."""
    nodes, inside, outside = graph.nodes, set(range(changing)), set(range(changing, graph.arity))
    for position, (signature, *operands) in enumerate(nodes[graph.arity :], graph.arity):
        if not inside.isdisjoint(operands):
            inside.add(position)
        elif operands and signature.items is None and signature.schema is not BROADCAST:  # those cost nothing inside
            outside.add(position)
    severed = [input_node(node[0].type) if position in outside else node for position, node in enumerate(nodes)]
    border = sorted(needed(severed, graph.outputs) & outside)
    before = extract(nodes, range(changing, graph.arity), border)
    return before, extract(severed, [*range(changing), *border], graph.outputs)
