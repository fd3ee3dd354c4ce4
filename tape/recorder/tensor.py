"""Tensors: mutable handles on immutable Values, and the ways to read them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tape import hooks
from tape.errors import GradientError
from tape.ir.types import HOST, Shape, Type, as_dtype, type_of
from tape.recorder import layout
from tape.recorder.interface import ArrayInterface
from tape.recorder.log import Log, thread
from tape.recorder.value import Value


class _Writes:
    count = 0  # of all in-place updates, so that code that depends on there having been none can tell at once


writes = _Writes()


class Tensor(ArrayInterface):
    """An array that records what is done with it. Make one with `ad.asarray`.

    It is a handle on an immutable Value, and a write gives it a new one. No two handles that users hold share a Value.
    `ArrayInterface` lists its operators and array methods.
    """

    __slots__ = ("__weakref__", "_base", "_link", "_origin", "_storage", "_value")

    _is_state = False  # true for a Variable

    _value: Value
    _origin: int  # the id of the first Value; 0 until the handle is first rebound
    _storage: Any  # what it shares with its views or its base; None if it has neither. See `tape.ops.storage`.
    _link: Any  # given a storage: how this view was taken, or None for the base
    _base: Any  # for a view whose base has been written: the base, which it then keeps alive

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise TypeError("make a Tensor with ad.asarray(...)")
        self._value, self._origin, self._storage = value, 0, None

    @property
    def type(self) -> Type:
        return self._value.type

    @property
    def shape(self) -> Shape:
        return self._value.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.type.dtype

    @property
    def ndim(self) -> int:
        return self._value.type.ndim

    @property
    def size(self) -> int:
        return self._value.type.size

    @property
    def device(self) -> str:
        return self._value.type.device

    def _identity(self) -> int:
        """Names this handle across in-place updates."""
        return self._origin or self._value.id

    def _is_scalar(self) -> bool:
        """Whether NumPy or Python would have an immutable scalar here. An array with no axes has a storage."""
        return self._storage is None and not (self._value.type.ndim or self._is_state)

    def _as_index(self) -> Any:
        """What to use when it is an entry of a key."""
        return self

    def _rebind(self, result: Tensor) -> None:
        """Take over the Value of a temporary, as the result of a write. This tensor is not a view."""
        log = thread.log
        log.rebinding(self)
        writes.count += 1
        if self._storage is not None:
            self._storage.base_changing(self)
        layout.inherit(result._value, self._value, log)
        self._origin = self._identity()
        self._value = result._value

    def _replace(self, result: Tensor) -> None:
        """As `_rebind`, for new contents that the views taken so far do not see. Only a Variable can have those."""
        raise NotImplementedError

    # Reads that are fine under a tape

    def _array(self) -> np.ndarray:
        """The values on the host, not copied. They must not be changed."""
        return np.asarray(thread.log.read(self), self._value.type.dtype)

    def numpy(self) -> np.ndarray:
        """A NumPy copy of the values. Gradients do not flow through it."""
        return self._array().copy()

    def item(self, *index: int) -> Any:
        """The one element, or the one at `index`, as a Python number."""
        return self._array().item(*index)

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return self._array().tolist()

    def block_until_ready(self) -> Tensor:
        """Compute the values now, and wait for the device."""
        data = thread.log.read(self)
        if type(data) is not np.ndarray and hasattr(data, "block_until_ready"):
            data.block_until_ready()
        return self

    def __bool__(self) -> bool:
        if self._value.type.size != 1:
            raise ValueError(f"the truth value of a {self.type} tensor is ambiguous. Use ad.any or ad.all.")
        return bool(self._array())

    def __int__(self) -> int:
        return int(self._array())

    def __index__(self) -> int:
        if self.ndim or self.type.kind not in "iu":
            raise TypeError(f"only an integer scalar can be an index, not {self.type}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.ndim == 0 else self._array(), spec) if spec else str(self)

    # Reads that other libraries make behind the user's back, and that would lose a gradient

    def _escape(self, call: str, instead: str) -> np.ndarray:
        value, log = self._value, thread.log
        if value.type.inexact and log.follows(value) and not (log.listeners and log.listeners[-1].excuses(value)):
            raise GradientError(
                f"{call} would lose the gradient of a {self.type} tensor that a tape is following. "
                f"{hooks.conversion_advice()}Call {instead} to read the value on purpose."
            )
        return self._array()

    def __float__(self) -> float:
        return float(self._escape("converting to float", ".item()"))

    def __complex__(self) -> complex:
        return complex(self._escape("converting to complex", ".item()"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        is_whole = dtype is not None and np.dtype(dtype).kind in "biu"  # which has no gradient to lose
        array = self._array() if is_whole else self._escape("converting to a NumPy array", ".numpy()")
        if copy is not False:
            return np.array(array, dtype)
        view = np.asarray(array, dtype, copy=False).view()
        view.flags.writeable = False
        return view

    # As a sequence

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a tensor with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    __hash__ = object.__hash__


def implement(**members: Any) -> None:
    """Give Tensor the code for methods and properties that `ArrayInterface` declares."""
    for name, member in members.items():
        if name not in vars(ArrayInterface) and name not in ArrayInterface.__annotations__:
            raise TypeError(f"declare Tensor.{name} in ArrayInterface first")
        setattr(Tensor, name, member)


def on_host(tensor: Tensor) -> np.ndarray | None:
    """The values, if looking at them costs no flush or transfer, and no trace would replace them later."""
    value = tensor._value
    if isinstance(value.data, Log) or value.type.device != HOST or thread.log.tracing:
        return None
    return tensor._array()


def from_numpy(source: Any, dtype: Any = None) -> Tensor:
    """A tensor on the host that holds a copy of anything NumPy can read."""
    array = np.asarray(source, dtype)
    dtype = as_dtype(array.dtype)
    if array.nbytes < 1 << 14:
        data = np.array(array, dtype, order="C")
    else:
        # XLA uses a 64-byte-aligned buffer in place, and copies any other on every call.
        buffer = np.empty(array.nbytes + 64, np.uint8)
        data = np.ndarray(array.shape, dtype, buffer, -buffer.ctypes.data % 64)
        data[...] = array
    return Tensor(Value(type_of(data.shape, dtype), data))
