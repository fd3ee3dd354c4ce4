"""Interpolation on rectangular grids, as a product of B-splines along each axis."""

from math import nan, prod
from typing import Any

import numpy as np
import scipy.interpolate

from autodiff import arrays
from autodiff.dispatch.mirrors import stands_for, unsupported
from autodiff.dispatch.refusals import is_live, on_values, refusal
from autodiff.scipy._objects import StandIn, kept, on_tensors
from autodiff.scipy.interpolate._axes import against, samples, wide
from autodiff.scipy.interpolate._splines import basis, make_interp_spline
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = ["RectBivariateSpline", "RegularGridInterpolator", "interpn"]

_DEGREES = {
    "linear": 1,
    "slinear": 1,
    "slinear_legacy": 1,
    "cubic": 3,
    "cubic_legacy": 3,
    "quintic": 5,
    "quintic_legacy": 5,
}


def _fitted(grid: Any, values: Any, degrees: Any) -> tuple[list[Any], Any]:
    """The knots along each axis, and the coefficients of the product of splines through the values."""
    knots = []
    for axis, (x, k) in enumerate(zip(grid, degrees, strict=True)):
        if k == 1:
            knots.append(arrays.pad(x, 1, "edge"))
        else:
            spline = make_interp_spline(x, values, k, axis=axis)
            knots.append(spline.t)
            values = ops.moveaxis(spline.c, 0, axis)
    return knots, values


def _evaluated(knots: Any, c: Any, degrees: Any, coordinates: Any, orders: Any) -> Tensor:
    count, indices, weights = len(knots), [], []
    for axis, along_axis in enumerate(zip(knots, degrees, coordinates, orders, strict=True)):
        index, weight = basis(*along_axis)
        shape = index.shape[:-1] + tuple(index.shape[-1] if other == axis else 1 for other in range(count))
        indices.append(index.reshape(shape))
        weights.append(weight.reshape(shape))
    terms = against(prod(weights), c, count) * ops.asarray(c)[tuple(indices)]
    return ops.sum(terms, tuple(range(coordinates[0].ndim, coordinates[0].ndim + count)))


class RegularGridInterpolator(StandIn):
    """A function of several variables, from its values on a grid."""

    def __init__(
        self,
        points: Any,
        values: Any,
        method: str = "linear",
        bounds_error: bool = True,
        fill_value: Any = nan,
        *,
        solver: Any = None,
        solver_args: Any = None,
    ) -> None:
        grid, values, self._theirs = [kept(x) for x in points], kept(values), None
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value
        if not is_live(grid, values, fill_value):
            given, options = (
                (grid, values, method, bounds_error, fill_value),
                {"solver": solver, "solver_args": solver_args},
            )
            self._theirs = on_values(scipy.interpolate.RegularGridInterpolator, given, options, "", "")
        if [x.shape for x in grid] != [(size,) for size in values.shape[: len(grid)]]:
            raise ValueError(
                f"values of the shape {values.shape} do not fit axes of the shapes {[x.shape for x in grid]}"
            )
        for axis, x in enumerate(map(ops.asarray, grid)):
            order = ops.where(x[0] > x[-1], ops.flip(ops.iota(len(x))), ops.iota(len(x)))
            x, problem = x[order], f"The points in dimension {axis} must be strictly ascending or descending"
            grid[axis], values = (
                kept(ops.checked(x, ops.all(x[1:] > x[:-1]), problem)),
                arrays.take(values, order, axis),
            )
        self.grid, self.values = tuple(grid), kept(values)

    def _scipy(self) -> Any:
        given = self.grid, self.values, self.method, self.bounds_error, self.fill_value
        return self._theirs or on_values(
            scipy.interpolate.RegularGridInterpolator, given, {}, "RegularGridInterpolator", ""
        )

    @on_tensors
    def __call__(self, xi: Any, method: str | None = None, *, nu: Any = None) -> Any:
        """The values at points, whose coordinates are on the last axis of `xi`, or in a tuple."""
        method, count = method or self.method, len(self.grid)
        if isinstance(xi, tuple) and len(xi) > 1:
            xi = ops.stack(arrays.broadcast_arrays(*map(wide, xi)), -1)
        elif (xi := wide(xi[0] if isinstance(xi, tuple) else xi)).ndim == 1:
            xi = xi.reshape(-1, count)
        if xi.shape[-1:] != (count,):
            raise ValueError(f"The points have the shape {xi.shape}, and this interpolator has dimension {count}")
        low, high = (ops.asarray([x[end] for x in self.grid]) for end in (0, -1))
        outside = ops.any((xi < low) | (xi > high), -1)
        if self.bounds_error:
            xi = ops.checked(xi, (xi >= low) & (xi <= high), "One of the requested xi is out of bounds")
        values = self._values(list(ops.moveaxis(xi, -1, 0)), method, nu)
        if not self.bounds_error and self.fill_value is not None:
            values = ops.where(against(outside, self.values, count), self.fill_value, values)
        return ops.where(against(ops.any(ops.isnan(xi), -1), self.values, count), nan, values)

    def _values(self, coordinates: list[Tensor], method: str, nu: Any) -> Tensor:
        if method == "nearest":
            middles = [(x[1:] + x[:-1]) / 2 for x in self.grid]
            return ops.asarray(self.values)[tuple(map(ops.searchsorted, middles, coordinates))]
        if method not in _DEGREES:
            raise refusal("RegularGridInterpolator", f"method={method!r} is not supported with Tensors.")
        degrees = [_DEGREES[method]] * len(self.grid)
        if any(len(x) < 2 for x in self.grid):
            raise refusal("RegularGridInterpolator", "an axis of one point is not supported with Tensors.")
        orders = [0] * len(degrees) if nu is None else nu
        return _evaluated(*_fitted(self.grid, self.values, degrees), degrees, coordinates, orders)


