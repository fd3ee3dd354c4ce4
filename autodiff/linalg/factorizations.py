"""Eigenvalues, singular values and QR. A matrix that is not finite gives NaN."""

from typing import Any, NamedTuple

from tape import ops
from tape.errors import user_line
from tape.ops.linalg import CHOLESKY, INV, adjoint, as_row, depth, matrices, precision, triangular_solve
from tape.ops.linalg_factors import EIG, EIGH, QR, SVD
from tape.ops.linalg_ties import GUARD, OPAQUE, SHARE, loose, repeated, undetermined
from tape.recorder.record import apply, as_tensor
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor

__all__ = [
    "EigResult", "EighResult", "QRResult", "SVDResult", "eig", "eigh", "eigvals", "eigvalsh", "qr", "svd", "svdvals",
]  # fmt: skip


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _guarded_values(values: Tensor, flags: Tensor) -> Tensor:
    return apply(GUARD, apply(SHARE, values)[0], flags, order=2)


def _guarded(values: Tensor, flags: Tensor, *bases: tuple[Tensor, Tensor]) -> list[Tensor]:
    """The values, then each matrix of vectors, with unknown derivatives where their own flags say so."""
    values, value_probe, vector_probe = apply(SHARE, values)
    probe = as_row(vector_probe)
    vectors = [apply(GUARD, columns, as_row(free), probe, order=1) for columns, free in bases]
    return [apply(GUARD, values, flags, value_probe, order=2), *vectors]


def _reads_lower(UPLO: str) -> bool:
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return UPLO.upper() == "L"


def from_lower(a: Tensor) -> Tensor:
    """The Hermitian matrix that has the lower triangle of `a`."""
    matrices(a.type, "hermitian=True", square=True)
    below = depth(a)
    return ops.where(below > 0, a, ops.where(below < 0, adjoint(a), ops.real(a)))


def _as_standard(a: Any, b: Any, UPLO: str) -> tuple[Tensor, Tensor | None, bool]:
    """A matrix with the pair's eigenvalues, the Cholesky factor of `b`, and whether to read the lower triangle."""
    if b is None or isinstance(b, str):  # NumPy has UPLO second, and SciPy has `b`
        return as_tensor(a), None, _reads_lower(UPLO if b is None else b)
    a, b = as_tensor(a), as_tensor(b)
    if matrices(a.type, "eigh", square=True).shape[-1] != matrices(b.type, "eigh", square=True).shape[-1]:
        raise ValueError(f"eigh needs two matrices of one size, and got {a.type} and {b.type}")
    a, b = (a, b) if _reads_lower(UPLO) else (adjoint(a), adjoint(b))
    factor = apply(CHOLESKY, b, line=user_line())
    return (
        triangular_solve(factor, adjoint(triangular_solve(factor, from_lower(a), lower=True)), lower=True),
        factor,
        True,
    )


def eigh(a: Any, b: Any = None, UPLO: str = "L") -> EighResult:
    """The ascending eigenvalues, and eigenvectors as columns, of a Hermitian matrix. Only one triangle is read.

    With a positive definite `b`, they solve `a @ v == (b @ v) * w`, and `v.mT.conj() @ b @ v` is the identity.
    """
    a, factor, lower = _as_standard(a, b, UPLO)
    if factor is not None:
        w, v = eigh(a)
        return EighResult(w, triangular_solve(adjoint(factor), v, lower=False))
    w, v, _ = apply(EIGH, a, lower=lower, vectors=True)
    if unobserved():
        return EighResult(w, v)
    flags = repeated(w)
    return EighResult(*_guarded(w, flags, (v, flags)))


