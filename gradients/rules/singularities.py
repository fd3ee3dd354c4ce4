from gradients.registry import Op, register_gradient
from tape.ops.singularities import remainder_of_order
from tape.recorder.tensor import Tensor


@register_gradient("TaylorRemainder")
def taylor_remainder(op: Op, grad: Tensor) -> Tensor:
    return grad * remainder_of_order(max(op.attrs["order"] - 1, 0), op.inputs[0])
