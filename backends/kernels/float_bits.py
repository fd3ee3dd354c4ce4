"""Functions that JAX computes from the bits of a float. A TPU emulates float64, and cannot give the bits of one."""

import jax.numpy as jnp
import numpy as np

from backends.registry import Array, Bound, by_platform


def unless_emulated(dtype: np.dtype, usual: Bound, on_tpu: Bound) -> Bound:
    """`usual`, except for float64 on a TPU."""
    return by_platform(usual, tpu=on_tpu if dtype == np.float64 else None)


def signbit(x: Array) -> Array:
    # Narrowing keeps the sign, also where it underflows or overflows.
    return unless_emulated(x.dtype, jnp.signbit, lambda x: jnp.signbit(x.astype(np.float32)))(x)


def copysign(x: Array, y: Array) -> Array:
    return jnp.where(signbit(y), -jnp.abs(x), jnp.abs(x))


def nextafter(x: Array, y: Array) -> Array:
    return unless_emulated(x.dtype, jnp.nextafter, _next_by_arithmetic)(x, y)


def _next_by_arithmetic(x: Array, y: Array) -> Array:
    """A little over half a unit in the last place, added to a float, rounds to its neighbour."""
    info = np.finfo(x.dtype)
    scale = jnp.where(jnp.abs(x) < 1, 2.0**100, 1)  # so that the step is not subnormal
    step = jnp.maximum(jnp.abs(x * scale) * (info.eps / 2 * (1 + info.eps)), info.tiny)
    moved = (x * scale + jnp.where(y > x, step, -step)) / scale
    moved = jnp.where(jnp.isinf(x), jnp.sign(x) * info.max, moved)
    return jnp.where(jnp.isnan(x) | jnp.isnan(y), jnp.nan, jnp.where(x == y, y, moved))
