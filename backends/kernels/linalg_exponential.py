"""The kernel of the matrix exponential and its derivatives."""

from math import comb, perm
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from backends.kernels.linalg import eliminate, empty, identities, screened
from backends.registry import Array, Bound, binder
from tape.ir.schema import Signature
from tape.ops.linalg import EXPM

PADE = [comb(13, k) / perm(26, k) for k in range(14)]  # the numerator of the approximant of degree 13
REACH = 4.25  # the size up to which that is exact in float64 (Al-Mohy and Higham, 2009)
HALVINGS = np.ldexp(1.0, -np.arange(1001))  # JAX's `ldexp` reads the bits of a float64, which a TPU refuses


def _scale_and_square(a: Array) -> Array:
    """SciPy's method, for XLA. The norms of powers measure `a`, since its own norm can ask for needless squarings."""

    def size(x: Array, power: int) -> Array:
        return jnp.abs(x).sum(-2, keepdims=True).max(-1, keepdims=True) ** (1 / power)

    a2 = a @ a
    a4 = a2 @ a2
    extent = jnp.fmin(size(a, 1), jnp.maximum(size(a4, 4), size(a4 @ a2, 6)))
    squarings = jnp.clip(jnp.ceil(jnp.log2(extent / REACH)), 0, len(HALVINGS) - 1).astype(jnp.int32)
    a = a * jnp.asarray(HALVINGS, extent.dtype)[squarings]
    a2 = a @ a
    a4 = a2 @ a2
    powers = [identities(a), a2, a4, a4 @ a2]

    def polynomial(c: list[float]) -> Array:
        low, high = (sum(k * x for k, x in zip(*pair, strict=False)) for pair in ((c, powers), (c[4:], powers[1:])))
        return low + powers[3] @ high

    even, odd = polynomial(PADE[::2]), a @ polynomial(PADE[1::2])
    start = eliminate(even - odd, even + odd)[0]
    return lax.fori_loop(0, squarings.max(), lambda step, x: jnp.where(step < squarings, x @ x, x), start)


@binder(EXPM, passes=30)
def expm(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    shape, n = signature.type.shape, signature.type.shape[-1]
    exponential = screened(xp, lambda a: [scipy.linalg.expm(a) if xp is np else _scale_and_square(a)])

    def derivative(a: Array, *directions: Array) -> Array:
        # The corner of expm([[a, e], [0, a]]) is the derivative along `e`. Each direction doubles the blocks again.
        if not directions:
            return exponential(a)[0]
        blocks, scale = xp.broadcast_to(a, shape), 1
        for e in directions:
            size = xp.abs(e).sum(-2, keepdims=True).max(-1, keepdims=True)
            e, scale = xp.broadcast_to(e / xp.where(size == 0, 1, size), shape), scale * size
            corner = xp.kron(xp.eye(blocks.shape[-1] // n, dtype=e.dtype), e) if blocks.shape != shape else e
            rows = [blocks, corner], [xp.zeros_like(blocks), blocks]
            blocks = xp.concatenate([xp.concatenate(row, -1) for row in rows], -2)
        return exponential(blocks)[0][..., :n, -n:] * scale

    return derivative
