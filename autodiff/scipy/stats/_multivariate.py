"""Distributions of vectors and matrices, and kernel density estimates."""

import functools
import inspect
from collections.abc import Callable
from math import log, nan, pi
from typing import Any

import numpy as np
import scipy.stats

from autodiff import arrays, linalg, special
from autodiff.arrays.operands import inexact
from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import HoldsTensors, holds_tensors, is_live
from autodiff.guards import declare_constant
from autodiff.scipy._objects import StandIn, kept, on_tensors, refuse_traced_draws
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = [
    "dirichlet", "gaussian_kde", "invwishart", "multinomial", "multivariate_normal", "multivariate_t", "wishart",
]  # fmt: skip

Method = Callable[..., Any]


class _Family:
    """One of SciPy's families. Calling it fixes the parameters. What is not listed is SciPy's."""

    def __init__(self, name: str, **methods: Method) -> None:
        self._name, self._family = name, getattr(scipy.stats, name)
        self.__doc__ = self._family.__doc__
        for logarithm in {"logpdf", "logpmf"} & methods.keys():
            methods[logarithm.removeprefix("log")] = _exponential(methods[logarithm])
        self._methods = {key: stands_for(getattr(self._family, key))(method) for key, method in methods.items()}
        vars(self).update(self._methods)

    def __call__(self, *args: Any, **kwargs: Any) -> "_Frozen":
        return _Frozen(self, inspect.signature(self._family).bind(*args, **kwargs).arguments)

    def rvs(self, *args: Any, **kwargs: Any) -> Any:
        """SciPy's draws, which have no derivatives."""
        refuse_traced_draws(kwargs.get("random_state"))
        return self._family.rvs(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_family"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._name,)


declare_constant(_Family)


def _named(name: str) -> _Family:
    return globals()[name]


def _exponential(logarithm: Method) -> Method:
    return functools.wraps(logarithm)(lambda *args, **kwargs: ops.exp(logarithm(*args, **kwargs)))


class _Frozen(HoldsTensors):
    """A distribution whose parameters are fixed."""

    def __init__(self, family: _Family, arguments: dict[str, Any]) -> None:
        self._ours, self._arguments = (
            family,
            {key: arrays.array(x) if holds_tensors(x) else x for key, x in arguments.items()},
        )
        self._theirs = None if is_live(*arguments.values()) else family._family(**arguments)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self._theirs is not None and not holds_tensors(*args, *kwargs.values()):
            return getattr(self._theirs, name)(*args, **kwargs)
        parameters = {key: x for key, x in self._arguments.items() if key != "seed"}
        return self._ours._methods[name](*args, **kwargs, **parameters)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._ours._methods:
            return functools.partial(self._call, name)
        if self._theirs is None and name in self._arguments:
            return self._arguments[name]
        return getattr(self._theirs or self._ours._family(**self._arguments), name)


def _cholesky(matrix: Any, size: int | None = None) -> Tensor:
    """Of a matrix that may be given as its diagonal, or as a multiple of the identity."""
    if isinstance(matrix, scipy.stats.Covariance):
        matrix = matrix.covariance
    matrix = inexact(1.0 if matrix is None else matrix)
    if matrix.ndim < 2:
        matrix = arrays.diag(matrix if matrix.ndim else ops.broadcast_to(matrix, size or 1))
    if matrix.ndim > 2 or matrix.shape != (size or len(matrix),) * 2:
        raise ValueError(f"expected a square matrix of the distribution's dimension, and got {matrix.type}")
    return linalg.cholesky(matrix)


def _half_log_det(factor: Tensor) -> Tensor:
    return ops.sum(ops.log(arrays.diagonal(factor, 0, -2, -1)), -1)


def _mean_and_factor(mean: Any, cov: Any) -> tuple[Any, Tensor]:
    if mean is None:
        return 0.0, _cholesky(cov)
    mean = arrays.atleast_1d(inexact(mean))
    if mean.ndim > 1 and mean.size > 1:
        raise ValueError(f"Array 'mean' must be a vector of length {mean.size}.")
    return mean.ravel(), _cholesky(cov, mean.size)


def _squared_distances(x: Any, mean: Any, factor: Tensor) -> Tensor:
    """Mahalanobis's, of points whose components are on the last axis."""
    x, size = arrays.atleast_1d(inexact(x)), len(factor)
    deviations = (x[:, None] if x.ndim == size == 1 else x) - mean + arrays.zeros(size)
    whitened = linalg.solve_triangular(factor, deviations.reshape(-1, size).T, lower=True)
    return arrays.squeeze(ops.sum(whitened * whitened, 0).reshape(deviations.shape[:-1]))[()]


def _normal_logpdf(x: Any, mean: Any = None, cov: Any = 1) -> Tensor:
    mean, factor = _mean_and_factor(mean, cov)
    return -(_squared_distances(x, mean, factor) + len(factor) * log(2 * pi)) / 2 - _half_log_det(factor)


def _normal_entropy(mean: Any = None, cov: Any = 1) -> Tensor:
    factor = _mean_and_factor(mean, cov)[1]
    return len(factor) * (log(2 * pi) + 1) / 2 + _half_log_det(factor)


def _t_logpdf(x: Any, loc: Any = None, shape: Any = 1, df: Any = 1) -> Tensor:
    (loc, factor), df = _mean_and_factor(loc, shape), inexact(1 if df is None else df)
    df, half = ops.checked(df, df > 0, "'df' must be greater than zero."), len(factor) / 2
    distances = _squared_distances(x, loc, factor)
    finite = special.gammaln(half) - special.betaln(df / 2, half) - half * ops.log(df * pi)
    finite = finite - (df / 2 + half) * ops.log1p(distances / df)
    return ops.where(ops.isinf(df), -distances / 2 - half * log(2 * pi), finite) - _half_log_det(factor)


def _concentrations(alpha: Any) -> Tensor:
    alpha = inexact(alpha)
    if alpha.ndim != 1:
        raise ValueError(f"Parameter vector 'a' must be one dimensional, but a.shape = {alpha.shape}.")
    return ops.checked(alpha, alpha > 0, "All parameters must be greater than 0")


def _log_beta(alpha: Tensor) -> Tensor:
    return ops.sum(special.gammaln(alpha)) - special.gammaln(ops.sum(alpha))


def _dirichlet_logpdf(x: Any, alpha: Any) -> Tensor:
    x, alpha = inexact(x), _concentrations(alpha)
    if len(x) == len(alpha) - 1:
        x = ops.concat([x, 1 - ops.sum(x, 0, keepdims=True)])
    if len(x) != len(alpha):
        raise ValueError(f"Vector 'x' must have {len(alpha)} entries or one fewer, but x.shape = {x.shape}.")
    on_simplex = ops.all(x >= 0, 0) & (abs(ops.sum(x, 0) - 1) <= max(1e-9, 8 * np.finfo(x.dtype).eps))
    x = ops.checked(x, on_simplex, "The input vector 'x' must lie within the normal simplex.")
    return arrays.squeeze(ops.sum(special.xlogy(alpha - 1, x.T), -1).T)[()] - _log_beta(alpha)


def _dirichlet_entropy(alpha: Any) -> Tensor:
    alpha = _concentrations(alpha)
    return _log_beta(alpha) + ops.sum((alpha - 1) * (special.digamma(ops.sum(alpha)) - special.digamma(alpha)))


def _dirichlet_mean(alpha: Any) -> Tensor:
    return (alpha := _concentrations(alpha)) / ops.sum(alpha)


def _dirichlet_var(alpha: Any) -> Tensor:
    return (mean := _dirichlet_mean(alpha)) * (1 - mean) / (ops.sum(alpha) + 1)


def _multinomial_logpmf(x: Any, n: Any, p: Any) -> Tensor:
    x, n, p = inexact(x), inexact(n), inexact(p)
    # As in SciPy, the last probability gives way if they do not sum to one.
    missing = 1 - ops.sum(p, -1, keepdims=True)
    rounding = ops.stop_gradient(ops.where(abs(missing) > 10 * np.finfo(p.dtype).eps, 0, missing))
    p = ops.concat([p[..., :-1], p[..., -1:] + (missing - rounding)], -1)
    value = special.gammaln(n + 1) + ops.sum(special.xlogy(x, p) - special.gammaln(x + 1), -1)
    possible = ops.all((x >= 0) & (x == ops.floor(x)), -1) & (ops.sum(x, -1) == n)
    return ops.where(ops.all((p >= 0) & (p <= 1), -1) & (n >= 0), ops.where(possible, value, -np.inf), nan)


def _wishart_logpdf(x: Any, df: Any, scale: Any, *, inverse: bool) -> Tensor:
    x, factor, df = inexact(x), _cholesky(scale), inexact(df)
    size = len(factor)
    df = ops.checked(
        df, df > size - 1, "Degrees of freedom must be greater than the dimension of scale matrix minus 1."
    )
    if x.ndim < 2:
        x = x.reshape(1, 1, -1) if size == 1 else arrays.diag(x * arrays.ones(size))
    own = linalg.cholesky(x if x.ndim == 2 else ops.moveaxis(x, -1, 0))
    upper, lower = arrays.broadcast_arrays(*((factor, own) if inverse else (own, factor)))
    trace = ops.sum(linalg.solve_triangular(lower, upper, lower=True) ** 2, (-2, -1))
    value = df * (_half_log_det(upper) - _half_log_det(lower) - size * log(2) / 2) - (size + 1) * _half_log_det(own)
    return arrays.squeeze(value - trace / 2 - special.multigammaln(df / 2, size))[()]


multivariate_normal = _Family("multivariate_normal", logpdf=_normal_logpdf, entropy=_normal_entropy)
multivariate_t = _Family("multivariate_t", logpdf=_t_logpdf)
dirichlet = _Family(
    "dirichlet", logpdf=_dirichlet_logpdf, entropy=_dirichlet_entropy, mean=_dirichlet_mean, var=_dirichlet_var
)
multinomial = _Family("multinomial", logpmf=_multinomial_logpmf)
wishart = _Family("wishart", logpdf=lambda x, df, scale: _wishart_logpdf(x, df, scale, inverse=False))
invwishart = _Family("invwishart", logpdf=lambda x, df, scale: _wishart_logpdf(x, df, scale, inverse=True))


class gaussian_kde(StandIn):
    """A kernel density estimate, with derivatives by the data, the weights, the bandwidth and the query."""

    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None) -> None:
        self.dataset = kept(dataset, ndmin=2)
        self.d, self.n = self.dataset.shape
        if self.d > self.n or self.dataset.size < 2:
            raise ValueError(
                f"a dataset needs several points, and as many as dimensions; its shape is {self.d, self.n}"
            )
        weights = np.ones(self.n) if weights is None else kept(weights, ndmin=1)
        if weights.shape != (self.n,):
            raise ValueError("`weights` input should be one-dimensional, and of length n")
        self.weights = weights / weights.sum()
        self.neff = 1 / (self.weights**2).sum()
        self.set_bandwidth("scott" if bw_method is None else bw_method)

    def scotts_factor(self) -> Any:
        return self.neff ** (-1 / (self.d + 4))

    def silverman_factor(self) -> Any:
        return (self.neff * (self.d + 2) / 4) ** (-1 / (self.d + 4))

    def covariance_factor(self) -> Any:
        return self.scotts_factor()

    def set_bandwidth(self, bw_method: Any = None) -> None:
        """Choose the factor by which the data's standard deviations are scaled."""
        if isinstance(bw_method, str):
            if bw_method not in ("scott", "silverman"):
                raise ValueError("`bw_method` should be 'scott', 'silverman', a scalar or a callable.")
            bw_method = self.covariance_factor() if bw_method == "scott" else self.silverman_factor()
        if bw_method is not None:
            self.factor = kept(bw_method(self) if callable(bw_method) else bw_method)[()]
        deviations = self.dataset - (self.dataset @ self.weights)[:, None]
        self.covariance = (deviations * self.weights) @ deviations.T * (self.factor**2 / (1 - 1 / self.neff))

    def _scipy(self) -> Any:
        return scipy.stats.gaussian_kde(np.asarray(self.dataset), float(self.factor), np.asarray(self.weights))

    @on_tensors
    def logpdf(self, x: Any) -> Any:
        """The logarithm of the density at points, which are the columns of `x`."""
        x, factor = arrays.atleast_2d(inexact(x)), linalg.cholesky(self.covariance)
        if len(x) != self.d and x.shape != (1, self.d):
            raise ValueError(f"points have dimension {len(x)}, dataset has dimension {self.d}")
        x, data = (linalg.solve_triangular(factor, p, lower=True) for p in (x.reshape(self.d, -1), self.dataset))
        exponents = -ops.sum((x[:, :, None] - data[:, None]) ** 2, 0) / 2
        return special.logsumexp(exponents, -1, b=self.weights) - (_half_log_det(factor) + self.d * log(2 * pi) / 2)

    @on_tensors
    def evaluate(self, points: Any) -> Any:
        """The density at points, which are the columns of an array."""
        return ops.exp(self.logpdf(points))

    @on_tensors
    def integrate_box_1d(self, low: Any, high: Any) -> Any:
        """The probability between two bounds."""
        if self.d != 1:
            raise ValueError("integrate_box_1d() only handles 1D pdfs")
        scale = ops.sqrt(self.covariance[0, 0])
        below, above = (
            ops.where(ops.isinf(x), ops.cast(x > 0, scale.dtype), special.ndtr((x - self.dataset[0]) / scale))
            for x in (inexact(low), inexact(high))
        )
        return (above - below) @ self.weights

    def pdf(self, x: Any) -> Any:
        """The same as `evaluate`."""
        return self.evaluate(x)

    __call__ = evaluate
