from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from backends.kernels.float_bits import unless_emulated
from backends.registry import NUMPY, XLA, Array, by_platform, kernel

SHORT = 512  # below this many elements, preparing a faster sort takes longer than NumPy's stable one
BLOCK = 8  # how many elements one maximum stands for in `top_k`
GROUPS = 512  # NumPy takes at least this many maxima of a long line, so that its inner loops are long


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


@kernel("ArgSort", backend=XLA, lag=0.025)
def argsort_on_xla(xp: Any, x: Array, *, axis: int) -> Array:
    by_value = partial(xp.argsort, axis=axis, stable=True)
    by_bits = unless_emulated(x.dtype, lambda x: by_value(_ordered_bits(xp, x)), by_value)
    return by_platform(by_bits, cpu=partial(_packed_argsort, xp, axis=axis) if _packs(x, axis) else None)(x)


def _descending(x: np.ndarray) -> np.ndarray:
    """The indices that sort the last axis from the largest down, with equal elements in their order."""
    return x.shape[-1] - 1 - argsort_on_numpy(np, x[..., ::-1], axis=x.ndim - 1)[..., ::-1]


def _top_by_bound(x: np.ndarray, k: int, groups: int) -> np.ndarray | None:
    """The largest `k` of a row are no less than the `k`th largest maximum of its groups, and few others reach that.

    It gives None if many do, as when they are tied.
    """
    rows, length = x.shape
    maxima = x[:, : length - length % groups].reshape(rows, -1, groups).max(1)
    reaches = ~(x < np.partition(maxima, groups - k, -1)[:, groups - k, None])
    if np.count_nonzero(reaches) > 4 * k * rows:
        return None
    row, place = np.divmod(np.flatnonzero(reaches)[::-1], length)  # backwards, so that the earlier of equals sorts last
    order, ends = np.lexsort((x[row, place], row)), np.bincount(row).cumsum()
    return place[order[ends[:, None] - 1 - np.arange(k)]]


@kernel("ArgTopK", backend=NUMPY, passes=8)
def top_k_on_numpy(xp: Any, x: Array, *, k: int) -> Array:
    length, groups = x.shape[-1], max(16 * k, GROUPS)
    if k and x.size and length >= 4 * groups and (top := _top_by_bound(x.reshape(-1, length), k, groups)) is not None:
        return top.reshape(*x.shape[:-1], k)
    if x.size >= SHORT and 0 < 2 * k <= length:
        # Partitioning values is vectorised. A line has more than `k` candidates only if the last place is tied.
        places: Array = np.flatnonzero(~(x < np.partition(x, length - k, -1)[..., length - k, None]))
        if places.size * length == x.size * k:
            places = places.reshape(-1, k)
            order = _descending(x.take(places)) + np.arange(0, places.size, k)[:, None]
            return (places.take(order) % length).reshape(*x.shape[:-1], k)
    return _descending(x)[..., :k].copy()


def _top_by_blocks(xp: Any, x: Array, k: int) -> Array:
    """The largest `k` lie in the `k` blocks with the largest maxima, so only those blocks need sorting."""
    *lines, length = x.shape
    if type(length) is not int or length < 2 * BLOCK * k:
        return length - 1 - argsort_on_xla(xp, x[..., ::-1], axis=len(lines))[..., ::-1][..., :k]
    margins = [*[(0, 0)] * len(lines), (0, -length % BLOCK)]
    keys = _ordered_bits(xp, x)
    keys = xp.pad(keys, margins, constant_values=np.iinfo(keys.dtype).min).reshape(*lines, -(-length // BLOCK), BLOCK)
    blocks = xp.sort(_top_by_blocks(xp, keys.max(-1), k), -1)  # in order, so that the earlier of two equals still wins
    candidates = xp.take_along_axis(keys, blocks[..., None], -2).reshape(*lines, k * BLOCK)
    places = _top_by_blocks(xp, candidates, k)
    return xp.take_along_axis(blocks, places // BLOCK, -1) * BLOCK + places % BLOCK


@kernel("ArgTopK", backend=XLA, lag=0.0004)
def top_k_on_xla(xp: Any, x: Array, *, k: int) -> Array:
    if k == 0 or x.dtype == bool:
        return xp.argsort(~x.astype(bool), axis=-1, stable=True)[..., :k].astype(np.int64)

    def built_in(x: Array) -> Array:  # it orders by the bits. On a CPU, without the simplifier, it is a slow full sort.
        return lax.top_k(xp.where(x != x, np.nan, xp.where(x == 0, 0, x)) if x.dtype.kind == "f" else x, k)[1].astype(
            np.int64
        )

    return by_platform(built_in, cpu=lambda x: _top_by_blocks(xp, x, k))(x)


@kernel("SearchSorted", passes=10)
def searchsorted(xp: Any, table: Array, values: Array, *, side: str) -> Array:
    if table.ndim == 1:
        return xp.searchsorted(table, values, side=side).astype(np.int64)
    if xp is not np:
        return jax.vmap(lambda *pair: searchsorted(xp, *pair, side=side))(table, values)
    rows = [searchsorted(np, *pair, side=side) for pair in zip(table, values, strict=True)]
    return np.array(rows, np.int64).reshape(values.shape)
