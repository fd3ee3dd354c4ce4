"""Factorizations, eigenvalues and singular values."""

from typing import Any

import numpy as np
import scipy.linalg

from autodiff import arrays, linalg
from autodiff.scipy._callbacks import floats, solved
from autodiff.scipy.linalg._arguments import matrix, on_matrices
from autodiff.scipy.linalg._systems import row_order
from autodiff.structured.equations import as_root
from tape import ops
from tape.ir.types import type_of
from tape.ops.linalg import depth, int32
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = [
    "cho_factor", "cholesky", "eig", "eigh", "eigh_tridiagonal", "eigvals", "eigvalsh", "eigvalsh_tridiagonal", "lu",
    "lu_factor", "polar", "qr", "svd", "svdvals",
]  # fmt: skip


@on_matrices(scipy.linalg.cholesky, "a")
def cholesky(a: Any, lower: bool = False) -> Tensor:
    """The Cholesky factor: the upper one, unless `lower` is set."""
    return linalg.cholesky(matrix(a), upper=not lower)


@on_matrices(scipy.linalg.cho_factor, "a")
def cho_factor(a: Any, lower: bool = False) -> tuple[Tensor, bool]:
    """The Cholesky factor in one triangle of `a`, and which that is, for `cho_solve`."""
    a = matrix(a)
    return ops.where(depth(a) >= 0 if lower else depth(a) <= 0, linalg.cholesky(a, upper=not lower), a), lower


def _lu_tangent(vector: Any, x: Any, data: Any, transposed: bool) -> list[np.ndarray]:
    """Solves `dL @ U + L @ dU = R`, for the two factors in one matrix."""
    (right,), (both,) = vector, x
    lower, upper = np.tril(both, -1) + np.eye(len(both)), np.triu(both)
    if transposed:
        right = np.tril(lower.conj().T @ np.tril(right, -1), -1) + np.triu(np.triu(right) @ upper.conj().T)
    half = scipy.linalg.solve_triangular(lower, right, "C" if transposed else "N", lower=True, check_finite=False)
    inner = scipy.linalg.solve_triangular(upper.conj(), half.T, "N" if transposed else "C", check_finite=False).T
    return [inner if transposed else lower @ np.tril(inner, -1) + np.triu(inner) @ upper]


def _factors(both: Tensor) -> tuple[Tensor, Tensor]:
    count = min(both.shape)
    return ops.tril(both[:, :count], k=-1) + ops.eye(len(both), count, dtype=both.dtype), ops.triu(both[:count])


def _one_matrix(a: Tensor, function: str) -> Tensor:
    if a.ndim != 2:
        raise ValueError(f"with Tensors, {function} takes one matrix, not {a.type}. For a stack, use ad.vmap.")
    return floats(a)[0]


def _packed_lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both factors in one matrix, the pivots, and the order of the rows."""

    def factor(a: np.ndarray) -> dict[str, Any]:
        return dict(zip(("both", "pivots"), scipy.linalg.get_lapack_funcs("getrf", [a])(a), strict=False))

    count = min(a.shape)
    found = solved("lu", factor, [a], {"both": a.type, "pivots": type_of((count,), int32)})
    known, order = ops.asarray(found["both"])[:count, :count], row_order(found["pivots"], len(a))
    a = a[order]
    (both,) = as_root(lambda both: [ops.matmul(*_factors(both)) - a[:count, :count]], [known], None, _lu_tangent)
    if a.shape[1] > count:
        both = ops.concat([both, linalg.solve_triangular(both, a[:, count:], lower=True, unit_diagonal=True)], 1)
    elif len(a) > count:
        both = ops.concat([both, linalg.solve_triangular(both, a[count:].T, "T").T])
    return both, ops.asarray(found["pivots"]), order


@on_matrices(scipy.linalg.lu_factor, "a")
def lu_factor(a: Any) -> tuple[Tensor, Tensor]:
    """The LU factors in one matrix, and the pivots, for `lu_solve`."""
    return _packed_lu(_one_matrix(a, "lu_factor"))[:2]


@on_matrices(scipy.linalg.lu, "a")
def lu(a: Any, permute_l: bool = False, p_indices: bool = False) -> tuple[Tensor, ...]:
    """`P`, `L` and `U`, whose product is `a`."""
    both, _, order = _packed_lu(_one_matrix(a, "lu"))
    (lower, upper), places = _factors(both), ops.argsort(order)
    if permute_l:
        return lower[places], upper
    return ops.cast(places, int32) if p_indices else ops.real(ops.eye(len(a), dtype=both.dtype))[places], lower, upper


@on_matrices(scipy.linalg.qr, "a")
def qr(a: Any, mode: str = "full", pivoting: bool = False) -> tuple[Tensor, ...]:
    """`Q` and `R`, or with mode "r" only `R`; then with `pivoting` the order of the columns."""
    if mode not in ("full", "qr", "r", "economic"):
        raise ValueError(f"with Tensors, mode must be 'full', 'r' or 'economic', not {mode!r}")
    orders = []
    if pivoting:
        choose = lambda a: {"order": scipy.linalg.qr(a, mode="r", pivoting=True)[1]}  # noqa: E731
        found = solved("qr", choose, [_one_matrix(a, "qr with pivoting")], {"order": type_of(a.shape[1:], int32)})
        orders = [ops.asarray(found["order"])]
    q, r = linalg.qr(a[:, orders[0]] if pivoting else a, "reduced" if mode == "economic" else "complete")
    return (r, *orders) if mode == "r" else (q, r, *orders)


@on_matrices(scipy.linalg.svd, "a")
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`U`, the singular values, and `Vh`."""
    return linalg.svd(a, full_matrices, compute_uv)


