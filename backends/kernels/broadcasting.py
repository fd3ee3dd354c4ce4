"""Arithmetic that broadcasts beside a short last axis. NumPy starts a loop for each run of that axis, at 10 ns each."""

from typing import Any

import numpy as np

from backends.registry import Bound
from tape.ir.schema import Signature

FEW, SHORT = 4, 64  # a last axis up to the first is taken column by column, and a bias up to the second is repeated
MIN_ROWS, LONG_ROW = 1 << 9, 1 << 10


def along_short_axis(name: str, xp: Any, signature: Signature) -> Bound:
    """`xp`'s function of this name, in a faster form if there is one for these shapes. It is right for any."""
    function, (a, b), shape = getattr(xp, name), signature.inputs, signature.type.shape
    if xp is not np or a.shape == b.shape or len(shape) < 2 or 1 in (a.size, b.size):
        return function
    if signature.type.size < MIN_ROWS * shape[-1]:
        return function
    if shape[-1] <= SHORT and a.shape == shape and b.size == b.shape[-1] == shape[-1]:
        return lambda x, row: _by_long_rows(function, x, row)
    return (lambda x, y: _by_columns(function, x, y)) if 1 < shape[-1] <= FEW else function


def _by_columns(ufunc: np.ufunc, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    shape = np.broadcast(x, y).shape
    if shape[-1] > FEW:
        return ufunc(x, y)
    result = np.empty(shape, np.result_type(x, y))
    for column in range(shape[-1]):
        ufunc(x[..., column % x.shape[-1]], y[..., column % y.shape[-1]], out=result[..., column])
    return result


def _by_long_rows(ufunc: np.ufunc, x: np.ndarray, row: np.ndarray) -> np.ndarray:
    if not x.flags.c_contiguous or x.size < 4 * LONG_ROW or not SHORT >= row.size == x.shape[-1]:
        return ufunc(x, row)
    long = row.reshape(1, -1).repeat(LONG_ROW // row.size, 0).reshape(-1)
    flat, result, whole = x.reshape(-1), np.empty(x.size, x.dtype), x.size - x.size % long.size
    ufunc(flat[:whole].reshape(-1, long.size), long, out=result[:whole].reshape(-1, long.size))
    ufunc(flat[whole:], long[: x.size - whole], out=result[whole:])
    return result.reshape(x.shape)
