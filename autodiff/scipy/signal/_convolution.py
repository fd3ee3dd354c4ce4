"""Convolution and correlation in any number of dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.signal

from autodiff import fft
from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import floats
from autodiff.scipy._windows import extended, slid
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]

BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap", "symm": "reflect"}


def _operands(in1: Any, in2: Any, mode: str, axes: Any = None) -> tuple[Tensor, Tensor, bool]:
    """The two in one dtype, and whether "valid" has to slide the first over the second."""
    x, y = ops.asarray(in1), ops.asarray(in2)
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    if x.ndim != y.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    gaps = {np.sign(x.shape[axis] - y.shape[axis]) for axis in (range(x.ndim) if axes is None else axes)}
    if mode == "valid" and {-1, 1} <= gaps:
        raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")
    dtype = np.result_type(x.dtype, y.dtype)
    return ops.cast(x, dtype), ops.cast(y, dtype), mode == "valid" and -1 in gaps


def _direct(x: Tensor, y: Tensor, mode: str, boundary: str = "constant", fill: Any = 0, late: bool = False) -> Tensor:
    """With `late`, "same" takes the later of the two middles that an even window has."""
    sides = {"full": lambda n: (n - 1, n - 1), "same": lambda n: (n // 2, (n - 1) // 2)[:: -1 if late else 1]}
    return slid(x if mode == "valid" else extended(x, list(map(sides[mode], y.shape)), boundary, fill), ops.flip(y))


def _by_transforms(x: Tensor, y: Tensor, mode: str, axes: Sequence[int]) -> Tensor:
    (x, y), key = floats(x, y), [slice(None)] * x.ndim
    if not axes:
        return x * y
    real, sizes = x.type.kind != "c", [x.shape[axis] + y.shape[axis] - 1 for axis in axes]
    forward, back = (fft.rfftn, fft.irfftn) if real else (fft.fftn, fft.ifftn)
    fast = [scipy.fft.next_fast_len(size, real) for size in sizes]
    for axis, size in zip(axes, sizes, strict=True):
        kept = {"full": size, "same": x.shape[axis], "valid": abs(x.shape[axis] - y.shape[axis]) + 1}[mode]
        key[axis] = slice((size - kept) // 2, (size - kept) // 2 + kept)
    return back(forward(x, fast, axes) * forward(y, fast, axes), fast, axes)[tuple(key)]


@stands_for(scipy.signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Tensor:
    """The convolution of two arrays."""
    x, y, swap = _operands(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    if method == "auto" and x.type.inexact and x.ndim:
        method = scipy.signal.choose_conv_method(
            *[np.broadcast_to(np.ones((), a.dtype), a.shape) for a in (x, y)], mode
        )
    if method == "fft" and x.type.inexact:
        return _by_transforms(x, y, mode, range(x.ndim))
    return _direct(y, x, mode) if swap or (mode == "full" and y.size > x.size) else _direct(x, y, mode)


@stands_for(scipy.signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Tensor:
    """The cross-correlation of two arrays."""
    return convolve(ops.asarray(in1), ops.flip(ops.conj(ops.asarray(in2))), mode, method)


@stands_for(scipy.signal.fftconvolve)
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Tensor:
    """The convolution of two arrays along some axes, by Fourier transforms. The other axes broadcast."""
    x, y = ops.asarray(in1), ops.asarray(in2)
    listed = range(x.ndim) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
    axes = [axis for axis in listed if x.ndim == y.ndim and 1 not in (x.shape[axis], y.shape[axis])]
    result = _by_transforms(*_operands(x, y, mode, axes)[:2], mode, axes)
    middle = tuple(slice((got - size) // 2, (got + size) // 2) for got, size in zip(result.shape, x.shape, strict=True))
    return result[middle] if mode == "same" else result


@stands_for(scipy.signal.oaconvolve)
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Tensor:
    """As `fftconvolve`."""
    return fftconvolve(in1, in2, mode, axes)


def _planar(in1: Any, in2: Any, mode: str, boundary: str, fill: Any, late: bool) -> Tensor:
    x, y, swap = _operands(in1, in2, mode)
    if x.ndim != 2:
        raise ValueError("the inputs must both be 2-D arrays")
    if (boundary := "symm" if boundary == "symmetric" else boundary) not in BOUNDARIES:
        raise ValueError("Acceptable boundary flags are 'fill', 'circular' (or 'wrap'), and 'symmetric' (or 'symm').")
    return _direct(y, x, mode) if swap else _direct(x, y, mode, BOUNDARIES[boundary], fill, late)


@stands_for(scipy.signal.convolve2d)
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Tensor:
    """The convolution of two matrices, with a choice of what lies beyond the edges of the first."""
    return _planar(in1, in2, mode, boundary, fillvalue, late=False)


@stands_for(scipy.signal.correlate2d)
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Tensor:
    """The cross-correlation of two matrices, with a choice of what lies beyond the edges of the first."""
    return _planar(in1, ops.flip(ops.conj(ops.asarray(in2))), mode, boundary, fillvalue, late=True)
