"""Kernels for linear systems and the Cholesky factor."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.linalg import LinAlgError
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from backends.costs import FUTILE_THREADS, lapack_work
from backends.numpy.blas_threads import on_one_thread
from backends.registry import NUMPY, XLA, Array, Binder, Bound, barrier, binder, by_platform, require
from backends.xla.routines import as_routine
from tape.ir.schema import Schema, Signature
from tape.ir.types import HALVES, float32, type_of
from tape.ops.linalg import CHOLESKY, INV, LU, SOLVE, TRIANGULAR_SOLVE

LOOPED_ORDER = 24  # from here on, a matrix takes longer than a call from Python
PARTS = 8  # into which a stack is split, to find the matrices that fail
TINY = 100  # elements, for which no routine uses threads


def diagonal(xp: Any, a: Array) -> Array:
    """The diagonals of square matrices. On XLA a strided slice fuses with its users, and a gather would not."""
    if xp is np:
        return a.diagonal(0, -2, -1)
    n = a.shape[-1]
    return a.reshape(*a.shape[:-2], n * n)[..., :: n + 1]


def adjoint(a: Array) -> Array:
    return a.mT.conj() if a.dtype.kind == "c" else a.mT


def lapack_binder(*schemas: Schema, **traits: Any) -> Callable[[Binder], Binder]:
    """`binder`, for a kernel that calls LAPACK and takes any size. On NumPy it gets one thread, unless that is large.

    NumPy and SciPy each have a pool of BLAS threads, which spin for a long while after their work. A call that
    uses one pool while the other spins stalls for 8 ms.
    """

    def register(function: Binder) -> Binder:
        def limited(xp: Any, signature: Signature) -> Bound:
            bound = function(xp, signature)

            def on_numpy(*operands: np.ndarray) -> Any:
                if operands[0].size < TINY or lapack_work(signature.schema, operands) not in FUTILE_THREADS:
                    return bound(*operands)
                return on_one_thread(bound, *operands)

            return on_numpy if xp is np else bound

        binder(*schemas, any_size=True, **traits)(limited)
        return function

    return register


def _suits_scipy(signature: Signature) -> bool:
    """Whether to give SciPy the matrices one by one. A call costs a third of NumPy's, and keeps float32."""
    a = signature.inputs[0]
    return math.prod(a.shape[:-2]) == 1 or a.shape[-1] >= LOOPED_ORDER


def lapack(name: str, signature: Signature, find: Callable[..., Any] = get_lapack_funcs) -> Any:
    return find(name, dtype=float32 if signature.operands[0] in HALVES else signature.operands[0])


def empty(xp: Any, signature: Signature) -> Bound:
    """A kernel whose results are all zeros, which is right for empty matrices. LAPACK refuses those."""

    def zeros(*operands: Array) -> Any:
        found = signature.schema.infer(*[type_of(x.shape, x.dtype) for x in operands], **signature.attrs)
        if signature.items is None:
            return xp.zeros(found.shape, found.dtype)
        return tuple(xp.zeros(type_.shape, type_.dtype) for type_ in found)

    return zeros


def screened(xp: Any, function: Bound, read: Bound = lambda a: a) -> Bound:
    """Give NaN for each matrix that is not finite where it is read. LAPACK would raise, hang or give nonsense."""

    def checked(a: Array, *others: Array) -> tuple[Array, ...]:
        if xp is np and np.isfinite(a).all():
            return tuple(function(a, *others))
        finite = xp.isfinite(read(a)).all((-2, -1))
        results = function(xp.where(finite[..., None, None], read(a), 0), *others)
        return tuple(
            xp.where(finite.reshape(finite.shape + (1,) * (x.ndim - finite.ndim)), x, xp.nan)
            if x.dtype.kind in "fc"
            else x
            for x in results
        )

    return checked


def _singular() -> LinAlgError:
    return LinAlgError("Singular matrix. Use ad.linalg.lstsq or ad.linalg.pinv, or add to its diagonal.")


