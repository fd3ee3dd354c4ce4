"""Functions of a matrix, and matrices with a pattern."""

from typing import Any

import numpy as np
import scipy.linalg

from autodiff import linalg
from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import Function, floats
from autodiff.scipy._windows import extended
from autodiff.scipy.linalg._arguments import matrix
from tape import ops
from tape.ir.types import complex_dtype
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = [
    "block_diag", "circulant", "coshm", "cosm", "expm", "fractional_matrix_power", "hankel", "logm", "sinhm", "sinm",
    "sqrtm", "toeplitz",
]  # fmt: skip


@stands_for(scipy.linalg.expm)
def expm(A: Any) -> Tensor:
    """The matrix exponential."""
    return linalg.expm(matrix(A))


def _principal(function: Function, A: Any) -> Tensor:
    """The result for a real matrix is complex if it has to be, which inside a trace would change its type."""
    (a,) = floats(matrix(A))
    result = function(a)
    if a.type.kind == "c":
        return result
    is_real = ~ops.any(ops.isnan(result)) | ~ops.all(ops.isfinite(a))
    if thread.log.tracing:
        return ops.checked(result, is_real, "this matrix function is not real here. Inside jit, pass a complex matrix")
    return result if is_real else function(ops.cast(a, complex_dtype(a.dtype)))


@stands_for(scipy.linalg.sqrtm)
def sqrtm(A: Any) -> Tensor:
    """The principal square root."""
    return _principal(linalg.sqrtm, A)


@stands_for(scipy.linalg.logm)
def logm(A: Any) -> Tensor:
    """The principal logarithm."""
    return _principal(linalg.logm, A)


@stands_for(scipy.linalg.fractional_matrix_power)
def fractional_matrix_power(A: Any, t: Any) -> Tensor:
    """The principal power."""
    whole = not isinstance(t, Tensor) and t == int(t)
    return linalg.matrix_power(A, int(t)) if whole else expm(t * logm(ops.asarray(A)))


def _from_exponentials(theirs: Function, unit: complex, sign: int) -> Function:
    @stands_for(theirs)
    def function(A: Any) -> Tensor:
        """The matrix function of this name."""
        (a,) = floats(A)
        result = (expm(unit * a) + sign * expm(-unit * a)) / (2 if sign > 0 else 2 * unit)
        return result if a.type.kind == "c" else ops.real(result)

    return function


cosm, sinm = _from_exponentials(scipy.linalg.cosm, 1j, 1), _from_exponentials(scipy.linalg.sinm, 1j, -1)
coshm, sinhm = _from_exponentials(scipy.linalg.coshm, 1, 1), _from_exponentials(scipy.linalg.sinhm, 1, -1)


def _arranged(theirs: Function, *vectors: Any) -> Tensor:
    """SciPy's arrangement of the last axis of these. The other axes are a stack."""
    parts = [ops.array(x, ndmin=1) for x in vectors]
    stack, ends = np.broadcast_shapes(*[x.shape[:-1] for x in parts]), np.cumsum([x.shape[-1] for x in parts])
    table = ops.concat([ops.broadcast_to(x, (*stack, x.shape[-1])) for x in parts], -1)
    return table[..., theirs(*np.split(np.arange(ends[-1]), ends[:-1]))]


@stands_for(scipy.linalg.toeplitz)
def toeplitz(c: Any, r: Any = None) -> Tensor:
    """The matrix with constant diagonals that has this first column and first row."""
    return _arranged(scipy.linalg.toeplitz, c, ops.conj(ops.asarray(c)) if r is None else r)


@stands_for(scipy.linalg.hankel)
def hankel(c: Any, r: Any = None) -> Tensor:
    """The matrix with constant anti-diagonals that has this first column and last row."""
    return _arranged(scipy.linalg.hankel, c, ops.zeros_like(c) if r is None else r)


@stands_for(scipy.linalg.circulant)
def circulant(c: Any) -> Tensor:
    """The matrix whose columns are the rotations of `c`."""
    return _arranged(scipy.linalg.circulant, c)


@stands_for(scipy.linalg.block_diag)
def block_diag(*arrs: Any) -> Tensor:
    """The matrix that has these blocks on its diagonal."""
    blocks = list(map(matrix, arrs))
    stack, ends = (
        np.broadcast_shapes(*[x.shape[:-2] for x in blocks]),
        np.cumsum([x.shape[-1] for x in blocks]).tolist(),
    )
    rows = []
    for x, end in zip(blocks, ends, strict=True):
        widths = [*[(0, 0)] * (len(stack) + 1), (end - x.shape[-1], ends[-1] - end)]
        rows.append(extended(ops.broadcast_to(x, (*stack, *x.shape[-2:])), widths))
    return ops.concat(rows, -2)
