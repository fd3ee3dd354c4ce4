"""Bounded caches for things whose size varies, such as graphs."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar
from weakref import ref

T = TypeVar("T")

NODE_BYTES = 400  # about what a cached graph keeps alive for each node
GRAPH_CAPACITY = 100_000  # for entries weighed by `graph_weight`: about 40 MB in each generation


class Cache(dict[Hashable, T]):
    """Keeps what was used recently, up to about twice `capacity` in total weight.

    Entries live in two generations, of which the dictionary itself is the young one, so that a hit runs no Python.
    When that is full, whatever is still in the old one is dropped.
    """

    __slots__ = ("_capacity", "_old", "_weight", "_young")

    def __init__(self, capacity: int) -> None:
        self._capacity, self._weight = capacity, 0
        self._young: dict[Hashable, tuple[T, int]] = {}
        self._old: dict[Hashable, tuple[T, int]] = {}

    get: Callable[[Hashable], T | None] = dict.__getitem__  # type: ignore[assignment]

    def __missing__(self, key: Hashable) -> T | None:
        entry = self._old.pop(key, None)
        return None if entry is None else self.put(key, *entry)

    def put(self, key: Hashable, item: T, weight: int = 1) -> T:
        if self._weight >= self._capacity:
            self.age()
        self[key] = item
        self._young[key] = item, weight
        self._weight += weight
        return item

    def age(self) -> None:
        """Drop what has not been used since the last time."""
        self._old, self._young, self._weight = self._young, {}, 0
        self.clear()

    def grow(self, key: Hashable, nbytes: int) -> None:
        """Add to an entry's `graph_weight`, when it has come to keep so many more bytes alive."""
        if self.get(key) is not None and (entry := self._young.get(key)):
            self._young[key] = entry[0], entry[1] + nbytes // NODE_BYTES
            self._weight += nbytes // NODE_BYTES

    def contents(self) -> list[T]:
        return [item for item, _ in (*self._old.values(), *self._young.values())]

    def __len__(self) -> int:
        return len(self._young) + len(self._old)


class _KeyedReference(ref):
    __slots__ = ("key",)
    key: Hashable


class Interned(Generic[T]):
    """One object for each key, for as long as something else holds it.

    A WeakValueDictionary would do, but takes three times as long, and an op at new sizes makes two entries.
    """

    def __init__(self) -> None:
        self._references: dict[Hashable, ref[T]] = {}
        self._lock, self._on_death = threading.RLock(), self._remove

    def get(self, key: Hashable) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def add(self, key: Hashable, item: T) -> T:
        """The item, unless another thread has just added one."""
        reference = _KeyedReference(item, self._on_death)
        reference.key = key
        if self._references.setdefault(key, reference) is not reference:
            with self._lock:
                if (other := self._references.setdefault(key, reference)()) is not None:
                    return other
                self._references[key] = reference
        return item

    def _remove(self, reference: Any) -> None:
        with self._lock:
            if self._references.get(key := reference.key) is reference:
                del self._references[key]


class SeenCounter:
    """Counts how often keys have come, without keeping them alive. It forgets as soon as a cache of them would."""

    def __init__(self, name: str) -> None:
        self._counts: Cache[list[int]] = shared_cache(name)

    def count(self, key: Hashable, nodes: int) -> int:
        """Including this time."""
        fingerprint = hash(key)
        count = self._counts.get(fingerprint) or self._counts.put(fingerprint, [0], graph_weight(nodes))
        count[0] += 1
        return count[0]


SHARED: dict[str, Cache] = {}  # the caches that the whole process uses, by name


def shared_cache(name: str, capacity: int = GRAPH_CAPACITY) -> Cache:
    """A cache that lasts as long as the process. Its name says what it keeps."""
    cache = SHARED[name] = Cache(capacity)
    return cache


def graph_weight(nodes: int, nbytes: int = 0) -> int:
    """The size of an entry, counted in nodes. `nbytes` is what it holds besides those, such as arrays."""
    return nodes + 50 + nbytes // NODE_BYTES
