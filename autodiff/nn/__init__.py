"""The layers and losses of neural networks, as functions."""

import math
from typing import Any

import numpy as np

from autodiff.nn.sliding import avg_pool, conv, max_pool
from autodiff.parameters import check
from autodiff.random import Generator
from tape import ops
from tape.ir.types import HALVES, broadcast_shapes, float32
from tape.ops import (
    bias_add,
    log_softmax,
    relu,
    sigmoid,
    softmax,
    softmax_cross_entropy,
    softplus,
    sparse_softmax_cross_entropy,
)
from tape.ops.nn import SIGMOID_CROSS_ENTROPY, real_floating
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "attention", "avg_pool", "bias_add", "conv", "dropout", "elu", "fake_quant", "gelu", "layer_norm", "leaky_relu",
    "log_sigmoid", "log_softmax", "max_pool", "relu", "sigmoid", "sigmoid_cross_entropy", "silu", "softmax",
    "softmax_cross_entropy", "softplus", "sparse_softmax_cross_entropy",
]  # fmt: skip


def _floats(x: Any) -> Tensor:
    x = as_tensor(x)
    return x if x.type.kind == "f" else ops.cast(x, real_floating(x.type))


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = _floats(x)
    return ops.where(x > 0, x, negative_slope * x)


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = _floats(x)
    positive = x > 0
    return ops.where(positive, x, alpha * ops.expm1(ops.where(positive, 0, x)))


def gelu(x: Any, approximate: bool = False) -> Tensor:
    """`x * ndtr(x)`, or with `approximate` the usual formula in `tanh`. Both keep their negative tail."""
    if not approximate:
        return ops.gelu(x)
    x = _floats(x)
    near = ops.clip(x, -30, 30)  # beyond, the gate is 0 or 1 but the cube may overflow
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel.
    return x * sigmoid(near * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * near**2))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x = _floats(x)
    return x * sigmoid(x)


def log_sigmoid(x: Any) -> Tensor:
    """`log(sigmoid(x))`, accurate in both tails."""
    return -softplus(-_floats(x))


def sigmoid_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """`-labels * log(p) - (1 - labels) * log(1 - p)` with `p = sigmoid(logits)`, element by element."""
    logits, labels = _floats(logits), as_tensor(labels)
    if logits.shape != labels.shape and broadcast_shapes(logits.shape, labels.shape) != logits.shape:
        raise ValueError(f"expected one label for each of the {logits.type} logits, and got {labels.type}")
    if not labels.type.inexact:
        labels = ops.cast(labels, logits.dtype)
    return apply(SIGMOID_CROSS_ENTROPY, logits, labels)


def layer_norm(x: Any, scale: Any = None, bias: Any = None, eps: Any = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * scale + bias`, with the statistics taken over the last axis."""
    y = ops.standardize(x, eps)[0]
    if scale is not None:
        y = y * scale
    return y if bias is None else y + bias


def attention(q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, *, scale: Any = None) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, for inputs of shape `[..., seq, dim]`. `scale` defaults to `dim ** -0.5`.

    `mask` broadcasts against `[..., queries, keys]`. A boolean one is True where a query may see a key, and a
    float one is added to the scores. With `causal`, query `i` sees the keys up to `i`. A query that sees no
    key gives zeros.
    """
    q, k, v = _floats(q), _floats(k), _floats(v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention takes q [..., queries, dim], k [..., keys, dim] and v [..., keys, width], "
            f"and got {q.type}, {k.type} and {v.type}"
        )
    scores = (q * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)) @ k.mT
    if mask is not None:
        mask = as_tensor(mask)
        if broadcast_shapes(mask.shape, scores.shape)[-2:] != scores.shape[-2:]:
            raise ValueError(f"a {mask.type} mask does not fit scores of shape {scores.shape}")
        added = mask.type.kind == "f"
        scores = scores + ops.cast(mask, scores.dtype) if added else ops.where(mask, scores, -np.inf)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = ops.where(ops.iota(keys) <= ops.reshaped(ops.iota(queries), (queries, 1)), scores, -np.inf)
    return softmax(scores) @ v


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
    x = _floats(x)
    positive = check(scale, lambda scale: scale > 0, "a quantisation scale must be positive")
    ordered = check(high - low, lambda width: width >= 0, "high - low cannot be negative")
    wide = ops.cast(x, float32) if x.dtype in HALVES else x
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