@stands_for(scipy.interpolate.interpn)
def interpn(
    points: Any, values: Any, xi: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = nan
) -> Any:
    """`RegularGridInterpolator` at `xi`."""
    given = points, values, xi, method, bounds_error, fill_value
    if not is_live(*given) or method not in (*_DEGREES, "nearest"):
        return unsupported(scipy.interpolate.interpn, given, {}, f"method={method!r}")
    return RegularGridInterpolator(points, values, method, bounds_error, fill_value)(xi)


class RectBivariateSpline(StandIn):
    """FITPACK's spline on a grid of two axes. It has derivatives by its data only if it interpolates them."""

    def __init__(
        self, x: Any, y: Any, z: Any, bbox: Any = (None,) * 4, kx: int = 3, ky: int = 3, s: Any = 0, **options: Any
    ) -> None:
        self.degrees, self._theirs = (kx, ky), None
        if is_live(x, y, z) and s == 0 and all(edge is None for edge in bbox):
            grid = samples(x, z, 0)[0], samples(y, z, 1)[0]
            self._knots, self._c = _fitted(grid, kept(z), self.degrees)
        else:
            given, what = (x, y, z, list(bbox), kx, ky, s), "`bbox`, or smoothing with `s`,"
            self._theirs = unsupported(scipy.interpolate.RectBivariateSpline, given, options, what)
            *self._knots, c = self._theirs.tck
            self._c = c.reshape(len(self._knots[0]) - kx - 1, -1)

    def _scipy(self) -> Any:
        tck = *map(np.asarray, self._knots), np.ravel(self._c), *self.degrees
        return self._theirs or scipy.interpolate.BivariateSpline._from_tck(tck)

    @on_tensors
    def __call__(self, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Any:
        """The values, or a partial derivative, on the grid that `x` and `y` span, or else at their pairs."""
        x, y = (wide(x).reshape(-1, 1), wide(y).ravel()) if grid else (wide(x), wide(y))
        inside = [ops.clip(z, t[0], t[-1]) for z, t in zip(arrays.broadcast_arrays(x, y), self._knots, strict=True)]
        return _evaluated(self._knots, self._c, self.degrees, inside, (dx, dy))

    def ev(self, xi: Any, yi: Any, dx: int = 0, dy: int = 0) -> Any:
        """The values, or a partial derivative, at pairs of coordinates."""
        return self(xi, yi, dx, dy, grid=False)
