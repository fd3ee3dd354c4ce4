"""Ways to compute a convolution, or its gradient in the kernel, from simpler ops. `convolution.py` chooses one.

A tap is one position within the window. See `tape.ops.windows` for the layout of the arrays.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from backends.kernels.products import product_of_any_size
from backends.kernels.windows import MAX_SLICES, framed, padded, strided
from backends.registry import Array, apart, barrier
from tape.ir.types import Shape
from tape.ops.windows import Padding, span

SHORT_RUN = 24  # NumPy takes longer to start copying a run of this many elements than to copy them
MAX_RUN, MAX_TAPS = 36, 64  # the pixels that one fused loop adds up, and the taps for which it writes such sums


class Geometry(NamedTuple):
    """A convolution's attrs, and its window."""

    window: Shape
    spread: Shape
    padding: Padding
    dilation: Shape
    stride: Shape
    groups: int

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def spans(self) -> Shape:
        return tuple(map(span, self.window, self.dilation))

    def counts(self, x: Array) -> Shape:
        """The spatial shape of the result."""
        axes = zip(x.shape[1:-1], *self[:-1], strict=True)
        return tuple(
            [((n - 1) * gap + sum(pads) - (size - 1) * hole) // step + 1 for n, size, gap, pads, hole, step in axes]
        )

    def corners(self) -> list[Shape]:
        """Where each tap is, from the start of its window."""
        return list(itertools.product(*map(range, [0] * len(self.window), self.spans, self.dilation)))


Formula = Callable[..., Array]  # from `xp`, the op's two operands and `geometry`


def canvas(xp: Any, x: Array, geometry: Geometry) -> Array:
    """The image as the windows see it, with zeros around and between its elements."""
    margins = [(*pads, gap - 1) for pads, gap in zip(geometry.padding, geometry.spread, strict=True)]
    x = padded(xp, x, [(0, 0, 0), *margins, (0, 0, 0)])
    return apart(xp, x)  # fused into each slice, the pad would not vectorise


def _tap(x: Array, corner: Shape, counts: Shape, stride: Shape) -> Array:
    """The elements of a canvas that one tap meets, on XLA."""
    ends = [start + span(count, step) for start, count, step in zip(corner, counts, stride, strict=True)]
    return lax.slice(x, (0, *corner, 0), (x.shape[0], *ends, x.shape[-1]), (1, *stride, 1))


def _windows(xp: Any, x: Array, geometry: Geometry) -> Array:
    """A canvas as `[batch, *counts, *window, channels]`. On NumPy that is a view."""
    if xp is np:
        first, *steps, last = x.strides
        counts = [
            (n - size) // step + 1 for n, size, step in zip(x.shape[1:], geometry.spans, geometry.stride, strict=False)
        ]
        strides = (first, *map(mul, steps, geometry.stride), *map(mul, steps, geometry.dilation), last)
        return strided(x, (len(x), *counts, *geometry.window, x.shape[-1]), strides)
    for axis, (size, gap, step) in enumerate(zip(geometry.spans, geometry.dilation, geometry.stride, strict=True)):
        x = framed(xp, x, axis=2 * axis + 1, size=size, stride=step)
        x = x if gap == 1 else x[(slice(None),) * (2 * axis + 2) + (slice(None, None, gap),)]
    return x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)


# As a matrix product (im2col)


def _patches(xp: Any, x: Array, geometry: Geometry) -> Array:
    """For each group, a matrix with the contents of one window in each row."""
    counts, groups, channels = geometry.counts(x), geometry.groups, x.shape[-1] // geometry.groups
    x, rows, rank = canvas(xp, x, geometry), x.shape[0] * math.prod(counts), len(counts)
    run = channels * (geometry.window[-1] if groups == geometry.dilation[-1] == 1 else 1)
    if xp is np and run < min(SHORT_RUN, counts[-1]):  # copy rows of the image instead, into the transposed matrix
        x = np.ascontiguousarray(x.transpose(-1, *range(rank + 1))).transpose(*range(1, rank + 2), 0)
        windows = _windows(np, x, geometry).reshape(len(x), *counts, *geometry.window, groups, channels)
        windows = windows.transpose(-2, *range(rank + 1, 2 * rank + 1), -1, *range(rank + 1))
        return windows.reshape(groups, geometry.taps * channels, rows).mT
    if xp is np or geometry.taps > MAX_SLICES or geometry.spans == geometry.stride:
        windows = _windows(xp, x, geometry)
    else:
        windows = xp.stack([_tap(x, corner, counts, geometry.stride) for corner in geometry.corners()], -2)
    if groups > 1:
        windows = xp.moveaxis(windows.reshape(*windows.shape[:-1], groups, channels), -2, 0)
    return windows.reshape(groups, rows, geometry.taps * channels)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _product(xp: Any, a: Array, b: Array) -> Array:
    """For one group it is no stack, for which XLA has a slower library."""
    product = partial(product_of_any_size, np) if xp is np else xp.matmul
    return product(a[0], b[0])[None] if len(a) == 1 else product(a, b)


