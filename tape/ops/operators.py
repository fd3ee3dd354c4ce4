"""Python's operators on Tensors, in-place ones included."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tape.errors import hide_our_frames
from tape.ops import arithmetic, keys
from tape.ops.creation import asarray
from tape.ops.products import MATMUL
from tape.ops.shapes import matrix_transpose, permute_dims
from tape.recorder import binary, identity
from tape.tensor import Tensor
from tape.types import can_cast_in_place

Operator = Callable[[Any, Any], Tensor]


def _in_place(function: Operator) -> Operator:
    def update(self: Tensor, other: Any) -> Tensor:
        result = function(self, other)
        if result._value.type is not self._value.type and not self._value.type.weak:
            if result.shape != self.shape:
                raise ValueError(f"an in-place update cannot change the shape {self.shape} to {result.shape}")
            if not can_cast_in_place(result.dtype, self.dtype):
                raise TypeError(f"an in-place update cannot store {result.dtype} in {self.dtype}. Write x = x + y.")
            result = arithmetic.move(arithmetic.cast(result, self.dtype), self.device)
        if self._value.type.weak:  # it stands for a Python number, and those are immutable
            return result
        self._rebind(result)
        return self

    return update


def _equality(function: Operator) -> Callable[[Tensor, Any], Any]:
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else function(self, other)


def _set_item(self: Tensor, key: Any, values: Any) -> None:
    # Only the interpreter's stack holds the `t[i]` of `t[i][j] = v`. Python 3.14 does not count a
    # local variable's loan to the stack, so a low count is confirmed against the caller's variables.
    try:
        if sys.getrefcount(self) <= _TEMPORARY and not any(x is self for x in sys._getframe(1).f_locals.values()):
            raise ValueError(
                "this assignment would be lost: a slice, reshape or transpose is a new tensor and shares no memory. "
                "Write t[i, j] = v, not t[i][j] = v."
            )
        self._rebind(keys.written(self, key, values))
    except Exception as error:
        hide_our_frames(error)
        raise


class _Probe:
    def __setitem__(self, key: Any, counts: list[int]) -> None:
        counts.append(sys.getrefcount(self))


_counts: list[int] = []
_Probe()[0] = _counts
_TEMPORARY: int = _counts[0]

_BINARY = {
    "add": arithmetic.ADD,
    "sub": arithmetic.SUB,
    "mul": arithmetic.MUL,
    "truediv": arithmetic.DIV,
    "floordiv": arithmetic.FLOOR_DIV,
    "mod": arithmetic.MOD,
    "and": arithmetic.AND,
    "or": arithmetic.OR,
    "xor": arithmetic.XOR,
    "lshift": arithmetic.LEFT_SHIFT,
    "rshift": arithmetic.RIGHT_SHIFT,
    "matmul": MATMUL,
}
_METHODS: dict[str, Any] = {
    **{f"__{name}__": binary(schema) for name, schema in _BINARY.items()},
    **{f"__r{name}__": binary(schema, reflected=True) for name, schema in _BINARY.items()},
    **{f"__i{name}__": _in_place(binary(schema)) for name, schema in _BINARY.items()},
    "__pow__": arithmetic.pow,
    "__rpow__": lambda self, other: arithmetic.pow(other, self),
    "__ipow__": _in_place(arithmetic.pow),
    "__divmod__": lambda self, other: (self // other, self % other),
    "__rdivmod__": lambda self, other: (other // self, other % self),
    "__eq__": _equality(arithmetic.equal),
    "__ne__": _equality(arithmetic.not_equal),
    "__lt__": arithmetic.less,
    "__le__": arithmetic.less_equal,
    "__gt__": arithmetic.greater,
    "__ge__": arithmetic.greater_equal,
    "__neg__": arithmetic.negative,
    "__pos__": identity,
    "__abs__": arithmetic.abs,
    "__invert__": arithmetic.bitwise_invert,
    "__getitem__": keys.read,
    "__setitem__": _set_item,
    "__copy__": identity,
    "__deepcopy__": lambda self, memo: identity(self),
    "__reduce__": lambda self: (partial(asarray, device=self.device), (self.numpy(),)),
    "T": property(permute_dims),
    "mT": property(matrix_transpose),
}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
