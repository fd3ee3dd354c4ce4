"""Special functions that XLA calls SciPy back for, and the derivatives of hypergeometric series."""

from math import factorial, prod
from typing import Any

import numpy as np
import scipy.special

from backends.registry import Array, kernel
from tape.ops.special_scipy import COMPLEX_FUNCTIONS, OUTPUTS, REAL_FUNCTIONS

MAX_TERMS = 20_000


@kernel("ScipySpecial", "ScipyComplexSpecial", host=True, passes=50)
def special(xp: Any, *operands: Array, function: str, output: int) -> Array:
    dtype, domain = operands[0].dtype, {**REAL_FUNCTIONS, **COMPLEX_FUNCTIONS}[function]
    wide = [
        x.real.astype(np.int64) if bounds is None else x.astype(np.result_type(dtype, np.float64))
        for x, bounds in zip(operands, domain, strict=True)
    ]
    result = getattr(scipy.special, function)(*wide)
    return np.asarray(result[output] if function in OUTPUTS else result).astype(dtype)


def _times(series: Array, factor: Array) -> Array:
    """A Taylor series in `e`, along the first axis, times `factor + e`."""
    product = series * factor
    product[1:] += series[:-1]
    return product


def _over(series: Array, divisor: Array) -> Array:
    """The same, divided by `divisor + e`."""
    quotient = series / divisor
    for k in range(1, len(series)):
        quotient[k] -= quotient[k - 1] / divisor
    return quotient


@kernel("HypergeometricSeries", host=True, passes=500)
def hypergeometric_series(xp: Any, *operands: Array, orders: tuple[int, ...]) -> Array:
    # Each term is a product of one factor for each operand, so its derivative is the product of theirs.
    *upper, lower, x = np.broadcast_arrays(*[operand.astype(np.float64) for operand in operands])
    if len(upper) == 2:
        x = np.where(abs(x) < 1, x, np.nan)
    factors = [np.zeros((order + 1, *x.shape)) for order in orders]
    for factor in factors:
        factor[0] = 1
    total, value, magnitude = np.zeros((3, *x.shape))
    settled = sum(orders) + np.maximum(-np.min([*upper, lower], axis=0), 0)  # terms may vanish or jump until then
    hopeless = settled > MAX_TERMS
    term: Array = 0.0
    for n in range(MAX_TERMS):
        before, term = term, prod(factor[-1] for factor in factors)
        total, value, magnitude = total + term, value + prod(factor[0] for factor in factors), magnitude + abs(term)
        pending = (n <= settled) | (abs(before) + abs(term) > 1e-17 * magnitude)  # one term may be 0 by chance
        if not (pending & ~hopeless).any():
            break
        factors = [
            *[_times(factor, a + n) / (n + 1) for factor, a in zip(factors, upper, strict=False)],
            _over(factors[-2], lower + n) * (n + 1),
            _times(factors[-1], x) / (n + 1) ** (2 - len(upper)),
        ]
    trusted = ~pending & (magnitude <= 1e8 * np.maximum(abs(total), abs(value)))
    return np.where(trusted, total * prod(map(factorial, orders)), np.nan).astype(operands[0].dtype)
