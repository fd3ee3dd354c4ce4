"""Formulas in place of SciPy's, where those call compiled code, or branch at a value and so lose a derivative there.

Each takes the standard form `d`, whose other formulas it may call, and then what SciPy's private method takes.
"""

import functools
import operator
from math import inf, log, nan, pi
from typing import Any

import numpy as np
import scipy.special
from scipy.stats import rv_discrete

from autodiff import special
from autodiff.arrays.operands import concrete
from autodiff.special.distributions import log1p_over
from autodiff.transforms.control_flow import scan
from gradients.rules.special_gamma import tail_quadrature
from tape import ops
from tape.ir.types import float64
from tape.recorder.tensor import Tensor

Formulas = dict[str, Any]  # by the name of the method

MAX_TERMS = 1 << 22  # of the sum that gives a discrete entropy


def _log_tail(tail: Tensor, other: Tensor) -> Tensor:
    return ops.where(tail < 0.5, ops.log(tail), ops.log1p(-other))


def _quantile(d: Any, q: Tensor, *shapes: Any, upper: bool = False) -> Tensor:
    """By bisection. Newton's steps from its result then bring in the derivatives, which are right up to the third."""
    discrete, fixed = isinstance(d, rv_discrete), [ops.stop_gradient(x) for x in shapes]
    low, high = d._get_support(*fixed)

    def excess(x: Tensor, q: Tensor, shapes: Any) -> Tensor:
        return q - d._sf(x, *shapes) if upper else d._cdf(x, *shapes) - q

    def point(u: Tensor) -> Tensor:
        return ops.floor(ops.sinh(u)) if discrete else ops.sinh(u)

    def halve(state: tuple[Tensor, Tensor], _: None) -> tuple[Any, None]:
        u, step = state
        x = point(u - step)
        gap = excess(x, ops.stop_gradient(q), fixed)  # far in a tail, a formula may give NaN
        is_enough = (x >= high) | ((x >= low) & ops.where(ops.isnan(gap), x > 1, gap >= 0))
        return (ops.where(is_enough, u - step, u), step / 2), None

    x = point(scan(halve, (ops.full_like(q, 63.5), ops.asarray(64.0)), length=64)[0][0])
    for _ in range(0 if discrete else 2):
        x = x - excess(x, q, shapes) / d._pdf(x, *shapes)
    return ops.where(abs(x) < 1e27, x, nan)


def _entropy(d: Any, *shapes: Any) -> Tensor:
    if not isinstance(d, rv_discrete):
        raise NotImplementedError
    # The sum covers all but a negligible part of each distribution. Its length depends on the parameters' values.
    low, high = d._get_support(*shapes)
    if np.all(np.isfinite(concrete(high) - concrete(low))):
        low, high = concrete(low), concrete(high)
    else:
        values = [concrete(x) for x in shapes]
        low, high = d.ppf(1e-15, *values), d.isf(1e-15, *values)
        low, high = np.maximum(low - 20, d.support(*values)[0]), high + (high - low) // 2 + 20
    count = np.nanmax(high - low, initial=0) + 1
    if count > MAX_TERMS:
        raise NotImplementedError
    ndim = max(np.ndim(x) for x in shapes)
    k = ops.asarray(low + np.arange(count).reshape(-1, *[1] * ndim))
    logarithms = d._logpmf(k, *shapes)
    return -ops.sum(ops.where((k <= high) & (logarithms > -inf), ops.exp(logarithms) * logarithms, 0), 0)


def _summed(d: Any, x: Tensor, *shapes: Any, upper: bool = False) -> Tensor:
    """The probability up to `x`, or beyond it, of a discrete distribution whose support is bounded."""
    bounds = [concrete(bound) for bound in d._get_support(*shapes)]
    low, high = np.min(bounds[0]), np.max(bounds[1])
    if not (isinstance(d, rv_discrete) and high - low < MAX_TERMS):
        raise NotImplementedError
    k = ops.asarray(np.arange(low, high + 1.0).reshape(-1, *[1] * x.ndim))
    counted = (k >= bounds[0]) & (k <= bounds[1]) & (k > x if upper else k <= x)
    return ops.sum(ops.where(counted, d._pmf(k, *shapes), 0), 0)


