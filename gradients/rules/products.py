import math

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import conj
from tape import ops
from tape.recorder.tensor import Tensor


def _rows(x: Tensor) -> Tensor:
    return ops.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _outer(x: Tensor, y: Tensor) -> Tensor:
    # As a matrix product, so that the planner can merge those of a loop's steps into one.
    return ops.expand_dims(x, 1) @ ops.expand_dims(y, 0)


@register_gradient("MatMul")
def matmul(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    a, b = map(conj, op.inputs)
    if b.ndim == 1:
        if a.ndim == 1:
            return grad * b, grad * a
        if a.ndim == 2:
            return _outer(grad, b), grad @ a
        return ops.expand_dims(grad, -1) * b, ops.reshaped(grad, (grad.size,)) @ _rows(a)
    if a.ndim == 1:
        if b.ndim == 2:
            return b @ grad, _outer(a, grad)
        grad = ops.expand_dims(grad, -2)
        return grad @ b.mT, ops.expand_dims(a, -1) * grad
    if b.ndim == 2:  # one product sums over the whole stack, and no gradient per matrix is ever formed
        return grad @ b.mT, _rows(a).mT @ _rows(grad)
    if a.ndim == 2:
        return _rows(grad.mT).mT @ _rows(b.mT), a.mT @ grad
    return grad @ b.mT, a.mT @ grad
