"""`pad`, in all of NumPy's named modes."""

from typing import Any

import numpy as np

from autodiff.arrays.creation import linspace
from autodiff.arrays.operands import concrete
from autodiff.arrays.quantiles import median
from tape import ops
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["pad"]

_STATISTICS = {"maximum": ops.max, "minimum": ops.min, "mean": ops.mean, "median": median}
# Each mode's one option, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(("empty", "edge", "wrap"), (None, 0)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


def pad(x: Any, /, pad_width: Any, mode: str = "constant", **options: Any) -> Tensor:
    """`x` with a margin on each side of each axis: `n`, `(before, after)`, such a pair per axis, or a dict of them.

    The modes, and their options:
        "constant" (`constant_values`), "empty", "edge", "wrap", "linear_ramp" (`end_values`),
        "reflect" and "symmetric" (`reflect_type`), "maximum", "minimum", "mean" and "median" (`stat_length`).
    """
    x = as_tensor(x)
    if mode not in _OPTIONS:
        raise ValueError(f"there is no mode {mode!r}; the modes are {', '.join(_OPTIONS)}")
    name, default = _OPTIONS[mode]
    if unknown := options.keys() - {name}:
        raise ValueError(f"the mode {mode!r} takes no {' or '.join(sorted(unknown))}")
    option = options.get(name, default) if name else default
    widths = _lengths(pad_width, x.ndim)
    if mode in ("constant", "empty") and isinstance(option, int | float | complex):
        return ops.pad(x, widths, option)
    if mode in ("constant", "linear_ramp"):
        settings: Any = ops.broadcast_to(option, (x.ndim, 2))
    elif mode in _STATISTICS and option is not None:
        settings = _lengths(option, x.ndim)
    else:
        settings = [(option, option)] * x.ndim
    result = x
    for axis, (before, after) in enumerate(widths):
        if before or after:
            if mode != "constant" and x.shape[axis] == 0:
                raise ValueError(f'the empty axis {axis} can be padded only in the modes "constant" and "empty"')
            first = _margin(result, axis, before, False, mode, settings[axis][0])
            result = ops.concat([first, result, _margin(result, axis, after, True, mode, settings[axis][1])], axis)
    return ops.copy(x) if result is x else result


def _lengths(given: Any, ndim: int) -> list[tuple[int, int]]:
    """A pair of lengths for each axis."""
    if isinstance(given, dict):
        pairs = [(0, 0)] * ndim
        for axis, pair in given.items():
            (pairs[axis],) = _lengths(pair, 1)
        return pairs
    array = concrete(given)
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0):
        raise ValueError(f"lengths must be non-negative integers, not {given}")
    try:
        return list(map(tuple, np.broadcast_to(array, (ndim, 2)).tolist()))
    except ValueError:
        raise ValueError(f"expected one length, a pair, or a pair for each of {ndim} axes, and got {given}") from None


def _margin(x: Tensor, axis: int, width: int, after: bool, mode: str, option: Any) -> Tensor:
    size = x.shape[axis]
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode == "constant":
        return ops.full_like(x, option, shape=shape)
    if mode in ("wrap", "reflect", "symmetric") and size > 1:
        return _periodic(x, axis, ops.iota(width) + (size if after else -width), mode, option)
    length = 1 if mode not in _STATISTICS else size if option is None else min(option, size)
    edge = ops.slice_along(x, axis, size - length if after else 0, length)
    if mode == "linear_ramp":
        ramp = linspace(option, ops.squeeze(edge, axis), width, endpoint=False, dtype=x.dtype, axis=axis)
        return ops.flip(ramp, axis) if after else ramp
    if mode in _STATISTICS:
        edge = _STATISTICS[mode](edge, axis, keepdims=True)  # type: ignore[operator]
        edge = ops.cast(ops.round(edge) if x.type.kind in "iu" else edge, x.dtype)
    return ops.expanded(edge, shape)


def _periodic(x: Tensor, axis: int, places: Tensor, mode: str, reflect_type: Any) -> Tensor:
    """`x`, continued to places beyond its ends."""
    size = x.shape[axis]
    period = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode]
    phase = places % period
    mirrored = phase >= size
    values = ops.gather(x, [ops.where(mirrored, period - (mode == "symmetric") - phase, phase)], axis)
    if mode == "wrap" or reflect_type == "even":
        return values
    if reflect_type != "odd":
        raise ValueError(f'reflect_type must be "even" or "odd", not {reflect_type!r}')
    # Each mirror image is also turned upside down about its edge, so every period climbs by the same amount.
    first, last = (ops.slice_along(x, axis, start, 1) for start in (0, size - 1))
    spread = (places.size, *[1] * (x.ndim - 1 - axis))
    turns = ops.reshaped(places // period, spread)
    inverted = ops.where(turns < 0, 2 * first - values, 2 * last - values)
    mirrored = ops.reshaped(mirrored, spread)
    turns = turns + (mirrored & (turns < 0))
    climb = ops.where(turns == 0, 0, ops.cast(2 * turns, x.dtype) * (last - first))
    return ops.where(mirrored, inverted, values) + climb
