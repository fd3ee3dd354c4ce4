"""Piecewise polynomials in the power basis, and the cubic interpolants that are made of them."""

import math
from typing import Any

import numpy as np
import scipy.interpolate

from autodiff import arrays
from autodiff.dispatch.refusals import is_live
from autodiff.scipy import linalg
from autodiff.scipy._objects import StandIn, in_scipy, kept, on_tensors
from autodiff.scipy.interpolate._axes import against, interval, placed, samples, wide, wrapped
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = [
    "Akima1DInterpolator",
    "CubicHermiteSpline",
    "CubicSpline",
    "PPoly",
    "PchipInterpolator",
    "pchip_interpolate",
]


class PPoly(StandIn):
    """Between `x[i]` and `x[i + 1]`, the polynomial in the distance from `x[i]` whose coefficients are `c[:, i]`."""

    def __init__(self, c: Any, x: Any, extrapolate: Any = None, axis: int = 0) -> None:
        if not is_live(c, x):
            self._copy(scipy.interpolate.PPoly(kept(c), kept(x), extrapolate, axis))
            return
        c = ops.moveaxis(wide(c), (axis, axis + 1), (0, 1))
        self._set(c, samples(x, ops.zeros(c.shape[1] + 1), 0)[0], extrapolate, axis)

    @staticmethod
    def from_spline(tck: Any, extrapolate: Any = None) -> "PPoly":
        """The pieces of a B-spline. They have derivatives by the query only."""
        convert = in_scipy(
            scipy.interpolate.PPoly.from_spline, scipy.interpolate.PPoly, lambda p: PPoly(p.c, p.x, p.extrapolate)
        )
        return convert(tck, extrapolate)

    def _set(self, c: Any, x: Any, extrapolate: Any, axis: int) -> Any:
        self.c, self.x, self.axis = kept(c), kept(x), axis
        self.extrapolate = True if extrapolate is None else extrapolate
        return self

    def _copy(self, theirs: Any) -> None:
        self._set(theirs.c, theirs.x, theirs.extrapolate, theirs.axis)

    def _scipy(self) -> Any:
        return scipy.interpolate.PPoly.construct_fast(
            np.asarray(self.c), np.asarray(self.x), self.extrapolate, self.axis
        )

    def _with(self, c: Any, extrapolate: Any) -> "PPoly":
        return object.__new__(type(self))._set(c, self.x, extrapolate, self.axis)

    def _values(self, x: Tensor, extrapolate: Any) -> Tensor:
        knots, c = ops.asarray(self.x), ops.asarray(self.c)
        x = wrapped(x, knots[0], knots[-1], extrapolate)
        sign = ops.sign(ops.stop_gradient(knots[-1] - knots[0]))  # SciPy's breakpoints may decrease
        index = interval(sign * knots, sign * x, 0, len(knots) - 2)
        values = arrays.polyval(c[:, index], against(x - knots[index], c, 2)) + ops.zeros_like(c[0, index])
        outside = (x - knots[0]) * (x - knots[-1]) > 0
        return values if extrapolate else ops.where(against(outside, c, 2), math.nan, values)

    @on_tensors
    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        """The values at `x`, or those of the derivative of order `nu`."""
        if nu < 0:
            raise ValueError("Order of derivative cannot be negative")
        values = self.derivative(nu)._values(wide(x), self.extrapolate if extrapolate is None else extrapolate)
        return placed(values, x, self.axis)

    def derivative(self, nu: int = 1) -> "PPoly":
        """The derivative of order `nu`."""
        if nu < 0:
            return self.antiderivative(-nu)
        factors = np.array([math.perm(power, nu) for power in range(len(self.c) - 1, nu - 1, -1)] or [0], float)
        return self._with(self.c[: len(factors)] * factors.reshape(-1, *[1] * (self.c.ndim - 1)), self.extrapolate)

    def antiderivative(self, nu: int = 1) -> "PPoly":
        """The antiderivative of order `nu`, which is 0 at the first breakpoint."""
        if nu <= 0:
            return self.derivative(-nu)
        c = self.c / against(np.arange(len(self.c), 0.0, -1), self.c)
        widths = against(arrays.diff(self.x), c, 2)
        starts = arrays.cumulative_sum(arrays.polyval(c, widths) * widths, axis=0, include_initial=True)[:-1]
        extrapolate = False if self.extrapolate == "periodic" else self.extrapolate
        return self._with(ops.concat([c, starts[None]]), extrapolate).antiderivative(nu - 1)

    @on_tensors
    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Any:
        """The integral from `a` to `b`."""
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        primitive, limits = self.antiderivative(), wide([a, b])
        first, last = primitive._values(limits, extrapolate)
        if extrapolate != "periodic":
            return last - first
        before, after = (limits - self.x[0]) // (self.x[-1] - self.x[0])
        return last - first + (after - before) * primitive._values(wide(self.x[-1]), True)


