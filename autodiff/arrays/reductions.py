"""Sums, products and extremes, whole and running, and their forms that skip NaN."""

import math
from collections.abc import Callable
from typing import Any

from autodiff.arrays.operands import masked, pad_along
from autodiff.arrays.shapes import atleast_1d
from tape import ops
from tape.ir.schema import Schema
from tape.ir.types import Axes, bool_
from tape.ops import cumprod, cumsum
from tape.ops.cumulative import PROD
from tape.ops.reductions import ALL, ANY, MAX, MIN, SUM, reduce
from tape.ops.sorting import lines
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "all", "amax", "amin", "any", "count_nonzero", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "max",
    "min", "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmin", "nanprod", "nansum", "prod", "ptp",
    "sum",
]  # fmt: skip


def sum(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """The sum over the given axes, by default all, of `initial` and the elements that `where` selects."""
    total = reduce(SUM, x if where is None else masked(x, where, False), axis, keepdims, dtype)
    return total if initial is None else total + ops.asarray(initial, total.dtype)


def prod(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """The product over the given axes, by default all. Its derivatives are exact where there are zeros."""
    total = reduce(PROD, masked(x, where, True), axis, keepdims, dtype)
    return total if initial is None else total * ops.asarray(initial, total.dtype)


def _extreme(schema: Schema, x: Any, axis: Axes, keepdims: bool, initial: Any, where: Any) -> Tensor:
    if initial is None:
        if where is not None and where is not True:
            raise ValueError("an extreme with `where` needs `initial`, the result when nothing is selected")
        return reduce(schema, x, axis, keepdims)
    x = as_tensor(x)
    initial = ops.asarray(initial, x.dtype)
    if x.size == 0:
        return ops.broadcast_to(initial, reduce(SUM, x, axis, keepdims).shape)
    combine = ops.maximum if schema is MAX else ops.minimum
    return combine(reduce(schema, masked(x, where, initial), axis, keepdims), initial)


def max(x: Any, /, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = None) -> Tensor:
    """The largest element along the given axes; by default, of all. Ties share the gradient evenly."""
    return _extreme(MAX, x, axis, keepdims, initial, where)


def min(x: Any, /, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = None) -> Tensor:
    """The smallest element along the given axes; by default, of all. Ties share the gradient evenly."""
    return _extreme(MIN, x, axis, keepdims, initial, where)


amax, amin = max, min


def all(x: Any, /, axis: Axes = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """Whether every element along the given axes is nonzero."""
    return reduce(ALL, masked(x, where, True), axis, keepdims)


def any(x: Any, /, axis: Axes = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """Whether some element along the given axes is nonzero."""
    return reduce(ANY, masked(x, where, False), axis, keepdims)


def ptp(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element minus the smallest."""
    return max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)


def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements along the given axes are nonzero."""
    return sum(ops.cast(as_tensor(x), bool_), axis, keepdims=keepdims)


def _cumulative(scan: Callable[..., Tensor], first: int | None, x: Any, axis: int | None, dtype: Any) -> Tensor:
    x = atleast_1d(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"an axis is needed, since {x.type} has more than one")
    x, axis = lines(x, axis)
    result = scan(x, axis, dtype)
    return result if first is None else pad_along(result, axis, 1, 0, first)


def cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """The running sum along an axis. `include_initial` puts a 0 first."""
    return _cumulative(cumsum, 0 if include_initial else None, x, axis, dtype)


def cumulative_prod(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """The running product along an axis. `include_initial` puts a 1 first."""
    return _cumulative(cumprod, 1 if include_initial else None, x, axis, dtype)


def _without_nan(x: Any, other: Any) -> Tensor:
    x = as_tensor(x)
    return ops.where(ops.isnan(x), other, x) if x.type.inexact else x


def nansum(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """`sum`, with NaN as 0."""
    return sum(_without_nan(x, 0), axis, dtype, keepdims=keepdims, initial=initial, where=where)


def nanprod(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """`prod`, with NaN as 1."""
    return prod(_without_nan(x, 1), axis, dtype, keepdims=keepdims, initial=initial, where=where)


def nancumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumsum`, with NaN as 0."""
    return cumsum(_without_nan(x, 0), axis, dtype)


def nancumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumprod`, with NaN as 1."""
    return cumprod(_without_nan(x, 1), axis, dtype)


def _nan_extreme(schema: Schema, loser: float, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    result = reduce(schema, _without_nan(x, loser), axis, keepdims)
    return ops.where(all(ops.isnan(x), axis, keepdims=keepdims), math.nan, result) if x.type.inexact else result


def nanmax(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element that is not NaN, or NaN if there is none."""
    return _nan_extreme(MAX, -math.inf, as_tensor(x), axis, keepdims)


def nanmin(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element that is not NaN, or NaN if there is none."""
    return _nan_extreme(MIN, math.inf, as_tensor(x), axis, keepdims)


def _position_of(extreme: Callable[..., Tensor], x: Any, axis: int | None, keepdims: bool) -> Tensor:
    found = as_tensor(x) == extreme(x, axis, keepdims=True)
    return ops.checked(
        ops.argmax(found, axis, keepdims=keepdims), any(found, axis, keepdims=keepdims), "a slice holds only NaN"
    )


def nanargmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element that is not NaN."""
    return _position_of(nanmax, x, axis, keepdims)


def nanargmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element that is not NaN."""
    return _position_of(nanmin, x, axis, keepdims)
