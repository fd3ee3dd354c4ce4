"""The gamma function and its relatives."""

import functools
from math import factorial, pi
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax

from backends.kernels.float_bits import signbit
from backends.kernels.special import from_scipy, on_host
from backends.registry import XLA, Array, kernel
from tape.ops.elementwise import horner

from_scipy(Gamma="gamma", Lgamma="gammaln", GammaSign="gammasgn", ReciprocalGamma="rgamma")
on_host({
    "Igamma": scipy.special.gammainc, "Igammac": scipy.special.gammaincc, "Betainc": scipy.special.betainc,
    "Zeta": scipy.special.zeta,
})  # fmt: skip


def _is_pole(xp: Any, x: Array) -> Array:
    return (x <= 0) & (x == xp.floor(x))


@kernel("GammaSign", backend=XLA)
def gammasgn(xp: Any, x: Array) -> Array:
    if xp is np:
        return scipy.special.gammasgn(x)
    negative = xp.where(x == 0, signbit(x), (x < 0) & (xp.floor(x) % 2 != 0))
    return xp.where(xp.isnan(x) | (_is_pole(xp, x) & (x != 0)), np.nan, xp.where(negative, -1, xp.ones_like(x)))


@kernel("Lgamma", backend=XLA)
def gammaln(xp: Any, x: Array) -> Array:
    return xp.where(x == -np.inf, x, xp.where((x == 1) | (x == 2), 0, lax.lgamma(x)))


def _signed_exp(xp: Any, x: Array, power: int) -> Array:
    """`gamma(x) ** power` from the logarithm, in float64 since the exponential magnifies its rounding."""
    wide = x.astype(np.float64)
    small = xp.abs(wide) < 0.5
    moved = xp.where(small, wide + 1, wide)
    result = gammasgn(xp, moved) * xp.exp(power * lax.lgamma(moved))
    return xp.where(small, result / wide if power > 0 else result * wide, result)


@kernel("Gamma", backend=XLA)
def gamma(xp: Any, x: Array) -> Array:
    return _signed_exp(xp, x, 1)


@kernel("ReciprocalGamma", backend=XLA)
def rgamma(xp: Any, x: Array) -> Array:
    return xp.where(_is_pole(xp, x) & (x != 0), 0, _signed_exp(xp, x, -1))


def _stirling_remainder(x: Array) -> Array:
    """`gammaln(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2`, for `x` of at least 10."""
    return horner(1 / (x * x), [b / (k * (k - 1)) for k, b in _bernoulli(8)]) / x


