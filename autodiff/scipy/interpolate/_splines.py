"""B-splines, and the interpolants of one variable that are made of them."""

from math import nan
from typing import Any

import numpy as np
import scipy.interpolate

from autodiff import arrays
from autodiff.arrays.operands import along, inexact
from autodiff.dispatch.mirrors import stands_for, unsupported
from autodiff.dispatch.refusals import is_live, on_values
from autodiff.scipy import linalg
from autodiff.scipy._objects import StandIn, in_scipy, kept, on_tensors
from autodiff.scipy.interpolate._axes import against, interval, placed, samples, wide, wrapped
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = [
    "BSpline", "InterpolatedUnivariateSpline", "UnivariateSpline", "interp1d", "make_interp_spline", "splev", "splrep",
]  # fmt: skip


def basis(t: Any, k: int, x: Tensor, nu: int = 0) -> tuple[Tensor, Tensor]:
    """On a new last axis, the indices and the values of the `k + 1` B-splines that are not 0 at each `x`.

    It is de Boor's recurrence, whose last `nu` steps differentiate.
    """
    t = ops.asarray(t)
    start, x = interval(t, x, k, len(t) - k - 2)[..., None], x[..., None]
    values = ops.full_like(x, float(nu <= k))
    for degree in range(1, k + 1):
        left, right = t[start + np.arange(1 - degree, 1)], t[start + np.arange(1, degree + 1)]
        share = ops.where(left == right, 0, values / (right - left))
        falling, rising = (-degree, degree) if degree > k - nu else (right - x, x - left)
        edge = ops.zeros_like(x)
        values = ops.concat([share * falling, edge], -1) + ops.concat([edge, share * rising], -1)
    return start + np.arange(-k, 1), values


def _in_scipy(theirs: Any) -> Any:
    """For SciPy's functions that take or make a B-spline. Theirs has derivatives by the query only."""
    return in_scipy(theirs, scipy.interpolate.BSpline, _like)


def _like(theirs: Any) -> "BSpline":
    return BSpline(theirs.t, np.moveaxis(theirs.c, 0, theirs.axis), theirs.k, theirs.extrapolate, theirs.axis)


