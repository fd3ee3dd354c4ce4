"""Linear filters, differentiable in the signal, the coefficients and the initial state."""

import itertools
from typing import Any

import numpy as np
import scipy.signal

from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import Function, floats, values
from autodiff.scipy._windows import extended
from autodiff.scipy.ndimage import convolve1d
from tape import ops
from tape.errors import user_line
from tape.ops.implicit import solve_with
from tape.recorder.tensor import Tensor

__all__ = [
    "detrend", "filtfilt", "lfilter", "lfilter_zi", "savgol_filter", "sosfilt", "sosfilt_zi", "sosfiltfilt",
]  # fmt: skip


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return extended(x, [*[(0, 0)] * (x.ndim - 1), (before, after)])


def _convolved(taps: Tensor, x: Tensor, more: int = 0) -> Tensor:
    """The start of the full convolution along the last axis: as many elements as `x` has, and so many more."""
    return ops.sliding_dots(_padded(x, len(taps) - 1, more), ops.flip(taps))


def _recursion(x: np.ndarray, a: np.ndarray, transposed: bool) -> np.ndarray:
    """The transpose of a recursion runs backward in time."""
    if transposed:
        return _recursion(x[..., ::-1], a.conj(), False)[..., ::-1]
    return scipy.signal.lfilter(np.ones(1, a.dtype), a, x)


