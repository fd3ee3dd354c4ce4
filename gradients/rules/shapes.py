from itertools import accumulate

from gradients.registry import Op, register_gradient
from tape import ops
from tape.recorder.tensor import Tensor


@register_gradient("Reshape")
def reshape(op: Op, grad: Tensor) -> Tensor:
    return ops.reshaped(grad, op.inputs[0].shape)


@register_gradient("Transpose")
def transpose(op: Op, grad: Tensor) -> Tensor:
    axes = op.attrs["axes"]
    return ops.permute_dims(grad, [axes.index(axis) for axis in range(len(axes))])


@register_gradient("BroadcastTo")
def broadcast_to(op: Op, grad: Tensor) -> Tensor:
    return ops.sum_to(grad, op.inputs[0].shape)


@register_gradient("Concat")
def concat(op: Op, grad: Tensor) -> list[Tensor]:
    axis = op.attrs["axis"]
    sizes = [x.shape[axis] for x in op.inputs]
    return [ops.slice_along(grad, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]
