from gradients.registry import Op, register_gradient
from tape import ops
from tape.recorder.tensor import Tensor


def kept(op: Op, reduced: Tensor) -> Tensor:
    """A reduction's result or its cotangent, shaped to broadcast against the input."""
    return ops.reshaped(reduced, ops.kept_shape(op.inputs[0].shape, op.attrs["axes"])) if reduced.ndim else reduced


@register_gradient("Sum")
def sum_(op: Op, grad: Tensor) -> Tensor:
    return ops.expanded(kept(op, grad), op.inputs[0].shape)


@register_gradient("Mean")
def mean(op: Op, grad: Tensor) -> Tensor:
    # In float16, a count above 65,504 would be infinite.
    wide = ops.astype(grad, "float32") if grad.dtype.itemsize == 2 else grad
    return sum_(op, wide / ops.count(op.inputs[0].shape, op.attrs["axes"]))


@register_gradient("Max", "Min")
def extremum(op: Op, grad: Tensor) -> Tensor:
    (x,), (y,) = op.inputs, op.outputs
    chosen = (x == kept(op, y)) | (x != x)
    ties = ops.sum(chosen, op.attrs["axes"], dtype="float32" if x.dtype.itemsize == 2 else x.dtype)
    return ops.where(chosen, kept(op, grad / ties), 0)
