from typing import Any

from backends.kernels.linalg_ties import first
from backends.registry import Array, binder, kernel
from tape.ops.singularities import CARRIED, STATIONARY, TAYLOR_REMAINDER, UNKNOWN_SLOPE

binder(CARRIED, STATIONARY, halves=True)(first)


@kernel(TAYLOR_REMAINDER)
def taylor_remainder(xp: Any, x: Array, *, order: int, even: bool) -> Array:
    return xp.full_like(x, 0 if order else xp.nan)


@kernel(UNKNOWN_SLOPE, passes=3)
def times_unknown_slope(xp: Any, x: Array, flags: Array) -> Array:
    return xp.where(flags & (x != 0), xp.nan, xp.zeros((), x.dtype))
