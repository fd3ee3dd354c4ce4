"""Sparse linear systems. A derivative is one more solve, with the same factors."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as theirs
from scipy.sparse import csc_array

from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import HoldsTensors, holds_tensors
from autodiff.scipy._callbacks import COUNT, Function, at_stake, eager_only, floats, solved, values
from autodiff.scipy.sparse._building import tril, triu
from autodiff.scipy.sparse._tensor import SparseTensor, is_sparse, sparse_tensor
from autodiff.structured.equations import as_root
from tape import ops
from tape.errors import user_line
from tape.ops.implicit import CONVERGED, solve_with
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = [
    "LinearOperator", "aslinearoperator", "bicgstab", "cg", "factorized", "gmres", "minres", "splu", "spsolve",
    "spsolve_triangular",
]  # fmt: skip

KEPT_MATRICES, KEPT_ENTRIES = 8, 1 << 23  # how many factorizations are remembered, besides the last, and how large
_recent: list[tuple[tuple[Any, ...], Any]] = []


def assembled(size: int, data: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> csc_array:
    matrix = csc_array((data, (rows.astype(np.intc), columns.astype(np.intc))), (size, size))
    matrix.eliminate_zeros()
    return matrix


def _factors(size: int, options: tuple[Any, ...], *entries: np.ndarray) -> Any:
    """The LU factors of a matrix, which are found by its contents: a later solve may be in another program."""
    key = (size, options, entries[0].dtype)
    for (known, *arrays), factors in reversed(_recent):
        if known == key and all(map(np.array_equal, arrays, entries)):
            return factors
    settings = {name: dict(value) if name == "options" else value for name, value in options}
    factors = theirs.splu(assembled(size, *entries), **settings)
    kept = _recent[-KEPT_MATRICES:]
    while sum(old.nnz for _, old in kept) > KEPT_ENTRIES:
        del kept[0]
    _recent[:] = [*kept, ((key, *map(np.copy, entries)), factors)]
    return factors


@dataclass(frozen=True)
class _Direct:
    """Solves by SuperLU. If it is `lenient`, a singular matrix gives a warning and NaN, as in `spsolve`."""

    options: tuple[Any, ...] = ()
    lenient: bool = False

    def __call__(self, b: np.ndarray, *entries: np.ndarray, transposed: bool) -> np.ndarray:
        try:
            return _factors(len(b), self.options, *entries).solve(b, "H" if transposed else "N")
        except RuntimeError as error:
            if not self.lenient or "singular" not in str(error):
                raise
            warnings.warn("Matrix is exactly singular", theirs.MatrixRankWarning, stacklevel=1)
            return np.full_like(b, np.nan)


def square(A: Any) -> SparseTensor:
    matrix = sparse_tensor(A)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"matrix must be square (has shape {matrix.shape})")
    return matrix


def _solve(matrix: SparseTensor, b: Any, solver: _Direct, adjoint: bool = False) -> Tensor:
    (data, b), places = floats(matrix.values, b), list(map(ops.asarray, matrix.entries[1:]))
    if b.ndim not in (1, 2) or len(b) != matrix.shape[0]:
        raise ValueError(f"matrix - rhs dimension mismatch ({matrix.shape} - {b.shape})")
    (rows, columns), weights = (places[::-1], ops.conj(data)) if adjoint else (places, data)

    def product(x: Tensor) -> Tensor:
        terms = (weights if x.ndim == 1 else weights[:, None]) * ops.gather(x, [columns])
        return ops.scatter(ops.zeros_like(x), terms, [rows], add=True)

    return solve_with(solver, [data, *places], product, b, user_line(), adjoint)


@stands_for(theirs.spsolve)
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    """The `x` for which `A @ x == b`."""
    dense = b.toarray() if is_sparse(b) else b
    x = _solve(square(A), dense, _Direct((("permc_spec", permc_spec),) * bool(permc_spec), lenient=True))
    if x.ndim == 2 and x.shape[1] == 1:
        return x[:, 0]
    return SparseTensor(*sparse_tensor(x).entries, x.shape, "csc", sparse_tensor(b).is_matrix) if dense is not b else x


@stands_for(theirs.spsolve_triangular)
def spsolve_triangular(A: Any, b: Any, lower: bool = True, unit_diagonal: bool = False, **hints: Any) -> Tensor:
    """`spsolve` from one triangle of `A`."""
    part = tril(square(A), -unit_diagonal) if lower else triu(square(A), int(unit_diagonal))
    part = part + scipy.sparse.identity(part.shape[0], bool) if unit_diagonal else part
    return _solve(part, b, _Direct((("permc_spec", "NATURAL"), ("diag_pivot_thresh", 0))))


class SuperLU(HoldsTensors):
    """The LU factors of a sparse matrix. `solve` is differentiable in the matrix and in the right side."""

    def __init__(self, A: Any, **options: Any) -> None:
        self.matrix, self.shape = square(A).copy(), A.shape
        self.own = None if holds_tensors(A) else theirs.splu(A, **options)
        given = {key: tuple(x.items()) if key == "options" else x for key, x in options.items() if x is not None}
        self.solver = _Direct(tuple(given.items()))
        if self.own is None and not thread.log.tracing:  # a singular matrix raises now
            _factors(
                self.shape[0], self.solver.options, floats(self.matrix.values)[0].numpy(), *self.matrix.entries[1:]
            )

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        """The `x` for which `A @ x == rhs`. With "T" or "H", `A` is transposed, or conjugated too."""
        if self.own is not None and not holds_tensors(rhs):
            return self.own.solve(rhs, trans)
        if trans not in ("N", "T", "H"):
            raise ValueError("trans must be N, T, or H")
        if trans == "T":
            return ops.conj(self.solve(ops.conj(rhs), "H"))
        return _solve(self.matrix, rhs, self.solver, adjoint=trans == "H")

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("own") is None:
            raise AttributeError(f"`{name}` is not supported on the factors of a matrix of Tensors. Only `solve` is.")
        return getattr(self.own, name)


@stands_for(theirs.splu, always=True)
def splu(A: Any, **options: Any) -> SuperLU:
    """The LU factors of a sparse matrix."""
    return SuperLU(A, **options)


@stands_for(theirs.factorized, always=True)
def factorized(A: Any) -> Function:
    """A function that solves systems with this matrix."""
    return SuperLU(A).solve


@dataclass(frozen=True)
class _Iterative:
    """Solves for a derivative by one of SciPy's Krylov methods, or if that fails by SuperLU."""

    method: Function
    rtol: float

    def __call__(self, vector: Any, x: Any, entries: Any, transposed: bool) -> list[np.ndarray]:
        (b,), matrix = vector, assembled(len(x[0]), *entries)
        solution, failed = self.method(
            matrix.conj().T if transposed else matrix, b, rtol=self.rtol, maxiter=len(b) + 20
        )
        return [_Direct()(b, *entries, transposed=transposed) if failed else solution]


