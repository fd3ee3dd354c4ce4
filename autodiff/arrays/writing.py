"""NumPy's functions that write in place. Each is a form of `x[key] = values`."""

import math
from typing import Any

import numpy as np

from autodiff.arrays.indexing import flatnonzero, in_range
from autodiff.arrays.shapes import ravel, resize
from tape import ops
from tape.ops import aliasing, keys
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"]


def write(x: Any, key: Any, values: Any, add: bool = False) -> None:
    """`x[key] = values`, or `np.add.at(x, key, values)`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"only a Tensor can be written in place, not a {type(x).__name__}. Make one with ad.array.")
    aliasing.write(x, key, values, add)


def write_result(out: Tensor, result: Any, casting: Any = "same_kind") -> Tensor:
    """Put a function's result into its argument `out`."""
    result = as_tensor(result)
    if result.shape != out.shape:
        raise ValueError(f"the result has the shape {result.shape}, and `out` has {out.shape}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot store a {result.dtype} result in {out.dtype} by the casting rule {casting!r}")
    write(out, ..., ops.cast(result, out.dtype))
    return out


def copyto(dst: Tensor, src: Any, *, where: Any = True) -> None:
    """Write `src` into `dst` where a mask is true."""
    write(dst, ..., src if where is True else ops.where(where, keys.fitted(src, dst, dst.shape), dst))


def put(x: Tensor, /, ind: Any, v: Any, mode: str = "raise") -> None:
    """Write values, repeated as needed, at row-major positions of `x`."""
    places = ravel(in_range(ind, x.size, mode))
    if as_tensor(v).size:
        write(x, ..., keys.written(ravel(x), places, resize(v, places.size)).reshape(x.shape))


def putmask(x: Tensor, /, mask: Any, values: Any) -> None:
    """Where the mask is true, write the element of `values`, repeated as needed, at the same row-major position."""
    copyto(x, resize(values, x.shape), where=ops.reshape(mask, x.shape))


def place(x: Tensor, /, mask: Any, vals: Any) -> None:
    """Write the values in turn, repeated as needed, where the mask is true."""
    put(x, flatnonzero(ops.reshape(mask, x.shape)), vals)


def put_along_axis(x: Tensor, /, indices: Any, values: Any, axis: int | None) -> None:
    """Write values at the places that `take_along_axis` would read."""
    places = ops.take_along_axis(ops.reshaped(ops.iota(x.size), x.shape), indices, axis)
    put(x, places, keys.fitted(values, x, places.shape))


def fill_diagonal(x: Tensor, /, val: Any, wrap: bool = False) -> None:
    """Write values, repeated as needed, on the main diagonal. With `wrap`, it starts again down a tall matrix."""
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or axes of equal length, and got {x.type}")
    step = sum(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    put(x, ops.iota(-(-x.size // step) if wrap else min(x.shape)) * step, val)
