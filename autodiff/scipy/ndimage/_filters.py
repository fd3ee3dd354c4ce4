"""Linear filters, differentiable in the image, the weights, `sigma` and `cval`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.lib.array_utils import normalize_axis_tuple

from autodiff.dispatch.mirrors import stands_for
from autodiff.linalg import vector_norm
from autodiff.scipy._callbacks import Function, floats, setting, values
from autodiff.scipy._windows import extended, slid
from tape import ops
from tape.errors import TraceError
from tape.recorder.tensor import Tensor

__all__ = [
    "center_of_mass", "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "gaussian_gradient_magnitude", "gaussian_laplace", "laplace", "prewitt", "sobel", "uniform_filter",
    "uniform_filter1d",
]  # fmt: skip


def on_images(theirs: Function) -> Callable[[Function], Function]:
    """`stands_for`, where SciPy's own function serves an integer image, whose result it rounds at every stage."""

    def decorate(ours: Function) -> Function:
        @functools.wraps(ours)
        def function(input: Any, *args: Any, **kwargs: Any) -> Any:
            if (image := ops.asarray(input)).type.inexact:
                return ours(image, *args, **kwargs)
            named = inspect.signature(ours).bind(image, *args, **kwargs).arguments
            given = {key: setting(x, f"{theirs.__name__} of integers", key) for key, x in named.items()}
            return ops.asarray(theirs(**given.pop("options", {}), **given))

        return stands_for(theirs)(function)

    return decorate


def _axes(x: Tensor, axes: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim)


def per_axis(axes: tuple[int, ...], *arguments: Any) -> Iterator[Any]:
    """Each axis with its own entry of each argument, which is one for all or a sequence."""
    columns = [x if isinstance(x, list | tuple) or np.ndim(x) else [x] * len(axes) for x in arguments]
    if any(len(column) != len(axes) for column in columns):
        raise RuntimeError("sequence argument must have length equal to input rank")
    return zip(axes, *columns, strict=True)


def _filtered(x: Tensor, weights: Any, axes: Any, mode: str, cval: Any, origin: Any, flipped: bool) -> Tensor:
    weights, axes, shape, widths = ops.asarray(weights), _axes(x, axes), [1] * x.ndim, [(0, 0)] * x.ndim
    if weights.ndim != len(axes) or not weights.size:
        raise RuntimeError("filter weights array has incorrect shape.")
    for axis, size, shift in per_axis(tuple(sorted(axes)), weights.shape, origin):
        before = size // 2 + shift
        if not 0 <= before < size:
            raise ValueError("Invalid origin; origin must satisfy -(size // 2) <= origin <= (size - 1) // 2")
        shape[axis], widths[axis] = size, (before, size - 1 - before)[:: -1 if flipped else 1]
    dtype = np.result_type(x.dtype, 1j) if weights.type.kind == "c" else x.dtype
    window = ops.reshape(ops.cast(ops.flip(weights) if flipped else ops.conj(weights), dtype), tuple(shape))
    return slid(extended(ops.cast(x, dtype), widths, mode, cval), window)


@on_images(scipy.ndimage.correlate)
def correlate(
    input: Any, weights: Any, mode: str = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None
) -> Any:
    """The correlation of an image with weights."""
    return _filtered(input, weights, axes, mode, cval, origin, flipped=False)


@on_images(scipy.ndimage.convolve)
def convolve(
    input: Any, weights: Any, mode: str = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None
) -> Any:
    """The convolution of an image with weights."""
    return _filtered(input, weights, axes, mode, cval, origin, flipped=True)


