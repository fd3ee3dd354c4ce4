from functools import partial
from math import factorial, log, pi
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

from backends.kernels.elementwise_complex import like_numpy
from backends.kernels.elementwise_vectorised import fastest
from backends.kernels.float_bits import copysign, nextafter, signbit
from backends.registry import Array, Bound, binder, kernel, same_name
from tape.ir.schema import Signature
from tape.ir.types import complex_dtype
from tape.ops.elementwise import horner

VECTORISED = 2048  # from this many elements, a few vectorised passes beat a ufunc that takes them one by one

same_name(
    LogAddExp2="logaddexp2", Cbrt="cbrt", Floor="floor",
    Ceil="ceil", Trunc="trunc", Round="round", TruncateMod="fmod", IsNan="isnan", IsInf="isinf", IsFinite="isfinite",
)  # fmt: skip


def _nearest_power(base: int, exponent: Array) -> tuple[Array, Array]:
    """The nearest whole exponent whose power is a normal float, and that power, correctly rounded."""
    info = np.finfo(exponent.dtype)
    low, high = (int(log(limit, base) - 1e-6 * (limit > 1)) for limit in (info.tiny, info.max))
    powers = np.array([base**k if k > 0 else 1 / base**-k for k in range(low, high + 1)], exponent.dtype)
    whole = jnp.clip(jnp.round(exponent), low, high)
    return whole, jnp.take(powers, (whole - low).astype(np.int32), mode="clip")


def _exp2(x: Array) -> Array:
    whole, power = _nearest_power(2, x)
    return power * jnp.exp((x - whole) * log(2))


def _logarithm(base: int, x: Array) -> Array:
    result = jnp.log(x) * (1 / log(base))
    whole, power = _nearest_power(base, result)
    return jnp.where(x == power, whole, result)


def log1p(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 0.2, jnp.log1p(x), jnp.log(1 + x)) if x.dtype == np.float64 else jnp.log1p(x)


# XLA's own miss whole numbers (`log10(1000.0) < 3`), keep the sign of -0.0, or lose two digits in float64.
_REAL_ON_XLA: dict[str, Bound] = {
    "exp2": _exp2,
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "sign": lambda x: jnp.where(x == 0, 0, jnp.sign(x)),
    "log1p": log1p,
    "atanh": lambda x: copysign(0.5 * log1p(2 * jnp.abs(x) / (1 - jnp.abs(x))), x),
}
# NumPy's own cancel near 0, and give NaN for `expm1(inf + 0j)`.
_COMPLEX_ON_NUMPY: dict[str, Bound] = {
    "log1p": lambda z: np.where(np.abs(z) < 0.5, scipy.special.log1p(z), np.log1p(z)),
    "expm1": lambda z: np.where(np.abs(z.real) < 40, np.expm1(z), np.exp(z) - 1),
}


def _namesake(xp: Any, signature: Signature) -> Bound:
    """An op that is the NumPy function of the same name."""
    name, dtype = signature.schema.name.lower(), signature.operands[0]
    if dtype.kind != "c":
        return getattr(np, name) if xp is np else _REAL_ON_XLA.get(name, fastest(name, signature))
    reference = _COMPLEX_ON_NUMPY.get(name, getattr(np, name))
    return reference if xp is np else like_numpy(name, reference, dtype)


for _names in (
    ("Atan2", "Abs", "Sign", "Sqrt", "Exp", "Exp2", "Expm1", "Log", "Log2", "Log10", "Log1p"),
    ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
):
    binder(*_names, any_size=True)(_namesake)


binder("SignBit")(lambda xp, signature: np.signbit if xp is np else signbit)
binder("CopySign")(lambda xp, signature: np.copysign if xp is np else copysign)
binder("NextAfter", halves=True)(lambda xp, signature: np.nextafter if xp is np else nextafter)


@kernel("Complex")
def complex_(xp: Any, real: Array, imag: Array) -> Array:
    """`real + 1j * imag`, which as written would turn an infinity into NaN and lose the sign of a zero."""
    if xp is not np:
        return lax.complex(*xp.broadcast_arrays(real, imag))
    result = np.empty(np.broadcast(real, imag).shape, complex_dtype(real.dtype))
    result.real, result.imag = real, imag
    return result


