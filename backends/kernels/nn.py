import math
from typing import Any

import numpy as np
import scipy.special
from jax import lax

from backends.kernels.reductions import FEW, LARGE, summing
from backends.kernels.shapes import SHARED, shared
from backends.registry import NUMPY, XLA, Array, Bound, barrier, bind, binder, kernel
from tape.ir.schema import Schema, Signature
from tape.ir.schema import signature as signature_of
from tape.ir.types import type_of
from tape.ops.reductions import MAX, SUM, count, kept_shape

Axes = tuple[int, ...]


@binder("Relu", halves=True)
def relu(xp: Any, signature: Signature) -> Bound:
    type_ = signature.type
    zero = np.zeros((), type_.dtype)
    if xp is np and type_.size <= SHARED:  # twice as fast as with one zero
        zero = shared(0, type_.dtype, type_.size).reshape(type_.shape)
    return lambda x: xp.maximum(x, zero)


@kernel("Sigmoid", backend=XLA)
def sigmoid(xp: Any, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))  # as in the slope, so that a program computes it once
    return xp.where(x < 0, small, 1) / (1 + small)


@binder("Sigmoid", backend=NUMPY, passes=3)
def expit(xp: Any, signature: Signature) -> Bound:
    # SciPy's is one call, but is not vectorised.
    return scipy.special.expit if signature.type.size < 512 else lambda x: 1 / (1 + np.exp(-x))


@kernel("SigmoidSlope", passes=6)
def sigmoid_slope(xp: Any, x: Array) -> Array:
    if xp is np and x.size <= 1024:  # fewer calls, though cosh is slow per element
        return xp.square(0.5 / xp.cosh(0.5 * x))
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


# A least-squares fit of `ndtr(-a) * exp(a * a / 2) / t` in `t = 1 / (1 + 0.3 * a)`, for `a` from 0 to 15.
_TAIL = (0.0357889023, -0.157515742, 0.20660033, -0.0536347232, 0.128388192, 0.100010164, 0.120731706, 0.119631156)
_FAR = 40  # from here on, the normal density is zero in float64


def _normal(xp: Any, x: Array) -> tuple[Array, Array]:
    """The normal distribution function, with its relative accuracy kept in the lower tail, and `exp(-x * x / 2)`."""
    bell = xp.exp(-0.5 * x * x)
    if xp is np and (x.dtype == np.float64 or x.size < 1024):
        return scipy.special.ndtr(x), bell
    if x.dtype == np.float64:
        return 0.5 * lax.erfc(x * -math.sqrt(0.5)), bell
    t = 1 / (1 + 0.3 * xp.abs(x))
    tail = _TAIL[0] * t
    for coefficient in _TAIL[1:]:
        tail += coefficient
        tail *= t
    tail *= bell
    return xp.abs((x > 0) - tail), bell


@kernel("Gelu", passes=20)
def gelu(xp: Any, x: Array) -> Array:
    return xp.maximum(x, -_FAR) * _normal(xp, x)[0]


@kernel("GeluSlope", passes=20)
def gelu_slope(xp: Any, x: Array) -> Array:
    below, bell = _normal(xp, x)
    return below + xp.clip(x, -_FAR, _FAR) * bell * (1 / math.sqrt(2 * math.pi))


@binder("BiasAdd")
def bias_add(xp: Any, signature: Signature) -> Bound:
    after = signature.type.ndim - signature.attrs["channel_axis"] - 1
    shape = signature.inputs[1].shape + (1,) * after
    return (lambda x, bias: x + bias.reshape(shape)) if after else xp.add


def _has_faster_form(xp: Any, x: Array, axes: Axes) -> bool:
    """NumPy's plain reductions are slow over a few elements, and XLA's over many."""
    if type(x.size) is not int or x.size < LARGE:
        return False
    return count(x.shape, axes) <= FEW if xp is np else count(x.shape, axes) > 128


def _reduced(xp: Any, schema: Schema, x: Array, axes: Axes) -> Array:
    """A reduction by that op's own kernel, which picks a formula for the shape. It broadcasts against `x`."""
    reduce = bind(signature_of(schema, (type_of(x.shape, x.dtype),), axes=axes), NUMPY if xp is np else XLA)
    return reduce(x).reshape(kept_shape(x.shape, axes) if x.ndim > 1 else ())


def _total(xp: Any, x: Array, axes: Axes) -> Array:
    """A sum that broadcasts against `x`."""
    if _has_faster_form(xp, x, axes):
        return _reduced(xp, SUM, x, axes)
    return (np.add.reduce if xp is np else xp.sum)(x, axes, keepdims=x.ndim > 1)


