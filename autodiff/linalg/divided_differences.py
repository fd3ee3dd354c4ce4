"""Divided differences of a function at every pair of some points, accurate however close the points are.

A difference quotient loses its digits as two points meet, and a quadrature of the derivative loses them as they part.
No threshold on the gap suits every function. So the quadrature is taken wherever it explains the function's two values
to within their rounding errors, since there it cannot be the worse of the two.
"""

from collections.abc import Callable
from typing import NamedTuple

from gradients.forward.jvp import push_forward
from tape import ops
from tape.ops.linalg import depth, precision
from tape.recorder.tensor import Tensor

# Lobatto's rule on [0, 1] has the nodes 0, NODE, 1 - NODE and 1, with the weights 1, 5, 5 and 1 twelfths.
NODE = (1 - 5**-0.5) / 2


class DividedDifferences(NamedTuple):
    """Tables over the pairs `(i, j)` of the points `x`."""

    first: Tensor  # f[x[i], x[j]]
    second: Tensor  # f[x[i], x[i], x[j]]
    close: Tensor  # where f[x[i], x[k], x[j]] is best taken as the mean of second[i, k] and second[j, k], for every k


def _derivatives(f: Callable[[Tensor], Tensor], points: Tensor) -> list[Tensor]:
    """The first and second. `f` gets the extra axis in front, so that what it closes over broadcasts as before."""
    points = ops.moveaxis(points, -1, 0)
    ones = [ops.ones_like(points)]
    (slopes,), (curvatures,) = push_forward(lambda x: push_forward(lambda y: [f(y)], [x], ones)[1], [points], ones)
    return [ops.moveaxis(x, 0, -1) for x in (slopes, curvatures)]


def _diagonal(table: Tensor) -> Tensor:
    """As a column."""
    return ops.sum(ops.where(depth(table) == 0, table, 0), -1, keepdims=True)


def divided_differences(f: Callable[[Tensor], Tensor], x: Tensor, values: Tensor) -> DividedDifferences:
    """The tables for an elementwise `f`, which has these `values` at the points along the last axis of `x`."""
    eps = max(precision(x.dtype), precision(values.dtype))
    x, values = x[..., None], values[..., None]
    gap, rise = x.mT - x, values.mT - values
    same = gap == 0
    divisor = ops.where(same, 1, gap)
    slopes, curvatures = _derivatives(f, x + NODE * gap)
    slope, curvature = _diagonal(slopes), _diagonal(curvatures)
    ends, inner = (slope + slope.mT) / 2, (slopes + slopes.mT) / 2
    first = (ends + 5 * inner) / 6
    second = (curvature + 5 * ((1 - NODE) * curvatures + NODE * curvatures.mT)) / 12

    size = ops.abs(values) + ops.where(ops.isfinite(slope), ops.abs(slope * x), 0)
    # A formula such as `exp(x) - 1` has rounding errors far above its value. Allow for that if `f` is nearly linear.
    straight = ops.abs(slope - slope.mT) + ops.abs(ends - inner) < eps**0.125 * ops.abs(first)
    noise = 4 * eps * (size + size.mT + ops.where(straight, 1, ops.zeros_like(size)))
    integrated = same | (ops.abs(first * gap - rise) <= noise)
    first = ops.where(integrated, first, rise / divisor)
    second = ops.where(
        same | (ops.abs((second * gap + slope) * gap - rise) <= noise), second, (first - slope) / divisor
    )

    # The same test, of the trapezoid rule from row i of `first` to row j. The rows are summed with unequal weights, so
    # that the errors of a symmetric spectrum do not cancel.
    weights = ops.sqrt(ops.cast(ops.iota(x.shape[-2]) + 2, x.dtype))
    errors = ops.where(integrated, 4 * eps * ops.abs(first), noise / ops.abs(divisor))
    row, row_slope, row_error = (ops.sum(table * weights, -1, keepdims=True) for table in (first, second, errors))
    close = ops.abs(row.mT - row - gap * (row_slope + row_slope.mT) / 2) <= row_error + row_error.mT
    return DividedDifferences(first, second, close | (ops.abs(gap) <= 16 * eps * ops.abs(x + x.mT)))
