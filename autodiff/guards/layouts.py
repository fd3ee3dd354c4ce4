"""Where the instances of a class keep their state."""

import _thread
import collections
import struct
import types
from typing import Any, NamedTuple

from autodiff.guards import declarations as declared
from tape.recorder.tensor import Tensor

_POINTER = struct.calcsize("P")
_IMMUTABLE_TYPE = 1 << 8  # a flag of CPython's, which no class written in Python has


class Layout(NamedTuple):
    base: type | None  # the declared class that it extends; None if it has state that we cannot read
    slots: list[Any]  # the descriptors of its attributes outside `__dict__`
    has_dict: bool
    caches: set[str]


def is_compiled(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _is_declared(kind: type) -> bool:
    tables = declared.CONSTANT, declared.HOLDERS, declared.SEQUENCES, declared.MAPPINGS, declared.OTHER_BASES
    return kind is Tensor or kind in declared.STATES or any(kind in table for table in tables)


def _hides_fields(kind: type, base: type, slots: int) -> bool:
    """Whether instances are larger than the base's by more than their slots, `__dict__` and weak references."""
    # A tuple's subclass keeps its `__dict__` after the items, at a negative offset.
    pointers = slots + ((kind.__dictoffset__ > 0 or kind.__dictoffset__ == -_POINTER) and not base.__dictoffset__)
    pointers += kind.__weakrefoffset__ > 0 >= base.__weakrefoffset__
    return kind.__basicsize__ > base.__basicsize__ + pointers * _POINTER


def layout_of(kind: type) -> Layout:
    classes = kind.__mro__
    is_constant = (
        declared.is_trusted(kind.__module__) or f"{kind.__module__}.{kind.__name__}" in declared.CONSTANT_NAMES
    )
    if kind in declared.CONSTANT or (is_constant and is_compiled(kind)):
        return Layout(kind, [], False, set())
    base = next(filter(_is_declared, classes))
    added = [part for part in classes if part not in base.__mro__ or part is collections.defaultdict]
    slots = [
        member
        for part in added
        for name, member in vars(part).items()
        if type(member) is types.MemberDescriptorType and name not in ("__dict__", "__weakref__")
    ]
    if not declared.UNGUARDABLE.isdisjoint(classes):
        return Layout(None, [], False, set())
    if base not in declared.CONSTANT and base not in declared.STATES and _hides_fields(kind, base, len(slots)):
        return Layout(None, [], False, set())
    if base is tuple or base in declared.CONSTANT:  # the members of a compiled one are its items, or constant
        slots = [member for member in slots if not is_compiled(member.__objclass__)]
    if base is Tensor:  # a recording reads the Value again on each call
        slots = [member for member in slots if not declared.is_trusted(member.__objclass__.__module__)]
    caches = {name for part in classes for name in declared.CACHES.get(part, ())}
    has_dict = kind.__dictoffset__ != 0 or base is _thread._local
    return Layout(base, [member for member in slots if member.__name__ not in caches], has_dict, caches)
