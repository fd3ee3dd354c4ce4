"""Rank, the pseudo-inverse and least squares."""

from typing import Any, NamedTuple

from numpy.linalg import LinAlgError

from autodiff.linalg.factorizations import from_lower, svdvals
from tape import ops
from tape.ir.types import real_dtype
from tape.ops.linalg import matrices, precision, working_dtype
from tape.ops.linalg_factors import PINV, SVD
from tape.ops.linalg_ties import negligible, resolution
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor

__all__ = ["LstsqResult", "lstsq", "matrix_rank", "pinv"]


class LstsqResult(NamedTuple):
    x: Tensor
    residuals: Tensor
    rank: Tensor
    s: Tensor


def _rounding(a: Tensor) -> float:
    """The fraction of the largest singular value that rounding can leave in place of a zero."""
    return max(a.shape[-2:]) * precision(working_dtype(a.type))


def _pinv_and_rank(a: Tensor, rtol: Any) -> tuple[Tensor, Tensor]:
    dtype = real_dtype(matrices(a.type, "pinv").dtype)
    cutoff = ops.asarray(_rounding(a) if rtol is None else rtol, dtype)
    cutoff = ops.expanded(ops.stop_gradient(cutoff), a.shape[:-2])
    only_noise = rtol is None or (isinstance(rtol, int | float) and rtol <= resolution(dtype))
    if not (only_noise or unobserved()):
        # The op's rule takes what is cut off for zero. Where it is not, the part that remains turns differently.
        s, u, vh = apply(SVD, a, vectors=True)
        dropped = ops.where((s <= cutoff[..., None] * s[..., :1]) & ~negligible(s), s, 0)
        a = a - (u * dropped[..., None, :]) @ vh
    return apply(PINV, a, cutoff)


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse. Its derivatives are those at constant rank.

    Singular values up to `rtol` (or `rcond`) times the largest count as zero. The default is `max(m, n) * eps`.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("rcond and rtol are two names for one argument. Pass only one.")
    a = from_lower(as_tensor(a)) if hermitian else as_tensor(a)
    return _pinv_and_rank(a, rtol if rcond is None else rcond)[0]


def lstsq(a: Any, b: Any, rcond: Any = None) -> LstsqResult:
    """The shortest `x` that minimises `norm(a @ x - b)`, its squared residuals, and `a`'s rank and singular values.

    As in NumPy, `residuals` is empty unless `a` is tall and of full rank. For placeholders and stacks, tall is enough.
    """
    a, b = as_tensor(a), as_tensor(b)
    rows, columns = matrices(a.type, "lstsq").shape[-2:]
    if not b.ndim or b.shape[-2:][0] != rows:
        raise LinAlgError(f"cannot fit {a.type} @ x to {b.type}: the right side needs {rows} rows")
    dtype = working_dtype(a.type, b.type)
    a, targets = ops.cast(a, dtype), ops.cast(b[:, None] if b.ndim == 1 else b, dtype)
    inverse, rank = _pinv_and_rank(a, precision(dtype) if isinstance(rcond, int | float) and rcond < 0 else rcond)
    x = inverse @ targets
    if rows > columns and (thread.log.tracing or a.ndim > 2 or int(rank) == columns):
        misfit = a @ x - targets
        residuals = ops.sum(ops.real(misfit * ops.conj(misfit)), -2)
    else:
        residuals = ops.zeros((*x.shape[:-2], 0), real_dtype(dtype), device=a.device)
    return LstsqResult(x[..., 0] if b.ndim == 1 else x, residuals, rank, svdvals(a))


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `tol`, or else `rtol` times the largest. The default is `max(m, n) * eps`."""
    if tol is not None and rtol is not None:
        raise ValueError("pass only one of tol and rtol")
    a = ops.stop_gradient(A)
    if a.ndim < 2:
        return ops.astype(ops.any(a != 0), "int64")
    (s,) = apply(SVD, from_lower(a) if hermitian else a, vectors=False)
    if tol is None:
        return ops.sum(s > s[..., :1] * as_tensor(_rounding(a) if rtol is None else rtol)[..., None], -1)
    return ops.sum(s > as_tensor(tol)[..., None], -1)