def unsupported(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError


# In place of the methods that a family inherits.
GENERIC: Formulas = {
    "_argcheck": lambda d, *shapes: functools.reduce(operator.and_, [x > 0 for x in shapes]),
    "_cdf": _summed,
    "_logcdf": lambda d, *args: _log_tail(d._cdf(*args), d._sf(*args)),
    "_logsf": lambda d, *args: _log_tail(d._sf(*args), d._cdf(*args)),
    "_ppf": _quantile,
    "_entropy": _entropy,
    "_munp": unsupported,
}

_BY_BISECTION: Formulas = {"_ppf": _quantile, "_isf": functools.partial(_quantile, upper=True)}
_LOG_TAILS = {name: GENERIC[name] for name in ("_logcdf", "_logsf")}
_PDF: Formulas = {"_pdf": lambda d, *args: ops.exp(d._logpdf(*args))}
_PMF: Formulas = {"_pmf": lambda d, *args: ops.exp(d._logpmf(*args))}
_LOG_ROOT_TWO_PI = log(2 * pi) / 2


def _normal(x: Any) -> Any:
    return x**2 * -0.5 - _LOG_ROOT_TWO_PI


def _log_normal_mass(a: Any, b: Any) -> Tensor:
    """Between `a` and `b`, from whichever tail is nearer."""
    near, far = (ops.log_ndtr(ops.where(a > 0, -first, second)) for first, second in ((a, b), (b, a)))
    return near + ops.where(far == -inf, 0, ops.log(-ops.expm1(far - near)))


def _log_share(a: Any, b: Any, other_a: Any, other_b: Any) -> Tensor:
    """Of the normal mass between `a` and `b`, in that of both intervals."""
    return -ops.softplus(_log_normal_mass(other_a, other_b) - _log_normal_mass(a, b))


def _truncnorm_ppf(d: Any, q: Any, a: Any, b: Any) -> Tensor:
    flip = (a > 0) | ((b > 0) & (q > 0.5))
    before, share = ops.log_ndtr(ops.where(flip, -b, a)), ops.log(ops.where(flip, 1 - q, q)) + _log_normal_mass(a, b)
    x = special.ndtri_exp(ops.where(before == -inf, share, ops.logaddexp(before, share)))
    return ops.where(flip, -x, x)


def _truncnorm_edges(a: Any, b: Any, power: int) -> Tensor:
    """`x ** power` times the density, at `a` less at `b`."""
    mass = _log_normal_mass(a, b)
    first, last = (ops.where(ops.isinf(x), 0, x**power * ops.exp(_normal(x) - mass)) for x in (a, b))
    return first - last


def _skewnorm_cdf(d: Any, x: Tensor, a: Any) -> Tensor:
    plain = ops.ndtr(x) - 2 * special.owens_t(x, a)
    # That cancels in the short tail, which is integrated instead.
    steps, integral = tail_quadrature(1 / (abs(x) * (1 + a * a) + ops.sqrt(1 + a * a)))
    tail = integral(d._pdf(x[..., None] - steps, ops.asarray(a)[..., None]))
    return ops.where((plain < 1e-4) & (x < 0) & (a > 0), tail, plain)


def _vonmises_cdf(d: Any, x: Tensor, kappa: Any) -> Tensor:
    turns = ops.round(x / (2 * pi))
    reach = ops.stop_gradient(ops.minimum(15 / ops.sqrt(kappa), 4))  # the density is negligible beyond
    end, (nodes, weights) = ops.clip(x - 2 * pi * turns, -reach, reach), np.polynomial.legendre.leggauss(64)
    density = d._pdf(end[..., None] * (nodes + 1) / 2, ops.asarray(kappa)[..., None])
    return turns + 0.5 + end * ops.sum(density * weights, -1) / 2


def _poisson_entropy(d: Any, mu: Any) -> Tensor:
    logarithms = d._logpmf(np.arange(400.0), ops.asarray(mu)[..., None])
    summed = -ops.sum(ops.where(logarithms > -inf, ops.exp(logarithms) * logarithms, 0), -1)
    asymptotic = ops.log(mu) / 2 + _LOG_ROOT_TWO_PI + ops.horner(1 / mu, [1 / 2, -1 / 12, -1 / 24, -19 / 360, -9 / 80])
    return ops.where(mu < 200, summed, asymptotic)


def _student_logpdf(d: Any, x: Tensor, df: Any) -> Tensor:
    df = ops.minimum(df, 1e30)  # where it is the normal density, to rounding
    return ops.log1p(x**2 / df) * (-0.5 * df - 0.5) - (ops.betaln(0.5 * df, 0.5) + 0.5 * ops.log(df))


def _student_entropy(d: Any, df: Any) -> Tensor:
    finite = (df + 1) / 2 * ops.polygamma_step(0, df / 2, 0.5) + ops.log(df) / 2 + ops.betaln(df / 2, 0.5)
    return ops.where(df == inf, _LOG_ROOT_TWO_PI + 0.5, finite)


def _pareto_moments(b: Any, shift: int) -> tuple[Tensor, Tensor]:
    return ops.where(b > 1, b / (b - 1) - shift, inf), ops.where(b > 2, b / (b - 2) / (b - 1) ** 2, inf)


def _skellam_logpmf(d: Any, k: Tensor, first: Any, second: Any) -> Tensor:
    scaled = special.ive(abs(ops.stop_gradient(k)), 2 * ops.sqrt(first * second))
    return k / 2 * ops.log(first / second) - (ops.sqrt(first) - ops.sqrt(second)) ** 2 + ops.log(scaled)


def _power_density(x: Any, rate: Any, less: Any) -> Tensor:
    """`log1p(rate * x) * (1 / rate + less)`, which is 0 at the end of the support if the last factor is."""
    return ops.where((rate * x == -1) & (rate * less == -1), 0, (1 + rate * less) * log1p_over(x, rate))


def _genextreme_moments(d: Any, c: Any, **_: Any) -> tuple[Tensor, Tensor]:
    # gammaln(1 + c) / c and (gammaln(1 + 2 * c) - 2 * gammaln(1 + c)) / c ** 2, by their series near 0
    terms = [float(scipy.special.zeta(k)) * (-1) ** k / k for k in range(2, 18)]
    first = ops.where(abs(c) < 0.05, ops.horner(c, [-np.euler_gamma, *terms]), ops.gammaln(1 + c) / c)
    series = ops.horner(c, [term * (2**k - 2) for k, term in enumerate(terms, 2)])
    second = ops.where(abs(c) < 0.05, series, (ops.gammaln(1 + 2 * c) - 2 * c * first) / c**2)
    variance = ops.exp(2 * c * first) * second * special.exprel(c * c * second)
    return ops.where(c < -1, nan, -first * special.exprel(c * first)), ops.where(c < -0.5, nan, variance)


_VONMISES: Formulas = {"_cdf": _vonmises_cdf}
REPLACEMENTS: dict[str, Formulas] = {
    "bernoulli": {
        "_pmf": lambda d, k, p: ops.where(k == 1, p, 1 - p),
        "_cdf": lambda d, k, p: 1 - p,
        "_sf": lambda d, k, p: p,
        "_ppf": lambda d, q, p: ops.cast(q > 1 - p, float64),
        "_isf": lambda d, q, p: ops.cast(q < p, float64),
    },
    "beta": {**_PDF, "_ppf": lambda d, q, a, b: special.betaincinv(a, b, q)},
    "betabinom": {"_sf": functools.partial(_summed, upper=True)},
    "betaprime": {"_ppf": lambda d, q, a, b: special.betaincinv(a, b, q) / special.betainccinv(b, a, q)},
    "binom": {
        **_PMF,
        **_BY_BISECTION,
        "_cdf": lambda d, k, n, p: special.bdtr(k, n, p),
        "_sf": lambda d, k, n, p: special.bdtrc(k, n, p),
        "_entropy": _entropy,
    },
    # SciPy writes these three with abs(x), whose kink would spoil their derivatives at 0.
    "cauchy": {
        "_logpdf": lambda d, x: -log(pi) - ops.where(abs(x) < 1e9, ops.log1p(x * x), 2 * ops.log(abs(x))),
        "_ppf": lambda d, q: ops.sin(pi * (q - 0.5)) / ops.sin(pi * ops.where(q < 0.5, q, 1 - q)),
        "_isf": lambda d, q: -d._ppf(q),
    },
    "genlogistic": {"_logpdf": lambda d, x, c: ops.log(c) - ops.softplus(x) - c * ops.softplus(-x)},
    "logistic": {"_logpdf": lambda d, x: -ops.softplus(x) - ops.softplus(-x)},
    "genextreme": {
        "_loglogcdf": lambda d, x, c: log1p_over(-x, c),
        "_logpdf": lambda d, x, c: ops.where(
            ops.isinf(x), -inf, _power_density(-x, c, -1) - ops.exp(log1p_over(-x, c))
        ),
        "_ppf": lambda d, q, c: -special.boxcox(-ops.log(q), c),
        "_isf": lambda d, q, c: -special.boxcox(-ops.log1p(-q), c),
        "_stats": _genextreme_moments,
    },
    "genpareto": {
        "_logpdf": lambda d, x, c: -_power_density(x, c, 1),
        "_logsf": lambda d, x, c: -log1p_over(x, c),
    },
    "invgauss": _BY_BISECTION,
    "lomax": {"_stats": lambda d, c, **_: _pareto_moments(c, 1)},
    "nbinom": {
        **_PMF,
        **_BY_BISECTION,
        **_LOG_TAILS,
        "_cdf": lambda d, k, n, p: special.betainc(n, k + 1, p),
        "_sf": lambda d, k, n, p: special.betaincc(n, k + 1, p),
        "_stats": lambda d, n, p: (n * (1 - p) / p, n * (1 - p) / p**2),
    },
    "norm": {"_logpdf": lambda d, x: _normal(x)},  # in fewer ops
    "pareto": {"_stats": lambda d, b, **_: _pareto_moments(b, 0)},
    "pearson3": {"_ppf": unsupported},  # SciPy's is flat around a skew of 0
    "poisson": {**_BY_BISECTION, "_entropy": _poisson_entropy},
    "skellam": {**_PMF, "_logpmf": _skellam_logpmf},
    "skewnorm": {
        **_PDF,
        **_BY_BISECTION,
        "_logpdf": lambda d, x, a: log(2) + _normal(x) + ops.log_ndtr(a * x),
        "_cdf": _skewnorm_cdf,
    },
    "t": {**_PDF, "_logpdf": _student_logpdf, "_entropy": _student_entropy},
    "truncnorm": {
        "_logpdf": lambda d, x, a, b: _normal(x) - _log_normal_mass(a, b),
        "_logcdf": lambda d, x, a, b: _log_share(a, x, x, b),
        "_logsf": lambda d, x, a, b: _log_share(x, b, a, x),
        "_ppf": _truncnorm_ppf,
        "_isf": lambda d, q, a, b: -_truncnorm_ppf(d, q, -b, -a),
        "_entropy": lambda d, a, b: _LOG_ROOT_TWO_PI + _log_normal_mass(a, b) + (1 + _truncnorm_edges(a, b, 1)) / 2,
        "_stats": lambda d, a, b, **_: (mean := _truncnorm_edges(a, b, 0), 1 + _truncnorm_edges(a, b, 1) - mean**2),
    },
    "truncpareto": {"_munp": unsupported},  # SciPy's branches at whole exponents
    "vonmises": _VONMISES,
    "vonmises_line": _VONMISES,
}
