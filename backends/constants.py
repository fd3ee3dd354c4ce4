"""Questions about the constants in a graph."""

from collections.abc import Sequence

from tape.ir.graph import Graph, Node
from tape.ops.shapes import BROADCAST
from tape.recorder.tracing import CONSTANT


def is_zeros(nodes: Sequence[Node], position: int) -> bool:
    """Whether a node is a constant, or a broadcast of one, whose every element is +0."""
    node = nodes[position]
    if node[0].schema is BROADCAST:
        node = nodes[node[1]]
    return node[0].schema is CONSTANT and not any(node[0].attrs["data"])


def constant_bytes(graph: Graph) -> int:
    """The size of the arrays that a graph holds, in its loops and branches too."""
    return sum(op.nbytes for op in set(graph.signatures()) if op.schema is CONSTANT)
