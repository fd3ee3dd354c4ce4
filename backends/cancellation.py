"""The points at which running work notices that it has been cancelled."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Cancelled(BaseException):
    """The work's `CancellationToken` was cancelled.

    Like KeyboardInterrupt, it is not an Exception: code that catches errors to try another way must not catch this.
    """


class Scope:
    """One `cancellable` block."""

    def __init__(self, token: Any) -> None:
        self.token, self.thread, self.raised = token, threading.get_ident(), False


scopes: list[Scope] = []  # of all threads, so that the hot path only asks whether a list is empty


def _own_scopes() -> list[Scope]:
    thread = threading.get_ident()
    return [scope for scope in scopes.copy() if scope.thread == thread]


def _check(own: list[Scope]) -> None:
    for scope in own:
        if scope.token.cancelled:
            for stopped in own:
                stopped.raised = True
            scope.token.raise_if_cancelled()


def check() -> None:
    """Raise Cancelled if this thread is in the block of a token that was cancelled."""
    _check(_own_scopes())


def checked(steps: Iterable[T]) -> Iterator[T]:
    """The steps, with a check before the first and between each two."""
    own = _own_scopes()
    _check(own)  # even if there are none, as in an endless loop that only passes its state on
    for step in steps:
        _check(own)
        yield step


@contextmanager
def uncancellable() -> Iterator[None]:
    """A block that no token stops."""
    own = _own_scopes()
    try:
        for scope in own:
            scopes.remove(scope)
        yield
    finally:
        scopes.extend(own)
