from typing import Any

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import conj
from tape.ops.windows import CONV, CONV_KERNEL_GRADIENT, frame, overlap_add, transposed_conv
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


@register_gradient("Conv")
def conv(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, w = map(conj, op.inputs)
    to_w = apply(CONV_KERNEL_GRADIENT, x, grad, window=w.shape[:-2], **op.attrs)
    return transposed_conv(grad, w, x.shape[1:-1], **op.attrs), to_w


@register_gradient("ConvBackpropFilter")
def conv_kernel_gradient(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, y = map(conj, op.inputs)
    attrs: dict[str, Any] = {name: value for name, value in op.attrs.items() if name != "window"}
    return transposed_conv(y, grad, x.shape[1:-1], **attrs), apply(CONV, x, grad, **attrs)


@register_gradient("Frame")
def frame_(op: Op, grad: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    return overlap_add(grad, axis, op.inputs[0].shape[axis], op.attrs["stride"])


@register_gradient("OverlapAdd")
def overlap_add_(op: Op, grad: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    return frame(grad, axis, op.inputs[0].shape[axis + 1], op.attrs["stride"])
