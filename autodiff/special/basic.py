"""Error, gamma and Bessel functions, entropies and the softmax."""

import numbers
from collections.abc import Callable
from math import factorial, inf, log, pi, sqrt
from typing import Any

import ml_dtypes

from autodiff.arrays.elementwise import sinc
from tape import ops
from tape.ir.types import Axes, float64
from tape.ops import (
    beta,
    betainc,
    betaln,
    cbrt,
    erf,
    erfc,
    erfinv,
    exp2,
    expm1,
    gamma,
    gammainc,
    gammaincc,
    gammaln,
    gammasgn,
    i0,
    i0e,
    i1,
    i1e,
    iv,
    ive,
    jv,
    kv,
    kve,
    log1p,
    log_ndtr,
    logit,
    ndtr,
    ndtri,
    rel_entr,
    rgamma,
    softplus,
    xlog1py,
    xlogy,
    yv,
)  # fmt: skip
from tape.ops.arithmetic import promoted
from tape.ops.kinds import dividing, named
from tape.ops.nn import real_floating
from tape.recorder.tensor import Tensor

__all__ = [
    "beta", "betainc", "betaln", "boxcox", "boxcox1p", "cbrt", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx",
    "erfinv", "exp2", "exp10", "expit", "expm1", "exprel", "gamma", "gammainc", "gammaincc", "gammaln", "gammasgn",
    "huber", "i0", "i0e", "i1", "i1e", "iv", "ive", "j0", "j1", "jn", "jv", "k0", "k0e", "k1", "k1e", "kl_div", "kn",
    "kv", "kve", "log1p", "log_expit", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri",
    "polygamma", "psi", "rel_entr", "rgamma", "sinc", "softmax", "softplus", "xlog1py", "xlogy", "y0", "y1", "yn", "yv",
    "zeta",
]  # fmt: skip

MAX_COMPILED_ORDER = 8  # up to here, polygamma has a kernel of its own for each order


def floats(*operands: Any) -> list[Tensor]:
    return promoted(real_floating, *operands)


