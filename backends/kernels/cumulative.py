import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import get_blas_funcs

from backends.kernels.reductions_numpy import RUN
from backends.registry import NUMPY, XLA, Array, Bound, barrier, binder, by_platform, kernel
from tape.ir.schema import Signature
from tape.ir.types import KINDS
from tape.ops.cumulative import CUMSUM

BLOCK = 60  # not a power of two, so that the blocks' elements do not compete for the same cache lines
LARGE = 1 << 15  # elements
WIDE = 256  # NumPy goes slab by slab if each has this many elements
TILE = 64  # lines that are transposed at a time, so that they stay in the cache


@kernel("Prod", passes=2)
def prod(xp: Any, x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.multiply.reduce(x, axes) if xp is np else xp.prod(x, axes)


def _directed(scan: Bound, *inputs: Array, axis: int, reverse: bool) -> Array:
    """A scan from the start of its axis, turned round if that is asked for."""
    back = (slice(None),) * axis + (slice(None, None, -1),)
    return scan(*[x[back] for x in inputs])[back] if reverse else scan(*inputs)


def _without_drift(cumsum: Bound, x: Array, *, axis: int, reverse: bool) -> Array:
    """A long running sum is kept in double precision. In float32, that of three million numbers is off by 3%."""
    if KINDS[x.dtype] not in "fc" or (type(x.shape[axis]) is int and x.shape[axis] <= RUN):
        return cumsum(x, axis=axis, reverse=reverse)
    wide = x.astype(np.promote_types(x.dtype, np.float64), copy=False)
    return cumsum(wide, axis=axis, reverse=reverse).astype(x.dtype, copy=False)


def _slabs(x: np.ndarray, axis: int) -> np.ndarray:
    """A copy with this axis first, so that each step of a scan works on contiguous memory."""
    if axis < x.ndim - 1 or not x.flags.c_contiguous or x.size < LARGE:
        return np.array(np.moveaxis(x, axis, 0), order="C")
    return _transposed(x.reshape(-1, x.shape[-1])).reshape(x.shape[-1], *x.shape[:-1])


def _from_slabs(slabs: np.ndarray, axis: int) -> np.ndarray:
    if axis < slabs.ndim - 1 or slabs.size < LARGE:
        return np.moveaxis(slabs, 0, axis)
    return _transposed(slabs.reshape(len(slabs), -1)).reshape(*slabs.shape[1:], len(slabs))


def _transposed(x: np.ndarray) -> np.ndarray:
    result = np.empty(x.shape[::-1], x.dtype)
    for start in range(0, len(x), TILE):
        result[:, start : start + TILE] = x[start : start + TILE].T
    return result


def _steps(length: int, reverse: bool) -> Iterator[tuple[int, int]]:
    """Each two neighbouring indices along the axis, in the order of the scan."""
    return itertools.pairwise(range(length)[:: -1 if reverse else 1])


def _accumulated(ufunc: np.ufunc, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    if x.size < WIDE * x.shape[axis]:  # `accumulate` walks one line at a time, and is not vectorised
        return _directed(lambda x: ufunc.accumulate(x, axis), x, axis=axis, reverse=reverse)
    slabs = _slabs(x, axis)
    for last, index in _steps(len(slabs), reverse):
        ufunc(slabs[last], slabs[index], out=slabs[index])
    return _from_slabs(slabs, axis)


@kernel("Cumsum", backend=NUMPY, passes=6)
def cumsum_on_numpy(xp: Any, x: Array, **how: Any) -> Array:
    return _without_drift(partial(_accumulated, np.add), x, **how)


@kernel("Cumprod", backend=NUMPY, passes=6)
def cumprod_on_numpy(xp: Any, x: Array, **how: Any) -> Array:
    return _accumulated(np.multiply, x, **how)


@kernel("LinearRecurrence", backend=NUMPY, passes=15)
def recurrence_on_numpy(xp: Any, factors: Array, terms: Array, *, axis: int, reverse: bool) -> Array:
    length = terms.shape[axis]
    if 0 < terms.size < length * min(length, WIDE):
        return _directed(partial(_recurrence_by_lines, axis), factors, terms, axis=axis, reverse=reverse)
    factors, slabs = _slabs(factors, axis), _slabs(terms, axis)
    for last, index in _steps(length, reverse):
        slabs[index] += factors[index] * slabs[last]
    return _from_slabs(slabs, axis)


def _recurrence_by_lines(axis: int, factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Each line solves a bidiagonal system whose diagonal is one."""
    result, length = np.array(terms.swapaxes(axis, -1), order="C"), terms.shape[axis]
    bands = np.zeros((*result.shape, 2), result.dtype)
    np.negative(factors.swapaxes(axis, -1)[..., 1:], out=bands[..., :-1, 1])
    solve = get_blas_funcs("tbsv", dtype=result.dtype)
    for band, line in zip(bands.reshape(-1, length, 2), result.reshape(-1, length), strict=True):
        line[:] = solve(1, band.T, line, lower=1, diag=1, overwrite_x=1)
    return result.swapaxes(axis, -1)


def _scanned(step: Callable[..., Array], start: int, *inputs: Array, axis: int, reverse: bool) -> Array:
    """One element after another, as NumPy does. On a CPU that beats `lax.cumsum` by 3 to 9 times on a matrix."""

    def body(carry: Array, slabs: tuple[Array, ...]) -> tuple[Array, Array]:
        carry = step(carry, *slabs)
        return carry, carry

    apart = _in_row_major if axis and type(inputs[0].size) is int and inputs[0].size >= LARGE else lambda x: x
    moved = tuple(jnp.moveaxis(apart(x), axis, 0) for x in inputs)
    first = jnp.full(moved[0].shape[1:], start, moved[0].dtype)
    return apart(jnp.moveaxis(lax.scan(body, first, moved, reverse=reverse)[1], 0, axis))


def _in_row_major(x: Array) -> Array:
    """Keep a transpose from being fused with the ops around it, which would then stride through memory.

    A barrier alone lets XLA choose a transposed layout on both sides, but a vector has only one layout.
    """
    return barrier(x.reshape(-1)).reshape(x.shape)


def _blocked_cumsum(x: Array) -> Array:
    """The running sum of a long vector, in blocks that advance side by side."""
    blocks = jnp.pad(x, (0, -x.size % BLOCK)).reshape(-1, BLOCK)
    within = _scanned(jnp.add, 0, blocks, axis=1, reverse=False)
    before = jnp.pad(_scanned(jnp.add, 0, within[:-1, -1], axis=0, reverse=False), (1, 0))
    return (within + before[:, None]).reshape(-1)[: x.size]


@binder("Cumsum", "Cumprod", backend=XLA)
def accumulate_on_xla(xp: Any, signature: Signature) -> Bound:
    type_, summing = signature.type, signature.schema is CUMSUM
    on_cpu: Bound = partial(_scanned, *((xp.add, 0) if summing else (xp.multiply, 1)))
    if summing and type_.ndim == 1 and type(type_.size) is int and type_.size > BLOCK**2:
        on_cpu = partial(_directed, _blocked_cumsum)
    on_cpu = partial(_without_drift, on_cpu) if summing else on_cpu
    return by_platform(
        partial(lax.cumsum if summing else lax.cumprod, **signature.attrs), cpu=partial(on_cpu, **signature.attrs)
    )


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
