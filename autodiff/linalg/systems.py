"""Square systems: solving, inverting, determinants and the Cholesky factor."""

import math
from typing import Any, NamedTuple

from tape import ops
from tape.errors import user_line
from tape.ops.linalg import (
    CHOLESKY,
    DET,
    INV,
    LU,
    SHARED_ORDER,
    SLOGDET,
    SOLVE,
    TRIANGULAR_SOLVE,
    adjoint,
    matrices,
    working_dtype,
)
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "SlogdetResult", "cho_solve", "cholesky", "det", "inv", "slogdet", "solve", "solve_triangular",
    "tensorinv", "tensorsolve",
]  # fmt: skip


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def solve(a: Any, b: Any) -> Tensor:
    """The `x` for which `a @ x == b`. `b` is one vector, or else matrices. A singular `a` fails at the read."""
    a, b = as_tensor(a), as_tensor(b)
    shape, factors = a.shape, ()
    if len(shape) == 2 and type(n := shape[0]) is int and n == shape[1] and n >= SHARED_ORDER:  # for the gradient
        if (dtype := working_dtype(a.type, b.type)).itemsize > 2:
            factors = apply(LU, ops.cast(a, dtype))
    return apply(SOLVE, a, b, *factors, adjoint=False, line=user_line())


def inv(a: Any) -> Tensor:
    """The inverse. A singular matrix fails at the read."""
    return apply(INV, as_tensor(a), line=user_line())


def det(a: Any) -> Tensor:
    """The determinant. Its derivatives of every order are right at singular matrices too."""
    return apply(DET, as_tensor(a))


def slogdet(a: Any) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its absolute value."""
    return SlogdetResult(*apply(SLOGDET, as_tensor(a)))


def cholesky(a: Any, /, *, upper: bool = False, check: bool = True) -> Tensor:
    """The lower triangular `L` for which `L @ L.mT.conj() == a`, or with `upper` its adjoint.

    Only that triangle of `a` is read. If `a` is not positive definite, the call raises `LinAlgError`; on
    placeholders the read does. With `check=False` the op stays lazy, and such a matrix gives NaN.
    """
    a = as_tensor(a)
    matrices(a.type, "cholesky", square=True)
    factor = apply(CHOLESKY, a.mT if upper else a, **({"line": user_line()} if check else {}))
    if check and not thread.log.tracing:
        thread.log.read(factor)
    return factor.mT if upper else factor


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """`solve` from one triangle of `a`, as in SciPy. `trans` 1 or "T" transposes `a`; 2 or "C" conjugates it too.

    `overwrite_b` and `check_finite` change nothing. A zero on the diagonal fails at the read.
    """
    a = as_tensor(a)
    matrices(a.type, "solve_triangular", square=True)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    return apply(
        TRIANGULAR_SOLVE, a, as_tensor(b), lower=bool(lower), unit_diagonal=bool(unit_diagonal), line=user_line()
    )


def cho_solve(c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Tensor:
    """`solve(a, b)` from `(factor, lower)`: a Cholesky factor of `a`, and whether it is the lower one. As in SciPy."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError("cho_solve takes a pair first, as in cho_solve((ad.linalg.cholesky(a), True), b)")
    factor, lower, b = as_tensor(c_and_lower[0]), c_and_lower[1], as_tensor(b)
    if b.ndim == 1 and factor.ndim > 2:
        return cho_solve((factor, lower), b[:, None])[..., 0]
    half = solve_triangular(factor, b, "N" if lower else "C", lower)
    return solve_triangular(factor, half, "C" if lower else "N", lower)


def tensorinv(a: Any, ind: int = 2) -> Tensor:
    """The inverse of `a` as a matrix whose rows are its first `ind` axes. The result has those axes last."""
    a = as_tensor(a)
    if ind <= 0:
        raise ValueError(f"ind must be positive, not {ind}")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return ops.reshape(inv(ops.reshaped(a, (math.prod(rows), math.prod(columns)))), (*columns, *rows))


def tensorsolve(a: Any, b: Any, axes: Any = None) -> Tensor:
    """The `x` for which `tensordot(a, x, x.ndim) == b`, once the given axes of `a` have been moved last."""
    a, b = as_tensor(a), as_tensor(b)
    if axes is not None:
        a = ops.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    shape = a.shape[b.ndim :]
    matrix = ops.reshaped(a, (math.prod(a.shape[: b.ndim]), math.prod(shape)))
    return ops.reshape(solve(matrix, ops.reshaped(b, (b.size,))), shape)
