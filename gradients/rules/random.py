"""The implicit reparameterisation of gamma draws: a draw moves with its parameter so as to keep its quantile."""

from gradients.registry import RULES, Op
from gradients.reverse.tape import pull_back
from gradients.rules.special_gamma import tail_quadrature
from tape import ops
from tape.ops.random import LOG_GAMMA_SLOPE, RANDOM_LOG_GAMMA
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def log_gamma(op: Op, grad: Tensor) -> tuple[None, Tensor]:
    return None, grad * apply(LOG_GAMMA_SLOPE, op.outputs[0], op.inputs[1])


def _slope_by_quadrature(y: Tensor, shape: Tensor) -> list[Tensor]:
    """The slope made of ops, which is slow but has derivatives: an integral over the nearer tail of the density.

    The lower tail is long for a small shape, so it is that of `shape + 1`, and a recurrence leads back.
    """
    x = ops.exp(y)
    upper = x > shape + 1
    a = ops.where(upper, shape, shape + 1)
    t, integral = tail_quadrature(1 / (ops.abs(x - shape - 1) + ops.sqrt(shape + 1)))
    s, excess = ops.where(upper[..., None], ops.log1p(t), -t), y - ops.polygamma(0, a)
    density = ops.exp(a[..., None] * s - x[..., None] * ops.expm1(s))
    total = integral((excess[..., None] + s) * density / ops.where(upper[..., None], 1 + t, -1))
    return [ops.where(upper, total, (x * total - excess) / shape)]


def log_gamma_slope(op: Op, grad: Tensor) -> list[Tensor | None]:
    return pull_back(_slope_by_quadrature, op.inputs, op.needs, [grad])


# `register_gradient` takes only the ops that users can name.
RULES.update({RANDOM_LOG_GAMMA.name: log_gamma, LOG_GAMMA_SLOPE.name: log_gamma_slope})
