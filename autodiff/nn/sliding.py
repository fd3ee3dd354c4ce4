"""The layers of `ad.nn` that slide a window over `[batch, *space, channels]`: convolution and pooling."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tape import ops
from tape.ir.types import Shape, as_shape
from tape.ops.windows import CONV, Padding, frame, span, transposed_conv, window_counts
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

Sizes = int | Sequence[int]


def spatial_shape(x: Tensor, name: str) -> Shape:
    if x.ndim < 3:
        raise ValueError(f"{name} takes [batch, *space, channels], and got {x.type}. Add an axis with x[None].")
    return x.shape[1:-1]


def per_axis(sizes: Any, rank: int, name: str) -> Shape:
    result = (sizes,) * rank if type(sizes) is int else as_shape(sizes) * (1 if np.ndim(sizes) else rank)
    if len(result) != rank or min(result) < 1:
        raise ValueError(f"{name} must be a positive integer, or one for each of {rank} spatial axes, not {sizes}")
    return result


def _padding(padding: Any, space: Shape, spans: Sequence[int], stride: Shape) -> Padding:
    """How many zeros go before and after each spatial axis. With "SAME", an odd one goes after."""
    if not isinstance(padding, str):
        entries = padding if isinstance(padding, Sequence) or np.ndim(padding) else [padding] * len(space)
        pairs: Any = tuple(as_shape(entry if np.ndim(entry) else (entry, entry)) for entry in entries)
        if len(pairs) == len(space) and all(len(pair) == 2 and min(pair) >= 0 for pair in pairs):
            return pairs
    elif padding.upper() == "VALID":
        return ((0, 0),) * len(space)
    elif padding.upper() == "SAME":
        lasts = [0 if step == 1 else (size - 1) % step for size, step in zip(space, stride, strict=True)]
        totals = [max(size - 1 - last, 0) for size, last in zip(spans, lasts, strict=True)]
        return tuple([(total // 2, total - total // 2) for total in totals])
    raise ValueError(
        f'padding must be "SAME", "VALID", a count, or a count or (before, after) pair for each of the '
        f"{len(space)} spatial axes, not {padding!r}"
    )


def _geometry(
    x: Tensor, w: Tensor, stride: Sizes, dilation: Sizes, groups: int, name: str
) -> tuple[Shape, Shape, Shape]:
    """The stride and the dilation for each spatial axis, and the length that the kernel spans there."""
    rank = len(spatial_shape(x, name))
    if w.ndim != x.ndim:
        raise ValueError(f"the kernel for {x.type} is [*window, in, out], with {x.ndim} axes, but it is {w.type}")
    if operator.index(groups) < 1:
        raise ValueError(f"groups must be at least 1, not {groups}")
    dilation = per_axis(dilation, rank, "dilation")
    return per_axis(stride, rank, "stride"), dilation, tuple(map(span, w.shape, dilation))


def conv(x: Any, w: Any, stride: Sizes = 1, padding: Any = "SAME", dilation: Sizes = 1, groups: int = 1) -> Tensor:
    """Slide the kernel `w`, which is `[*window, in // groups, out]`, over `x`, which is `[batch, *space, in]`.

    The kernel is not flipped. `padding` is "SAME" or "VALID" as in TensorFlow, a number of zeros for every
    side, or a number or a `(before, after)` pair for each spatial axis.
    """
    x, w = as_tensor(x), as_tensor(w)
    stride, dilation, spans = _geometry(x, w, stride, dilation, groups, "conv")
    padding = _padding(padding, x.shape[1:-1], spans, stride)
    return apply(
        CONV, x, w, spread=(1,) * len(spans), padding=padding, dilation=dilation, stride=stride, groups=int(groups)
    )


@cached_composite
def conv_transpose(
    x: Any,
    w: Any,
    stride: Sizes = 1,
    padding: Any = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    size: Sizes | None = None,
) -> Tensor:
    """The transpose of `conv(., w, stride, padding, dilation, groups)`: from `out` channels back to `in`.

    With a stride, `conv` gives the shape of `x` for several spatial shapes, and `size` says which is meant. By default
    it is `stride` times that of `x` with "SAME" padding, and otherwise the smallest.
    """
    x, w = as_tensor(x), as_tensor(w)
    stride, dilation, spans = _geometry(x, w, stride, dilation, groups, "conv_transpose")
    if x.shape[-1] != w.shape[-1] or w.shape[-1] % groups:
        raise ValueError(
            f"conv_transpose takes conv's kernel [*window, in // groups, out], and x with `out` channels, which groups "
            f"must divide. It got {x.type} and the kernel {w.type}."
        )
    counts, ones = x.shape[1:-1], (1,) * len(spans)
    if size is not None:
        space = per_axis(size, len(spans), "size")
    elif isinstance(padding, str) and padding.upper() == "SAME":
        space = tuple(map(operator.mul, counts, stride))
    else:
        axes = zip(counts, stride, spans, _padding(padding, counts, spans, stride), strict=True)
        space = tuple([(count - 1) * step + length - sum(pair) for count, step, length, pair in axes])
    padding = _padding(padding, space, spans, stride)
    if (given := window_counts(space, w.shape[:-2], ones, padding, dilation, stride)) != counts:
        raise ValueError(f"conv turns the size {space} into {given}, so its transpose cannot take {x.type}")
    return transposed_conv(x, w, space, ones, padding, dilation, stride, int(groups))


class _Pooling(NamedTuple):
    spans: Shape
    stride: Shape
    dilation: Shape
    padding: Padding


def _pooling(x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, name: str) -> _Pooling:
    space = spatial_shape(x, name)
    window, dilation = per_axis(window, len(space), "window"), per_axis(dilation, len(space), "dilation")
    stride = window if stride is None else per_axis(stride, len(space), "stride")
    spans, ones = tuple(map(span, window, dilation)), (1,) * len(space)
    padding = _padding(padding, space, spans, stride)
    if any(max(pair) >= size for pair, size in zip(padding, spans, strict=True)):
        raise ValueError(f"the padding {padding} must be smaller than the window {spans}, or a window holds nothing")
    if ceil_mode:
        padding = tuple(map(_padded_to_fit, space, spans, stride, padding))
    window_counts(space, window, ones, padding, dilation, stride)
    return _Pooling(spans, stride, dilation, padding)


def _padded_to_fit(size: int, length: int, step: int, padding: tuple[int, int]) -> tuple[int, int]:
    """The padding for one more window, if the others leave some of the axis over and it would start in the input."""
    before, after = padding
    extra = (length - size - before - after) % step
    return before, after + extra * (size + after + extra - length < size)


def _windows(x: Tensor, pooling: _Pooling, fill: Any) -> tuple[Tensor, range]:
    """`x` with each spatial axis split in two, and the axes that run within a window."""
    if any(map(any, pooling.padding)):
        x = ops.pad(x, [*pooling.padding, (0, 0)], ops.constant(fill, x.dtype))
    for axis, (length, step, gap) in enumerate(zip(*pooling[:3], strict=True)):
        if gap == 1:
            x = frame(x, 2 * axis + 1, length, step)
        else:
            count = (x.shape[2 * axis + 1] - length) // step + 1
            taps = [ops.slice_along(x, 2 * axis + 1, start, count, step) for start in range(0, length, gap)]
            x = ops.stack(taps, 2 * axis + 2)
    return x, range(2, x.ndim - 1, 2)


@cached_composite
def max_pool(
    x: Any,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Any = "VALID",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window. The stride defaults to the window. Ties share the gradient evenly.

    `dilation` is the distance between a window's elements. With `ceil_mode`, a last window may overhang the end.
    """
    x = as_tensor(x)
    lowest = -np.inf if x.type.inexact else False if x.type.kind == "b" else np.iinfo(x.dtype).min
    return ops.max(*_windows(x, _pooling(x, window, stride, padding, dilation, ceil_mode, "max_pool"), lowest))


@cached_composite
def avg_pool(
    x: Any,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Any = "VALID",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window, in which padding does not count. The arguments are those of `max_pool`."""
    x = as_tensor(x)
    pooling = _pooling(x, window, stride, padding, dilation, ceil_mode, "avg_pool")
    means = ops.mean(*_windows(x, pooling, 0))
    if not any(map(any, pooling.padding)):
        return means
    return means / ops.mean(*_windows(ops.ones_like(means, shape=(1, *x.shape[1:-1], 1)), pooling, 0))