@on_images(scipy.ndimage.correlate1d)
def correlate1d(
    input: Any, weights: Any, axis: int = -1, mode: str = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    """`correlate` along one axis."""
    return _filtered(input, weights, axis, mode, cval, origin, flipped=False)


@on_images(scipy.ndimage.convolve1d)
def convolve1d(
    input: Any, weights: Any, axis: int = -1, mode: str = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    """`convolve` along one axis."""
    return _filtered(input, weights, axis, mode, cval, origin, flipped=True)


def _gaussian(sigma: Any, order: int, radius: int) -> Tensor:
    """The normalised bell's derivative, which is the bell times a Hermite polynomial."""
    if order < 0 or radius < 0:
        raise ValueError("order and radius must be non-negative")
    z = ops.asarray(np.arange(-radius, radius + 1.0)) / sigma
    bell, hermite, previous = ops.exp(-(z**2) / 2), 1, 0
    for degree in range(order):
        hermite, previous = z * hermite - degree * previous, hermite
    return bell / ops.sum(bell) * hermite / (-sigma) ** order


def _known(sigma: Any) -> Any:
    try:
        return values(sigma)
    except TraceError:
        raise TraceError("inside jit or vmap, a Gaussian filter whose sigma is traced needs `radius`") from None


@on_images(scipy.ndimage.gaussian_filter)
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Gaussian smoothing, or its derivatives. Inside `jit`, a traced `sigma` needs `radius`."""
    x = ops.copy(input)
    for axis, width, degree, edge, reach in per_axis(_axes(x, axes), sigma, order, mode, radius):
        if (isinstance(width, Tensor) and reach is not None) or _known(width) > 1e-15:
            reach = int(truncate * values(width) + 0.5) if reach is None else reach
            x = _filtered(x, _gaussian(width, degree, reach), axis, edge, cval, 0, flipped=True)
    return x


@on_images(scipy.ndimage.gaussian_filter1d)
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    radius: int | None = None,
) -> Any:
    """`gaussian_filter` along one axis."""
    return gaussian_filter(input, sigma, order, None, mode, cval, truncate, radius=radius, axes=axis)


def _gaussian_derivatives(x: Tensor, sigma: Any, order: int, axes: Any, mode: Any, options: dict[str, Any]) -> Tensor:
    axes = _axes(x, axes)
    pairs = [([order * (other == axis) for other in axes], edge) for axis, edge in per_axis(axes, mode)]
    return ops.stack([gaussian_filter(x, sigma, orders, mode=edge, axes=axes, **options) for orders, edge in pairs])


@on_images(scipy.ndimage.gaussian_laplace)
def gaussian_laplace(input: Any, sigma: Any, mode: Any = "reflect", axes: Any = None, **options: Any) -> Any:
    """The Laplacian of the smoothed image."""
    return ops.sum(_gaussian_derivatives(input, sigma, 2, axes, mode, options), 0)


@on_images(scipy.ndimage.gaussian_gradient_magnitude)
def gaussian_gradient_magnitude(input: Any, sigma: Any, mode: Any = "reflect", axes: Any = None, **options: Any) -> Any:
    """The length of the smoothed image's gradient."""
    return vector_norm(_gaussian_derivatives(input, sigma, 1, axes, mode, options), axis=0)


@on_images(scipy.ndimage.uniform_filter)
def uniform_filter(
    input: Any, size: Any = 3, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0, axes: Any = None
) -> Any:
    """The mean of a sliding box."""
    x = ops.copy(input)
    for axis, count, edge, shift in per_axis(_axes(x, axes), values(size), mode, origin):
        x = _filtered(x, np.full(count, 1 / count), axis, edge, cval, shift, flipped=False) if count > 1 else x
    return x


@on_images(scipy.ndimage.uniform_filter1d)
def uniform_filter1d(
    input: Any, size: int, axis: int = -1, mode: str = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    """`uniform_filter` along one axis."""
    return uniform_filter(input, size, None, mode, cval, origin, axes=axis)


@on_images(scipy.ndimage.laplace)
def laplace(input: Any, mode: Any = "reflect", cval: Any = 0.0, axes: Any = None) -> Any:
    """The sum of the second differences."""
    terms = [
        correlate1d(input, [1, -2, 1], axis, None, edge, cval) for axis, edge in per_axis(_axes(input, axes), mode)
    ]
    return functools.reduce(ops.add, terms)


def _edges(x: Tensor, axis: int, mode: Any, cval: Any, smoothing: list[int]) -> Tensor:
    (axis,) = _axes(x, axis)
    for other, edge in sorted(per_axis(_axes(x, None), mode), key=lambda pair: pair[0] != axis):
        x = correlate1d(x, [-1, 0, 1] if other == axis else smoothing, other, None, edge, cval)
    return x


@on_images(scipy.ndimage.sobel)
def sobel(input: Any, axis: int = -1, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    """The central difference along one axis, smoothed by [1, 2, 1] along the others."""
    return _edges(input, axis, mode, cval, [1, 2, 1])


@on_images(scipy.ndimage.prewitt)
def prewitt(input: Any, axis: int = -1, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    """The central difference along one axis, smoothed by [1, 1, 1] along the others."""
    return _edges(input, axis, mode, cval, [1, 1, 1])


@stands_for(scipy.ndimage.center_of_mass)
def center_of_mass(input: Any) -> tuple[Tensor, ...]:
    """The mean position, weighted by the image."""
    (x,) = floats(input)
    return tuple(ops.sum(x * grid) / ops.sum(x) for grid in np.indices(x.shape, float, sparse=True))
