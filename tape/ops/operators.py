"""Python's operators on Tensors, in-place ones included."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tape.errors import hide_our_frames
from tape.log import thread
from tape.ops import arithmetic, keys
from tape.ops.creation import asarray
from tape.ops.products import MATMUL
from tape.ops.shapes import matrix_transpose, permute_dims
from tape.recorder import binary, identity
from tape.tensor import Tensor
from tape.types import can_cast_in_place

Operator = Callable[[Any, Any], Tensor]

WATCHED_ROWS = 16  # enough to see what a loop does with its rows, and few enough to do so before a cut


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


def _iterate(self: Tensor) -> Iterator[Tensor]:
    return _rows(self, len(self))  # not itself a generator, so that `iter` of a scalar raises


def _rows(x: Tensor, count: int) -> Iterator[Tensor]:
    updated = []
    try:
        for index in range(min(count, WATCHED_ROWS)):
            yield (row := keys.read(x, index))
            if row._origin:
                updated.append((weakref.ref(row), weakref.ref(row._value)))
    finally:  # `zip` and `break` leave early
        if updated and _are_lost(updated, row):
            # Not an error: the program may want only its last row, or those that meet some condition.
            warnings.warn(
                "in-place updates of rows were lost: each row is a new tensor and shares no memory. "
                "Write t[i] *= v, not `for row in t: row *= v`.",
                RuntimeWarning,
                stacklevel=2,
            )
    for index in range(WATCHED_ROWS, count):
        yield keys.read(x, index)


def _are_lost(updated: list[tuple[weakref.ref, weakref.ref]], latest: Tensor) -> bool:
    """Whether nothing has used or read the rows' new Values, and all but the loop's latest row are gone."""
    log = thread.log
    earlier = [row() for row, _ in updated if row() is not latest]
    values: list[Any] = [value() for _, value in updated]
    if not earlier or any(row is not None for row in earlier):
        return False
    if any(value is None or value.data is not log for value in values):
        return False
    positions = {log.positions[value] for value in values}
    return all(positions.isdisjoint(node[1:]) for node in log.entries[2 * min(positions) + 1 :: 2])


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
    "__iter__": _iterate,
    "__copy__": identity,
    "__deepcopy__": lambda self, memo: identity(self),
    "__reduce__": lambda self: (partial(asarray, device=self.device), (self.numpy(),)),
    "T": property(permute_dims),
    "mT": property(matrix_transpose),
}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
