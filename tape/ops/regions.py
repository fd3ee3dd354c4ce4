"""Parts of a tensor, composed from slices and gathers: triangles, diagonals, flips, margins and picks."""

import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tape.ir.types import Axes, Shape, as_axes
from tape.ops.arithmetic import where
from tape.ops.creation import filled, full_like, iota
from tape.ops.indexing import checked_index, gather, slice_, slice_update
from tape.ops.shapes import moveaxis, reshaped
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["diagonal", "flip", "pad", "picked", "positions", "take_along_axis", "tril", "triu"]


def positions(shape: Shape, axis: int) -> Tensor:
    """The positions along one axis, shaped to broadcast against `shape`."""
    return reshaped(iota(shape[axis]), (shape[axis], *[1] * (len(shape) - 1 - axis % len(shape))))


def _offsets(x: Tensor) -> Tensor:
    """How far each element of a matrix is to the right of the main diagonal. A vector stands for every row."""
    if not x.ndim:
        raise ValueError(f"a triangle needs at least one axis, and got {x.type}")
    shape = x.shape[-2:] if x.ndim > 1 else x.shape * 2
    return positions(shape, 1) - positions(shape, 0)


@cached_composite
def tril(x: Any, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`-th diagonal."""
    x = as_tensor(x)
    return where(_offsets(x) <= k, x, False)


@cached_composite
def triu(x: Any, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`-th diagonal."""
    x = as_tensor(x)
    return where(_offsets(x) >= k, x, False)


@cached_composite
def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal of two axes, as a new last axis. A positive `offset` is above the main diagonal."""
    x, offset = as_tensor(x), operator.index(offset)
    if x.ndim < 2:
        raise ValueError(f"a diagonal needs at least two axes, and got {x.type}")
    if (axis1, axis2) not in ((-2, -1), (x.ndim - 2, x.ndim - 1)):
        x = moveaxis(x, (axis1, axis2), (-2, -1))
    *stack, rows, columns = x.shape
    row, column = (min(max(start, 0), 2**62) for start in (-offset, offset))
    length = rows if offset == 0 and rows == columns else max(min(rows - row, columns - column), 0)
    steps = iota(length)  # a strided slice would do, but XLA takes several times as long over its gradient
    return gather(x, [steps + start if start else steps for start in (row, column)], len(stack))


@cached_composite
def flip(x: Any, /, axis: Axes = None) -> Tensor:
    """`x` reversed along the given axes; by default, along all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    return slice_(x, tuple((n - 1, n, -1) if a in axes and n != 0 else (0, n, 1) for a, n in enumerate(x.shape)))


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: Any = 0) -> Tensor:
    """`x` in a margin of `value`. `widths` holds `(before, after)` for each of the last axes."""
    margins = list(zip([(0, 0)] * (x.ndim - len(widths)) + list(widths), x.shape, strict=True))
    shape = tuple(before + size + after for (before, after), size in margins)
    key = tuple((before, size, 1) for (before, _), size in margins)
    literal = type(value) is int and value in (0, 1)
    return slice_update(
        filled(value, x.type.with_shape(shape)) if literal else full_like(x, value, shape=shape), x, key
    )


def picked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis` for a non-negative axis, and indices that are known to be in range."""
    return gather(x, [indices if a == axis else positions(x.shape, a) for a in range(x.ndim)])


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> Tensor:
    """For each line of `x` along `axis`, the elements that the matching line of `indices` names."""
    x, indices = as_tensor(x), as_tensor(indices)
    if axis is None:
        x, axis = reshaped(x, (x.size,)), 0
    if indices.ndim != x.ndim:
        raise ValueError(f"the indices {indices.type} must have as many axes as the tensor {x.type}")
    axis = normalize_axis_index(axis, x.ndim)
    return picked(x, checked_index(indices, x.shape[axis]), axis)