class CubicHermiteSpline(PPoly):
    """The piecewise cubic with given values and slopes."""

    def __init__(self, x: Any, y: Any, dydx: Any, axis: int = 0, extrapolate: Any = None) -> None:
        if is_live(x, y, dydx):
            self._interpolate(x, y, axis, extrapolate, lambda h, m: ops.moveaxis(wide(dydx), axis, 0))
        else:
            self._copy(scipy.interpolate.CubicHermiteSpline(kept(x), kept(y), kept(dydx), axis, extrapolate))

    def _interpolate(self, x: Any, y: Any, axis: int, extrapolate: Any, slopes: Any) -> None:
        """`slopes` gives those at the knots, from the intervals' widths and the slopes of their chords."""
        x, y = samples(x, y, axis)
        if len(x) < 2:
            raise ValueError("`x` must contain at least 2 elements.")
        h = against(arrays.diff(x), y)
        m = arrays.diff(y, axis=0) / h
        if (d := slopes(h, m)).shape != y.shape:
            raise ValueError("The shapes of `y` and `dydx` must be identical.")
        bend = (d[:-1] + d[1:] - 2 * m) / h
        self._set(ops.stack([bend / h, (m - d[:-1]) / h - bend, d[:-1], y[:-1]]), x, extrapolate, axis % y.ndim)


def _tridiagonal(below: Tensor, diagonal: Tensor, above: Tensor, right: Tensor) -> Tensor:
    bands = ops.stack([ops.pad(above, [(1, 0)]), diagonal, ops.pad(below, [(0, 1)])])
    return linalg.solve_banded((1, 1), bands, right.reshape(len(right), -1)).reshape(right.shape)


def _end_condition(condition: Any, h: Tensor, m: Tensor, sign: int) -> tuple[Any, Any, Any]:
    """The factors of the slopes at an end and next to it, and their sum. `h` and `m` are listed from that end."""
    if isinstance(condition, str) and condition == "not-a-knot":
        if len(h) == 1:
            return 1.0, 0.0, m[0]
        return h[1], h[0] + h[1], ((3 * h[0] + 2 * h[1]) * h[1] * m[0] + h[0] ** 2 * m[1]) / (h[0] + h[1])
    order, value = (
        {"clamped": (1, 0.0), "natural": (2, 0.0)}.get(condition, (0, 0)) if isinstance(condition, str) else condition
    )
    if order not in (1, 2):
        raise ValueError(f"bc_type={condition!r} is not allowed.")
    if order == 1:
        return 1.0, 0.0, wide(value) + ops.zeros_like(m[0])
    return 2.0, 1.0, 3 * m[0] - sign * wide(value) * h[0] / 2


def _spline_slopes(h: Tensor, m: Tensor, ends: Any) -> Tensor:
    """The slopes that make the second derivative continuous."""
    widths, right = h.ravel(), 3 * (h[1:] * m[:-1] + h[:-1] * m[1:])
    first, last = _end_condition(ends[0], widths, m, 1), _end_condition(ends[1], widths[::-1], m[::-1], -1)
    if len(h) == 2 and all(isinstance(end, str) and end == "not-a-knot" for end in ends):  # a parabola
        first, last = (1.0, 1.0, 2 * m[0]), (1.0, 1.0, 2 * m[1])
    return _tridiagonal(
        arrays.hstack([widths[1:], last[1]]),
        arrays.hstack([first[0], 2 * (widths[:-1] + widths[1:]), last[0]]),
        arrays.hstack([first[1], widths[:-1]]),
        ops.concat([first[2][None], right, last[2][None]]),
    )


