"""Checks on ops that come from a file: the limits and the axes of any op, and then what its schema asks."""

import math
from collections.abc import Sequence
from typing import Any

from tape.ir.schema import Schema, Signature
from tape.ir.symbolic_sizes import Size, bounds
from tape.ir.types import Type
from tape.ir.validation import NonNegative, need

MAX_AXES = 32
MAX_VALUE_BYTES = 1 << 40
MAX_PROBE_BYTES = 1 << 28  # the shapes of a user's op are found by running it


def may_hold(size: Any) -> bool:
    """The test at load. What depends on unknown sizes is tested again when the graph is called."""
    return bounds(size)[1] >= 0 if type(size) is Size else size >= 0


def check_type(type_: Type, non_negative: NonNegative = may_hold) -> None:
    need(type_.ndim <= MAX_AXES, f"a value is limited to {MAX_AXES} axes")
    if not all(map(non_negative, type_.shape)):
        raise ValueError(f"{type_} has a negative size")
    known = math.prod(size for size in type_.shape if type(size) is int and size)
    if known * type_.dtype.itemsize > MAX_VALUE_BYTES:
        raise ValueError(f"a value is limited to 2**40 bytes, and this is {type_}")


def check_inputs(
    schema: Schema, inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative = may_hold
) -> None:
    """Raise ValueError unless the op may be handed to its schema."""
    if schema.user_defined:
        nbytes = sum(t.nbytes for t in inputs if type(t.nbytes) is int and schema.kind != "elementwise")
        need(nbytes <= MAX_PROBE_BYTES, "the inputs of a user-defined op are limited to 2**28 bytes in a file")
        return
    named = [(attrs[name], attr.many) for name, attr in schema.attrs.items() if attr.holds == "axis"]
    axes = [axis for value, many in named for axis in (value if many else [value])]
    if axes:
        need(all(0 <= axis < inputs[0].ndim for axis in axes), f"{inputs[0]} has no axis {max(axes)}")
        need(len(set(axes)) == len(axes), "an axis is named twice")
    if schema.validate is not None:
        schema.validate(inputs, attrs, non_negative)


def check_outputs(signature: Signature, non_negative: NonNegative = may_hold) -> None:
    for type_ in signature.outputs:
        check_type(type_, non_negative)
