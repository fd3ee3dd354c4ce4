"""NumPy's functions that write in place. Each gives the tensor a new Value, as `x[key] = values` does."""

import gc
import math
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from autodiff.arrays.indexing import flatnonzero, in_range
from autodiff.arrays.shapes import ravel, resize
from tape import ops
from tape.errors import user_frame
from tape.log import thread
from tape.ops import keys
from tape.ops.indexing import SLICE
from tape.ops.shapes import RESHAPE, TRANSPOSE
from tape.recorder import as_tensor
from tape.tensor import Tensor

__all__ = ["copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"]

MAX_HOPS = 6  # from a variable to a tensor, as in `model.layers[0].weights`


def write(x: Any, key: Any, values: Any, add: bool = False) -> None:
    """`x[key] = values`, or `np.add.at(x, key, values)`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"only a Tensor can be written in place, not a {type(x).__name__}. Make one with ad.array.")
    if _is_nameless_view(x):
        raise ValueError(
            "this write would be lost: a slice, reshape or transpose is a new tensor and shares no memory. "
            "Write t[key] = values."
        )
    x._rebind(keys.written(x, key, values, add))


def _is_nameless_view(x: Tensor) -> bool:
    """Whether `x` would be a view in NumPy, and none of the caller's variables leads to it."""
    log = thread.log
    position = log.position(x._value)
    if position is None or log.nodes[position][0].schema not in (SLICE, RESHAPE, TRANSPOSE):
        return False
    frame = user_frame()
    level = [*frame.f_locals.values(), *frame.f_globals.values()]
    for _ in range(MAX_HOPS):
        if any(item is x for item in level):
            return False
        holders = {id(item): item for item in level if not isinstance(item, ModuleType | FunctionType | type)}
        level = gc.get_referents(*holders.values())
    return True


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
