"""The layers of `ad.nn` that slide a window over `[batch, *space, channels]`: convolution and pooling."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tape import ops
from tape.ir.types import Shape, as_shape
from tape.ops.windows import CONV, Padding, frame, span, window_counts
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

Sizes = int | Sequence[int]


def _space(x: Tensor, name: str) -> Shape:
    if x.ndim < 3:
        raise ValueError(f"{name} takes [batch, *space, channels], and got {x.type}. Add an axis with x[None].")
    return x.shape[1:-1]


def _per_axis(sizes: Any, rank: int, name: str) -> Shape:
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


def conv(x: Any, w: Any, stride: Sizes = 1, padding: Any = "SAME", dilation: Sizes = 1, groups: int = 1) -> Tensor:
    """Slide the kernel `w`, which is `[*window, in // groups, out]`, over `x`, which is `[batch, *space, in]`.

    The kernel is not flipped. `padding` is "SAME" or "VALID" as in TensorFlow, a number of zeros for every
    side, or a number or a `(before, after)` pair for each spatial axis.
    """
    x, w = as_tensor(x), as_tensor(w)
    space = _space(x, "conv")
    if w.ndim != x.ndim:
        raise ValueError(f"the kernel for {x.type} is [*window, in, out], with {x.ndim} axes, but it is {w.type}")
    if operator.index(groups) < 1:
        raise ValueError(f"groups must be at least 1, not {groups}")
    stride, dilation = _per_axis(stride, len(space), "stride"), _per_axis(dilation, len(space), "dilation")
    padding = _padding(padding, space, list(map(span, w.shape, dilation)), stride)
    return apply(
        CONV, x, w, spread=(1,) * len(space), padding=padding, dilation=dilation, stride=stride, groups=int(groups)
    )


def _pooling(x: Tensor, window: Any, stride: Any, padding: Any, name: str) -> tuple[Shape, Shape, Padding]:
    space = _space(x, name)
    window = _per_axis(window, len(space), "window")
    stride = window if stride is None else _per_axis(stride, len(space), "stride")
    padding, ones = _padding(padding, space, window, stride), (1,) * len(space)
    if any(max(pair) >= size for pair, size in zip(padding, window, strict=True)):
        raise ValueError(f"the padding {padding} must be smaller than the window {window}, or a window holds nothing")
    window_counts(space, window, ones, padding, ones, stride)
    return window, stride, padding


def _windows(x: Tensor, window: Shape, stride: Shape, padding: Padding, fill: Any) -> tuple[Tensor, range]:
    """`x` with each spatial axis split in two, and the axes that run within a window."""
    if any(map(any, padding)):
        x = ops.pad(x, [*padding, (0, 0)], ops.constant(fill, x.dtype))
    for axis, (size, step) in enumerate(zip(window, stride, strict=True)):
        x = frame(x, 2 * axis + 1, size, step)
    return x, range(2, x.ndim - 1, 2)


def max_pool(x: Any, window: Sizes, stride: Sizes | None = None, padding: Any = "VALID") -> Tensor:
    """The largest element of each window. The stride defaults to the window. Ties share the gradient evenly."""
    x = as_tensor(x)
    lowest = -np.inf if x.type.inexact else False if x.type.kind == "b" else np.iinfo(x.dtype).min
    return ops.max(*_windows(x, *_pooling(x, window, stride, padding, "max_pool"), lowest))


def avg_pool(x: Any, window: Sizes, stride: Sizes | None = None, padding: Any = "VALID") -> Tensor:
    """The mean of each window, in which padding does not count. The stride defaults to the window."""
    x = as_tensor(x)
    geometry = _pooling(x, window, stride, padding, "avg_pool")
    means = ops.mean(*_windows(x, *geometry, 0))
    if not any(map(any, geometry[2])):
        return means
    return means / ops.mean(*_windows(ops.ones_like(means, shape=(1, *x.shape[1:-1], 1)), *geometry, 0))
