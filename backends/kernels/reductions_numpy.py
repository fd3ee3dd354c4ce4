"""Reductions on NumPy. Its own start a loop for each run of contiguous elements, which is slow when those are short.

Each function chooses its formula from the array that it is given, and so serves every size.
"""

import functools
import math
from typing import Any

import numpy as np

from backends.kernels.shapes import SHARED, shared
from backends.numpy.blas_threads import on_one_thread
from backends.registry import Array
from tape.ops import count

Axes = tuple[int, ...]

SMALL, LARGE = 1 << 12, 1 << 15  # elements
SHORT = 256  # NumPy adds a longer vector in pairs, which is more accurate than a product
RUN = 1024  # the most numbers that are added one after another in single precision
FEW = 9  # this many elements per result, such as a pooling window's, are combined slice by slice
THREADED = range(1 << 17, 1 << 21)  # for this many elements, OpenBLAS would use threads in vain
NARROW = 32  # a loop over fewer elements takes longer to start than to run


def by_slices(combine: Any, x: Array, axes: Axes) -> Array:
    """A reduction as elementwise ops, on either backend."""
    parts = [x]
    for axis in reversed(axes):
        parts = [part[(slice(None),) * axis + (index,)] for index in range(x.shape[axis]) for part in parts]
    return functools.reduce(combine, parts)


def _later(axes: Axes) -> Axes:
    """The other axes, once the first has been reduced."""
    return tuple([axis - 1 for axis in axes[1:]])


def summed(x: np.ndarray, axes: Axes) -> np.ndarray:
    """The sum. A product with ones is from two to ten times faster than NumPy's."""
    shape, char = x.shape, x.dtype.char
    if char not in "fdF" or not axes or not x.size:
        return np.add.reduce(x, axes)
    first, end = axes[0], axes[-1] + 1
    adjacent = end - first == len(axes)
    size = math.prod(shape[first:end]) if adjacent else count(shape, axes)
    if size > RUN and char != "d":
        return _in_blocks(x, axes)
    if not adjacent:
        return reduced(np.add, x, axes)
    if char == "F" or (x.size > SMALL and not x.flags.forc):  # a product would copy out a view, such as a broadcast
        return np.add.reduce(x, axes)
    if size > (SHORT if size == x.size else RUN if end == x.ndim else SHARED):
        return np.add.reduce(x, axes)
    ones = shared(1, x.dtype, size)
    after, product = math.prod(shape[end:]), np.matmul if first and end < x.ndim else np.ndarray.dot
    factors = (x.reshape(-1, size), ones) if after == 1 else (ones, x.reshape(*[-1] * bool(first), size, after))
    result = on_one_thread(product, *factors) if x.size in THREADED else product(*factors)
    return result.reshape(shape[:first] + shape[end:])


def _in_blocks(x: np.ndarray, axes: Axes) -> np.ndarray:
    """NumPy adds in pairs only along contiguous memory. A running sum of three million floats is off by 3%.

    So short runs along the longest axis are summed first, and their totals in double precision.
    """
    shape = x.shape
    if x.flags.c_contiguous and axes[-1] - axes[0] + 1 == len(axes):
        if math.prod(shape[axes[-1] + 1 :]) == 1:
            return np.add.reduce(x, axes)
        x, axes = x.reshape(*shape[: axes[0]], -1, *shape[axes[-1] + 1 :]), axes[:1]
        shape = x.shape
        if shape[axes[0]] <= FEW * RUN:
            parts = (x[(slice(None),) * axes[0] + (slice(i, i + RUN),)] for i in range(0, shape[axes[0]], RUN))
            return functools.reduce(np.add, [summed(part, axes) for part in parts])
    axis, wide = max(axes, key=shape.__getitem__), np.promote_types(x.dtype, np.float64)
    run = min(shape[axis], SHORT)
    blocks, lead = shape[axis] // run, (slice(None),) * axis
    split = x[(*lead, slice(blocks * run))].reshape(*shape[:axis], blocks, run, *shape[axis + 1 :])
    result = np.add.reduce(summed(split, (axis + 1,)), axes, wide)
    if shape[axis] % run:
        rest = summed(x[(*lead, slice(blocks * run, None))], (axis,))
        result = result + np.add.reduce(np.expand_dims(rest, axis), axes, wide)
    return result.astype(x.dtype)


def reduced(ufunc: np.ufunc, x: np.ndarray, axes: Axes) -> np.ndarray:
    """`ufunc.reduce(x, axes)`, for a ufunc that keeps the dtype."""
    if x.size < SMALL or not axes:
        return ufunc.reduce(x, axes)
    shape, first, end = x.shape, axes[0], axes[-1] + 1
    if end - first > len(axes):  # the outermost axis has the longest runs, and leaves less for the others
        return reduced(ufunc, reduced(ufunc, x, axes[:1]), _later(axes))
    size, after, result = math.prod(shape[first:end]), math.prod(shape[end:]), shape[:first] + shape[end:]
    if 1 < size <= FEW and (after > 1 or x.size >= LARGE):
        return by_slices(ufunc, x, axes)
    if not x.flags.c_contiguous or size == x.size or after >= NARROW or ufunc is np.add:
        return ufunc.reduce(x, axes)
    if after == 1:
        return _by_rows(ufunc, x.reshape(-1, size)).reshape(result)
    if size < 4 * NARROW:
        return ufunc.reduce(x, axes)
    lines, whole = x.reshape(-1, size, after), size - size % NARROW
    folded = ufunc.reduce(lines[:, :whole].reshape(len(lines), -1, NARROW, after), 1)
    return ufunc.reduce(np.concatenate([folded, lines[:, whole:]], 1), 1).reshape(result)


def _by_rows(ufunc: np.ufunc, rows: np.ndarray) -> np.ndarray:
    size = rows.shape[1]
    if rows.dtype == bool and (outcome := ufunc.reduce(rows, None)) == ufunc.identity:  # all hold, or none does
        return np.full(len(rows), outcome)
    if size < NARROW:
        return ufunc.reduce(np.ascontiguousarray(rows.T), 0)
    if size > SHORT or rows.dtype.kind != "f":
        return ufunc.reduce(rows, 1)
    places = rows.argmax(1) if ufunc is np.maximum else rows.argmin(1)  # these take a third of the time for each row
    return rows.take(places + np.arange(0, rows.size, size))