def _signed_log_beta(xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
    """The sign of the beta function and the logarithm of its magnitude, in float64."""
    special = scipy.special if xp is np else jax.scipy.special
    small, large = xp.minimum(a, b).astype(np.float64), xp.maximum(a, b).astype(np.float64)
    # A pole of gamma(small) cancels against one of gamma(small + large), and leaves a beta function.
    cancels = _is_pole(xp, small) & _is_pole(xp, small + large) & (large > 0)
    infinite = (_is_pole(xp, small) | _is_pole(xp, large)) & ~cancels & (large == large)
    sign = xp.where(cancels, 1 - 2 * (large % 2), 1)
    small = xp.where(cancels, 1 - small - large, small)
    small, large = xp.minimum(small, large), xp.maximum(small, large)
    total = small + large
    for x in (small, large, total):
        sign = sign * xp.where(_is_pole(xp, x) | infinite, 1, gammasgn(xp, x))
    # gammaln(large) - gammaln(total) cancels, so Stirling's series is subtracted term by term.
    series = small - small * xp.log(total) - (large - 0.5) * xp.log1p(small / large)
    series = series + _stirling_remainder(large) - _stirling_remainder(total)
    plain = special.gammaln(large) - special.gammaln(total)
    result = special.gammaln(small) + xp.where((large > 10) & (total > 10), series, plain)
    return sign, xp.where(infinite, np.inf, xp.where(large == np.inf, -small * large, result))


def _suits_scipy(xp: Any, a: Array, b: Array) -> bool:
    """SciPy's beta functions are one call, but lose digits of float64 as their arguments grow."""
    limit = 20 if a.dtype == np.float64 else 1e6
    return xp is np and bool(np.all((np.minimum(a, b) > 0) & (np.maximum(a, b) < limit)))


@kernel("LogBeta", passes=40)
def betaln(xp: Any, a: Array, b: Array) -> Array:
    return scipy.special.betaln(a, b) if _suits_scipy(xp, a, b) else _signed_log_beta(xp, a, b)[1].astype(a.dtype)


@kernel("Beta", passes=40)
def beta(xp: Any, a: Array, b: Array) -> Array:
    if _suits_scipy(xp, a, b):
        return scipy.special.beta(a, b)
    sign, logarithm = _signed_log_beta(xp, a, b)
    return (sign * xp.exp(logarithm)).astype(a.dtype)


@functools.cache
def _bernoulli(count: int) -> list[tuple[int, float]]:
    """The first Bernoulli numbers of even index, each after its index."""
    return [(k, float(b)) for k, b in enumerate(scipy.special.bernoulli(2 * count)) if k and k % 2 == 0]


@functools.cache
def _expansion(order: int, dtype: np.dtype) -> tuple[int, list[float], list[float]]:
    """A count n and polynomials p and q, such that for positive x

    polygamma(order, x) = p(1 / x) + ... + p(1 / (x + n - 1)) + q(1 / (x + n)), plus log(x + n) at order 0.
    """
    shift, terms = (10, 8) if dtype == np.float64 else (4, 4)
    sign = (-1.0) ** (order + 1)
    tail = [0.0] * (order + 2 * terms + 1)
    tail[order], tail[order + 1] = sign * factorial(order - 1) if order else 0.0, sign * factorial(order) / 2
    for k, b in _bernoulli(terms):
        tail[order + k] = sign * b * factorial(order + k - 1) / factorial(k)
    return shift + order, [0.0] * (order + 1) + [sign * factorial(order)], tail


def _cotangent_derivative(xp: Any, x: Array, order: int) -> Array:
    """Of `pi * cot(pi * x)`. Each is a polynomial in the cotangent."""
    coefficients = np.polynomial.Polynomial([0, pi])
    for _ in range(order):
        coefficients = coefficients.deriv() * np.polynomial.Polynomial([-pi, 0, -pi])
    part = x - xp.round(x)
    cotangent = xp.sin(pi * (0.5 - xp.abs(part))) / xp.sin(pi * part)
    return horner(cotangent, coefficients.coef.tolist())


@kernel("Polygamma", passes=40)
def polygamma(xp: Any, x: Array, *, order: int) -> Array:
    if xp is np and order == 0:
        return scipy.special.psi(x)
    if xp is np and x.size < 256 and order < 100 and np.all(x > 0):  # SciPy's takes time in proportion to -x
        return (
            (-1.0) ** (order + 1) * factorial(order) * scipy.special.zeta(order + 1.0, x, np.empty(x.shape))
        ).astype(x.dtype)
    shift, term, tail = _expansion(order, x.dtype)
    positive = xp.where(x < 0, 1 - x, x)
    result = horner(1 / (positive + shift), tail) + (0 if order else xp.log(positive + shift))
    for k in reversed(range(shift)):
        result = result + horner(1 / (positive + k if k else positive), term)
    reflected = (-1) ** order * result - _cotangent_derivative(xp, x, order)
    return xp.where(x < 0, xp.where(_is_pole(xp, x), np.inf if order % 2 else np.nan, reflected), result)


def _difference(x: Array, step: Array, coefficients: list[float]) -> Array:
    """`p(1 / (x + step)) - p(1 / x)`, with the step divided out of the polynomial before it can cancel."""
    u, v = 1 / (x + step), 1 / x
    value, quotient = 0.0, 0.0
    for coefficient in reversed(coefficients[1:]):
        value = value * v + coefficient
        quotient = quotient * u + value
    return -(step * u) * v * quotient


@kernel("PolygammaStep", passes=100)
def polygamma_step(xp: Any, x: Array, step: Array, *, order: int) -> Array:
    x, step = xp.broadcast_arrays(x, step)
    after, before = polygamma(xp, xp.stack([x + step, x]), order=order)
    cancels = xp.abs(step) < x / 2
    if xp is np and not cancels.any():
        return after - before
    shift, term, tail = _expansion(order, x.dtype)
    shifts = np.arange(shift, dtype=x.dtype).reshape(-1, *[1] * x.ndim)
    result = _difference(x + shifts, step, term).sum(0) + _difference(x + shift, step, tail)
    return xp.where(cancels, result if order else result + xp.log1p(step / (x + shift)), after - before)