def _periodic_slopes(h: Tensor, m: Tensor) -> Tensor:
    """Those of the spline with flat ends, plus the common slope at the ends that makes it smooth across them."""
    flat = _spline_slopes(h, m, [(1, 0.0)] * 2)
    unit = _spline_slopes(h, ops.zeros_like(h), [(1, 1.0)] * 2)
    jump = [h[-1] * (2 * d[0] + d[1]) + h[0] * (2 * d[-1] + d[-2]) for d in (flat, unit)]
    return flat + unit * (3 * (h[-1] * m[0] + h[0] * m[-1]) - jump[0]) / jump[1]


class CubicSpline(CubicHermiteSpline):
    """The piecewise cubic through the data whose second derivative is continuous."""

    def __init__(self, x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> None:
        if not is_live(x, y, bc_type):
            self._copy(scipy.interpolate.CubicSpline(kept(x), kept(y), axis, bc_type, extrapolate))
        elif isinstance(bc_type, str) and bc_type == "periodic":
            y = wide(y)
            closes = arrays.allclose(arrays.take(y, 0, axis), arrays.take(y, -1, axis), 1e-15, 1e-15)
            y = ops.checked(y, closes, "The first and last `y` point must be identical when bc_type='periodic'.")
            self._interpolate(x, y, axis, "periodic" if extrapolate is None else extrapolate, _periodic_slopes)
        else:
            first, last = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
            self._interpolate(x, y, axis, extrapolate, lambda h, m: _spline_slopes(h, m, (first, last)))


def _monotone_end(h: Tensor, m: Tensor) -> Tensor:
    d = ((2 * h[0] + h[1]) * m[0] - h[0] * m[1]) / (h[0] + h[1])
    overshoots = (ops.sign(m[0]) != ops.sign(m[1])) & (abs(d) > 3 * abs(m[0]))
    return ops.where(ops.sign(d) != ops.sign(m[0]), 0, ops.where(overshoots, 3 * m[0], d))[None]


def _monotone_slopes(h: Tensor, m: Tensor) -> Tensor:
    if len(h) == 1:
        return ops.concat([m, m])
    before, after, turns = 2 * h[1:] + h[:-1], h[1:] + 2 * h[:-1], ops.sign(m[1:]) * ops.sign(m[:-1]) <= 0
    harmonic_mean = (before + after) / (before / m[:-1] + after / m[1:])
    return ops.concat([_monotone_end(h, m), ops.where(turns, 0, harmonic_mean), _monotone_end(h[::-1], m[::-1])])


class PchipInterpolator(CubicHermiteSpline):
    """The piecewise cubic through the data that is monotone wherever they are."""

    def __init__(self, x: Any, y: Any, axis: int = 0, extrapolate: Any = None) -> None:
        if is_live(x, y):
            self._interpolate(x, y, axis, extrapolate, _monotone_slopes)
        else:
            self._copy(scipy.interpolate.PchipInterpolator(kept(x), kept(y), axis, extrapolate))


def pchip_interpolate(xi: Any, yi: Any, x: Any, der: Any = 0, axis: int = 0) -> Any:
    """`PchipInterpolator` at `x`, or its derivatives of the orders `der`."""
    curve = PchipInterpolator(xi, yi, axis)
    return [curve(x, nu) for nu in der] if np.ndim(der) else curve(x, der)


def _akima_slopes(m: Tensor, modified: bool) -> Tensor:
    if len(m) == 1:
        return ops.concat([m, m])
    for _ in range(2):
        m = ops.concat([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
    change = abs(m[1:] - m[:-1]) + (abs(m[1:] + m[:-1]) / 2 if modified else 0)
    total = change[2:] + change[:-2]
    weighted = (change[2:] * m[1:-2] + change[:-2] * m[2:-1]) / total
    return ops.where(total > 1e-9 * ops.max(total), weighted, (m[3:] + m[:-3]) / 2)


class Akima1DInterpolator(CubicHermiteSpline):
    """The piecewise cubic through the data whose slopes follow the straighter side."""

    def __init__(self, x: Any, y: Any, axis: int = 0, *, method: str = "akima", extrapolate: Any = None) -> None:
        if is_live(x, y) and method in ("akima", "makima"):
            self._interpolate(x, y, axis, extrapolate or False, lambda h, m: _akima_slopes(m, method == "makima"))
        else:
            self._copy(scipy.interpolate.Akima1DInterpolator(x, y, axis, method=method, extrapolate=extrapolate))
