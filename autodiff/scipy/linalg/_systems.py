"""Linear systems and least squares."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from autodiff import arrays, linalg
from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import floats, solved
from autodiff.scipy._windows import extended
from autodiff.scipy.linalg._arguments import from_triangle, matrix, on_matrices
from autodiff.scipy.linalg._matrices import toeplitz
from tape import ops
from tape.errors import user_line
from tape.ir.types import int64, type_of
from tape.ops.implicit import solve_with
from tape.ops.linalg import depth, precision, working_dtype
from tape.recorder.tensor import Tensor

__all__ = [
    "cho_solve", "det", "inv", "lstsq", "lu_solve", "norm", "pinv", "pinvh", "solve", "solve_banded", "solve_toeplitz",
    "solve_triangular", "solveh_banded",
]  # fmt: skip

# For each structure that may be assumed, how far below and above the diagonal a matrix is read.
BANDS = {"diagonal": (0, 0), "tridiagonal": (1, 1), "upper triangular": (0, np.inf), "lower triangular": (np.inf, 0)}


def _assumed(a: Tensor, structure: str | None, lower: bool) -> Tensor:
    if structure in (None, "gen", "general", "banded"):
        return a
    if structure in BANDS:
        return ops.where((depth(a) <= BANDS[structure][0]) & (-depth(a) <= BANDS[structure][1]), a, 0)
    if structure not in ("sym", "symmetric", "her", "hermitian", "pos", "positive definite"):
        raise ValueError(f"{structure} is not a recognized matrix structure")
    return from_triangle(a, lower, hermitian=not structure.startswith("sym"))


@on_matrices(scipy.linalg.solve, "a", "b")
def solve(a: Any, b: Any, lower: bool = False, assume_a: str | None = None, transposed: bool = False) -> Tensor:
    """The `x` for which `a @ x == b`. Only the part of `a` that `assume_a` implies is read."""
    a, b = _assumed(matrix(a), assume_a, lower), ops.array(b, ndmin=1)
    a = a.mT if transposed else a
    if assume_a in ("pos", "positive definite"):
        return linalg.cho_solve((linalg.cholesky(a), True), b)
    return linalg.solve(a, b)


@on_matrices(scipy.linalg.inv, "a")
def inv(a: Any, assume_a: str | None = None, lower: bool = False) -> Tensor:
    """The inverse."""
    return linalg.inv(_assumed(a, assume_a, lower))


@on_matrices(scipy.linalg.det, "a")
def det(a: Any) -> Tensor:
    """The determinant, in double precision."""
    return ops.cast(linalg.det(a), np.result_type(a.dtype, float))


@on_matrices(scipy.linalg.norm, "a")
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """A norm of a vector or a matrix."""
    return linalg.norm(a, ord, axis, keepdims)


@on_matrices(scipy.linalg.solve_triangular, "a", "b")
def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """`solve` from one triangle of `a`."""
    return linalg.solve_triangular(a, b, trans, lower, unit_diagonal)


@on_matrices(scipy.linalg.cho_solve, "b")
def cho_solve(c_and_lower: Any, b: Any) -> Tensor:
    """`solve` from the result of `cho_factor`."""
    return linalg.cho_solve(c_and_lower, b)


def row_order(pivots: Any, count: int) -> Tensor:
    """The order into which LAPACK's swaps put so many rows."""

    def swap(pivots: np.ndarray) -> dict[str, Any]:
        order = np.arange(count)
        for row, other in enumerate(pivots):
            order[row], order[other] = order[other], order[row]
        return {"order": order}

    return ops.asarray(solved("lu", swap, [pivots], {"order": type_of((count,), int64)})["order"])


@on_matrices(scipy.linalg.lu_solve, "b")
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0) -> Tensor:
    """`solve` from the result of `lu_factor`. With `trans` 1 the matrix is transposed, and with 2 conjugated too."""
    factors, pivots = lu_and_piv
    order = row_order(pivots, len(factors))
    if len(b) != len(factors):
        raise ValueError(f"Shapes of lu {np.shape(factors)} and b {b.shape} are incompatible")
    x = b if trans else b[order]
    for lower in (not trans, bool(trans)):
        x = linalg.solve_triangular(factors, x, trans, lower, unit_diagonal=lower)
    return x[ops.argsort(order)] if trans else x


