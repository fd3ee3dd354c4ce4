"""The ops that keep a `0 * inf` or a `0 * NaN` out of a derivative where the true term is zero.

They are *repairs*: where what they repair is finite, leaving them out changes no derivative. So a backend may first
run a program without them and without the work that feeds them, as long as it checks that what comes out is finite.
"""

from collections.abc import Sequence
from typing import Any

from tape.ir import dependence
from tape.ir.attrs import FALSE
from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, broadcast_shapes
from tape.ir.validation import need, need_alike
from tape.ops.shapes import Flags, batch_size, with_batch
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__: list[str] = []


def _sample(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    shape = draw.shape()
    return [draw.array(*shape), draw.array(*draw.choice([shape, shape[1:]]), low=1)], {}


def _repair(name: str, **traits: Any) -> Schema:
    def infer(x: Type, condition: Type) -> Type:
        return x.with_shape(broadcast_shapes(x.shape, condition.shape))

    return Schema(
        name,
        infer,
        kind="elementwise",
        arity=2,
        exact=True,
        validate=lambda inputs, *_: need(inputs[0].inexact, "its first input must be a float"),
        sample=_sample,
        **traits,
    )


# `(x, mask)`: zero where the mask is zero, because nothing selected that element.
MASK = _repair("MaskUnselected", linear=[(0,)], selects=True)

# `(x, y)`: `y` where `x` is not finite. It is differentiated as `x`, so what it replaces has NaN for its derivatives.
REPLACE = _repair("ReplaceNonFinite")


def _batch_product(inputs: Sequence[Tensor], batched: Flags, shared: bool) -> Tensor:
    size = batch_size(inputs, batched)
    forms = [with_batch(x, flag, size) for x, flag in zip(inputs[:3], batched, strict=False)]
    return apply(MASKED_PRODUCT, *forms, *inputs[3:], shared=shared or (batched[3] and not batched[4]))


# `(zeroed, counted, plain, mask, factor)`: one product in three forms, of which a backend computes one. The first
# zeroes a factor by a mask, and is the one that is differentiated. It would copy a factor that a batch has `shared`
# for each example's mask, so then the second is used. The third has no repairs. See `gradients.masks.with_other_forms`.
MASKED_PRODUCT: Schema = Schema(
    "MaskedProduct",
    lambda zeroed, *others, shared: zeroed,
    arity=5,
    attrs={"shared": FALSE},
    depends=lambda op: [*dependence.elementwise(op)[:3], *dependence.dense(op)[3:]],
    batch=_batch_product,
    exact=True,
    validate=lambda inputs, *_: need_alike(inputs[1:3], inputs[:1] * 2, "its other forms"),
)

# Its input, but it fails unless that is finite. It stands where a backend has left repairs out. With `squares`,
# the sum of its squares must be finite too.
REQUIRE_FINITE = Schema("RequireFinite", lambda x, *, line, squares=False: x, arity=1, can_fail=True, listed=False)
