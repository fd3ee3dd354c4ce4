"""Functions for which XLA on a CPU calls the C library once for each element.

These are polynomials, which it vectorises. They take longer to compile, so small arrays keep XLA's own.
"""

from functools import partial
from math import factorial, inf, log, nan, pi

import jax.numpy as jnp
import numpy as np
from jax import lax

from backends.registry import Array, Bound, barrier, by_platform
from tape.ir.schema import Signature
from tape.ops.elementwise import horner

MIN_SIZE = 1 << 14

_TURN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2**192 / (2 * pi)
# 1 / (2 * pi) in pieces of 29 bits, whose products with a float32 are exact in float64, and then the rest.
_PIECES = [(_TURN >> 192 - end) % 2**29 * 2.0**-end for end in range(29, 146, 29)] + [_TURN % 2**47 * 2.0**-192]
_SINE = [(-1) ** k * (2 * pi) ** (2 * k + 1) / factorial(2 * k + 1) for k in range(7)]
# (atan(t) - t) / t**3, as a polynomial in t**2 from 0 to 1.
_ARCTANGENT = np.polynomial.Chebyshev.interpolate(lambda u: (np.arctan(u**0.5) / u**0.5 - 1) / u, 8, [0, 1])
_ARCTANGENT_TERMS = _ARCTANGENT.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _fraction(x: Array) -> Array:
    return x - jnp.round(x)


def _sine_and_cosine(x: Array) -> tuple[Array, Array]:
    """In float64. Whole turns drop out of each exact product, so the largest float32 is as accurate as any."""
    wide = jnp.abs(x).astype(np.float64)
    turns = _fraction(sum(_fraction(wide * piece) for piece in _PIECES))
    folded = jnp.where(jnp.abs(turns) > 0.25, jnp.copysign(0.5, turns) - turns, turns)
    sine, cosine = (t * horner(t * t, _SINE) for t in (folded, 0.25 - jnp.abs(turns)))
    return jnp.where(jnp.signbit(x), -sine, sine), cosine


def _atan2(y: Array, x: Array) -> Array:
    low, high = jnp.minimum(jnp.abs(x), jnp.abs(y)), jnp.maximum(jnp.abs(x), jnp.abs(y))
    t = jnp.where(low == high, jnp.sign(high), low / high)
    angle = t + t * (t * t) * horner(t * t, _ARCTANGENT_TERMS)
    angle = jnp.where(jnp.abs(y) > jnp.abs(x), pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(jnp.signbit(x), pi - angle, angle), y)


def _wide_log(x: Array) -> Array:
    """The logarithm of a float32 that is not negative, to eleven digits."""
    bits = lax.bitcast_convert_type(x, np.int32)
    exponent = (bits - np.float32(0.5**0.5).view(np.int32)) >> 23
    mantissa = lax.bitcast_convert_type(bits - (exponent << 23), np.float32).astype(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    result = exponent.astype(np.float64) * log(2) + s * horner(s * s, [2 / k for k in range(1, 15, 2)])
    return jnp.where(x == 0, -inf, jnp.where(x < inf, result, x))


def _pow(x: Array, y: Array) -> Array:
    size = jnp.exp(y.astype(np.float64) * _wide_log(jnp.abs(x))).astype(np.float32)
    whole = y == jnp.floor(y)
    signed = jnp.where(jnp.signbit(x) & whole & (y / 2 != jnp.floor(y / 2)), -size, size)
    one = (y == 0) | (x == 1) | ((x == -1) & jnp.isinf(y))
    return jnp.where(one, 1, jnp.where((x < 0) & (x > -inf) & ~whole, nan, signed))


_FUNCTIONS: dict[str, Bound] = {
    "sin": lambda x: _sine_and_cosine(x)[0].astype(np.float32),
    "cos": lambda x: _sine_and_cosine(x)[1].astype(np.float32),
    "tan": lambda x: jnp.divide(*_sine_and_cosine(x)).astype(np.float32),
    "asin": lambda x: _atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: _atan2(x, np.float32(1)),
    "atan2": _atan2,
    "pow": _pow,
}

# pi / 2 in three pieces of 33 bits, whose products with up to 2**20 are exact, and then the rest.
_QUARTER = (1 << 190 + 192) // _TURN
_QUARTERS = [(_QUARTER >> 193 - end) % 2**33 * 2.0 ** (1 - end) for end in (33, 66, 99)] + [
    _QUARTER % 2**94 * 2.0**-192
]
_WIDE_SINE, _WIDE_COSINE = ([(-1) ** k / factorial(2 * k + odd) for k in range(1, 10)] for odd in (1, 0))


def _wide_sine(quarters: int, library: Bound, x: Array) -> Array:
    """`sin(x + quarters * pi / 2)` in float64. An array with a very large element is left to the library."""

    def polynomial(x: Array) -> Array:
        count, rest = jnp.round(x * (2 / pi)), x
        for piece in _QUARTERS:
            rest = rest - count * piece
        square, quadrant = rest * rest, count.astype(np.int32) + quarters
        sine = jnp.where(x == 0, x, rest + rest * square * horner(square, _WIDE_SINE))
        value = jnp.where(quadrant & 1, 1 + square * horner(square, _WIDE_COSINE), sine)
        return jnp.where(quadrant & 2, -value, value)

    return lax.cond(jnp.all(jnp.abs(x) < 2**20), polynomial, library, x)


_WIDE: dict[str, Bound] = {"sin": partial(_wide_sine, 0, jnp.sin), "cos": partial(_wide_sine, 1, jnp.cos)}

# XLA turns `atan2(y, 1)` into an `atan` that JAX 0.10 miscompiles for 512-bit vectors. The barrier hides the 1.
_GUARDED: dict[str, Bound] = {
    "atan2": lambda y, x: jnp.atan2(y, barrier(x)),
    "atan": lambda x: _GUARDED["atan2"](x, jnp.ones((), x.dtype)),
}


def fastest(name: str, signature: Signature) -> Bound:
    """`jax.numpy`'s function of this name, or on a CPU the one here if that is faster at this signature."""
    result = signature.type
    large = isinstance(result.size, int) and result.size >= MIN_SIZE  # an exported size may be a symbol
    vectorised = {} if not large or result.kind != "f" else _WIDE if result.dtype == np.float64 else _FUNCTIONS
    if name not in vectorised:
        return by_platform(getattr(jnp, name), cpu=_GUARDED.get(name))
    # Fused into each of its users, a polynomial would be computed several times, in loops too long to vectorise.
    return by_platform(getattr(jnp, name), cpu=lambda *operands: barrier(vectorised[name](*operands)))
