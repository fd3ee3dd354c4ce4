"""Kernels for factorizations, the pseudo-inverse and norms."""

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from jax import lax

from backends.kernels.linalg import adjoint, empty, lapack_binder, screened
from backends.kernels.reductions_numpy import summed
from backends.registry import Array, Bound, kernel
from tape.ir.schema import Signature
from tape.ir.types import complex64, complex_dtype, float32
from tape.ops.linalg_factors import EIG, EIGH, LYAPUNOV, NORM, PINV, POLAR, QR, SVD
from tape.ops.reductions import count

SINGLE_PRECISION_SIZE = 1 << 11  # a smaller matrix takes less time than SciPy's checks of its arguments


def _suits_scipy(xp: Any, signature: Signature) -> bool:
    """`numpy.linalg` works in double precision, at twice the time."""
    a = signature.inputs[0]
    return xp is np and a.dtype in (float32, complex64) and a.ndim == 2 and a.size >= SINGLE_PRECISION_SIZE


@lapack_binder(EIGH, passes=30, library=True)
def eigh(xp: Any, signature: Signature) -> Bound:
    lower, vectors = signature.attrs["lower"], signature.attrs["vectors"]
    if signature.inputs[0].size == 0:
        return empty(xp, signature)
    factor: Bound = partial(np.linalg.eigh if vectors else np.linalg.eigvalsh, UPLO="L" if lower else "U")
    if _suits_scipy(xp, signature):
        factor = partial(scipy.linalg.eigh, lower=lower, eigvals_only=not vectors, check_finite=False, driver="evd")

    def results(a: Array) -> tuple[Array, ...]:
        if xp is not np:
            v, w = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
            return (w, v, xp.zeros_like(v)) if vectors else (w,)
        return (*factor(a), np.zeros(a.shape, a.dtype)) if vectors else (factor(a),)

    return screened(xp, results, xp.tril if lower else xp.triu)


@lapack_binder(EIG, passes=30, library=True)
def eig(xp: Any, signature: Signature) -> Bound:
    if signature.inputs[0].size == 0:
        return empty(xp, signature)
    library = scipy.linalg if _suits_scipy(xp, signature) else xp.linalg

    def results(a: Array) -> list[Array]:
        parts = library.eig(a) if signature.attrs["vectors"] else [library.eigvals(a)]
        return [x.astype(complex_dtype(a.dtype), copy=False) for x in parts]

    return screened(xp, results)


def _svd(xp: Any, signature: Signature) -> Bound:
    library = partial(scipy.linalg.svd, check_finite=False) if _suits_scipy(xp, signature) else xp.linalg.svd
    return partial(library, full_matrices=False)


@lapack_binder(SVD, passes=30, library=True)
def svd(xp: Any, signature: Signature) -> Bound:
    if signature.inputs[0].size == 0:
        return empty(xp, signature)
    factor = _svd(xp, signature)

    def results(a: Array) -> tuple[Array, ...]:
        if not signature.attrs["vectors"]:
            return (factor(a, compute_uv=False),)
        u, s, vh = factor(a)
        return s, u, vh

    return screened(xp, results)


@lapack_binder(POLAR, passes=35, library=True)
def polar(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    factor = _svd(xp, signature)
    results = screened(xp, lambda a: [xp.matmul(*factor(a)[::2])])
    return lambda a: results(a)[0]


@lapack_binder(LYAPUNOV, passes=40, library=True)
def lyapunov(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    factor = screened(xp, xp.linalg.eigh)

    def solve(p: Array, c: Array) -> Array:
        w, v = factor((p + adjoint(p)) / 2)
        sums = w[..., None] + w[..., None, :]
        # A sum that is zero but for rounding would give a huge number with no meaning.
        floor = 4 * w.shape[-1] * np.finfo(w.dtype).eps * xp.abs(sums).max((-2, -1), keepdims=True)
        return v @ (adjoint(v) @ c @ v / xp.where(xp.abs(sums) > floor, sums, xp.nan)) @ adjoint(v)

    return solve


@lapack_binder(PINV, passes=40, library=True)
def pinv(xp: Any, signature: Signature) -> Bound:
    if signature.inputs[0].size == 0:
        return empty(xp, signature)
    factor = _svd(xp, signature)

    def results(a: Array, cutoff: Array) -> tuple[Array, Array]:
        u, s, vh = factor(a)
        kept = s > cutoff[..., None] * s[..., :1]
        return (adjoint(vh) * xp.where(kept, 1 / s, 0)[..., None, :]) @ adjoint(u), kept.sum(-1)

    return screened(xp, results)


@lapack_binder(QR, passes=40, library=True)
def qr(xp: Any, signature: Signature) -> Bound:
    complete = signature.attrs["complete"]

    def of_empty(a: Array) -> tuple[Array, Array]:
        q, r = empty(xp, signature)(a)
        return q + xp.eye(*q.shape[-2:], dtype=q.dtype), r

    if signature.inputs[0].size == 0:
        return of_empty
    if _suits_scipy(xp, signature):
        return screened(xp, partial(scipy.linalg.qr, mode="full" if complete else "economic", check_finite=False))
    return screened(xp, partial(xp.linalg.qr, mode="complete" if complete else "reduced"))


@kernel(NORM, passes=8)
def norm(xp: Any, x: Array, *, axes: tuple[int, ...], p: float) -> Array:
    # XLA fuses the scaling of a small array for less than a branch costs.
    if p != 2 or (xp is not np and (type(x.size) is not int or x.size <= 1 << 12)):
        return _scaled_norm(xp, x, axes, p)
    every, others, info = range(x.ndim), [axis for axis in range(x.ndim) if axis not in axes], np.finfo(x.dtype)
    if xp is not np or (x.dtype == float32 and count(x.shape, axes) > 1 << 12):  # `einsum` would lose digits
        squares = _total(xp, xp.square(x), axes)
    else:
        squares = np.einsum(x, every, x, every, others)
    in_range = (squares > info.tiny / info.eps**2) & (squares < info.max)
    if xp is np:
        return np.sqrt(squares) if (in_range.all() if others else in_range) else _scaled_norm(np, x, axes, p)
    return lax.cond(in_range.all(), lambda: xp.sqrt(squares), lambda: _scaled_norm(xp, x, axes, p))


def _total(xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
    return summed(x, axes) if xp is np else xp.sum(x, axes)


def _scaled_norm(xp: Any, x: Array, axes: tuple[int, ...], p: float) -> Array:
    sizes = xp.abs(x)
    leading = sizes.max(axes, keepdims=True, initial=0) if p > 0 else sizes.min(axes, keepdims=True, initial=np.inf)
    scale = xp.where((leading > 0) & (leading < np.inf), leading, 1)
    ratios = sizes / scale
    size = xp.sqrt(_total(xp, xp.square(ratios), axes)) if p == 2 else _total(xp, ratios**p, axes) ** (1 / p)
    return size * scale.reshape(size.shape)
