"""What layers, optimisers and distributions do with their arguments first."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tape import ops
from tape.ir.types import HALVES, float32
from tape.recorder.tensor import Tensor, on_host


def check(parameter: Any, holds: Callable[[Any], Any], requirement: str) -> Callable[[Tensor], Tensor]:
    """Raise ValueError for a bad parameter, if its values can be seen without computing anything.

    It gives a function to pass the result through. If the values could not be seen, reading that result raises.
    """
    values: Any = parameter
    if not isinstance(parameter, int | float):
        values = on_host(parameter) if isinstance(parameter, Tensor) else np.asarray(parameter)
    if values is None:
        good = ops.all(holds(parameter))
        return lambda result: ops.checked(result, good, requirement)
    if (good := holds(values)) is not True and (good is False or np.count_nonzero(good) < good.size):
        raise ValueError(f"{requirement}, but it is {values}")
    return lambda result: result


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is in half precision, which is too narrow for sums and running averages."""
    return ops.cast(x, float32) if x.dtype in HALVES else x