@on_matrices(scipy.linalg.svdvals, "a")
def svdvals(a: Any) -> Tensor:
    """The singular values, descending."""
    return linalg.svdvals(a)


@on_matrices(scipy.linalg.polar, "a")
def polar(a: Any, side: str = "right") -> tuple[Tensor, Tensor]:
    """The unitary factor, and the positive semidefinite one."""
    return linalg.polar(a, side)


def _in_scipys_order(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """The places among `w` of the generalised eigenvalues, as LAPACK lists them."""

    def match(a: Any, b: Any, w: Any) -> dict[str, Any]:
        return {"order": scipy.optimize.linear_sum_assignment(abs(scipy.linalg.eigvals(a, b)[:, None] - w))[1]}

    return ops.asarray(
        solved("eig", match, [_one_matrix(a, "eig with b"), b, w], {"order": type_of(w.shape, int32)})["order"]
    )


@on_matrices(scipy.linalg.eig, "a", "b")
def eig(a: Any, b: Any = None, *, right: bool = True) -> Any:
    """The eigenvalues, and the vectors. Inside `jit` those are complex even where SciPy's are real."""
    standard = a if b is None else linalg.solve(b, a)
    w, *vectors = linalg.eig(standard) if right else [linalg.eigvals(standard)]
    if b is not None:
        order = _in_scipys_order(a, b, w)
        w, vectors = w[order], [v[:, order] for v in vectors]
    if right and not (thread.log.tracing or standard.type.kind == "c" or ops.any(ops.imag(w) != 0)):
        return w, ops.real(vectors[0])
    return (w, *vectors) if right else w


@on_matrices(scipy.linalg.eigvals, "a", "b")
def eigvals(a: Any, b: Any = None) -> Tensor:
    """The eigenvalues, which are complex."""
    return eig(a, b, right=False, check_finite=False)


@on_matrices(scipy.linalg.eigh, "a", "b")
def eigh(
    a: Any,
    b: Any = None,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
) -> Any:
    """The ascending eigenvalues of a Hermitian matrix or pair, and the vectors. One triangle is read."""
    triangle = "L" if lower else "U"
    w, *vectors = [linalg.eigvalsh(a, b, triangle)] if eigvals_only else linalg.eigh(a, b, triangle)
    kept: Any = slice(None)
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if subset_by_value is not None or not 0 <= first <= last < w.shape[-1]:
            raise ValueError("Requested eigenvalue indices are not valid, or a subset is also requested by value.")
        kept = slice(first, last + 1)
    elif subset_by_value is not None:
        kept = (w > subset_by_value[0]) & (w <= subset_by_value[1])
    return w[..., kept] if eigvals_only else (w[..., kept], vectors[0][..., kept])


@on_matrices(scipy.linalg.eigvalsh, "a", "b")
def eigvalsh(
    a: Any, b: Any = None, lower: bool = True, subset_by_index: Any = None, subset_by_value: Any = None
) -> Any:
    """The values of `eigh`."""
    subset = {"subset_by_index": subset_by_index, "subset_by_value": subset_by_value}
    return eigh(a, b, lower=lower, eigvals_only=True, check_finite=False, **subset)


@on_matrices(scipy.linalg.eigh_tridiagonal, "d", "e")
def eigh_tridiagonal(d: Any, e: Any, eigvals_only: bool = False, select: Any = "a", select_range: Any = None) -> Any:
    """`eigh` of a tridiagonal matrix, which is formed."""
    if d.ndim != 1 or e.shape != (d.size - 1,):
        raise ValueError(f"d ({d.size}) must have one more element than e ({e.size})")
    subsets = {"a": {}, "v": {"subset_by_value": select_range}, "i": {"subset_by_index": select_range}}
    subset = subsets["avi"[select] if isinstance(select, int) else select[0].lower()]
    return eigh(arrays.diag(d) + arrays.diag(e, -1), eigvals_only=eigvals_only, check_finite=False, **subset)


@on_matrices(scipy.linalg.eigvalsh_tridiagonal, "d", "e")
def eigvalsh_tridiagonal(d: Any, e: Any, select: Any = "a", select_range: Any = None) -> Any:
    """The values of `eigh_tridiagonal`."""
    return eigh_tridiagonal(d, e, True, select, select_range, check_finite=False)
