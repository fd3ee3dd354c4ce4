"""Rules of the gamma function and its relatives."""

from collections.abc import Callable
from math import inf, pi

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import Pair, fixed_first_input, flat, promoted, slope
from tape import ops
from tape.ir.types import float64
from tape.recorder.tensor import Tensor

slope("Lgamma", lambda x, y: ops.polygamma(0, x))
slope("Gamma", lambda x, y: y * ops.polygamma(0, x))
flat("GammaSign")


@register_gradient("ReciprocalGamma")
def rgamma(op: Op, grad: Tensor) -> Tensor:
    # -y * digamma(x) is 0 * inf at the poles. The reflection formula takes them out.
    (x,), (y,) = op.inputs, op.outputs
    reflected = ops.gamma(1 - x) * ops.cos(pi * x) - y * ops.polygamma(0, 1 - x)
    return grad * ops.where(x < 0.5, reflected, ops.where(x == inf, 0, -y * ops.polygamma(0, x)))


@register_gradient("Polygamma")
def polygamma(op: Op, grad: Tensor) -> Tensor:
    return grad * ops.polygamma(op.attrs["order"] + 1, op.inputs[0])


@register_gradient("PolygammaStep")
def polygamma_step(op: Op, grad: Tensor) -> Pair:
    (x, step), order = promoted(op), op.attrs["order"] + 1
    return grad * ops.polygamma_step(order, x, step), grad * ops.polygamma(order, x + step)


@register_gradient("LogBeta", "Beta")
def beta(op: Op, grad: Tensor) -> Pair:
    a, b = promoted(op)
    scaled = -grad * op.outputs[0] if op.name == "Beta" else -grad
    return scaled * ops.polygamma_step(0, a, b), scaled * ops.polygamma_step(0, b, a)


@register_gradient("Zeta")
def zeta(op: Op, grad: Tensor) -> tuple[None, Tensor]:
    x, q = fixed_first_input(op)
    return None, grad * (-x * ops.zeta(x + 1, q))


def tail_quadrature(length: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Points from 0 to infinity on a new last axis, and the function that integrates values at them.

    A distribution function's derivative in a parameter is the integral of the density's derivative over either
    tail. This is the double exponential rule, for an integrand that decays exponentially over about `length`.
    Made of ops, it has derivatives of its own.
    """
    u = (ops.cast(ops.iota(64), float64) - 25) / 7
    points = ops.stop_gradient(length)[..., None] * ops.exp(u - ops.exp(-u))
    weights = points * ((1 + ops.exp(-u)) / 7)
    return points, lambda values: ops.sum(weights * values, -1)


def _wide(op: Op) -> list[Tensor]:
    """The inputs in float64: a density is the exponential of a difference between large terms."""
    return [ops.cast(x, float64) for x in op.inputs]


@register_gradient("Igamma", "Igammac")
def gammainc(op: Op, grad: Tensor) -> Pair:
    by_a, by_x = gammainc_slopes(*_wide(op))
    grad = grad if op.name == "Igamma" else -grad
    return grad * by_a, grad * by_x


def gammainc_slopes(a: Tensor, x: Tensor) -> Pair:
    # The power keeps the derivatives of the density right at 0, and the logarithms keep it from overflowing.
    near, far = x ** (a - 1) * ops.exp(-x) * ops.rgamma(a), ops.exp((a - 1) * ops.log(x) - x - ops.gammaln(a))
    by_x = ops.where(x < 1, near, ops.where(x == inf, 0, far))

    edge = (x == 0) | (x == inf)
    x = ops.where(edge, 1, x)
    upper, log_x, scale, mean = x > a + 1, ops.log(x), ops.gammaln(a + 1), ops.polygamma(0, a + 1)
    s, integral = tail_quadrature(1 / (ops.abs(x - a - 1) + ops.sqrt(x)))
    log_t = log_x[..., None] + ops.where(upper[..., None], ops.log1p(s), -s)
    t, excess = ops.exp(log_t), log_t - mean[..., None]
    density = ops.exp(a[..., None] * log_t - t - scale[..., None])
    # The lower tail is long for small `a`, so it is that of `a + 1`, plus the term by which the two differ.
    by_a = integral(density * ops.where(upper[..., None], (a[..., None] * excess + 1) / (-1 - s), t * excess))
    by_a += ops.where(upper, 0, ops.exp(a * log_x - x - scale) * (log_x - mean))
    return ops.where(edge, 0, by_a), by_x


def _lower_beta_slopes(a: Tensor, b: Tensor, logit: Tensor) -> Pair:
    """The derivatives of `betainc` in `a` and `b`, below the mode. As for `gammainc`, the tail is that of `a + 1`."""
    x, rest = ops.sigmoid(logit), ops.sigmoid(-logit)
    s, integral = tail_quadrature(rest / (ops.abs((a + 1) * rest - b * x) + ops.sqrt((a + b + 1) * x * rest)))
    scale, means = ops.betaln(a + 1, b), (ops.polygamma_step(0, a + 1, b), ops.polygamma_step(0, b, a + 1))
    at_x = -ops.softplus(-logit), -ops.softplus(logit)  # log(x) and log(1 - x)
    log_t = at_x[0][..., None] - s
    at_nodes = log_t, ops.log(-ops.expm1(log_t))
    density = ops.exp((a + 1)[..., None] * log_t + (b - 1)[..., None] * at_nodes[1] - scale[..., None])
    term = ops.exp(a * at_x[0] + b * at_x[1] - scale) / (a + b)
    by_a, by_b = (
        integral(density * (logs + mean[..., None])) + term * (log + mean - 1 / (a + b))
        for log, logs, mean in zip(at_x, at_nodes, means, strict=True)
    )
    return by_a, by_b


@register_gradient("Betainc")
def betainc(op: Op, grad: Tensor) -> tuple[Tensor, ...]:
    return tuple(grad * slope for slope in betainc_slopes(*_wide(op)))


def betainc_slopes(a: Tensor, b: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    edge, scale = (x == 0) | (x == 1), ops.betaln(a, b)
    at_edge = x ** (a - 1) * (1 - x) ** (b - 1) * ops.exp(-scale)
    by_x = ops.where(edge, at_edge, ops.exp((a - 1) * ops.log(x) + (b - 1) * ops.log1p(-x) - scale))

    # betainc(a, b, x) is 1 - betainc(b, a, 1 - x), and one of the two is below its mode.
    flip, logit = x * (a + b + 2) > a + 1, ops.logit(ops.where(edge, 0.5, x))
    first, second = _lower_beta_slopes(ops.where(flip, b, a), ops.where(flip, a, b), ops.where(flip, -logit, logit))
    by_a, by_b = ops.where(flip, -second, first), ops.where(flip, -first, second)
    return ops.where(edge, 0, by_a), ops.where(edge, 0, by_b), by_x
