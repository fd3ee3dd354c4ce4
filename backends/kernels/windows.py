import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from backends.registry import NUMPY, XLA, Array, Bound, barrier, binder, by_platform, kernel
from tape.ir.schema import Signature
from tape.ir.types import HALVES, Shape, float32
from tape.ops.windows import Padding, span, window_counts

MAX_SLICES = 128  # an XLA program takes a window apart slice by slice only up to this size
MAX_TERMS = 32  # up to this many products per result, a fused loop beats a matrix product
PATCH_BYTES = 1 << 22  # NumPy copies out the patches of this many bytes' worth of images at a time


def _padded(xp: Any, x: Array, margins: Sequence[tuple[int, int, int]]) -> Array:
    """`lax.pad` with zeros: how many go before, after and between the elements of each axis."""
    if not any(map(any, margins)):
        return x
    if xp is not np:
        return lax.pad(x, np.zeros((), x.dtype), margins)
    lengths = [span(size, gap + 1) if size else 0 for size, (_, _, gap) in zip(x.shape, margins, strict=True)]
    shape, inside, kept = [], [], []
    for length, (before, after, gap) in zip(lengths, margins, strict=True):
        start = max(before, 0)
        shape.append(start + length + max(after, 0))
        inside.append(slice(start, start + length, gap + 1))
        kept.append(slice(start - before, start + length + after))
    result = np.zeros(shape, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _canvas(xp: Any, x: Array, spread: Shape, padding: Padding) -> Array:
    """The image as the windows see it."""
    margins = [(*pads, gap - 1) for pads, gap in zip(padding, spread, strict=True)]
    x = _padded(xp, x, [(0, 0, 0), *margins, (0, 0, 0)])
    return x if xp is np else barrier(x)  # fused into each slice, the pad would not vectorise


def _taps(x: Array, counts: Shape, window: Shape, dilation: Shape, stride: Shape) -> list[Array]:
    """For each element of the kernel, the elements of the image that it meets."""
    corners = itertools.product(*[range(0, span(n, gap), gap) for n, gap in zip(window, dilation, strict=True)])
    ends = list(map(span, counts, stride))
    return [
        lax.slice(x, (0, *c, 0), (x.shape[0], *map(sum, zip(c, ends, strict=True)), x.shape[-1]), (1, *stride, 1))
        for c in corners
    ]


def _patches(
    xp: Any, x: Array, counts: Shape, window: Shape, *, spread: Shape, padding: Padding, dilation: Shape,
    stride: Shape, groups: int,
) -> Array:  # fmt: skip
    """For each group, a matrix with the contents of one window in each row."""
    x = _canvas(xp, x, spread, padding)
    rows, taps, channels = x.shape[0] * math.prod(counts), math.prod(window), x.shape[-1] // groups
    if xp is np:
        first, *steps, last = x.strides
        strides = (last * channels, first, *np.multiply(steps, stride), *np.multiply(steps, dilation), last)
        patches = as_strided(x, (groups, x.shape[0], *counts, *window, channels), strides, writeable=False)
    else:
        patches = xp.stack(_taps(x, counts, window, dilation, stride), -2)
        patches = patches.reshape(rows, taps, groups, channels).transpose(2, 0, 1, 3)
    return patches.reshape(groups, rows, taps * channels)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _counts(x: Array, window: Shape, attrs: dict[str, Any]) -> Shape:
    return window_counts(x.shape[1:-1], window, *[attrs[name] for name in ("spread", "padding", "dilation", "stride")])


def _conv_by_patches(xp: Any, x: Array, w: Array, **attrs: Any) -> Array:
    counts = _counts(x, w.shape[:-2], attrs)
    product = _patches(xp, x, counts, w.shape[:-2], **attrs) @ _by_group(w, attrs["groups"])
    return product.swapaxes(0, 1).reshape(x.shape[0], *counts, w.shape[-1])


def _kernel_gradient_by_patches(xp: Any, x: Array, y: Array, *, window: Shape, **attrs: Any) -> Array:
    groups = attrs["groups"]
    product = _patches(xp, x, y.shape[1:-1], window, **attrs).mT @ _by_group(y, groups)
    return product.swapaxes(0, 1).reshape(*window, x.shape[-1] // groups, y.shape[-1])


def _chunks(x: Array, counts: Shape, window: Shape) -> list[slice]:
    size = max(1, PATCH_BYTES // max(1, math.prod((*counts, *window, x.shape[-1], x.itemsize))))
    return [slice(start, start + size) for start in range(0, max(len(x), 1), size)]


@kernel("Conv", backend=NUMPY, passes=20)
def conv_on_numpy(xp: Any, x: Array, w: Array, **attrs: Any) -> Array:
    chunks = _chunks(x, _counts(x, w.shape[:-2], attrs), w.shape[:-2])
    parts = [_conv_by_patches(np, x[chunk], w, **attrs) for chunk in chunks]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@kernel("ConvBackpropFilter", backend=NUMPY, passes=20)
def kernel_gradient_on_numpy(xp: Any, x: Array, y: Array, **attrs: Any) -> Array:
    chunks = _chunks(x, y.shape[1:-1], attrs["window"])
    return sum(_kernel_gradient_by_patches(np, x[chunk], y[chunk], **attrs) for chunk in chunks)


def _conv_by_terms(xp: Any, x: Array, w: Array, **attrs: Any) -> Array:
    """One fused loop, for a first layer or a depthwise one: 100 microseconds where XLA's convolution takes 600."""
    (*window, channels, outputs), groups = w.shape, attrs["groups"]
    counts = _counts(x, tuple(window), attrs)
    x = _canvas(xp, x, attrs["spread"], attrs["padding"])
    taps = _taps(x, counts, tuple(window), attrs["dilation"], attrs["stride"])
    weights = w.reshape(len(taps), channels, outputs)
    terms = [
        xp.repeat(tap[..., channel::channels], outputs // groups, -1) * weights[index, channel]
        for index, tap in enumerate(taps)
        for channel in range(channels)
    ]
    return barrier(sum(terms[1:], terms[0]))


def _convolution(signature: Signature, taps: int, library: Bound, patches: Bound, terms: Bound | None = None) -> Bound:
    """The formulation that suits each platform. An accelerator takes half precision as it is, and a CPU widens it."""
    type_ = signature.type
    wide = float32 if type_.dtype in HALVES else type_.dtype
    # On a CPU, XLA's convolution is a plain loop unless it is in float32 and in one group.
    is_fast = wide == float32 and signature.attrs["groups"] == 1
    on_cpu = terms or (library if is_fast or taps > MAX_SLICES else patches)
    return by_platform(
        library if type_.inexact else patches,  # a GPU has no convolution of integers
        cpu=lambda x, y: on_cpu(x.astype(wide), y.astype(wide)).astype(type_.dtype),
    )


def _layout(*pairs: tuple[int, int], rank: int) -> lax.ConvDimensionNumbers:
    """XLA's description of the two operands and the result, from where each has its two other axes."""
    return lax.ConvDimensionNumbers(*[(*pair, *[a for a in range(rank) if a not in pair]) for pair in pairs])


@binder("Conv", backend=XLA, halves=True)
def conv_on_xla(xp: Any, signature: Signature) -> Bound:
    attrs, (*window, channels, _) = signature.attrs, signature.inputs[1].shape
    last, taps = len(window) + 1, math.prod(window)
    layout = _layout((0, last), (last, last - 1), (0, last), rank=last + 1)

    def library(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(
            x, w, attrs["stride"], attrs["padding"], attrs["spread"], attrs["dilation"], layout, attrs["groups"]
        )

    terms = partial(_conv_by_terms, xp, **attrs) if 0 < taps * channels <= MAX_TERMS else None
    return _convolution(signature, taps, library, partial(_conv_by_patches, xp, **attrs), terms)


@binder("ConvBackpropFilter", backend=XLA, halves=True)
def kernel_gradient_on_xla(xp: Any, signature: Signature) -> Bound:
    attrs, (image, result) = signature.attrs, signature.inputs
    window, spread, dilation, stride = (attrs[name] for name in ("window", "spread", "dilation", "stride"))
    last = len(window) + 1
    # The cotangent slides over the image, and the batch is what gets summed.
    covered = [span(window[a], dilation[a]) + span(result.shape[a + 1], stride[a]) - 1 for a in range(last - 1)]
    padding = [
        (before, covered[a] - before - span(image.shape[a + 1], spread[a]))
        for a, (before, _) in enumerate(attrs["padding"])
    ]
    layout = _layout((last, 0), (last, 0), (last - 1, last), rank=last + 1)

    def library(x: Array, y: Array) -> Array:
        groups = attrs["groups"]
        return lax.conv_general_dilated(x, y, dilation, padding, spread, stride, layout, batch_group_count=groups)

    return _convolution(signature, math.prod(window), library, partial(_kernel_gradient_by_patches, xp, **attrs))


def _along(xp: Any, x: Array, axis: int, before: int, length: int) -> Array:
    """`x` moved `before` places along an axis, and cropped or padded to this length."""
    margins = [(before, length - before - size, 0) if a == axis else (0, 0, 0) for a, size in enumerate(x.shape)]
    return _padded(xp, x, margins)


def _part(x: Array, axis: int, start: int, stop: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


@binder("Frame", passes=4)
def frame(xp: Any, signature: Signature) -> Bound:
    axis, size, stride = (signature.attrs[name] for name in ("axis", "size", "stride"))
    shape = signature.type.shape
    count, overlap = shape[axis], -(-size // stride)

    def view(x: Array) -> Array:
        strides = (*x.strides[:axis], stride * x.strides[axis], *x.strides[axis:])
        return as_strided(x, shape, strides, writeable=False)

    def join(x: Array) -> Array:
        """Cut the axis into blocks of one stride. A window is a few blocks in a row."""
        blocks = count + overlap - 1
        x = _along(xp, x, axis, 0, blocks * stride).reshape(*shape[:axis], blocks, stride, *shape[axis + 2 :])
        frames = xp.concatenate([_part(x, axis, start, start + count) for start in range(overlap)], axis + 1)
        return _part(frames, axis + 1, 0, size)

    if xp is np:
        return view
    return join if overlap <= MAX_SLICES else lambda x: xp.take(x, _places(xp, count, size, stride), axis)


def _places(xp: Any, count: int, size: int, stride: int) -> Array:
    return stride * xp.arange(count)[:, None] + xp.arange(size)


@kernel("OverlapAdd", passes=4)
def overlap_add(xp: Any, frames: Array, *, axis: int, length: int, stride: int) -> Array:
    before, (count, size), after = frames.shape[:axis], frames.shape[axis : axis + 2], frames.shape[axis + 2 :]
    overlap = -(-size // stride)
    blocks = count + overlap - 1
    if xp is not np and overlap > MAX_SLICES:
        places = (slice(None),) * axis + (_places(xp, count, size, stride),)
        return xp.zeros((*before, length, *after), frames.dtype).at[places].add(frames)
    frames = _along(xp, frames, axis + 1, 0, overlap * stride)
    parts = (_along(xp, _part(frames, axis + 1, i * stride, (i + 1) * stride), axis, i, blocks) for i in range(overlap))
    total = sum(parts, next(parts))
    return _along(xp, total.reshape(*before, blocks * stride, *after), axis, 0, length)
