"""Sorting, searching and sets."""

from typing import Any, NamedTuple

import numpy as np

from autodiff.arrays.indexing import take
from autodiff.arrays.operands import concrete
from autodiff.arrays.shapes import ravel
from tape import ops
from tape.ir.types import bool_, promote
from tape.ops import argmax, argmin, argsort, searchsorted, sort
from tape.ops.arithmetic import promoted
from tape.ops.sorting import lines
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "argmax", "argmin", "argpartition", "argsort", "digitize", "isin", "lexsort", "partition", "searchsorted", "sort",
    "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip


def argpartition(x: Any, /, kth: Any, axis: int | None = -1) -> Tensor:
    """Indices that put the `kth` smallest element in its place, with none larger before it. They sort in full."""
    x, axis = lines(x, axis)
    places = concrete(kth)
    if x.size and not np.all((-x.shape[axis] <= places) & (places < x.shape[axis])):
        raise ValueError(f"kth {kth} is out of bounds for an axis of size {x.shape[axis]}")
    return argsort(x, axis)


def partition(x: Any, /, kth: Any, axis: int | None = -1) -> Tensor:
    """`x` with its `kth` smallest element in its place, and none larger before it. It is sorted in full."""
    x, axis = lines(x, axis)
    return ops.picked(x, argpartition(x, kth, axis), axis)


def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """The indices that sort by the last key, then by the one before it, and so on."""
    first, *others = keys
    order = argsort(first, axis)
    for key in others:
        order = ops.take_along_axis(order, argsort(ops.take_along_axis(key, order, axis), axis), axis)
    return order


def digitize(x: Any, /, bins: Any, right: bool = False) -> Tensor:
    """The index of each element's bin. The edges `bins` rise or fall; `right` closes each bin on the right."""
    bins, side = as_tensor(bins), "left" if right else "right"
    rising = searchsorted(bins, x, side)
    if bins.size < 2:
        return rising
    return ops.where(bins[0] > bins[-1], bins.size - searchsorted(ops.flip(bins), x, side), rising)


def isin(x: Any, others: Any, /, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Which elements of `x` are among `others`."""
    x, others = promoted(promote, x, others)
    if others.size == 0:
        return ops.full_like(x, invert, bool_)
    table = sort(ravel(others))
    found = take(table, searchsorted(table, x), mode="clip") == x
    return ~found if invert else found


def unique(
    x: Any,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements or slices, sorted. The first occurrence of each gets its gradient."""
    x = as_tensor(x)
    _, first, *extras = np.unique(x._array(), True, return_inverse, return_counts, axis, equal_nan=equal_nan)  # type: ignore[call-overload]
    values, extras = take(x, first, axis), [first] * return_index + extras
    return (values, *[ops.asarray(extra, device=x.device) for extra in extras]) if extras else values


class UniqueAll(NamedTuple):
    """The distinct values, where each first occurs, which of them each element is, and how often each occurs."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The distinct values, and how often each occurs."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The distinct values, and which of them each element is."""

    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Any, /) -> UniqueAll:
    """All that `unique` can tell. Every NaN is distinct."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs. Every NaN is distinct."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct elements, and the indices that rebuild `x` from them. Every NaN is distinct."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Any, /) -> Tensor:
    """The distinct elements, sorted. Every NaN is distinct."""
    return unique(x, equal_nan=False)
