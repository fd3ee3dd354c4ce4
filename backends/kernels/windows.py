from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from backends.registry import Array, kernel
from tape.ops.windows import FRAME, OVERLAP_ADD

MAX_SLICES = 128  # an XLA program takes a window apart slice by slice only up to this size


def padded(xp: Any, x: Array, margins: Sequence[tuple[int, int, int]]) -> Array:
    """`lax.pad` with zeros: how many go before, after and between the elements of each axis."""
    if not any(map(any, margins)):
        return x
    if xp is not np:
        return lax.pad(x, np.zeros((), x.dtype), margins)
    shape, inside, kept = [], [], []
    for size, (before, after, gap) in zip(x.shape, margins, strict=True):
        start, length = before if before > 0 else 0, (size - 1) * (gap + 1) + 1 if size else 0
        shape.append(start + length + (after if after > 0 else 0))
        inside.append(slice(start, start + length, gap + 1))
        kept.append(slice(start - before, start + length + after))
    result = np.zeros(shape, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def strided(x: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A read-only view. `as_strided` takes ten times as long as the constructor, which needs contiguous memory."""
    if not x.flags.c_contiguous or not x.size or x.dtype.kind == "V":
        return as_strided(x, shape, strides, writeable=False)
    view = np.ndarray(shape, x.dtype, x, 0, strides)
    view.flags.writeable = False
    return view


def _along(xp: Any, x: Array, axis: int, before: int, length: int) -> Array:
    """`x` moved `before` places along an axis, and cropped or padded to this length."""
    margins = [(before, length - before - size, 0) if a == axis else (0, 0, 0) for a, size in enumerate(x.shape)]
    return padded(xp, x, margins)


def _part(x: Array, axis: int, start: int, stop: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


@kernel(FRAME, passes=4)
def framed(xp: Any, x: Array, *, axis: int, size: int, stride: int) -> Array:
    count, overlap = (x.shape[axis] - size) // stride + 1, -(-size // stride)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if xp is np:
        strides = (*x.strides[:axis], stride * x.strides[axis], *x.strides[axis:])
        return strided(x, (*before, count, size, *after), strides)
    if overlap > MAX_SLICES:
        return xp.take(x, _places(xp, count, size, stride), axis)
    blocks = count + overlap - 1  # of one stride each. A window is a few of them in a row.
    x = _along(xp, x, axis, 0, blocks * stride).reshape(*before, blocks, stride, *after)
    frames = xp.concatenate([_part(x, axis, start, start + count) for start in range(overlap)], axis + 1)
    return _part(frames, axis + 1, 0, size)


def _places(xp: Any, count: int, size: int, stride: int) -> Array:
    return stride * xp.arange(count)[:, None] + xp.arange(size)


@kernel(OVERLAP_ADD, passes=4)
def overlap_add(xp: Any, frames: Array, *, axis: int, length: int, stride: int) -> Array:
    before, (count, size), after = frames.shape[:axis], frames.shape[axis : axis + 2], frames.shape[axis + 2 :]
    if xp is np and size == stride and count * size == length:
        return frames.reshape(*before, length, *after)
    overlap = -(-size // stride)
    blocks = count + overlap - 1
    if xp is not np and overlap > MAX_SLICES:
        places = (slice(None),) * axis + (_places(xp, count, size, stride),)
        return xp.zeros((*before, length, *after), frames.dtype).at[places].add(frames)
    frames = _along(xp, frames, axis + 1, 0, overlap * stride)
    parts = (_along(xp, _part(frames, axis + 1, i * stride, (i + 1) * stride), axis, i, blocks) for i in range(overlap))
    total = sum(parts, next(parts))
    return _along(xp, total.reshape(*before, blocks * stride, *after), axis, 0, length)
