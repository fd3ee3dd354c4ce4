"""Reshaping, reordering and repeating. Where NumPy gives a view, so do these."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from autodiff.arrays.operands import along, concrete
from tape import ops
from tape.ir import types
from tape.ir.symbolic_sizes import as_size
from tape.ir.types import Axes, Shape, as_shape
from tape.ops import views
from tape.ops.aliasing import as_array, like
from tape.ops.shapes import moved_order
from tape.ops.sorting import lines
from tape.ops.views import matrix_transpose, permute_dims
from tape.recorder import layout
from tape.recorder.composite_cache import cached_composite
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "copy",
    "diagonal", "expand_dims", "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis", "ndim", "permute_dims",
    "ravel", "repeat", "reshape", "resize", "roll", "rollaxis", "rot90", "shape", "size", "squeeze", "swapaxes", "tile",
    "transpose",
]  # fmt: skip

transpose = permute_dims


def shape(x: Any, /) -> Shape:
    """The size of each axis."""
    return as_tensor(x).shape


def ndim(x: Any, /) -> int:
    """The number of axes."""
    return as_tensor(x).ndim


def size(x: Any, /, axis: Axes = None) -> int:
    """The number of elements, in all or along the given axes."""
    x = as_tensor(x)
    return ops.count(x.shape, types.as_axes(axis, x.ndim))


def copy(x: Any, /) -> Tensor:
    """A new array with the same values, which shares no memory. Gradients flow through it."""
    return as_array(ops.copy(x))


def row_major_copy(x: Tensor) -> Tensor:
    """`x.copy()`."""
    result = like(x, ops.copy(x))
    layout.mark(result._value, thread.log, False)
    return result


def reshape(x: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    """The same elements in a new shape, in row-major order, or column-major for "F". One size may be -1.

    The result is a view if NumPy's would be one, unless `copy` is True.
    """
    return _reshaped(as_tensor(x), shape, order, copy=bool(copy))


def _reshaped(x: Tensor, shape: Any, order: str, ravels: bool = False, copy: bool = False) -> Tensor:
    if order == "F":
        return permute_dims(_reshaped(permute_dims(x), as_shape(shape)[::-1], "C", ravels, copy))
    if order not in ("C", "A", "K", None):
        raise ValueError(f'order must be "C" or "F", not {order!r}')
    result = ops.reshape(x, shape)
    return as_array(result) if copy else views.reshaped(x, result, ravels)


def ravel(x: Any, /, order: str = "C") -> Tensor:
    """The elements as a vector: a view if they are contiguous, and otherwise a copy."""
    x = as_tensor(x)
    return _reshaped(x, (x.size,), order, ravels=True)


def flatten(x: Tensor, order: str = "C") -> Tensor:
    """A copy of the elements, as a vector."""
    return _reshaped(x, (x.size,), order, copy=True)


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view of `x` with a new axis of size one at each given position."""
    x = as_tensor(x)
    return views.reshaped(x, ops.expand_dims(x, axis))


def squeeze(x: Any, /, axis: Axes = None) -> Tensor:
    """A view of `x` without the given axes of size one; by default, without all of them."""
    x = as_tensor(x)
    return views.reshaped(x, ops.squeeze(x, axis))


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view of `x` with some axes moved to new positions, and the others in their old order."""
    x = as_tensor(x)
    return permute_dims(x, moved_order(x.ndim, source, destination))


def flip(x: Any, /, axis: Axes = None) -> Tensor:
    """A view of `x`, reversed along the given axes; by default, along all."""
    x = as_tensor(x)
    axes = types.as_axes(axis, x.ndim)
    return x[tuple([slice(None, None, -1 if a in axes else None) for a in range(x.ndim)])]


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of the diagonal of two axes, as a new last axis. A positive `offset` is above the main one."""
    return views.read_only(as_tensor(x), partial(ops.diagonal, offset=offset, axis1=axis1, axis2=axis2))


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """A read-only view of `x`, repeated along new leading axes and along axes of size one."""
    return views.read_only(as_tensor(x), partial(ops.broadcast_to, shape=as_shape(shape)))


def _each(arrays: tuple[Any, ...], shapes: Any) -> Any:
    results = tuple(reshape(x, shapes(x.shape)) for x in map(as_tensor, arrays))
    return results[0] if len(results) == 1 else results


def atleast_1d(*arrays: Any) -> Any:
    """Each argument with at least one axis."""
    return _each(arrays, lambda shape: shape or (1,))


def atleast_2d(*arrays: Any) -> Any:
    """Each argument with at least two axes. A vector becomes a row."""
    return _each(arrays, lambda shape: (1,) * (2 - len(shape)) + shape)


