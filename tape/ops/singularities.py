"""Ops that keep derivatives right, or make them NaN, at points where a formula's own would be wrong."""

from tape.ir.attrs import MAX_ORDER, Attr
from tape.ops.kinds import elementwise
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__: list[str] = []

TAYLOR_REMAINDER = elementwise(
    "TaylorRemainder",
    1,
    accepts="fc",
    attrs={"order": Attr("integer", high=MAX_ORDER)},
    sample=lambda draw: ([draw.array(*draw.shape())], {"order": 8}),
)


def remainder_of_order(order: int, x: Tensor) -> Tensor:
    """What a Taylor polynomial leaves out: zero, with derivatives in `x` that are zero below `order` and then NaN."""
    return apply(TAYLOR_REMAINDER, x, order=order)
