"""Means, spreads, covariances and counts."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from autodiff.arrays.operands import components, concrete, conjugated, inexact, masked
from autodiff.arrays.shapes import atleast_2d
from tape import ops
from tape.ir.types import HALVES, Axes, as_axes, float32, float64, int64, promote, real_dtype, type_of
from tape.ops.arithmetic import promoted
from tape.ops.kinds import dividing
from tape.ops.linalg_factors import NORM
from tape.ops.reductions import MEAN, reduce
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["average", "bincount", "corrcoef", "cov", "mean", "nanmean", "nanstd", "nanvar", "std", "var"]


def _working(x: Any, dtype: Any) -> tuple[Tensor, Any]:
    """`x` in a dtype that can count its elements, and the dtype of a statistic of it."""
    x = inexact(x if dtype is None else ops.asarray(x, dtype))
    return ops.cast(x, float32) if x.dtype in HALVES else x, x.dtype


def _count(x: Tensor, axis: Axes, keepdims: bool, where: Any) -> Any:
    if where is None:
        return ops.count(x.shape, as_axes(axis, x.ndim))
    return ops.cast(ops.sum(ops.broadcast_to(where, x.shape), axis, keepdims=keepdims), real_dtype(x.dtype))


def mean(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """The mean over the given axes, by default all, of the elements that `where` selects."""
    if where is None:
        return reduce(MEAN, x, axis, keepdims, dtype)
    x, dtype = _working(x, dtype)
    return ops.cast(ops.sum(masked(x, where, 0), axis, keepdims=keepdims) / _count(x, axis, keepdims, where), dtype)


def _spread(
    root: bool, x: Any, axis: Axes, dtype: Any, ddof: Any, keepdims: bool, where: Any, center: Any, correction: Any
) -> Tensor:
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction are two names for one argument. Give only one.")
    x, dtype = _working(x, dtype)
    axes = as_axes(axis, x.ndim)
    if center is None and where is None and root and type(x.size) is int and x.size:
        # The mean of equal numbers can be off by rounding. That of their differences from one of them is exactly 0.
        x = x - ops.stop_gradient(x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))])
    deviations = masked(x - (mean(x, axis, keepdims=True, where=where) if center is None else center), where, 0)
    freedom = _count(x, axis, keepdims, where) - (ddof if correction is None else correction)
    freedom = ops.maximum(freedom, 0) if isinstance(freedom, Tensor) else max(freedom, 0)
    deviations, summed = components(deviations, axes)
    # The norm has gradient 0 at 0, and its squares neither overflow nor underflow.
    total = apply(NORM, deviations, axes=summed, p=2.0) if root else ops.sum(deviations**2, summed)
    total = ops.reshaped(total, ops.kept_shape(x.shape, axes)) if keepdims else total
    if root and center is None and where is not None:  # one element's deviation stays 0, so the norm's kink is none
        total = ops.where((_count(x, axis, keepdims, where) == 1) & (total == 0), 0, total)
    return ops.cast(total / (freedom**0.5 if root else freedom), real_dtype(dtype))


@cached_composite
def var(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = None,
    mean: Any = None, correction: Any = None,
) -> Tensor:  # fmt: skip
    """The variance: the sum of squared deviations, over their number less `ddof` (also called `correction`)."""
    return _spread(False, x, axis, dtype, ddof, keepdims, where, mean, correction)


@cached_composite
def std(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = None,
    mean: Any = None, correction: Any = None,
) -> Tensor:  # fmt: skip
    """The standard deviation, which is the square root of `var`. Where it is 0, so is its gradient."""
    return _spread(True, x, axis, dtype, ddof, keepdims, where, mean, correction)


def _numbers(x: Any, where: Any) -> Tensor:
    return masked(~ops.isnan(x), where, False)


def nanmean(x: Any, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    return mean(x, axis, dtype, keepdims=keepdims, where=_numbers(x, where))


def _nan_spread(root: bool, x: Any, axis: Axes, dtype: Any, ddof: Any, keepdims: bool, where: Any) -> Tensor:
    where = _numbers(x, where)
    result = _spread(root, x, axis, dtype, ddof, keepdims, where, None, None)
    return ops.where(ops.sum(where, axis, keepdims=keepdims) > ddof, result, math.nan)


def nanvar(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = None
) -> Tensor:
    """The variance of the elements that are not NaN."""
    return _nan_spread(False, x, axis, dtype, ddof, keepdims, where)


def nanstd(
    x: Any, /, axis: Axes = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = None
) -> Tensor:
    """The standard deviation of the elements that are not NaN."""
    return _nan_spread(True, x, axis, dtype, ddof, keepdims, where)


def average(
    x: Any, /, axis: Axes = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean, and if `returned` the sum of the weights. They have the shape of `x`, or of its `axis`."""
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        return (result, ops.full_like(result, _count(as_tensor(x), axis, keepdims, None))) if returned else result
    x, weights = promoted(dividing, inexact(x), weights)
    if weights.shape != x.shape:
        axes = () if axis is None else normalize_axis_tuple(axis, x.ndim)  # type: ignore[arg-type]
        if weights.shape != tuple(x.shape[a] for a in axes) or not axes:
            raise ValueError(f"the weights {weights.type} must have the shape of {x.type}, or of its given axes")
        weights = ops.permute_dims(weights, sorted(range(len(axes)), key=axes.__getitem__))
        weights = ops.reshaped(weights, tuple(size if a in axes else 1 for a, size in enumerate(x.shape)))
    total = ops.sum(weights, axis, keepdims=keepdims)
    total = ops.checked(total, total != 0, "the weights sum to zero", ZeroDivisionError)
    result = ops.sum(x * weights, axis, keepdims=keepdims) / total
    return (result, ops.broadcast_to(total, result.shape)) if returned else result


