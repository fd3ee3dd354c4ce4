"""Eigenvalues, the exponential and norms of sparse matrices."""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as theirs

from autodiff import linalg
from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import refusal
from autodiff.scipy._callbacks import at_stake, doubles, floats, solved, values
from autodiff.scipy.integrate._paths import TracedPath
from autodiff.scipy.sparse._tensor import SparseTensor, is_sparse
from autodiff.scipy.sparse.linalg._systems import assembled, square
from autodiff.structured.equations import as_root
from tape import ops
from tape.ir.types import real_dtype, type_of
from tape.ops.integrals import Stepping
from tape.ops.linalg import adjoint
from tape.recorder.tensor import Tensor

__all__ = ["eigsh", "expm_multiply", "norm"]


def _explicit(A: Any, function: str, name: str) -> SparseTensor:
    if isinstance(A, theirs.LinearOperator):
        raise refusal(function, f"a LinearOperator for `{name}` is not supported with Tensors. Pass a matrix.")
    return square(A)


def _arrays(matrix: SparseTensor, dtype: np.dtype) -> list[Tensor]:
    return [ops.cast(matrix.values, dtype), *map(ops.asarray, matrix.entries[1:])]


def _bordered(vector: Any, x: Any, entries: Any, transposed: bool) -> list[np.ndarray]:
    """Solves `A @ dV - M @ dV @ W - M @ V @ dW = R` and `V.H @ M @ dV = S`, where `W` is diagonal.

    Along `V` that is a formula. Only what is left needs a factorization, so eigenvalues' own gradients need none.
    """
    (right, gauge), (vectors, block), size = vector, x, len(x[0])
    a, m, w = assembled(size, *entries[:3]), assembled(size, *entries[3:]), np.diagonal(block).real
    weighted, gaps = m @ vectors, w[:, None] - w
    along = vectors.conj().T @ right
    inside, across = (-gauge, along + gaps * gauge) if transposed else (gauge, gaps * gauge - along)
    result, rest = vectors @ inside, right - weighted @ along
    scale = np.abs(right).max() + np.abs(gauge).max() * np.abs(w).max() * np.abs(weighted).max()
    for column in np.flatnonzero(np.abs(rest).max(0) > 1e4 * np.finfo(right.dtype).eps * scale):
        system = scipy.sparse.block_array([[a - w[column] * m, weighted], [weighted.conj().T, None]], format="csc")
        result[:, column] += theirs.spsolve(system, np.pad(rest[:, column], (0, len(w))))[:size]
    return [result, across]


@stands_for(theirs.eigsh)
def eigsh(A: Any, k: int = 6, M: Any = None, return_eigenvectors: bool = True, **options: Any) -> Any:
    """Some eigenvalues of a Hermitian matrix, and their vectors."""
    if options.get("v0") is None and options.get("rng") is None:  # SciPy's random start would make each call differ
        options["v0"] = np.random.default_rng(0).uniform(-1, 1, A.shape[0])
    if not at_stake(A, M):
        found = theirs.eigsh(_plain(A), k, _plain(M), return_eigenvectors=return_eigenvectors, **values(options))
        return tuple(map(ops.asarray, found)) if return_eigenvectors else ops.asarray(found)
    if options.get("mode", "normal") != "normal":
        raise refusal("eigsh", "its argument `mode` is not supported with Tensors.")
    a, size = _explicit(A, "eigsh", "A"), A.shape[0]
    m = _explicit(scipy.sparse.identity(size, bool) if M is None else M, "eigsh", "M")
    dtype = floats(a.values, m.values)[0].dtype
    entries = [*_arrays(a, dtype), *_arrays(m, dtype)]
    hints = {key: x for key in ("sigma", "v0") if (x := options.pop(key, None)) is not None}

    def solve(*arrays: Any) -> dict[str, Any]:
        a, m = assembled(size, *arrays[:3]), assembled(size, *arrays[3:6])
        settings = {"M": None if M is None else m, **dict(zip(hints, arrays[6:], strict=True)), **values(options)}
        w, v = theirs.eigsh(a if k < size else a.toarray(), k, **settings)
        # Without the vectors SciPy lists the values in another order.
        wanted = w if return_eigenvectors else theirs.eigsh(a, k, return_eigenvectors=False, **settings)
        v = v[:, np.argsort(w)]
        v = v @ np.linalg.inv(np.linalg.cholesky(v.conj().T @ (m @ v)).conj().T)
        return {"w": np.sort(w), "v": v, "order": np.argsort(np.argsort(wanted))}

    count = min(k, size)
    fields = {"w": type_of((count,), real_dtype(dtype)), "v": type_of((size, count), dtype)}
    found = solved("eigsh", solve, [*entries, *hints.values()], fields | {"order": type_of((count,), np.dtype(int))})
    w, basis, order = (ops.asarray(found[key]) for key in ("w", "v", "order"))
    unit, dual = ops.eye(count, dtype=dtype), ops.stop_gradient(adjoint(m @ basis))

    # The space that the vectors span is smooth even where values are repeated. A small dense problem does the rest.
    def invariant(v: Tensor, block: Tensor) -> list[Tensor]:
        return [a @ v - (m @ v) @ block, dual @ v - unit]

    v, block = as_root(invariant, [basis, unit * w], None, _bordered, entries)
    factor = linalg.cholesky(adjoint(v) @ (m @ v), check=False)
    back = adjoint(linalg.inv(factor))
    small = adjoint(factor) @ block @ back
    w, turn = linalg.eigh((small + adjoint(small)) / 2)
    if not return_eigenvectors:
        return w[order]
    signs = ops.where(ops.real(ops.diagonal(turn)) < 0, -1, 1)
    return w[order], (v @ back @ turn * ops.cast(signs, dtype))[:, order]


