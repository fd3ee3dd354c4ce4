import math
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from backends.registry import NUMPY, Array, Bound, binder, kernel
from tape.ir.schema import Signature

SHARED = 1 << 15  # elements
FILLED_BYTES = 1 << 14  # making a broadcast view takes as long as filling this much


def shared(number: int, dtype: np.dtype, size: int) -> np.ndarray:
    """A vector filled with a number, for kernels to keep. All sizes up to SHARED are views of one."""
    return _filled(number, dtype)[:size]


@cache
def _filled(number: int, dtype: np.dtype) -> np.ndarray:
    return np.full(SHARED, number, dtype)


@binder("Const", halves=True, passes=0)
def constant(xp: Any, signature: Signature) -> Bound:
    array = np.frombuffer(signature.attrs["data"], signature.type.dtype).reshape(signature.type.shape)
    return lambda: xp.asarray(array)


@kernel("Iota")
def iota(xp: Any, *, size: int) -> Array:
    return xp.arange(size, dtype=np.int64)


@binder("Reshape", any_size=lambda xp, x, shape: x.reshape(shape), passes=0.4)
def reshape(xp: Any, signature: Signature) -> Bound:
    return methodcaller("reshape", signature.attrs["shape"])


@binder("Transpose", any_size=lambda xp, x, axes: x.transpose(axes), passes=0.4)
def transpose(xp: Any, signature: Signature) -> Bound:
    return methodcaller("transpose", signature.attrs["axes"])


@kernel("BroadcastTo")
def broadcast_to(xp: Any, x: Array, *, shape: tuple[int, ...]) -> Array:
    return xp.broadcast_to(x, shape)


def _broadcast_or_fill(xp: Any, x: Array, *, shape: tuple[int, ...]) -> np.ndarray:
    return _filled_with(shape, x) if math.prod(shape) * x.itemsize <= FILLED_BYTES else np.broadcast_to(x, shape)


def _filled_with(shape: tuple[int, ...], x: Array) -> np.ndarray:
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


@binder("BroadcastTo", backend=NUMPY, any_size=_broadcast_or_fill)
def broadcast_on_numpy(xp: Any, signature: Signature) -> Bound:
    shape = signature.type.shape
    return partial(_filled_with, shape) if signature.nbytes <= FILLED_BYTES else partial(np.broadcast_to, shape=shape)


@kernel("Concat", passes=2)
def concat(xp: Any, *parts: Array, axis: int) -> Array:
    return xp.concatenate(parts, axis)
