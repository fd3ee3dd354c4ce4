"""Error functions, entropies and Bessel functions: SciPy's on NumPy, and formulas or calls to SciPy on XLA."""

from collections.abc import Callable
from functools import partial
from math import pi, prod, sqrt
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax

from backends.kernels.elementwise import log1p
from backends.kernels.float_bits import copysign
from backends.registry import NUMPY, XLA, Array, binder, kernel
from tape.ops.elementwise import horner


def library(backend: str | None, functions: dict[str, Callable[..., Array]], **traits: Any) -> None:
    """Register ready-made functions as kernels."""
    for name, function in functions.items():
        binder(name, backend=backend, **traits)(partial(lambda function, xp, signature: function, function))


def from_scipy(**names: str) -> None:
    """Register SciPy's ufuncs, as `Op="function"`. They work one element at a time, at the cost of many passes."""
    library(NUMPY, {op: getattr(scipy.special, name) for op, name in names.items()}, passes=12)


def on_host(functions: dict[str, Callable[..., Array]]) -> None:
    """Register functions that XLA lacks or computes badly, and calls back for. They work in float64."""

    def wide(function: Callable[..., Array], *operands: Array) -> Array:
        return function(*[x.astype(np.float64) for x in operands]).astype(operands[0].dtype)

    kernels: dict[str, Any] = {name: partial(wide, function) for name, function in functions.items()}
    library(NUMPY, kernels, host=True)
    library(XLA, kernels, host=True)


def _bessel(name: str, v: Array, x: Array) -> Array:
    """SciPy's functions of order 0 and 1 are ten times as fast as the general ones, and have a wider range."""
    if v.ndim or abs(v) not in (0, 1):
        return getattr(scipy.special, name)(v, x)
    result = getattr(scipy.special, name.replace("v", str(int(abs(v)))))(x)
    return -result if v < 0 and name in ("jv", "yv") else result


from_scipy(
    Erf="erf", Erfc="erfc", Erfinv="erfinv", Ndtr="ndtr", LogNdtr="log_ndtr", Ndtri="ndtri", Logit="logit",
    Xlog1py="xlog1py", RelEntr="rel_entr", BesselI0e="i0e", BesselI1e="i1e",
)  # fmt: skip
on_host({f"Bessel{name.title()}": partial(_bessel, name) for name in ("jv", "yv", "iv", "kv", "ive", "kve")})
library(XLA, {
    "Erf": lax.erf, "Erfc": lax.erfc, "Erfinv": lax.erf_inv, "Ndtri": jax.scipy.special.ndtri,
    "BesselI0e": lax.bessel_i0e, "BesselI1e": lax.bessel_i1e,
})  # fmt: skip


@kernel("Ndtr", backend=XLA)
def ndtr(xp: Any, x: Array) -> Array:
    return 0.5 * lax.erfc(x * -sqrt(0.5))


def _erfcx_on_xla(xp: Any, x: Array) -> Array:
    """JAX's own is zero in a narrow range, where its `erfc` has underflowed before its series takes over."""
    reach, count = (16, 9) if x.dtype == np.float64 else (8, 5)
    series = horner(-0.5 / (x * x), [float(prod(range(1, 2 * k, 2))) for k in range(count)])
    return xp.where(x < reach, xp.exp(x * x) * lax.erfc(x), series / x * (1 / sqrt(pi)))


@kernel("Erfcx", passes=30)
def erfcx(xp: Any, x: Array, *, order: int) -> Array:
    value = scipy.special.erfcx(x) if xp is np else _erfcx_on_xla(xp, x)
    if order == 0:
        return value
    # The derivatives satisfy f[n + 1] = 2x f[n] + 2n f[n - 1]. Upwards that cancels for large x, but downwards it
    # is a continued fraction for the ratios f[n] / f[n - 1], which converges there.
    before, near = value, 2 * x * value - 2 / sqrt(pi)
    for n in range(1, order):
        before, near = near, 2 * x * near + 2 * n * before
    depth = 3 * order + (40 if x.dtype == np.float64 else 10)
    twice = 2 * xp.maximum(x, 2)
    ratio, far = -4 * (depth + 1) / (twice + xp.sqrt(twice * twice + 8 * (depth + 1))), value  # the fixed point
    for n in range(depth, 0, -1):
        ratio = 2 * n / (ratio - twice)
        far = far * ratio if n <= order else far
    return xp.where(x < 2, near, far)


@kernel("LogNdtr", backend=XLA)
def log_ndtr(xp: Any, x: Array) -> Array:
    half = 0.5 * erfcx(xp, xp.where(x < 0, -x, x) * sqrt(0.5), order=0)
    return xp.where(x < 0, xp.log(half) - 0.5 * x * x, log1p(-half * xp.exp(-0.5 * x * x)))


@kernel("Logit", backend=XLA)
def logit(xp: Any, p: Array) -> Array:
    return xp.where(p < 0.25, xp.log(p / (1 - p)), log1p((2 * p - 1) / (1 - p)))


@kernel("Xlogy", backend=NUMPY, passes=4)
def xlogy_on_numpy(xp: Any, x: Array, y: Array) -> Array:
    """NumPy's logarithm is vectorised and SciPy's is not, but only SciPy has the convention for `0 * inf`."""
    if y.size < 256 or np.isnan(product := x * np.log(y) + 0.0).any():  # the sum makes -0.0 positive
        return scipy.special.xlogy(x, y)
    return product


@kernel("Xlogy", backend=XLA)
def xlogy(xp: Any, x: Array, y: Array) -> Array:
    return xp.where((x == 0) & (y == y), 0, x * xp.log(y))


@kernel("Xlog1py", backend=XLA)
def xlog1py(xp: Any, x: Array, y: Array) -> Array:
    return xp.where((x == 0) & (y == y), 0, x * log1p(y))


@kernel("RelEntr", backend=XLA)
def rel_entr(xp: Any, x: Array, y: Array) -> Array:
    ratio = x / y
    far = xp.where((ratio > 0) & (ratio < np.inf), xp.log(ratio), xp.log(x) - xp.log(y))
    inside = x * xp.where((ratio > 0.5) & (ratio < 2), log1p((x - y) / y), far)
    outside = xp.where((x == 0) & (y >= 0), 0, np.inf)
    return xp.where(((x > 0) & (y > 0)) | (x != x) | (y != y), inside, outside)


def _unscaled(xp: Any, scaled: Array, x: Array) -> Array:
    half = xp.exp(xp.abs(x) / 2)  # the whole would overflow before the result does
    return xp.where(xp.isinf(x), (np.copysign if xp is np else copysign)(x, scaled), scaled * half * half)


@kernel("BesselI0", passes=20)
def i0(xp: Any, x: Array) -> Array:
    return _unscaled(xp, scipy.special.i0e(x) if xp is np else lax.bessel_i0e(x), x)


@kernel("BesselI1", passes=20)
def i1(xp: Any, x: Array) -> Array:
    return _unscaled(xp, scipy.special.i1e(x) if xp is np else lax.bessel_i1e(x), x)