def logsumexp(
    a: Any, axis: Axes = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`log(sum(b * exp(a)))` without overflow. With `return_sign`, the logarithm of its magnitude, and its sign."""
    a = a if isinstance(a, Tensor) or b is not None else ops.asarray(a)
    if b is None and not return_sign and a.type.kind != "c":
        return ops.logsumexp(a, axis, keepdims=keepdims)
    a, b = promoted(dividing, a, 1 if b is None else b)
    shift = ops.logsumexp(ops.stop_gradient(ops.where(b == 0, -inf, ops.real(a))), axis, keepdims=True)
    shift = ops.where(ops.isfinite(shift), shift, 0)
    # A term of weight zero adds nothing even if it overflows, yet its weight has a gradient.
    limit = log(ml_dtypes.finfo(a.dtype).max) - 1
    exponents = ops.where((b == 0) & ~(ops.real(a) - shift < limit), limit, a - shift)
    total = ops.sum(b * ops.exp(exponents), axis, keepdims=keepdims)
    logarithm = ops.where(total == 0, -inf, ops.log(ops.abs(total) if return_sign else total))
    result = logarithm + ops.reshape(shift, total.shape)
    return (result, ops.sign(total)) if return_sign else result


def softmax(x: Any, axis: Axes = None) -> Tensor:
    """`exp(x)`, scaled to sum to one over the axis; by default, over all."""
    return ops.softmax(x, axis)


def log_softmax(x: Any, axis: Axes = None) -> Tensor:
    """`log(softmax(x, axis))`, accurate where the probability rounds to 0 or 1."""
    return ops.log_softmax(x, axis)


def expit(x: Any, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid(x)


def log_expit(x: Any, /) -> Tensor:
    """`log(expit(x))`, accurate in both tails."""
    return -softplus(-floats(x)[0])


def entr(x: Any, /) -> Tensor:
    """`-x * log(x)`: 0 at 0, where its gradient is taken as 0, and `-inf` below."""
    return 0 - rel_entr(x, 1)


def kl_div(x: Any, y: Any, /) -> Tensor:
    """`rel_entr(x, y) - x + y`."""
    x, y = floats(x, y)
    return rel_entr(x, y) + ops.where((x < 0) | (y < 0) | ((y == 0) & (x > 0)), 0, y - x)


def huber(delta: Any, r: Any, /) -> Tensor:
    """`r ** 2 / 2` up to `abs(r) == delta`, and linear beyond."""
    delta, r = floats(delta, r)
    return ops.where(delta < 0, inf, ops.where(abs(r) <= delta, 0.5 * r**2, delta * (abs(r) - 0.5 * delta)))


def exp10(x: Any, /) -> Tensor:
    """`10 ** x`."""
    return 10.0 ** floats(x)[0]


def exprel(x: Any, /) -> Tensor:
    """`(exp(x) - 1) / x`, and 1 at 0."""
    (x,) = floats(x)
    series = ops.horner(x, [1 / factorial(k + 1) for k in range(18 if x.dtype == float64 else 11)])
    return ops.where(abs(x) < 0.5, series, ops.where(x == inf, x, expm1(x) / x))


def _boxcox(logarithm: Tensor, lmbda: Tensor) -> Tensor:
    power = ops.where((lmbda == 0) & ops.isinf(logarithm), 0, lmbda * logarithm)
    return ops.where(abs(power) < 1, logarithm * exprel(power), expm1(power) / lmbda)


def boxcox(x: Any, lmbda: Any, /) -> Tensor:
    """`(x ** lmbda - 1) / lmbda`, which is smooth through `lmbda == 0`, where it is `log(x)`."""
    x, lmbda = floats(x, lmbda)
    return _boxcox(ops.log(x), lmbda)


def boxcox1p(x: Any, lmbda: Any, /) -> Tensor:
    """`boxcox(1 + x, lmbda)`, accurate near 0."""
    x, lmbda = floats(x, lmbda)
    return _boxcox(log1p(x), lmbda)


def erfcx(x: Any, /) -> Tensor:
    """`exp(x ** 2) * erfc(x)`, without overflow."""
    return ops.erfcx(x)


def erfcinv(y: Any, /) -> Tensor:
    """The inverse of `erfc`."""
    return ndtri(0.5 * floats(y)[0]) * -sqrt(0.5)


def digamma(x: Any, /) -> Tensor:
    """The derivative of `gammaln`."""
    return ops.polygamma(0, x)


def polygamma(n: Any, x: Any) -> Tensor:
    """The derivative of `digamma` of the whole order `n`."""
    if isinstance(n, numbers.Integral) and 0 <= int(n) <= MAX_COMPILED_ORDER:
        return ops.polygamma(int(n), x)
    (x,), n = floats(x), ops.asarray(n, float64)
    higher = (2 * (n % 2) - 1) * gamma(n + 1) * ops.zeta(n + 1, x)
    return ops.where(n == 0, digamma(x), ops.cast(higher, x.dtype))


def zeta(x: Any, q: Any = None) -> Tensor:
    """The sum of `(k + q) ** -x` over whole `k` from 0, for `x > 1`. It has a derivative in `q` only."""
    return ops.zeta(x, 1 if q is None else q)


def multigammaln(a: Any, d: int) -> Tensor:
    """The logarithm of the gamma function of dimension `d`. It is NaN unless `a > (d - 1) / 2`."""
    if not isinstance(d, numbers.Real) or d != int(d) or d < 1:
        raise ValueError(f"the dimension d must be a positive whole number, not {d!r}")
    (a,), d = floats(a), int(d)
    total = ops.sum(gammaln(a[..., None] - ops.cast(ops.iota(d), a.dtype) / 2), -1)
    return total + ops.where(a > (d - 1) / 2, ops.constant(d * (d - 1) / 4 * log(pi), a.dtype), float("nan"))


def _of_order(order: int, bessel: Callable[[Any, Any], Tensor], name: str) -> Callable[[Any], Tensor]:
    return named(lambda x, /: bessel(order, x), name, f"The Bessel function `{bessel.__name__}({order}, x)`.")


j0, j1 = _of_order(0, jv, "j0"), _of_order(1, jv, "j1")
y0, y1 = _of_order(0, yv, "y0"), _of_order(1, yv, "y1")
k0, k1 = _of_order(0, kv, "k0"), _of_order(1, kv, "k1")
k0e, k1e = _of_order(0, kve, "k0e"), _of_order(1, kve, "k1e")


def yn(n: Any, x: Any, /) -> Tensor:
    """The Bessel function of the second kind and the whole order `n`."""
    n, x = floats(n, x)
    return yv(ops.trunc(ops.stop_gradient(n)), x)


def kn(n: Any, x: Any, /) -> Tensor:
    """The modified Bessel function of the second kind and the whole order `n`."""
    n, x = floats(n, x)
    return kv(ops.trunc(ops.stop_gradient(n)), x)


jn, psi = jv, digamma
