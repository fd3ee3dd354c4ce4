from math import nan

from gradients.registry import Op, register_gradient
from tape import ops
from tape.ops.singularities import UNKNOWN_SLOPE, kink, remainder_of_order
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


@register_gradient("TaylorRemainder")
def taylor_remainder(op: Op, grad: Tensor) -> Tensor:
    return grad * remainder_of_order(max(op.attrs["order"] - 1, 0), op.inputs[0])


@register_gradient("KinkMarker")
def kink_(op: Op, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    # `x` moves if either derivative moves it. In forward mode the first one's direction is this op's first input.
    direction, x, y = op.inputs
    origin = (x == 0) & (y == 0)
    unknown = ops.where(origin & (direction != 0), grad * nan, apply(UNKNOWN_SLOPE, grad, origin))
    return kink(grad, x, y), unknown, None


@register_gradient("TimesUnknownSlope")
def times_unknown_slope(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    return apply(UNKNOWN_SLOPE, grad, op.inputs[1]), None
