"""Kernels of the exponential, square root and logarithm of a matrix, and of their derivatives."""

import warnings
from functools import partial
from math import comb, perm
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from backends.kernels.linalg import eliminate, empty, identities, lapack_binder, screened
from backends.registry import Array, Bound
from tape.ir.schema import Signature
from tape.ops.linalg import EXPM, LOGM, SQRTM

PADE = [comb(13, k) / perm(26, k) for k in range(14)]  # the numerator of the approximant of degree 13
REACH = 4.25  # the size up to which that is exact in float64 (Al-Mohy and Higham, 2009)
HALVINGS = np.ldexp(1.0, -np.arange(1001))  # JAX's `ldexp` reads the bits of a float64, which a TPU refuses
MAX_ROOTS = 1100  # enough to halve the largest float to nothing. A matrix that needs more is singular.
GAUSS = np.polynomial.legendre.leggauss(12)  # the Pade approximant of log(1 + x), exact in float64 for |x| <= 0.5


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


@lapack_binder(EXPM, passes=30)
def expm(xp: Any, signature: Signature) -> Bound:
    return _with_derivatives(xp, signature, scipy.linalg.expm if xp is np else _scale_and_square)


def _root(stack: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", scipy.linalg.LinAlgWarning)  # of a singular matrix, which may have a root
        return scipy.linalg.sqrtm(stack)


def _logarithm(stack: np.ndarray) -> np.ndarray:
    """Inverse scaling and squaring. SciPy's own draws from NumPy's global generator, so its bits would not repeat."""
    identity, roots, failed = np.eye(stack.shape[-1]), np.zeros(len(stack)), np.linalg.slogdet(stack).sign == 0
    while True:
        distance = np.linalg.norm(stack - identity, 1, (-2, -1))
        failed |= ~np.isfinite(distance) | (roots > MAX_ROOTS)
        if not (far := (distance > 0.5) & ~failed).any():
            break
        nearer = _root(stack[far])
        stack = stack.astype(np.promote_types(stack.dtype, nearer.dtype))
        stack[far], roots = nearer, roots + far
    x = np.where(failed[:, None, None], 0, stack - identity)
    total = sum(weight * np.linalg.solve(identity + (1 + node) / 2 * x, x) for node, weight in zip(*GAUSS, strict=True))
    return np.where(failed, np.nan, 2 ** (roots - 1))[:, None, None] * total


def _in_own_dtype(function: Bound, a: np.ndarray) -> np.ndarray:
    """A function of a stack, computed in double precision. A complex result for a real matrix becomes NaN."""
    x = function(a.reshape(-1, *a.shape[-2:]).astype(np.promote_types(a.dtype, np.float64))).reshape(a.shape)
    if a.dtype.kind != "c" and x.dtype.kind == "c":
        # A zero eigenvalue that rounding has made negative leaves an imaginary part of about this size in a root.
        rounding = 4 * np.sqrt(a.shape[-1] * np.finfo(a.dtype).eps) * np.abs(x).max((-2, -1), keepdims=True)
        x = np.where(np.abs(x.imag).max((-2, -1), keepdims=True) <= rounding, x.real, np.nan)
    return x.astype(a.dtype)


@lapack_binder(SQRTM, LOGM, passes=100, host=True)
def on_host(xp: Any, signature: Signature) -> Bound:
    function = _root if signature.schema is SQRTM else _logarithm
    kernel = _with_derivatives(np, signature, partial(_in_own_dtype, function), relative=True)

    def derivative(a: np.ndarray, *directions: np.ndarray) -> np.ndarray:
        # At a singular matrix there is none, but LAPACK would put a small number in place of the zero.
        return np.where((np.linalg.slogdet(a).sign == 0)[..., None, None], np.nan, kernel(a, *directions))

    return derivative if len(signature.inputs) > 1 else kernel


def _with_derivatives(xp: Any, signature: Signature, function: Bound, relative: bool = False) -> Bound:
    """With `relative`, the function has no scale of its own, so each direction is scaled to the matrix's."""
    if signature.type.size == 0:
        return empty(xp, signature)
    checked = screened(xp, lambda a: [function(a)])

    def size_of(x: Array) -> Array:
        size = xp.abs(x).sum(-2, keepdims=True).max(-1, keepdims=True)
        return xp.where(size == 0, 1, size)

    def derivative(a: Array, *directions: Array) -> Array:
        # The corner of f([[a, e], [0, a]]) is the derivative along `e`. Each direction doubles the blocks again.
        if not directions:
            return checked(a)[0]
        shape, n = xp.broadcast_shapes(a.shape, *[e.shape for e in directions]), a.shape[-1]
        blocks, scale = xp.broadcast_to(a, shape), 1
        for e in directions:
            size = size_of(e) / size_of(a) if relative else size_of(e)
            e, scale = xp.broadcast_to(e / size, shape), scale * size
            corner = xp.kron(xp.eye(blocks.shape[-1] // n, dtype=e.dtype), e) if blocks.shape != shape else e
            rows = [blocks, corner], [xp.zeros_like(blocks), blocks]
            blocks = xp.concatenate([xp.concatenate(row, -1) for row in rows], -2)
        return checked(blocks)[0][..., :n, -n:] * scale

    return derivative
