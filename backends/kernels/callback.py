from collections.abc import Callable
from typing import Any

from backends.registry import Array, kernel
from tape.ops.callback import CALLBACK


@kernel(CALLBACK, host=True, halves=True)
def callback(xp: Any, *values: Array, function: Callable[..., Array]) -> Array:
    return function(*values)