def eigvalsh(a: Any, b: Any = None, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    a, _, lower = _as_standard(a, b, UPLO)
    w, *vectors = apply(EIGH, a, lower=lower, vectors=not unobserved())
    return _guarded_values(w, repeated(w)) if vectors else w


def eig(a: Any) -> EigResult:
    """The eigenvalues, and eigenvectors of length one as columns. Both are always complex."""
    w, v = apply(EIG, as_tensor(a), vectors=True)
    if unobserved():
        return EigResult(w, v)
    # A repeated value with nearly parallel vectors is a Jordan block's. It has no derivative, and no basis is left
    # in which to differentiate the other vectors.
    flags, condition = repeated(w), ops.sum(ops.abs(apply(INV, ops.stop_gradient(v))), -1)
    defective = flags & ~(condition < precision(w.dtype) ** -0.25)
    flags = flags | ops.any(defective, -1, keepdims=True)
    w, v = _guarded(w, flags, (v, flags))
    return EigResult(apply(OPAQUE, w, defective, w, lenient=False), v)


def eigvals(a: Any) -> Tensor:
    """The eigenvalues, which are always complex."""
    return apply(EIG, as_tensor(a), vectors=False)[0] if unobserved() else eig(a).eigenvalues


def _completed(columns: Tensor, plain: Tensor, flags: Tensor | None) -> Tensor:
    """An orthonormal basis of the whole space. The added columns depend on `plain`, and are free if a flag is set."""
    rest = apply(QR, plain, complete=True)[0][..., columns.shape[-1] :]
    if flags is not None:
        rest = apply(GUARD, rest, ops.any(flags, -1, keepdims=True)[..., None], order=1)
    return ops.concat([columns, rest], -1)


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`(U, S, Vh)`, with `S` descending and `a == (U * S) @ Vh`; or `S` alone if `compute_uv` is false.

    With `full_matrices`, `U` and `Vh` are completed to squares. With `hermitian`, only the lower triangle is read.
    """
    a = from_lower(as_tensor(a)) if hermitian else as_tensor(a)
    if not compute_uv:
        return svdvals(a)
    s, u, vh = apply(SVD, a, vectors=True)
    wide = a.shape[-2] < a.shape[-1]
    long, short = (vh.mT, u) if wide else (u, vh.mT)
    plain, free = long, None
    if not unobserved():
        tied, free = repeated(s), loose(s, a)
        flags = tied if free is None else tied | free
        s, long, short = _guarded(s, flags, (long, flags), (short, tied))
    if full_matrices and long.shape != short.shape:
        long = _completed(long, plain, free)
    return SVDResult(short, s, long.mT) if wide else SVDResult(long, s, short.mT)


def svdvals(x: Any, /) -> Tensor:
    """The singular values, descending."""
    x = as_tensor(x)
    s, *vectors = apply(SVD, x, vectors=not unobserved())
    return _guarded_values(s, undetermined(s, x)) if vectors else s


def qr(a: Any, mode: str = "reduced") -> Any:
    """`(Q, R)`, with orthonormal columns in `Q`, `R` upper triangular and `a == Q @ R`.

    Mode "complete" makes `Q` square, "r" gives `R` alone, and "raw" gives NumPy's `(h, tau)`.
    """
    if mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f"mode must be 'reduced', 'complete', 'r' or 'raw', not {mode!r}")
    q, r = apply(QR, as_tensor(a), complete=mode == "complete")
    return r if mode == "r" else _reflections(q, r) if mode == "raw" else QRResult(q, r)


def _reflections(q: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Householder's vectors are the lower factor of `I - q`, and their weights are its pivots: 0, or at least 1."""
    *stack, rows, count = q.shape
    rest = ops.eye(rows, count, dtype=q.dtype, device=q.device) - q
    h = ops.concat([r, ops.zeros_like(r, shape=(*stack, rows - count, r.shape[-1]))], -2)
    tau = ops.zeros_like(q, shape=(*stack, count))
    for k in range(count):
        pivot = rest[..., k, k]
        skipped = ops.abs(pivot) < 0.5
        tau[..., k] = ops.where(skipped, 0, pivot)
        column = ops.where(skipped[..., None], 0, rest[..., k] / pivot[..., None])
        h[..., k + 1 :, k] = column[..., k + 1 :]
        rest = rest - column[..., None] * rest[..., k : k + 1, :]
    return h.mT, tau
