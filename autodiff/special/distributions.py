"""Distribution functions and their inverses, and other functions of statistics."""

from math import nan
from typing import Any

from autodiff.special.basic import floats
from autodiff.special.higher import from_scipy
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = [
    "bdtr", "bdtrc", "betaincc", "betainccinv", "betaincinv", "chdtr", "chdtrc", "chdtri", "fdtr", "fdtrc", "fdtri",
    "gammainccinv", "gammaincinv", "gdtr", "gdtrc", "inv_boxcox", "inv_boxcox1p", "ndtri_exp", "owens_t", "pdtr",
    "pdtrc", "pseudo_huber", "stdtr", "stdtrit",
]  # fmt: skip

betaincc = from_scipy("betaincc", "`1 - betainc(a, b, x)`, accurate where that is small.")
betainccinv = from_scipy("betainccinv", "The `x` at which `betaincc(a, b, x)` is `y`, of `a, b, y`.")
betaincinv = from_scipy("betaincinv", "The `x` at which `betainc(a, b, x)` is `y`, of `a, b, y`.")
gammainccinv = from_scipy("gammainccinv", "The `x` at which `gammaincc(a, x)` is `y`, of `a, y`.")
gammaincinv = from_scipy("gammaincinv", "The `x` at which `gammainc(a, x)` is `y`, of `a, y`.")
ndtri_exp = from_scipy("ndtri_exp", "The inverse of `log_ndtr`.")
owens_t = from_scipy("owens_t", "Owen's T function of `h, a`.")
stdtr = from_scipy("stdtr", "Student's distribution function, of `df, t`.")
stdtrit = from_scipy("stdtrit", "The `t` at which `stdtr(df, t)` is `p`, of `df, p`.")


def chdtr(v: Any, x: Any, /) -> Tensor:
    """The chi-squared distribution function."""
    return ops.gammainc(*[operand / 2 for operand in floats(v, x)])


def chdtrc(v: Any, x: Any, /) -> Tensor:
    """`1 - chdtr(v, x)`."""
    return ops.gammaincc(*[operand / 2 for operand in floats(v, x)])


def chdtri(v: Any, p: Any, /) -> Tensor:
    """The `x` at which `chdtrc(v, x)` is `p`."""
    v, p = floats(v, p)
    return 2 * gammainccinv(v / 2, p)


def fdtr(dfn: Any, dfd: Any, x: Any, /) -> Tensor:
    """The F distribution function."""
    dfn, dfd, x = floats(dfn, dfd, x)
    share = ops.where(ops.isinf(x), ops.sign(x), dfn * x / (dfd + dfn * x))
    return ops.where((dfn > 0) & (dfd > 0) & (x >= 0), ops.betainc(dfn / 2, dfd / 2, share), nan)


def fdtrc(dfn: Any, dfd: Any, x: Any, /) -> Tensor:
    """`1 - fdtr(dfn, dfd, x)`."""
    dfn, dfd, x = floats(dfn, dfd, x)
    return ops.where((dfn > 0) & (dfd > 0) & (x >= 0), ops.betainc(dfd / 2, dfn / 2, dfd / (dfd + dfn * x)), nan)


def fdtri(dfn: Any, dfd: Any, p: Any, /) -> Tensor:
    """The `x` at which `fdtr(dfn, dfd, x)` is `p`."""
    dfn, dfd, p = floats(dfn, dfd, p)
    return dfd * betaincinv(dfn / 2, dfd / 2, p) / (dfn * betainccinv(dfd / 2, dfn / 2, p))


def gdtr(a: Any, b: Any, x: Any, /) -> Tensor:
    """The gamma distribution function of rate `a` and shape `b`."""
    a, x = floats(a, x)
    return ops.where(x < 0, nan, ops.gammainc(b, a * x))


def gdtrc(a: Any, b: Any, x: Any, /) -> Tensor:
    """`1 - gdtr(a, b, x)`."""
    a, x = floats(a, x)
    return ops.where(x < 0, nan, ops.gammaincc(b, a * x))


def pdtr(k: Any, m: Any, /) -> Tensor:
    """The Poisson distribution function of mean `m`."""
    k, m = floats(k, m)
    return ops.where(k < 0, nan, ops.gammaincc(ops.floor(k) + 1, m))


def pdtrc(k: Any, m: Any, /) -> Tensor:
    """`1 - pdtr(k, m)`."""
    k, m = floats(k, m)
    return ops.where(k < 0, nan, ops.gammainc(ops.floor(k) + 1, m))


def bdtr(k: Any, n: Any, p: Any, /) -> Tensor:
    """The binomial distribution function."""
    k, n, p = floats(k, n, p)
    k, n = ops.floor(k), ops.floor(n)
    return ops.where((k < 0) | (k > n) | (p < 0) | (p > 1), nan, ops.where(k == n, 1, betaincc(k + 1, n - k, p)))


def bdtrc(k: Any, n: Any, p: Any, /) -> Tensor:
    """`1 - bdtr(k, n, p)`."""
    k, n, p = floats(k, n, p)
    k, n = ops.floor(k), ops.floor(n)
    tail = ops.where(k < 0, 1, ops.where(k == n, 0, ops.betainc(k + 1, n - k, p)))
    return ops.where((k > n) | (p < 0) | (p > 1), nan, tail)


def log1p_over(x: Any, rate: Any) -> Tensor:
    """`log1p(rate * x) / rate`, which is smooth through `rate == 0`, where it is `x`."""
    x, rate = floats(x, rate)
    u = ops.where(rate == 0, rate * ops.where(ops.isinf(x), 0, x), rate * x)
    return ops.where(abs(u) < 0.05, x * ops.horner(-u, [1 / k for k in range(1, 16)]), ops.log1p(u) / rate)


def inv_boxcox(y: Any, lmbda: Any, /) -> Tensor:
    """The inverse of `boxcox`."""
    return ops.exp(log1p_over(y, lmbda))


def inv_boxcox1p(y: Any, lmbda: Any, /) -> Tensor:
    """The inverse of `boxcox1p`."""
    return ops.expm1(log1p_over(y, lmbda))


def pseudo_huber(delta: Any, r: Any, /) -> Tensor:
    """`delta ** 2 * (sqrt(1 + (r / delta) ** 2) - 1)`."""
    delta, r = floats(delta, r)
    smooth = delta * r * (r / (ops.hypot(delta, r) + delta))
    return ops.where(delta < 0, float("inf"), ops.where(delta == 0, 0, ops.where(ops.isinf(r), abs(r), smooth)))
