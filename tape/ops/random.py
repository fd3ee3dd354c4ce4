"""The random ops: bits that are a function of a key, and the samplers that turn bits into draws by rejection."""

from typing import Any

import numpy as np

from tape.ir.attrs import (
    SHAPE,
)
from tape.ir.schema import Draw, Schema
from tape.ir.types import Shape, Type, broadcast_shapes, float64, int64, type_of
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


def _elementwise(name: str, operands: list[np.dtype], result: np.dtype, **traits: Any) -> Schema:
    return Schema(
        name,
        lambda *inputs: type_of(broadcast_shapes(*[x.shape for x in inputs]), result),
        kind="elementwise",
        arity=len(operands),
        operands=lambda *inputs: operands,
        complex=False,
        **traits,
    )


def _sample_poisson(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    shape = draw.shape()
    return [draw.indices(1000, *shape).astype(uint64), draw.indices(20, *shape) + 0.5], {}


def _sample_binomial(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    (bits, mean), attrs = _sample_poisson(draw)
    return [bits, draw.indices(100, *bits.shape), mean / 20], attrs


# A sampler takes 64 random bits for each draw, then the parameters. It ends on any values, valid or not.
RANDOM_POISSON = _elementwise("RandomPoisson", [uint64, float64], int64, differentiable=False, sample=_sample_poisson)
RANDOM_BINOMIAL = _elementwise(
    "RandomBinomial", [uint64, int64, float64], int64, differentiable=False, sample=_sample_binomial
)

# The logarithm of a gamma draw, which does not underflow for a small shape. Its gradient is that of the quantile and
# not of the sampler, so it is not listed among the ops whose rules finite differences can check.
RANDOM_LOG_GAMMA = _elementwise("RandomLogGamma", [uint64, float64], float64, listed=False, portable=False)
# That gradient, from the logarithm and the shape. It is accurate only where draws fall.
LOG_GAMMA_SLOPE = _elementwise("LogGammaSlope", [float64, float64], float64, listed=False, portable=False)
