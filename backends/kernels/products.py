import operator
from functools import partial
from typing import Any

import numpy as np

from backends.kernels.reductions import total
from backends.kernels.reductions_numpy import LARGE
from backends.numpy.blas_threads import MATRIX_WORK, on_one_thread, suits_one_thread
from backends.registry import NUMPY, XLA, Array, Bound, barrier, binder, by_platform
from tape.ir.schema import Signature
from tape.ir.schema import signature as signature_of
from tape.ir.types import type_of
from tape.ops.reductions import SUM

LONG, BLOCK = 1 << 16, 1 << 12  # a product with a vector this long is summed a block at a time
NARROW = 3  # on a CPU, XLA may add the terms one by one for a result with no more rows and columns than this
SMALL_RESULT = 1 << 13  # elements. `dot` fills its result with zeros first.


def _is_row(a: Any) -> bool:
    return a.ndim == 1 or a.shape[-2] == 1


def _drifts(a: Any, b: Any) -> bool:
    """Whether a product with a vector, or a stack of them, is long enough for sums in single precision to be off."""
    if a.dtype.char not in "fF" or type(a.size * b.size) is not int or a.shape[-1] <= LONG:
        return False
    return _is_row(a) or b.ndim == 1 or b.shape[-1] == 1


def _in_blocks(x: Array, y: Array) -> Array:
    """The blocks' products are added in double precision."""
    added = (-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1)
    x, y, count = np.atleast_2d(x), y[:, None] if y.ndim == 1 else y, x.shape[-1] // BLOCK
    end = count * BLOCK
    left = x[..., :end].reshape(*x.shape[:-1], count, BLOCK).swapaxes(-2, -3)
    blocks = left @ y[..., :end, :].reshape(*y.shape[:-2], count, BLOCK, y.shape[-1])
    wide = np.sum(blocks, -3, np.promote_types(blocks.dtype, np.float64)) + x[..., end:] @ y[..., end:, :]
    return wide.astype(blocks.dtype).squeeze(added)


def _as_sum(xp: Any, shape: Any, x: Array, y: Array) -> Array:
    if y.ndim == 1 or y.shape[-1] == 1:
        terms, axis = x * (y if y.ndim == 1 else y.mT), -1
    else:
        terms, axis = (x[:, None] if x.ndim == 1 else x.mT) * y, -2
    summed = total(xp, signature_of(SUM, (type_of(terms.shape, terms.dtype),), axes=(terms.ndim + axis,)))
    return summed(terms).reshape(shape)


def _by_rows(xp: Any, shape: Any, x: Array, y: Array) -> Array:
    row = (*shape[:-2], 1, shape[-1])
    return xp.concatenate([_as_sum(xp, row, part, y) for part in xp.split(x, x.shape[-2], -2)], -2)


def _is_column(signature: Signature) -> bool:
    """Whether the right side is a column that drifts less as a vector, and is too short to be summed in blocks."""
    a, b = signature.inputs
    is_single = signature.type.dtype.char == "f" and type(a.size * b.size) is int
    return is_single and b.shape[-1] == 1 and not _is_row(a) and 2 * BLOCK < a.shape[-1] <= LONG


def _is_narrow(signature: Signature) -> bool:
    """Whether long matrices in single precision give a tiny one, as in the covariance of points in space."""
    a, b = signature.inputs
    if signature.type.dtype.char not in "fF" or b.ndim == 1 or type(a.size * b.size) is not int or not a.size:
        return False
    rows = 1 if a.ndim == 1 else a.shape[-2]
    is_stretched = signature.type.size * a.shape[-1] > rows * b.size
    return a.shape[-1] > 2 * BLOCK and max(rows, b.shape[-1]) <= NARROW and not is_stretched


