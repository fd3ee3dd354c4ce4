import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from backends.kernels.products import LONG
from backends.registry import NUMPY, XLA, Array, Bound, binder, by_platform, kernel
from tape.ir.schema import Signature

UNROLLED = 32


@kernel("SlidingDots", backend=NUMPY, passes=20)
def sliding_dots_on_numpy(xp: Any, long: Array, short: Array) -> Array:
    taps = short.shape[-1]
    if taps > LONG and long.dtype.char in "fF":  # as for a filter's gradient: blocks are added in double precision
        extra, size = long.shape[-1] - taps, LONG // 4
        total = np.zeros((), np.promote_types(long.dtype, np.float64))
        for start in range(0, taps, size):
            block = short[..., start : start + size]
            total = total + sliding_dots_on_numpy(xp, long[..., start : start + block.shape[-1] + extra], block)
        return total.astype(long.dtype)
    if long.ndim == short.ndim == 1:
        return np.convolve(long, short[::-1], "valid")
    return np.einsum("...ik,...k->...i", np.lib.stride_tricks.sliding_window_view(long, short.shape[-1], -1), short)


@binder("SlidingDots", backend=XLA)
def sliding_dots_on_xla(xp: Any, signature: Signature) -> Bound:
    known = all(type(type_.size) is int and type_.size for type_ in signature.inputs)
    return by_platform(_by_convolution, cpu=_by_loop) if known and signature.type.inexact else _by_loop


def _by_convolution(long: Array, short: Array) -> Array:
    """Each pair of vectors is one group of a convolution."""
    stack = jnp.broadcast_shapes(long.shape[:-1], short.shape[:-1])
    if math.prod(short.shape[:-1]) == 1:
        images, kernels = long.reshape(-1, 1, long.shape[-1]), short.reshape(1, 1, -1)
    else:
        long, short = (jnp.broadcast_to(x, (*stack, x.shape[-1])) for x in (long, short))
        images, kernels = long.reshape(1, -1, long.shape[-1]), short.reshape(-1, 1, short.shape[-1])
    result = lax.conv_general_dilated(images, kernels, (1,), "VALID", feature_group_count=len(kernels))
    return result.reshape(*stack, -1)


def _by_loop(long: Array, short: Array) -> Array:
    """Over the taps or over the results, whichever are fewer. On a CPU, `lax.conv` is slow with one channel."""
    taps = short.shape[-1]
    results = long.shape[-1] - taps + 1

    def add_tap(k: Array, total: Array) -> Array:
        # With our compiler options, XLA crashes on summing a vector times a vector of one element: keep it a scalar.
        tap = lax.dynamic_index_in_dim(short, k, -1, keepdims=short.ndim > 1)
        return total + lax.dynamic_slice_in_dim(long, k, results, -1) * tap

    def dot(i: Array) -> Array:
        return jnp.sum(lax.dynamic_slice_in_dim(long, i, taps, -1) * short, -1, long.dtype)

    if results < taps:
        return jnp.moveaxis(lax.map(dot, jnp.arange(results)), 0, -1)
    zeros = jnp.zeros((*jnp.broadcast_shapes(long.shape[:-1], short.shape[:-1]), results), long.dtype)
    return lax.fori_loop(0, taps, add_tap, zeros, unroll=min(taps, UNROLLED))
