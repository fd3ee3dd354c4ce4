"""Fits, roots and objects for polynomials whose coefficients run from the highest power down."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import arrays, linalg
from autodiff.arrays.operands import inexact
from autodiff.dispatch.counterparts import numpy_function
from autodiff.dispatch.refusals import HoldsTensors, followed, is_live
from autodiff.numpy.linalg import all_real
from tape import ops
from tape.errors import TraceError
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["poly", "poly1d", "polydiv", "polyfit", "roots"]


def fitted(vander: Callable[[Tensor], Tensor], x: Any, y: Any, rcond: Any, w: Any, full: bool) -> tuple[Any, ...]:
    """The coefficients of the columns of `vander(x)` that fit `y`, NumPy's diagnostics, and the weighted columns."""
    x, y = inexact(x), inexact(y)
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x) or (w is not None and len(w) != len(x)):
        raise TypeError(f"expected a vector x, and y and w of its length, not {x.type} and {y.type}")
    design, rcond = vander(x), len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    if w is not None:
        design, y = design * as_tensor(w)[:, None], (y.T * as_tensor(w)).T
    scale = linalg.norm(design, axis=0)
    scale = ops.where(scale == 0, 1, scale)
    solution, residuals, rank, singular = linalg.lstsq(design / scale, y, float(rcond))
    if not (full or thread.log.tracing) and rank != design.shape[1]:
        warnings.warn("The fit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=5)
    return (solution.T / scale).T, [residuals, rank, singular, rcond], design


def _polyfit(x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    if (order := int(deg) + 1) < 1:
        raise ValueError("expected deg >= 0")
    coefficients, diagnostics, design = fitted(lambda x: arrays.vander(x, order), x, y, rcond, w, full)
    if full or not cov:
        return (coefficients, *diagnostics) if full else coefficients
    if cov != "unscaled" and len(x) <= order:
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    scale = ops.stop_gradient(linalg.norm(design, axis=0))  # it only improves the condition number
    covariance = linalg.inv((design / scale).T @ (design / scale)) / arrays.outer(scale, scale)
    factor = 1 if cov == "unscaled" else diagnostics[0] / (len(x) - order)
    return coefficients, (covariance if coefficients.ndim == 1 else covariance[..., None]) * factor


def _roots(p: Any) -> Tensor:
    p = arrays.atleast_1d(inexact(p.coeffs if isinstance(p, poly1d) else p))
    if p.ndim != 1:
        raise ValueError("Input must be a rank-1 array.")
    try:
        first = int(min(np.flatnonzero(p.numpy()), default=len(p)))
    except TraceError:
        first, p = 0, ops.checked(p, p[0] != 0, "a traced polynomial needs a leading coefficient other than zero")
    degree = len(p) - first - 1
    if degree < 1:
        return arrays.zeros(0)
    companion = ops.concat([-p[None, first + 1 :] / p[first], arrays.eye(degree - 1, degree, dtype=p.dtype)])
    found = linalg.eigvals(companion)
    found = ops.real(found) if all_real(companion, found) else found
    if first and followed(p):  # Newton's steps bring in the derivatives by the leading zeros, up to the third
        for _ in range(2):
            step = arrays.polyval(p, found) / arrays.polyval(arrays.polyder(p), found)
            found = found - ops.where(ops.isfinite(step), step - ops.stop_gradient(step), 0)
    return found


def _poly(seq_of_zeros: Any) -> Any:
    zeros = arrays.atleast_1d(inexact(seq_of_zeros))
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        return _characteristic(zeros)
    if zeros.ndim != 1:
        raise ValueError("input must be 1d or non-empty square 2d array.")
    result = arrays.ones(1, zeros.dtype)
    for zero in zeros:
        result = ops.pad(result, [(0, 1)]) - zero * ops.pad(result, [(1, 0)])
    if zeros.type.kind == "c" and not thread.log.tracing:
        if np.array_equal(np.sort(zeros.numpy()), np.sort(zeros.numpy().conj())):  # they come in conjugate pairs
            return ops.real(result)
    return result if len(zeros) else 1.0


def _characteristic(a: Tensor) -> Tensor:
    """By Berkowitz's recurrence, which is smooth where eigenvalues meet and never divides."""
    result = arrays.ones(1, a.dtype)
    for n in range(len(a)):
        terms, column = [1, -a[n, n]], a[:n, n]
        for _ in range(n):
            terms.append(-(a[n, :n] @ column))
            column = a[:n, :n] @ column
        result = arrays.convolve(ops.asarray(terms, a.dtype), result)[: n + 2]
    return result


def _polydiv(u: Any, v: Any) -> tuple[Tensor, Tensor]:
    """The remainder keeps its leading zeros, since they have gradients."""
    rest, v = arrays.atleast_1d(inexact(u), inexact(v))
    quotient = []
    while len(rest) >= len(v):
        quotient.append(rest[0] / v[0])
        rest = (rest - quotient[-1] * ops.pad(v, [(0, len(rest) - len(v))]))[1:]
    return ops.stack(quotient) if quotient else arrays.zeros(1), rest if len(rest) else arrays.zeros(1)


polyfit, roots = numpy_function(np.polyfit, _polyfit), numpy_function(np.roots, _roots)
poly, polydiv = numpy_function(np.poly, _poly), numpy_function(np.polydiv, _polydiv)


def _operator(combine: Callable[[Any, Any], Tensor]) -> Callable[..., Any]:
    return lambda self, other: poly1d(combine(self.coeffs, arrays.atleast_1d(getattr(other, "coeffs", other))))


class poly1d(HoldsTensors, np.poly1d):  # type: ignore[misc]
    """A polynomial. Coefficients that are traced or differentiated keep their leading zeros, which have gradients."""

    def __init__(self, c_or_r: Any, r: bool = False, variable: str | None = None) -> None:
        given = c_or_r.coeffs if isinstance(c_or_r, np.poly1d) else c_or_r
        if not is_live(given):
            super().__init__(np.asarray(given), r, variable)
            return
        vars(self).update(coeffs=arrays.atleast_1d(_poly(given) if r else given), _variable=variable or "x")
        if self.coeffs.ndim > 1:
            raise ValueError("Polynomial must be 1d only.")

    def __call__(self, val: Any) -> Any:
        return super().__call__(val) if isinstance(val, np.poly1d) else _polyval(self.coeffs, val)

    def deriv(self, m: Any = 1) -> "poly1d":
        return poly1d(arrays.polyder(self.coeffs, m) if m <= self.order else [0.0])

    def integ(self, m: Any = 1, k: Any = 0) -> "poly1d":
        return poly1d(arrays.polyint(self.coeffs, m, k))

    def __neg__(self) -> "poly1d":
        return poly1d(-self.coeffs)

    def __pow__(self, val: int) -> "poly1d":  # type: ignore[override]
        if int(val) != val or val < 0:
            raise ValueError("Power to non-negative integers only.")
        return math.prod([self] * int(val), start=poly1d([1]))

    def __truediv__(self, other: Any) -> Any:
        if arrays.isscalar(other):
            return poly1d(self.coeffs / other)
        return tuple(map(poly1d, polydiv(self.coeffs, getattr(other, "coeffs", other))))

    roots = r = property(lambda self: roots(self.coeffs))  # type: ignore[assignment]
    __add__ = __radd__ = _operator(arrays.polyadd)
    __mul__ = __rmul__ = _operator(arrays.polymul)
    __sub__, __rsub__ = _operator(arrays.polysub), _operator(lambda own, other: arrays.polysub(other, own))


_polyval = numpy_function(np.polyval)