def _band_product(band: Tensor, above: int, x: Tensor) -> Tensor:
    """Row `k` of `band` is the diagonal that is `above - k` places above the main one, by columns."""
    size, total = len(x), ops.zeros_like(x)
    for offset in range(max(above + 1 - len(band), 1 - size), min(above + 1, size)):
        part = slice(max(offset, 0), size + min(offset, 0))
        term = ops.reshape(band[above - offset, part], (-1, *[1] * (x.ndim - 1))) * x[part]
        total = total + extended(term, [(max(-offset, 0), max(offset, 0))])
    return total


@dataclass(frozen=True)
class _Banded:
    below: int
    above: int

    def __call__(self, b: np.ndarray, band: np.ndarray, transposed: bool) -> np.ndarray:
        if transposed:
            band = np.array([np.roll(row, k - self.above) for k, row in enumerate(band.conj())][::-1])
        widths = (self.above, self.below) if transposed else (self.below, self.above)
        return scipy.linalg.solve_banded(widths, band, b, check_finite=False)


def _check_band(band: Tensor, b: Tensor) -> None:
    if band.ndim != 2 or b.ndim not in (1, 2) or band.shape[1] != len(b):
        raise ValueError(
            f"shapes of ab and b are not compatible: {band.shape} and {b.shape}. For a stack, use ad.vmap."
        )


@on_matrices(scipy.linalg.solve_banded, "ab", "b")
def solve_banded(l_and_u: Any, ab: Any, b: Any) -> Tensor:
    """`solve` for a matrix that is given by its diagonals."""
    (below, above), (band, b) = map(int, l_and_u), floats(ab, b)
    _check_band(band, b)
    if below + above + 1 != len(band):
        raise ValueError(f"l+u+1 ({below + above + 1}) does not equal ab.shape[0] ({len(band)})")
    return solve_with(_Banded(below, above), [band], lambda x: _band_product(band, above, x), b, user_line())


@dataclass(frozen=True)
class _HermitianBanded:
    lower: bool

    def __call__(self, b: np.ndarray, band: np.ndarray, transposed: bool) -> np.ndarray:
        return scipy.linalg.solveh_banded(band, b, lower=self.lower, check_finite=False)


@on_matrices(scipy.linalg.solveh_banded, "ab", "b")
def solveh_banded(ab: Any, b: Any, lower: bool = False) -> Tensor:
    """`solve_banded` for a positive definite matrix, from the diagonals of one triangle."""
    half, b = floats(ab, b)
    _check_band(half, b)
    main, *others = half if lower else half[::-1]
    mirrored = [ops.conj(arrays.roll(row, k if lower else -k)) for k, row in enumerate(others, 1)]
    band = ops.stack([*mirrored[::-1], ops.cast(ops.real(main), b.dtype), *others][:: 1 if lower else -1])
    return solve_with(
        _HermitianBanded(bool(lower)), [half], lambda x: _band_product(band, len(others), x), b, user_line()
    )


@stands_for(scipy.linalg.solve_toeplitz)
def solve_toeplitz(c_or_cr: Any, b: Any, check_finite: bool = True) -> Tensor:
    """`solve` for a Toeplitz matrix, which is formed."""
    return solve(toeplitz(*c_or_cr) if isinstance(c_or_cr, tuple) else toeplitz(c_or_cr), b, check_finite=check_finite)


@on_matrices(scipy.linalg.lstsq, "a", "b")
def lstsq(a: Any, b: Any, cond: Any = None) -> tuple[Tensor, ...]:
    """The shortest `x` that minimises `norm(a @ x - b)`, its squared residuals, and `a`'s rank and singular values."""
    x, residuals, rank, s = linalg.lstsq(a, b, -1 if cond is None else cond)
    return x, residuals[..., 0] if b.ndim == 1 and residuals.size else residuals, rank, s


@on_matrices(scipy.linalg.pinv, "a")
def pinv(a: Any, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    """The pseudo-inverse. Singular values up to `atol` plus `rtol` times the largest count as zero."""
    if atol is not None:
        default = max(a.shape[-2:]) * precision(working_dtype(a.type))
        rtol = (default if rtol is None else rtol) + atol / linalg.svdvals(ops.stop_gradient(a))[..., 0]
    inverse = linalg.pinv(a, rtol=rtol)
    return (inverse, linalg.matrix_rank(a, rtol=rtol)) if return_rank else inverse


@on_matrices(scipy.linalg.pinvh, "a")
def pinvh(a: Any, atol: Any = None, rtol: Any = None, lower: bool = True, return_rank: bool = False) -> Any:
    """`pinv` of a Hermitian matrix, from one triangle."""
    return pinv(from_triangle(a, lower), atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)
