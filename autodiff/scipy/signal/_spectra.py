"""What is done in the frequency domain: the analytic signal, resampling, and spectral densities."""

import warnings
from typing import Any

import numpy as np
import scipy.signal

from autodiff import arrays, fft
from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import floats, setting
from autodiff.scipy._windows import extended
from autodiff.scipy.signal import _filters
from tape import ops
from tape.ir.types import real_dtype
from tape.recorder.tensor import Tensor

__all__ = ["coherence", "csd", "hilbert", "periodogram", "resample", "welch"]


def _sides(size: int) -> np.ndarray:
    """For each frequency that is not negative, how many of the `size` frequencies it stands for."""
    return np.where(2 * np.arange(size // 2 + 1) % size == 0, 1, 2).astype(np.int8)


@stands_for(scipy.signal.hilbert)
def hilbert(x: Any, N: int | None = None, axis: int = -1) -> Tensor:
    """The analytic signal: `x`, plus `1j` times its Hilbert transform."""
    x = ops.moveaxis(floats(x)[0], axis, -1)
    if x.type.kind == "c":
        raise ValueError("x must be real.")
    if (size := x.shape[-1] if N is None else N) <= 0:
        raise ValueError("N must be positive.")
    return ops.moveaxis(fft.ifft(fft.rfft(x, size) * _sides(size), size), -1, axis)


def _window(window: Any, size: int, function: str) -> Tensor:
    named = isinstance(window, str | tuple | float)
    return ops.asarray(scipy.signal.get_window(setting(window, function, "window"), size) if named else window)


@stands_for(scipy.signal.resample)
def resample(x: Any, num: int, t: Any = None, axis: int = 0, window: Any = None, domain: str = "time") -> Any:
    """`num` samples of the periodic signal that has the same low frequencies as `x`."""
    if domain not in ("time", "freq"):
        raise ValueError(f"Parameter domain={domain!r} not in ('time', 'freq')!")
    x = ops.moveaxis(floats(x)[0], axis, -1)
    size, spectrum = x.shape[-1], fft.fft(x) if domain == "time" else x
    if window is not None:
        weights = window(np.fft.fftfreq(size)) if callable(window) else _window(window, size, "resample")
        weights = fft.fftshift(weights) if isinstance(window, str | tuple | float) else ops.asarray(weights)
        if weights.shape != (size,):
            raise ValueError(f"the window's length must be the number of frequency bins, {size}")
        spectrum = spectrum * ops.cast(weights, spectrum.dtype)
    # The highest frequency that both lengths have may stand for two in one of them, which then share it or add up.
    kept = np.arange(-(min(size, num) // 2), min(size, num) // 2 + 1)
    shares = (np.where(2 * abs(kept) == size, 0.5, 1) * num / size).astype(real_dtype(x.dtype))
    blank = ops.zeros_like(spectrum, shape=(*x.shape[:-1], num))
    y = fft.ifft(ops.scatter(blank, spectrum[..., kept] * shares, [ops.asarray(kept % num)], x.ndim - 1, add=True))
    y = ops.moveaxis(ops.real(y) if domain == "time" and x.type.kind != "c" else y, -1, axis)
    return y if t is None else (y, t[0] + (t[1] - t[0]) * size / num * np.arange(num))


def _density(
    x: Any,
    y: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Any, Tensor]:
    signals = [ops.moveaxis(each, axis, -1) for each in floats(*[x] if y is x else [x, y])]
    size = max(each.shape[-1] for each in signals)
    if isinstance(window, str | tuple) and (nperseg := 256 if nperseg is None else int(nperseg)) > size:
        warnings.warn(f"{nperseg=} is greater than signal length {size}, using nperseg = {size}", stacklevel=4)
        nperseg = size
    weights = ops.cast(_window(window, nperseg or 0, "a spectral density"), real_dtype(signals[0].dtype))
    length = len(weights)
    nfft, noverlap = length if nfft is None else int(nfft), length // 2 if noverlap is None else int(noverlap)
    if nperseg not in (None, length) or not noverlap < length <= min(nfft, size):
        raise ValueError("noverlap must be less than nperseg, which is the window's length and at most nfft")
    if scaling not in ("density", "spectrum") or average not in ("mean", "median"):
        raise ValueError(f"unknown scaling {scaling!r} or average {average!r}")
    one_sided = return_onesided and signals[0].type.kind != "c"
    places = np.arange(0, size - length + 1, length - noverlap)[:, None] + np.arange(length)

    def spectra(signal: Tensor) -> Tensor:
        frames = extended(signal, [*[(0, 0)] * (signal.ndim - 1), (0, size - signal.shape[-1])])[..., places]
        frames = detrend(frames) if callable(detrend) else _filters.detrend(frames, type=detrend) if detrend else frames
        return (fft.rfft if one_sided else fft.fft)(frames * weights, nfft)

    first, *second = map(spectra, signals)
    power = ops.conj(first) * second[0] if second else ops.real(first) ** 2 + ops.imag(first) ** 2
    power = power / (fs * ops.sum(weights**2) if scaling == "density" else ops.sum(weights) ** 2)
    power = power * _sides(nfft) if one_sided else power
    if average == "mean":
        result = ops.mean(power, -2)
    else:  # the median of so many exponential variables is this fraction of their mean
        terms = np.arange(1, len(places) + len(places) % 2)
        middle = arrays.median(ops.real(power), -2)
        middle = ops.complex_(middle, arrays.median(ops.imag(power), -2)) if second else middle
        result = middle / float(np.sum((-1.0) ** (terms + 1) / terms))
    return (np.fft.rfftfreq if one_sided else np.fft.fftfreq)(nfft) * fs, ops.moveaxis(result, -1, axis)


@stands_for(scipy.signal.csd)
def csd(x: Any, y: Any, **options: Any) -> tuple[Any, Tensor]:
    """The frequencies, and the cross spectral density by Welch's method."""
    return _density(x, y, **options)


@stands_for(scipy.signal.welch)
def welch(x: Any, **options: Any) -> tuple[Any, Tensor]:
    """The frequencies, and the power spectral density by Welch's method."""
    return _density(x, x, **options)


@stands_for(scipy.signal.periodogram)
def periodogram(x: Any, window: Any = "boxcar", nfft: Any = None, axis: int = -1, **options: Any) -> tuple[Any, Tensor]:
    """The frequencies, and the power spectral density from one segment."""
    x = ops.moveaxis(ops.moveaxis(ops.asarray(x), axis, 0)[:nfft], 0, axis)
    window = "boxcar" if window is None else window
    return _density(x, x, window=window, nperseg=x.shape[axis], noverlap=0, nfft=nfft, axis=axis, **options)


@stands_for(scipy.signal.coherence)
def coherence(x: Any, y: Any, **options: Any) -> tuple[Any, Tensor]:
    """The frequencies, and the squared coherence of two signals."""
    frequencies, cross = _density(x, y, **options)
    return frequencies, abs(cross) ** 2 / _density(x, x, **options)[1] / _density(y, y, **options)[1]
