"""Spline interpolation, differentiable in the image and in where it is sampled."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.ndimage

from autodiff.scipy._callbacks import doubles, values
from autodiff.scipy._windows import MODES, extended
from autodiff.scipy.ndimage._filters import correlate1d, on_images, per_axis
from tape import ops
from tape.errors import user_line
from tape.ir.types import int64
from tape.ops.implicit import solve_with
from tape.recorder.tensor import Tensor

__all__ = ["affine_transform", "map_coordinates", "rotate", "shift", "spline_filter", "spline_filter1d", "zoom"]

MARGIN = 12  # SciPy adds so many samples before it fits a spline, in the modes that have no exact boundary condition
# How each mode continues the spline's coefficients beyond the edges.
CONTINUED = {"reflect": "reflect", "grid-mirror": "reflect", "nearest": "reflect", "grid-wrap": "grid-wrap"}


def _basis(order: int, t: Any) -> list[Any]:
    """The `order + 1` B-splines that are not zero at the fraction `t` of a knot interval, by de Boor's recursion."""
    weights = [1 + 0 * t]
    for degree in range(1, order + 1):
        pairs = enumerate(zip([0, *weights], [*weights, 0], strict=True))
        weights = [((t + degree - k) * left + (k + 1 - t) * right) / degree for k, (left, right) in pairs]
    return weights


