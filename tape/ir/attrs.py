"""Declaring an op's attrs: what each may hold in a graph file, and its default there.

Files depend on these declarations. Add to them, but never change one.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tape.ir.types import Type

REQUIRED: Any = inspect.Parameter.empty
MAX_ORDER = 64  # of a derivative or a power: kernels take that many steps

Holds = Literal[
    "any", "axis", "bool", "choice", "dtype", "graph", "integer", "nonzero", "padding", "size", "slice key", "text"
]


class Derived(NamedTuple):
    """A default that is computed from the op's input types and its earlier attrs."""

    text: str
    value: Callable[[Sequence[Type], dict[str, Any]], Any]


class Attr(NamedTuple):
    """One attr of an op, such as `Attr("axis", default=0)`.

    Attributes:
        holds: the kind of value. "any" is a number, a string, a dtype or a tuple of those, saved with a tag.
        many: it is a tuple of such values.
        unordered: that tuple is a set, and is kept sorted.
        low, high: the bounds of an integer.
        options: the strings that a choice may be.
    """

    holds: Holds
    default: Any = REQUIRED
    many: bool = False
    unordered: bool = False
    low: int = 0
    high: float = math.inf
    options: tuple[str, ...] = ()


LAST_AXIS = Derived("the last axis", lambda inputs, _: inputs[0].ndim - 1)
LAST_AXES = Derived("the last axis", lambda inputs, _: (inputs[0].ndim - 1,))
ALL_AXES = Derived("all axes", lambda inputs, _: tuple(range(inputs[0].ndim)))

AXIS, SIZE, SHAPE, GRAPH = Attr("axis"), Attr("size"), Attr("size", many=True), Attr("graph")
TRUE, FALSE = Attr("bool", True), Attr("bool", False)