def _iterative(method: Function) -> Function:
    @stands_for(method, always=True)
    def solver(A: Any, b: Any, x0: Any = None, M: Any = None, **options: Any) -> tuple[Any, Any]:
        """SciPy's solution and status. `A` may be a LinearOperator whose function closes over Tensors."""
        is_operator = isinstance(A, theirs.LinearOperator)
        if not (holds_tensors(A, b, x0, M) or (is_operator and at_stake(A.matvec(np.ones(A.shape[1]))))):
            return method(A, b, x0, M=M, **options)
        eager_only(method.__name__, callback=options.get("callback"))
        matrix, shift = A if is_operator else square(A), options.pop("shift", 0)
        data, b = floats(np.zeros(0, A.dtype) if is_operator else matrix.values, ops.reshape(b, -1))
        if not is_operator and (isinstance(shift, Tensor) or shift):
            matrix = matrix - sparse_tensor(scipy.sparse.identity(b.size, b.dtype)) * shift
            data, shift = ops.cast(matrix.values, b.dtype), 0
        entries = [] if is_operator else [data, *map(ops.asarray, matrix.entries[1:])]
        product = lambda v: ops.asarray(matrix @ v) - shift * v  # noqa: E731
        functions = {"A": (product, b.type)} if is_operator else {}
        if holds_tensors(M) or (isinstance(M, _FromFunctions) and holds_tensors(M.functions[0](np.ones(b.size)))):
            functions["M"] = lambda v: M @ v, b.type

        def solve(b: Any, x0: Any, *entries: Any, **functions: Function) -> dict[str, Any]:
            given = {key: theirs.LinearOperator((b.size,) * 2, f, dtype=b.dtype) for key, f in functions.items()}
            A = assembled(b.size, *entries).tocsr() if entries else given["A"]
            return dict(zip(("x", "info"), method(A, b, x0, M=given.get("M", M), **values(options)), strict=True))

        inputs = [b, ops.zeros_like(b) if x0 is None else ops.reshape(x0, -1), *entries]
        found = solved(method.__name__, solve, inputs, {"x": b.type, "info": COUNT}, functions)
        x, info = ops.cast(ops.asarray(found["x"]), b.dtype), ops.asarray(found["info"])
        message = f"the answer of {method.__name__} has no derivative, since it did not converge: its status is {{}}"

        def residual(x: Tensor) -> list[Tensor]:  # only derivatives run this
            return [
                apply(CONVERGED, ops.ones((), b.dtype), info == 0, info, message=message, line=user_line())
                * (product(x) - b)
            ]

        tolerance = max(min(values(options.get("rtol", 1e-5)), 1e-8), 100 * float(np.finfo(b.dtype).eps))
        adjoint = None if is_operator else _Iterative(theirs.cg if method is theirs.cg else theirs.bicgstab, tolerance)
        return as_root(residual, [x], None, adjoint, entries)[0] if at_stake(product(x), b) else x, found["info"]

    return solver