def _indefinite() -> LinAlgError:
    return LinAlgError("Matrix is not positive definite. Add to its diagonal, or pass check=False to get NaN.")


def _failed(signature: Signature, result: np.ndarray, error: Callable[[], LinAlgError]) -> np.ndarray:
    if signature.can_fail:
        raise error()
    return np.full_like(result, np.nan)


def one_by_one(single: Bound) -> Bound:
    """A function of matrices, for stacks of one shape too. Its result is shaped like its last argument."""

    def function(*stacks: np.ndarray) -> np.ndarray:
        if stacks[0].ndim == 2:
            return single(*stacks)
        results = [single(*[x[index] for x in stacks]) for index in np.ndindex(stacks[0].shape[:-2])]
        return np.stack(results).reshape(stacks[-1].shape)

    return function


def each_matrix(whole: Bound, single: Bound) -> Bound:
    """`numpy.linalg` fails for a whole stack at once. Ever smaller parts are then tried, and at last `single`."""

    def function(*stacks: np.ndarray) -> np.ndarray:
        try:
            return whole(*stacks)
        except LinAlgError:
            count = math.prod(stacks[0].shape[:-2])
        if count <= PARTS:
            return one_by_one(single)(*stacks)
        parts = [np.array_split(x.reshape(count, *x.shape[-2:]), PARTS) for x in stacks]
        return np.concatenate(list(map(function, *parts))).reshape(stacks[-1].shape)

    return function


def _by_library(signature: Signature, whole: Bound, single: Bound) -> Bound:
    """NumPy's function for a stack of small matrices, or else SciPy's for each."""
    if signature.inputs[0].ndim == 2:
        return single
    return one_by_one(single) if _suits_scipy(signature) else each_matrix(whole, single)


def _system(xp: Any, signature: Signature, solver: Bound) -> Bound:
    """A kernel, from a solver that needs two matrices or two stacks of one shape."""
    a, b = signature.inputs[:2]
    if signature.type.size == 0:
        return empty(xp, signature)
    if a.ndim == 2 and b.ndim <= 2 and (xp is np or b.ndim == 2):
        return solver

    def broadcasting(a: Array, b: Array, *factors: Array) -> Array:
        n, stack = a.shape[-1], xp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape, b = (*stack, *b.shape[-2:]), b[:, None] if b.ndim == 1 else b
        if math.prod(a.shape[:-2]) == 1:  # one factorization serves the whole stack, as more columns
            columns = xp.moveaxis(b, -2, 0)
            x = solver(a.reshape(n, n), columns.reshape(n, -1), *factors)
            return xp.moveaxis(x.reshape(columns.shape), 0, -2).reshape(shape)
        return solver(*[xp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)]).reshape(shape)

    return broadcasting


@lapack_binder(LU, backend=NUMPY, passes=4, library=True)
def lu_on_numpy(xp: Any, signature: Signature) -> Bound:
    # The transpose is what LAPACK's column order makes of a matrix, so factoring that saves a slow copy.
    getrf = lapack("getrf", signature)
    return lambda a: getrf(a.T)[:2]


@binder(LU, backend=XLA)
def lu_on_xla(xp: Any, signature: Signature) -> Bound:
    return lambda a: lax.linalg.lu(a.mT)[:2]