def cov(
    m: Any,
    /,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """The covariance matrix of the rows of `m` and `y`, or of their columns unless `rowvar`.

    `fweights` counts how often each observation was made, and `aweights` says how much each matters.
    """
    given = [as_tensor(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ValueError(f"cov takes vectors and matrices, not {' and '.join(str(x.type) for x in given)}")
    dtype = promote(*[x.type for x in given], type_of((), float64)) if dtype is None else dtype
    rows = [atleast_2d(x if rowvar else x.T) for x in given]
    if y is not None and not rowvar and given[1].shape[:-1] == (1,):  # NumPy leaves a single row of `y` as it is
        rows[1] = given[1]
    x, ddof = ops.astype(ops.concat(rows), dtype), int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        x = x - mean(x, 1, keepdims=True)
        return ops.squeeze(x @ conjugated(x).T / max(x.shape[1] - ddof, 0))
    often, much = (ops.asarray(1 if w is None else w, real_dtype(x.dtype)) for w in (fweights, aweights))
    weights = ops.checked(often * much, (often >= 0) & (much >= 0), "weights cannot be negative")
    center, total = average(x, 1, weights, returned=True, keepdims=True)
    x, total = x - center, ops.real(total[0, 0])
    return ops.squeeze(x @ conjugated(x * weights).T / ops.maximum(total - ddof * ops.sum(weights * much) / total, 0))


def corrcoef(x: Any, /, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    """Pearson's correlation coefficients of the rows of `x` and `y`, or of their columns unless `rowvar`."""
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = ops.sqrt(ops.real(ops.diagonal(covariance)))
    result = covariance / deviations[:, None] / deviations
    if result.type.kind == "c":
        return result
    return result + ops.stop_gradient(ops.clip(result, -1, 1) - result)  # only rounding can leave the range


def bincount(x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None) -> Tensor:
    """How often each integer from 0 up occurs, or the sum of its weights.

    With `length`, the result has that size whatever `x` holds, so `x` may be a placeholder.
    """
    x = as_tensor(x)
    if x.ndim != 1 or (x.type.inexact and x.size) or minlength < 0:
        raise ValueError(f"bincount needs a vector of integers and minlength >= 0, not {x.type} and {minlength}")
    x = ops.cast(x, int64)
    if length is None:
        length = max(int(concrete(x).max(initial=-1)) + 1, minlength)
    terms = ops.ones_like(x) if weights is None else promoted(promote, weights, ops.zeros(()))[0]
    if terms.shape != x.shape:
        raise ValueError(f"the weights {terms.type} must have the shape of {x.type}")
    return ops.scatter(
        ops.zeros_like(terms, shape=length), terms, [ops.checked_index(x, length, False, "bin")], add=True
    )
