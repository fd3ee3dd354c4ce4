"""Functions of a matrix. Their derivatives need no basis of eigenvectors, so they are right at repeated eigenvalues."""

from collections.abc import Callable
from typing import Any, NamedTuple

from autodiff.linalg.divided_differences import divided_differences
from tape import ops
from tape.ops.linalg import EXPM, LOGM, SQRTM, adjoint, as_row, depth, hermitian_part, matrices
from tape.ops.linalg_factors import EIGH, POLAR
from tape.ops.singularities import remainder_of_order
from tape.recorder.record import apply, as_tensor
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor

__all__ = ["PolarResult", "expm", "logm", "matrix_function", "polar", "sqrtm"]


class PolarResult(NamedTuple):
    U: Tensor
    P: Tensor


def _square_matrix(a: Any) -> Tensor:
    """As in SciPy, a single number counts as a matrix."""
    a = as_tensor(a)
    return ops.reshaped(a, (1, 1)) if a.size == 1 and a.ndim < 2 else a


def expm(A: Any) -> Tensor:
    """The matrix exponential."""
    return apply(EXPM, _square_matrix(A))


def sqrtm(A: Any) -> Tensor:
    """The principal square root. Like `sqrt`, it gives NaN for a real matrix whose root is complex: cast that first."""
    return apply(SQRTM, _square_matrix(A))


def logm(A: Any) -> Tensor:
    """The principal logarithm. Like `log`, it gives NaN for a real matrix whose logarithm is complex."""
    return apply(LOGM, _square_matrix(A))


def polar(a: Any, side: str = "right") -> PolarResult:
    """`(U, P)` with `a == U @ P`, or `P @ U` if `side` is "left". `P` is Hermitian and positive semidefinite.

    `U` has the shape of `a`, and orthonormal columns or rows. The derivatives exist where `a` has full rank.
    """
    if side not in ("right", "left"):
        raise ValueError(f"side must be 'right' or 'left', not {side!r}")
    a = as_tensor(a)
    u = apply(POLAR, a)
    return PolarResult(u, hermitian_part(adjoint(u) @ a if side == "right" else a @ adjoint(u)))


def matrix_function(a: Any, f: Callable[[Tensor], Any]) -> Tensor:
    """`f` applied to the eigenvalues of the Hermitian matrix `a`: `(v * f(w)) @ v.mT.conj()` for `w, v = eigh(a)`.

    Unlike that formula, it has the right first and second derivatives where eigenvalues are repeated or close. Third
    derivatives in `a` are NaN. Of a matrix that is not Hermitian, it takes the Hermitian part.

    Args:
        f: an elementwise function written with `ad` ops. It may close over tensors that are differentiated too.
    """
    if not callable(f):
        raise TypeError(f"matrix_function takes the matrix and then a function, as in (a, ad.exp), and got {f!r}")
    a = as_tensor(a)
    a = hermitian_part(ops.cast(a, matrices(a.type, "matrix_function", square=True).dtype))
    fixed = ops.stop_gradient(a)
    w, v, _ = apply(EIGH, fixed, lower=True, vectors=True)

    def elementwise(x: Tensor) -> Tensor:
        y = as_tensor(f(ops.copy(x)))
        if y.shape != x.shape:
            raise ValueError(f"matrix_function needs an elementwise function, but from {x.type} this one made {y.type}")
        return y if y.type.inexact else ops.cast(y, x.dtype)

    values = elementwise(w)
    if unobserved() or a.size == 0:
        return (v * as_row(values)) @ adjoint(v)
    # The Taylor polynomial of degree two about `a` (Daleckii and Krein), in a step that is zero but is differentiated.
    step = adjoint(v) @ (a - fixed) @ v
    first, second, close = divided_differences(elementwise, w, values)
    unknown = remainder_of_order(3, size := ops.sum(step, (-2, -1), keepdims=True))
    for order, table in enumerate((first, second), 1):
        finite = ops.all(ops.isfinite(table), (-2, -1), keepdims=True)
        unknown = unknown + ops.where(finite, 0, remainder_of_order(order, size))
    linear, curved = (ops.where(ops.isfinite(table), table, 0) for table in (first, second))
    linear = linear * step
    # Element (i, j) is the sum over k of f[w[i], w[k], w[j]] * step[i, k] * step[k, j], with no table of three axes.
    apart = (linear @ step - step @ linear) / ops.where(close, 1, w[..., None] - as_row(w))
    quadratic = ops.where(close, ((curved * step) @ step + step @ (curved.mT * step)) * 0.5, apart)
    return v @ (ops.where(depth(a) == 0, as_row(values), 0) + linear + quadratic + unknown) @ adjoint(v)
