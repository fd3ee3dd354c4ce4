"""Making tensors: ranges, grids and special matrices."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.arrays import shapes
from tape import ops
from tape.ir.symbolic_sizes import as_size
from tape.ir.types import KINDS, as_dtype, as_shape, float64, int64, promote, type_of
from tape.ops import eye, tril, triu
from tape.ops.aliasing import as_array, is_contiguous
from tape.ops.arithmetic import promoted
from tape.ops.creation import placed
from tape.ops.kinds import dividing
from tape.recorder import layout
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "arange", "array", "asanyarray", "asarray", "ascontiguousarray", "diag", "diag_indices", "diagflat", "empty",
    "empty_like", "eye", "full", "full_like", "geomspace", "identity", "indices", "linspace", "logspace", "meshgrid",
    "ones", "ones_like", "tri", "tril", "tril_indices", "triu", "triu_indices", "vander", "zeros", "zeros_like",
]  # fmt: skip


def _making_arrays(function: Any) -> Callable[..., Tensor]:
    """With no axes, the function's result is an array that can be updated in place, and not a scalar."""
    return functools.wraps(function)(lambda *args, **kwargs: as_array(function(*args, **kwargs)))


def _making_arrays_like(function: Any) -> Callable[..., Tensor]:
    """The same, for a function whose result NumPy lays out like its first argument."""

    @functools.wraps(function)
    def making(x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        result = function(x, *args, **kwargs)
        if isinstance(x, Tensor):
            layout.inherit(result._value, x._value, thread.log)
        return as_array(result)

    return making


zeros, ones, full = map(_making_arrays, (ops.zeros, ops.ones, ops.full))
zeros_like, ones_like, full_like = map(_making_arrays_like, (ops.zeros_like, ops.ones_like, ops.full_like))


def asarray(source: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from a number, an array, or nested lists that may hold Tensors. NumPy's arrays are copied."""
    x = ops.asarray(source, dtype, device=device, copy=copy)
    if not x._is_scalar() or copy is False:
        return x
    return as_array(ops.astype(x, x.dtype, copy=x is source))


def array(
    source: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = True, ndmin: int = 0
) -> Tensor:
    """As `asarray`, but always a new tensor. Leading axes of size one bring it up to `ndmin` axes."""
    x = asarray(source, dtype, device=device, copy=copy)
    return x if x.ndim >= ndmin else shapes.reshape(x, (1,) * (ndmin - x.ndim) + x.shape)


asanyarray, empty, empty_like = asarray, zeros, zeros_like


def ascontiguousarray(x: Any, /, dtype: Any = None) -> Tensor:
    """A tensor with at least one axis: `x` itself if NumPy would surely hold it in row-major order, or else a copy."""
    x = array(x, dtype, copy=None, ndmin=1)
    return x if is_contiguous(x) else shapes.row_major_copy(x)


def identity(n: int, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype, device=device)


def arange(start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Evenly spaced values from `start` up to but not including `stop`. Differentiable in `start` and `step`."""
    given = (0, start, step) if stop is None else (start, stop, 1 if step is None else step)
    first, last, stride = numbers = [x.item() if hasattr(x, "item") else x for x in given]
    if stride == 0:
        raise ZeroDivisionError("the step of a range cannot be zero")
    whole = not any(isinstance(number, float) for number in numbers)
    size = max(-((first - last) // stride) if whole else math.ceil((last - first) / stride), 0)
    dtype = (int64 if whole else float64) if dtype is None else as_dtype(dtype)
    result = ops.iota(size)
    if KINDS[dtype] in "iu":  # as in NumPy, the first two values set the step; arithmetic wraps, so any uint64 fits
        first, stride = ((int(n) + 2**63) % 2**64 - 2**63 for n in (first, int(first + stride) - int(first)))
        result = result if stop is None and stride == 1 else result * stride + first
    else:
        result = ops.cast(result, float64) * given[2] + given[0]
    return placed(ops.cast(result, dtype), device)


def _converted(x: Tensor, dtype: Any, axis: int) -> Tensor:
    return ops.moveaxis(x if dtype is None else ops.cast(x, as_dtype(dtype)), 0, axis)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, in both of which it is differentiable."""
    num = as_size(num)
    if num < 0:
        raise ValueError(f"the number of samples cannot be negative, and is {num}")
    start, stop = promoted(dividing, start, stop)
    span, gaps = stop - start, num - bool(endpoint)
    step = span / gaps if gaps > 0 else full_like(span, math.nan)
    places = ops.positions((num, *span.shape), 0)
    result = ops.cast(places, span.dtype) * (step if gaps > 0 else zeros_like(span)) + start
    if endpoint and num > 1:
        result = ops.where(places == gaps, stop, result)
    if dtype is not None and KINDS[as_dtype(dtype)] in "iu":
        result = ops.floor(result)
    result = _converted(result, dtype, axis)
    result = placed(result, device) if device or result.device == "cpu" else result
    return (result, step) if retstep else result


def logspace(
    start: Any, stop: Any, /, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Tensor:
    """`num` values from `base ** start` to `base ** stop`, evenly spaced on a logarithmic scale."""
    start, stop, base = promoted(dividing, start, stop, base)
    return _converted(base ** linspace(start + zeros_like(base), stop, num, endpoint), dtype, axis)


def geomspace(
    start: Any, stop: Any, /, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    """`num` values from `start` to `stop`, each a constant multiple of the one before."""
    start, stop, _ = promoted(dividing, start, stop, zeros((), dtype))
    sign = ops.stop_gradient(ops.sign(start))
    result = sign * ops.exp(linspace(ops.log(start / sign), ops.log(stop / sign), num, endpoint))
    places = ops.positions(result.shape, 0)
    result = ops.where(places == 0, start, ops.where(places == num - bool(endpoint), stop, result))
    return _converted(result, dtype, axis)


def meshgrid(*vectors: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector spread over the grid that they span. "xy" swaps the first two axes, and "ij" does not."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing must be "xy" or "ij", not {indexing!r}')
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    tensors = [as_tensor(x) for x in vectors]
    shape = tuple(tensors[axis].size for axis in axes)
    lines = [
        ops.reshape(x, [size if a == axis else 1 for a, size in enumerate(shape)])
        for x, axis in zip(tensors, axes, strict=True)
    ]
    return tuple(line if sparse else ops.expanded(line, shape) for line in lines)


def indices(dimensions: Any, dtype: Any = int64, sparse: bool = False) -> Any:
    """For each axis of a grid, every element's position along it."""
    grids = meshgrid(*[arange(size, dtype=dtype) for size in as_shape(dimensions)], sparse=sparse, indexing="ij")
    return grids if sparse else ops.stack(grids) if grids else zeros(0, dtype)


def diag(x: Any, /, k: int = 0) -> Tensor:
    """The `k`-th diagonal of a matrix, or the matrix that has a vector on that diagonal."""
    x = as_tensor(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, and got {x.type}")
    return shapes.diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


def diagflat(x: Any, /, k: int = 0) -> Tensor:
    """The matrix that has the flattened `x` on its `k`-th diagonal."""
    x, k = as_tensor(x), operator.index(k)
    size = x.size + abs(k)
    key = ((k if k >= 0 else -k * size, x.size, size + 1),)
    flat = ops.slice_update(zeros_like(x, shape=size * size), ops.reshaped(x, (x.size,)), key, add=True)
    return ops.reshape(flat, (size, size))


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """A matrix with ones on and below its `k`-th diagonal, and zeros above."""
    return tril(ones((N, N if M is None else M), dtype), k)


def vander(x: Any, /, N: int | None = None, increasing: bool = False) -> Tensor:
    """The matrix whose `N` columns are the powers of a vector, by default from the highest down."""
    x = as_tensor(x)
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, and got {x.type}")
    x = ops.cast(x, promote(x.type, type_of((), int64)))
    powers = ops.cumprod(ops.where(ops.iota(x.size if N is None else N) == 0, 1, x[:, None]), 1)
    return powers if increasing else ops.flip(powers, 1)


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The indices of the main diagonal of a tensor whose axes all have size `n`."""
    return tuple(map(asarray, np.diag_indices(n, ndim)))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns of the lower triangle of an `n` by `m` matrix."""
    return tuple(map(asarray, np.tril_indices(n, k, m)))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns of the upper triangle of an `n` by `m` matrix."""
    return tuple(map(asarray, np.triu_indices(n, k, m)))
