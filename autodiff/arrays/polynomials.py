"""Polynomials, as vectors of coefficients from the highest power down."""

from typing import Any

from autodiff.arrays.shapes import atleast_1d
from autodiff.arrays.signals import convolve
from tape import ops
from tape.ir.types import promote
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["polyadd", "polyder", "polyint", "polymul", "polysub", "polyval"]


def polyval(p: Any, /, x: Any) -> Tensor:
    """The polynomial whose coefficients, from the highest power down, are `p`, at `x`."""
    p, x = as_tensor(p), as_tensor(x)
    result = ops.zeros_like(x, promote(p.type, x.type))
    for index, coefficient in enumerate(p):
        result = (result * x if index else result) + coefficient
    return result


def _aligned(p: Any, q: Any) -> list[Tensor]:
    p, q = atleast_1d(p, q)
    return [ops.pad(x, [(max(p.size, q.size) - x.size, 0)]) for x in (p, q)]


def polyadd(p: Any, q: Any, /) -> Tensor:
    """The coefficients of the sum of two polynomials."""
    return ops.add(*_aligned(p, q))


def polysub(p: Any, q: Any, /) -> Tensor:
    """The coefficients of the difference of two polynomials."""
    return ops.subtract(*_aligned(p, q))


def polymul(p: Any, q: Any, /) -> Tensor:
    """The coefficients of the product of two polynomials. Leading zeros are kept, since they have gradients."""
    return convolve(p, q)


def polyder(p: Any, /, m: int = 1) -> Tensor:
    """The coefficients of a polynomial's `m`-th derivative."""
    if m < 0:
        raise ValueError(f"the order of a derivative cannot be negative, and is {m}")
    p = ops.array(p)
    for _ in range(m):
        p = (p * ops.flip(ops.iota(p.size)))[:-1]
    return p


def polyint(p: Any, /, m: int = 1, k: Any = 0) -> Tensor:
    """The coefficients of a polynomial's `m`-th integral. `k` holds the constants, the first integral's first."""
    if m < 0:
        raise ValueError(f"the order of an integral cannot be negative, and is {m}")
    p = ops.array(p)
    for constant in ops.broadcast_to(k, m):
        p = ops.concat([p / ops.flip(ops.iota(p.size) + 1), constant], None)
    return p
