"""Reading images between their pixels: `resize` and `grid_sample`, with channels last."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from autodiff.nn.elementwise import floats
from autodiff.nn.sliding import Sizes, per_axis, spatial_shape
from autodiff.parameters import widened
from tape import ops
from tape.errors import TraceError
from tape.ir.types import int64, promote
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

_ALIASES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _one_of(name: str, value: Any, *options: str) -> str:
    if (value := _ALIASES.get(value, value)) not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel, whose slope at a distance of 1 is `a`."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@functools.lru_cache(64)
def _taps(old: int, new: int, method: str, align_corners: bool, antialias: bool) -> tuple[np.ndarray, Any]:
    """For each tap and each new pixel, the old pixel that it reads and its weight. A lone tap has no weights."""
    pixels = np.arange(new)
    if method.startswith("nearest"):
        return ((2 * pixels + (method == "nearest-exact")) * old // (2 * new))[None], None
    ratio = (old - 1) / max(new - 1, 1) if align_corners else old / new
    centres = pixels * ratio if align_corners else (pixels + 0.5) * ratio - 0.5
    stretch = max(ratio, 1) if antialias else 1
    reach = stretch * (1 if method == "linear" else 2)
    places = np.floor(centres - reach).astype(int64) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    distance = np.abs(places - centres) / stretch
    weights = np.maximum(1 - distance, 0) if method == "linear" else _cubic(distance, -0.5 if antialias else -0.75)
    if antialias:  # what lies outside is left out. Otherwise the edge is repeated.
        weights = weights * ((places >= 0) & (places < old))
    places = np.where(weights == 0, np.rint(centres).astype(int64), places)  # so that `0 * nan` spreads no further
    return places.clip(0, old - 1), weights / weights.sum(0)


@cached_composite
def _resampled(x: Tensor, places: Tensor, weights: Tensor, axis: int) -> Tensor:
    taps = ops.gather(x, [places], axis)
    return ops.sum(taps * ops.reshaped(weights, weights.shape + (1,) * (x.ndim - 1 - axis)), axis)


def resize(
    x: Any, size: Sizes, method: str = "linear", *, align_corners: bool = False, antialias: bool = False
) -> Tensor:
    """`x`, which is `[batch, *space, channels]`, with the spatial shape `size`.

    Args:
        method: "linear", "cubic", "nearest-exact", which takes the pixel under each new pixel's centre, or
            "nearest", which takes that under its first corner.
        align_corners: the centres of the corner pixels stay in place, and not the image's edges.
        antialias: when shrinking, average over all the pixels that a new one covers.
    """
    method = _one_of("method", method, "linear", "cubic", "nearest", "nearest-exact")
    if method.startswith("nearest") and (align_corners or antialias):
        raise ValueError('align_corners and antialias need the method "linear" or "cubic"')
    given = as_tensor(x) if method.startswith("nearest") else floats(x)
    space = spatial_shape(given, "resize")
    size = per_axis(size, len(space), "size")
    if any(type(old) is not int for old in space):
        raise TraceError("resize needs the spatial sizes of its input. Give them in the TensorSpec.")
    if 0 in space:
        raise ValueError(f"resize needs at least one pixel, and got {given.type}")
    x = widened(given)
    # The last axis has the shortest rows to copy, so it is done while the image is smallest.
    for axis in sorted(range(1, x.ndim - 1), key=lambda a: (1, -a) if size[a - 1] > space[a - 1] else (0, a)):
        if size[axis - 1] != space[axis - 1]:
            places, weights = _taps(space[axis - 1], size[axis - 1], method, bool(align_corners), bool(antialias))
            if weights is None:
                x = ops.gather(x, [as_tensor(places[0])], axis)
            else:
                x = _resampled(x, as_tensor(places), as_tensor(weights.astype(x.dtype)), axis)
    return ops.copy(x) if x is given else ops.cast(x, given.dtype)


def _pixel_coordinates(grid: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """Coordinates in pixels, from -1 to `size`: any further, and only zeros would be read."""
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    place = grid * ((high - low) / 2) + (size - 1) / 2
    if padding == "zeros":
        return ops.clip(place, -1, size)
    if padding == "reflection" and high > low:
        place = high - ops.abs((place - low) % (2 * (high - low)) - (high - low))
    return ops.clip(place, 0, size - 1)


@cached_composite
def grid_sample(
    x: Any, grid: Any, method: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Tensor:
    """`x`, which is `[batch, *space, channels]`, read at the points of `grid`, which is `[batch, ..., len(space)]`.

    Coordinates run from -1 to 1 across the image, and the last spatial axis comes first: `(x, y)` in two dimensions.
    The result is `[batch, ..., channels]`, and is differentiable in both arguments.

    Args:
        method: "linear" or "nearest".
        padding: what lies outside: "zeros", the "border", or the image's "reflection".
        align_corners: -1 and 1 are the centres of the corner pixels, and not the image's edges.
    """
    method = _one_of("method", method, "linear", "nearest")
    padding = _one_of("padding", padding, "zeros", "border", "reflection")
    x, grid = floats(x), floats(grid)
    space = spatial_shape(x, "grid_sample")
    if grid.ndim < 2 or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(space)) or 0 in space:
        raise ValueError(
            f"grid_sample takes x [batch, *space, channels] with at least one pixel and grid [batch, ..., "
            f"{len(space)}], and got {x.type} and {grid.type}"
        )
    # With a margin of zeros, every pixel that can be read exists, and nothing needs a mask.
    image, dtype, points = ops.pad(x, [*[(1, 2)] * len(space), (0, 0)]), promote(x.type, grid.type), grid.shape[:-1]
    rows, grid = ops.reshaped(image, (math.prod(image.shape[:-1]), x.shape[-1])), widened(grid)
    strides = [math.prod(image.shape[axis + 2 : -1]) for axis in range(-1, len(space))]
    first = ops.reshaped(ops.iota(points[0]) * strides[0] + sum(strides[1:]), points[:1] + (1,) * (len(points) - 1))
    shares = []
    for axis, size in enumerate(space):
        along = ops.reshaped(ops.slice_along(grid, len(points), len(space) - 1 - axis, 1), points)
        place = _pixel_coordinates(along, size, padding, align_corners)
        pixel = ops.stop_gradient(ops.floor(place) if method == "linear" else ops.round(place))
        first = first + ops.clip(ops.cast(pixel, int64), -1, size) * strides[axis + 1]  # NaN casts to anything
        fraction = ops.expand_dims(place - pixel, -1)
        shares.append([(1 - fraction, 0), (fraction, strides[axis + 1])])
    if method == "nearest":
        return ops.cast(ops.gather(rows, [first]), dtype)
    terms = []
    for corner in itertools.product(*shares):
        factors, steps = zip(*corner, strict=True)
        terms.append(ops.gather(rows, [first + sum(steps)]) * functools.reduce(operator.mul, factors))
    return ops.cast(functools.reduce(operator.add, terms), dtype)
