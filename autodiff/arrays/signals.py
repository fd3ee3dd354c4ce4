"""Functions of sampled data: differences, integrals, interpolation and convolution."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from autodiff.arrays.operands import along, conjugated, inexact, pad_along
from autodiff.arrays.shapes import atleast_1d, ravel
from tape import ops
from tape.ir.types import Axes, bool_, complex128, float64, promote
from tape.ops.arithmetic import promoted
from tape.ops.sorting import lines
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["convolve", "correlate", "diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


def _neighbours(x: Tensor, axis: int, count: int = 2) -> list[Tensor]:
    """`x[:-1]` and `x[1:]` along an axis, or more such slices."""
    if x.shape[axis] == 0:
        return [x] * count
    return [ops.slice_along(x, axis, start, x.shape[axis] - count + 1) for start in range(count)]


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The differences of neighbours along an axis, taken `n` times. `prepend` and `append` extend `x` first."""
    if n < 0:
        raise ValueError(f"the order of a difference cannot be negative, and is {n}")
    x, axis = lines(x, axis)
    if n == 0:
        return ops.copy(x)
    if prepend is not None or append is not None:
        parts = [as_tensor(part) for part in (prepend, x, append) if part is not None]
        x = ops.concat([p if p.ndim else ops.expanded(p, ops.kept_shape(x.shape, (axis,))) for p in parts], axis)
    for _ in range(n):
        left, right = _neighbours(x, axis)
        x = right != left if x.dtype == bool_ else right - left
    return x


def ediff1d(x: Any, /, to_end: Any = None, to_begin: Any = None) -> Tensor:
    """The differences of neighbours in the flattened tensor, between `to_begin` and `to_end`."""
    steps = diff(ravel(x))
    return ops.concat([ops.asarray(part, steps.dtype) for part in (to_begin, steps, to_end) if part is not None], None)


def _steps(coordinates: Any, x: Tensor, axis: int) -> Tensor:
    """The distances between a vector of coordinates, shaped to lie along an axis of `x`."""
    coordinates = as_tensor(coordinates)
    if coordinates.shape != (x.shape[axis],):
        raise ValueError(f"the coordinates {coordinates.type} do not match axis {axis} of {x.type}")
    steps = diff(inexact(coordinates))
    return ops.reshaped(steps, (steps.size, *[1] * (x.ndim - 1 - axis)))


