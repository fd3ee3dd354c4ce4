"""Forking. XLA's threads do not exist in the child, so a child of a process that has started XLA stays on NumPy."""

import contextlib
import os
import sys

import jax

from backends.devices.names import runtime
from backends.devices.threads import wait


def _finish_programs() -> None:
    """A child can read finished arrays, and would wait forever for unfinished ones."""
    wait()
    for platform in runtime.platforms if runtime.usable else ():
        for array in jax.live_arrays(platform):
            with contextlib.suppress(RuntimeError):  # its program has failed, or another thread has just donated it
                array.block_until_ready()


def _leave_runtime() -> None:
    runtime.usable = not (runtime.started or _jax_has_started())


def _jax_has_started() -> bool:
    """The user's own JAX code may have started the runtime. Setting this option to what it is raises if so."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1 if count > 0 else 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


if sys.platform != "win32":
    os.register_at_fork(before=_finish_programs, after_in_child=_leave_runtime)
