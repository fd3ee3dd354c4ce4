import math
from typing import Any

import numpy as np
import scipy.special

from backends.kernels.broadcasting import along_short_axis
from backends.kernels.elementwise import twice_cosh
from backends.kernels.reductions_numpy import LARGE, SMALL, Axes, reduced, summed
from backends.kernels.shapes import SHARED, shared
from backends.passes.share_slopes import CROSS_ENTROPY_AND_SLOPE
from backends.registry import NUMPY, XLA, Array, Bound, barrier, bind, binder, kernel
from tape.ir.schema import Schema, Signature
from tape.ir.schema import signature as signature_of
from tape.ir.types import type_of
from tape.ops.reductions import MAX, SUM, count, kept_shape

MODERATE = 30  # the exponentials of numbers up to this size, and their ratios, are far inside float32's range


@kernel("Relu", halves=True)
def relu(xp: Any, x: Array) -> Array:
    shape, size = x.shape, x.size
    if xp is not np:
        return xp.maximum(x, np.zeros((), x.dtype))
    while size > SHARED:  # NumPy takes four times as long with one zero as with a long row of them
        shape, size = shape[1:], size // shape[0]
    return np.maximum(x, shared(0, x.dtype, size).reshape(shape))


@kernel("Sigmoid", backend=XLA)
def sigmoid(xp: Any, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))  # as in the slope, so that a program computes it once
    return xp.where(x < 0, small, 1) / (1 + small)


@kernel("Sigmoid", backend=NUMPY, passes=3)
def expit(xp: Any, x: Array) -> Array:
    # SciPy's is one call, but is not vectorised.
    return scipy.special.expit(x) if x.size < 512 else 1 / (1 + np.exp(-x))


@kernel("SigmoidSlope", passes=6)
def sigmoid_slope(xp: Any, x: Array) -> Array:
    if xp is np and x.size <= 256:  # fewer calls, though cosh is slow per element
        return xp.square(0.5 / xp.cosh(0.5 * x))
    if xp is np:
        total = twice_cosh(x)
        total += 2
        return np.reciprocal(total, out=total)
    small = xp.exp(-xp.abs(x))
    return small / xp.square(1 + small)


