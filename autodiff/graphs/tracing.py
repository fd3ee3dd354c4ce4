"""`ad.trace`: a function's graph, from specs that may leave sizes unknown."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import arrays
from autodiff.containers.structure import Structure, flatten_any
from autodiff.containers.trees import flatten
from autodiff.graphs.contents import Contents
from autodiff.graphs.graph import Graph
from autodiff.graphs.listing import constant_name, distinct_names
from autodiff.graphs.rewriting import specialised, tidied
from autodiff.graphs.shapes import Shapes
from autodiff.graphs.specs import TensorSpec
from tape import ops
from tape.errors import TraceError
from tape.ir import symbolic_sizes
from tape.ir.symbolic_sizes import unknown_sizes
from tape.recorder import tracing
from tape.recorder.tensor import Tensor


def trace(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The Graph of `f(*args)`, where each leaf of `args` is a `TensorSpec` or an example value.

    `f` runs on placeholders, and gets keyword arguments as they are. Sizes given as None are independent, unless an op
    needs two to be equal: `f` then runs again, and calls of the graph check it.

    Given an array in place of a function, this is NumPy's `trace(x, offset=0, axis1=0, axis2=1, dtype=None)`.
    """
    if not callable(f):
        return arrays.trace(f, *args, **kwargs)
    leaves, structure = flatten_any(args)
    shapes = Shapes(leaves)
    while True:
        assumed = shapes.assumed()
        try:
            with unknown_sizes():
                contents = _traced(lambda *given: f(*given, **kwargs), shapes, structure, _names(f, args))
        except (ValueError, TypeError, IndexError, AssertionError, TraceError) as error:
            if shapes.assumed() == assumed and not shapes.learn(symbolic_sizes.tracing.unequal, error):
                raise
        else:
            if shapes.assumed() != assumed:  # formulas made before an assumption may now be simpler
                contents = contents._replace(graph=specialised(contents.graph, {}))
            return Graph(contents)


def _names(f: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """A name for each leaf: its spec's, or its parameter's followed by its path."""
    try:
        parameters = inspect.signature(f).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    names += [f"x{index}" for index in range(len(names), len(args))]
    return [
        (isinstance(leaf, TensorSpec) and leaf.name) or name + path.replace("['", ".").replace("']", "")
        for name, arg in zip(names, args, strict=False)
        for leaves, structure in [flatten_any(arg)]
        for leaf, path in zip(leaves, structure.paths(), strict=True)
    ]


def _traced(f: Callable[..., Any], shapes: Shapes, structure: Structure, names: list[str]) -> Contents:
    nestings = []

    def flat(*placeholders: Tensor) -> list[Tensor]:
        results, nesting = flatten(f(*structure.unflatten(placeholders)), "the function's result")
        nestings.append(nesting)
        return [ops.cast(x, x.dtype) for x in results]

    graph, captured, assigned, log = tracing.trace(flat, shapes.types, "ad.trace", intercepted=True).with_literals()
    places = {id(x): index for index, x in enumerate(captured)}
    updated = [places[id(x)] for x in assigned]
    # A plain tensor keeps the value that it has now. A Variable is read on each call.
    constants = [Tensor(x._value) if not x._is_state and i not in updated else x for i, x in enumerate(captured)]
    names = distinct_names([*names, *map(constant_name, captured)])
    replaced = [places[key] for key in log.replaced & places.keys()]
    return Contents(tidied(graph), structure, nestings[0], names, constants, updated, shapes.symbols, replaced=replaced)
