"""autodiff's names, each mapped to PyTorch's best built-in. Names that PyTorch shares fall through to it."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def __getattr__(name):
    # Cached as a global, so that a timed call pays what `torch.sin` would.
    value = globals()[name] = getattr(torch, name)
    return value


permute_dims, max, min = torch.permute, torch.amax, torch.amin


def roll(x, shift, axis):
    return torch.roll(x, shift, axis)


def flip(x, axis):
    return torch.flip(x, (axis,))


def sort(x, axis=-1):
    return torch.sort(x, dim=axis, stable=True).values


def var(x, axis):
    return torch.var(x, axis, correction=0)


def take(x, indices, axis):
    return torch.index_select(x, axis, indices)


def _conv(x, w, stride=1, padding="SAME", dilation=1, groups=1):
    """With a stride, "SAME" gives the same shapes as autodiff's, but may place the zeros differently."""
    margins = [dilation * (size // 2) * (padding == "SAME") for size in w.shape[:-2]]
    if x.ndim == 3:
        return F.conv1d(x.mT, w.permute(2, 1, 0), None, stride, margins, dilation, groups).mT
    # Permuting NHWC gives a channels-last view, which is the faster layout for both convolution and pooling.
    w = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return F.conv2d(x.permute(0, 3, 1, 2), w, None, stride, margins, dilation, groups).permute(0, 2, 3, 1)


def _pooling(function):
    return lambda x, window, stride=None: function(x.permute(0, 3, 1, 2), window, stride).permute(0, 2, 3, 1)


def _cross_entropy(logits, labels):
    if logits.ndim == 2:
        return F.cross_entropy(logits, labels, reduction="none")
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)


nn = SimpleNamespace(
    attention=lambda q, k, v, causal=False: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    avg_pool=_pooling(F.avg_pool2d),
    bias_add=torch.add,
    conv=_conv,
    gelu=F.gelu,
    layer_norm=lambda x, scale, bias: F.layer_norm(x, x.shape[-1:], scale, bias),
    log_sigmoid=F.logsigmoid,
    log_softmax=lambda x, axis=-1: torch.log_softmax(x, axis),
    max_pool=_pooling(F.max_pool2d),
    relu=torch.relu,
    sigmoid=torch.sigmoid,
    sigmoid_cross_entropy=lambda logits, labels: F.binary_cross_entropy_with_logits(logits, labels, reduction="none"),
    softmax=lambda x, axis=-1: torch.softmax(x, axis),
    softplus=F.softplus,
    sparse_softmax_cross_entropy=_cross_entropy,
)
special = SimpleNamespace(**vars(torch.special))