def _largest(xp: Any, x: Array, axes: Axes) -> Array:
    """The same for the largest element, which is never `-inf`."""
    lowest = np.finfo(x.dtype).min
    if _has_faster_form(xp, x, axes):
        return xp.maximum(_reduced(xp, MAX, x, axes), lowest)
    return (np.maximum.reduce if xp is np else xp.max)(x, axes, keepdims=x.ndim > 1, initial=lowest)


def _shifted(xp: Any, x: Array, axes: Axes) -> tuple[Array, Array]:
    """`x` less its largest element, and that element. It is finite unless it is `inf`, which then becomes 0.

    XLA's `max` may skip a NaN, but the NaN stays among the shifted elements and spoils their sum.
    """
    if xp is np:
        top = _largest(np, x, axes)
        if np.isfinite(top).all():
            return x - top, top
    else:
        x = barrier(x)  # fused with a product before it, `x - top` could be far above 0
        top = _largest(xp, x, axes)
    return xp.where(x == top, 0, x - top), top


def _log_total(xp: Any, shifted: Array, axes: Axes) -> Array:
    """`log(sum(exp(shifted)))`. The leading 1 is kept out of the sum, where it would round the rest away."""
    terms = xp.exp(shifted)
    ones = xp.floor(terms)
    return xp.log1p(_total(xp, terms - ones, axes) + (_total(xp, ones, axes) - 1))


def _is_moderate(x: np.ndarray) -> bool:
    """Whether the exponentials, their sums and their ratios are all in range with no shift, which saves ten calls."""
    sizes = np.abs(x)
    return bool(x.size) and sizes.item(sizes.argmax()) < 30


@binder("Softmax", passes=6)
def softmax(xp: Any, signature: Signature) -> Bound:
    shape, axes = signature.type.shape, signature.attrs["axes"]
    add, kept = xp is np and summing(shape, axes, signature.operands[0]), kept_shape(shape, axes)

    def function(x: Array) -> Array:
        if add and _is_moderate(x):
            terms = np.exp(x)
            return terms / add(terms).reshape(kept)
        terms = xp.exp(_shifted(xp, x, axes)[0])
        return terms / xp.maximum(_total(xp, terms, axes), 1)  # the total is under 1 only if all are zero

    return function


@kernel("LogSoftmax", passes=12)
def log_softmax(xp: Any, x: Array, *, axes: Axes) -> Array:
    shifted = _shifted(xp, x, axes)[0]
    return shifted - xp.maximum(_log_total(xp, shifted, axes), 0)


@kernel("LogSumExp", passes=10)
def logsumexp(xp: Any, x: Array, *, axes: Axes) -> Array:
    shifted, top = _shifted(xp, x, axes)
    return (top + _log_total(xp, shifted, axes)).squeeze(axes if x.ndim > 1 else ())


@kernel("SoftmaxCrossEntropy", passes=16)
def cross_entropy(xp: Any, logits: Array, labels: Array) -> Array:
    surprise = 0 - log_softmax(xp, logits, axes=(logits.ndim - 1,))
    return xp.sum(labels * xp.where((labels == 0) & (surprise == np.inf), 0, surprise), -1)


@binder("SparseSoftmaxCrossEntropy", passes=9)
def sparse_cross_entropy(xp: Any, signature: Signature) -> Bound:
    shape, (*_, classes) = signature.type.shape, signature.inputs[0].shape
    axes = (len(shape),)
    add = xp is np and summing((*shape, classes), axes, signature.operands[0])

    def function(logits: Array, labels: Array) -> Array:
        if add and _is_moderate(logits):
            terms, places = np.exp(logits, order="C"), np.arange(0, logits.size, classes).reshape(shape) + labels
            right = terms.take(places)
            terms.put(places, 0)
            return np.log1p(add(terms) / right)
        shifted = _shifted(xp, logits, axes)[0]
        picked = shifted.reshape(labels.size, classes)[xp.arange(labels.size), labels.ravel()]
        return xp.maximum(_log_total(xp, shifted, axes), 0).reshape(shape) - picked.reshape(shape)

    return function


@kernel("Standardize", passes=8)
def standardize(xp: Any, x: Array, eps: Array) -> tuple[Array, Array]:
    axes, size = (x.ndim - 1,), x.shape[-1]
    centred = x - _total(xp, x, axes) / size
    factor = 1 / xp.sqrt(_total(xp, centred * centred, axes) / size + eps)
    return centred * factor, factor.reshape(*x.shape[:-1], 1)
