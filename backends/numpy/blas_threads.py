"""Keeping OpenBLAS on one thread for small products.

It shares out a product of as little as ten microseconds, and then spins until its threads have finished. That gains
nothing, and if another process has one of the cores, each such product waits for milliseconds.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.linalg.blas  # noqa: F401 (loads SciPy's own OpenBLAS, so that `_controls` finds it)
from threadpoolctl import ThreadpoolController

from backends.registry import Bound
from tape.ir.types import Type

# In multiplications: from about where OpenBLAS starts to use threads, to where they begin to pay.
MATRIX_WORK, VECTOR_WORK = range(1 << 18, 1 << 23), range(1 << 13, 1 << 21)


def _controls() -> Iterator[tuple[Callable[[], int], Callable[[int], None]]]:
    """The C functions that get and set each loaded OpenBLAS's threads. threadpoolctl's wrappers take 6 microseconds."""
    for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
        for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_", "_64")):
            with suppress(AttributeError):  # builds differ in how they name their symbols
                yield tuple(library.dynlib[f"{prefix}openblas_{verb}_num_threads{suffix}"] for verb in ("get", "set"))


_CONTROLS = list(_controls())


def suits_one_thread(a: Type | np.ndarray, b: Type | np.ndarray) -> bool:
    """Whether OpenBLAS would use threads in vain for each product of these two matrices, vectors or stacks."""
    if a.size * b.size < VECTOR_WORK.start:
        return False
    rows, columns = math.prod(a.shape[:-1] if b.ndim <= 2 else a.shape[-2:-1]), b.shape[-1] if b.ndim > 1 else 1
    wasteful = MATRIX_WORK if min(rows, columns) > 1 else VECTOR_WORK
    return a.dtype.kind not in "biu" and rows * a.shape[-1] * columns in wasteful


def on_one_thread(function: Bound, *operands: Any) -> Any:
    """The setting is the process's. Calls that overlap leave it as it was, since one that finds 1 changes nothing."""
    changed = [(set_count, count) for get_count, set_count in _CONTROLS if (count := get_count()) > 1]
    try:
        for set_count, _ in changed:
            set_count(1)
        return function(*operands)
    finally:
        for set_count, count in changed:
            set_count(count)