class BSpline(StandIn):
    """The sum of the B-splines of degree `k` on the knots `t`, weighted by `c`."""

    basis_element = staticmethod(_in_scipy(scipy.interpolate.BSpline.basis_element))
    design_matrix = staticmethod(_in_scipy(scipy.interpolate.BSpline.design_matrix))
    from_power_basis = staticmethod(_in_scipy(scipy.interpolate.BSpline.from_power_basis))

    def __init__(self, t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> None:
        t, c = kept(t), kept(c)
        # SciPy checks what it can see.
        seen = np.arange(len(t)) if is_live(t) else t, np.zeros(c.shape) if is_live(c) else c
        checked = scipy.interpolate.BSpline(*seen, k, extrapolate, axis)
        self.t, self.k, self.extrapolate, self.axis = t, checked.k, checked.extrapolate, checked.axis
        self.c = ops.moveaxis(c, axis, 0) if is_live(c) else checked.c

    @property
    def tck(self) -> tuple[Any, Any, int]:
        return self.t, self.c, self.k

    def _scipy(self) -> Any:
        t, c = np.asarray(self.t, float), np.asarray(self.c)
        return scipy.interpolate.BSpline.construct_fast(t, c, self.k, self.extrapolate, self.axis)

    def _with(self, t: Any, c: Any, k: int, extrapolate: Any) -> "BSpline":
        return BSpline(t, ops.moveaxis(c, 0, self.axis), k, extrapolate, self.axis)

    def _values(self, x: Tensor, nu: int, extrapolate: Any) -> Tensor:
        low, high = self.t[self.k], self.t[-self.k - 1]
        indices, weights = basis(self.t, self.k, wrapped(x, low, high, extrapolate), nu)
        values = ops.sum(against(weights, self.c) * ops.asarray(self.c)[indices], x.ndim)
        return values if extrapolate else ops.where(against((x < low) | (x > high), self.c), nan, values)

    @on_tensors
    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        """The values at `x`, or those of the derivative of order `nu`."""
        if nu < 0:
            raise NotImplementedError(f"Cannot do derivative order nu={nu}")
        return placed(self._values(wide(x), nu, self.extrapolate if extrapolate is None else extrapolate), x, self.axis)

    def derivative(self, nu: int = 1) -> "BSpline":
        """The derivative of order `nu`."""
        if nu <= 0:
            return self.antiderivative(-nu) if nu else self
        if nu > self.k:
            raise ValueError(f"Order of derivative (n = {nu}) must be <= order of spline (k = {self.k})")
        t, k, n = self.t, self.k, len(self.t) - self.k - 1
        c = (self.c[1:n] - self.c[: n - 1]) * k / against(t[k + 1 : -1] - t[1:n], self.c)
        return self._with(t[1:-1], c, k - 1, self.extrapolate).derivative(nu - 1)

    def antiderivative(self, nu: int = 1) -> "BSpline":
        """The antiderivative of order `nu`."""
        if nu <= 0:
            return self.derivative(-nu)
        t, k, n = self.t, self.k + 1, len(self.t) - self.k - 1
        c = arrays.cumulative_sum(self.c[:n] * against(t[k:] - t[:n], self.c) / k, axis=0, include_initial=True)
        extrapolate = False if self.extrapolate == "periodic" else self.extrapolate
        return self._with(arrays.pad(t, 1, "edge"), c, k, extrapolate).antiderivative(nu - 1)

    @on_tensors
    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Any:
        """The integral from `a` to `b`. With no extrapolation, the spline is 0 outside its knots."""
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        limits, low, high = wide([a, b]), self.t[self.k], self.t[-self.k - 1]
        inside = wrapped(limits, low, high, extrapolate) if extrapolate else ops.clip(limits, low, high)
        first, last, start, end = self.antiderivative()._values(arrays.hstack([inside, low, high]), 0, True)
        before, after = (limits - low) // (high - low)
        return last - first + ((after - before) * (end - start) if extrapolate == "periodic" else 0)


def _conditions(end: Any) -> list[tuple[int, Any]]:
    if isinstance(end, str) and end not in ("clamped", "natural", "not-a-knot"):
        raise ValueError(f"Unknown boundary condition : {end}")
    return list({"clamped": [(1, 0.0)], "natural": [(2, 0.0)]}.get(end, []) if isinstance(end, str) else end or [])


def _knots(x: Tensor, k: int, not_a_knot: bool) -> Tensor:
    if k == 0:
        return ops.concat([x, x[-1:]])
    inner, cut = (x, (k + 1) // 2) if k % 2 else ((x[1:] + x[:-1]) / 2, k // 2)
    inner = inner[cut : len(inner) - cut] if not_a_knot else x[1:-1]
    return ops.concat([arrays.repeat(x[:1], k + 1), inner, arrays.repeat(x[-1:], k + 1)])


def make_interp_spline(
    x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None, axis: int = 0, check_finite: bool = True
) -> BSpline:
    """The B-spline of degree `k` through the data."""
    given, periodic = (x, y, k, t, bc_type, axis, check_finite), isinstance(bc_type, str) and bc_type == "periodic"
    if periodic or not is_live(*given):
        return _like(unsupported(scipy.interpolate.make_interp_spline, given, {}, "bc_type='periodic'"))
    x, y = samples(x, y, axis)
    left, right = map(_conditions, (bc_type, bc_type) if bc_type is None or isinstance(bc_type, str) else bc_type)
    t = _knots(x, k, not (left or right)) if t is None else wide(t)
    if (size := len(t) - k - 1) != len(x) + len(left) + len(right):
        raise ValueError(f"these knots need {size - len(x)} derivatives at the ends, not {len(left)}+{len(right)}")
    if k:
        rows = (
            [basis(t, k, x[:1], nu) for nu, _ in left] + [basis(t, k, x)] + [basis(t, k, x[-1:], nu) for nu, _ in right]
        )
        columns, entries = (ops.concat(part) for part in zip(*rows, strict=True))
        bands = arrays.zeros((2 * k + 1, size))
        band = k + ops.iota(size)[:, None] - columns
        bands[ops.checked(band, (band >= 0) & (band <= 2 * k), "Colocation matrix is singular."), columns] = entries
        before, after = ([ops.broadcast_to(value, y[:1].shape) for _, value in end] for end in (left, right))
        y = ops.concat([*before, y, *after])
        y = linalg.solve_banded((k, k), bands, y.reshape(size, -1)).reshape(y.shape)
    return BSpline(t, ops.moveaxis(y, 0, axis), k, axis=axis)


@stands_for(scipy.interpolate.splrep)
def splrep(x: Any, y: Any, *, k: int = 3, s: Any = None) -> Any:
    """The knots, coefficients and degree of the spline through the data."""
    if s or not is_live(x, y):
        return unsupported(scipy.interpolate.splrep, (x, y), {"k": k, "s": s}, "smoothing with `s`")
    t, c, k = make_interp_spline(x, y, k).tck
    return t, ops.pad(c, [(0, k + 1)]), k


# These have no derivatives by their arguments. They only take and make our B-splines.
CONVERTING = {
    name: _in_scipy(getattr(scipy.interpolate, name))
    for name in [
        "insert", "make_lsq_spline", "make_smoothing_spline", "make_splprep", "make_splrep", "spalde", "splantider",
        "splder", "splint", "sproot",
    ]
}  # fmt: skip
_BEYOND = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}


@stands_for(scipy.interpolate.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: Any = 0) -> Any:
    """A spline at `x`, or its derivative of order `der`. `ext` says what lies beyond its knots."""
    if isinstance(tck, BSpline | scipy.interpolate.BSpline):
        if ext:
            raise ValueError(f"Extrapolation mode {ext} is not supported by BSpline.")
        return BSpline(*tck.tck)(x, der)
    t, c, k = tck
    if np.ndim(c[0]):  # a curve
        return [splev(x, (t, each, k), der, ext) for each in c]
    if not 0 <= der <= k or ext not in (0, 1, 2, 3):
        raise ValueError(f"der must be from 0 to {k} and ext from 0 to 3, not {der} and {ext}")
    x, low, high = wide(x), t[k], t[-k - 1]
    outside = (x < low) | (x > high)
    if ext == 2:
        x = ops.checked(x, ~outside, "Found x value not in the domain")
    values = BSpline(t, c, k)(ops.clip(x, low, high) if ext == 3 and not der else x, der)
    return ops.where(outside, 0, values) if ext == 1 else values


class UnivariateSpline(StandIn):
    """FITPACK's smoothing spline. It has derivatives by its data only if it interpolates them, with `s=0`."""

    def __init__(
        self,
        x: Any,
        y: Any,
        w: Any = None,
        bbox: Any = (None, None),
        k: int = 3,
        s: Any = None,
        ext: Any = 0,
        check_finite: bool = False,
    ) -> None:
        self.ext, self._fitted = _BEYOND.get(ext, ext), None
        if is_live(x, y) and s == 0 and all(edge is None for edge in bbox):
            self._tck = splrep(x, y, k=k)
        else:
            given = x, y, w, list(bbox), k, s, ext, check_finite
            self._fitted = unsupported(scipy.interpolate.UnivariateSpline, given, {}, "`bbox`, or smoothing with `s`,")
            self._tck = self._fitted._eval_args

    def _scipy(self) -> Any:
        tck = np.asarray(self._tck[0]), np.asarray(self._tck[1]), self._tck[2]
        return self._fitted or scipy.interpolate.UnivariateSpline._from_tck(tck, self.ext)

    def _with(self, spline: BSpline, ext: int) -> "UnivariateSpline":
        new = object.__new__(type(self))
        new.ext, new._fitted, new._tck = ext, None, (spline.t, kept(arrays.pad(spline.c, (0, spline.k + 1))), spline.k)
        return new

    def _spline(self) -> BSpline:
        return BSpline(*(self._fitted._eval_args if self._fitted else self._tck))

    @on_tensors
    def __call__(self, x: Any, nu: int = 0, ext: Any = None) -> Any:
        """The values at `x`, or those of the derivative of order `nu`."""
        return splev(x, self._spline().tck, nu, self.ext if ext is None else _BEYOND.get(ext, ext))

    @on_tensors
    def integral(self, a: Any, b: Any) -> Any:
        """The integral from `a` to `b`. The spline counts as 0 outside its knots."""
        return self._spline().integrate(a, b, False)

    def derivative(self, n: int = 1) -> "UnivariateSpline":
        """The derivative of order `n`."""
        return self._with(self._spline().derivative(n), 1 if self.ext == 3 else self.ext)

    def antiderivative(self, n: int = 1) -> "UnivariateSpline":
        """The antiderivative of order `n`."""
        return self._with(self._spline().antiderivative(n), self.ext)


class InterpolatedUnivariateSpline(UnivariateSpline):
    """FITPACK's spline through the data."""

    def __init__(
        self,
        x: Any,
        y: Any,
        w: Any = None,
        bbox: Any = (None, None),
        k: int = 3,
        ext: Any = 0,
        check_finite: bool = False,
    ) -> None:
        super().__init__(x, y, w, bbox, k, 0, ext, check_finite)


_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}


