"""Python's operators on Tensors, in-place ones included."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tape.errors import hide_our_frames
from tape.ir.schema import Schema
from tape.ir.types import can_cast_in_place
from tape.ops import aliasing, arithmetic, powers, views
from tape.ops.other_types import deferring
from tape.ops.products import MATMUL
from tape.recorder.record import apply, binary, identity
from tape.recorder.tensor import Tensor, implement

Operator = Callable[[Any, Any], Tensor]


def _operator(schema: Schema, plain: Operator, ufunc: np.ufunc, reflected: bool = False) -> Operator:
    return binary(schema, reflected, deferring(partial(apply, schema), plain, ufunc))


def _in_place(function: Operator) -> Operator:
    def update(self: Tensor, other: Any) -> Tensor:
        if self._storage is None and self._is_scalar():
            return function(self, other)
        base = self if self._storage is None else aliasing.prepare(self)
        result = function(self, other)
        if not isinstance(result, Tensor):
            raise TypeError(f"a tensor cannot be updated in place with a {type(other).__name__}. Pass a plain array.")
        if result._value.type is not self._value.type:
            if result.shape != self.shape:
                raise ValueError(f"an in-place update cannot change the shape {self.shape} to {result.shape}")
            if not can_cast_in_place(result.dtype, self.dtype):
                raise TypeError(f"an in-place update cannot store {result.dtype} in {self.dtype}. Write x = x + y.")
            result = arithmetic.move(arithmetic.cast(result, self.dtype), self.device)
        aliasing.replace(self, base, result)
        return self

    return update


def _set_item(self: Tensor, key: Any, values: Any) -> None:
    try:
        aliasing.write(self, key, values)
    except Exception as error:
        hide_our_frames(error)
        raise


def _copy(self: Tensor, memo: Any = None) -> Tensor:
    return aliasing.like(self, identity(self))


_BINARY = {
    "add": (arithmetic.ADD, operator.add, np.add),
    "sub": (arithmetic.SUB, operator.sub, np.subtract),
    "mul": (arithmetic.MUL, operator.mul, np.multiply),
    "truediv": (arithmetic.DIV, operator.truediv, np.divide),
    "floordiv": (arithmetic.FLOOR_DIV, operator.floordiv, np.floor_divide),
    "mod": (arithmetic.MOD, operator.mod, np.remainder),
    "and": (arithmetic.AND, operator.and_, np.bitwise_and),
    "or": (arithmetic.OR, operator.or_, np.bitwise_or),
    "xor": (arithmetic.XOR, operator.xor, np.bitwise_xor),
    "lshift": (arithmetic.LEFT_SHIFT, operator.lshift, np.left_shift),
    "rshift": (arithmetic.RIGHT_SHIFT, operator.rshift, np.right_shift),
    "matmul": (MATMUL, operator.matmul, np.matmul),
}
_power = deferring(powers.pow, operator.pow, np.power)
_METHODS: dict[str, Any] = {
    **{f"__{name}__": _operator(*row) for name, row in _BINARY.items()},
    **{f"__r{name}__": _operator(*row, reflected=True) for name, row in _BINARY.items()},
    **{f"__i{name}__": _in_place(_operator(*row)) for name, row in _BINARY.items()},
    "__pow__": _power,
    "__rpow__": lambda self, other: _power(other, self),
    "__ipow__": _in_place(_power),
    "__divmod__": lambda self, other: (self // other, self % other),
    "__rdivmod__": lambda self, other: (other // self, other % self),
    "__eq__": _operator(arithmetic.EQUAL, operator.eq, np.equal),
    "__ne__": _operator(arithmetic.NOT_EQUAL, operator.ne, np.not_equal),
    "__lt__": _operator(arithmetic.LESS, operator.lt, np.less),
    "__le__": _operator(arithmetic.LESS_EQUAL, operator.le, np.less_equal),
    "__gt__": _operator(arithmetic.LESS, operator.lt, np.less, reflected=True),
    "__ge__": _operator(arithmetic.LESS_EQUAL, operator.le, np.less_equal, reflected=True),
    "__neg__": arithmetic.negative,
    "__pos__": identity,
    "__abs__": arithmetic.abs,
    "__invert__": arithmetic.bitwise_invert,
    "__getitem__": views.getitem,
    "__setitem__": _set_item,
    "__copy__": _copy,
    "__deepcopy__": _copy,
    "T": property(views.permute_dims),
    "mT": property(views.matrix_transpose),
}
implement(**_METHODS)
