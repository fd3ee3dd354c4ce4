"""One LU factorization for all the solves, inverses and log-determinants of a matrix and of its transpose."""

from collections import Counter
from collections.abc import Sequence

from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph, Node
from tape.ir.types import HALVES, Type
from tape.ops.arithmetic import CAST, CONJ, EQUAL
from tape.ops.creation import IOTA
from tape.ops.linalg import FACTORED_SLOGDET, INV, LU, SHARED_ORDER, SLOGDET, SOLVE
from tape.ops.shapes import RESHAPE, TRANSPOSE


def with_shared_factors(graph: Graph) -> Graph:
    uses = Counter([_source(graph.nodes, node[1]) for node in graph.body if _factors(node)])
    shared = {position for position, count in uses.items() if count > 1}
    if not shared:
        return graph
    sharer, moved = _Sharer(graph.nodes[: graph.arity]), list(range(graph.arity))
    for node in graph.body:
        add = sharer.add_factored if _factors(node) and _source(graph.nodes, node[1]) in shared else sharer.add
        moved.append(add((node[0], *map(moved.__getitem__, node[1:]))))
    return sharer.graph([moved[position] for position in graph.outputs]).pruned()


def _factors(node: Node) -> bool:
    """Whether a node factors one matrix, in that matrix's own dtype, and one large enough for that to take a while."""
    op = node[0]
    if op.schema not in (LU, INV, SLOGDET, SOLVE) or len(op.inputs) > 2:
        return False
    a = op.inputs[0]
    is_large = a.ndim == 2 and type(a.size) is int and a.shape[0] >= SHARED_ORDER
    return is_large and a.dtype == op.outputs[0].dtype and a.dtype not in HALVES


def _source(nodes: Sequence[Node], position: int) -> int:
    """The real matrix that this is the transpose of, or else this matrix."""
    op = nodes[position][0]
    return (
        nodes[position][1]
        if op.schema is TRANSPOSE and op.attrs["axes"] == (1, 0) and op.type.kind == "f"
        else position
    )


class _Sharer(Rewriter):
    __slots__ = ()

    def add_factored(self, node: Node) -> int:
        op, a = node[0], _source(self.nodes, node[1])
        if op.schema is LU:
            return self.add(node)
        factors = self.items(self.op(LU, a))
        if op.schema is SLOGDET:
            return self.op(FACTORED_SLOGDET, *factors)
        flipped = op.attrs.get("adjoint", False) != (a != node[1])
        if op.schema is SOLVE:
            return self.op(SOLVE, a, node[2], *factors, **op.attrs | {"adjoint": flipped})
        # LAPACK works in columns, so the transpose of the transpose's inverse is stored by rows, like other arrays.
        identity = self._transposed(self._identity(op.type))
        inverse = self._transposed(self.op(SOLVE, a, identity, *factors, **op.attrs | {"adjoint": not flipped}))
        return self.op(CONJ, inverse) if op.type.kind == "c" else inverse

    def _transposed(self, position: int) -> int:
        return self.op(TRANSPOSE, position, axes=(1, 0))

    def _identity(self, type_: Type) -> int:
        steps = self.op(IOTA, size=type_.shape[0])
        is_diagonal = self.op(EQUAL, self.op(RESHAPE, steps, shape=(type_.shape[0], 1)), steps)
        return self.op(CAST, is_diagonal, dtype=type_.dtype)
