"""Norms and condition numbers. A norm overflows only if its result does, and has gradient 0 at 0."""

from math import inf
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from autodiff.arrays.operands import components, inexact
from autodiff.linalg.factorizations import svdvals
from tape import ops
from tape.ir.types import Axes, as_axes
from tape.ops.linalg import INV, matrices
from tape.ops.linalg_factors import NORM, SVD
from tape.ops.linalg_ties import GUARD, negligible
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import apply, as_tensor
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor

__all__ = ["cond", "matrix_norm", "norm", "vector_norm"]


def _extreme(sizes: Tensor, axes: tuple[int, ...], largest: bool) -> Tensor:
    if not largest:
        return ops.min(sizes, axes)
    return ops.sum(sizes, axes) if ops.count(sizes.shape, axes) == 0 else ops.max(sizes, axes)


def _euclidean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    x, axes = components(x, axes)
    return apply(NORM, x, axes=axes, p=2.0)


def _of_vectors(x: Tensor, axes: tuple[int, ...], ord: Any) -> Tensor:
    if isinstance(ord, str):
        raise ValueError(f"a vector norm's ord must be a number, not {ord!r}")
    p = 2.0 if ord is None else float(ord)
    if p == 2:
        return _euclidean(x, axes)
    sizes = ops.abs(x)
    if p in (inf, -inf):
        return _extreme(sizes, axes, p > 0)
    if p == 0:
        return ops.sum(x != 0, axes, sizes.dtype)
    return ops.sum(sizes, axes) if p == 1 else apply(NORM, sizes, axes=axes, p=p)


def _of_matrices(x: Tensor, ord: Any) -> Tensor:
    if ord in (None, "fro", "f"):
        return _euclidean(x, (x.ndim - 2, x.ndim - 1))
    if ord == "nuc":
        # A sum needs no basis, so repeated values do it no harm. Only a zero is a kink.
        s = apply(SVD, x, vectors=not unobserved())[0]
        return ops.sum(apply(GUARD, ops.abs(s), negligible(s), order=2), -1)
    if ord in (2, -2):
        return ops.abs(_extreme(svdvals(x), (-1,), ord > 0))
    if ord in (1, -1, inf, -inf):
        return _extreme(ops.sum(ops.abs(x), -2 if ord in (1, -1) else -1), (-1,), ord > 0)
    raise ValueError(f"a matrix norm's ord must be 'fro', 'nuc', 1, -1, 2, -2, inf or -inf, not {ord!r}")


def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over the given axes, by default all. `ord` may be infinite, or 0 to count."""
    x = inexact(x)
    axes = as_axes(axis, x.ndim)
    result = _of_vectors(x, axes, ord)
    return ops.reshaped(result, ops.kept_shape(x.shape, axes)) if keepdims else result


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """The norm of each matrix in the last two axes. `ord` is "fro", "nuc", or plus or minus 1, 2 or infinity."""
    x = as_tensor(x)
    matrices(x.type, "matrix_norm")
    return norm(x, ord, (-2, -1), keepdims)


@cached_composite
def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`vector_norm` over one axis, or `matrix_norm` over two. With no `ord` or `axis`, that of all the elements."""
    x = inexact(x)
    if ord is None and axis is None:
        return vector_norm(x, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)  # type: ignore[arg-type]
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm works over one axis or two, not {len(axes)} of {x.type}. Use vector_norm for more.")
    result = _of_matrices(x if axes == (x.ndim - 2, x.ndim - 1) else ops.moveaxis(x, axes, (-2, -1)), ord)
    return ops.reshaped(result, ops.kept_shape(x.shape, axes)) if keepdims else result


def cond(x: Any, p: Any = None) -> Tensor:
    """The condition number in the matrix norm `p`, by default the spectral one. A singular matrix gives infinity."""
    x = inexact(x)
    if 0 in matrices(x.type, "cond").shape[-2:]:
        raise LinAlgError(f"an empty matrix has no condition number, and cond got {x.type}")
    if p in (None, 2, -2):
        s = svdvals(x)
        result = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        result = _of_matrices(x, p) * _of_matrices(apply(INV, x), p)
    return ops.where(ops.isnan(result) & ~ops.any(ops.isnan(x), (-2, -1)), inf, result)