def _normalised(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    b, a = (ops.array(x, ndmin=1) for x in (b, a))
    if b.ndim != 1 or a.ndim != 1 or not (b.size and a.size):
        raise ValueError("the coefficients b and a must be 1-D, and not empty")
    first = ops.checked(a[0], a[0] != 0, "the filter coefficient a[0] must not be zero")
    return b / first, a / first


def _filtered(b: Tensor, a: Tensor, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the last state, along the last axis. In convolutions, `a * y = b * x + state`."""
    (b, a), size = _normalised(b, a), x.shape[-1]
    order = max(len(a), len(b)) - 1
    driven = _convolved(b, x, order)
    if state is not None:
        if state.ndim != x.ndim or state.shape[-1] != order:
            raise ValueError(f"Unexpected shape for zi: it needs {x.ndim} axes, and {order} values along the signal's.")
        driven = driven + _padded(state, 0, size)
    y = driven[..., :size]
    if len(a) > 1:
        y = solve_with(_recursion, [a], lambda y: _convolved(a, y), y, user_line())
    tail = y[..., max(size - order, 0) :]
    return y, driven[..., size:] - _convolved(a, tail, order)[..., tail.shape[-1] :]


@stands_for(scipy.signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """The output of a recursive filter, and with `zi` its last state too."""
    b, a, x, *state = floats(b, a, x, *[zi] * (zi is not None))
    results = _filtered(b, a, ops.moveaxis(x, axis, -1), ops.moveaxis(state[0], axis, -1) if state else None)
    y, last = (ops.moveaxis(each, -1, axis) for each in results)
    return (y, last) if state else y


@stands_for(scipy.signal.lfilter_zi)
def lfilter_zi(b: Any, a: Any) -> Tensor:
    """The state in which a filter rests while its input is one."""
    b, a = _normalised(*floats(b, a))
    b, a = (_padded(x, 0, max(len(a), len(b)) - len(x)) for x in (b, a))
    return ops.flip(ops.cumsum(ops.flip((b - a * (ops.sum(b) / ops.sum(a)))[1:]), 0))


def _sections(sos: Tensor) -> Tensor:
    if (sos := ops.array(sos, ndmin=2)).ndim != 2 or sos.shape[1] != 6:
        raise ValueError("sos array must be shape (n_sections, 6)")
    return sos


@stands_for(scipy.signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """The output of a cascade of second-order filters, and with `zi` their last states too."""
    sos, x, *state = floats(sos, x, *[zi] * (zi is not None))
    sos, lasts = _sections(sos), list[Tensor]()
    sos = ops.checked(sos, ops.all(sos[:, 3] == 1), "sos[:, 3] should be all ones")
    for section, first in zip(sos, state[0] if state else [None] * len(sos), strict=True):
        x = lfilter(section[:3], section[3:], x, axis, first)
        x, *last = x if state else [x]
        lasts += last
    return (x, ops.stack(lasts)) if state else x


@stands_for(scipy.signal.sosfilt_zi)
def sosfilt_zi(sos: Any) -> Tensor:
    """The states in which a cascade rests while its input is one."""
    states, gain = [], ops.ones((), floats(sos)[0].dtype)
    for section in _sections(floats(sos)[0]):
        states.append(gain * lfilter_zi(section[:3], section[3:]))
        gain = gain * ops.sum(section[:3]) / ops.sum(section[3:])
    return ops.stack(states)


def _both_ways(run: Function, rest: Tensor, x: Any, axis: int, padtype: Any, edge: int) -> Tensor:
    """`run(x, state)` forward and then backward, on a signal that is extended by `edge` samples at each end."""
    if padtype not in ("even", "odd", "constant", None):
        raise ValueError(f"Unknown value '{padtype}' given to padtype. It must be 'even', 'odd', 'constant', or None.")
    x, edge = ops.moveaxis(ops.asarray(x), axis, -1), 0 if padtype is None else edge
    if x.shape[-1] <= edge:
        raise ValueError(f"The length of the input vector x must be greater than padlen, which is {edge}.")
    widths = [*[(0, 0)] * (x.ndim - 1), (edge, edge)]
    level, mirrored = extended(x, widths, "nearest"), extended(x, widths, "mirror")
    y = 2 * level - mirrored if padtype == "odd" else mirrored if padtype == "even" else level
    rest = ops.reshape(rest, (*rest.shape[:-1], *[1] * (x.ndim - 1), rest.shape[-1]))
    for _ in range(2):
        y = ops.flip(run(y, rest * y[..., :1])[0], axis=-1)
    return ops.moveaxis(y[..., edge : edge + x.shape[-1]], -1, axis)


@stands_for(scipy.signal.filtfilt)
def filtfilt(b: Any, a: Any, x: Any, axis: int = -1, padtype: Any = "odd", padlen: int | None = None) -> Tensor:
    """A filter run forward and backward, so that it shifts no phase."""
    rest = lfilter_zi(ops.asarray(b), a)
    edge = 3 * (len(rest) + 1) if padlen is None else padlen
    return _both_ways(lambda x, state: lfilter(b, a, x, -1, state), rest, x, axis, padtype, edge)


@stands_for(scipy.signal.sosfiltfilt)
def sosfiltfilt(sos: Any, x: Any, axis: int = -1, padtype: Any = "odd", padlen: int | None = None) -> Tensor:
    """A cascade run forward and backward. Inside `jit`, a traced `sos` needs `padlen`, whose default depends on it."""
    rest = sosfilt_zi(ops.asarray(sos))
    if padlen is None and padtype is not None:
        padlen = 3 * (2 * len(rest) + 1 - int(np.sum(np.atleast_2d(values(sos))[:, [2, 5]] == 0, 0).min()))
    return _both_ways(lambda x, state: sosfilt(sos, x, -1, state), rest, x, axis, padtype, padlen or 0)


@stands_for(scipy.signal.savgol_filter)
def savgol_filter(
    x: Any,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: Any = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Tensor:
    """Polynomials fitted to a sliding window, or their derivatives."""
    if mode not in ("mirror", "constant", "nearest", "interp", "wrap"):
        raise ValueError("mode must be 'mirror', 'constant', 'nearest' 'wrap' or 'interp'.")
    x, half = ops.moveaxis(floats(x)[0], axis, -1), window_length // 2
    taps = scipy.signal.savgol_coeffs(window_length, polyorder, deriv)
    y = convolve1d(x, taps, mode="constant" if mode == "interp" else mode, cval=cval)
    if mode == "interp":
        if window_length > x.shape[-1]:
            raise ValueError("If mode is 'interp', window_length must be less than or equal to the size of x.")
        fits = scipy.signal.savgol_filter(np.eye(window_length), window_length, polyorder, deriv).astype(x.dtype)
        first, last = x[..., :window_length] @ fits[:, :half], x[..., -window_length:] @ fits[:, window_length - half :]
        y = ops.concat([first, y[..., half : x.shape[-1] - half], last], -1)
    return ops.moveaxis(ops.cast(y / delta**deriv, x.dtype), -1, axis)


@stands_for(scipy.signal.detrend)
def detrend(data: Any, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: bool = False) -> Tensor:
    """The data without their mean, or without the best line between each two break points."""
    if type not in ("linear", "l", "constant", "c"):
        raise ValueError("Trend type must be 'linear' or 'constant'.")
    (x,), pieces = floats(data), []
    if type in ("constant", "c"):
        return x - ops.mean(x, axis, keepdims=True)
    x = ops.moveaxis(x, axis, -1)
    ends = np.unique([0, *np.atleast_1d(values(bp)), x.shape[-1]]).tolist()
    if ends[-1] > x.shape[-1]:
        raise ValueError("Breakpoints must be less than length of data along given axis.")
    for start, stop in itertools.pairwise(ends):
        basis = np.linalg.qr(np.vander(np.linspace(-1, 1, stop - start), 2))[0].astype(x.dtype)
        pieces.append(x[..., start:stop] - x[..., start:stop] @ basis @ basis.T)
    return ops.moveaxis(ops.concat(pieces, -1), -1, axis)
