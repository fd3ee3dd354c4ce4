"""What a factorization's derivatives cannot know at repeated values, made NaN where it is used and nowhere else.

For a value that is repeated, three things depend on an arbitrary basis:

- its vector's derivative;
- its own second derivative;
- the product of the value and its vector, even if the vector's weight is zero, as in `(v * w) @ v.T` at `w = 0`.

Elementwise ops, which change no value, put the NaN in. The sweep masks their rules, so what the program did not
select stays clean. It also tells the rules nothing of masks, so the third case is found by sending a NaN from the
value and one from the vector to two probes, and looking whether both arrive.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tape.ir import dependence
from tape.ir.attrs import FALSE, MAX_ORDER, Attr
from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, bool_, broadcast_shapes, type_of
from tape.ir.validation import NonNegative, need
from tape.ops import reductions
from tape.ops.linalg import Sample, precision, stacked
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def resolution(dtype: np.dtype) -> float:
    """The relative gap below which two values are one. Dividing by a larger gap leaves a quarter of the digits."""
    return precision(dtype) ** 0.75


def _first_type(*types: Type, **attrs: Any) -> Type:
    return types[0].with_shape(broadcast_shapes(*[type_.shape for type_ in types]))


def _validate_flagged(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    need(len(inputs) in (2, 3) and inputs[0].inexact and inputs[1].dtype == bool_, "it takes floats and their flags")


def _validate_vectors(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    need(inputs[0].ndim and inputs[0].inexact, "it takes vectors of floats")


def _marker(name: str, extra: int, choices: dict[str, Sequence[Any]], **traits: Any) -> Schema:
    """An op on a tensor, its flags, and perhaps more tensors. Where nothing is flagged, it is the identity."""

    def sample(draw: Draw) -> Sample:
        shape = draw.shape()
        inputs = [draw.array(*shape), np.zeros(shape, bool), *[draw.array(*shape) for _ in range(extra)]]
        return inputs, {attr: draw.choice(options) for attr, options in choices.items()}

    return Schema(name, _first_type, kind="elementwise", validate=_validate_flagged, sample=sample, **traits)


def _sample_distinct(draw: Draw) -> Sample:
    values = draw.array(*draw.shape(min_rank=1), low=0, high=0.5)
    return [values + np.arange(1, values.shape[-1] + 1).astype(values.dtype)], {}


# For each pair of different positions, whether their values are one.
TIES = stacked(
    "Ties",
    lambda w: type_of((*w.shape, w.shape[-1]), bool_),
    arity=1,
    depends=dependence.stacks(1),
    differentiable=False,
    validate=_validate_vectors,
)

# The values, among which equal ones share their gradient evenly, and then the two probes, which are zeros.
SHARE = stacked(
    "ShareTies",
    lambda w: (w, w, w),
    arity=1,
    depends=dependence.stacks(1),
    validate=_validate_vectors,
    sample=_sample_distinct,
)

# `(x, flags[, probe])`: the derivative of this order is unknown. A flagged element that is selected tells the probe.
GUARD = _marker("Guard", 1, {"order": (1, 2)}, attrs={"order": Attr("integer", high=MAX_ORDER)})

# `(x, flags)`: NaN where a flagged element is not zero.
SPOIL = _marker("Spoil", 0, {}, arity=2, linear=[(0,)])

# `(x, flags, y)`: the derivative in `y` is unknown; but if `lenient`, it is zero where `x` is.
OPAQUE = _marker("Opaque", 1, {"lenient": (False, True)}, arity=3, linear=[(0,)], attrs={"lenient": FALSE})

# NaN where every input is NaN, and otherwise zero.
ALL_NAN = Schema(
    "AllNan",
    _first_type,
    kind="elementwise",
    linear=True,
    validate=lambda inputs, *_: need(all(t.inexact for t in inputs), "it takes floats"),
    sample=lambda draw: ([draw.array(*draw.shape())], {}),
)


def repeated(values: Tensor) -> Tensor:
    """Which values have an equal."""
    return reductions.any(apply(TIES, values), -1)


def negligible(s: Tensor) -> Tensor:
    """Which of these descending singular values cannot be told from zero."""
    return s <= s[..., :1] * resolution(s.dtype)


def loose(s: Tensor, a: Tensor) -> Tensor | None:
    """The zero singular values that leave the longer vector free by more than a sign. None if `a` can have none."""
    return None if a.shape[-2] == a.shape[-1] and a.type.kind != "c" else negligible(s)


def undetermined(s: Tensor, a: Tensor) -> Tensor:
    """The singular values of `a` that have a vector which `a` does not determine."""
    free = loose(s, a)
    return repeated(s) if free is None else repeated(s) | free
