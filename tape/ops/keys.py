"""NumPy's indexing: `x[key]`, `x[key] = values` and `np.add.at`, in terms of slices, gathers and scatters."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tape.errors import TraceError
from tape.ir.symbolic_sizes import Size, slice_range
from tape.ir.types import Shape, Type, broadcast_shapes
from tape.ops.arithmetic import cast, maximum, minimum, where
from tape.ops.creation import asarray
from tape.ops.indexing import (
    INDEX,
    Key,
    checked_index,
    gather,
    gathered_shape,
    out_of_range,
    scatter,
    scatter_extremum,
    slice_,
    slice_update,
)
from tape.ops.shapes import expanded, moveaxis, reshaped
from tape.ops.traced_windows import traced_window
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

_POSITIONS = int | np.integer | Size | None


class Selection(NamedTuple):
    """A key, split into a basic slice and the index arrays that then apply to some of its axes."""

    key: Key
    starts: list[Any]  # integers, or Tensors of one
    shape: Shape  # of the slice
    axes: list[int]
    indices: list[Tensor]
    adjacent: bool  # if not, NumPy puts the indexed axes first


def _as_item(item: Any) -> Any:
    """An entry of a key as None, Ellipsis, a slice, an int, or an array of integers or booleans."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, Tensor):
        return item._as_index()
    if isinstance(item, list | tuple):
        item = as_tensor(item)
        if not item.size:
            return np.zeros(item.shape, np.int64)
        return item._value.data if isinstance(item._value.data, np.ndarray) else item
    if type(item) is Size:
        return as_tensor(item)
    array = np.asarray(item)
    if array.dtype.kind in "biu" and (array.ndim or array.dtype.kind == "b"):
        return array
    try:
        return operator.index(item)
    except TypeError:
        kind = array.dtype if isinstance(item, np.ndarray) else type(item).__name__
        raise IndexError(
            f"only integers, slices, `...`, None and integer or boolean arrays can be indices, not {kind}"
        ) from None


def is_basic(key: Any) -> bool:
    """Whether a key is made of plain integers, slices of them, `...` and None, none of which can change."""
    for item in key if type(key) is tuple else (key,):
        bounds = (item.start, item.stop, item.step) if type(item) is slice else () if item is Ellipsis else (item,)
        for bound in bounds:
            if type(bound) is bool or not isinstance(bound, _POSITIONS) or type(item) is Size:
                return False
    return True


def is_array(item: Any) -> bool:
    """Whether an entry of a key makes NumPy copy. A scalar Tensor counts as the integer that it holds."""
    if isinstance(item, Tensor):
        return item.type.kind == "b" or not item._is_scalar()
    return isinstance(item, np.ndarray | list | tuple | range | bool | np.bool_) or np.ndim(item) > 0


def gives_scalar(key: Any, part: Type) -> bool:
    return not part.ndim and not any(item is Ellipsis for item in (key if type(key) is tuple else (key,)))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype.kind == "b"


def _slice_entry(item: slice, size: int, starts: list[Any]) -> Any:
    if item.start is item.stop is item.step is None:
        return 0, size, 1
    try:
        start, stop, step = item.indices(size)
    except TraceError:  # a placeholder, or an unknown size
        if (window := traced_window(item, size)) is None:
            return slice_range(item, size)
        starts += window[:1] if window[1] else ()
        return window[1] or (0, 0, 1)
    length = len(range(start, stop, step))
    if (
        length
        and step == 1
        and item.start is not None
        and item.stop is not None
        and (item.start < 0) == (item.stop < 0)
    ):
        starts.append(start)  # a window such as x[i : i + 32] can move and keep its shape
        return length
    return (start, length, step) if length else (0, 0, 1)


def select(shape: Shape, key: Any) -> Selection:
    items = [_as_item(item) for item in key] if type(key) is tuple else [_as_item(key)]
    used = ellipses = 0
    advanced = False
    for item in items:
        if type(item) is slice or type(item) is int:
            used += 1
        elif item is Ellipsis:
            ellipses += 1
        elif item is not None:
            used += item.ndim if _is_mask(item) else 1
            advanced = True
    if used > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} axes, and {used} were indexed")
    if ellipses > 1:
        raise IndexError("an index can have only one `...`")
    if not ellipses:
        items.append(Ellipsis)

    entries: list[Any] = []
    starts: list[Any] = []
    sliced: list[int] = []
    axes: list[int] = []
    arrays: list[Any] = []
    places: list[int] = []
    axis = 0
    for place, item in enumerate(items):
        if type(item) is slice:
            entries.append(entry := _slice_entry(item, shape[axis], starts))
            sliced.append(entry if type(entry) is int else entry[1])
            axis += 1
        elif item is None:
            entries.append(None)
            sliced.append(1)
        elif type(item) is int:
            if not -shape[axis] <= item < shape[axis]:
                raise out_of_range(item, shape[axis], "index")
            entries.append(INDEX)
            starts.append(item % shape[axis])
            places.append(place)
            axis += 1
        else:
            width = len(shape) - used if item is Ellipsis else item.ndim if _is_mask(item) else 1
            sizes = shape[axis : axis + width]
            entries += [(0, size, 1) for size in sizes]
            axis += width
            if item is not Ellipsis:
                if not width:  # a lone True or False indexes a new axis
                    entries.append(None)
                    sizes = (1,)
                arrays += _nonzero(item, sizes) if _is_mask(item) else [item]
                axes += range(len(sliced), len(sliced) + len(sizes))
                places.append(place)
            sliced += sizes
    if not advanced:
        return Selection(tuple(entries), starts, tuple(sliced), axes, [], False)
    if len(arrays) > 1 and any(array.size == 0 for array in arrays):  # nothing is picked, so nothing is out of range
        picked = gathered_shape((), arrays, 0)
        arrays = [expanded(as_tensor(array), picked) if array.ndim else array for array in arrays]
    indices = [checked_index(array, sliced[axis]) for array, axis in zip(arrays, axes, strict=True)]
    adjacent = places[-1] - places[0] + 1 == len(places)
    return Selection(tuple(entries), starts, tuple(sliced), axes, indices, adjacent)