@binder("MatMul", backend=XLA, halves=True)
def matmul(xp: Any, signature: Signature) -> Bound:
    a, b = signature.inputs
    if a.ndim > 1 and b.ndim > 1 and a.shape[-1] == 1:  # an outer product fuses with its neighbours
        return xp.multiply
    is_dot = a.ndim == b.ndim == 1 and type(a.size) is int and a.size >= LARGE and signature.type.dtype.char in "fd"
    if a.ndim == b.ndim == 2 and _is_column(signature):
        return by_platform(xp.matmul, cpu=lambda x, y: (x @ y[:, 0])[:, None])
    if _is_narrow(signature):
        return by_platform(xp.matmul, cpu=partial(_as_sum if _is_row(a) else _by_rows, xp, signature.type.shape))
    # A real matrix times a vector is fast as it is, and drifts later.
    is_long = _drifts(a, b) and (_is_row(a) or b.ndim > 1 or signature.type.kind == "c" or a.shape[-1] > 4 * LONG)
    if is_dot or (is_long and signature.type.size * a.shape[-1] <= a.size + b.size):  # the terms take little room
        # On a CPU, XLA adds these terms one by one. That is slower than a sum, and drifts.
        return by_platform(xp.matmul, cpu=partial(_as_sum, xp, signature.type.shape))
    work = a.size * b.shape[-1]
    if a.ndim > 1 and b.ndim == 2 and type(work) is int and work >= 1 << 21:
        # On a CPU, XLA would copy a stack to flatten it, and fold a transpose into the product, which then takes a
        # slower library. Avoiding both saves a small transformer 7%.
        shape = signature.type.shape
        return by_platform(xp.matmul, cpu=lambda x, y: (barrier(x.reshape(-1, b.shape[0])) @ y).reshape(shape))
    return xp.matmul


def _direct_product(a: Any, b: Any) -> Bound | None:
    """`dot` has half the overhead of `matmul`, which also has no fast loop for an outer product."""
    if 1 in (a.size, b.size) and a.shape[-1] == 1:  # `dot` would take it for a scalar, and make zero times NaN zero
        return np.multiply if a.ndim > 1 and b.ndim > 1 else None
    if a.ndim <= 2 and b.ndim <= 2:
        is_small = a.size * b.size <= SMALL_RESULT * a.shape[-1] ** 2
        return np.ndarray.dot if is_small or a.shape[-1] == 1 else None
    return np.multiply if a.ndim > 1 and b.ndim > 1 and a.shape[-1] == 1 else None


def product_of_any_size(xp: Any, x: Array, y: Array) -> Array:
    if x.ndim == 2 == y.ndim and min(shape := (len(x), *y.shape)) > 1:  # the usual case, decided in a third of the time
        product = np.ndarray.dot if shape[0] * shape[2] <= SMALL_RESULT else operator.matmul
        return on_one_thread(product, x, y) if x.size * shape[2] in MATRIX_WORK else product(x, y)
    if x.ndim > 2 and y.ndim == 2 and x.size:
        return product_of_any_size(xp, x.reshape(-1, len(y)), y).reshape(*x.shape[:-1], y.shape[1])
    if x.shape[-1] > LONG and _drifts(x, y):
        return _in_blocks(x, y)
    product = _direct_product(x, y) or operator.matmul
    return on_one_thread(product, x, y) if suits_one_thread(x, y) else product(x, y)


@binder("MatMul", backend=NUMPY, any_size=product_of_any_size)
def blas_matmul(xp: Any, signature: Signature) -> Bound:
    product = _product(signature)
    return (
        partial(on_one_thread, product)
        if product is not np.multiply and suits_one_thread(*signature.inputs)
        else product
    )


def _product(signature: Signature) -> Bound:
    a, b = signature.inputs
    if _drifts(a, b):
        return _in_blocks
    if product := _direct_product(a, b):
        return product
    if a.ndim > 2 and b.ndim == 2 and a.size:  # NumPy would multiply the stack one matrix at a time
        return lambda x, y: (x.reshape(-1, a.shape[-1]) @ y).reshape(signature.type.shape)
    return operator.matmul
