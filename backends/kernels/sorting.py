from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from backends.kernels.float_bits import unless_emulated
from backends.registry import NUMPY, XLA, Array, by_platform, kernel

SHORT = 512  # below this many elements, preparing a faster sort takes longer than NumPy's stable one


def _ordered_bits(xp: Any, x: Array) -> Array:
    """Signed integers in the order of `x`, in which both zeros are equal and every NaN is largest."""
    if x.dtype.kind != "f":
        return x
    integer = np.dtype(f"i{x.dtype.itemsize}")
    largest = np.iinfo(integer).max
    bits = x.view(integer)
    size = bits & largest
    return xp.where(x != x, largest, xp.where(bits < 0, -size, size))


def _packed_argsort(xp: Any, x: Array, axis: int) -> Array:
    """Sort one int64 key that holds the value and then its position: several times faster than a stable sort."""
    places = xp.arange(x.shape[axis], dtype=np.int64).reshape(-1, *[1] * (x.ndim - 1 - axis))
    keys = (_ordered_bits(xp, x).astype(np.int64) << 31) | places
    return (np.sort(keys, axis) if xp is np else lax.sort(keys, axis, is_stable=False)) & (2**31 - 1)


def _packs(x: Array, axis: int) -> bool:
    return x.dtype.itemsize <= 4 and type(x.shape[axis]) is int and 0 < x.shape[axis] <= 2**31


@kernel("ArgSort", backend=NUMPY, passes=30)
def argsort_on_numpy(xp: Any, x: Array, *, axis: int) -> Array:
    if x.size >= SHORT and _packs(x, axis):
        return _packed_argsort(np, x, axis)
    if x.size >= SHORT and x.dtype.kind == "f":  # the unstable sort is vectorised, and right unless there are ties
        ordered = np.sort(x, axis).swapaxes(axis, -1)
        if (ordered[..., :-1] < ordered[..., 1:]).all():
            return x.argsort(axis)
    return x.argsort(axis, kind="stable")


@kernel("ArgSort", backend=XLA)
def argsort_on_xla(xp: Any, x: Array, *, axis: int) -> Array:
    by_value = partial(xp.argsort, axis=axis, stable=True)
    by_bits = unless_emulated(x.dtype, lambda x: by_value(_ordered_bits(xp, x)), by_value)
    return by_platform(by_bits, cpu=partial(_packed_argsort, xp, axis=axis) if _packs(x, axis) else None)(x)


@kernel("SearchSorted", passes=10)
def searchsorted(xp: Any, table: Array, values: Array, *, side: str) -> Array:
    if table.ndim == 1:
        return xp.searchsorted(table, values, side=side).astype(np.int64)
    if xp is not np:
        return jax.vmap(lambda *pair: searchsorted(xp, *pair, side=side))(table, values)
    rows = [searchsorted(np, *pair, side=side) for pair in zip(table, values, strict=True)]
    return np.array(rows, np.int64).reshape(values.shape)
