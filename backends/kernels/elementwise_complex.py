"""What XLA's complex functions lack to agree with NumPy's: the two sides of branch cuts, and C99's special values."""

from collections.abc import Callable
from math import inf, log, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from backends.kernels.float_bits import signbit
from backends.registry import Array

Function = Callable[[Array], Array]

_CLASSES = [nan, 0.0, 0.5, inf]  # a number to stand for each class of non-negative floats


def _sinh(z: Array) -> Array:
    """XLA's subtracts exponentials, which cancel near 0."""
    return jnp.where(jnp.abs(z.real) < 1, -1j * jnp.sin(1j * z), jnp.sinh(z))


_FORMULAS: dict[str, Function] = {
    "sinh": _sinh,
    "exp2": lambda z: jnp.exp(lax.complex(z.real * log(2), z.imag * log(2))),
}
_ODD = {"asin", "asinh", "atan", "atanh", "sign"}
_PERIODIC = {"exp", "exp2", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh"}


def _class_of(x: Array) -> Array:
    """An index into `_CLASSES` followed by their negatives."""
    return (x == x) * (1 + (x != 0) + jnp.isinf(x)) + len(_CLASSES) * signbit(x)


def _negated(x: Array, where: Array) -> Array:
    return jnp.where(where, -x, x)


def like_numpy(name: str, reference: Function, dtype: np.dtype) -> Function:
    """`jax.numpy`'s function of this name, made to agree with NumPy's `reference` on complex numbers."""
    formula = _FORMULAS.get(name) or getattr(jnp, name)
    parts = [*_CLASSES, *[-x for x in _CLASSES]]
    with np.errstate(all="ignore"):
        special: Any = reference(np.array([complex(x, y) for x in parts for y in parts], dtype))

    def function(z: Array) -> Array:
        # XLA takes -0.0 for 0.0, which is the other side of a cut. By symmetry, only positive parts are needed.
        x, y = z.real, z.imag
        left, below = signbit(x) & (name in _ODD), signbit(y)
        result = formula(lax.complex(_negated(x, left), _negated(y, below)))
        if jnp.iscomplexobj(result):
            result = lax.complex(_negated(result.real, left), _negated(result.imag, below))
        # With an infinite or NaN part, the classes of the parts decide the result, unless one is an angle.
        regular = jnp.isfinite(z)
        if name in _PERIODIC:
            regular |= ~jnp.isnan(z) & (jnp.isinf(x) != jnp.isinf(y)) & (x != 0) & (y != 0)
        return jnp.where(regular, result, jnp.asarray(special)[_class_of(x) * len(parts) + _class_of(y)])

    return function
