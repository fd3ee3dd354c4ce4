"""Activations, the softmax family and normalisation: the ops of neural networks that have no window."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape.ir import dependence
from tape.ir.attrs import LAST_AXES, LAST_AXIS, Attr
from tape.ir.schema import Draw, Schema
from tape.ir.types import (
    HALVES,
    KINDS,
    Axes,
    Type,
    as_axes,
    broadcast_shapes,
    float32,
    float64,
    promote,
    type_of,
)
from tape.ir.validation import NonNegative, need, need_integers
from tape.ops.indexing import checked_index
from tape.ops.kinds import elementwise, named, reduction
from tape.ops.reductions import reduce
from tape.ops.shapes import Flags, align_batch, batch_size, reshaped, with_batch
from tape.recorder.composite_cache import record_cached
from tape.recorder.record import apply, as_tensor, binary, unary
from tape.recorder.tensor import Tensor

__all__ = [
    "bias_add", "gelu", "gelu_slope", "log_softmax", "logsumexp", "relu", "sigmoid", "sigmoid_slope", "softmax",
    "softmax_cross_entropy", "softplus", "sparse_softmax_cross_entropy", "standardize",
]  # fmt: skip

Sample = tuple[list[Any], dict[str, Any]]


def real_floating(*types: Type) -> np.dtype:
    """The dtype in which these ops compute. Integers become float64, as in SciPy."""
    dtype = promote(*types)
    if KINDS[dtype] == "c":
        raise TypeError(f"expected real numbers, and got {dtype}. Take ad.real or ad.abs first.")
    return dtype if KINDS[dtype] == "f" else float64


def _activation(name: str) -> Schema:
    return elementwise(name, 1, real_floating, accepts="f")


RELU = elementwise("Relu", 1, accepts="buif", selects=True)
GELU, GELU_SLOPE = _activation("Gelu"), _activation("GeluSlope")

relu = named(unary(RELU), "relu", "`maximum(x, 0)`. Its gradient at 0 is 0.")
sigmoid = named(unary(_activation("Sigmoid")), "sigmoid", "`1 / (1 + exp(-x))`.")
sigmoid_slope = named(unary(_activation("SigmoidSlope")), "sigmoid_slope", "`sigmoid(x) * sigmoid(-x)`.")
softplus = named(unary(_activation("Softplus")), "softplus", "`log(1 + exp(x))`, without overflow.")
gelu = named(unary(GELU), "gelu", "`x` times the normal distribution function of `x`.")
gelu_slope = named(unary(GELU_SLOPE), "gelu_slope", "The derivative of `gelu`.")
SIGMOID_CROSS_ENTROPY = elementwise("SigmoidCrossEntropy", 2, real_floating, accepts="f")


def _bias_add_type(x: Type, bias: Type, *, channel_axis: int) -> Type:
    if not 0 <= channel_axis < x.ndim or bias.shape != (x.shape[channel_axis],):
        raise ValueError(
            f"the bias must be a vector with one element for each channel, but it is {bias} and the channels "
            f"are axis {channel_axis} of {x}. Check data_format, or use + to broadcast."
        )
    return type_of(x.shape, promote(x, bias))


def _batch_bias_add(inputs: Sequence[Tensor], batched: Flags, channel_axis: int) -> Tensor:
    x, bias = inputs
    if not batched[1]:
        return apply(BIAS_ADD, x, bias, channel_axis=channel_axis + 1)
    after = x.ndim - batched[0] - channel_axis - 1
    x, bias = align_batch([x, reshaped(bias, bias.shape + (1,) * after)], batched)
    return x + bias


def _sample_bias_add(draw: Draw) -> Sample:
    shape = draw.shape(min_rank=2)
    axis = draw.choice([len(shape) - 1, 1])
    return [draw.array(*shape), draw.array(shape[axis])], {"channel_axis": axis}


BIAS_ADD = Schema(
    "BiasAdd",
    _bias_add_type,
    arity=2,
    operands=lambda x, bias: [promote(x, bias)] * 2,
    linear=True,
    depends=lambda op: [tuple(range(op.type.ndim)), (op.attrs["channel_axis"],)],
    batch=_batch_bias_add,
    attrs={"channel_axis": Attr("axis", LAST_AXIS)},
    sample=_sample_bias_add,
)


@functools.cache
def _bias_adder(axis: int) -> Callable[[Any, Any], Tensor]:
    return binary(BIAS_ADD, channel_axis=axis)


def bias_add(x: Any, b: Any, data_format: str = "NHWC") -> Tensor:
    """`x` plus one bias per channel. The channels are the last axis in "NHWC", and the second in "NCHW"."""
    x = as_tensor(x)
    if data_format in ("NHWC", "NWC", "NDHWC"):
        return _bias_adder(x._value.type.ndim - 1)(x, b)
    if data_format in ("NCHW", "NCW", "NCDHW"):
        return _bias_adder(1)(x, b)
    raise ValueError(f'data_format must be "NHWC" (channels last) or "NCHW" (channels second), not {data_format!r}')


def _normalising(name: str) -> Schema:
    """An op that keeps its input's shape, and couples the elements along its attr `axes`."""

    def batch(inputs: Sequence[Tensor], batched: Flags, axes: tuple[int, ...]) -> Tensor:
        return apply(schema, *inputs, axes=tuple(axis + 1 for axis in axes))

    def sample(draw: Draw) -> Sample:
        shape = draw.shape(min_rank=1)
        return [draw.array(*shape)], {"axes": draw.choice([(len(shape) - 1,), (0,), tuple(range(len(shape)))])}

    schema = Schema(
        name,
        lambda x, *, axes: type_of(x.shape, real_floating(x)),
        arity=1,
        operands=lambda x: [real_floating(x)],
        depends=dependence.along_axes,
        batch=batch,
        attrs={"axes": Attr("axis", LAST_AXES, many=True, unordered=True)},
        sample=sample,
        complex=False,
    )
    return schema


