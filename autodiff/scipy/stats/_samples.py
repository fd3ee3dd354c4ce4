"""Statistics of samples: moments, means, spreads, correlations and tests."""

from math import inf, log, nan, pi
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.special
import scipy.stats
from jax import tree_util

from autodiff import arrays, linalg, special
from autodiff.arrays.operands import along, inexact
from autodiff.dispatch.mirrors import stands_for
from tape import ops
from tape.ir.types import as_axes
from tape.ops.sorting import lines
from tape.recorder.tensor import Tensor

__all__ = [
    "circmean", "entropy", "gmean", "hmean", "iqr", "kurtosis", "linregress", "median_abs_deviation", "moment",
    "pearsonr", "sem", "skew", "trim_mean", "ttest_1samp", "ttest_ind", "ttest_rel", "variation", "zmap", "zscore",
]  # fmt: skip


def _count(a: Tensor, axis: Any) -> int:
    return ops.count(a.shape, as_axes(axis, a.ndim))


def _centred(a: Tensor, axis: Any) -> Tensor:
    return a - arrays.mean(a, axis, keepdims=True)


def _is_constant(a: Tensor, variance: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return variance <= (np.finfo(a.dtype).eps * arrays.mean(a, axis, keepdims=keepdims)) ** 2


@stands_for(scipy.stats.moment)
def moment(a: Any, order: Any = 1, axis: Any = 0, *, center: Any = None, keepdims: bool = False) -> Tensor:
    """The mean of a power of the deviations from the mean, or from `center`."""
    deviations = _centred(inexact(a), axis) if center is None else inexact(a) - center
    moments = [arrays.mean(deviations**k, axis, keepdims=keepdims) for k in np.ravel(order).tolist()]
    return ops.stack(moments) if np.size(order) > 1 else moments[0]


def _standardised_moment(a: Tensor, order: int, axis: Any, keepdims: bool) -> Tensor:
    variance, higher = moment(a, [2, order], axis, keepdims=keepdims)
    return ops.where(_is_constant(a, variance, axis, keepdims), nan, higher / variance ** (order / 2))


@stands_for(scipy.stats.skew)
def skew(a: Any, axis: Any = 0, bias: bool = True, *, keepdims: bool = False) -> Tensor:
    """The third standardised moment."""
    value, n = _standardised_moment(a := inexact(a), 3, axis, keepdims), _count(a, axis)
    return value if bias or n < 3 else value * ((n - 1) * n) ** 0.5 / (n - 2)


@stands_for(scipy.stats.kurtosis)
def kurtosis(a: Any, axis: Any = 0, fisher: bool = True, bias: bool = True, *, keepdims: bool = False) -> Tensor:
    """The fourth standardised moment, less 3 with `fisher`."""
    value, n = _standardised_moment(a := inexact(a), 4, axis, keepdims), _count(a, axis)
    excess = value - 3 if bias or n < 4 else ((n * n - 1) * value - 3 * (n - 1) ** 2) / ((n - 2) * (n - 3))
    return excess if fisher else excess + 3


@stands_for(scipy.stats.zmap)
def zmap(scores: Any, compare: Any, axis: Any = 0, ddof: int = 0) -> Tensor:
    """How many of the standard deviations of `compare` each score is above its mean."""
    mean = arrays.mean(compare, axis, keepdims=True)
    return (inexact(scores) - mean) / arrays.std(compare, axis, ddof=ddof, keepdims=True)


@stands_for(scipy.stats.zscore)
def zscore(a: Any, axis: Any = 0, ddof: int = 0) -> Tensor:
    """How many standard deviations each element is above the mean."""
    variance = arrays.var(a := inexact(a), axis, keepdims=True)
    return ops.where(_is_constant(a, variance, axis, True), nan, zmap(a, a, axis, ddof))


@stands_for(scipy.stats.sem)
def sem(a: Any, axis: Any = 0, ddof: int = 1, *, keepdims: bool = False) -> Tensor:
    """The standard error of the mean."""
    return arrays.std(a := inexact(a), axis, ddof=ddof, keepdims=keepdims) / _count(a, axis) ** 0.5


@stands_for(scipy.stats.variation)
def variation(a: Any, axis: Any = 0, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation over the mean."""
    return arrays.std(a, axis, ddof=ddof, keepdims=keepdims) / arrays.mean(a, axis, keepdims=keepdims)


def _average(a: Tensor, axis: Any, weights: Any, keepdims: bool) -> Tensor:
    if weights is None:
        return arrays.mean(a, axis, keepdims=keepdims)
    a, weights = arrays.broadcast_arrays(a, inexact(weights))
    return ops.sum(a * weights, axis, keepdims=keepdims) / ops.sum(weights, axis, keepdims=keepdims)


@stands_for(scipy.stats.gmean)
def gmean(a: Any, axis: Any = 0, dtype: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    """The geometric mean."""
    return ops.exp(_average(ops.log(ops.asarray(a, dtype)), axis, weights, keepdims))


@stands_for(scipy.stats.hmean)
def hmean(a: Any, axis: Any = 0, dtype: Any = None, *, weights: Any = None, keepdims: bool = False) -> Tensor:
    """The harmonic mean."""
    a = ops.asarray(a, dtype)
    return 1 / _average(ops.where(a < 0, nan, 1 / a), axis, weights, keepdims)


@stands_for(scipy.stats.circmean)
def circmean(samples: Any, high: Any = 2 * pi, low: Any = 0, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean direction of angles whose period is from `low` to `high`."""
    angles = inexact(samples) * (2 * pi / (high - low))
    direction = arrays.arctan2(*[ops.sum(part(angles), axis, keepdims=keepdims) for part in (ops.sin, ops.cos)])
    return (direction * ((high - low) / (2 * pi)) - low) % (high - low) + low


@stands_for(scipy.stats.trim_mean)
def trim_mean(a: Any, proportiontocut: float, axis: Any = 0) -> Tensor:
    """The mean of what is left when this share is cut off each end."""
    a, axis = lines(a, axis)
    if 2 * (cut := int(proportiontocut * a.shape[axis])) > a.shape[axis]:
        raise ValueError("Proportion too big.")
    return arrays.mean(ops.sort(a, axis)[along(axis, slice(cut, a.shape[axis] - cut))], axis)


def _scale(scale: Any, normal: float) -> Any:
    if isinstance(scale, str) and scale.lower() != "normal":
        raise ValueError(f"{scale} is not a valid scale value.")
    return normal if isinstance(scale, str) else scale


@stands_for(scipy.stats.iqr)
def iqr(x: Any, axis: Any = None, rng: Any = (25, 75), scale: Any = 1.0, *, keepdims: bool = False) -> Tensor:
    """The distance between two percentiles."""
    low, high = arrays.percentile(x, sorted(rng), axis, keepdims=keepdims)
    return (high - low) / _scale(scale, 2 * scipy.special.ndtri(0.75))


@stands_for(scipy.stats.median_abs_deviation)
def median_abs_deviation(x: Any, axis: Any = 0, *, scale: Any = 1.0, keepdims: bool = False) -> Tensor:
    """The median distance from the median."""
    distances = abs(inexact(x) - arrays.median(x, axis, keepdims=True))
    return arrays.median(distances, axis, keepdims=keepdims) / _scale(scale, scipy.special.ndtri(0.75))


@stands_for(scipy.stats.entropy)
def entropy(pk: Any, qk: Any = None, base: Any = None, axis: Any = 0, *, keepdims: bool = False) -> Tensor:
    """Shannon's entropy of `pk`, or its relative entropy to `qk`. Both are normalised first."""
    if base is not None and base <= 0:
        raise ValueError("`base` must be a positive number or `None`.")
    given = arrays.broadcast_arrays(*[inexact(p) for p in (pk, qk) if p is not None])
    terms = (special.entr if qk is None else special.rel_entr)(*[p / ops.sum(p, axis, keepdims=True) for p in given])
    return ops.sum(terms, axis, keepdims=keepdims) / (1 if base is None else log(base))


class _Result(tuple):
    """A tuple of named fields. As in SciPy, the last one is an attribute only."""

    fields: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        tree_util.register_pytree_node(cls, lambda self: (self.__getnewargs__(), ()), lambda _, values: cls(*values))

    def __new__(cls, *values: Any) -> Self:
        self = super().__new__(cls, values[:-1])
        vars(self).update(zip(cls.fields, values, strict=True))
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.fields)})"


