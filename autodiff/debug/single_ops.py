"""One op by itself: as a graph to transform, and as a function of NumPy arrays."""

from functools import lru_cache
from typing import Any

from backends.numpy.plan import QUIET, Plan
from tape.ir.graph import Builder, Graph
from tape.ir.schema import Signature, input_node


def as_graph(signature: Signature) -> Graph:
    builder = Builder(list(map(input_node, signature.inputs)))
    result = builder.add((signature, *range(builder.arity)))
    return builder.graph([builder.add((item, result)) for item in signature.items or ()] or [result])


@lru_cache(256)
def _plan(signature: Signature) -> Plan:
    return Plan(as_graph(signature))


def computed(signature: Signature, *arrays: Any) -> Any:
    """The op's result, or a tuple of them."""
    results = QUIET.copy().run(_plan(signature), list(arrays))
    return results[0] if signature.items is None else tuple(results)