@dataclass(frozen=True)
class _Prefilter:
    """Solves for a spline's coefficients. The system is symmetric, once a mirror's edges have half the weight."""

    order: int
    axis: int
    mode: str

    def __call__(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        weights = np.ones([size if axis == self.axis else 1 for axis, size in enumerate(b.shape)])
        weights.flat[[0, -1]] = 0.5 if transposed and self.mode == "mirror" else 1
        return weights * scipy.ndimage.spline_filter1d(b / weights, self.order, self.axis, b.dtype, self.mode)


@on_images(scipy.ndimage.spline_filter1d)
def spline_filter1d(input: Any, order: int = 3, axis: int = -1, mode: str = "mirror") -> Any:
    """The coefficients of the spline through the samples along one axis."""
    if not 0 <= order <= 5:
        raise RuntimeError("spline order not supported")
    if order < 2:
        return doubles(input)
    taps, mode = _basis(order, 0.0 if order % 2 else 0.5)[: order // 2 * 2 + 1], CONTINUED.get(mode, "mirror")
    solver = _Prefilter(order, axis % input.ndim, mode)
    return solve_with(solver, [], lambda c: correlate1d(c, taps, axis, None, mode), doubles(input), user_line())


@on_images(scipy.ndimage.spline_filter)
def spline_filter(input: Any, order: int = 3, mode: str = "mirror") -> Any:
    """The coefficients of the spline through the samples."""
    return functools.reduce(lambda x, axis: spline_filter1d(x, order, axis, mode=mode), range(input.ndim), input)


def _folded(places: Tensor, size: int, mode: str) -> Tensor:
    """The sample that stands at each integer place."""
    if mode == "grid-wrap" or size == 1:
        return places % size
    if mode in ("nearest", "grid-constant"):
        return ops.clip(places, 0, size - 1)
    period = 2 * size if CONTINUED.get(mode) == "reflect" else 2 * size - 2
    places = places % period
    return ops.where(places < size, places, period - places - (period == 2 * size))


def _taps(x: Tensor, size: int, order: int, mode: str) -> tuple[Tensor, Tensor, Tensor]:
    """Along a new first axis, the samples that count at each position, their weights, and whether each is inside."""
    if mode == "wrap" and size > 1:  # the first and the last sample are at one place
        x = x - (size - 1) * ops.where(x < 0, ops.trunc(x / (size - 1)) - 1, (x > size - 1) * ops.floor(x / (size - 1)))
    elif order == 0 and mode in ("mirror", "reflect", "grid-mirror") and size > 1:  # a tie is rounded after folding
        low, length = (0, size - 1) if mode == "mirror" else (-0.5, size)
        within = (x - low) % (2 * length)
        x = low + ops.where((x > 0) & (within < size), within, length - abs(within - length))
    moved = x + (0 if order % 2 else 0.5)
    start = ops.floor(moved)
    if order == 1 and mode == "constant":  # the last sample has the slope of the only interval that it touches
        start = ops.where(x == size - 1, start - 1, start)
    places = ops.stack([ops.cast(start, int64) + (k - order // 2) for k in range(order + 1)])
    inside = (places >= 0) & (places < size) if mode == "grid-constant" else ((x >= 0) & (x <= size - 1))[None]
    return _folded(places, size, mode), ops.stack(_basis(order, moved - start)), inside


def _sampled(
    x: Tensor, positions: Any, order: int = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True
) -> Tensor:
    """The image at positions, one array for each axis, which broadcast and have one rank."""
    if mode not in MODES or not 0 <= order <= 5:
        raise RuntimeError(f"the mode {mode!r} or the spline order {order} is not supported")
    margin, table = MARGIN if prefilter and order > 1 and mode in ("nearest", "grid-constant") else 0, doubles(x)
    if prefilter and order > 1:
        table = spline_filter(extended(table, [(margin, margin)] * x.ndim, mode, cval), order, mode=mode)
    places, weights, insides = (list[Tensor]() for _ in range(3))
    for axis, (position, size) in enumerate(zip(positions, table.shape, strict=True)):
        for kept, part in zip((places, weights, insides), _taps(position + margin, size, order, mode), strict=True):
            kept.append(ops.reshaped(part, (*[1] * axis, len(part), *[1] * (x.ndim - 1 - axis), *position.shape)))
    result, inside = ops.gather(table, places), functools.reduce(ops.logical_and, insides)
    result = ops.where(inside, result, cval) if mode == "grid-constant" else result
    for axis, weight in enumerate(weights):
        result = ops.sum(result * weight, axis, keepdims=True)
    result = ops.where(inside, result, cval) if mode == "constant" else result
    return ops.cast(ops.reshaped(result, result.shape[x.ndim :]), x.dtype)


def _grid(shape: Any) -> list[Tensor]:
    return list(map(ops.asarray, np.indices(tuple(shape), float, sparse=True)))


@on_images(scipy.ndimage.map_coordinates)
def map_coordinates(
    input: Any, coordinates: Any, order: int = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True
) -> Any:
    """The image at the given coordinates, whose first axis runs over the image's axes."""
    coordinates = doubles(coordinates)
    if coordinates.ndim < 2 or len(coordinates) != input.ndim:
        raise RuntimeError("invalid shape for coordinate array")
    return _sampled(input, list(coordinates), order, mode, cval, prefilter)


@on_images(scipy.ndimage.shift)
def shift(
    input: Any, shift: Any, order: int = 3, mode: str = "constant", cval: Any = 0.0, prefilter: bool = True
) -> Any:
    """The image, moved by so many samples along each axis."""
    grid = _grid(input.shape)
    positions = [grid[axis] - by for axis, by in per_axis(tuple(range(input.ndim)), shift)]
    return _sampled(input, positions, order, mode, cval, prefilter)


@on_images(scipy.ndimage.zoom)
def zoom(
    input: Any,
    zoom: Any,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    grid_mode: bool = False,
) -> Any:
    """The image with so many times the samples. The factor only sets the shape, so it has no derivative."""
    shape = [round(input.shape[axis] * factor) for axis, factor in per_axis(tuple(range(input.ndim)), values(zoom))]
    positions = [
        (places + 0.5) * (old / new) - 0.5 if grid_mode else places * ((old - 1) / (new - 1) if new > 1 else 1)
        for places, old, new in zip(_grid(shape), input.shape, shape, strict=True)
    ]
    return _sampled(input, positions, order, mode, cval, prefilter)


@on_images(scipy.ndimage.affine_transform)
def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """The image at `matrix @ place + offset`, for each place in the result."""
    matrix, rank = doubles(matrix), input.ndim
    matrix = matrix * np.eye(rank) if matrix.shape == (rank,) else matrix
    if matrix.shape in ((rank, rank + 1), (rank + 1, rank + 1)):
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    if matrix.shape != (rank, rank):
        raise RuntimeError("affine matrix has wrong number of rows or columns")
    grid = _grid(input.shape if output_shape is None else output_shape)
    positions = [sum(map(ops.multiply, matrix[axis], grid), by) for axis, by in per_axis(tuple(range(rank)), offset)]
    return _sampled(input, positions, order, mode, cval, prefilter)


@on_images(scipy.ndimage.rotate)
def rotate(
    input: Any,
    angle: Any,
    axes: Any = (1, 0),
    reshape: bool = True,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """The image turned by an angle in degrees. Inside `jit`, a traced angle needs `reshape=False`."""
    plane, turn = sorted(np.lib.array_utils.normalize_axis_tuple(axes, input.ndim)), doubles(angle) * (math.pi / 180)
    # Whole quarter turns are exact, so that the edges stay inside.
    exact = [
        x + ops.stop_gradient(ops.where(angle % 90 == 0, ops.round(x) - x, 0)) for x in (ops.cos(turn), ops.sin(turn))
    ]
    matrix, x = ops.asarray([exact, [-exact[1], exact[0]]]), ops.moveaxis(input, plane, (-2, -1))
    old = np.array(x.shape[-2:])
    new = (abs(matrix.numpy()) @ old + 0.5).astype(int) if reshape else old
    offset = (old - 1) / 2 - matrix @ ((new - 1) / 2)
    planes = ops.reshape(x, (-1, *x.shape[-2:]))
    turned = ops.stack([affine_transform(p, matrix, offset, new, None, order, mode, cval, prefilter) for p in planes])
    return ops.moveaxis(ops.reshape(turned, (*x.shape[:-2], *new.tolist())), (-2, -1), plane)