class LinregressResult(_Result):
    fields = ("slope", "intercept", "rvalue", "pvalue", "stderr", "intercept_stderr")


class TtestResult(_Result):
    fields = ("statistic", "pvalue", "df")


class PearsonRResult(NamedTuple):
    statistic: Tensor
    pvalue: Tensor

    @property
    def correlation(self) -> Tensor:
        return self.statistic


def _pvalue(t: Tensor, df: Any, alternative: str) -> Tensor:
    if alternative not in ("two-sided", "less", "greater"):
        raise ValueError("`alternative` must be 'less', 'greater', or 'two-sided'.")
    if alternative == "two-sided":
        return 2 * special.stdtr(df, -abs(t))
    return special.stdtr(df, t if alternative == "less" else -t)


def _correlation(x: Tensor, y: Tensor, axis: int, alternative: str) -> PearsonRResult:
    x, y, df = _centred(x, axis), _centred(y, axis), x.shape[axis] - 2
    exact = ops.sum(x * y, axis) / (linalg.norm(x, axis=axis) * linalg.norm(y, axis=axis))
    r = exact - ops.stop_gradient(exact - ops.clip(exact, -1, 1))  # only rounding takes it beyond
    return PearsonRResult(r, _pvalue(r * ops.sqrt(df / ((1 - r) * (1 + r))), df, alternative) if df else 1 + 0 * r)