def _plain(x: Any) -> Any:
    return x.numpy() if isinstance(x, SparseTensor) else values(x)


@stands_for(theirs.expm_multiply)
def expm_multiply(
    A: Any, B: Any, start: Any = None, stop: Any = None, num: Any = None, endpoint: Any = None, traceA: Any = None
) -> Tensor:
    """`expm(A) @ B`, or `expm(t * A) @ B` on a grid of `t`. It is differentiated as the solution of `y' = A @ y`."""
    matrix = _explicit(A, "expm_multiply", "A")
    data, first = floats(matrix.values, B.toarray() if is_sparse(B) else B)
    grid = [doubles(t) for t in (start, stop) if t is not None]
    count, closed = 50 if num is None else num, endpoint is None or endpoint

    def solve(b: Any, data: Any, rows: Any, columns: Any, *grid: Any) -> dict[str, Any]:
        return {"y": theirs.expm_multiply(assembled(len(b), data, rows, columns), b, *grid, num=num, endpoint=endpoint)}

    type_ = first.type.with_shape((*[count] * bool(grid), *first.shape))
    known = ops.asarray(solved("expm_multiply", solve, [first, *_arrays(matrix, data.dtype), *grid], {"y": type_})["y"])
    if not at_stake(matrix, first, *grid):
        return known
    times = grid[0] + (grid[1] - grid[0]) * np.linspace(0, 1, count, endpoint=closed) if grid else ops.ones(1)
    size = ops.stop_gradient(ops.max(abs(first)))
    size = ops.where(size > 0, size, 1)  # tolerances are for a start of size one

    def slope(t: Tensor, y: Tensor) -> Tensor:
        return ops.reshape(matrix @ ops.reshape(y, first.shape), -1)

    stepping = Stepping("DOP853", 0, (1e-11,), (1e-14,), np.inf)
    path = TracedPath(slope, ops.zeros(()), ops.reshape(doubles(first / size), -1), stepping, "expm_multiply")
    states = path.at(times, ops.reshape(doubles(known / size), (len(times), -1)))
    return ops.cast(ops.reshape(states * size, type_.shape), type_.dtype)


@stands_for(theirs.norm)
def norm(x: Any, ord: Any = None) -> Tensor:
    """The Frobenius norm, or the largest sum of a column's or a row's absolute values."""
    if ord in (None, "fro", "f"):
        return linalg.norm(x.summed().values)
    if ord not in (1, -1, np.inf, -np.inf):
        raise refusal("norm", f"ord={ord!r} is not supported with Tensors.")
    return (ops.max if ord > 0 else ops.min)(abs(x).sum(0 if abs(ord) == 1 else 1))
