from math import nan

from gradients.registry import Op, register_gradient
from tape import ops
from tape.ops.singularities import kink, remainder_of_order
from tape.recorder.tensor import Tensor


@register_gradient("TaylorRemainder")
def taylor_remainder(op: Op, grad: Tensor) -> Tensor:
    return grad * remainder_of_order(max(op.attrs["order"] - 1, 0), op.inputs[0])


@register_gradient("KinkMarker")
def kink_(op: Op, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    _, x, y = op.inputs
    return kink(grad, x, y), ops.where((x == 0) & (y == 0), grad * nan, 0), None
