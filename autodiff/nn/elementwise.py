"""The layers that treat each element alone: activations, dropout and fake quantisation."""

import math
from typing import Any

from autodiff.parameters import check, widened
from autodiff.random import Generator
from tape import ops
from tape.ir.types import float32
from tape.ops import sigmoid, softplus
from tape.ops.nn import real_floating
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor


def floats(x: Any) -> Tensor:
    """`x` as a Tensor of real floats."""
    x = as_tensor(x)
    return x if x.type.kind == "f" else ops.cast(x, real_floating(x.type))


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = floats(x)
    return ops.where(x > 0, x, negative_slope * x)


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = floats(x)
    positive = x > 0
    return ops.where(positive, x, alpha * ops.expm1(ops.where(positive, 0, x)))


def gelu(x: Any, approximate: bool = False) -> Tensor:
    """`x * ndtr(x)`, or with `approximate` the usual formula in `tanh`. Both keep their negative tail."""
    if not approximate:
        return ops.gelu(x)
    x = floats(x)
    near = ops.clip(x, -30, 30)  # beyond, the gate is 0 or 1 but the cube may overflow
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel.
    return x * sigmoid(near * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * near**2))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x = floats(x)
    return x * sigmoid(x)


def log_sigmoid(x: Any) -> Tensor:
    """`log(sigmoid(x))`, accurate in both tails."""
    return -softplus(-floats(x))


def dropout(x: Any, rate: Any, rng: Generator) -> Tensor:
    """`x` with each element set to zero with probability `rate`, and the rest divided by `1 - rate`.

    Each call draws a new mask from `rng`, a generator from `ad.random.default_rng`. To evaluate, pass `rate=0`.
    """
    if not isinstance(rng, Generator):
        raise TypeError(f"dropout needs a generator from ad.random.default_rng(seed), not {type(rng).__name__}")
    x = as_tensor(x)
    checked = check(rate, lambda rate: (rate >= 0) & (rate <= 1), "a dropout rate must be from 0 to 1")
    kept = rng.random(x.shape, float32) >= rate
    share = 1 - rate + (rate == 1)  # at a rate of 1, nothing is left to divide
    result = ops.where(kept, x, 0) / share
    return checked(ops.cast(result, x.dtype) if x.type.inexact else result)


def fake_quant(x: Any, scale: Any, zero_point: Any, low: Any = -128, high: Any = 127) -> Tensor:
    """`(clip(round(x / scale) + zero_point, low, high) - zero_point) * scale`: `x` as integers would hold it.

    The gradient takes the rounding for the identity. So `x` gets it where it was not clipped, `zero_point`
    where it was, and `scale` everywhere.
    """
    x = floats(x)
    positive = check(scale, lambda scale: scale > 0, "a quantisation scale must be positive")
    ordered = check(high - low, lambda width: width >= 0, "high - low cannot be negative")
    wide = widened(x)
    scale, zero_point = (ops.cast(ops.asarray(v), wide.dtype) for v in (scale, zero_point))
    steps = wide / scale
    rounded = ops.stop_gradient(ops.round(steps))
    bottom, top = low - zero_point, high - zero_point
    clipped = (rounded < bottom) | (rounded > top)
    result = ops.where(clipped, ops.clip(rounded, bottom, top), rounded) * scale
    # Zero, with the gradient that the rounding lost. Written in `x`, it cannot overflow or cancel.
    inside, slope = ops.where(clipped, 0, wide), ops.stop_gradient(ops.where(clipped, 0, steps))
    through = (inside - ops.stop_gradient(inside)) - slope * (scale - ops.stop_gradient(scale))
    return ordered(positive(ops.cast(result + through, x.dtype)))