@stands_for(scipy.stats.pearsonr)
def pearsonr(x: Any, y: Any, *, alternative: str = "two-sided", axis: Any = 0) -> PearsonRResult:
    """The correlation coefficient, and the p-value for there being no correlation."""
    x, y = (inexact(z).ravel() if axis is None else inexact(z) for z in (x, y))
    x, y = (z.reshape((1,) * (max(x.ndim, y.ndim) - z.ndim) + z.shape) for z in (x, y))
    if x.shape[axis or 0] != y.shape[axis or 0] or x.shape[axis or 0] < 2:
        raise ValueError("`x` and `y` must have the same length along `axis`, which must be at least 2.")
    return _correlation(x, y, axis or 0, alternative)


@stands_for(scipy.stats.linregress)
def linregress(x: Any, y: Any, alternative: str = "two-sided", *, axis: int = 0) -> Any:
    """The line that fits by least squares, with its statistics."""
    x, y = arrays.broadcast_arrays(inexact(x), inexact(y))
    (r, pvalue), df, spread = _correlation(x, y, axis, alternative), x.shape[axis] - 2, arrays.var(x, axis)
    spread = ops.checked(spread, spread != 0, "Cannot calculate a linear regression if all x values are identical")
    dx, dy = _centred(x, axis), _centred(y, axis)
    slope = arrays.mean(dx * dy, axis) / spread
    misfit = linalg.norm(dy - arrays.expand_dims(slope, axis) * dx, axis=axis)
    stderr = misfit / ops.sqrt(spread * (df + 2) * (df or inf))
    intercept = arrays.mean(y, axis) - slope * arrays.mean(x, axis)
    pvalue = pvalue if df else ops.cast(slope == 0, slope.dtype)
    return LinregressResult(slope, intercept, r, pvalue, stderr, stderr * ops.sqrt(arrays.mean(x * x, axis)))


def _ttest(difference: Tensor, variance: Tensor, df: Any, alternative: str) -> Any:
    t = difference / ops.sqrt(variance)
    return TtestResult(t, _pvalue(t, df, alternative), df)


@stands_for(scipy.stats.ttest_1samp)
def ttest_1samp(a: Any, popmean: Any, axis: Any = 0, *, alternative: str = "two-sided") -> Any:
    """Student's test of whether a sample's mean is `popmean`."""
    a = inexact(a) - popmean
    return _ttest(arrays.mean(a, axis), sem(a, axis) ** 2, _count(a, axis) - 1, alternative)


@stands_for(scipy.stats.ttest_rel)
def ttest_rel(a: Any, b: Any, axis: Any = 0, *, alternative: str = "two-sided") -> Any:
    """Student's test of whether paired samples have the same mean."""
    return ttest_1samp(ops.subtract(a, b), 0, axis, alternative=alternative)


@stands_for(scipy.stats.ttest_ind)
def ttest_ind(a: Any, b: Any, *, axis: Any = 0, equal_var: bool = True, alternative: str = "two-sided") -> Any:
    """Student's test, or Welch's, of whether independent samples have the same mean."""
    (m, u), (n, v) = ((_count(inexact(x), axis), sem(inexact(x), axis) ** 2) for x in (a, b))
    if equal_var:
        variance, df = (m * (m - 1) * u + n * (n - 1) * v) / (m + n - 2) * (1 / m + 1 / n), m + n - 2
    else:
        variance, df = u + v, (u + v) ** 2 / (u * u / (m - 1) + v * v / (n - 1))
    return _ttest(arrays.mean(a, axis) - arrays.mean(b, axis), variance, df, alternative)
