"""`scipy.fft` with Tensors."""

from typing import Any

import numpy as np
import scipy.fft

from autodiff import fft as _fourier
from autodiff.dispatch.mirrors import mirror, stands_for
from autodiff.scipy._callbacks import Function, floats
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = [
    "dct", "dctn", "dst", "dstn", "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "idct", "idctn", "idst",
    "idstn", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq",
    "rfftn",
]  # fmt: skip

# Each transform is `y[k] = 2 * sum(x[n] * cos(pi * (k + a) * (n + b) / (N + c)))`, or the same with sines, in which a
# term at a point of symmetry counts half. By type, `(a, b, c)`:
_COSINES = {1: (0, 0, -1), 2: (0, 0.5, 0), 3: (0.5, 0, 0), 4: (0.5, 0.5, 0)}
_SINES = {1: (1, 1, 1), 2: (1, 0.5, 0), 3: (0.5, 1, 0), 4: (0.5, 0.5, 0)}


def _one_axis(name: str) -> Function:
    def transform(x: Any, n: Any = None, axis: int = -1, norm: Any = None, **hints: Any) -> Tensor:
        """The discrete Fourier transform of this name."""
        return getattr(_fourier, name)(x, n, axis, norm)

    return stands_for(getattr(scipy.fft, name))(transform)


def _listed(x: Any) -> Any:
    return x if x is None or np.iterable(x) else [x]


def _several_axes(name: str) -> Function:
    def transform(
        x: Any, s: Any = None, axes: Any = (-2, -1) if "2" in name else None, norm: Any = None, **hints: Any
    ) -> Tensor:
        """The discrete Fourier transform of this name."""
        return getattr(_fourier, name)(x, _listed(s), _listed(axes), norm)

    return stands_for(getattr(scipy.fft, name))(transform)


fft, ifft, rfft, irfft, hfft, ihfft = map(_one_axis, ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
fft2, ifft2, rfft2, irfft2 = map(_several_axes, ["fft2", "ifft2", "rfft2", "irfft2"])
fftn, ifftn, rfftn, irfftn = map(_several_axes, ["fftn", "ifftn", "rfftn", "irfftn"])
fftfreq, rfftfreq = stands_for(scipy.fft.fftfreq)(_fourier.fftfreq), stands_for(scipy.fft.rfftfreq)(_fourier.rfftfreq)
fftshift = stands_for(scipy.fft.fftshift)(_fourier.fftshift)
ifftshift = stands_for(scipy.fft.ifftshift)(_fourier.ifftshift)


def _real_transform(name: str, x: Tensor, type: int, n: Any, axis: int, norm: Any, orthogonalize: Any) -> Tensor:
    if x.type.kind == "c":
        parts = [_real_transform(name, part, type, n, axis, norm, orthogonalize) for part in (ops.real(x), ops.imag(x))]
        return ops.complex_(*parts)
    x, inverse, sines = ops.moveaxis(x, axis, -1), name[0] == "i", "dst" in name
    size = x.shape[-1] if n is None or n == -1 else n
    if type not in _COSINES or norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f"invalid type {type!r} or norm {norm!r}")
    a, b, c = (_SINES if sines else _COSINES)[{2: 3, 3: 2}.get(type, type) if inverse else type]
    if min(size, half := size + c) < 1:
        raise ValueError(f"invalid number of data points ({size}) specified")
    places = np.arange(size)
    before, after = (np.where((places + shift) % half == 0, 0.5, 1) for shift in (b, a))
    orthogonal = norm == "ortho" if orthogonalize is None else orthogonalize
    before, after = (np.sqrt(before), np.sqrt(after)) if orthogonal else (before, np.ones(size))
    scale = (2 * half) ** (-0.5 if norm == "ortho" else -float((norm == "forward") != inverse))
    before = before * np.exp(-1j * np.pi * a * places / half)
    after = 2 * scale * after * np.exp(-1j * np.pi * (places + a) * b / half) * (1j if sines else 1)
    dtype, count = np.result_type(x.dtype, np.complex64), min(size, x.shape[-1])
    spectrum = _fourier.fft(x[..., :count] * before[:count].astype(dtype), 2 * half)[..., :size]
    return ops.moveaxis(ops.real(spectrum * after.astype(dtype)), -1, axis)


def _trigonometric(name: str) -> tuple[Function, Function]:
    def along(
        x: Any, type: int = 2, n: Any = None, axis: int = -1, norm: Any = None, orthogonalize: Any = None, **hints: Any
    ) -> Tensor:
        """The discrete cosine or sine transform of this name."""
        return _real_transform(name, floats(x)[0], type, n, axis, norm, orthogonalize)

    def over(
        x: Any,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        orthogonalize: Any = None,
        **hints: Any,
    ) -> Tensor:
        """The discrete cosine or sine transform of this name, over several axes."""
        (x,), s, axes = floats(x), _listed(s), _listed(axes)
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        if len({axis % x.ndim for axis in axes}) < len(axes):
            raise ValueError("all axes must be unique")
        for axis, n in zip(axes, [None] * len(axes) if s is None else s, strict=True):
            x = _real_transform(name, x, type, n, axis, norm, orthogonalize)
        return x

    return stands_for(getattr(scipy.fft, name))(along), stands_for(getattr(scipy.fft, f"{name}n"))(over)


(dct, dctn), (idct, idctn), (dst, dstn), (idst, idstn) = map(_trigonometric, ["dct", "idct", "dst", "idst"])

mirror(__name__)
