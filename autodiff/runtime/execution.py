"""Where and how ops run: execution modes, devices and counters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from backends.devices import device_name, devices
from backends.settings import checked_mode, settings, totals
from backends.xla.compilation import executables
from tape.recorder.log import thread

__all__ = ["counters", "device", "devices", "execution"]


class Counters(NamedTuple):
    """Totals for this process."""

    numpy_runs: int
    xla_runs: int
    compilations: int
    cached_programs: int  # compiled programs that are in the cache now


def counters() -> Counters:
    """How many programs have run on each backend, and how many were compiled."""
    return Counters(totals.numpy_runs, totals.xla_runs, totals.compilations, len(executables))


@contextmanager
def execution(mode: str) -> Iterator[None]:
    """Run this thread's ops in the block on "numpy" or "xla", or as the planner sees fit with "auto".

    The environment variable AUTODIFF_EXECUTION sets the default.
    """
    outer, mode = settings.mode, checked_mode(mode, "the execution mode")
    thread.log.flush()
    settings.mode = mode
    try:
        yield
        thread.log.flush()
    finally:
        settings.mode = outer


@contextmanager
def device(name: str) -> Iterator[None]:
    """Put the tensors that this thread creates in the block on a device, such as "gpu"."""
    outer, thread.device = thread.device, device_name(name)
    try:
        yield
    finally:
        thread.device = outer