class interp1d(StandIn):
    """A function of one variable, from its samples."""

    def __init__(
        self,
        x: Any,
        y: Any,
        kind: Any = "linear",
        axis: int = -1,
        copy: bool = True,
        bounds_error: bool | None = None,
        fill_value: Any = nan,
        assume_sorted: bool = False,
    ) -> None:
        x, y, live = kept(x), kept(y), is_live(x, y, fill_value)
        # SciPy checks the options and the shapes, and serves the queries that need no gradient.
        seen = (np.arange(len(x)), np.zeros(y.shape)) if live else (x, y)
        self._options = {"kind": kind, "axis": axis, "bounds_error": bounds_error, "assume_sorted": assume_sorted}
        fill = nan if is_live(fill_value) else fill_value
        theirs = on_values(scipy.interpolate.interp1d, seen, self._options | {"fill_value": fill}, "interp1d", "")
        self.axis, self.bounds_error, self.fill_value = theirs.axis, theirs.bounds_error, fill_value
        self._theirs, self._kind = None if live else theirs, _DEGREES.get(kind, kind)
        order = slice(None) if assume_sorted else ops.argsort(x)
        self.x, self.y = kept(ops.asarray(x)[order]), kept(ops.asarray(y)[along(self.axis, order)])
        if not isinstance(self._kind, str):
            self._spline = make_interp_spline(self.x, ops.moveaxis(self.y, axis, 0), self._kind, check_finite=False)

    def _scipy(self) -> Any:
        options = self._options | {"fill_value": self.fill_value}
        return self._theirs or on_values(scipy.interpolate.interp1d, (self.x, self.y), options, "interp1d", "")

    def _values(self, x: Tensor, knots: Tensor, y: Tensor) -> Tensor:
        if self._kind == "linear":
            i = ops.clip(ops.searchsorted(knots, x) - 1, 0, len(knots) - 2)
            return y[i] + against((x - knots[i]) / (knots[i + 1] - knots[i]), y) * (y[i + 1] - y[i])
        if self._kind in ("nearest", "nearest-up"):
            return y[ops.searchsorted((knots[1:] + knots[:-1]) / 2, x, "left" if self._kind == "nearest" else "right")]
        if self._kind in ("previous", "next"):
            i = ops.searchsorted(knots, x) if self._kind == "next" else ops.searchsorted(knots, x, "right") - 1
            return ops.where(against((i < 0) | (i == len(y)), y), nan, y[ops.clip(i, 0, len(y) - 1)])
        return self._spline._values(wide(x), 0, True)

    @on_tensors
    def __call__(self, x: Any) -> Any:
        """The values at `x`."""
        x, knots, y = inexact(x), ops.asarray(self.x), ops.moveaxis(self.y, self.axis, 0)
        if self.bounds_error:
            x = ops.checked(
                x, ~((x < knots[0]) | (x > knots[-1])), "A value in x_new is outside the interpolation range."
            )
        values = self._values(x, knots, y)
        if not (self.bounds_error or isinstance(self.fill_value, str)):
            pair = isinstance(self.fill_value, tuple) and len(self.fill_value) == 2
            below, above = (
                ops.asarray(fill, values.dtype) for fill in (self.fill_value if pair else [self.fill_value] * 2)
            )
            values = ops.where(against(x < knots[0], y), below, ops.where(against(x > knots[-1], y), above, values))
        return placed(values, x, self.axis)
