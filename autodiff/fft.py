"""Discrete Fourier transforms, as in `numpy.fft` and the Array API standard.

`n` and `s` crop the input or pad it with zeros. `norm` says which direction divides by the length: "backward" (the
default) or "forward"; with "ortho", each divides by its square root.
"""

import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from autodiff.arrays.shapes import roll
from tape import ops
from tape.ir.symbolic_sizes import as_size
from tape.ir.types import KINDS, Axes, as_dtype, as_shape, float64
from tape.ops.creation import placed
from tape.ops.fft import ADJOINT_NORMS, FFT, IRFFT, RFFT
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Sizes = Sequence[int | None] | None
Several = Sequence[int] | None


def _checked_norm(norm: str | None) -> str:
    if norm is not None and norm not in ADJOINT_NORMS:
        raise ValueError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return norm or "backward"


def _fitted(x: Tensor, axis: int, size: int) -> Tensor:
    if x.shape[axis] == size:
        return x
    if x.shape[axis] > size:
        return ops.slice_along(x, axis, 0, size)
    padding = ops.zeros_like(x, shape=(*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :]))
    return ops.concat([x, padding], axis)


def _transform(a: Any, s: Sizes, axes: Several, norm: str | None, *, inverse: bool, real: bool = False) -> Tensor:
    x, norm = as_tensor(a), _checked_norm(norm)
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = tuple([normalize_axis_index(axis, x.ndim) for axis in axes])
    if s is not None and len(s) != len(axes):
        raise ValueError(f"s has {len(s)} lengths for {len(axes)} axes")
    if not axes:
        if real:
            raise ValueError(f"a real transform needs an axis, and got none of {x.type}")
        return ops.copy(x)
    s = [None] * len(axes) if s is None else s
    sizes = [x.shape[axis] if n is None or n == -1 else as_size(n) for axis, n in zip(axes, s, strict=True)]
    if real and inverse and s[-1] is None:
        sizes[-1] = 2 * (sizes[-1] - 1)
    if any(type(size) is int and size < 1 for size in sizes):
        raise ValueError(f"a Fourier transform needs at least one point on each axis, and got {sizes} for {x.type}")
    if len(set(axes)) < len(axes):  # an axis that is named twice is transformed twice
        last = len(axes) - 1
        for k in range(len(axes)) if real and inverse else reversed(range(len(axes))):
            x = _transform(x, [sizes[k]], [axes[k]], norm, inverse=inverse, real=real and k == last)
        return x
    for axis, size in zip(axes, sizes, strict=True):
        x = _fitted(x, axis, size // 2 + 1 if real and inverse and axis == axes[-1] else size)
    if not real:
        return apply(FFT, x, axes=axes, norm=norm, inverse=inverse)
    return apply(IRFFT, x, axes=axes, norm=norm, length=sizes[-1]) if inverse else apply(RFFT, x, axes=axes, norm=norm)


def _along(a: Any, n: int | None, axis: int, norm: str | None, *, inverse: bool, real: bool = False) -> Tensor:
    if n is not None and n == -1:  # only `s` may say "as it is" so
        raise ValueError("a Fourier transform needs at least one point, and n is -1")
    return _transform(a, [n], [axis], norm, inverse=inverse, real=real)


def fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The transform along one axis."""
    return _along(a, n, axis, norm, inverse=False)


def ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _along(a, n, axis, norm, inverse=True)


def rfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The transform of a real signal, at the `n // 2 + 1` frequencies that are not negative."""
    return _along(a, n, axis, norm, inverse=False, real=True)


def irfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. `n` is the length of the result, by default even."""
    return _along(a, n, axis, norm, inverse=True, real=True)


def hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The real transform of a Hermitian signal, from its first half. `n` is the length of the result."""
    return irfft(ops.conj(a), n, axis, ADJOINT_NORMS[_checked_norm(norm)])


def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return ops.conj(rfft(a, n, axis, ADJOINT_NORMS[_checked_norm(norm)]))


def fftn(a: Any, s: Sizes = None, axes: Several = None, norm: str | None = None) -> Tensor:
    """The transform over several axes, by default all."""
    return _transform(a, s, axes, norm, inverse=False)


def ifftn(a: Any, s: Sizes = None, axes: Several = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _transform(a, s, axes, norm, inverse=True)


def rfftn(a: Any, s: Sizes = None, axes: Several = None, norm: str | None = None) -> Tensor:
    """`rfft` along the last of the axes, and `fft` along the others."""
    return _transform(a, s, axes, norm, inverse=False, real=True)


def irfftn(a: Any, s: Sizes = None, axes: Several = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _transform(a, s, axes, norm, inverse=True, real=True)


def fft2(a: Any, s: Sizes = None, axes: Several = (-2, -1), norm: str | None = None) -> Tensor:
    """`fftn`, by default over the last two axes."""
    return fftn(a, s, axes, norm)


def ifft2(a: Any, s: Sizes = None, axes: Several = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `fft2`."""
    return ifftn(a, s, axes, norm)


def rfft2(a: Any, s: Sizes = None, axes: Several = (-2, -1), norm: str | None = None) -> Tensor:
    """`rfftn`, by default over the last two axes."""
    return rfftn(a, s, axes, norm)


def irfft2(a: Any, s: Sizes = None, axes: Several = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `rfft2`."""
    return irfftn(a, s, axes, norm)


def _frequencies(n: int, d: Any, dtype: Any, device: str | None, half: bool) -> Tensor:
    n, dtype = operator.index(n), as_dtype(float64 if dtype is None else dtype)
    if n < 1:
        raise ValueError(f"a window needs at least one point, and n is {n}")
    if KINDS[dtype] != "f":
        raise ValueError(f"frequencies need a real floating dtype, not {dtype}")
    cycles = ops.iota(n // 2 + 1) if half else (ops.iota(n) + n // 2) % n - n // 2
    return placed(ops.cast(cycles * (1.0 / (n * as_tensor(d))), dtype), device)


def fftfreq(n: int, d: Any = 1.0, device: str | None = None, *, dtype: Any = None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(n, d, dtype, device, half=False)


def rfftfreq(n: int, d: Any = 1.0, device: str | None = None, *, dtype: Any = None) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(n, d, dtype, device, half=True)


def _shifted(x: Tensor, axes: Axes, sign: int) -> Tensor:
    axes = [normalize_axis_index(axis, x.ndim) for axis in (range(x.ndim) if axes is None else as_shape(axes))]
    return roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes) if axes else ops.copy(x)


def fftshift(x: Any, axes: Axes = None) -> Tensor:
    """A spectrum with frequency zero moved to the middle of the given axes; by default, of all."""
    return _shifted(as_tensor(x), axes, 1)


def ifftshift(x: Any, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(as_tensor(x), axes, -1)
