"""Seeing each Python function that this thread calls, just before it runs."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from autodiff.guards.declarations import is_trusted
from tape import collector


class _Active(threading.local):
    observers: tuple[Any, ...] = ()  # outermost first; each has a method `called(frame)`
    probed = False


active = _Active()
_trusted: set[Any] = set()  # the names of trusted modules met so far, which most calls are in


def _on_event(frame: FrameType, event: str, argument: Any) -> None:
    if event == "call" and (module := frame.f_globals.get("__name__")) not in _trusted:
        if frame.f_code is _probe.__code__:
            active.probed = True
        elif not is_trusted(module):
            for observer in active.observers:
                observer.called(frame)
        elif module != __name__:
            _trusted.add(module)


def _probe() -> None:
    pass


def is_working() -> bool:
    """Whether calls are being seen. They are not at a debugger's prompt, or once something has replaced the hook."""
    active.probed = False
    _probe()
    return active.probed


def _free_hook() -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    """Debuggers and coverage tools take the first of Python's hooks, which is the cheaper, and profilers the other."""
    hooks = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
    return next((hook for hook in hooks if hook[0]() is None), None)


@contextmanager
def observing(observer: Any) -> Iterator[None]:
    """Tell `observer.called` of the calls made in the block, other than those of trusted code."""
    outer = active.observers
    hook = None if outer else _free_hook()
    with collector.paused():  # a finaliser would seem to be called by whatever it interrupts
        try:
            active.observers = (*outer, observer)
            if hook:
                hook[1](_on_event)
            yield
        finally:
            active.observers = outer
            if hook and hook[0]() is _on_event:
                hook[1](None)
