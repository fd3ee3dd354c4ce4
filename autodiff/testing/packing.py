"""Arrays of any shapes and dtypes as one vector of real numbers, in which the checker works."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tape.ir.types import KINDS, complex128, float64
from tape.recorder.tensor import Tensor

Arrays = Sequence[np.ndarray]


def inexact(x: Any) -> bool:
    return KINDS[x.dtype] in "fc"


def floats(arrays: Sequence[Any]) -> list[Any]:
    """The arrays or Tensors that have derivatives."""
    return list(filter(inexact, arrays))


class Limits(NamedTuple):
    eps: float
    tiny: float  # the smallest normal number
    largest: float


def limits(*arrays: Any) -> Limits:
    """The tightest limits among the floats of these arrays, Tensors or types."""
    formats = [ml_dtypes.finfo(dtype) for dtype in {x.dtype for x in floats(arrays)}]
    return Limits(
        max(float(f.eps) for f in formats), max(float(f.tiny) for f in formats), min(float(f.max) for f in formats)
    )


def widened(x: np.ndarray) -> np.ndarray:
    """Floats in double precision, and anything else as it is."""
    return x.astype({"f": float64, "c": complex128}.get(KINDS[x.dtype], x.dtype))


def widths(arrays: Arrays) -> list[int]:
    """How many real numbers each array has to differentiate."""
    return [x.size * {"f": 1, "c": 2}.get(KINDS[x.dtype], 0) for x in arrays]


def pack(arrays: Arrays, lead: tuple[int, ...] = ()) -> np.ndarray:
    """The floats as one float64 vector behind the axes `lead`, with each imaginary part after its real part.

    With the gradient of `abs(z) ** 2` being `2 * z`, complex gradients pack as the real gradients of these numbers.
    """
    rows = [widened(x).reshape(*lead, math.prod(x.shape[len(lead) :])) for x in floats(arrays)]
    return np.concatenate([np.empty((*lead, 0)), *[np.ascontiguousarray(x).view(float64) for x in rows]], axis=-1)


def unpack(vectors: np.ndarray, like: Arrays) -> list[np.ndarray]:
    """Undo `pack`. Integer arrays are taken from `like`."""
    arrays, start = [], 0
    for x, width in zip(like, widths(like), strict=True):
        part = vectors[..., start : start + width].copy().view(complex128 if KINDS[x.dtype] == "c" else float64)
        arrays.append(part.reshape((*vectors.shape[:-1], *x.shape)).astype(x.dtype, copy=False) if inexact(x) else x)
        start += width
    return arrays


def read(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [x._array() for x in tensors]


def weights(size: int, seed: int = 0) -> np.ndarray:
    """Short numbers of both signs, none of them 1, with no symmetry for a wrong rule to hide behind."""
    rng = np.random.default_rng(seed)
    magnitudes = np.resize(rng.permutation(np.r_[50:90, 111:200]), size) / 100
    return magnitudes * np.r_[1, -1, rng.choice([-1, 1], size)][:size]
