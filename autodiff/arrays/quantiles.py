"""Medians and quantiles: a sort, then a blend of two neighbours."""

import math
from collections.abc import Callable
from typing import Any

from autodiff.arrays.operands import inexact
from tape import ops
from tape.ir.types import PYTHON_SCALARS, Axes, Shape, as_axes, float64, int64, promote
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor, on_host

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

Place = Callable[[Any, Tensor], Tensor]


def _continuous(alpha: float, beta: float) -> Place:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# From the number of values and the probability to a position among the sorted values, as Hyndman and Fan
# define them. A position between two values blends them.
_BLENDING: dict[str, Place] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (ops.floor((n - 1) * q) + ops.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (ops.floor(n * q) + ops.ceil(n * q) - 1) / 2,
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
}
_PICKING: dict[str, Place] = {
    "lower": lambda n, q: ops.floor((n - 1) * q),
    "higher": lambda n, q: ops.ceil((n - 1) * q),
    "nearest": lambda n, q: ops.round((n - 1) * q),
    "inverted_cdf": lambda n, q: ops.ceil(n * q) - 1,
    "closest_observation": lambda n, q: ops.round(n * q) - 1,
}


def _samples(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Tensor, Tensor, Shape]:
    """Each sample as a line along the last axis, the indices that sort it, and the shape of one statistic."""
    if x.type.kind == "c":
        raise TypeError("complex numbers have no order, and so no median or quantile")
    axes = as_axes(axis, x.ndim)
    others = tuple(size for a, size in enumerate(x.shape) if a not in axes)
    shape = ops.kept_shape(x.shape, axes) if keepdims else others
    last = tuple(range(len(others), x.ndim))
    x = ops.reshaped(x if axes == last else ops.moveaxis(x, axes, last), (*others, ops.count(x.shape, axes)))
    x = ops.pad(inexact(x), [(0, 1)], math.nan) if x.shape[-1] == 0 else x
    return x, ops.argsort(x), shape


def _ranked(x: Tensor, order: Tensor, ranks: Tensor) -> Tensor:
    """The elements of the given ranks. Only they are gathered, so only they cost a gradient."""
    return ops.picked(x, ops.picked(order, ranks, x.ndim - 1), x.ndim - 1)


def _length(x: Tensor, skip_nan: bool) -> Any:
    """How many values each line has. NaN sorts last, so skipping it shortens the line."""
    return ops.maximum(ops.sum(~ops.isnan(x), -1, keepdims=True), 1) if skip_nan else x.shape[-1]


def _spoiled(result: Tensor, x: Tensor, skip_nan: bool) -> Tensor:
    if skip_nan or not x.type.inexact:
        return result
    return ops.where(ops.any(ops.isnan(x), -1, keepdims=True), math.nan, result)


def _median(x: Any, axis: Axes, keepdims: bool, skip_nan: bool) -> Tensor:
    lines, order, shape = _samples(inexact(x), axis, keepdims)
    middle = _ranked(lines, order, (_length(lines, skip_nan) - 1 + ops.iota(2)) // 2)
    return ops.reshape(_spoiled(ops.sum(middle / 2, -1, keepdims=True), lines, skip_nan), shape)


def median(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element along the given axes, or the mean of the middle two."""
    return _median(x, axis, keepdims, skip_nan=False)


def nanmedian(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The median of the elements that are not NaN."""
    return _median(x, axis, keepdims, skip_nan=True)


def _quantile(x: Any, q: Any, whole: int, axis: Axes, method: str, keepdims: bool, skip_nan: bool) -> Tensor:
    place = _BLENDING.get(method) or _PICKING.get(method)
    if place is None:
        raise ValueError(f"there is no method {method!r}; the methods are {', '.join([*_BLENDING, *_PICKING])}")
    problem = f"q must be in the range from 0 to {whole}"
    plain = type(q) in PYTHON_SCALARS
    x, q = as_tensor(x), as_tensor(q)
    known = on_host(q)
    if known is not None and not ((known >= 0) & (known <= whole)).all():
        raise ValueError(problem)
    lines, order, shape = _samples(x if method in _PICKING else inexact(x), axis, keepdims)
    dtype = lines.dtype if plain else promote(lines.type, q.type)
    fractions = ops.reshaped(ops.cast(q, float64), (q.size,))
    if known is None:
        fractions = ops.checked(fractions, (fractions >= 0) & (fractions <= whole), problem)
    length = _length(lines, skip_nan)
    position = ops.clip(place(length, fractions / whole), 0, length - 1)
    rank = ops.clip(ops.cast(position, int64), 0, length - 1)
    if method in _PICKING:
        result = _ranked(lines, order, rank)
    else:
        rank = ops.minimum(rank, ops.maximum(length - 2, 0))  # so that the last position has a slope in `q` too
        low, high = (_ranked(lines, order, r) for r in (rank, ops.minimum(rank + 1, length - 1)))
        weight, gap = ops.cast(position - rank, dtype), high - low
        nearer, offset = ops.where(weight < 0.5, low, high), ops.where(weight < 0.5, weight, weight - 1)
        # Exactly at an element, its neighbour gives only the slope in `q`, even if it is infinite.
        slope = ops.where(offset == 0, ops.stop_gradient(ops.where(ops.isfinite(gap), gap, 0)), gap)
        result = nearer + slope * offset
    return ops.reshape(ops.moveaxis(_spoiled(result, lines, skip_nan), -1, 0), q.shape + shape)


def quantile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The values below which the fractions `q` of the elements lie. Differentiable in `x` and `q`."""
    return _quantile(x, q, 1, axis, method, keepdims, skip_nan=False)


def percentile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return _quantile(x, q, 100, axis, method, keepdims, skip_nan=False)


def nanquantile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The quantiles of the elements that are not NaN."""
    return _quantile(x, q, 1, axis, method, keepdims, skip_nan=True)


def nanpercentile(x: Any, /, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The percentiles of the elements that are not NaN."""
    return _quantile(x, q, 100, axis, method, keepdims, skip_nan=True)
