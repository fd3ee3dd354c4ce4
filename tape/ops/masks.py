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
    forms = [with_batch(x, flag, size) for x, flag in zip(inputs[:2], batched, strict=False)]
    return apply(MASKED_PRODUCT, *forms, *inputs[2:], shared=shared or (batched[2] and not batched[3]))


# `(usual, exact, flags, factor)`: one product in two forms, of which a backend computes one. They differ only if a
# batch has `shared` the factor and not the flags, and then the second is right. The first is always the one that is
# differentiated, or run without repairs. See `gradients.masks.selected_product`.
MASKED_PRODUCT: Schema = Schema(
    "MaskedProduct",
    lambda usual, *others, shared: usual,
    arity=4,
    attrs={"shared": FALSE},
    depends=lambda op: [*dependence.elementwise(op)[:2], *dependence.dense(op)[2:]],
    batch=_batch_product,
    exact=True,
    validate=lambda inputs, *_: need_alike(inputs[1:2], inputs[:1], "its second form"),
)

# `(flags, factor)`: the flags. If a batch shares the factor, each is set where it is for any example.
ANY_EXAMPLE = Schema(
    "AnyExample",
    lambda flags, factor: flags,
    arity=2,
    differentiable=False,
    validate=lambda inputs, *_: need(inputs[0].kind == "b", "its first input must be flags"),
)

# Its input, but it fails unless that is finite. It stands where a backend has left repairs out. With `squares`,
# the sum of its squares must be finite too.
REQUIRE_FINITE = Schema("RequireFinite", lambda x, *, line, squares=False: x, arity=1, can_fail=True, listed=False)