def atleast_3d(*arrays: Any) -> Any:
    """Each argument with at least three axes: `(n,)` becomes `(1, n, 1)`, and `(m, n)` becomes `(m, n, 1)`."""
    return _each(arrays, lambda shape: (1,) * (2 - len(shape)) + shape + (1,) * (len(shape) < 3))


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape to which these shapes broadcast."""
    return types.broadcast_shapes(*map(as_shape, shapes))


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """The arguments, broadcast to one shape."""
    tensors = [as_tensor(x) for x in arrays]
    common = types.broadcast_shapes(*[x.shape for x in tensors])
    return tuple(reshape(x, common) if x.shape == common else broadcast_to(x, common) for x in tensors)


def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = normalize_axis_tuple((axis1, axis2), x.ndim, allow_duplicate=True)
    order[first], order[second] = second, first
    return permute_dims(x, order)


def rollaxis(x: Any, /, axis: int, start: int = 0) -> Tensor:
    """`x` with one axis moved to just before the position `start`."""
    x = as_tensor(x)
    axis = normalize_axis_index(axis, x.ndim)
    start = start if start == x.ndim else normalize_axis_index(start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


def flipud(x: Any, /) -> Tensor:
    """`x` reversed along its first axis."""
    return flip(x, 0)


def fliplr(x: Any, /) -> Tensor:
    """`x` reversed along its second axis."""
    return flip(x, 1)


def rot90(x: Any, /, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """`x` turned `k` times by a right angle, from the first of two axes towards the second."""
    x = as_tensor(x)
    first, second = normalize_axis_tuple(axes, x.ndim)
    flipped = flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@cached_composite
def roll(x: Any, /, shift: Any, axis: Axes = None) -> Tensor:
    """`x` shifted along the given axes, or as a flat vector. What leaves at one end comes back at the other."""
    x = as_tensor(x)
    if axis is None:
        return ops.reshape(roll(ravel(x), shift, 0), x.shape)
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)  # type: ignore[arg-type]
    shifts = list(shift) if isinstance(shift, tuple | list) or getattr(shift, "shape", ()) != () else [shift]
    (count,) = types.broadcast_shapes((len(shifts),), (len(axes),))
    result = x
    for index in range(count):
        result = _rolled(result, shifts[index % len(shifts)], axes[index % len(axes)])
    return ops.copy(x) if result is x else result


def _rolled(x: Tensor, shift: Any, axis: int) -> Tensor:
    length = x.shape[axis]
    if length == 0:
        return x
    if isinstance(shift, Tensor):
        return x[along(axis, (ops.iota(length) - shift) % length)]
    shift = as_size(shift) % length
    if not shift:
        return x
    stays = length - shift
    return ops.concat([ops.slice_along(x, axis, stays, shift), ops.slice_along(x, axis, 0, stays)], axis)


def tile(x: Any, /, reps: Any) -> Tensor:
    """Copies of `x` side by side, so many along each axis."""
    x, reps = as_tensor(x), as_shape(reps)
    pairs = list(zip((1,) * (x.ndim - len(reps)) + reps, (1,) * (len(reps) - x.ndim) + x.shape, strict=True))
    spread = ops.reshaped(x, tuple(n for _, length in pairs for n in (1, length)))
    return ops.reshape(ops.expanded(spread, sum(pairs, ())), [count * length for count, length in pairs])


def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element so many times in a row along an axis; by default, of the flattened tensor."""
    x, axis = lines(atleast_1d(x), axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    counts = concrete(repeats)
    if counts.size and (counts.dtype.kind not in "biu" or counts.min() < 0):
        raise ValueError(f"repeats must be non-negative integers, not {repeats}")
    if counts.size != 1:
        return ops.gather(x, [as_tensor(np.repeat(np.arange(length), counts.astype(np.intp)))], axis)
    count = int(counts.item())
    spread = ops.expand_dims(x, axis + 1)
    if 1 < count <= 4:  # the gradient then adds slices, seven times faster than a sum over so short an axis
        spread = ops.concat([spread] * count, axis + 1)
    spread = ops.expanded(spread, (*before, length, count, *after))
    return ops.reshape(spread, (*before, length * count, *after))


def resize(x: Any, /, new_shape: Any) -> Tensor:
    """The flattened `x`, repeated or cut short to fill a new shape."""
    x, result = ravel(x), ops.zeros_like(x, shape=new_shape)
    return ops.reshape(tile(x, -(-result.size // x.size))[: result.size], result.shape) if x.size else result
