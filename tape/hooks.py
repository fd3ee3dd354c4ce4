"""The calls that go upward, from this package to the layers above it. `autodiff.wiring` sets them all, once.

They are looked up on this module at each call, as in `hooks.convert(x)`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tape.recorder.pending import Executor

# Runs the ops that a log hands over.
executor: Executor

# Makes a Tensor of anything but a Tensor or a Python number: an array, a nested list, an unknown size.
convert: Callable[[Any], Any]

# What to call in place of the NumPy or SciPy function, if any, that is converting a tensor just now.
conversion_advice: Callable[[], str]

# Adds to an error that is leaving the library what to type instead.
advise: Callable[[BaseException], None]


def _device_name_once_wired(device: Any) -> str:
    """A pickle of the first release imports only this package, and names a device before it does anything else."""
    importlib.import_module("autodiff")
    return device_name(device)


# The canonical name of a device that exists.
device_name: Callable[[Any], str] = _device_name_once_wired
