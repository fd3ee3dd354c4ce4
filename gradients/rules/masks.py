from gradients.registry import Op, register_gradient
from tape.ops.masks import MASK
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


@register_gradient("MaskUnselected")
def mask(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    return apply(MASK, grad, op.inputs[1]), None


@register_gradient("ReplaceNonFinite")
def replace(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None


@register_gradient("MaskedProduct")
def masked_product(op: Op, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grad, None, None, None
