"""Making tensors: from other arrays, from nested lists, and from nothing."""

from typing import Any

import numpy as np

from tape import hooks
from tape.ir.attrs import Attr
from tape.ir.schema import Schema
from tape.ir.symbolic_sizes import Size, as_size
from tape.ir.types import HOST, PYTHON_SCALARS, Shape, Type, as_dtype, as_shape, float64, int64, type_of
from tape.ops.arithmetic import cast, move
from tape.ops.other_types import refuse_own_meaning
from tape.ops.shapes import broadcast_to, expanded, reshaped, stack
from tape.recorder import record
from tape.recorder.composite_cache import cached_composite
from tape.recorder.log import thread
from tape.recorder.record import apply, identity
from tape.recorder.tensor import Tensor, from_numpy
from tape.recorder.tracing import CONSTANT, constant_attrs

__all__ = [
    "array", "asarray", "constant", "eye", "filled", "full", "full_like", "iota", "ones", "ones_like", "zeros",
    "zeros_like",
]  # fmt: skip

MAX_NESTING = 64  # NumPy's limit on the number of axes


def _holds_tensor(source: Any, depth: int = 0) -> bool:
    if depth > MAX_NESTING:
        raise ValueError(f"lists are nested more than {MAX_NESTING} deep")
    kinds = set(map(type, source))
    if any(issubclass(kind, Tensor | Size | np.ma.MaskedArray) for kind in kinds):
        return True
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and any(_holds_tensor(item, depth + 1) for item in source if isinstance(item, list | tuple))


def _convert(source: Any, dtype: np.dtype | None = None) -> Tensor:
    if isinstance(source, Tensor):
        return source if dtype is None else cast(source, dtype)
    if isinstance(source, list | tuple) and _holds_tensor(source):
        return stack([_convert(item, dtype) for item in source])
    if type(source) in PYTHON_SCALARS or isinstance(source, np.generic):
        array = from_numpy(source, dtype)  # NumPy checks the range and picks the dtype
        return record.scalar(array._value.data.item(), array.type)
    if type(source) is Size:
        return _convert(apply(SIZE, size=as_size(source)), dtype)
    if isinstance(source, np.ma.MaskedArray):
        refuse_own_meaning(source)
    return from_numpy(source, dtype)


# An unknown size used as a number. It is weak, like the Python integer that it stands for.
SIZE = Schema(
    "Size", lambda *, size: type_of((), int64, weak=True), arity=0, differentiable=False, attrs={"size": Attr("size")}
)


def as_operand(source: Any) -> Tensor:
    """A Tensor for an op's operand that is neither one nor a Python number."""
    if type(source) is not np.ndarray:
        refuse_own_meaning(source)
    return _convert(source)


def placed(x: Tensor, device: str | None) -> Tensor:
    """A new tensor on `device`, or on the default one."""
    device = thread.device if device is None else device
    return x if device == HOST == x.device else move(x, device)


def asarray(source: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from a number, an array, or nested lists that may hold Tensors. Arrays are copied."""
    device = device and hooks.device_name(device)
    result = _convert(source, None if dtype is None else as_dtype(dtype))
    if device is not None or not isinstance(source, Tensor):
        result = placed(result, device)
    if copy is False and result is not source:
        raise ValueError("a tensor cannot share memory with this source, and copy=False forbids a copy")
    return identity(result) if copy and result is source else result


def array(
    source: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = True, ndmin: int = 0
) -> Tensor:
    """As `asarray`, but always a new tensor. Leading axes of size one bring it up to `ndmin` axes."""
    x = asarray(source, dtype, device=device, copy=copy)
    return reshaped(x, (1,) * (ndmin - x.ndim) + x.shape)


def constant(number: Any, dtype: np.dtype) -> Tensor:
    """A scalar that is compiled into the program. Only for numbers that never change."""
    return apply(CONSTANT, **constant_attrs(number, type_of((), dtype)))


def filled(number: Any, type_: Type) -> Tensor:
    """A constant tensor of this type."""
    return expanded(placed(constant(number, type_.dtype), type_.device), type_.shape)


def _fill(number: int, shape: Any, dtype: Any, device: str | None) -> Tensor:
    scalar = placed(constant(number, float64 if dtype is None else as_dtype(dtype)), device)
    return expanded(scalar, as_shape(shape))


def _like(x: Any, shape: Any, dtype: Any, device: str | None) -> tuple[Shape, Any, str]:
    x = record.as_tensor(x)
    return x.shape if shape is None else shape, x.dtype if dtype is None else dtype, device or x.device


@cached_composite
def zeros(shape: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros, float64 by default."""
    return _fill(0, shape, dtype, device)


@cached_composite
def ones(shape: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of ones, float64 by default."""
    return _fill(1, shape, dtype, device)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor filled with one value, in which it is differentiable."""
    return broadcast_to(asarray(fill_value, dtype, device=device), shape)


def zeros_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: str | None = None) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    shape, dtype, device = _like(x, shape, dtype, device)
    return zeros(shape, dtype, device=device)


def ones_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: str | None = None) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    shape, dtype, device = _like(x, shape, dtype, device)
    return ones(shape, dtype, device=device)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: str | None = None) -> Tensor:
    """One value in the shape, dtype and device of `x`."""
    shape, dtype, device = _like(x, shape, dtype, device)
    return full(shape, fill_value, dtype, device=device)


IOTA = Schema(
    "Iota", lambda *, size: type_of((size,), int64), arity=0, differentiable=False, attrs={"size": Attr("size")}
)


def iota(size: int) -> Tensor:
    """The integers from 0 to `size - 1`."""
    return apply(IOTA, size=size)


@cached_composite
def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """Ones on the diagonal that is `k` places to the right of the main one, and zeros elsewhere."""
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    if rows < 0 or columns < 0:
        raise ValueError(f"a shape cannot have a negative size: {(rows, columns)}")
    ones = iota(columns) - iota(rows)[:, None] == max(min(k, 2**62), -(2**62))
    return placed(cast(ones, float64 if dtype is None else as_dtype(dtype)), device)
