"""Taking a sparse Jacobian by the values that a function gathers from its unknowns, in place of the unknowns.

In bundle adjustment a camera is in thousands of residuals, so rows cannot share a colour and reverse mode is no use.
But each residual reads copies of its own, and the Jacobian by those has small blocks and the same entries.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from autodiff.structured.patterns import pattern
from autodiff.structured.products import Problem
from gradients.activity import active_nodes
from tape.ir.graph import Graph, extract
from tape.ir.schema import input_node
from tape.ops.indexing import GATHER, SLICE
from tape.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from tape.recorder.record import IDENTITY
from tape.recorder.tensor import Tensor

_COPIES = (BROADCAST, GATHER, IDENTITY, RESHAPE, SLICE, TRANSPOSE)


def after_gathers(problem: Problem) -> tuple[Graph, Problem] | None:
    """The graph of what is gathered, and the problem whose first unknowns are that. None if nothing is."""
    graph, copies = problem.graph, set(range(problem.unknowns))
    active = active_nodes(graph, [index in copies for index in range(graph.arity)])
    gathered = []
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        if position in active and op.schema in _COPIES and operands[0] in copies:
            if op.schema is GATHER:
                gathered.append(position)
            else:
                copies.add(position)
    if not gathered:
        return None
    severed = [input_node(node[0].type) if p in gathered else node for p, node in enumerate(graph.nodes)]
    rest = extract(severed, [*gathered, *range(graph.arity)], graph.outputs)
    return extract(graph.nodes, range(graph.arity), gathered), Problem(rest, len(gathered) + problem.unknowns, 1)


def entry_order(
    whole: sparse.csr_array, part: sparse.csr_array, gathers: Graph, arguments: Sequence[Tensor], unknowns: int
) -> np.ndarray | None:
    """For each entry of the `whole` pattern, which of the second problem's it is. None if some are sums of several."""
    copied = pattern(gathers, arguments[unknowns:], ())[0]
    if part.nnz != whole.nnz or (np.diff(copied.indptr) != 1).any():
        return None
    columns = np.append(copied.indices, np.arange(whole.shape[1]))[part.indices]
    moved = sparse.csr_array((np.arange(part.nnz), columns, part.indptr), whole.shape)
    moved.sort_indices()
    is_same = np.array_equal(moved.indices, whole.indices) and np.array_equal(moved.indptr, whole.indptr)
    return moved.data if is_same else None
