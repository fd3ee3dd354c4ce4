"""Products of vectors, matrices and tensors."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from autodiff.arrays.operands import conjugated
from tape import ops
from tape.ir.types import promote
from tape.ops import matmul
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "cross", "dot", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "trace", "vdot", "vecdot", "vecmat",
]  # fmt: skip


def _as_matrix(x: Tensor, rows: Sequence[int], columns: Sequence[int]) -> Tensor:
    order = [*rows, *columns]
    shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns))
    return ops.reshaped(x if order == sorted(order) else ops.permute_dims(x, order), shape)


def tensordot(a: Any, b: Any, /, axes: Any = 2) -> Tensor:
    """The sum of products over pairs of axes: `(axes of a, axes of b)`, or so many last of `a` and first of `b`."""
    a, b = as_tensor(a), as_tensor(b)
    if not hasattr(axes, "__len__"):
        if axes < 0:
            raise ValueError(f"the number of axes to sum over cannot be negative, and is {axes}")
        axes = range(-axes, 0), range(axes)
    left, right = (normalize_axis_tuple(given, x.ndim) for given, x in zip(axes, (a, b), strict=True))
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(f"cannot sum over axes {left} of {a.type} and {right} of {b.type}: their sizes differ")
    rows = [axis for axis in range(a.ndim) if axis not in left]
    columns = [axis for axis in range(b.ndim) if axis not in right]
    shape = (*[a.shape[axis] for axis in rows], *[b.shape[axis] for axis in columns])
    return ops.reshaped(_as_matrix(a, rows, left) @ _as_matrix(b, right, columns), shape)


def dot(a: Any, b: Any, /) -> Tensor:
    """The sum of products over the last axis of `a` and the second-to-last of `b`; with a scalar, `a * b`."""
    a, b = as_tensor(a), as_tensor(b)
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def inner(a: Any, b: Any, /) -> Tensor:
    """The sum of products over the last axes; with a scalar, `a * b`."""
    a, b = as_tensor(a), as_tensor(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def outer(a: Any, b: Any, /) -> Tensor:
    """The matrix of the products of every element of `a` with every element of `b`."""
    a, b = as_tensor(a), as_tensor(b)
    return ops.reshaped(a, (a.size, 1)) * ops.reshaped(b, (b.size,))


def vdot(a: Any, b: Any, /) -> Tensor:
    """The dot product of the flattened arguments, the first conjugated."""
    a, b = as_tensor(a), as_tensor(b)
    return conjugated(ops.reshaped(a, (a.size,))) @ ops.reshaped(b, (b.size,))


def _axis_last(x: Any, axis: int) -> Tensor:
    x = as_tensor(x)
    return x if axis == -1 and x.ndim else ops.moveaxis(x, axis, -1)


def vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis, the first conjugated. The other axes broadcast."""
    a, b = conjugated(_axis_last(a, axis)), _axis_last(b, axis)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"cannot multiply vectors of lengths {a.shape[-1]} and {b.shape[-1]}")
    return a @ b if b.ndim == 1 else ops.sum(a * b, -1, promote(a.type, b.type))


def matvec(matrices: Any, vectors: Any, /) -> Tensor:
    """Each matrix times its vector. The leading axes broadcast."""
    return ops.squeeze(matmul(matrices, ops.expand_dims(vectors, -1)), -1)


def vecmat(vectors: Any, matrices: Any, /) -> Tensor:
    """Each vector, conjugated, times its matrix. The leading axes broadcast."""
    return ops.squeeze(matmul(conjugated(ops.expand_dims(vectors, -2)), matrices), -2)


def kron(a: Any, b: Any, /) -> Tensor:
    """The Kronecker product: a copy of `b` for each element of `a`, scaled by it."""
    a, b = as_tensor(a), as_tensor(b)
    ndim = max(a.ndim, b.ndim)
    left, right = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    blocks = ops.reshape(a, [n for size in left for n in (size, 1)])
    within = ops.reshape(b, [n for size in right for n in (1, size)])
    return ops.reshape(blocks * within, [m * n for m, n in zip(left, right, strict=True)])


def cross(a: Any, b: Any, /, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross products of vectors of length 3. Two of length 2 give the third component alone."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = _axis_last(a, axisa), _axis_last(b, axisb)
    lengths = a.shape[-1], b.shape[-1]
    if any(length not in (2, 3) for length in lengths):
        raise ValueError(f"a cross product needs vectors of length 2 or 3, not {lengths[0]} and {lengths[1]}")
    u, v = ([x[..., i] if i < x.shape[-1] else 0 for i in range(3)] for x in (a, b))
    if lengths == (2, 2):
        return ops.subtract(u[0] * v[1], u[1] * v[0])
    return ops.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


@cached_composite
def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum along the diagonal of two axes."""
    return ops.sum(ops.diagonal(x, offset, axis1, axis2), -1, dtype)