def gradient(f: Any, /, *spacing: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    """Finite differences of samples along each axis: central inside, and one-sided at the edges.

    Each spacing is a distance, or a vector of coordinates. For derivatives of functions, use `ad.grad`.
    """
    f = inexact(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)  # type: ignore[arg-type]
    if len(spacing) <= 1 and not any(as_tensor(s).ndim for s in spacing):
        spacing = (spacing or (1.0,)) * len(axes)
    if len(spacing) != len(axes):
        raise TypeError(f"gradient got {len(spacing)} spacings for {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}")
    results = tuple(_slopes(f, a, step, edge_order) for a, step in zip(axes, spacing, strict=True))
    return results[0] if len(results) == 1 else results


def _slopes(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    """The slopes of the parabolas through each three neighbours."""
    if f.shape[axis] <= edge_order:
        raise ValueError(f"a gradient of edge_order {edge_order} needs more than {f.shape[axis]} samples")
    first, last = along(axis, slice(1)), along(axis, slice(-1, None))
    if as_tensor(spacing).ndim:
        steps = _steps(spacing, f, axis)
        chords = diff(f, axis=axis) / steps
        (left, right), (before, after) = _neighbours(chords, axis), _neighbours(steps, 0)
        inside = (left * after + right * before) / (before + after)
    else:
        chords, (left, _, right) = diff(f, axis=axis) / spacing, _neighbours(f, axis, 3)
        inside = (right - left) / (2 * spacing)
    start, end = chords[first], chords[last]
    if edge_order == 2:  # a chord's slope is the mean of the parabola's at its two ends
        start, end = 2 * start - inside[first], 2 * end - inside[last]
    return ops.cast(ops.concat([start, inside, end], axis), f.dtype)


def trapezoid(y: Any, /, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral of samples by the trapezoidal rule, at the coordinates `x` or the spacing `dx`."""
    y, axis = lines(y, axis)
    if x is not None:
        x = as_tensor(x)
        dx = ops.expand_dims(diff(x), range(1, y.ndim - axis)) if x.ndim == 1 else diff(x, axis=axis - y.ndim)
    left, right = _neighbours(y, axis)
    return ops.sum(dx * (left + right) / 2.0, axis - y.ndim)


def unwrap(p: Any, /, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Tensor:
    """Phases with whole periods added, so that no neighbours are more than `discont` or half a period apart."""
    p, axis = lines(promoted(promote, p, period)[0], axis)
    steps, half = diff(p, axis=axis), period / 2 if p.type.inexact else period // 2
    wrapped = (steps + half) % period - half
    if p.type.inexact or period % 2 == 0:
        wrapped = ops.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = ops.where(ops.abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    return p + pad_along(ops.cumsum(jumps, axis, p.dtype), axis, p.shape[axis] - steps.shape[axis], 0)


def interp(x: Any, /, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """The piecewise linear function through the points `(xp, fp)`, at `x`. Differentiable in all three.

    `xp` must not fall. At a knot the slope is that of the next piece, and at the last that of the one before.
    """
    x, xp, fp = ops.asarray(x, float64), ops.asarray(xp, float64), as_tensor(fp)
    fp = ops.cast(fp, complex128 if fp.type.kind == "c" else float64)
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ValueError(f"xp and fp must be vectors of the same nonzero length, not {xp.type} and {fp.type}")
    if period is not None:
        if not isinstance(period, Tensor) and period == 0:
            raise ValueError("the period cannot be zero")
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = ops.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp, fp = ops.concat([xp[-1:] - period, xp, xp[:1] + period]), ops.concat([fp[-1:], fp, fp[:1]])
    knot = ops.maximum(ops.searchsorted(xp, x, "right") - 1, 0)
    widths = diff(xp)
    slopes = ops.where(widths == 0, 0, diff(fp) / widths)
    slopes = ops.concat([slopes, slopes[-1:]]) if xp.size != 1 else ops.zeros_like(fp)
    slope, base, offset = ops.gather(slopes, [knot]), ops.gather(fp, [knot]), x - ops.gather(xp, [knot])
    result = ops.where((offset == 0) & ~ops.isfinite(slope), base, base + slope * offset)
    result = ops.where(x < xp[0], fp[0] if left is None else left, result)
    return ops.where(x > xp[-1], fp[-1] if right is None else right, result)


def _slide(long: Tensor, short: Tensor, mode: str) -> Tensor:
    """The dot products of `short` with the windows of `long`."""
    reach = short.size - 1
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'mode must be "full", "same" or "valid", not {mode!r}')
    before = short.size // 2
    if mode != "valid":
        long = ops.pad(long, [(reach, reach) if mode == "full" else (before, reach - before)])
    return ops.sliding_dots(long, short)


def _signals(*given: Any) -> list[Tensor]:
    signals = promoted(promote, *map(atleast_1d, given))
    if any(x.ndim != 1 or x.size == 0 for x in signals):
        raise ValueError(f"expected vectors that are not empty, and got {' and '.join(str(x.type) for x in signals)}")
    return signals


def convolve(a: Any, v: Any, /, mode: str = "full") -> Tensor:
    """The convolution of two vectors: wherever they overlap, at the longer one's length ("same"), or "valid"."""
    a, v = _signals(a, v)
    return _slide(a, ops.flip(v), mode) if a.size >= v.size else _slide(v, ops.flip(a), mode)


def correlate(a: Any, v: Any, /, mode: str = "valid") -> Tensor:
    """The cross-correlation `sum(a[n + k] * conj(v[n]))` of two vectors, in the modes of `convolve`."""
    a, v = _signals(a, v)
    v = conjugated(v)
    return _slide(a, v, mode) if a.size >= v.size else ops.flip(_slide(v, a, mode))