def twice_cosh(x: np.ndarray) -> np.ndarray:
    """A new array. NumPy's `exp` is vectorised on more processors than its `cosh`."""
    total = np.exp(x)
    total += np.reciprocal(total)
    return total


@kernel("SechSquared", passes=3)
def sech_squared(xp: Any, x: Array) -> Array:
    if xp is np and x.size <= 256 and x.dtype.kind == "f":  # fewer calls, though cosh is slow per element
        return xp.square(xp.reciprocal(xp.cosh(x)))
    if xp is np and x.dtype.kind == "f":
        total = twice_cosh(x)
        return np.square(np.divide(2, total, out=total), out=total)
    small = xp.exp(-2 * (xp.where(x.real < 0, -x, x) if x.dtype.kind == "c" else xp.abs(x)))
    return 4 * small / xp.square(1 + small)


@kernel("OneMinusSquare", passes=3)
def one_minus_square(xp: Any, x: Array) -> Array:
    return (1 - x) * (1 + x)


@kernel("LogAddExp", passes=6)
def logaddexp(xp: Any, x: Array, y: Array) -> Array:
    if xp is np and x.size + y.size > VECTORISED:
        result = np.maximum(x, y) + np.log1p(np.exp(-np.abs(x - y)))
        if not np.isnan(result).any():  # as it is for two equal infinities
            return result
    return xp.logaddexp(x, y)


@kernel("Hypot", passes=4)
def hypot(xp: Any, x: Array, y: Array) -> Array:
    if xp is np and x.size + y.size > VECTORISED:
        square, limits = x * x + y * y, np.finfo(x.dtype)
        if square.size and limits.smallest_normal / limits.eps < square.min() and square.max() < np.inf:
            return np.sqrt(square, out=square)
    return xp.hypot(x, y)


def _ordinary_radius(xp: Any, x: Array, y: Array) -> Array | None:
    """On NumPy, `hypot(x, y)` if none is zero or infinite, which saves a dozen calls."""
    if xp is not np:
        return None
    radius = hypot(np, x, y)
    return radius if np.isfinite(radius / radius).all() else None


def _rescaled(xp: Any, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """With the point divided by its larger coordinate: `x`, the squared length (1 at the origin), and the divisor."""
    scale = xp.maximum(xp.abs(x), xp.abs(y))
    a, b = (xp.where(xp.abs(v) == scale, xp.sign(v), v / scale) for v in (x, y))
    return a, xp.maximum(a * a + b * b, 1), scale


@kernel("Direction", passes=14)
def direction(xp: Any, x: Array, y: Array) -> Array:
    if (radius := _ordinary_radius(xp, x, y)) is not None:
        return x / radius
    a, square, _ = _rescaled(xp, x, y)
    return a / xp.sqrt(square)


@kernel("AngleSlope", passes=16)
def angle_slope(xp: Any, x: Array, y: Array) -> Array:
    if (radius := _ordinary_radius(xp, x, y)) is not None:
        return x / radius / radius
    a, square, scale = _rescaled(xp, x, y)
    return xp.where(scale == 0, 0, a / (square * scale))


@kernel("Sinc", passes=30)
def sinc(xp: Any, x: Array, *, order: int) -> Array:
    # Differentiating t f(t) = sin(t) gives each derivative from the one before. That cancels for t below the order.
    t, whole = pi * x, xp.round(x.real)
    part, flip = x - whole, 1 - 4 * (whole / 2 - xp.floor(whole / 2))
    sine = flip * xp.sin(pi * part)
    cosine = flip * xp.sin(pi * (0.5 - xp.where(part.real < 0, -part, part)))
    far = sine / t
    for n in range(1, order + 1):
        far = ((cosine if n % 2 else sine) * (-1) ** (n // 2) - n * far) / t
    powers = range(order % 2, 20 + 3 * order, 2)
    near = horner(t * t, [(-1) ** ((k + order) // 2) / (factorial(k) * (k + order + 1)) for k in powers])
    return pi**order * xp.where(xp.abs(t) < 1 + order / 2, near * t if order % 2 else near, far + 0.0)