def conv_by_patches(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    product = _product(xp, _patches(xp, x, geometry), _by_group(w, geometry.groups))
    return product.swapaxes(0, 1).reshape(x.shape[0], *geometry.counts(x), w.shape[-1])


def conv_by_shifts(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    """Multiply each pixel by all the taps, and add up shifted products (kn2row). That suits few output channels."""
    (channels, outputs), counts, x = w.shape[-2:], geometry.counts(x), canvas(xp, x, geometry)
    weights = w.reshape(geometry.taps, channels, outputs).mT.reshape(-1, channels)
    products = apart(xp, _product(xp, apart(xp, weights)[None], x.reshape(1, -1, channels).mT))
    products = products.reshape(geometry.taps, outputs, *x.shape[:-1])
    first, *others = (
        products[index, ..., *[slice(start, start + count) for start, count in zip(corner, counts, strict=True)]]
        for index, corner in enumerate(geometry.corners())
    )
    total = apart(xp, sum(others, first).reshape(-1)).reshape(outputs, len(x), *counts)
    return xp.stack(list(total), -1) if xp is np else xp.moveaxis(total, 0, -1)


def gradient_by_patches(xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    product = _product(xp, _patches(xp, x, geometry).mT, _by_group(y, geometry.groups))
    return product.swapaxes(0, 1).reshape(*geometry.window, x.shape[-1] // geometry.groups, y.shape[-1])


# Tap by tap, where each result has few terms


def conv_by_terms(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    """One fused loop on XLA, for a first layer or a depthwise one."""
    (channels, outputs), counts, x = w.shape[-2:], geometry.counts(x), canvas(xp, x, geometry)
    weights = w.reshape(geometry.taps, channels, outputs)
    taps = [_tap(x, corner, counts, geometry.stride) for corner in geometry.corners()]
    terms = [
        xp.repeat(tap[..., channel::channels], outputs // geometry.groups, -1) * weights[index, channel]
        for index, tap in enumerate(taps)
        for channel in range(channels)
    ]
    return barrier(sum(terms[1:], terms[0]))


def _depthwise_rows(x: np.ndarray, outputs: int, geometry: Geometry) -> np.ndarray:
    """`[batch, *counts[:-1], *window, counts[-1] * outputs]`, so that NumPy's inner loop is a whole row."""
    x = x if outputs == x.shape[-1] else np.repeat(x, outputs // x.shape[-1], -1)
    windows = np.moveaxis(_windows(np, canvas(np, x, geometry), geometry), len(geometry.window), -2)
    return windows.reshape(*windows.shape[:-2], windows.shape[-2] * outputs)


def depthwise_conv_on_numpy(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    counts, outputs, taps = geometry.counts(x), w.shape[-1], list(range(1, len(geometry.window) + 1))
    rows, weights = _depthwise_rows(x, outputs, geometry), np.tile(w[..., 0, :], counts[-1])
    return np.einsum(rows, [..., *taps, 0], weights, [*taps, 0], [..., 0]).reshape(len(x), *counts, outputs)


def depthwise_gradient_on_numpy(xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    rows, axes = _depthwise_rows(x, y.shape[-1], geometry), list(range(y.ndim - 1))
    flat = y.reshape(*y.shape[:-2], rows.shape[-1])
    sums = [np.einsum(rows[..., *tap, :], axes, flat, axes, axes[-1:]) for tap in np.ndindex(*geometry.window)]
    return np.add.reduce(np.reshape(sums, (*geometry.window, 1, *y.shape[-2:])), -2, y.dtype)


def depthwise_gradient_on_xla(xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    """One fused loop sums a short run of pixels for many taps, while it is cached. A product with ones ends it."""
    width, outputs, step = y.shape[-2], y.shape[-1], geometry.stride[-1]
    x = canvas(xp, xp.repeat(x, outputs // x.shape[-1], -1), geometry)
    pixels, places = x.reshape(len(x), -1, outputs), np.arange(math.prod(x.shape[1:-1])).reshape(x.shape[1:-1])
    origins = places[*[slice(0, n * gap, gap) for n, gap in zip(y.shape[1:-1], geometry.stride, strict=True)]]

    def part(taps: Array, start: int, stop: int, run: int) -> Array:
        firsts = xp.asarray(origins[..., start:stop:run].reshape(-1, 1)) + taps
        runs = y[..., start:stop, :].reshape(len(y), -1, run, 1, outputs)
        met = (pixels[:, i * step :].at[:, firsts] for i in range(run))
        first, *others = (
            at.get(mode="promise_in_bounds", wrap_negative_indices=False) * runs[:, :, i] for i, at in enumerate(met)
        )
        sums = barrier(sum(others, first)).reshape(-1, len(taps) * outputs)
        return xp.ones(len(sums), sums.dtype) @ sums

    def total(taps: Array) -> Array:
        run = _even_share(width, MAX_RUN)
        whole = width - width % run
        return part(taps, 0, whole, run) + (part(taps, whole, width, width - whole) if whole < width else 0)

    taps = [places[corner] for corner in geometry.corners()]
    turns = np.resize(taps, (-(-len(taps) // MAX_TAPS), _even_share(len(taps), MAX_TAPS)))
    sums = total(turns[0]) if len(turns) == 1 else lax.map(total, turns)
    return sums.reshape(-1, outputs)[: len(taps)].reshape(*geometry.window, 1, outputs)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts that hold `count` things, with no more than `most` in each."""
    return -(-count // -(-count // most))


# From other convolutions


def by_groups(formula: Formula, xp: Any, x: Array, other: Array, geometry: Geometry) -> Array:
    """Each group on its own."""
    pairs = zip(xp.split(x, geometry.groups, -1), xp.split(other, geometry.groups, -1), strict=True)
    return xp.concatenate([formula(xp, *pair, geometry._replace(groups=1)) for pair in pairs], -1)


def conv_by_phases(conv: Formula, xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    """A transposed convolution, with a stride of 1, that does not multiply the zeros between the image's elements.

    The results at one position modulo the spread all meet the image with the same few taps. So they are a plain
    convolution with those, and all such phases are computed as extra output channels and then interleaved.
    """
    spread, groups, rank, (channels, outputs) = geometry.spread, geometry.groups, x.ndim - 2, w.shape[-2:]
    window = tuple(-(-size // gap) for size, gap in zip(geometry.spans, spread, strict=True))
    margins, padding, lengths, crops = [], [], [], []
    for a, count in enumerate(geometry.counts(x)):
        gap, before = spread[a], geometry.padding[a][0]
        first, last = -(before // gap), -((before + 1 - count) // gap)  # the plain windows that are needed
        margins.append((0, window[a] * gap - geometry.spans[a], geometry.dilation[a] - 1))
        padding.append((-first, last + window[a] - x.shape[a + 1]))
        lengths.append((last - first + 1) * gap)
        crops.append(slice(start := gap - 1 - before % gap, start + count))
    w = padded(xp, w, [*margins, (0, 0, 0), (0, 0, 0)])
    w = w.reshape(*itertools.chain(*zip(window, spread, strict=True)), channels, groups, outputs // groups)
    phases = tuple(range(1, 2 * rank, 2))
    w = xp.flip(w, phases).transpose(*range(0, 2 * rank + 1, 2), 2 * rank + 1, *phases, 2 * rank + 2)
    ones = (1,) * rank
    plain = Geometry(window, ones, tuple(padding), ones, ones, groups)
    y = conv(xp, x, w.reshape(*window, channels, math.prod(spread) * outputs), plain)
    y = y.reshape(*y.shape[:-1], groups, *spread, outputs // groups)
    y = y.transpose(0, *itertools.chain(*[(a + 1, a + rank + 2) for a in range(rank)]), rank + 1, 2 * rank + 2)
    return y.reshape(x.shape[0], *lengths, outputs)[:, *crops]


def gradient_by_symmetry(gradient: Formula, xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    """Slide the image over the cotangent and not the reverse. That turns a spread, which is costly, into a stride."""
    window, spread, padding, dilation, stride, groups = geometry
    padding = tuple(
        (size - 1 - before, span(x.shape[a + 1], spread[a]) + before - span(y.shape[a + 1], stride[a]))
        for a, (size, (before, _)) in enumerate(zip(geometry.spans, padding, strict=True))
    )
    w = gradient(xp, y, x, Geometry(window, stride, padding, dilation, spread, groups))
    channels, outputs = x.shape[-1] // groups, y.shape[-1]
    w = xp.flip(w, tuple(range(len(window)))).reshape(*window, outputs // groups, groups, channels)
    return w.swapaxes(-1, -3).reshape(*window, channels, outputs)
