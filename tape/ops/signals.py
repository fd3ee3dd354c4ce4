"""The op behind `convolve` and `correlate`. Unlike a network's convolution, it takes any dtype and any two lengths."""

from typing import Any

from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, broadcast_shapes
from tape.ops.shapes import align_batch
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = ["sliding_dots"]


def _dots_type(long: Type, short: Type) -> Type:
    return long.with_shape((*broadcast_shapes(long.shape[:-1], short.shape[:-1]), long.shape[-1] - short.shape[-1] + 1))


def _sample_dots(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    length, stack = draw.size(1), draw.choice([(), (draw.size(),)])
    return [draw.array(*stack, length + draw.size()), draw.array(*draw.choice([(), stack]), length)], {}


SLIDING_DOTS = Schema(
    "SlidingDots",
    _dots_type,
    arity=2,
    linear=[(0,), (1,)],
    batch=lambda inputs, batched: sliding_dots(*align_batch(inputs, batched)),
    sample=_sample_dots,
)


def sliding_dots(long: Tensor, short: Tensor) -> Tensor:
    """`y[i] = sum(long[i + k] * short[k])` along the last axis, in one dtype. The other axes broadcast."""
    return apply(SLIDING_DOTS, long, short)
