"""Rules of the Bessel functions."""

from math import factorial, inf, pi, sqrt
from typing import Any

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import fixed_first_input, promoted, slope
from tape import ops
from tape.ir.types import float64
from tape.recorder.tensor import Tensor

# Each derivative is the mean of the functions of the orders below and above, with these signs.
_NEIGHBOURS = {
    "BesselJv": (ops.jv, 1, -1),
    "BesselYv": (ops.yv, 1, -1),
    "BesselIv": (ops.iv, 1, 1),
    "BesselKv": (ops.kv, -1, -1),
}


def _log_kv_by_order(v: Tensor, x: Tensor) -> Tensor:
    """The mean of `t` under the density `exp(v * t - x * cosh(t))`, whose integral is `2 * kv(v, x)`.

    It is the trapezoid rule on nodes around the peak, out to where the density has fallen by `exp(-40)`.
    """
    v, x = ops.cast(v, float64)[..., None], ops.cast(x, float64)[..., None]
    size, at = ops.abs(ops.stop_gradient(v)), ops.stop_gradient(x)
    radius, peak = ops.hypot(size, at), ops.asinh(ops.stop_gradient(v) / at)
    outward = 2 * ops.asinh(ops.sqrt(20 / radius))
    inward = ops.minimum(2 * ops.asinh(ops.sqrt(20 * (radius + size)) / at), 40 / size + ops.sqrt(80 / size))
    offsets = ops.where(v < 0, -1.0, 1.0) * ((outward + inward) * (ops.cast(ops.iota(161), float64) / 160) - inward)
    density = ops.exp(v * offsets - 2 * x * ops.sinh(peak + offsets / 2) * ops.sinh(offsets / 2))
    return peak[..., 0] + ops.sum(density * offsets, -1) / ops.sum(density, -1)


def _inputs_and_order_gradient(op: Op, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    if op.name not in ("BesselKv", "BesselKve"):
        v, x = fixed_first_input(op)
        return v, x, None
    v, x = promoted(op)
    return v, x, grad * ops.where(x == inf, 0, op.outputs[0] * _log_kv_by_order(v, x)) if op.needs[0] else None


@register_gradient(*_NEIGHBOURS)
def bessel(op: Op, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    (v, x, by_order), (function, below, above) = _inputs_and_order_gradient(op, grad), _NEIGHBOURS[op.name]
    return by_order, grad * (below / 2 * function(v - 1, x) + above / 2 * function(v + 1, x))


def _i1_series_slope(x: Tensor) -> Tensor:
    """The derivative of `i1` for `abs(x) < 0.5`, where `i0(x) - i1(x) / x` tends to 0 / 0."""
    return ops.horner(x**2, [(k + 0.5) / (4**k * factorial(k) * factorial(k + 1)) for k in range(9)])


slope("BesselI0", lambda x, y: ops.i1(x))
slope("BesselI1", lambda x, y: ops.where(ops.abs(x) < 0.5, _i1_series_slope(x), ops.i0(x) - y / x))


def _scaled_slope(v: Any, x: Tensor, recurrence: Tensor, second_kind: bool = False) -> Tensor:
    """The derivative of `ive` or `kve`. The recurrence cancels for large `x`, where Hankel's expansion takes over."""
    reach, count = (36, 17) if x.dtype == float64 else (12, 10)
    coefficient, terms = -sqrt(pi / 2) if second_kind else -1 / sqrt(2 * pi), []
    for k in range(count):
        terms.append(coefficient * (k + 0.5))
        coefficient = coefficient * ((v * v - (k + 0.5) ** 2) / (2 * k + 2 if second_kind else -2 * k - 2))
    inverse = ops.abs(x) ** -1
    series = ops.horner(inverse, terms) * inverse * ops.sqrt(inverse)
    # At negative x, the function of a whole order is even or odd, and the others are not real.
    series = ops.where(x < 0, series * (2 * (v % 2) - 1), series)
    return ops.where((ops.abs(x) > reach + v * v) & ((x > 0) | (v % 1 == 0)), series, recurrence)


@register_gradient("BesselI0e")
def i0e(op: Op, grad: Tensor) -> Tensor:
    (x,), (y,) = op.inputs, op.outputs
    return grad * _scaled_slope(0, x, ops.i1e(x) - ops.sign(x) * y)


@register_gradient("BesselI1e")
def i1e(op: Op, grad: Tensor) -> Tensor:
    (x,), (y,) = op.inputs, op.outputs
    scaled = ops.where(ops.abs(x) < 0.5, _i1_series_slope(x) * ops.exp(-ops.abs(x)), ops.i0e(x) - y / x)
    return grad * _scaled_slope(1, x, scaled - ops.sign(x) * y)


@register_gradient("BesselIve", "BesselKve")
def scaled_bessel(op: Op, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    v, x, by_order = _inputs_and_order_gradient(op, grad)
    v, x = ops.cast(v, float64), ops.cast(x, float64)
    function, sign = (ops.ive, 1) if op.name == "BesselIve" else (ops.kve, -1)
    recurrence = sign * ((function(v - 1, x) + function(v + 1, x)) / 2 - ops.sign(x) * function(v, x))
    return by_order, grad * _scaled_slope(v, x, recurrence, second_kind=sign < 0)