@lapack_binder(SOLVE, backend=NUMPY, passes=5, library=True)
def solve_on_numpy(xp: Any, signature: Signature) -> Bound:
    gesv, getrs, flipped = lapack("gesv", signature), lapack("getrs", signature), signature.attrs["adjoint"]

    def single(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        _, _, x, info = gesv(a, b)
        return _failed(signature, x, _singular) if info else x

    def factored(a: np.ndarray, b: np.ndarray, lu: np.ndarray, pivots: np.ndarray) -> np.ndarray:
        if not lu.diagonal().all():
            return _failed(signature, b, _singular)
        pivots = pivots.copy()  # SciPy shifts them in place during the call
        return getrs(lu, pivots, b.conj())[0].conj() if flipped else getrs(lu, pivots, b, trans=1)[0]

    if len(signature.inputs) > 2:
        return _system(xp, signature, factored)
    solver = _by_library(signature, np.linalg.solve, single)
    return _system(xp, signature, (lambda a, b: solver(adjoint(a), b)) if flipped else solver)


def eliminate(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The solution, the pivots' values and their rows."""
    return by_platform(_factor_square, cpu=_factor_augmented)(a, b)


@jax.jit
def _factor_square(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """A GPU factors a stack of matrices in one call only if they are square."""
    lu, rows, order = lax.linalg.lu(a)
    b = jnp.take_along_axis(b, order[..., None], -2, mode="promise_in_bounds")
    solve = partial(lax.linalg.triangular_solve, lu, left_side=True)
    return solve(solve(b, lower=True, unit_diagonal=True)), diagonal(jnp, lu), rows


@jax.jit
def _factor_augmented(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Factoring `[a, b]` permutes `b` and substitutes forward too, which leaves no loop over the pivots to compile."""
    n = a.shape[-1]
    lu, rows, _ = lax.linalg.lu(jnp.concatenate([a, b], -1))
    return lax.linalg.triangular_solve(lu[..., :n], lu[..., n:], left_side=True), diagonal(jnp, lu[..., :n]), rows


def _checked(signature: Signature, x: Array, pivots: Array) -> Array:
    if not signature.can_fail:
        return jnp.where(jnp.any(pivots == 0, -1)[..., None, None], jnp.nan, x)
    require(jnp, pivots != 0, _singular)
    return x


def _order(pivots: Array) -> Array:
    """The order in which the swaps leave the rows. On a CPU that is a loop of tiny steps, so it is one routine."""
    usual = partial(lax.linalg.lu_pivots_to_permutation, permutation_size=pivots.shape[0])
    return by_platform(usual, cpu=lambda pivots: barrier(as_routine(_swapped, pivots))[-1])(pivots)


def _swapped(pivots: Array) -> list[Array]:
    def swap(row: Array, order: Array) -> Array:
        here, there = (lax.dynamic_slice(order, (i,), (1,)) for i in (row, pivots[row]))
        return lax.dynamic_update_slice(lax.dynamic_update_slice(order, there, (row,)), here, (pivots[row],))

    return [lax.fori_loop(np.int32(0), np.int32(len(pivots)), swap, jnp.arange(len(pivots), dtype=np.int32))]


@binder(SOLVE, backend=XLA)
def solve_on_xla(xp: Any, signature: Signature) -> Bound:
    flipped = signature.attrs["adjoint"]

    def direct(a: Array, b: Array) -> Array:
        return _checked(signature, *eliminate(adjoint(a) if flipped else a, b)[:2])

    def factored(a: Array, b: Array, lu: Array, pivots: Array) -> Array:
        # The factors are those of the transpose.
        order, solve = _order(pivots), partial(lax.linalg.triangular_solve, lu, left_side=True)
        if flipped:
            x = solve(solve(b.conj()[order], lower=True, unit_diagonal=True)).conj()
        else:
            x = solve(solve(b, transpose_a=True), lower=True, unit_diagonal=True, transpose_a=True)
            x = x[xp.zeros_like(order).at[order].set(xp.arange(len(order), dtype=order.dtype))]
        return _checked(signature, x, diagonal(xp, lu))

    return _system(xp, signature, factored if len(signature.inputs) > 2 else direct)


@lapack_binder(INV, backend=NUMPY, passes=6, library=True)
def inv_on_numpy(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    getrf, getri = lapack("getrf", signature), lapack("getri", signature)

    def single(a: np.ndarray) -> np.ndarray:
        lu, pivots, info = getrf(a)
        return _failed(signature, a, _singular) if info else getri(lu, pivots, 64 * len(a), True)[0]

    return _by_library(signature, np.linalg.inv, single)


def identities(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)


@binder(INV, backend=XLA)
def inv_on_xla(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    return lambda a: _checked(signature, *eliminate(a, identities(a))[:2])


@lapack_binder(TRIANGULAR_SOLVE, passes=10, library=True)
def triangular_solve(xp: Any, signature: Signature) -> Bound:
    lower, unit = signature.attrs["lower"], signature.attrs["unit_diagonal"]
    solver: Bound = partial(lax.linalg.triangular_solve, left_side=True, lower=lower, unit_diagonal=unit)
    if xp is np:
        trsm = partial(_trsm, lapack("trsm", signature, get_blas_funcs), lower, unit)
        solver = _by_library(signature, partial(_by_halves, lower, unit), trsm)

    def checked(a: Array, b: Array) -> Array:
        require(xp, diagonal(xp, a) != 0, _singular)
        return solver(a, b)

    return _system(xp, signature, checked if signature.can_fail and not unit else solver)


def _trsm(trsm: Bound, lower: bool, unit: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """BLAS wants columns, so an operand that is stored by rows goes in as its transpose."""
    if b.ndim == 1:
        return _trsm(trsm, lower, unit, a, b[:, None])[:, 0]
    by_rows = not a.flags.f_contiguous
    a, lower = (a.T, not lower) if by_rows else (a, lower)
    if b.flags.f_contiguous:
        return trsm(1, a, b, 0, lower, by_rows, unit)
    return trsm(1, a, b.T, 1, lower, not by_rows, unit).T


def _by_halves(lower: bool, unit: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Substitution by blocks, for all the matrices at once, from NumPy's products."""
    n = a.shape[-1]
    if n == 1:
        return b if unit else b / a
    step = 1 if lower else -1
    if (
        a.size <= 1 << 13 and n <= 32
    ):  # a call per row would be slow, and LAPACK has no rows to swap in an upper triangle
        upper = np.triu(a[..., ::-step, ::-step], unit) + np.eye(n, dtype=a.dtype) * unit
        if np.isfinite(upper).all() and diagonal(np, upper).all():
            return np.ascontiguousarray(np.linalg.solve(upper, b[..., ::-step, :])[..., ::-step, :])
    first, second = [slice(n // 2), slice(n // 2, n)][::step]
    x = _by_halves(lower, unit, a[..., first, first], b[..., first, :])
    y = _by_halves(lower, unit, a[..., second, second], b[..., second, :] - a[..., second, first] @ x)
    return np.concatenate([x, y][::step], -2)


@lapack_binder(CHOLESKY, backend=NUMPY, passes=4, library=True)
def cholesky_on_numpy(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    potrf = lapack("potrf", signature)

    def single(a: np.ndarray) -> np.ndarray:
        factor, info = potrf(a, True)
        return np.tril(_failed(signature, a, _indefinite)) if info else factor

    stack = _by_library(signature, np.linalg.cholesky, single)
    return stack if signature.can_fail else lambda a: _all_or_nothing(xp, stack(a))


def _all_or_nothing(xp: Any, factor: Array) -> Array:
    """Builds of LAPACK differ in whether a NaN on the way spoils the whole factor. Here it does."""
    has_failure = xp.isnan(diagonal(xp, factor)).any(-1)[..., None, None]
    return xp.where(has_failure, xp.tril(xp.full_like(factor, np.nan)), factor)


@binder(CHOLESKY, backend=XLA)
def cholesky_on_xla(xp: Any, signature: Signature) -> Bound:
    def factor(a: Array) -> Array:
        result = lax.linalg.cholesky(a, symmetrize_input=False)
        if signature.can_fail:
            require(xp, ~xp.isnan(diagonal(xp, result)), _indefinite)
            return result
        return _all_or_nothing(xp, result)

    return factor
