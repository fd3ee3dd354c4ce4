from typing import Any

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import conj
from tape import ops
from tape.ir.types import Shape
from tape.ops.windows import CONV, CONV_KERNEL_GRADIENT, Padding, frame, overlap_add, span
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def _transposed_conv(
    y: Tensor, w: Tensor, space: Shape, spread: Shape, padding: Padding, dilation: Shape, stride: Shape, groups: int
) -> Tensor:
    """A convolution with the kernel turned round, and with the stride and the spread exchanged."""
    *window, channels, outputs = w.shape
    w = ops.reshaped(ops.flip(w, range(len(window))), (*window, channels, groups, outputs // groups))
    w = ops.reshaped(ops.moveaxis(w, (-3, -1), (-1, -3)), (*window, outputs // groups, groups * channels))
    padding = tuple(
        (
            span(window[a], dilation[a]) - 1 - before,
            span(space[a], spread[a]) + before - span(y.shape[a + 1], stride[a]),
        )
        for a, (before, _) in enumerate(padding)
    )
    return apply(CONV, y, w, spread=stride, padding=padding, dilation=dilation, stride=spread, groups=groups)


@register_gradient("Conv")
def conv(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, w = map(conj, op.inputs)
    to_w = apply(CONV_KERNEL_GRADIENT, x, grad, window=w.shape[:-2], **op.attrs)
    return _transposed_conv(grad, w, x.shape[1:-1], **op.attrs), to_w


@register_gradient("ConvBackpropFilter")
def conv_kernel_gradient(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, y = map(conj, op.inputs)
    attrs: dict[str, Any] = {name: value for name, value in op.attrs.items() if name != "window"}
    return _transposed_conv(y, grad, x.shape[1:-1], **attrs), apply(CONV, x, grad, **attrs)


@register_gradient("Frame")
def frame_(op: Op, grad: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    return overlap_add(grad, axis, op.inputs[0].shape[axis], op.attrs["stride"])


@register_gradient("OverlapAdd")
def overlap_add_(op: Op, grad: Tensor) -> Tensor:
    axis = op.attrs["axis"]
    return frame(grad, axis, op.inputs[0].shape[axis + 1], op.attrs["stride"])
