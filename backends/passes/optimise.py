"""The passes that a graph gets once it has come back often enough, on either backend."""

from backends.passes.algebra import with_simpler_algebra
from backends.passes.constant_folding import folded
from backends.passes.merge_products import with_merged_products
from backends.passes.share_factors import with_shared_factors
from backends.passes.share_slopes import with_shared_slopes
from backends.passes.stacks import with_stacks
from tape.ir.graph import Graph


def optimised(graph: Graph) -> Graph:
    """An equivalent graph with the same inputs, and less work. Results change by rounding at most."""
    graph = with_simpler_algebra(folded(with_shared_factors(graph)))
    return with_stacks(with_merged_products(with_shared_slopes(graph)))
