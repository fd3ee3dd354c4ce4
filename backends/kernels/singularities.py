from typing import Any

from backends.registry import Array, kernel
from tape.ops.singularities import TAYLOR_REMAINDER


@kernel(TAYLOR_REMAINDER)
def taylor_remainder(xp: Any, x: Array, *, order: int) -> Array:
    return xp.full_like(x, 0 if order else xp.nan)
