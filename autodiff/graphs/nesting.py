"""The nesting of a graph's arguments and result, in JSON. A leaf is its index among the inputs or outputs."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from autodiff.containers.structure import FIXED, LEAF_NODE, MAPPING, Structure, flatten_any
from autodiff.graphs.fields import GraphFormatError, expect, members, shown

MAX_DEPTH = 32


def to_json(structure: Structure, leaves: Iterator[int] | None = None) -> Any:
    """Any container but a list or a dict becomes a tuple, since making a user's class would run code."""
    leaves = leaves or count()
    if structure.kind == LEAF_NODE:
        return next(leaves)
    if structure.kind == FIXED:
        return None
    children = [to_json(child, leaves) for child in structure.children]
    if structure.kind == MAPPING:
        if not all(type(key) in (str, int) for key in structure.keys):
            keys = shown(list(structure.keys))
            raise GraphFormatError(f"only dicts whose keys are strings or integers can be saved, not {keys}")
        return {"dict": list(map(list, zip(structure.keys, children, strict=True)))}
    return {"list": children} if structure.type is list else children


def _tree(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise GraphFormatError(f"containers are limited to a depth of {MAX_DEPTH}")
    if type(value) is list:
        return tuple(_tree(item, depth + 1) for item in value)
    if type(value) is not dict:
        return None if value is None else expect(value, int, "a leaf")
    if "dict" not in value:
        return list(_tree(expect(members(value, "a container", ["list"])["list"], list, "list"), depth))
    pairs = expect(members(value, "a container", ["dict"])["dict"], list, "dict")
    if not all(type(pair) is list and len(pair) == 2 and type(pair[0]) in (str, int) for pair in pairs):
        raise GraphFormatError("a dict must be an array of [key, value] pairs")
    return {key: _tree(item, depth + 1) for key, item in pairs}


def from_json(value: Any, leaves: int) -> tuple[list[int], Structure]:
    """The order in which the structure takes the leaves, and the structure."""
    order, structure = flatten_any(_tree(value, 0))
    if sorted(order) != list(range(leaves)):
        raise GraphFormatError(f"it must name each index below {leaves} once")
    return order, structure
