"""Functions that build sparse matrices."""

import functools
import inspect
from typing import Any

import numpy as np
import scipy.sparse

from autodiff.scipy._callbacks import Function, values
from autodiff.scipy.sparse._classes import adopted, varies
from autodiff.scipy.sparse._tensor import Numbering, SparseTensor, is_sparse, sparse_tensor
from tape import ops

__all__ = [
    "block_array", "block_diag", "bmat", "diags", "diags_array", "hstack", "issparse", "kron", "kronsum", "spdiags",
    "tril", "triu", "vstack",
]  # fmt: skip


def _sparse_function(theirs: Function, ours: Function | None = None) -> Function:
    @functools.wraps(theirs)
    def function(*args: Any, **kwargs: Any) -> Any:
        if ours is not None and varies(*args, *kwargs.values()):
            return ours(*args, **kwargs)
        return adopted(theirs(*values(args), **values(kwargs)))

    return function


def _rearranging(theirs: Function, first: str, depth: int) -> Function:
    """A function that only moves the values of its first argument, which are in lists nested up to `depth` deep."""

    def ours(*args: Any, **kwargs: Any) -> SparseTensor:
        numbering = Numbering()

        def numbered(x: Any, depth: int) -> Any:
            if depth and isinstance(x, list | tuple):
                return [numbered(item, depth - 1) for item in x]
            return None if x is None else numbering(x)

        bound = inspect.signature(theirs).bind(*args, **kwargs).arguments
        source, dtype = bound.pop(first), bound.pop("dtype", None)
        result = numbering.restored(theirs(numbered(source, depth), **values(bound)))
        return result if dtype is None else result.astype(dtype)

    return _sparse_function(theirs, ours)


def _is_array(x: Any) -> bool:
    return not x.is_matrix if isinstance(x, SparseTensor) else isinstance(x, scipy.sparse.sparray)


def _kron(A: Any, B: Any, format: str | None = None) -> SparseTensor:
    is_matrix = not (_is_array(A) or _is_array(B))
    A, B = sparse_tensor(A), sparse_tensor(B)
    (a, *outer), (b, *inner) = A.entries, B.entries
    places = [np.add.outer(big * size, small).ravel() for big, size, small in zip(outer, B.shape, inner, strict=True)]
    data = ops.reshape(a[:, None] * b, -1)
    return SparseTensor(data, *places, np.multiply(A.shape, B.shape), "coo", is_matrix).asformat(format)  # type: ignore[call-arg,arg-type]


def _kronsum(A: Any, B: Any, format: str | None = None) -> SparseTensor:
    left, right = (scipy.sparse.identity(sparse_tensor(x).shape[0], bool) for x in (B, A))
    total = _kron(left, A) + _kron(B, right)
    total.is_matrix = not (_is_array(A) or _is_array(B))
    return total.asformat(format)


def issparse(x: Any) -> bool:
    """Whether `x` is a sparse array or matrix, of numbers or of Tensors."""
    return is_sparse(x)


diags, diags_array = (_rearranging(f, "diagonals", 1) for f in (scipy.sparse.diags, scipy.sparse.diags_array))
hstack, vstack = (_rearranging(f, "blocks", 1) for f in (scipy.sparse.hstack, scipy.sparse.vstack))
bmat, block_array = (_rearranging(f, "blocks", 2) for f in (scipy.sparse.bmat, scipy.sparse.block_array))
tril, triu = (_rearranging(f, "A", 0) for f in (scipy.sparse.tril, scipy.sparse.triu))
spdiags, block_diag = _rearranging(scipy.sparse.spdiags, "data", 0), _rearranging(scipy.sparse.block_diag, "mats", 1)
kron, kronsum = _sparse_function(scipy.sparse.kron, _kron), _sparse_function(scipy.sparse.kronsum, _kronsum)

# These make matrices of constants, which must be of our classes to meet Tensors later.
_MAKERS = ("eye", "eye_array", "identity", "load_npz", "rand", "random", "random_array")
CONSTANTS = {name: _sparse_function(getattr(scipy.sparse, name)) for name in _MAKERS}
