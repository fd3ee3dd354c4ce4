"""A graph as a function on NumPy arrays, for solvers that call it thousands of times."""

from collections.abc import Callable
from typing import Any

from backends.constants import constant_bytes
from backends.numpy.codegen import generate_function
from backends.numpy.plan import Plan
from backends.passes.optimise import optimised
from backends.passes.simplify import simplified
from tape.cache import Cache, graph_weight, shared_cache
from tape.ir.graph import Graph

_functions: Cache[Callable[..., list[Any]]] = shared_cache("functions that solvers call")


def evaluator(graph: Graph, outputs: tuple[int, ...] | None = None) -> Callable[..., list[Any]]:
    """From the graph's inputs to its outputs, or those of the given indices. The results must not be changed."""
    function = _functions.get((graph, outputs))
    if function is None:
        lean = optimised(simplified(graph.pruned(outputs=outputs)))
        weight = graph_weight(len(graph.nodes) + len(lean.nodes), constant_bytes(lean))
        function = _functions.put((graph, outputs), generate_function(lean, dict(Plan(lean).converters)), weight)
    return function
