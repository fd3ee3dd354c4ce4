"""Cross-entropies, and one-hot labels."""

import operator
from typing import Any, Literal

from autodiff.nn.elementwise import floats
from autodiff.parameters import check
from tape import ops
from tape.ir.types import as_dtype, broadcast_shapes, float32
from tape.ops.nn import SIGMOID_CROSS_ENTROPY, SPARSE_CROSS_ENTROPY
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

Reduction = Literal["none", "sum", "mean"]


def one_hot(labels: Any, classes: int, dtype: Any = float32) -> Tensor:
    """A new last axis of `classes` zeros, with a one at each label. A label outside that range raises IndexError."""
    if (classes := operator.index(classes)) < 0:
        raise ValueError(f"classes cannot be negative, and is {classes}")
    return _indicators(ops.checked_index(labels, classes, wrap=False, what="label"), classes, dtype)


@cached_composite
def _indicators(labels: Tensor, classes: int, dtype: Any) -> Tensor:
    return ops.cast(ops.expand_dims(labels, -1) == ops.iota(classes), as_dtype(dtype))


def _is_off(smoothing: Any) -> bool:
    return type(smoothing) in (int, float) and smoothing == 0


def _smoothed(own: Tensor, uniform: Any, smoothing: Any) -> Tensor:
    checked = check(smoothing, lambda share: (share >= 0) & (share <= 1), "label_smoothing must be from 0 to 1")
    return checked((1 - smoothing) * own + smoothing * uniform)


def _class_weights(weights: Any, logits: Tensor) -> Tensor:
    weights = as_tensor(weights)
    if weights.shape != logits.shape[-1:]:
        raise ValueError(
            f"weights needs one element for each class of the {logits.type} logits, and is {weights.type}. To weight "
            "examples, multiply the losses."
        )
    return ops.cast(weights, logits.dtype)


@cached_composite
def _reduced(losses: Tensor, reduction: str, shares: Tensor | None = None, kept: Tensor | None = None) -> Tensor:
    """In a mean, each loss that is kept counts for its share, which is already one of its factors."""
    if kept is not None:
        losses, shares = ops.where(kept, losses, 0), kept if shares is None else ops.where(kept, shares, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return ops.sum(losses)
    if reduction != "mean":
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}')
    return ops.mean(losses) if shares is None else ops.mean(losses) / ops.mean(ops.cast(shares, losses.dtype))


def sparse_softmax_cross_entropy(
    logits: Any,
    labels: Any,
    weights: Any = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: Any = 0.0,
    reduction: Reduction = "none",
) -> Tensor:
    """`-log_softmax(logits)` at each row's label, an integer from 0 to the number of classes minus one.

    Args:
        weights: a factor for each class.
        ignore_index: a label whose rows have no loss and no gradient.
        label_smoothing: the share of each label that is spread evenly over all classes.
        reduction: "none" gives a loss for each row. "mean" divides their sum by the weights of the rows that count.
    """
    if weights is None and ignore_index is None and _is_off(label_smoothing):
        return _reduced(ops.sparse_softmax_cross_entropy(logits, labels), reduction)
    logits, labels, kept, shares = floats(logits), as_tensor(labels), None, None
    if not logits.ndim:
        raise ValueError(f"logits need a last axis of classes, and are {logits.type}")
    if ignore_index is not None:
        kept = labels != ignore_index
        labels = ops.where(kept, labels, 0)
    labels = ops.checked_index(labels, logits.shape[-1], wrap=False, what="label")
    losses = plain = apply(SPARSE_CROSS_ENTROPY, logits, labels)
    if weights is not None:
        weights = _class_weights(weights, logits)
        losses = plain * (shares := ops.gather(weights, [labels]))
    if not _is_off(label_smoothing):
        uniform = _mean_over_classes(logits, labels, plain, weights)
        losses = ops.cast(_smoothed(losses, uniform, label_smoothing), plain.dtype)
    return _reduced(losses, reduction, shares, kept)


@cached_composite
def _mean_over_classes(logits: Tensor, labels: Tensor, losses: Tensor, weights: Tensor | None) -> Tensor:
    """Each class's loss is the label's, plus the difference between their logits."""
    top = losses + ops.reshaped(ops.picked(logits, ops.expand_dims(labels, -1), labels.ndim), labels.shape)
    if weights is None:
        return top - ops.mean(logits, -1)
    return top * ops.mean(weights) - logits @ (weights / logits.shape[-1])


def softmax_cross_entropy(
    logits: Any, labels: Any, weights: Any = None, *, label_smoothing: Any = 0.0, reduction: Reduction = "none"
) -> Tensor:
    """`-sum(weights * labels * log_softmax(logits), axis=-1)`. Labels need not sum to one, and a zero adds nothing.

    `weights` has a factor for each class. `label_smoothing` mixes that share of the uniform distribution into the
    labels. `reduction` is "none" for a loss for each row, or their "sum" or "mean".
    """
    if weights is not None or not _is_off(label_smoothing):
        logits = floats(logits)
        labels = _float_labels(labels, logits)
        if not _is_off(label_smoothing):
            labels = _smoothed(labels, 1 / logits.shape[-1], label_smoothing)
        if weights is not None:
            labels = labels * _class_weights(weights, logits)
    return _reduced(ops.softmax_cross_entropy(logits, labels), reduction)


def _float_labels(labels: Any, logits: Tensor) -> Tensor:
    labels = as_tensor(labels)
    return labels if labels.type.inexact else ops.cast(labels, logits.dtype)


def sigmoid_cross_entropy(
    logits: Any,
    labels: Any,
    weights: Any = None,
    *,
    pos_weight: Any = None,
    label_smoothing: Any = 0.0,
    reduction: Reduction = "none",
) -> Tensor:
    """`-labels * log(p) - (1 - labels) * log(1 - p)` with `p = sigmoid(logits)`, element by element.

    `weights` multiplies that and `pos_weight` its first term; both broadcast to the logits. `label_smoothing` moves
    each label that share of the way to 0.5. `reduction` is "none" for a loss for each logit, or their "sum" or "mean".
    """
    logits = floats(logits)

    def fitted(x: Tensor, what: str) -> Tensor:
        if logits.shape != x.shape and broadcast_shapes(logits.shape, x.shape) != logits.shape:
            raise ValueError(f"expected one {what} for each of the {logits.type} logits, and got {x.type}")
        return x

    labels = fitted(_float_labels(labels, logits), "label")
    if not _is_off(label_smoothing):
        labels = _smoothed(labels, 0.5, label_smoothing)
    if pos_weight is None:
        losses = apply(SIGMOID_CROSS_ENTROPY, logits, labels)
    else:
        positive = labels * fitted(ops.asarray(pos_weight, logits.dtype), "pos_weight")
        total = positive + (1 - labels)  # the two terms are then a cross-entropy again
        losses = total * apply(SIGMOID_CROSS_ENTROPY, logits, positive / ops.where(total == 0, 1, total))
    if weights is not None:
        losses = losses * fitted(ops.asarray(weights, losses.dtype), "weight")
    return _reduced(losses, reduction)
