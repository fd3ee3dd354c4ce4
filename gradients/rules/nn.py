import math

from gradients.registry import Op, register_gradient
from gradients.rules.reductions import kept
from gradients.rules.slopes import promoted, slope
from tape import ops
from tape.ir.types import HALVES, Axes
from tape.ops.nn import SPARSE_CROSS_ENTROPY_SLOPE
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

Pair = tuple[Tensor, Tensor]

# y * (1 - y) is zero once y rounds to 1, long before the derivative underflows.
slope("Sigmoid", lambda x, y: ops.sigmoid_slope(x))
slope("SigmoidSlope", lambda x, y: -y * ops.tanh(0.5 * x))
slope("Softplus", lambda x, y: ops.sigmoid(x))
slope("Gelu", lambda x, y: ops.gelu_slope(x))


@register_gradient("GeluSlope")
def gelu_slope(op: Op, grad: Tensor) -> Tensor:
    square = ops.clip(op.inputs[0], -40, 40) ** 2  # beyond, the result is zero but the square may overflow
    return grad * ((2 - square) * ops.exp(-0.5 * square) / math.sqrt(2 * math.pi))


@register_gradient("SigmoidCrossEntropy")
def sigmoid_cross_entropy(op: Op, grad: Tensor) -> Pair:
    # sigmoid(x) - y would round to zero where the label is 1 and the logit is large.
    x, y = promoted(op)
    by_label = -ops.where(ops.isinf(x) & (op.outputs[0] == 0), 0, x)  # that loss is zero by convention
    return grad * ((1 - y) * ops.sigmoid(x) - y * ops.sigmoid(-x)), grad * by_label


@register_gradient("Relu")
def relu(op: Op, grad: Tensor) -> Tensor:
    return ops.where(op.outputs[0] <= 0, 0, grad)


@register_gradient("BiasAdd")
def bias_add(op: Op, grad: Tensor) -> Pair:
    others = tuple(axis for axis in range(grad.ndim) if axis != op.attrs["channel_axis"])
    return grad, ops.sum(grad, axis=others)


def _balanced(x: Tensor, p: Tensor, axis: Axes) -> Tensor:
    """`x - p * sum(x)`, which sums to zero when `p` is a distribution.

    Doing it twice changes nothing in exact arithmetic. In floats, the first pass leaves only rounding error at
    a `p` near 1, and the second replaces that by minus the sum of the other elements, which is accurate.
    """
    for _ in range(2):
        x = x - p * ops.sum(x, axis, keepdims=True)
    return x


@register_gradient("Softmax")
def softmax(op: Op, grad: Tensor) -> Tensor:
    (p,) = op.outputs
    return _balanced(p * grad, p, op.attrs["axes"])


@register_gradient("LogSoftmax")
def log_softmax(op: Op, grad: Tensor) -> Tensor:
    # A result that was rounded to half precision is too rough to take the exponential of.
    (x,), (y,), axes = op.inputs, op.outputs, op.attrs["axes"]
    return _balanced(grad, ops.softmax(x, axes) if y.dtype in HALVES else ops.exp(y), axes)


@register_gradient("LogSumExp")
def logsumexp(op: Op, grad: Tensor) -> Tensor:
    # exp(x - y) would inherit the rounding error of a large y.
    return kept(op, grad) * ops.softmax(op.inputs[0], op.attrs["axes"])


@register_gradient("SoftmaxCrossEntropy")
def cross_entropy(op: Op, grad: Tensor) -> Pair:
    (logits, labels), grad = op.inputs, ops.expand_dims(grad, -1)
    to_logits = -grad * _balanced(ops.cast(labels, grad.dtype), ops.softmax(logits), -1)
    to_labels = ops.expanded(-grad * ops.log_softmax(logits), to_logits.shape)
    return to_logits, to_labels


@register_gradient("SparseSoftmaxCrossEntropy")
def sparse_cross_entropy(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    return ops.expand_dims(grad, -1) * apply(SPARSE_CROSS_ENTROPY_SLOPE, *op.inputs), None


@register_gradient("SparseSoftmaxCrossEntropySlope")
def sparse_cross_entropy_slope(op: Op, grad: Tensor) -> tuple[Tensor, None]:
    p = ops.softmax(op.inputs[0])
    return _balanced(p * grad, p, -1), None


@register_gradient("Standardize")
def standardize(op: Op, grad: Tensor, factor_grad: Tensor) -> Pair:
    y, factor = op.outputs
    along = ops.mean(grad * y, -1, keepdims=True)
    if op.arrived[1]:
        along = along + factor_grad * factor / y.shape[-1]
    to_x = factor * (grad - ops.mean(grad, -1, keepdims=True) - y * along)
    return to_x, -0.5 * y.shape[-1] * along * factor * factor
