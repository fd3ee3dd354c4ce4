"""Variables: tensors that every tape watches."""

import weakref
from typing import Any

import numpy as np

from tape.ir.schema import registry_changed
from tape.ir.types import PYTHON_SCALARS, can_cast_in_place
from tape.ops.arithmetic import cast, move, stop_gradient
from tape.ops.creation import asarray
from tape.recorder.log import Log, thread
from tape.recorder.record import identity
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value


class Variable(Tensor):
    """A tensor that holds state, such as a model's weights. Tapes watch it unless `trainable` is False."""

    __slots__ = ("_trainable", "name")
    _is_state = True

    def __init__(
        self,
        initial_value: Any,
        dtype: Any = None,
        *,
        name: str | None = None,
        trainable: bool = True,
        device: str | None = None,
    ) -> None:
        initial = asarray(initial_value, dtype, device=device)
        initial = cast(initial, initial.dtype)
        data = initial._value.data
        if isinstance(data, Log) or (initial is initial_value and thread.log.tracing):
            self._value = stop_gradient(initial)._value
        else:  # as an array, so that the first step of a loop has the structure of the later ones
            self._value = Value(initial.type, np.array(data, initial.dtype) if type(data) in PYTHON_SCALARS else data)
        self.name, self._trainable, self._origin, self._storage = name, trainable, 0, None
        thread.log.created(self)
        self._claim()

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it without being asked."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        thread.log.sync()
        if trainable != self._trainable:
            registry_changed()  # a jitted function has recorded which Variables its tapes watch
        self._trainable = trainable
        self._claim()

    def _owner(self) -> Any:
        return weakref.ref(self) if self._trainable and self._value.type.inexact else None

    def _claim(self) -> None:
        self._value.owner = self._owner()
        if thread.log.listeners:
            thread.log.sync()  # a tape looks for Variables among the inputs of each span

    def _rebind(self, result: Tensor) -> None:
        if thread.log.listeners:
            thread.log.sync()
        result._value.owner = self._owner()  # first, so that Ctrl-C cannot leave a Variable that tapes overlook
        super()._rebind(result)
        self._claim()

    def _replace(self, result: Tensor) -> None:
        """As `_rebind`, for new contents that the views taken so far do not see."""
        thread.log.replacing(self)
        if self._storage is not None:
            self._storage.detach()
            self._storage = None
        self._rebind(result)

    def __copy__(self) -> "Variable":
        return restore_variable(type(self), self, self.device, self.name, self._trainable)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variable":
        return self.__copy__()

    def assign(self, value: Any) -> "Variable":
        """Replace the value with one of the same shape. Gradients flow through that. Earlier views keep theirs."""
        new = value if isinstance(value, Tensor) else asarray(value, device=self.device)
        if new._value.type is not self._value.type:
            if new.shape != self.shape:
                raise ValueError(f"cannot assign a value of shape {new.shape} to a {self.type} Variable")
            if not can_cast_in_place(new.dtype, self.dtype) and not (new.type.kind == "i" and self.type.kind == "u"):
                raise TypeError(f"cannot assign {new.dtype} to a {self.dtype} Variable without losing its meaning")
            new = move(cast(new, self.dtype), self.device)
        self._replace(identity(new))
        return self

    def assign_add(self, delta: Any) -> "Variable":
        """`self += delta`."""
        self += delta
        return self

    def assign_sub(self, delta: Any) -> "Variable":
        """`self -= delta`."""
        self -= delta
        return self


def restore_variable(
    kind: type[Variable] | None, value: Any, device: str, name: str | None, trainable: bool
) -> Variable:
    """What unpickling a Variable calls. `kind` is its subclass, if it has one."""
    variable = object.__new__(kind or Variable)
    Variable.__init__(variable, value, name=name, trainable=trainable, device=device)
    return variable


_restored = restore_variable  # the name in pickles of the first release


class Counter(Variable):
    """The state of a random generator. Under `vmap`, each example draws from a fork of it."""

    __slots__ = ()

    def fork(self, size: int) -> Tensor:
        """`size` independent states, stacked. This one advances once."""
        raise NotImplementedError
