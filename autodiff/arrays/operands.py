"""How the array functions bring their operands to the form that they work on."""

from typing import Any

import numpy as np

from tape import ops
from tape.ir.types import float64
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor


def inexact(x: Any) -> Tensor:
    """`x` as a tensor, in float64 if it holds integers or booleans."""
    x = as_tensor(x)
    return x if x.type.inexact else ops.cast(x, float64)


def concrete(x: Any) -> np.ndarray:
    """The values of an argument on which the shape of a result depends."""
    return as_tensor(x)._array() if isinstance(x, Tensor | list | tuple) else np.asarray(x)


def conjugated(x: Tensor) -> Tensor:
    """`x` itself if it is real, and otherwise its conjugate."""
    return ops.conj(x) if x.type.kind == "c" else x


def components(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """Real numbers and axes with the same sum of squares. `abs` would lose the second derivative at a zero."""
    if x.type.kind != "c":
        return x, axes
    return ops.stack([ops.real(x), ops.imag(x)]), (0, *[axis + 1 for axis in axes])


def masked(x: Any, where: Any, other: Any) -> Tensor:
    """`x`, with `other` in place of the elements that the mask `where`, if there is one, leaves out."""
    x = as_tensor(x)
    return x if where is None or where is True else ops.where(ops.broadcast_to(where, x.shape), x, other)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return (*[slice(None)] * axis, item)


def pad_along(x: Tensor, axis: int, before: int, after: int, value: int = 0) -> Tensor:
    """`x` with margins on one axis."""
    return ops.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1 - axis), value)
