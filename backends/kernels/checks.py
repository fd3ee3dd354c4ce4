from typing import Any

from backends.registry import Array, kernel, require

_ERRORS = {"ValueError": ValueError, "ZeroDivisionError": ZeroDivisionError}


@kernel("Assert", passes=3, range_check=True)
def assert_(xp: Any, holds: Array, *, problem: str, error: str) -> Array:
    require(xp, holds, lambda: _ERRORS[error](problem))
    return holds.copy()
