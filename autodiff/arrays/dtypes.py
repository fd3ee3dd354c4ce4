"""Dtypes, the rules for combining them, and the Array API standard's ways to ask about them."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from backends.devices import device_name, devices
from tape.ir.types import KINDS, PYTHON_SCALARS, Type, as_dtype, bfloat16, promote, real_dtype, type_of
from tape.ops import astype
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "__array_api_version__", "__array_namespace_info__", "astype", "can_cast", "finfo", "iinfo", "iscomplexobj",
    "isdtype", "isrealobj", "isscalar", "promote_types", "result_type",
]  # fmt: skip

__array_api_version__ = "2025.12"

_NAMED_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _type(x: Any) -> Type:
    """The type of a tensor, an array, a Python number or a dtype."""
    if isinstance(x, Tensor):
        return x.type
    if type(x) in PYTHON_SCALARS:
        return type_of((), PYTHON_SCALARS[type(x)], weak=True)
    return type_of((), as_dtype(x if isinstance(x, type) else getattr(x, "dtype", x)))


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype in which these would be added. Python numbers take the precision of the others."""
    return promote(*map(_type, arrays_and_dtypes))


def promote_types(first: Any, second: Any, /) -> np.dtype:
    """The smallest dtype that can stand for both."""
    return result_type(as_dtype(first), as_dtype(second))


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    """Whether a dtype, or a tensor's, converts to another under one of NumPy's rules."""
    return np.can_cast(_type(from_).dtype, as_dtype(to), casting)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is another, or of a kind such as "integral" or "real floating", or any in a tuple of them."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _NAMED_KINDS:
        raise ValueError(f"there is no kind of dtype {kind!r}; the kinds are {', '.join(map(repr, _NAMED_KINDS))}")
    return KINDS[as_dtype(dtype)] in _NAMED_KINDS[kind]


class FloatLimits(NamedTuple):
    """What a floating-point dtype can hold."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    resolution: float
    dtype: np.dtype


def finfo(type: Any, /) -> FloatLimits:
    """The limits of a floating-point dtype, or of a tensor's, as Python numbers."""
    dtype = real_dtype(_type(type).dtype)
    info = ml_dtypes.finfo(dtype) if dtype == bfloat16 else np.finfo(dtype)
    eps, largest, tiny = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatLimits(info.bits, eps, largest, -largest, tiny, tiny, float(info.resolution), dtype)


def iinfo(type: Any, /) -> np.iinfo:
    """The limits of an integer dtype, or of a tensor's."""
    return np.iinfo(_type(type).dtype)


def iscomplexobj(x: Any, /) -> bool:
    """Whether `x` has a complex dtype."""
    return as_tensor(x).type.kind == "c"


def isrealobj(x: Any, /) -> bool:
    """Whether `x` has no complex dtype."""
    return not iscomplexobj(x)


def isscalar(x: Any, /) -> bool:
    """Whether `x` is a number, or a tensor with no axes, which stands in for NumPy's scalars."""
    return x.ndim == 0 if isinstance(x, Tensor) else np.isscalar(x)


class __array_namespace_info__:
    """What this namespace supports, as the Array API standard asks it."""

    def capabilities(self) -> dict[str, Any]:
        """Optional features. Shapes cannot depend on the placeholders of `jit` or `vmap`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """Where new tensors go."""
        return thread.device

    def devices(self) -> tuple[str, ...]:
        """The names of the devices."""
        return tuple(devices())

    def default_dtypes(self, *, device: str | None = None) -> dict[str, np.dtype]:
        """The dtypes that Python numbers become."""
        dtypes = self.dtypes(device=device)
        names = {"real floating": "float64", "complex floating": "complex128", "integral": "int64", "indexing": "int64"}
        return {kind: dtypes[name] for kind, name in names.items()}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, np.dtype]:
        """The standard's dtypes by name, or those of one kind. Every device has them all."""
        device_name(device or thread.device)
        standard = (dtype for dtype in KINDS if KINDS[dtype] != "f" or dtype.itemsize > 2)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
