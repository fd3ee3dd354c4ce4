"""Keeping a large program's memory from one call to the next, on a CPU.

XLA asks `malloc` for all of a call's temporaries in one block. glibc maps a block of over 32 MB afresh each time, and
the page faults then take up to six times as long as the program. Its limit can be raised, but only the main thread's
heap holds more than 64 MB. So such a program also has to run on its caller's thread, and not on one of XLA's.
"""

import ctypes
import os
import platform
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from backends.registry import Array
from tape.ir.graph import Graph

REUSED_BYTES, MAX_BYTES = 31 << 20, 1000 << 20  # what glibc reuses by itself, and the most that it is asked to
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
_USER_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES")

_sizes = [REUSED_BYTES + (1 << 20)]  # glibc's own limit, and what each live program needs


def may_be_large(graph: Graph) -> bool:
    """Whether a graph's arrays that are alive at one time come near the limit. XLA may need twice as much."""
    sizes = [0 if node[0].items else node[0].nbytes for node in graph.nodes]
    last_use = {p: position for position, node in enumerate(graph.nodes) for p in node[1:] if p >= graph.arity}
    last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
    live = 0
    for position, node in enumerate(graph.body, graph.arity):
        live += sizes[position]
        if 2 * live > REUSED_BYTES:
            return True
        live -= sum(sizes[p] for p in set(node[1:]) if last_use.get(p) == position)
    return False


def on_calling_thread(function: Callable[..., Sequence[Array]], *arguments: Array) -> list[Array]:
    """The function's results, then a dummy for the caller to drop.

    JAX runs a program on its caller's thread if it could call Python. This one never does.
    """
    never, type_ = lax.optimization_barrier(jnp.array(False)), jax.ShapeDtypeStruct((), bool)
    return [*function(*arguments), lax.cond(never, lambda: jax.pure_callback(bool, type_), lambda: never)]


def with_reserve(call: Callable[..., Any], compiled: Any) -> Callable[..., Any]:
    """`call`, with glibc keeping enough for it while it lives, unless the user has told glibc what to keep.

    The limit on a block is raised only during a call. Other large arrays are still mapped, and so are given back.
    """
    usage = compiled.memory_analysis()
    if usage is None or any(map(os.environ.get, _USER_SETTINGS)) or platform.libc_ver()[0] != "glibc":
        return call
    size, libc = min(usage.temp_size_in_bytes + usage.output_size_in_bytes + (1 << 20), MAX_BYTES), ctypes.CDLL(None)
    if size <= REUSED_BYTES:
        return call

    def reserving(*arguments: Array) -> Any:
        try:
            libc.mallopt(M_MMAP_THRESHOLD, size)  # versions before 2.35 refuse
            return call(*arguments)
        finally:
            libc.mallopt(M_MMAP_THRESHOLD, _sizes[0])

    _sizes.append(size)
    _keep(libc)
    weakref.finalize(reserving, _release, libc, size).atexit = False
    return reserving


def _keep(libc: Any) -> None:
    libc.mallopt(M_TRIM_THRESHOLD, 2 * max(_sizes))


def _release(libc: Any, size: int) -> None:
    _sizes.remove(size)
    _keep(libc)
    libc.malloc_trim(0)
