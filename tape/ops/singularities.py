"""Ops that keep derivatives right, or make them NaN, at points where a formula's own would be wrong."""

from typing import Any

from tape.ir.attrs import FALSE, MAX_ORDER, Attr
from tape.ir.schema import Draw, Schema
from tape.ir.types import broadcast_shapes
from tape.ir.validation import need
from tape.ops.kinds import elementwise
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__: list[str] = []

TAYLOR_REMAINDER = elementwise(
    "TaylorRemainder",
    1,
    accepts="fc",
    attrs={"order": Attr("integer", high=MAX_ORDER), "even": FALSE},
    sample=lambda draw: ([draw.array(*draw.shape())], {"order": 8, "even": False}),
)


def remainder_of_order(order: int, x: Tensor, even: bool = False) -> Tensor:
    """What a Taylor polynomial leaves out: zero, with derivatives in `x` that are zero below `order` and then NaN.

    `even` declares that it is the same for `-x`, as a power of a length is.
    """
    return apply(TAYLOR_REMAINDER, x, order=order, even=even)


def _sample_kink(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    shape = draw.shape()
    return [draw.array(*shape), draw.array(*shape, low=1), draw.array(*shape)], {}


# `(slope, x, y)`: its first input, a part of a derivative that jumps where `x` and `y` are both zero, as that of a
# length does at the origin. There its own derivative in `x` is unknown, and elsewhere zero.
KINK = Schema(
    "KinkMarker",
    lambda slope, x, y: slope.with_shape(broadcast_shapes(slope.shape, x.shape, y.shape)),
    kind="elementwise",
    arity=3,
    linear=[(0,)],
    exact=True,
    sample=_sample_kink,
)


def kink(slope: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return apply(KINK, slope, x, y)


# `(x, flags)`: `x` times a slope that is zero, but unknown where flagged. That is NaN, unless `x` is zero too: the
# distance from a point to itself does not move, and has no curvature.
UNKNOWN_SLOPE = Schema(
    "TimesUnknownSlope",
    lambda x, flags: x.with_shape(broadcast_shapes(x.shape, flags.shape)),
    kind="elementwise",
    arity=2,
    linear=[(0,)],
    validate=lambda inputs, *_: need(inputs[0].inexact and inputs[1].kind == "b", "it takes floats and their flags"),
    sample=lambda draw: ([draw.array(*(shape := draw.shape())), draw.indices(1, *shape) > 0], {}),
)


def _sample_stationary(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    shape = draw.shape()
    return [draw.array(*shape), draw.array(*shape), draw.array(*shape), draw.indices(1, *shape) > 0], {}


# `(slope, tangent, x, origin)`: its first input, a part of the derivative of a length of `x`. Its own derivative is
# unknown at the origin, if the tangent of `x` is zero there and moves. See `gradients.stationary_points`.
STATIONARY = Schema(
    "StationaryMarker",
    lambda slope, *others: slope.with_shape(broadcast_shapes(slope.shape, *[x.shape for x in others])),
    kind="elementwise",
    arity=4,
    linear=[(0,)],
    exact=True,
    validate=lambda inputs, *_: need(inputs[3].kind == "b", "its last input must be flags"),
    sample=_sample_stationary,
)

# Its input, which one step of a loop carries to later ones. There it may go into a length.
CARRIED = elementwise("CarriedMarker", 1, accepts="fc", linear=True, exact=True)
