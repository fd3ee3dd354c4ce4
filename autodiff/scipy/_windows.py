"""Sliding a window over an array of any rank, and extending the array beyond its edges."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tape import ops
from tape.recorder.tensor import Tensor

# The modes of `scipy.ndimage`, under the names of `numpy.pad`.
MODES = {"reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge"}
MODES |= {"wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant"}


def extended(x: Tensor, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: Any = 0) -> Tensor:
    """`x` with so many more elements before and after it along each axis."""
    if mode not in MODES:
        raise RuntimeError(f"boundary mode {mode!r} not supported")
    for axis, (before, after) in enumerate(widths):
        if not (before or after):
            continue
        if MODES[mode] == "constant":
            sides = [ops.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), fill, x.dtype) for n in (before, after)]
            x = ops.concat([sides[0], x, sides[1]], axis)
        else:
            places = np.pad(np.arange(x.shape[axis]), (before, after), MODES[mode])  # type: ignore[call-overload]
            x = ops.gather(x, [ops.asarray(places)], axis)
    return x


def slid(x: Tensor, window: Tensor) -> Tensor:
    """`y[i] = sum(x[i + k] * window[k])` wherever the window fits. The two have one rank and one dtype."""
    if not x.ndim:
        return x * window
    axis = int(np.argmax(window.shape[::-1]))
    x, window = (ops.moveaxis(each, -1 - axis, -1) for each in (x, window))
    sizes = [big - small + 1 for big, small in zip(x.shape[:-1], window.shape, strict=False)]
    rows = (
        ops.sliding_dots(x[tuple(slice(i, i + n) for i, n in zip(start, sizes, strict=True))], window[start])
        for start in np.ndindex(window.shape[:-1])
    )
    return ops.moveaxis(functools.reduce(ops.add, rows), -1, -1 - axis)
