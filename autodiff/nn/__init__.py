"""The layers and losses of neural networks, as functions."""

from autodiff.nn.elementwise import dropout, elu, fake_quant, gelu, leaky_relu, log_sigmoid, silu
from autodiff.nn.losses import one_hot, sigmoid_cross_entropy, softmax_cross_entropy, sparse_softmax_cross_entropy
from autodiff.nn.multihead import KeyValueCache, attention
from autodiff.nn.normalisation import batch_norm, group_norm, layer_norm, rms_norm
from autodiff.nn.resampling import grid_sample, resize
from autodiff.nn.sliding import avg_pool, conv, conv_transpose, max_pool
from tape.ops import bias_add, log_softmax, relu, sigmoid, softmax, softplus

__all__ = [
    "KeyValueCache", "attention", "avg_pool", "batch_norm", "bias_add", "conv", "conv_transpose", "dropout", "elu",
    "fake_quant", "gelu", "grid_sample", "group_norm", "layer_norm", "leaky_relu", "log_sigmoid", "log_softmax",
    "max_pool", "one_hot", "relu", "resize", "rms_norm", "sigmoid", "sigmoid_cross_entropy", "silu", "softmax",
    "softmax_cross_entropy", "softplus", "sparse_softmax_cross_entropy",
]  # fmt: skip

KeyValueCache.__module__ = __name__  # the name that a pickle gives it
