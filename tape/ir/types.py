"""The type of a value (shape, dtype, device), and NumPy's rules for combining types."""

import functools
import math
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tape.cache import Interned
from tape.ir.symbolic_sizes import as_size

Shape = tuple[int, ...]
Axes = int | Iterable[int] | None

HOST = "cpu"

bool_, int64 = np.dtype(bool), np.dtype(np.int64)
bfloat16, float16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
float32, float64 = np.dtype(np.float32), np.dtype(np.float64)
complex64, complex128 = np.dtype(np.complex64), np.dtype(np.complex128)

HALVES = (float16, bfloat16)
PYTHON_SCALARS: dict[type, np.dtype] = {bool: bool_, int: int64, float: float64, complex: complex128}

# The kind of every dtype that a tensor can have. NumPy's own kind for bfloat16 is "V".
KINDS = {np.dtype(code): np.dtype(code).kind for code in "?bhilqBHILQefdFD"} | {bfloat16: "f"}
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_scalar_kind = attrgetter("dtype", "weak")


class Type:
    """Made only by `type_of`, so equal types are the same object.

    A weak type is a Python scalar's: it takes the precision of the arrays that it meets.
    """

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "inexact",
        "input",
        "kind",
        "nbytes",
        "ndim",
        "outline",
        "scalar",
        "shape",
        "size",
        "weak",
    )

    def __init__(self, shape: Shape, dtype: np.dtype, device: str, weak: bool) -> None:
        self.shape, self.dtype, self.device, self.weak = shape, dtype, device, weak
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes: Any = self.size * dtype.itemsize if type(self.size) is int else math.inf  # an unknown size
        self.kind = KINDS.get(dtype, "O")
        self.inexact = self.kind in "fc"
        self.input: Any = None  # the node for an input of this type, made by `schema.input_node`
        self.scalar: Any = None  # and for one whose data is a Python number
        self.outline = 0  # set by `tape.ir.outlines`

    def with_shape(self, shape: Shape) -> "Type":
        return type_of(shape, self.dtype, self.device)

    def __repr__(self) -> str:
        place = "" if self.device == HOST else f"@{self.device}"
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]{place}"


_types: Interned[Type] = Interned()


def type_of(shape: Shape, dtype: np.dtype, device: str = HOST, weak: bool = False) -> Type:
    key = (shape, dtype, device, weak)
    return _types.get(key) or _types.add(key, Type(shape, dtype, device, weak))


OPAQUE = type_of((), np.dtype(object))  # a Python object that rides along for a gradient function


def as_dtype(dtype: Any) -> np.dtype:
    """A dtype that tensors support, in native byte order."""
    if type(dtype) is int:
        raise TypeError(f"{dtype} is not a dtype. A shape is one tuple, as in ad.zeros((2, 3)).")
    result = np.dtype(dtype)
    if result not in KINDS:
        result = result.newbyteorder("=")
        if result not in KINDS:
            raise TypeError(f"a tensor holds booleans, integers, floats or complex numbers, not {np.dtype(dtype)}")
    return result


def as_shape(shape: Any) -> Shape:
    """A shape from an integer or a sequence of them."""
    if not isinstance(shape, tuple | list) and getattr(shape, "ndim", 0) == 0 and not isinstance(shape, Iterable):
        return (as_size(shape),)
    return (as_size(shape),) if getattr(shape, "ndim", 1) == 0 else tuple(map(as_size, shape))


def as_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted non-negative axes; None means all."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))  # type: ignore[arg-type]


def broadcast_shapes(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len) if shapes else ()
    for shape in shapes:
        if shape != longest[len(longest) - len(shape) :]:
            break
    else:  # the usual case: each is the end of the longest
        return longest
    result = [1] * len(longest)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(result)


def promote(*types: Type) -> np.dtype:
    """The dtype in which NumPy 2 would combine these types."""
    for type_ in types:  # the usual case, found ten times faster
        if type_.weak or type_.dtype is not types[0].dtype:
            break
    else:
        return types[0].dtype
    return _promoted(tuple(dict.fromkeys(map(_scalar_kind, types))))


@functools.lru_cache(1024)
def _promoted(kinds: tuple[tuple[np.dtype, bool], ...]) -> np.dtype:
    strong = {dtype for dtype, weak in kinds if not weak}
    weak = max([dtype for dtype, weak in kinds if weak], key=lambda dtype: _RANKS[KINDS[dtype]], default=None)
    if bfloat16 in strong and len(strong) > 1:
        # NumPy cannot promote bfloat16. It holds what float16 holds exactly, and the two need float32.
        others = np.result_type(*(strong - {bfloat16}))
        strong = {bfloat16} if others.itemsize == 1 else {float32, others}
    if weak is None:
        return np.result_type(*strong)
    if not strong:
        return weak
    dtype = np.result_type(*strong)
    if _RANKS[KINDS[weak]] <= _RANKS[KINDS[dtype]]:
        return dtype
    return complex_dtype(dtype) if KINDS[dtype] == "f" else weak


def inexact_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which NumPy computes `sin` of this one."""
    return dtype if KINDS[dtype] in "fc" else np.promote_types(dtype, float16)


def complex_dtype(dtype: np.dtype) -> np.dtype:
    return complex64 if dtype == bfloat16 else np.promote_types(dtype, complex64)


def real_dtype(dtype: np.dtype) -> np.dtype:
    return float32 if dtype == complex64 else float64 if dtype == complex128 else dtype


def can_cast_in_place(source: np.dtype, target: np.dtype) -> bool:
    """NumPy's "same_kind" rule, which `+=` follows."""
    return "buifc".index(KINDS[source]) <= "buifc".index(KINDS[target])
