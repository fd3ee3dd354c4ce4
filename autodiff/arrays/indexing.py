"""Taking and choosing elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.arrays.creation import meshgrid
from autodiff.arrays.shapes import broadcast_arrays, ravel
from tape import ops
from tape.ir.types import Axes, as_axes, as_shape, bool_, int64, promote
from tape.ops import take_along_axis, views
from tape.ops.aliasing import as_array
from tape.ops.arithmetic import promoted
from tape.ops.sorting import lines
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "apply_along_axis", "argwhere", "choose", "compress", "extract", "flatnonzero", "ix_", "nonzero", "piecewise",
    "ravel_multi_index", "select", "sliding_window_view", "take", "take_along_axis", "unravel_index", "where",
]  # fmt: skip


def in_range(indices: Any, size: int, mode: str, wrap: bool = True) -> Tensor:
    """Indices in `range(size)`, by NumPy's three ways to treat the others."""
    x = as_tensor(indices)
    x = ops.cast(x, int64) if x.type.kind == "b" or x.size == 0 else x
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'mode must be "raise", "wrap" or "clip", not {mode!r}')
    if mode == "raise" or size == 0 or x.type.inexact:
        return ops.checked_index(x, size, wrap)
    return ops.cast(x, int64) % size if mode == "wrap" else ops.clip(ops.cast(x, int64), 0, size - 1)


def take(x: Any, /, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """The slices at the given positions along an axis; by default, elements of the flattened tensor."""
    x, axis = lines(x, axis)
    return ops.gather(x, [in_range(indices, x.shape[axis], mode)], axis)


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the nonzero elements."""
    x = as_tensor(x)
    if not x.ndim:
        raise ValueError("nonzero needs at least one axis. Use ad.atleast_1d first.")
    return tuple(ops.asarray(found, device=x.device) for found in np.nonzero(x._array()))


def flatnonzero(x: Any, /) -> Tensor:
    """The positions of the nonzero elements in the flattened tensor."""
    return nonzero(ravel(x))[0]


def argwhere(x: Any, /) -> Tensor:
    """The positions of the nonzero elements, one in each row."""
    x = as_tensor(x)
    return ops.asarray(np.argwhere(x._array()), device=x.device)


def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    """`x` where the condition holds and `y` elsewhere. The other side adds exactly zero to the gradient.

    With the condition alone, it is `nonzero`.
    """
    if x is not None and y is not None:
        return as_array(ops.where(condition, x, y))
    if x is not y:
        raise ValueError("where needs both x and y, or neither")
    return nonzero(condition)


def compress(condition: Any, x: Any, /, axis: int | None = None) -> Tensor:
    """The slices along an axis for which a vector of flags is true."""
    if as_tensor(condition).ndim != 1:
        raise ValueError(f"the condition must be a vector, not {as_tensor(condition).type}")
    return take(x, flatnonzero(condition), axis)


def extract(condition: Any, x: Any, /) -> Tensor:
    """The elements for which the condition holds, as a vector."""
    return take(x, flatnonzero(condition))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """For each element, the choice whose condition is the first to hold, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"select needs one choice per condition, and got {len(choicelist)} for {len(condlist)}")
    *choices, result = promoted(promote, *choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = ops.where(condition, choice, result)
    return result


def piecewise(x: Any, /, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
    """For each element, the function or number whose condition is the last to hold. One more is the default.

    Each function must work element by element: it is given all of `x`.
    """
    x, conditions = as_tensor(x), as_tensor(condlist)
    conditions = conditions[None] if conditions.ndim <= x.ndim else conditions
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"piecewise got {len(funclist)} functions for {len(conditions)} conditions")
    pieces = [ops.asarray(f(x, *args, **kwargs) if callable(f) else f, x.dtype) for f in funclist]
    default = pieces.pop() if len(pieces) > len(conditions) else ops.zeros_like(x)
    return ops.expanded(select(list(conditions)[::-1], pieces[::-1], default), x.shape)


def choose(indices: Any, /, choices: Sequence[Any], *, mode: str = "raise") -> Tensor:
    """For each element, the choice that its index names."""
    indices, *options = broadcast_arrays(indices, *promoted(promote, *choices))
    return ops.picked(ops.stack(options), in_range(indices, len(options), mode, wrap=False)[None], 0)[0]


def ix_(*vectors: Any) -> tuple[Tensor, ...]:
    """Index arrays that select every combination of the given positions or flags."""
    tensors = [as_tensor(x) for x in vectors]
    if odd := [x.type for x in tensors if x.ndim != 1]:
        raise ValueError(f"ix_ needs vectors, and got {odd[0]}")
    places = [flatnonzero(x) if x.dtype == bool_ or x.size == 0 else x for x in tensors]
    return meshgrid(*places, sparse=True, indexing="ij")


def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    """For each axis of `shape`, the positions that row-major positions stand for."""
    shape = as_shape(shape)
    flat = in_range(indices, math.prod(shape), "raise", wrap=False)
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def ravel_multi_index(multi_index: Sequence[Any], dims: Any, mode: str = "raise") -> Tensor:
    """The row-major positions in a tensor of shape `dims` that one index array per axis stands for."""
    flat = ops.zeros((), int64)
    for index, size in zip(multi_index, as_shape(dims), strict=True):
        flat = flat * size + in_range(index, size, mode, wrap=False)
    return flat


def sliding_window_view(x: Any, /, window_shape: Any, axis: Axes = None) -> Tensor:
    """A read-only view of every window of the given lengths along the given axes, as new last axes."""
    return views.read_only(as_tensor(x), lambda x: _windows(x, window_shape, axis))


def _windows(x: Tensor, window_shape: Any, axis: Axes) -> Tensor:
    axes = range(x.ndim) if axis is None else [as_axes(a, x.ndim)[0] for a in as_shape(axis)]
    if len(axes) != len(as_shape(window_shape)):
        raise ValueError(f"the window {window_shape} needs one length for each of the axes {tuple(axes)}")
    for a, length in zip(axes, as_shape(window_shape), strict=True):
        if not 0 <= length <= x.shape[a]:
            raise ValueError(f"a window of length {length} does not fit in axis {a} of {x.type}")
        places = ops.iota(x.shape[a] - length + 1)[:, None] + ops.iota(length)
        x = ops.moveaxis(ops.gather(x, [places], a), a + 1, -1)
    return x


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`func1d` of each line along an axis, in a Python loop. `ad.vmap` is faster."""
    x, axis = lines(arr, axis)
    x = ops.moveaxis(x, axis, -1)
    results = ops.stack([func1d(line, *args, **kwargs) for line in x.reshape(math.prod(x.shape[:-1]), x.shape[-1])])
    results = ops.reshaped(results, x.shape[:-1] + results.shape[1:])
    return ops.moveaxis(results, range(x.ndim - 1, results.ndim), range(axis, axis + results.ndim - x.ndim + 1))