bicgstab, cg, gmres, minres = (_iterative(getattr(theirs, name)) for name in ("bicgstab", "cg", "gmres", "minres"))


class LinearOperator(theirs.LinearOperator):
    """SciPy's operator. One that is made from functions may be applied to Tensors, and they may close over some."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(_FromFunctions) if cls is LinearOperator else super().__new__(cls)


class _FromFunctions(LinearOperator):
    def __init__(
        self, shape: Any, matvec: Any, rmatvec: Any = None, matmat: Any = None, dtype: Any = None, rmatmat: Any = None
    ) -> None:
        self.functions = matvec, rmatvec
        super().__init__(dtype or ops.asarray(matvec(np.zeros(shape[1]))).dtype, shape)

    def _matvec(self, x: Any) -> Any:
        return self.functions[0](x)

    def _adjoint(self) -> Any:
        if self.functions[1] is None:
            raise NotImplementedError("rmatvec is not defined")
        return _FromFunctions(self.shape[::-1], *self.functions[::-1], dtype=self.dtype)

    def matvec(self, x: Any) -> Any:
        result = self._matvec(x)
        shape = (self.shape[0], *np.shape(x)[1:])
        return (
            ops.reshape(result, shape)
            if holds_tensors(result) and at_stake(result)
            else np.reshape(values(result), shape)
        )

    def dot(self, x: Any) -> Any:
        if isinstance(x, Tensor | np.ndarray) and x.ndim == 1:
            return self.matvec(x)
        return ops.stack(list(map(self.matvec, x.T)), 1) if isinstance(x, Tensor) and x.ndim else super().dot(x)


@stands_for(theirs.aslinearoperator, always=True)
def aslinearoperator(A: Any) -> Any:
    """A matrix as a LinearOperator."""
    if not (is_sparse(A) or isinstance(A, Tensor | np.ndarray)):
        return theirs.aslinearoperator(A)
    return _FromFunctions(A.shape, lambda v: A @ v, lambda v: A.conj().T @ v, dtype=A.dtype)
