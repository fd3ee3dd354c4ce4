"""The functions that give views, as NumPy's do. Library code that wants a plain result calls `tape.ops` instead."""

from collections.abc import Callable, Sequence
from typing import Any

from tape.errors import hide_our_frames
from tape.ops import arithmetic, keys, shapes, view_steps
from tape.ops.storage import viewing
from tape.recorder import layout
from tape.recorder.composite_cache import record_cached
from tape.recorder.log import thread
from tape.recorder.record import as_tensor, identity
from tape.recorder.tensor import Tensor

_BOUNDS = {int, type(None)}


def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. The ops of a basic key that is likely to come again are cached, which is three times faster."""
    try:
        entries: list[Any] = [getitem, x._value.type]
        for item in key if type(key) is tuple else (key,):
            if type(item) is slice:
                start, stop, step = item = item.start, item.stop, item.step
                if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                    return _indexed(x, key)
            elif not ((type(item) is int and -256 < item < 256) or item is None or item is Ellipsis):
                return _indexed(x, key)
            entries.append(item)
        part = record_cached(tuple(entries), (x,), keys.read, x, key)
        return viewing(x, part, view_steps.indexed, key) if part._value.type.ndim or Ellipsis in entries else part
    except Exception as error:
        hide_our_frames(error)
        raise


def _indexed(x: Tensor, key: Any) -> Tensor:
    if keys.is_basic(key):
        part = keys.read(x, key)
        return part if keys.gives_scalar(key, part.type) else viewing(x, part, view_steps.indexed, key)
    if type(key) is not tuple and keys.is_array(key):
        return keys.read(x, key)
    selection = keys.select(x.shape, key)
    part = keys.selected_part(x, selection)
    if any(map(keys.is_array, key if type(key) is tuple else (key,))):
        if selection.adjacent and selection.axes[0]:  # NumPy puts the indexed axes first in memory
            layout.mark(part._value, thread.log)
        return part
    return part if keys.gives_scalar(key, part.type) else viewing(x, part, view_steps.selected, selection)


def permuted(x: Tensor, result: Tensor, order: Sequence[int]) -> Tensor:
    """Make `result`, which is `x` with its axes in this order, a view."""
    layout.mark(result._value, thread.log)
    return viewing(x, result, view_steps.permuted, order)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    """A view of `x` with its axes in the given order; by default, reversed."""
    x = as_tensor(x)
    order = range(x.ndim - 1, -1, -1) if axes is None else tuple(map(int, axes))
    return permuted(x, shapes.permute_dims(x, None if axes is None else order), order)


def matrix_transpose(x: Any, /) -> Tensor:
    """A view of `x` with its last two axes swapped."""
    x = as_tensor(x)
    return permuted(x, shapes.matrix_transpose(x), (*range(x._value.type.ndim - 2), -1, -2))


def reshaped(x: Tensor, result: Tensor, ravels: bool = False) -> Tensor:
    """Make `result`, which is `x` in another shape, a view if NumPy's would be one."""
    return viewing(x, result, view_steps.raveling if ravels else view_steps.reshaping, result._value.type.shape)


def read_only(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)`, which only moves elements, as a view that cannot be written."""
    result = function(x)
    result = identity(result) if result is x or result._storage is not None else result
    return viewing(x, result, view_steps.ReadOnly, (result.shape, function))


def real(x: Any, /) -> Tensor:
    """A view of the real part."""
    x = as_tensor(x)
    result = arithmetic.real(x)
    return viewing(x, result, view_steps.Part, False) if x.type.kind == "c" else reshaped(x, result)


def imag(x: Any, /) -> Tensor:
    """A view of the imaginary part."""
    x = as_tensor(x)
    result = arithmetic.imag(x)
    return viewing(x, result, view_steps.Part, True) if x.type.kind == "c" else result
