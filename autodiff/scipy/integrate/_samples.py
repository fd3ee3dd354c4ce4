"""Integrals of sampled data."""

from typing import Any

import scipy.integrate

from autodiff.arrays import signals
from autodiff.dispatch.mirrors import stands_for
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = ["cumulative_trapezoid", "simpson", "trapezoid"]


def _with_steps(y: Any, x: Any, dx: Any, axis: int) -> tuple[Tensor, Tensor]:
    """The samples, and the distances between them, along the last axis."""
    y = ops.moveaxis(ops.asarray(y), axis, -1)
    if not y.shape[-1]:
        raise ValueError("At least one point is required along `axis`.")
    if x is None:
        return y, dx * ops.ones(y.shape[-1] - 1, ops.real(y[..., :0] * 1.0).dtype)
    x = ops.asarray(x)
    if x.ndim not in (1, y.ndim):
        raise ValueError("If given, shape of x must be 1-D or the same as y.")
    x = x if x.ndim == 1 else ops.moveaxis(x, axis, -1)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError("If given, length of x along axis must be the same as y.")
    return y, x[..., 1:] - x[..., :-1]


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero where samples coincide."""
    return ops.where(bottom == 0, 0, top / bottom)


@stands_for(scipy.integrate.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The trapezoidal rule."""
    return signals.trapezoid(y, x, dx, axis)


@stands_for(scipy.integrate.cumulative_trapezoid)
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Tensor:
    """The trapezoidal rule up to each sample."""
    if initial is not None and initial != 0:
        raise ValueError("`initial` must be `None` or `0`.")
    y, steps = _with_steps(y, x, dx, axis)
    areas = steps * (y[..., 1:] + y[..., :-1]) / 2
    if initial is not None:
        areas = ops.concat([ops.zeros_like(areas, shape=(*areas.shape[:-1], 1)), areas], -1)
    return ops.moveaxis(ops.cumsum(areas, areas.ndim - 1), -1, axis)


@stands_for(scipy.integrate.simpson)
def simpson(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """Simpson's rule. An interval left over at the end gets the parabola through the last three samples."""
    y, steps = _with_steps(y, x, dx, axis)
    if (count := y.shape[-1]) == 2:
        return steps[..., 0] * (y[..., 0] + y[..., 1]) / 2
    end = count - 1 - (count - 1) % 2
    left, right = steps[..., 0:end:2], steps[..., 1:end:2]
    first, middle, last = y[..., 0:end:2], y[..., 1:end:2], y[..., 2 : end + 1 : 2]
    both = left + right
    sums = first * (2 - _ratio(right, left)) + middle * _ratio(both**2, left * right) + last * (2 - _ratio(left, right))
    total = ops.sum(both / 6 * sums, -1)
    if count % 2:
        return total
    p, q = steps[..., -2], steps[..., -1]
    weights = _ratio(-(q**3), p * (p + q)), _ratio(q * (q + 3 * p), p), _ratio(q * (2 * q + 3 * p), p + q)
    return total + (weights[0] * y[..., -3] + weights[1] * y[..., -2] + weights[2] * y[..., -1]) / 6
