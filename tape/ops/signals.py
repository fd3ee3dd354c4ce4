"""The op behind `convolve` and `correlate`. Unlike a network's convolution, it takes any dtype and any two lengths."""

from typing import Any

from tape.ir import dependence
from tape.ir.dependence import Reads, Window
from tape.ir.schema import Draw, Schema, Signature
from tape.ir.types import Type, broadcast_shapes
from tape.ops.shapes import align_batch
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = ["sliding_dots"]


def _dots_type(long: Type, short: Type) -> Type:
    return long.with_shape((*broadcast_shapes(long.shape[:-1], short.shape[:-1]), long.shape[-1] - short.shape[-1] + 1))


def _dots_depends(op: Signature) -> list[Reads]:
    long, short = dependence.stacks(1)(op)
    return [(*long[:-1], Window(op.type.ndim - 1, op.inputs[1].shape[-1])), short]


def _sample_dots(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    length, stack = draw.size(1), draw.choice([(), (draw.size(),)])
    return [draw.array(*stack, length + draw.size()), draw.array(*draw.choice([(), stack]), length)], {}


SLIDING_DOTS = Schema(
    "SlidingDots",
    _dots_type,
    arity=2,
    linear=[(0,), (1,)],
    depends=_dots_depends,
    batch=lambda inputs, batched: sliding_dots(*align_batch(inputs, batched)),
    sample=_sample_dots,
)


def sliding_dots(long: Tensor, short: Tensor) -> Tensor:
    """`y[i] = sum(long[i + k] * short[k])` along the last axis, in one dtype. The other axes broadcast."""
    return apply(SLIDING_DOTS, long, short)
