"""Starting and stopping the listeners on this thread's log."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self
from weakref import ref

from tape import hooks
from tape.recorder.listeners import Listener
from tape.recorder.log import Log, recording_in, thread


class Exit:
    """An `__exit__` that calls a method, even if Ctrl-C strikes as the `with` block is entered or left.

    Python code can be interrupted before its first line, so no `try` is enough. But a `with` statement holds what it
    got for `__exit__` exactly as long as it runs. If it lets go while the listener is still open, that closes it.
    """

    def __init__(self, listener_of: Callable[[Any], "Listening"]) -> None:
        self.listener_of = listener_of

    def __get__(self, owner: Any, kind: type | None = None) -> Callable[..., None]:
        if owner is None:
            return lambda owner, *exception: self.listener_of(owner).close(*exception)
        listener = self.listener_of(owner)
        leave = partial(listener.close)
        if not listener.recording:
            listener.guard = ref(leave, listener.close)
        return leave


class Listening(Listener):
    """A listener that sees this thread's ops during a `with` block."""

    log: Log
    guard: Any = None

    def __enter__(self) -> Self:
        self.log = log = thread.log
        try:
            self.recording = True
            log.listen((*log.listeners, self))
            return self
        except BaseException:
            self.close()
            raise

    __exit__ = Exit(lambda self: self)

    def close(self, _: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        """Stop listening. It takes the arguments of `__exit__`, or of a weak reference's callback."""
        if self.recording:
            log = self.log
            try:
                if log.written:
                    log.refresh_views(self)
                if self in log.listeners:
                    log.sync()
            finally:
                if log.listeners[-1:] == (self,):
                    log.listeners = log.listeners[:-1]
                elif self in log.listeners:
                    log.listeners = tuple([other for other in log.listeners if other is not self])
                self.recording = False
            if log.max_span != math.inf:
                log.listen(log.listeners)
        self.guard = None
        if error is not None:
            hooks.advise(error)


def paused(*listeners: Listener) -> AbstractContextManager[None]:
    """Hide the ops in the block from these listeners."""
    log = thread.log
    return recording_in(log, tuple([listener for listener in log.listeners if listener not in listeners]))
