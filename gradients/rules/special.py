"""Rules of the error functions and entropies."""

from math import inf, pi, sqrt

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import Pair, inverse_slope, promoted, slope
from tape import ops
from tape.recorder.tensor import Tensor


def _bell(x: Tensor, rate: float) -> Tensor:
    # Beyond the clip the result is zero, and its derivative would be 0 * inf.
    return ops.exp(-rate * ops.clip(x, -40, 40) ** 2)


slope("Erf", lambda x, y: 2 / sqrt(pi) * _bell(x, 1))
slope("Erfc", lambda x, y: -2 / sqrt(pi) * _bell(x, 1))
slope("Ndtr", lambda x, y: 1 / sqrt(2 * pi) * _bell(x, 0.5))
slope("Erfinv", lambda x, y: sqrt(pi) / 2 * ops.exp(y**2))
slope("Ndtri", lambda x, y: sqrt(2 * pi) * ops.exp(0.5 * y**2))
inverse_slope("Logit", lambda x, y: x * (1 - x))


@register_gradient("Erfcx")
def erfcx(op: Op, grad: Tensor) -> Tensor:
    return grad * ops.erfcx(op.inputs[0], op.attrs["order"] + 1)


@register_gradient("LogNdtr")
def log_ndtr(op: Op, grad: Tensor) -> Tensor:
    # The density over the distribution function. Below zero both underflow, so their common factor is left out.
    (x,) = op.inputs
    half, bell = 0.5 * ops.erfcx(ops.where(x < 0, -x, x) * sqrt(0.5)), _bell(x, 0.5)
    ratio = ops.where(x < 0, 1 / half, bell / (1 - half * bell)) * (1 / sqrt(2 * pi))
    return grad * ops.where(x < -1e4, -x - 1 / x, ratio)


def _usable(x: Tensor, y: Tensor, lowest: int) -> Tensor:
    """`y`, except where the product is 0 by convention only: there, the point at which the logarithm is 0."""
    return ops.where((x == 0) & ((y <= lowest) | (y == inf)), lowest + 1, y)


@register_gradient("Xlogy")
def xlogy(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    y = _usable(x, y, 0)
    return grad * ops.log(y), grad * (x / y)


@register_gradient("Xlog1py")
def xlog1py(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    y = _usable(x, y, -1)
    return grad * ops.log1p(y), grad * (x / (1 + y))


@register_gradient("RelEntr")
def rel_entr(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    return grad * ops.where(x == 0, 0, ops.log(x) - ops.log(y) + 1), -grad * (x / _usable(x, y, 0))