SOFTMAX, LOG_SOFTMAX = _normalising("Softmax"), _normalising("LogSoftmax")
LOG_SUM_EXP = reduction("LogSumExp", real_floating, complex=False)


def _along(schema: Schema, x: Tensor, axis: Axes) -> Tensor:
    def record(x: Tensor) -> Tensor:
        return apply(schema, x, axes=as_axes(axis, x.ndim))

    return record_cached((schema, x._value.type, axis), (x,), record, x) if type(axis) is int else record(x)


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to one along the axis. A row that is all `-inf` gives zeros."""
    return _along(SOFTMAX, as_tensor(x), axis)


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, accurate where the probability rounds to 0 or 1."""
    return _along(LOG_SOFTMAX, as_tensor(x), axis)


def logsumexp(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow. An element that is `-inf` has gradient 0, even if all are."""
    return reduce(LOG_SUM_EXP, x, axis, keepdims)


def _cross_entropy_type(logits: Type, labels: Type) -> Type:
    if not logits.ndim or logits.shape[-1:] != labels.shape[-1:]:
        raise ValueError(
            f"logits and labels need the same classes on their last axis, and are {logits} and {labels}. "
            "For class numbers, use sparse_softmax_cross_entropy."
        )
    return type_of(broadcast_shapes(logits.shape, labels.shape)[:-1], _cross_entropy_dtype(logits, labels))


def _cross_entropy_dtype(logits: Type, labels: Type) -> np.dtype:
    return real_floating(logits, labels) if labels.inexact else real_floating(logits)


def _sample_cross_entropy(draw: Draw) -> Sample:
    shape = draw.shape(min_rank=1)
    return [draw.array(*shape), draw.array(*draw.choice([shape, shape[-1:]]), low=0)], {}


CROSS_ENTROPY: Schema = Schema(
    "SoftmaxCrossEntropy",
    _cross_entropy_type,
    arity=2,
    operands=lambda logits, labels: [_cross_entropy_dtype(logits, labels)] * 2,
    batch=lambda inputs, batched: apply(CROSS_ENTROPY, *align_batch(inputs, batched)),
    depends=dependence.stacks(1),
    sample=_sample_cross_entropy,
    complex=False,
)


def softmax_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """`-sum(labels * log_softmax(logits), axis=-1)`. Labels need not sum to one, and a zero label adds nothing."""
    return apply(CROSS_ENTROPY, logits, labels)


def _sparse_type(logits: Type, labels: Type) -> Type:
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"expected one label for each row of {logits}, in shape {logits.shape[:-1]}, and got {labels}. "
            "For one-hot labels, use softmax_cross_entropy."
        )
    return type_of(labels.shape, real_floating(logits))


def _sample_sparse(draw: Draw) -> Sample:
    rows, classes = draw.shape(), draw.size(1)
    return [draw.array(*rows, classes), draw.indices(classes, *rows)], {}


def _validate_labels(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    need(inputs[0].ndim, "the logits need an axis of classes")
    need_integers(inputs[1:])


def _on_labels(name: str, infer: Callable[[Type, Type], Type]) -> Schema:
    """An op on logits, and an integer label for each row of them."""

    def batch(inputs: Sequence[Tensor], batched: Flags) -> Tensor:
        size = batch_size(inputs, batched)
        return apply(schema, *[with_batch(x, flag, size) for x, flag in zip(inputs, batched, strict=True)])

    schema = Schema(
        name,
        infer,
        arity=2,
        operands=lambda logits, labels: [real_floating(logits), labels.dtype],
        depends=dependence.stacks(1, 0),
        batch=batch,
        validate=_validate_labels,
        index_bounds=lambda inputs, _: {1: inputs[0].shape[-1]},
        sample=_sample_sparse,
        complex=False,
    )
    return schema


SPARSE_CROSS_ENTROPY = _on_labels("SparseSoftmaxCrossEntropy", _sparse_type)
SPARSE_CROSS_ENTROPY_SLOPE = _on_labels(
    "SparseSoftmaxCrossEntropySlope", lambda logits, labels: _sparse_type(logits, labels).with_shape(logits.shape)
)
_sparse = binary(SPARSE_CROSS_ENTROPY)


def sparse_softmax_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """`-log_softmax(logits)` at each row's label, an integer from 0 to the number of classes minus one."""
    logits = as_tensor(logits)
    if not logits.ndim:
        raise ValueError(f"logits need a last axis of classes, and are {logits.type}")
    return _sparse(logits, checked_index(labels, logits.shape[-1], wrap=False, what="label"))


def _statistics_dtype(x: Type) -> np.dtype:
    return float32 if x.dtype in HALVES else real_floating(x)


def _standardize_types(x: Type, eps: Type) -> tuple[Type, Type]:
    rows = (*x.shape[:-1], 1)
    if not x.ndim or broadcast_shapes(rows, eps.shape) != rows:
        raise ValueError(f"normalising needs at least one axis and a scalar eps, and got {x} and {eps}")
    return type_of(x.shape, real_floating(x)), type_of(rows, _statistics_dtype(x))


def _batch_standardize(inputs: Sequence[Tensor], batched: Flags) -> tuple[Tensor, Tensor]:
    x = with_batch(inputs[0], batched[0], batch_size(inputs, batched))
    return standardize(*align_batch([x, inputs[1]], [True, batched[1]]))


STANDARDIZE = Schema(
    "Standardize",
    _standardize_types,
    arity=2,
    operands=lambda x, eps: [_statistics_dtype(x)] * 2,
    depends=lambda op: dependence.stacks(1, min(op.inputs[1].ndim, 1))(op),
    batch=_batch_standardize,
    sample=lambda draw: ([draw.array(*draw.shape(), draw.size(1)), draw.array(low=0.1)], {}),
    complex=False,
)


def standardize(x: Any, eps: Any) -> tuple[Tensor, Tensor]:
    """`(x - mean) * factor` along the last axis, and the factor, which is `1 / sqrt(variance + eps)`."""
    return apply(STANDARDIZE, x, eps)
