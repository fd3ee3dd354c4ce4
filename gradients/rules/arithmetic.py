from gradients.registry import Op, register_gradient
from gradients.rules.slopes import Pair, conj, flat, promoted
from tape import ops
from tape.ops.singularities import kink
from tape.recorder.tensor import Tensor


@register_gradient("Identity", "Cast", "ToDevice", "Real")
def identity(op: Op, grad: Tensor) -> Tensor:
    return grad


@register_gradient("Add")
def add(op: Op, grad: Tensor) -> Pair:
    return grad, grad


@register_gradient("Sub")
def subtract(op: Op, grad: Tensor) -> Pair:
    return grad, -grad


@register_gradient("Neg")
def negative(op: Op, grad: Tensor) -> Tensor:
    return -grad


@register_gradient("Mul")
def multiply(op: Op, grad: Tensor) -> Pair:
    x, y = op.inputs
    return grad * conj(y), grad * conj(x)


@register_gradient("Div")
def divide(op: Op, grad: Tensor) -> Pair:
    # y * y would overflow or underflow long before the derivative does.
    y, quotient = conj(op.inputs[1]), conj(op.outputs[0])
    scaled = grad / y
    # Without `scaled` to share, this order also keeps 1 / y**2 out of the second derivative.
    return scaled, -scaled * quotient if op.needs[0] else -grad * quotient / y


@register_gradient("FloorMod")
def remainder(op: Op, grad: Tensor) -> Pair:
    x, y = op.inputs
    return grad, -grad * (x // y)


flat("FloorDiv")


def _exponent_slope(x: Tensor, result: Tensor) -> Tensor:
    # 0 ** y and inf ** -y are constant in y, though the formula gives 0 * inf there.
    return result * ops.log(ops.where((x == 0) | (ops.isinf(x) & (result == 0)), 1, x))


@register_gradient("Pow")
def power(op: Op, grad: Tensor) -> Pair:
    x, y = promoted(op)
    return grad * conj(ops.scaled_pow(y, x, y - 1)), grad * conj(_exponent_slope(x, op.outputs[0]))


@register_gradient("ScaledPow")
def scaled_power(op: Op, grad: Tensor) -> tuple[Tensor, ...]:
    scale, x, y = promoted(op)
    slopes = x**y, ops.scaled_pow(scale * y, x, y - 1), _exponent_slope(x, op.outputs[0])
    return tuple(grad * conj(slope) for slope in slopes)


@register_gradient("IntegerPow")
def integer_power(op: Op, grad: Tensor) -> Tensor | None:
    (x,), n = op.inputs, op.attrs["exponent"]
    if n in (0, 1):
        return grad if n else None
    return grad * conj(n * (x if n == 2 else x ** (n - 1)))


@register_gradient("Abs")
def absolute(op: Op, grad: Tensor) -> Tensor:
    # A real `abs` has the curvature 0 at its kink by convention. With `grad` zero there may be no kink, as in cos(|x|).
    (x,) = op.inputs
    return kink(grad * ops.sign(x), x, x if x.type.kind == "c" else grad)


@register_gradient("Sign")
def sign(op: Op, grad: Tensor) -> Tensor | None:
    (z,), (unit,) = op.inputs, op.outputs
    if z.type.kind != "c":
        return None
    return 1j * unit * ops.imag(grad * conj(unit)) / ops.where(z == 0, 1, ops.abs(z))


@register_gradient("Conj")
def conjugate(op: Op, grad: Tensor) -> Tensor:
    return conj(grad)


@register_gradient("Imag")
def imaginary(op: Op, grad: Tensor) -> Tensor:
    return grad * 1j


@register_gradient("Select")
def where(op: Op, grad: Tensor) -> tuple[None, Tensor, Tensor]:
    condition = op.inputs[0]
    return None, ops.where(condition, grad, 0), ops.where(condition, 0, grad)


@register_gradient("Maximum", "Minimum")
def extremum(op: Op, grad: Tensor) -> Pair:
    x, y = op.inputs
    x_loses, y_loses = (x < y, y < x) if op.name == "Maximum" else (y < x, x < y)
    share = ops.where(x == y, grad * 0.5, grad)
    return ops.where(x_loses, 0, share), ops.where(y_loses, 0, share)


@register_gradient("ClipByValue")
def clip(op: Op, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, low, high = op.inputs
    above = (x > high) | (low > high)
    below = (x < low) & ~above
    return ops.where(below | above, 0, grad), ops.where(below, grad, 0), ops.where(above, grad, 0)
