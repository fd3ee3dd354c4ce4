"""Kernels for GELU and its slope."""

import math
from typing import Any

import numpy as np
import scipy.special
from jax import lax

from backends.passes.share_slopes import GELU_AND_SLOPE
from backends.registry import Array, kernel

FAR = 40  # from here on, the normal density is zero in float64
BLOCK = 1 << 15  # elements, whose temporaries stay in the cache

# For `a` from 0 to 15, the normal density over the tail beyond `a` is `a + b0 + k1 / (a + b1 + k2 / (a + b2 + ...))`,
# to about float32's precision. These are fitted, and are arrays since NumPy takes longer over Python's numbers.
_SHIFTS = [np.array(b, np.float32) for b in (-0.00237558261, 1.06158967, 6.87278766, -0.918228655)]
_SCALES = [np.array(k, np.float32) for k in (1.07739579, -6.68946113, 27.8846878)]


def _normal(xp: Any, x: Array) -> tuple[Array, Array]:
    """The normal distribution function, with its relative accuracy kept in the lower tail, and the density."""
    exponent = x * x
    exponent *= -0.5
    exponent -= 0.5 * math.log(2 * math.pi)
    density = xp.exp(exponent)
    if xp is np and (x.dtype == np.float64 or x.size < 512):
        return scipy.special.ndtr(x), density
    if x.dtype == np.float64:
        return 0.5 * lax.erfc(x * -math.sqrt(0.5)), density
    size = xp.abs(x)
    ratio = size + _SHIFTS[-1]
    for scale, shift in zip(_SCALES[::-1], _SHIFTS[-2::-1], strict=True):
        ratio = scale / ratio
        ratio += size
        ratio += shift
    below = (x > 0).astype(x.dtype)
    below -= density / ratio
    return xp.abs(below), density


def _value(xp: Any, x: Array, below: Array) -> Array:
    return (x if xp is np and x.size and x.item(x.argmin()) > -np.inf else xp.maximum(x, -FAR)) * below


def _slope(xp: Any, x: Array, below: Array, density: Array) -> Array:
    density *= x.clip(-FAR, FAR)
    density += below
    return density


@kernel("Gelu", passes=18)
def gelu(xp: Any, x: Array) -> Array:
    return _value(xp, x, _normal(xp, x)[0])


@kernel("GeluSlope", passes=18)
def gelu_slope(xp: Any, x: Array) -> Array:
    return _slope(xp, x, *_normal(xp, x))


@kernel(GELU_AND_SLOPE, passes=22, scratch=lambda op: 4 * op.inputs[0].nbytes)
def gelu_and_slope(xp: Any, x: Array) -> tuple[Array, Array]:
    if xp is not np or x.size <= BLOCK:
        below, density = _normal(xp, x)
        return _value(xp, x, below), _slope(xp, x, below, density)
    flat, values, slopes = x.reshape(-1), np.empty(x.size, x.dtype), np.empty(x.size, x.dtype)
    for start in range(0, x.size, BLOCK):
        part = slice(start, start + BLOCK)
        values[part], slopes[part] = gelu_and_slope(np, flat[part])
    return values.reshape(x.shape), slopes.reshape(x.shape)
