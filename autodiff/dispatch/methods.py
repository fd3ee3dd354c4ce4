"""NumPy's array methods on Tensors, and the protocols through which other libraries take them."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import autodiff
from autodiff import arrays, dispatch
from autodiff.arrays import shapes
from autodiff.arrays.dlpack import dlpack, dlpack_device
from autodiff.arrays.writing import write
from autodiff.dispatch.advice import refuse_scipy_formulas
from tape import ops
from tape.ops.aliasing import like
from tape.recorder.tensor import Tensor, implement

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", arrays.__array_api_version__)


def _one_or_many(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


def reshape(self: Tensor, *shape: Any, order: str = "C") -> Tensor:
    """The same elements in a new shape."""
    return arrays.reshape(self, _one_or_many(shape), order)


def transpose(self: Tensor, *axes: Any) -> Tensor:
    """The tensor with its axes in the given order; by default, reversed."""
    order = _one_or_many(axes) if axes else None
    return arrays.permute_dims(self, order if order is None or hasattr(order, "__len__") else axes)


def compress(self: Tensor, condition: Any, axis: int | None = None) -> Tensor:
    """The slices along an axis for which a vector of flags is true."""
    return arrays.compress(condition, self, axis)


def copy(self: Tensor, order: str = "C") -> Tensor:
    """A new tensor with the same values. Gradients flow through it. It shares no memory with this one."""
    return shapes.row_major_copy(self) if order == "C" else like(self, ops.copy(self))


def astype(self: Tensor, dtype: Any, *, copy: bool = True, device: str | None = None) -> Tensor:
    """The tensor in another dtype."""
    return like(self, ops.astype(self, dtype, copy=copy, device=device))


def conj(self: Tensor) -> Tensor:
    """The complex conjugate; for real numbers, a view."""
    return ops.conj(self) if self.type.kind == "c" else arrays.real(self)


def _set_part(part: Any, self: Tensor, values: Any) -> None:
    if part is arrays.imag and self.type.kind != "c":
        raise TypeError(f"a {self.type} tensor has no imaginary part to set")
    write(part(self), ..., values)


def fill(self: Tensor, value: Any) -> None:
    """Set every element to one value, in place."""
    write(self, ..., value)


def sort(self: Tensor, axis: int = -1, kind: str | None = None, *, stable: bool | None = True) -> None:
    """Sort along an axis, in place."""
    write(self, ..., ops.sort(self, axis, kind))


def partition(self: Tensor, kth: Any, axis: int = -1) -> None:
    """Put the `kth` smallest element in its place, in place."""
    write(self, ..., arrays.partition(self, kth, axis))


def to_device(self: Tensor, device: str, /, *, stream: None = None) -> Tensor:
    """A copy on a device, such as "gpu:0". Gradients flow back through it."""
    return like(self, ops.array(self, device=device))


def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The Array API namespace, which is `autodiff`."""
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(f"the Array API revision must be one of {', '.join(API_VERSIONS)}, not {api_version!r}")
    refuse_scipy_formulas(self)
    return autodiff


class _Flat:
    """`x.flat`: the elements in row-major order, to read, write or iterate over."""

    def __init__(self, x: Tensor) -> None:
        self.base = x

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return shapes.flatten(self.base)[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        arrays.put(self.base, ops.iota(len(self))[key], values)


_SAME_AS_FUNCTION = (
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "clip",
    "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "put", "ravel", "repeat", "round",
    "searchsorted", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
)  # fmt: skip
_OWN = (reshape, transpose, compress, copy, astype, conj, fill, sort, partition, to_device, __array_namespace__)
_ATTRIBUTES: dict[str, Any] = {
    **{name: getattr(arrays, name) for name in _SAME_AS_FUNCTION},
    **{method.__name__: method for method in _OWN},
    "conjugate": conj,
    "flatten": shapes.flatten,
    "flat": property(_Flat, lambda self, values: _Flat(self).__setitem__(..., values)),
    "real": property(arrays.real, partial(_set_part, arrays.real)),
    "imag": property(arrays.imag, partial(_set_part, arrays.imag)),
    "itemsize": property(lambda self: self.dtype.itemsize, doc="The bytes in one element."),
    "nbytes": property(lambda self: self.type.nbytes, doc="The bytes in all elements."),
    "__contains__": lambda self, value: bool(ops.any(self == value)),
    "__round__": lambda self, ndigits=None: round(self.item()) if ndigits is None else arrays.round(self, ndigits),
    "__dlpack__": dlpack,
    "__dlpack_device__": dlpack_device,
    "__array_function__": dispatch.array_function,
    "__array_ufunc__": dispatch.array_ufunc,
}
implement(**_ATTRIBUTES)
