"""`TensorSpec`: what `ad.trace` is told of an argument."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodiff.containers.structure import Opaque
from tape.ir.symbolic_sizes import Size
from tape.ir.types import as_dtype


@dataclass(frozen=True, init=False)
class TensorSpec(Opaque):
    """The shape and dtype of an argument of `ad.trace`.

    A size may be None, for unknown, or a name such as "batch", which is the same size wherever it appears.
    A formula such as "2*n" says more.
    """

    shape: tuple[int | str | None, ...]
    dtype: np.dtype
    name: str | None

    def __init__(self, shape: Any, dtype: Any = "float64", name: str | None = None) -> None:
        if shape is None:
            raise TypeError("a TensorSpec needs the number of axes. Write (None,) for a vector of unknown length.")
        sizes = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else (shape,)
        object.__setattr__(self, "shape", tuple(map(_checked_size, sizes)))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"TensorSpec({self.shape}, {self.dtype.name!r}{name})"


def _checked_size(size: Any) -> int | str | None:
    if size is None or isinstance(size, str | Size):
        return None if size is None else str(size)
    if operator.index(size) < 0:
        raise ValueError(f"a size cannot be negative, and is {size}. Write None for an unknown one.")
    return operator.index(size)
