from math import log

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import Pair, conj, flat, inverse_slope, promoted, slope
from tape import ops
from tape.ops.singularities import kink
from tape.recorder.tensor import Tensor

slope("Exp", lambda x, y: y)
slope("Exp2", lambda x, y: log(2) * y)
slope("Expm1", lambda x, y: ops.exp(x))
inverse_slope("Log", lambda x, y: x)
inverse_slope("Log1p", lambda x, y: 1 + x)
slope("Log2", lambda x, y: 1 / log(2) / x)
slope("Log10", lambda x, y: 1 / log(10) / x)
inverse_slope("Sqrt", lambda x, y: 2 * y)
inverse_slope("Cbrt", lambda x, y: 3 * y**2)

slope("Sin", lambda x, y: ops.cos(x))
slope("Cos", lambda x, y: -ops.sin(x))
slope("Tan", lambda x, y: ops.sech_squared(1j * x) if x.type.kind == "c" else 1 + y**2)
slope("Sinh", lambda x, y: ops.cosh(x))
slope("Cosh", lambda x, y: ops.sinh(x))
# 1 - y**2 is zero once y rounds to 1, long before the derivative underflows.
slope("Tanh", lambda x, y: ops.sech_squared(x))
slope("SechSquared", lambda x, y: -2 * y * ops.tanh(x))
slope("OneMinusSquare", lambda x, y: -2 * x)
flat("Floor", "Ceil", "Trunc", "Round")


def _cosine_of_asin(x: Tensor) -> Tensor:
    if x.type.kind != "c":
        return ops.sqrt(ops.one_minus_square(x))
    # Subtracting a real number keeps the sign of a zero imaginary part, which picks the side of a branch cut.
    return ops.sqrt(-(x - 1)) * ops.sqrt(x - -1)


def _turned(z: Tensor) -> Tensor:
    """`1j * z`, with the signs of its zeros."""
    return ops.complex_(-ops.imag(z), ops.real(z))


inverse_slope("Asin", lambda x, y: _cosine_of_asin(x))
inverse_slope("Acos", lambda x, y: -_cosine_of_asin(x))
inverse_slope("Asinh", lambda x, y: _cosine_of_asin(_turned(x)) if x.type.kind == "c" else ops.hypot(x, 1))
inverse_slope("Acosh", lambda x, y: ops.sqrt(x - 1) * ops.sqrt(x - -1))
slope("Atan", lambda x, y: 1 / (1 + 1j * x) / (1 - 1j * x) if x.type.kind == "c" else ops.hypot(x, 1) ** -2)
slope("Atanh", lambda x, y: 1 / (1 + x) / (1 - x) if x.type.kind == "c" else ops.one_minus_square(x) ** -1)


@register_gradient("Sinc")
def sinc(op: Op, grad: Tensor) -> Tensor:
    return grad * conj(ops.sinc(op.inputs[0], op.attrs["order"] + 1))


@register_gradient("LogAddExp", "LogAddExp2")
def logaddexp(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    lead = ops.where(ops.isinf(x) & (x == y), 0, x - y)
    lead = lead if op.name == "LogAddExp" else log(2) * lead
    return grad * ops.sigmoid(lead), grad * ops.sigmoid(-lead)


@register_gradient("Hypot")
def hypot(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    # With one side fixed at zero this is `abs`, and has its convention.
    beside_x, beside_y = (y, x) if all(op.needs) else (ops.where(y == 0, grad, 1), ops.where(x == 0, grad, 1))
    return kink(grad * ops.direction(x, y), x, beside_x), kink(grad * ops.direction(y, x), y, beside_y)


@register_gradient("Direction")
def direction(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    across = grad * ops.direction(y, x)
    return across * ops.angle_slope(y, x), -across * ops.angle_slope(x, y)


@register_gradient("Atan2")
def atan2(op: Op, grad: Tensor) -> Pair:
    y, x = promoted(op)
    return grad * ops.angle_slope(x, y), -grad * ops.angle_slope(y, x)


@register_gradient("AngleSlope")
def angle_slope(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    p, q = op.outputs[0], ops.angle_slope(y, x)
    return grad * ((q - p) * (q + p)), grad * (-2 * p * q)


@register_gradient("TruncateMod")
def fmod(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    return grad, -grad * ops.round((x - op.outputs[0]) / y)


@register_gradient("CopySign")
def copysign(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    x, y = promoted(op)
    return grad * (ops.sign(x) * ops.copysign(1, y)), None


@register_gradient("NextAfter")
def nextafter(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None


@register_gradient("Complex")
def complex_(op: Op, grad: Tensor) -> Pair:
    return ops.real(grad), ops.imag(grad)