@kernel("Softplus", passes=6)
def softplus(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


@kernel("SigmoidCrossEntropy", passes=10)
def sigmoid_cross_entropy(xp: Any, logits: Array, labels: Array) -> Array:
    # Neither term cancels the other. One of weight zero is zero, even at an infinite logit.
    weight = (logits > 0) - labels
    return xp.where(xp.isinf(logits) & (weight == 0), 0, weight * logits) + xp.log1p(xp.exp(-xp.abs(logits)))


@binder("BiasAdd", any_size=True)
def bias_add(xp: Any, signature: Signature) -> Bound:
    after = (1,) * (signature.type.ndim - signature.attrs["channel_axis"] - 1)
    return (lambda x, bias: x + bias.reshape(bias.shape + after)) if after else along_short_axis("add", xp, signature)


def _is_long(x: Array, axes: Axes) -> bool:
    """Whether XLA's plain reduction would be slow."""
    return type(x.size) is int and x.size >= LARGE and count(x.shape, axes) > 128


def _on_xla(schema: Schema, x: Array, axes: Axes) -> Array:
    """A reduction by that op's own kernel, which picks a formula for the shape."""
    return bind(signature_of(schema, (type_of(x.shape, x.dtype),), axes=axes), XLA)(x)


def _kept(result: Array, x: Array, axes: Axes) -> Array:
    """A reduction's result, shaped to broadcast against `x`."""
    if len(axes) == 1:
        return result.reshape(*x.shape[: axes[0]], 1, *x.shape[axes[0] + 1 :]) if x.ndim > 1 else result
    return result.reshape(kept_shape(x.shape, axes))


def _total(xp: Any, x: Array, axes: Axes) -> Array:
    """A sum that broadcasts against `x`."""
    if xp is np and x.size >= 256:
        return _kept(summed(x, axes), x, axes)
    if xp is not np and _is_long(x, axes):
        return _kept(_on_xla(SUM, x, axes), x, axes)
    return (np.add.reduce if xp is np else xp.sum)(x, axes, keepdims=x.ndim > 1)


def _largest(xp: Any, x: Array, axes: Axes) -> Array:
    """The same for the largest element, which is never `-inf`."""
    lowest = np.finfo(x.dtype).min
    if x.size >= SMALL if xp is np else _is_long(x, axes):
        return xp.maximum(_kept(reduced(np.maximum, x, axes) if xp is np else _on_xla(MAX, x, axes), x, axes), lowest)
    return (np.maximum.reduce if xp is np else xp.max)(x, axes, keepdims=x.ndim > 1, initial=lowest)


def _greatest(x: Array) -> float:
    """NaN if there is one. On a small array this takes a fifth of the time of `max`."""
    return x.item(x.argmax()) if x.ndim and x.size else x.item() if x.size else -np.inf


def _shifted(xp: Any, x: Array, axes: Axes) -> tuple[Array, Array]:
    """`x` less its largest element, and that element. It is finite unless it is `inf`, which then becomes 0.

    XLA's `max` may skip a NaN, but the NaN stays among the shifted elements and spoils their sum.
    """
    if xp is np:
        top = _largest(np, x, axes)
        if _greatest(top) < np.inf:
            return x - top, top
    else:
        x = barrier(x)  # fused with a product before it, `x - top` could be far above 0
        top = _largest(xp, x, axes)
    return xp.where(x == top, 0, x - top), top


def _log_total(xp: Any, terms: Array, axes: Axes) -> Array:
    """`log(sum(terms))`, if the largest is 1. That is kept out of the sum, where it would round the rest away."""
    ones = xp.floor(terms)
    return xp.log1p(_total(xp, terms - ones, axes) + (_total(xp, ones, axes) - 1))


def _is_moderate(x: np.ndarray) -> bool:
    """Whether the exponentials, their sums and their ratios are all in range with no shift, which saves ten calls."""
    return bool(x.size) and x.item(x.argmax()) < MODERATE and x.item(x.argmin()) > -MODERATE


def _is_moderate_or_masked(x: np.ndarray) -> bool:
    """The same, apart from elements that are `-inf`."""
    if not x.size or not x.item(x.argmax()) < MODERATE:
        return False
    return x.item(x.argmin()) > -MODERATE or np.count_nonzero(x <= -MODERATE) == np.count_nonzero(x == -np.inf)


@kernel("Softmax", passes=6)
def softmax(xp: Any, x: Array, *, axes: Axes) -> Array:
    terms = xp.exp(x if xp is np and _is_moderate_or_masked(x) else _shifted(xp, x, axes)[0])
    terms /= xp.maximum(_total(xp, terms, axes), math.exp(-2 * MODERATE))  # the total is less only if all are zero
    return terms


@kernel("LogSoftmax", passes=12)
def log_softmax(xp: Any, x: Array, *, axes: Axes) -> Array:
    shifted = _shifted(xp, x, axes)[0]
    return shifted - xp.maximum(_log_total(xp, xp.exp(shifted), axes), 0)


@kernel("LogSumExp", passes=10)
def logsumexp(xp: Any, x: Array, *, axes: Axes) -> Array:
    shifted, top = _shifted(xp, x, axes)
    terms = xp.exp(shifted)
    # The rounding of a plain sum matters only to a result near zero.
    if xp is not np or not _greatest(-abs(result := top + np.log(_total(np, terms, axes)))) < -1:
        result = top + _log_total(xp, terms, axes)
    return result.squeeze(axes if x.ndim > 1 else ())


@kernel("SoftmaxCrossEntropy", passes=16)
def cross_entropy(xp: Any, logits: Array, labels: Array) -> Array:
    surprise = 0 - log_softmax(xp, logits, axes=(logits.ndim - 1,))
    return xp.sum(labels * xp.where((labels == 0) & (surprise == np.inf), 0, surprise), -1)


def _by_label(logits: np.ndarray, labels: Array) -> tuple[np.ndarray, Array, Array, Array]:
    """For moderate logits: the exponentials, the labels' places among them, those terms, and the others' totals."""
    terms = np.exp(logits, order="C")
    places = np.arange(0, logits.size, logits.shape[-1]).reshape(labels.shape) + labels
    right = terms.take(places)
    terms.put(places, 0)
    return terms, places, right, summed(terms, (labels.ndim,))


def _slope_by_label(terms: np.ndarray, places: Array, right: Array, wrong: Array) -> np.ndarray:
    terms.put(places, -wrong)
    terms /= (right + wrong)[..., None]
    return terms


@kernel("SparseSoftmaxCrossEntropy", passes=9)
def sparse_cross_entropy(xp: Any, logits: Array, labels: Array) -> Array:
    shape, classes, axes = labels.shape, logits.shape[-1], (labels.ndim,)
    if xp is np and _is_moderate(logits):
        *_, right, wrong = _by_label(logits, labels)
        return np.log1p(wrong / right)
    shifted = _shifted(xp, logits, axes)[0]
    picked = shifted.reshape(labels.size, classes)[xp.arange(labels.size), labels.ravel()]
    return xp.maximum(_log_total(xp, xp.exp(shifted), axes), 0).reshape(shape) - picked.reshape(shape)


@kernel("SparseSoftmaxCrossEntropySlope", passes=15)
def sparse_cross_entropy_slope(xp: Any, logits: Array, labels: Array) -> Array:
    """The probabilities less 1 at the label. There it is minus the sum of the others, which does not round to zero."""
    if xp is np and _is_moderate(logits):
        return _slope_by_label(*_by_label(logits, labels))
    axes, right = (labels.ndim,), labels[..., None] == xp.arange(logits.shape[-1])
    p = softmax(xp, logits, axes=axes)
    return xp.where(right, -_total(xp, xp.where(right, 0, p), axes), p)


@kernel(CROSS_ENTROPY_AND_SLOPE, passes=24)
def sparse_cross_entropy_and_slope(xp: Any, logits: Array, labels: Array) -> tuple[Array, Array]:
    if xp is np and _is_moderate(logits):
        terms, places, right, wrong = _by_label(logits, labels)
        return np.log1p(wrong / right), _slope_by_label(terms, places, right, wrong)
    return sparse_cross_entropy(xp, logits, labels), sparse_cross_entropy_slope(xp, logits, labels)


@kernel("Standardize", passes=8)
def standardize(xp: Any, x: Array, eps: Array) -> tuple[Array, Array]:
    axes, size = (x.ndim - 1,), x.shape[-1]
    centred = x - _total(xp, x, axes) / size
    factor = 1 / xp.sqrt(_total(xp, centred * centred, axes) / size + eps)
    centred *= factor
    return centred, factor.reshape(*x.shape[:-1], 1)
