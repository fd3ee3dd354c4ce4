"""Normalisation layers, with channels last. Half precision gets its statistics in float32."""

import math
import operator
from typing import Any

from autodiff.nn.elementwise import floats
from autodiff.parameters import check, widened
from tape import ops
from tape.ir.types import promote
from tape.recorder.composite_cache import cached_composite
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor
from tape.variable import Variable


def layer_norm(x: Any, scale: Any = None, bias: Any = None, eps: Any = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * scale + bias`, with the statistics taken over the last axis."""
    y = ops.standardize(x, eps)[0]
    if scale is not None:
        y = y * scale
    return y if bias is None else y + bias


@cached_composite
def rms_norm(x: Any, scale: Any = None, eps: Any = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * scale`, with the mean taken over the last axis."""
    x = floats(x)
    wide = widened(x)
    y = ops.cast(wide * (1 / ops.sqrt(ops.mean(wide**2, -1, keepdims=True) + eps)), x.dtype)
    return y if scale is None else y * scale


def _per_channel(x: Tensor, name: str, **parameters: Any) -> list[Any]:
    if x.ndim < 2:
        raise ValueError(f"{name} takes [batch, *space, channels], and got {x.type}")
    tensors = [p if p is None or type(p) in (int, float) else as_tensor(p) for p in parameters.values()]
    for key, p in zip(parameters, tensors, strict=True):
        if isinstance(p, Tensor) and p.ndim and p.shape[-1] != x.shape[-1]:
            raise ValueError(f"{name} takes channels last, so the {key} for {x.type} cannot be {p.type}")
    return tensors


def _affine(x: Tensor, centred: Tensor, variance: Tensor, eps: Any, scale: Any, bias: Any) -> Tensor:
    """The normalised `x`. The scale joins the small array of factors, which saves a pass each way."""
    y = centred * ((1 if scale is None else scale) / ops.sqrt(variance + eps))
    dtype = promote(x.type, *[p.type for p in (scale, bias) if isinstance(p, Tensor)])
    return ops.cast(y if bias is None else y + bias, dtype)


@cached_composite
def group_norm(x: Any, scale: Any, bias: Any, groups: int, eps: Any = 1e-5) -> Tensor:
    """Each example of `[batch, *space, channels]`, normalised over space and each of `groups` runs of channels.

    `scale` and `bias` have an element for each channel, or are None. With a group per channel, it is instance norm.
    """
    x = floats(x)
    scale, bias = _per_channel(x, "group_norm", scale=scale, bias=bias)
    batch, *space, channels = x.shape
    if (groups := operator.index(groups)) < 1 or channels % groups:
        raise ValueError(f"groups must divide the {channels} channels, which are the last axis, and is {groups}")
    grouped = (batch, groups, channels // groups)

    def mean(values: Tensor) -> Tensor:
        """For each channel, that of its group. Reducing space first keeps the inner loops long."""
        by_channel = ops.mean(ops.reshaped(values, (batch, math.prod(space), channels)), 1)
        by_group = ops.mean(ops.reshaped(by_channel, grouped), -1, keepdims=True)
        return ops.reshaped(ops.expanded(by_group, grouped), (batch, *[1] * len(space), channels))

    wide = widened(x)
    centred = wide - mean(wide)
    return _affine(x, centred, mean(centred**2), eps, scale, bias)


def batch_norm(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, training: Any, momentum: Any = 0.1, eps: Any = 1e-5
) -> Tensor:
    """Each channel of `[batch, *space, channels]`, normalised by the batch if `training`, or by `mean` and `variance`.

    Training moves those two Variables a share `momentum` of the way to the batch's mean and unbiased variance. Make
    them with `trainable=False`. `scale` and `bias` may be None.
    """
    x = floats(x)
    scale, bias, mean, variance = _per_channel(x, "batch_norm", scale=scale, bias=bias, mean=mean, variance=variance)
    wide = widened(x)
    undecided = isinstance(training, Tensor) and thread.log.tracing
    if not undecided and not training:
        return _affine(x, wide - mean, widened(as_tensor(variance)), eps, scale, bias)
    if not all(isinstance(state, Variable) and state.shape == x.shape[-1:] for state in (mean, variance)):
        raise TypeError(
            f"in training, batch_norm updates mean and variance, so each must be an ad.Variable of shape {x.shape[-1:]}"
        )
    checked = check(momentum, lambda momentum: (momentum >= 0) & (momentum <= 1), "momentum must be from 0 to 1")
    axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
    alone = type(count) is int and count < 2
    problem = f"in training, batch_norm needs more than one value for each channel, and got {x.type}"
    if alone and not undecided:
        raise ValueError(problem)

    def chosen(if_training: Tensor, otherwise: Tensor) -> Tensor:
        return ops.where(training, if_training, otherwise) if undecided else if_training

    centre = chosen(ops.mean(wide, axes), mean)
    centred = wide - centre
    spread = chosen(ops.mean(centred**2, axes), variance)
    if alone:
        spread = ops.checked(spread, ops.logical_not(training), problem)
    y = _affine(x, centred, spread, eps, scale, bias)
    for state, batch in ((mean, centre), (variance, spread * (1 if alone else count / (count - 1)))):
        state.assign(ops.stop_gradient(chosen(checked(state + momentum * (batch - state)), state)))
    return y
