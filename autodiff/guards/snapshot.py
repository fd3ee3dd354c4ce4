"""Pieces of Python state as they were, and the passes that compare them with what they are now."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

MISSING = type("Missing", (), {})()  # the value of a name that is not bound
_END = (type("End", (), {})(),)  # follows each container's items, so that one cannot pass for its neighbour's

SECONDS_PER_ITEM, SECONDS_PER_CHECK, SECONDS_PER_BYTE = 4e-8, 1e-6, 1e-10  # roughly, to compare each


def same(old: Any, new: Any) -> bool:
    """Whether only `is` could tell two objects apart."""
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    if kind is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    if kind in (float, complex) or issubclass(kind, np.number):
        return np.array(old).tobytes() == np.array(new).tobytes()  # 0.0 == -0.0, and nan != nan
    return kind in (int, str, bytes) and old == new


def read(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISSING


class Binding(NamedTuple):
    """A variable or attribute, and the object that it held."""

    name: str
    getter: Callable[[], Any]
    value: Any

    def now(self) -> "Binding":
        return self._replace(value=read(self.getter))

    def holds(self) -> bool:
        return same(self.value, read(self.getter))


class Contents(NamedTuple):
    """A container, and the objects that it held. For a mapping, the views are of its keys and of its values."""

    name: str
    container: Any
    views: tuple[Iterable[Any], ...]  # each gives what the container holds when it is iterated
    items: tuple[Any, ...]

    def now(self) -> "Contents":
        return self._replace(items=tuple(chain.from_iterable(self.views)))

    def holds(self) -> bool:
        items = tuple(chain.from_iterable(self.views))
        return len(items) == len(self.items) and (all(map(is_, items, self.items)) or same(self.items, items))


class Check(NamedTuple):
    """State that is compared by value, such as an array's bytes."""

    name: str
    holds: Callable[[], bool]
    nbytes: int = 0


Part = Binding | Contents | Check


def holds(part: Part) -> bool:
    try:
        return part.holds()
    except (ValueError, RuntimeError):  # a buffer was closed, or another thread is changing it
        return False


def equal(name: str, state: Callable[[], Any], nbytes: int = 0) -> Check:
    """The check that `state()` stays equal to what it is now."""
    old = state()
    return Check(name, lambda: state() == old, nbytes)


def unchanged_array(name: str, array: np.ndarray) -> Check:
    layout = array.shape, array.strides, array.dtype
    transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    contiguous, old = array.flags.forc, np.ndarray.tobytes(array, "A")

    def is_unchanged() -> bool:
        if (array.shape, array.strides, array.dtype) != layout:
            return False
        if contiguous:  # `startswith` compares with a buffer in place, where `==` would need a copy
            return old.startswith(array.T if transposed else array)  # type: ignore[arg-type]
        return np.ndarray.tobytes(array) == old

    return Check(name, is_unchanged, len(old))


class Snapshot:
    """Many parts, laid out so that comparing them takes at most four loops in C."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.getters: list[Callable[[], Any]] = []
        self.values: list[Any] = []
        self.views: list[Iterable[Any]] = []
        self.items: list[Any] = []
        self.empty: list[Any] = []
        self.checks: list[Callable[[], bool]] = []
        self.nbytes = 0
        for part in parts:
            if isinstance(part, Check):
                self.checks.append(part.holds)
                self.nbytes += part.nbytes
            elif isinstance(part, Binding):
                self.getters.append(part.getter)
                self.values.append(part.value)
            elif not part.items and type(part.container) in (dict, list):
                self.empty.append(part.container)
            else:
                self.views += (*part.views, _END)
                self.items += part.items + _END

    def seconds(self) -> float:
        """An estimate of the time that `is_identical` takes."""
        items = len(self.values) + len(self.views) + len(self.items)
        return items * SECONDS_PER_ITEM + len(self.checks) * SECONDS_PER_CHECK + self.nbytes * SECONDS_PER_BYTE

    def is_identical(self) -> bool:
        """Whether every part holds the very objects that it did. If not, they may still be the same."""
        try:
            return (
                all(map(is_, map(call, self.getters), self.values))
                and (not self.views or all(map(is_, chain.from_iterable(self.views), self.items)))
                and not any(self.empty)
                and (not self.checks or all(map(call, self.checks)))
            )
        except (AttributeError, ValueError, RuntimeError):  # something was deleted, or another thread is changing it
            return False

    def first_change(self) -> str | None:
        """The name of a part that is not the same as it was."""
        return next((part.name for part in self.parts if not holds(part)), None)

    def renewed(self) -> "Snapshot":
        """A snapshot of parts that all hold, which expects the objects that they have now."""
        return Snapshot([part if isinstance(part, Check) else part.now() for part in self.parts])
