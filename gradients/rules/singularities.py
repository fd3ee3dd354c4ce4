from collections.abc import Sequence
from math import nan
from typing import Any

from gradients.masks import Masked, as_mask
from gradients.registry import Op, register_gradient, register_jvp
from tape import ops
from tape.ir.schema import Signature
from tape.ops.masks import MASK
from tape.ops.singularities import STATIONARY, UNKNOWN_SLOPE, kink, remainder_of_order
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def _nan_where(flags: Tensor, like: Tensor) -> Tensor:
    """Zero elsewhere. With a factor that is NaN throughout, forward mode would always need its masks."""
    return ops.where(flags, ops.filled(nan, like.type.with_shape(())), 0)


@register_gradient("TaylorRemainder")
def taylor_remainder(op: Op, grad: Tensor) -> Tensor:
    return grad * remainder_of_order(max(op.attrs["order"] - 1, 0), op.inputs[0])


@register_gradient("KinkMarker")
def kink_(op: Op, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    # `x` moves if either derivative moves it. In forward mode the first one's direction is this op's first input.
    direction, x, y = op.inputs
    origin = (x == 0) & (y == 0)
    moving = origin & (direction != 0)
    unknown = ops.where(moving, grad * _nan_where(moving, grad), apply(UNKNOWN_SLOPE, grad, origin))
    return kink(grad, x, y), unknown, None


@register_gradient("TimesUnknownSlope")
def times_unknown_slope(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    return apply(UNKNOWN_SLOPE, grad, op.inputs[1]), None


@register_gradient("StationaryMarker")
def stationary(op: Op, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
    # Whether the tangent moves is for the backward pass to find: see `gradients.stationary_points`.
    _, tangent, x, origin = op.inputs
    unknown = apply(MASK, ops.where(origin, grad * remainder_of_order(0, x), 0), tangent == 0)
    return grad, None, unknown if op.needs[1] else None, None


@register_jvp(STATIONARY)
def stationary_jvp(signature: Signature, inputs: Sequence[Tensor], tangents: Sequence[Any]) -> list[Masked | None]:
    (_, tangent, x, origin), (slope, movement, step, _), type_ = inputs, tangents, signature.type
    if movement is None or step is None:
        return [slope and Masked._make([None if part is None else ops.expanded(part, type_.shape) for part in slope])]
    moves = (tangent == 0) & (movement.value != 0)
    value = apply(MASK, _nan_where(origin, inputs[0]), moves)
    value = apply(STATIONARY, value + slope.value if slope else value, movement.value, x, origin & (tangent == 0))
    if slope and slope.mask is None:
        return [Masked(value)]
    return [Masked(value, as_mask((origin & moves) | (slope.mask != 0 if slope else False), type_))]


@register_gradient("CarriedMarker")
def carried(op: Op, grad: Tensor) -> Tensor:
    return grad
