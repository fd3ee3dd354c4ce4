"""Exponential and elliptic integrals, hypergeometric functions, and the relatives of Bessel's and Faddeeva's."""

import math
from collections.abc import Callable
from typing import Any

from autodiff.special.basic import exprel, floats
from tape import ops
from tape.ir.types import float64
from tape.ops.kinds import named
from tape.ops.special_scipy import REAL_FUNCTIONS, SPHERICAL
from tape.recorder.tensor import Tensor

__all__ = [
    "airy", "binom", "comb", "cosm1", "dawsn", "ellipe", "ellipeinc", "ellipj", "ellipk", "ellipkinc", "ellipkm1",
    "erfi", "exp1", "expi", "expn", "factorial", "fresnel", "hyp0f1", "hyp1f1", "hyp2f1", "ivp",
    "jvp", "kvp", "lambertw", "loggamma", "poch", "powm1", "shichi", "sici", "spence", "spherical_in", "spherical_jn",
    "spherical_kn", "spherical_yn", "voigt_profile", "wofz", "yvp",
]  # fmt: skip


def from_scipy(name: str, doc: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        if len(operands) != len(REAL_FUNCTIONS[name]):
            raise TypeError(f"{name} takes {len(REAL_FUNCTIONS[name])} arguments, and got {len(operands)}")
        return ops.scipy_special(name, *operands)

    return named(function, name, doc)


airy = from_scipy("airy", "Airy's functions of `x` and their derivatives: `(Ai, Ai', Bi, Bi')`.")
binom = from_scipy("binom", "The binomial coefficient of real `n, k`.")
dawsn = from_scipy("dawsn", "Dawson's integral.")
ellipe = from_scipy("ellipe", "The complete elliptic integral of the second kind, of `m`.")
ellipeinc = from_scipy("ellipeinc", "The incomplete elliptic integral of the second kind, of `phi, m`.")
ellipj = from_scipy("ellipj", "Jacobi's elliptic functions of `u, m`: `(sn, cn, dn, ph)`.")
ellipk = from_scipy("ellipk", "The complete elliptic integral of the first kind, of `m`.")
ellipkinc = from_scipy("ellipkinc", "The incomplete elliptic integral of the first kind, of `phi, m`.")
ellipkm1 = from_scipy("ellipkm1", "`ellipk(1 - p)`, accurate for small `p`.")
exp1 = from_scipy("exp1", "The exponential integral E1.")
expi = from_scipy("expi", "The exponential integral Ei.")
expn = from_scipy("expn", "The exponential integral of the whole order `n`, of `n, x`.")
fresnel = from_scipy("fresnel", "Fresnel's integrals: `(S, C)`.")
hyp0f1 = from_scipy("hyp0f1", "The confluent hypergeometric limit function of `b, x`.")
hyp1f1 = from_scipy("hyp1f1", "Kummer's confluent hypergeometric function of `a, b, x`.")
hyp2f1 = from_scipy("hyp2f1", "Gauss's hypergeometric function of `a, b, c, x`.")
poch = from_scipy("poch", "The rising factorial of `z, m`: `gamma(z + m) / gamma(z)`.")
shichi = from_scipy("shichi", "The hyperbolic sine and cosine integrals: `(Shi, Chi)`.")
sici = from_scipy("sici", "The sine and cosine integrals: `(Si, Ci)`.")
spence = from_scipy("spence", "Spence's function, the dilogarithm of `1 - x`.")


def wofz(z: Any, /) -> Tensor:
    """Faddeeva's function, `exp(-z ** 2) * erfc(-1j * z)`, of a complex number."""
    return ops.scipy_special("wofz", z)


def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Tensor:
    """The complex solution `w` of `w * exp(w) == z` on the branch `k`. `tol` has no effect."""
    return ops.scipy_special("lambertw", z, k)


def erfi(x: Any, /) -> Tensor:
    """`-1j * erf(1j * x)`."""
    (x,) = floats(x)
    return ops.where(ops.isinf(x), x, 2 / math.sqrt(math.pi) * dawsn(x) * ops.exp(x * x))


def voigt_profile(x: Any, sigma: Any, gamma: Any, /) -> Tensor:
    """The convolution of a normal density of deviation `sigma` and a Cauchy density of half-width `gamma`."""
    x, sigma, gamma = floats(x, sigma, gamma)
    z, width = x + 1j * gamma, sigma * math.sqrt(2)
    narrow = ops.real(1j / z * (1 + (sigma / z) ** 2)) / math.pi  # to second order in sigma
    narrow = ops.where(z == 0, math.inf, narrow)
    return ops.where(sigma == 0, narrow, ops.real(wofz(z / width)) / (width * math.sqrt(math.pi)))


def loggamma(x: Any, /) -> Tensor:
    """`log(gamma(x))` of a real number, which is NaN below 0."""
    (x,) = floats(x)
    return ops.where(x < 0, math.nan, ops.gammaln(x))


def factorial(n: Any) -> Tensor:
    """`gamma(n + 1)`, and 0 below 0."""
    n = ops.asarray(n, float64)
    return ops.where(n < 0, 0, ops.gamma(n + 1))


def comb(N: Any, k: Any) -> Tensor:
    """`binom(N, k)` where `0 <= k <= N`, and 0 elsewhere."""
    N, k = floats(N, k)
    return ops.where((k <= N) & (k >= 0), binom(N, k), 0)


def cosm1(x: Any, /) -> Tensor:
    """`cos(x) - 1`, accurate near 0."""
    return -2 * ops.sin(floats(x)[0] / 2) ** 2


def powm1(x: Any, y: Any, /) -> Tensor:
    """`x ** y - 1`, accurate where that is near 0."""
    x, y = floats(x, y)
    power = y * ops.log(x)
    return ops.where(abs(power) < 1, power * exprel(power), x**y - 1)


def _derivatives(bessel: Callable[[Any, Any], Tensor], below: int, above: int) -> Callable[..., Tensor]:
    def function(v: Any, z: Any, n: int = 1) -> Tensor:
        if n < 0:
            raise ValueError(f"n must be a non-negative integer, not {n}")
        v, z = floats(v, z)
        terms = [math.comb(n, i) * below ** (n - i) * above**i * bessel(v - n + 2 * i, z) for i in range(n + 1)]
        return sum(terms[1:], terms[0]) / 2**n

    return named(function, bessel.__name__ + "p", f"The `n`-th derivative of `{bessel.__name__}(v, z)`.")


jvp, yvp = _derivatives(ops.jv, 1, -1), _derivatives(ops.yv, 1, -1)
ivp, kvp = _derivatives(ops.iv, 1, 1), _derivatives(ops.kv, -1, -1)


def _spherical(name: str) -> Callable[..., Tensor]:
    def function(n: Any, z: Any, derivative: bool = False) -> Tensor:
        return ops.spherical_slope(name, *floats(n, z)) if derivative else ops.scipy_special(name, n, z)

    return named(function, name, "A spherical Bessel function of the whole order `n`, or its derivative.")


spherical_jn, spherical_yn, spherical_in, spherical_kn = map(_spherical, SPHERICAL)
