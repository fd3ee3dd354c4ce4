"""Each thread's execution mode, and the process's counts of runs."""

import os
import threading
from collections.abc import Callable

MODES = ("auto", "numpy", "xla")


def checked_mode(mode: str, source: str) -> str:
    if mode not in MODES:
        raise ValueError(f"{source} must be 'auto', 'numpy' or 'xla', not {mode!r}")
    return mode


class _Settings(threading.local):
    mode = checked_mode(os.environ.get("AUTODIFF_EXECUTION") or "auto", "AUTODIFF_EXECUTION")

    observer: Callable[..., None] | None = None  # called with the nodes and the program of each run, for `explain`


class _Totals:
    numpy_runs = xla_runs = compilations = 0


settings, totals = _Settings(), _Totals()
