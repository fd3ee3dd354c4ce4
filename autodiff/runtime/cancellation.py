"""Stopping work from another thread, a signal handler or a timer."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from backends.cancellation import Cancelled, Scope, scopes
from tape.recorder.log import thread

__all__ = ["CancellationToken", "Cancelled", "cancellable"]

Callback = Callable[[], object]


class CancellationToken:
    """A request to stop, which any thread can make, once. It applies inside `ad.cancellable(token)`."""

    def __init__(self) -> None:
        self._cancelled = False
        self._callbacks: list[Callback] = []
        self._lock = threading.RLock()  # a signal handler may cancel while its thread holds it

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._cancelled

    def cancel(self) -> None:
        """Ask for the work to stop, and call the callbacks in order. All of them run, even if some raise."""
        with self._lock:
            self._cancelled = True
            callbacks, self._callbacks = self._callbacks, []
        errors = []
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("several callbacks failed", errors)

    def register(self, callback: Callback) -> Callback:
        """Have `callback()` called by the thread that cancels, or now if that has happened. It returns `callback`."""
        if not callable(callback):
            raise TypeError(f"a callback is a function of no arguments, not {callback!r}")
        with self._lock:
            self._callbacks.append(callback)
        if self._cancelled:
            self.cancel()
        return callback

    def unregister(self, callback: Callback) -> bool:
        """Remove a callback, and say whether it was still waiting. If so, it will not be called."""
        with self._lock:
            try:
                self._callbacks.remove(callback)
            except ValueError:
                return False
        return True

    def raise_if_cancelled(self) -> None:
        """Raise Cancelled if `cancel` has been called: a check for long stretches of your own code."""
        if self._cancelled:
            raise Cancelled("the work was cancelled")

    def __repr__(self) -> str:
        return f"<CancellationToken, {'cancelled' if self._cancelled else 'not cancelled'}>"


@contextmanager
def cancellable(token: CancellationToken) -> Iterator[CancellationToken]:
    """Once the token is cancelled, this thread's work in the block raises `ad.Cancelled`.

    That is checked between programs and between NumPy ops; a compiled program that has started runs to its end.
    Every tensor and Variable stays usable: what was not computed is computed when it is next needed.
    """
    if not isinstance(token, CancellationToken):
        raise TypeError(f"ad.cancellable takes an ad.CancellationToken(), not {token!r}")
    scope = Scope(token)
    try:
        scopes.append(scope)
        yield token
        if not scope.raised:
            thread.log.flush()  # or the block's last ops would run later, out of the token's reach
    except Cancelled as error:
        traceback.clear_frames(
            error.__traceback__
        )  # they hold the abandoned results, which the next flush would compute
        raise
    finally:
        scopes.remove(scope)
