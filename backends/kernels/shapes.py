import functools
from operator import methodcaller
from typing import Any

import numpy as np

from backends.registry import NUMPY, Array, Bound, binder, kernel
from tape.ir.schema import Signature

SHARED = 1 << 15  # elements


def shared(number: int, dtype: np.dtype, size: int) -> np.ndarray:
    """A vector filled with a number, for kernels to keep. All sizes up to SHARED are views of one."""
    return _filled(number, dtype)[:size]


@functools.cache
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


@binder("BroadcastTo", backend=NUMPY, any_size=broadcast_to)
def broadcast_or_fill(xp: Any, signature: Signature) -> Bound:
    shape, dtype = signature.type.shape, signature.type.dtype

    def fill(x: Array) -> Array:
        result = np.empty(shape, dtype)
        result[...] = x
        return result

    # Making the view takes as long as filling 16 KB.
    return fill if signature.nbytes <= 1 << 14 else lambda x: np.broadcast_to(x, shape)


@kernel("Concat", passes=2)
def concat(xp: Any, *parts: Array, axis: int) -> Array:
    return xp.concatenate(parts, axis)
