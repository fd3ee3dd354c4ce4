"""The one random op: bits that are a function of a key."""

import numpy as np

from tape.ir.attrs import (
    SHAPE,
)
from tape.ir.schema import Schema
from tape.ir.types import Shape, Type, type_of
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

uint64 = np.dtype(np.uint64)


def _bits_type(key: Type, *, shape: Shape) -> Type:
    if any(type(size) is int and size < 0 for size in shape):
        raise ValueError(f"a shape cannot have a negative size: {shape}")
    return type_of((*key.shape, *shape), uint64)


RANDOM_BITS = Schema(
    "RandomBits",
    _bits_type,
    arity=1,
    operands=lambda key: [uint64],
    differentiable=False,
    attrs={"shape": SHAPE},
    batch=lambda inputs, batched, shape: random_bits(inputs[0], shape),
    sample=lambda draw: ([draw.indices(1000, *draw.shape()).astype(uint64)], {"shape": draw.shape()}),
)


def random_bits(key: Tensor, shape: Shape) -> Tensor:
    """64 bits for each position in `shape`: the position, encrypted by Threefry-2x32 under each key."""
    return apply(RANDOM_BITS, key, shape=shape)
