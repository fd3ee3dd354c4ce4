"""The ops that keep a `0 * inf` or a `0 * NaN` out of a derivative where the true term is zero.

Both are *repairs*: where their first input is finite, leaving them out changes no derivative. So a backend may first
run a program without them and without the work that feeds them, as long as it checks that what comes out is finite.
"""

from typing import Any

from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, broadcast_shapes
from tape.ir.validation import need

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

# Its input, but it fails unless that is finite. It stands where a backend has left repairs out.
REQUIRE_FINITE = Schema("RequireFinite", lambda x, *, line: x, arity=1, can_fail=True, listed=False)