def _nonzero(mask: Any, sizes: Shape) -> tuple[np.ndarray, ...]:
    if mask.ndim and any(length not in (size, 0) for length, size in zip(mask.shape, sizes, strict=True)):  # as NumPy
        raise IndexError(f"a boolean index of shape {mask.shape} does not match axes of sizes {sizes}")
    return np.nonzero(np.atleast_1d(mask._array() if isinstance(mask, Tensor) else mask))


def _is_whole(x: Tensor, key: Key) -> bool:
    return key == tuple([(0, size, 1) for size in x.shape])


def _arranged(x: Tensor, selection: Selection) -> tuple[Tensor, int]:
    """The slice of `x` with its indexed axes side by side, and the first of them."""
    if not _is_whole(x, selection.key):
        x = slice_(x, selection.key, selection.starts)
    if selection.adjacent:
        return x, selection.axes[0]
    return moveaxis(x, selection.axes, range(len(selection.axes))), 0


def read(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, as a new tensor."""
    shape = x._value.type.shape
    if type(key) is int and shape and type(shape[0]) is int and 0 <= key < shape[0]:  # 3x faster than `select`
        return slice_(x, (INDEX, *[(0, size, 1) for size in shape[1:]]), (key,))
    if shape and isinstance(key, Tensor | np.ndarray) and key.ndim and key.dtype.kind == "i":  # and 2x
        return gather(x, [checked_index(key, shape[0])])
    return selected_part(x, select(shape, key))


def selected_part(x: Tensor, selection: Selection) -> Tensor:
    if not selection.indices:
        return slice_(x, selection.key, selection.starts)
    part, axis = _arranged(x, selection)
    return gather(part, selection.indices, axis)


def fitted(values: Any, x: Tensor, shape: Shape) -> Tensor:
    """`values` in the dtype of `x` and in `shape`, as assignment converts them."""
    values = values if isinstance(values, Tensor) else asarray(values, x.dtype, device=x.device)
    if values.type.kind == "c" and x.type.kind not in "cb":
        raise TypeError(f"writing {values.dtype} into a {x.dtype} tensor would lose the imaginary part")
    extra = values.ndim - len(shape)
    if extra > 0 and values.shape[:extra] == (1,) * extra:
        values = reshaped(values, values.shape[extra:])
    if values.shape != shape and broadcast_shapes(values.shape, shape) != shape:
        raise ValueError(f"cannot write values of shape {values.shape} into a part of shape {shape}")
    return expanded(cast(values, x.dtype), shape)


def written(x: Tensor, key: Any, values: Any, add: bool = False) -> Tensor:
    """What `x` becomes after `x[key] = values`, or with `add` after `np.add.at(x, key, values)`."""
    if not add and _is_mask(key) and key.shape == x.shape[: key.ndim] and as_tensor(values).ndim == 0:
        mask = reshaped(as_tensor(key), key.shape + (1,) * (x.ndim - key.ndim))
        return where(mask, fitted(values, x, ()), x)  # this needs no look at the mask
    selection = select(x.shape, key)
    if not selection.indices:
        return slice_update(x, fitted(values, x, selection.shape), selection.key, selection.starts, add)
    return _scattered(x, selection, values, partial(scatter, add=add))


def with_extremum(x: Tensor, key: Any, values: Any, largest: bool) -> Tensor:
    """What `x` becomes after `np.maximum.at(x, key, values)`, or `np.minimum.at`."""
    selection = select(x.shape, key)
    if selection.indices:
        return _scattered(x, selection, values, partial(scatter_extremum, largest=largest))
    part = (maximum if largest else minimum)(selected_part(x, selection), fitted(values, x, selection.shape))
    return slice_update(x, part, selection.key, selection.starts)


def _scattered(x: Tensor, selection: Selection, values: Any, function: Callable[..., Tensor]) -> Tensor:
    part, axis = _arranged(x, selection)
    values = fitted(values, x, gathered_shape(part.shape, selection.indices, axis))
    part = function(part, values, selection.indices, axis)
    if not selection.adjacent:
        part = moveaxis(part, range(len(selection.axes)), selection.axes)
    return part if _is_whole(x, selection.key) else slice_update(x, part, selection.key, selection.starts)
