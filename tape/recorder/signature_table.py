"""The recorder's table, from a call's types and attrs to its signature, and which entries it keeps."""

from collections import deque
from contextlib import suppress
from typing import Any

from tape.ir.types import Type

MAX_SIGNATURES = 8192

SIGNATURES: dict[tuple, Any] = {}
_keys: deque[tuple] = deque()  # oldest first
_recent: deque[tuple] = deque()  # the newest of all, which `keep_recent` or `drop_recent` has yet to decide on
_dropped: set[int] = set()  # fingerprints of keys


def store(key: tuple, found: Any) -> Any:
    SIGNATURES[key] = found
    _recent.append(key)
    if len(_recent) > MAX_SIGNATURES // 2:
        keep_recent()
    return found


def _taken(keys: deque[tuple], count: int) -> list[tuple]:
    """The oldest few, or as many as other threads have left."""
    taken = []
    with suppress(IndexError):
        for _ in range(count):
            taken.append(keys.popleft())
    return taken


def keep_recent() -> None:
    if _recent:
        _keys.extend(_taken(_recent, len(_recent)))
        for key in _taken(_keys, len(_keys) - MAX_SIGNATURES):
            SIGNATURES.pop(key, None)


def drop_recent() -> None:
    """For a program whose shapes keep changing: keep only the entries that have been dropped once before.

    The rest are freed now. If they grew old first, they would bring on a full garbage collection every second or so.
    """
    if len(_dropped) > MAX_SIGNATURES:
        _dropped.clear()
    returned = []
    for key in _taken(_recent, len(_recent)):
        fingerprint = hash(tuple([part.shape if type(part) is Type else part for part in key]))
        if fingerprint in _dropped:
            returned.append(key)
        else:
            _dropped.add(fingerprint)
            SIGNATURES.pop(key, None)
    _recent.extend(returned)
    keep_recent()


def clear() -> None:
    SIGNATURES.clear()
    _keys.clear()
    _recent.clear()
