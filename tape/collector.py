"""Keeping a long log from setting off Python's full garbage collections.

A collection of the middle generation counts what it finds alive as long-lived, and enough of that brings on a full
one, which takes 100 ms once JAX is loaded. That was two thirds of a gradient through 14,000 ops.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 251  # young collections per middle one: few enough to outlast a log, and a number that users will not choose
GENERATIONAL = gc.get_threshold()[2] != 0  # early releases of Python 3.14 collect incrementally, and have no such pause
_usual = 10


def defer() -> None:
    """Collect the middle generation rarely. Garbage that dies young is still collected as ever."""
    global _usual
    young, middle, old = gc.get_threshold()
    if GENERATIONAL and middle < RARELY:
        _usual = middle
        gc.set_threshold(young, RARELY, old)


def resume() -> None:
    """Put the threshold back, and catch up now that the log's objects are gone."""
    young, middle, old = gc.get_threshold()
    if middle == RARELY:
        gc.set_threshold(young, _usual, old)
        if young and gc.isenabled() and 2 * gc.get_count()[1] >= _usual:
            gc.collect(1)


@contextmanager
def paused() -> Iterator[None]:
    """For importing, tracing and planning, which leave little garbage. Collecting meanwhile can triple their time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def catch_up() -> None:
    """For the end of a large import, which leaves a full collection due. It would strike in one of the first calls."""
    if gc.isenabled():
        gc.collect()
