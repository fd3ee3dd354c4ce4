"""Positions along an axis: checking them, finding the interval of a query, and placing the axes of a result."""

from typing import Any

from autodiff import arrays
from autodiff.arrays.operands import inexact
from tape import ops
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor


def wide(x: Any) -> Tensor:
    """In double precision, as SciPy's splines compute."""
    x = ops.asarray(x)
    return ops.cast(x, arrays.result_type(x.dtype, arrays.float64))


def samples(x: Any, y: Any, axis: int) -> tuple[Tensor, Tensor]:
    """Increasing positions, and their values with the axis of the positions first."""
    x, y = wide(x), ops.moveaxis(wide(y), axis, 0)
    if x.ndim != 1 or len(x) != len(y):
        raise ValueError(f"`x` must be a vector as long as `y` along axis {axis}, and they are {x.type} and {y.type}")
    return ops.checked(x, ops.all(x[1:] > x[:-1]), "`x` must be strictly increasing sequence."), y


def interval(knots: Any, x: Any, first: int, last: int) -> Tensor:
    """The index, from `first` to `last`, of the knot that starts each query's interval."""
    return ops.clip(ops.searchsorted(knots, x, "right") - 1, first, last)


def against(x: Any, values: Any, count: int = 1) -> Tensor:
    """`x`, with axes of size one added for all but the first `count` of `values`."""
    return (x := as_tensor(x)).reshape(x.shape + (1,) * (values.ndim - count))


def wrapped(x: Tensor, low: Any, high: Any, extrapolate: Any) -> Tensor:
    return low + (x - low) % (high - low) if extrapolate == "periodic" else x


def placed(values: Tensor, x: Any, axis: int) -> Tensor:
    """Values whose first axes are those of the query `x`, with these moved to `axis`."""
    count = inexact(x).ndim
    return ops.moveaxis(values, range(count), range(axis, axis + count))
