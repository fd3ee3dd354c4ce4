"""Every reliance on CPython's reference counts.

`sys.getrefcount` also counts the references that the interpreter holds while asking, and how many those are depends on
the version. So each function here is calibrated at import, on an object whose holders are known.
"""

import weakref
from collections.abc import Iterable
from sys import getrefcount
from types import SimpleNamespace
from typing import Any

import numpy as np

MANY = 1 << 30  # stands for a count that cannot be known

_item_overhead = _attribute_overhead = _referent_overhead = 0


def item_holders(items: list[Any], index: int) -> int:
    """How many references to `items[index]` there are, besides the list's."""
    return getrefcount(items[index]) - _item_overhead


def attribute_holders(owner: Any, name: str) -> int:
    """How many references to an object's attribute there are, besides the object's."""
    return getrefcount(getattr(owner, name)) - _attribute_overhead


def memory_holders(arrays: list[Any], index: int) -> int:
    """How many references, besides the list's, can reach the memory of `arrays[index]`. At 0 it may be overwritten.

    The answer is MANY for anything but a writeable NumPy array that owns its memory, or is the only view of one.
    """
    if type(arrays[index]) is not np.ndarray or not arrays[index].flags.writeable:
        return MANY
    if arrays[index].base is not None:
        if type(arrays[index].base) is not np.ndarray or arrays[index].base.base is not None:
            return MANY
        if attribute_holders(arrays[index], "base"):
            return MANY
    return item_holders(arrays, index)


def held_flags(items: Iterable[Any]) -> bytes:
    """For each item of a list, whether anything besides the list holds it."""
    return bytes(map(_exceeds_list, map(getrefcount, items)))


def referent_holders(reference: weakref.ref[Any]) -> int:
    """How many references there are to what a live weak reference points to."""
    return getrefcount(reference()) - _referent_overhead


_exceeds_list = next(map(getrefcount, [object()])).__lt__
_referent_overhead = referent_holders(weakref.ref(_probe := set[None]())) - 1
_item_overhead = item_holders([object()], 0)
_attribute_overhead = attribute_holders(SimpleNamespace(only=object()), "only")
