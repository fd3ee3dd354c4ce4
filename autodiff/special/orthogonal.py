"""Orthogonal polynomials of whole degrees, by their recurrences. They have derivatives by their parameters too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.arrays.operands import concrete, inexact
from tape import ops
from tape.errors import GradientError
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = [
    "eval_chebyt", "eval_chebyu", "eval_gegenbauer", "eval_genlaguerre", "eval_hermite", "eval_hermitenorm",
    "eval_jacobi", "eval_laguerre", "eval_legendre", "eval_sh_legendre",
]  # fmt: skip


def _recurrence(n: Any, first: Tensor, step: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
    """The members of degrees `n`, from that of degree 1, and `step(k, p[k], p[k - 1])`, which gives `p[k + 1]`."""
    if isinstance(n, Tensor) and n.type.inexact and thread.log.follows(n._value):
        raise GradientError("a polynomial has no derivative in its degree `n`. Pass an integer there.")
    degrees = concrete(n)
    if np.any((degrees < 0) | (degrees % 1 != 0)):
        raise ValueError("with Tensors, the degree `n` must be a whole number, and not negative")
    before, current = ops.ones_like(first), first
    result = ops.expanded(before, np.broadcast_shapes(degrees.shape, first.shape))
    for k in range(1, int(degrees.max(initial=0)) + 1):
        if k > 1:
            before, current = current, step(k - 1, current, before)
        if k in degrees:
            result = ops.where(degrees == k, current, result)
    return result


def eval_gegenbauer(n: Any, alpha: Any, x: Any, /) -> Tensor:
    """Gegenbauer's polynomial."""
    alpha, x = alpha if isinstance(alpha, float) else inexact(alpha), inexact(x)
    return _recurrence(n, 2 * alpha * x, lambda k, p, q: (2 * (k + alpha) * x * p - (k + 2 * alpha - 1) * q) / (k + 1))


def eval_legendre(n: Any, x: Any, /) -> Tensor:
    """Legendre's polynomial."""
    return eval_gegenbauer(n, 0.5, x)


def eval_sh_legendre(n: Any, x: Any, /) -> Tensor:
    """Legendre's polynomial, shifted to the interval from 0 to 1."""
    return eval_legendre(n, 2 * inexact(x) - 1)


def eval_chebyt(n: Any, x: Any, /) -> Tensor:
    """Chebyshev's polynomial of the first kind."""
    x = inexact(x)
    return _recurrence(n, x, lambda k, p, q: 2 * x * p - q)


def eval_chebyu(n: Any, x: Any, /) -> Tensor:
    """Chebyshev's polynomial of the second kind."""
    return eval_gegenbauer(n, 1.0, x)


def eval_hermite(n: Any, x: Any, /) -> Tensor:
    """The physicists' Hermite polynomial."""
    x = inexact(x)
    return _recurrence(n, 2 * x, lambda k, p, q: 2 * (x * p - k * q))


def eval_hermitenorm(n: Any, x: Any, /) -> Tensor:
    """The probabilists' Hermite polynomial."""
    x = inexact(x)
    return _recurrence(n, x, lambda k, p, q: x * p - k * q)


def eval_genlaguerre(n: Any, alpha: Any, x: Any, /) -> Tensor:
    """The generalised Laguerre polynomial. It is NaN unless `alpha > -1`."""
    alpha, x = alpha if isinstance(alpha, float) else inexact(alpha), inexact(x)
    value = _recurrence(n, 1 + alpha - x, lambda k, p, q: ((2 * k + 1 + alpha - x) * p - (k + alpha) * q) / (k + 1))
    return ops.where(alpha > -1, value, np.nan)


def eval_laguerre(n: Any, x: Any, /) -> Tensor:
    """Laguerre's polynomial."""
    return eval_genlaguerre(n, 0.0, x)


def eval_jacobi(n: Any, alpha: Any, beta: Any, x: Any, /) -> Tensor:
    """Jacobi's polynomial."""
    a, b, x = map(inexact, (alpha, beta, x))

    def step(k: int, p: Tensor, q: Tensor) -> Tensor:
        c = 2 * k + a + b
        combined = (c + 1) * (c * (c + 2) * x + a * a - b * b) * p - 2 * (k + a) * (k + b) * (c + 2) * q
        return combined / (2 * (k + 1) * (k + a + b + 1) * c)

    return _recurrence(n, (a - b + (a + b + 2) * x) / 2, step)
