"""Reductions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tape.ir.schema import Draw, Schema
from tape.ir.types import Axes, Shape, Type, as_axes, as_dtype, bool_, int64, type_of
from tape.ir.validation import NonNegative, need
from tape.ops.arithmetic import cast
from tape.ops.kinds import dividing, reduction
from tape.ops.shapes import reshaped
from tape.recorder.composite_cache import record_cached
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["all", "any", "argmax", "argmin", "count", "kept_shape", "max", "mean", "min", "reduce", "sum", "sum_to"]


def accumulating(x: Type) -> np.dtype:
    """NumPy sums and multiplies integers and booleans in 64 bits."""
    return x.dtype if x.inexact else np.dtype(np.uint64 if x.kind == "u" else np.int64)


SUM = reduction("Sum", accumulating, linear=True)
MEAN = reduction("Mean", dividing, linear=True)
MAX = reduction("Max", needs_element=True, selects=True, complex=False)
MIN = reduction("Min", needs_element=True, selects=True, complex=False)
ALL = reduction("All", lambda x: bool_, differentiable=False)
ANY = reduction("Any", lambda x: bool_, differentiable=False)


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """The shape of a reduction with `keepdims`."""
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def count(shape: Shape, axes: tuple[int, ...]) -> int:
    """How many elements each result of a reduction stands for."""
    return math.prod(shape[axis] for axis in axes)


def reduce(schema: Schema, x: Any, axis: Axes, keepdims: bool, dtype: Any = None) -> Tensor:
    """Record a reduction with NumPy's arguments."""
    if isinstance(x, Tensor) and dtype is None and (axis is None or type(axis) is int):
        return record_cached((schema, x._value.type, axis, keepdims), (x,), _reduce, x, schema, axis, keepdims, None)
    return _reduce(x, schema, axis, keepdims, dtype)


def _reduce(x: Any, schema: Schema, axis: Axes, keepdims: bool, dtype: Any) -> Tensor:
    x = as_tensor(x) if dtype is None else cast(as_tensor(x), as_dtype(dtype))
    type_ = x._value.type
    axes = as_axes(axis, type_.ndim)
    result = apply(schema, x, axes=axes)
    if dtype is not None:
        result = cast(result, type_.dtype)
    return reshaped(result, kept_shape(type_.shape, axes)) if keepdims else result


def sum(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum over the given axes; by default, over all."""
    return reduce(SUM, x, axis, keepdims, dtype)


def mean(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean over the given axes; by default, over all."""
    return reduce(MEAN, x, axis, keepdims, dtype)


def max(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element along the given axes. Ties share the gradient evenly."""
    return reduce(MAX, x, axis, keepdims)


def min(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element along the given axes. Ties share the gradient evenly."""
    return reduce(MIN, x, axis, keepdims)


def all(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element along the given axes is nonzero."""
    return reduce(ALL, x, axis, keepdims)


def any(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element along the given axes is nonzero."""
    return reduce(ANY, x, axis, keepdims)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape`, by summing."""
    if x.shape == shape:
        return x
    extra = x.ndim - len(shape)
    axes = [axis for axis, size in enumerate(x.shape) if size != 1 and (axis < extra or shape[axis - extra] == 1)]
    return reshaped(sum(x, axes) if axes else x, shape)


def _position_reduction(name: str) -> Schema:
    def infer(x: Type, *, axes: tuple[int]) -> Type:
        return type_of(MAX.infer(x, axes=axes).shape, int64)

    def sample(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
        shape = draw.shape(min_rank=1, min_size=1)
        return [draw.array(*shape)], {"axes": (draw.choice(range(len(shape))),)}

    def validate(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
        need(len(attrs["axes"]) == 1, "it takes one axis")

    return Schema(name, infer, kind="reduction", arity=1, differentiable=False, validate=validate, sample=sample)


ARG_MAX, ARG_MIN = _position_reduction("ArgMax"), _position_reduction("ArgMin")


def _position(schema: Schema, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is not None:
        return reduce(schema, x, normalize_axis_index(axis, x.ndim), keepdims)
    return reshaped(reduce(schema, reshaped(x, (x.size,)), 0, False), (1,) * (x.ndim * keepdims))


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along an axis; by default, in the flattened tensor."""
    return _position(ARG_MAX, as_tensor(x), axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along an axis; by default, in the flattened tensor."""
    return _position(ARG_MIN, as_tensor(x), axis, keepdims)
