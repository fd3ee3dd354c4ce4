from math import nan

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import flat
from tape import ops
from tape.ops.linalg_ties import ALL_NAN, OPAQUE, SPOIL, resolution
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

flat("AllNan")


@register_gradient("ShareTies")
def share_ties(op: Op, grad: Tensor, from_value: Tensor, from_vector: Tensor) -> Tensor:
    # Measured against each value, not the largest: LAPACK resolves the tiny values of a graded matrix.
    column, row = op.inputs[0][..., None], op.inputs[0][..., None, :]
    equal = ops.abs(column - row) <= resolution(row.dtype) * ops.abs(row)
    grad = ops.sum(ops.where(equal, grad[..., None, :], 0), -1) / ops.sum(equal, -1, grad.dtype)
    return grad + apply(ALL_NAN, from_value, from_vector) if op.arrived[1] and op.arrived[2] else grad


@register_gradient("Guard")
def guard(op: Op, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, flags, *probes = op.inputs
    through = apply(SPOIL, grad, flags) if op.attrs["order"] == 1 else apply(OPAQUE, grad, flags, x, lenient=False)
    return through, None, *[apply(ALL_NAN, ops.where(flags, grad * nan, 0)) for _ in probes]


@register_gradient("Spoil")
def spoil(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    # This is forward mode's view: a vector that is free has no tangent, not even zero.
    return ops.where(op.inputs[1], grad * nan, grad), None


@register_gradient("Opaque")
def opaque(op: Op, grad: Tensor) -> tuple[Tensor, None, Tensor]:
    x, flags, y = op.inputs
    unknown = flags & (x != 0) if op.attrs["lenient"] else flags
    # Forward mode runs the first result on a tangent, which can be zero where its derivative is not.
    return apply(OPAQUE, grad, flags, y, lenient=False), None, ops.where(unknown, grad * nan, 0)
