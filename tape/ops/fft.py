"""Fourier transforms over distinct axes, at the lengths that those have. `norm` is as in `numpy.fft`."""

from collections.abc import Callable, Sequence
from typing import Any

from tape.ir import dependence
from tape.ir.attrs import (
    FALSE,
    LAST_AXES,
    SIZE,
    Attr,
)
from tape.ir.schema import Draw, Schema
from tape.ir.types import HALVES, Shape, Type, complex_dtype, float32, real_dtype, type_of
from tape.ir.validation import NonNegative, need
from tape.ops.kinds import dividing
from tape.recorder.record import apply

__all__: list[str] = []

# Each norm, and the one under which the opposite transform is this one's adjoint.
ADJOINT_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _complex(x: Type) -> Any:
    return complex_dtype(dividing(x))


def _validate(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    sizes = [inputs[0].shape[axis] for axis in attrs["axes"]]
    need(sizes and all(non_negative(size - 1) for size in sizes), "it needs at least one axis, and none that is empty")
    if "length" in attrs:
        need(
            non_negative(attrs["length"] - 1) and attrs["length"] // 2 + 1 == sizes[-1],
            "the length does not fit the input",
        )


def _transform(
    name: str,
    infer: Any,
    operand: Any,
    own: dict[str, Attr],
    extra: Callable[[Draw, int], dict[str, Any]],
    **traits: Any,
) -> Schema:
    """`extra` draws the op's `own` attrs, given the length of its last axis."""

    def sample(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
        shape = draw.shape(min_rank=1, min_size=1)
        axes = draw.choice([(0,), tuple(range(len(shape))), tuple(range(len(shape)))[::-1]])
        attrs = {"axes": axes, "norm": draw.choice(list(ADJOINT_NORMS)), **extra(draw, shape[axes[-1]])}
        return [draw.array(*shape)], attrs

    schema: Schema = Schema(
        name,
        infer,
        arity=1,
        operands=lambda x: [operand(x)],
        linear=True,
        batch=lambda inputs, batched, axes, **attrs: apply(schema, *inputs, axes=tuple(a + 1 for a in axes), **attrs),
        depends=dependence.along_axes,
        attrs={
            "axes": Attr("axis", LAST_AXES, many=True),
            "norm": Attr("choice", "backward", options=tuple(ADJOINT_NORMS)),
            **own,
        },
        validate=_validate,
        sample=sample,
        **traits,
    )
    return schema


def _rfft_type(x: Type, *, axes: tuple[int, ...], norm: str) -> Type:
    if x.kind == "c":
        raise TypeError(f"a real transform got {x}. Use fft, or take the real part first.")
    return type_of(_resized(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1), _complex(x))


def _irfft_type(x: Type, *, axes: tuple[int, ...], norm: str, length: int) -> Type:
    return type_of(_resized(x.shape, axes[-1], length), real_dtype(_complex(x)))


FFT = _transform(
    "Fft",
    lambda x, **attrs: type_of(x.shape, _complex(x)),
    _complex,
    {"inverse": FALSE},
    lambda draw, size: {"inverse": draw.choice([False, True])},
)

# These two keep half of the spectrum along the last of their axes. `length` is that of the real signal.
RFFT = _transform(
    "Rfft",
    _rfft_type,
    lambda x: float32 if x.dtype in HALVES else dividing(x),
    {},
    lambda draw, size: {},
    complex=False,
)
IRFFT = _transform(
    "Irfft",
    _irfft_type,
    _complex,
    {"length": SIZE},
    lambda draw, size: {"length": draw.choice([2 * size - 1, max(2 * size - 2, 1)])},
)
