import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import get_blas_funcs

from backends.registry import NUMPY, XLA, Array, Bound, binder, by_platform, kernel
from tape.ir.schema import Signature
from tape.ops.cumulative import CUMSUM

BLOCK = 60  # not a power of two, so that the blocks' elements do not compete for the same cache lines


@kernel("Prod", passes=2)
def prod(xp: Any, x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.multiply.reduce(x, axes) if xp is np else xp.prod(x, axes)


def _directed(scan: Bound, signature: Signature) -> Bound:
    """A scan from the start of its axis, turned round if the signature asks for that."""
    back = (slice(None),) * signature.attrs["axis"] + (slice(None, None, -1),)
    return (lambda *inputs: scan(*[x[back] for x in inputs])[back]) if signature.attrs["reverse"] else scan


@binder("Cumsum", "Cumprod", backend=NUMPY, passes=6)
def accumulate(xp: Any, signature: Signature) -> Bound:
    ufunc, axis = np.add if signature.schema is CUMSUM else np.multiply, signature.attrs["axis"]

    def by_slabs(x: np.ndarray) -> np.ndarray:
        result = np.array(x, order="C")
        slabs = np.moveaxis(result, axis, 0)
        for index in range(1, len(slabs)):
            ufunc(slabs[index - 1], slabs[index], out=slabs[index])
        return result

    # `accumulate` walks one line at a time, which strides through memory unless the axis is the last.
    wide = math.prod(signature.type.shape[axis + 1 :]) >= 256
    return _directed(by_slabs if wide else lambda x: ufunc.accumulate(x, axis), signature)


@binder("LinearRecurrence", backend=NUMPY, passes=15)
def recurrence_on_numpy(xp: Any, signature: Signature) -> Bound:
    axis = signature.attrs["axis"]
    length = signature.type.shape[axis]

    def by_slabs(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
        result = np.array(terms, order="C")
        factors, slabs = factors.swapaxes(axis, 0), result.swapaxes(axis, 0)
        for index in range(1, length):
            slabs[index] += factors[index] * slabs[index - 1]
        return result

    def by_lines(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
        # Each line solves a bidiagonal system whose diagonal is one.
        result = np.array(terms.swapaxes(axis, -1), order="C")
        bands = np.zeros((*result.shape, 2), result.dtype)
        np.negative(factors.swapaxes(axis, -1)[..., 1:], out=bands[..., :-1, 1])
        solve = get_blas_funcs("tbsv", dtype=result.dtype)
        for band, line in zip(bands.reshape(-1, length, 2), result.reshape(-1, length), strict=True):
            line[:] = solve(1, band.T, line, lower=1, diag=1, overwrite_x=1)
        return result.swapaxes(axis, -1)

    return _directed(by_lines if 0 < signature.type.size < length**2 else by_slabs, signature)


def _scanned(step: Callable[..., Array], start: int, *inputs: Array, axis: int, reverse: bool) -> Array:
    """One element after another, as NumPy does. On a CPU that beats `lax.cumsum` by 3 to 9 times on a matrix."""

    def body(carry: Array, slabs: tuple[Array, ...]) -> tuple[Array, Array]:
        carry = step(carry, *slabs)
        return carry, carry

    moved = tuple(jnp.moveaxis(x, axis, 0) for x in inputs)
    first = jnp.full(moved[0].shape[1:], start, moved[0].dtype)
    return jnp.moveaxis(lax.scan(body, first, moved, reverse=reverse)[1], 0, axis)


def _blocked_cumsum(x: Array) -> Array:
    """The running sum of a long vector, in blocks that advance side by side."""
    blocks = jnp.pad(x, (0, -x.size % BLOCK)).reshape(-1, BLOCK)
    within = _scanned(jnp.add, 0, blocks, axis=1, reverse=False)
    before = jnp.pad(_scanned(jnp.add, 0, within[:-1, -1], axis=0, reverse=False), (1, 0))
    return (within + before[:, None]).reshape(-1)[: x.size]


@binder("Cumsum", "Cumprod", backend=XLA)
def accumulate_on_xla(xp: Any, signature: Signature) -> Bound:
    type_, summing = signature.type, signature.schema is CUMSUM
    on_cpu: Bound = partial(_scanned, *((xp.add, 0) if summing else (xp.multiply, 1)), **signature.attrs)
    if summing and type_.ndim == 1 and type(type_.size) is int and type_.size > BLOCK**2:
        on_cpu = _directed(_blocked_cumsum, signature)
    return by_platform(partial(lax.cumsum if summing else lax.cumprod, **signature.attrs), cpu=on_cpu)


@binder("LinearRecurrence", backend=XLA)
def recurrence_on_xla(xp: Any, signature: Signature) -> Bound:
    def compose(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] * second[0], second[0] * first[1] + second[1]

    in_turn = partial(_scanned, lambda y, factor, term: factor * y + term, 0, **signature.attrs)
    if type(signature.type.shape[signature.attrs["axis"]]) is not int:  # an associative scan needs to know its depth
        return in_turn
    return by_platform(lambda *inputs: lax.associative_scan(compose, inputs, **signature.attrs)[1], cpu=in_turn)


@kernel("ProdOfOthers", passes=8)
def prod_of_others(xp: Any, x: Array, *, axis: int) -> Array:
    def before(x: Array) -> Array:
        edge = xp.ones_like(x, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        return xp.cumprod(xp.concatenate([edge, x], axis)[(slice(None),) * axis + (slice(-1),)], axis)

    def scanned() -> Array:
        return before(x) * xp.flip(before(xp.flip(x, axis)), axis)

    # Dividing is ten times faster, and as accurate unless a product is zero or has left the normal range.
    whole = xp.prod(x, axis, keepdims=True)
    normal = xp.all((abs(whole) >= np.finfo(x.dtype).smallest_normal) & xp.isfinite(whole))
    if xp is np:
        return whole / x if normal else scanned()
    return lax.cond(normal, lambda: whole / x, scanned)
