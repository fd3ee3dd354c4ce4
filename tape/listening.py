"""Starting and stopping the listeners on this thread's log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tape.listeners import Listener
from tape.log import Log, thread


class Listening(Listener):
    """A listener that hears this thread's ops during a `with` block."""

    log: Log

    def __enter__(self) -> Self:
        self.log = log = thread.log
        try:
            log.listen((*log.listeners, self))
            return self
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        log = self.log
        try:
            if self in log.listeners:
                log.sync()
        finally:  # with no call before the assignment, at which Ctrl-C could strike
            if log.listeners[-1:] == (self,):
                log.listeners = log.listeners[:-1]
            elif self in log.listeners:
                log.listeners = tuple([other for other in log.listeners if other is not self])
        if log.patience != math.inf:
            log.listen(log.listeners)


@contextmanager
def paused(*listeners: Listener) -> Iterator[None]:
    """Hide the ops in the block from these listeners."""
    log = thread.log
    before = log.listeners
    try:
        log.listen(tuple(listener for listener in before if listener not in listeners))
        yield
    finally:
        try:
            log.listen(before)
        finally:
            log.listeners = before
