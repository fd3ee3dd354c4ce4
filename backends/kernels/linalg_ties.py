"""Kernels of the ops that guard derivatives at repeated values."""

import functools
import operator
from typing import Any

from backends.registry import Array, Bound, binder, kernel
from tape.ir.schema import Signature
from tape.ops.linalg_ties import ALL_NAN, GUARD, OPAQUE, SHARE, SPOIL, TIES, resolution
from tape.ops.singularities import KINK


@kernel(TIES, passes=7)
def ties(xp: Any, w: Array) -> Array:
    reach = resolution(w.dtype) * xp.abs(w).max(-1, initial=0)[..., None, None]
    return (xp.abs(w[..., None] - w[..., None, :]) <= reach) & ~xp.eye(w.shape[-1], dtype=bool)


@kernel(SHARE, halves=True)
def share(xp: Any, w: Array) -> tuple[Array, ...]:
    zeros = xp.zeros(w.shape, w.dtype)
    return w, zeros, zeros


@binder(GUARD, KINK, OPAQUE, halves=True)
def first(xp: Any, signature: Signature) -> Bound:
    shape = signature.type.shape
    return lambda x, *others: x if x.shape == shape else xp.broadcast_to(x, shape)


@kernel(SPOIL, passes=3)
def spoil(xp: Any, x: Array, flags: Array) -> Array:
    return xp.where(flags & (x != 0), xp.nan, x)


@kernel(ALL_NAN, passes=3)
def all_nan(xp: Any, *xs: Array) -> Array:
    return xp.where(functools.reduce(operator.and_, map(xp.isnan, xs)), xp.nan, xp.zeros((), xs[0].dtype))
