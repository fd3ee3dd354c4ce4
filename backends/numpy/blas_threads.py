"""Keeping OpenBLAS on one thread for small products.

It shares out a product of as little as ten microseconds, and then spins until its threads have finished. That gains
nothing, and if another process has one of the cores, each such product waits for milliseconds.
"""

import math
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from backends.registry import Bound
from tape.ir.types import Type

# In multiplications: from about where OpenBLAS starts to use threads, to where they begin to pay.
MATRIX_WORK, VECTOR_WORK = range(1 << 18, 1 << 23), range(1 << 13, 1 << 21)

_libraries = ThreadpoolController().select(internal_api="openblas").lib_controllers


def suits_one_thread(a: Type | np.ndarray, b: Type | np.ndarray) -> bool:
    """Whether OpenBLAS would use threads in vain for each product of these two matrices, vectors or stacks."""
    if a.size * b.size < VECTOR_WORK.start:
        return False
    rows, columns = math.prod(a.shape[:-1] if b.ndim <= 2 else a.shape[-2:-1]), b.shape[-1] if b.ndim > 1 else 1
    wasteful = MATRIX_WORK if min(rows, columns) > 1 else VECTOR_WORK
    return a.dtype.kind not in "biu" and rows * a.shape[-1] * columns in wasteful


def on_one_thread(product: Bound, x: Any, y: Any) -> Any:
    """The setting is the process's. Calls that overlap leave it as it was, since one that finds 1 changes nothing."""
    changed = [(library, count) for library in _libraries if (count := library.get_num_threads()) > 1]
    try:
        for library, _ in changed:
            library.set_num_threads(1)
        return product(x, y)
    finally:
        for library, count in changed:
            library.set_num_threads(count)
