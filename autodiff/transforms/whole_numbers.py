"""A Python int among the arguments of a derivative: a float in arithmetic, and still an int as a count or an index."""

import operator
from collections.abc import Callable
from typing import Any

from tape.recorder.tensor import Tensor


class WholeNumber(Tensor):
    """A float scalar that knows the integer that it stands for. Integer arithmetic gives another."""

    __slots__ = ("_integer",)

    def __init__(self, x: Tensor, integer: int | Tensor) -> None:
        super().__init__(x._value)
        self._integer = integer  # under `jit`, the placeholder of one

    def _as_index(self) -> Any:
        return self._integer

    def __index__(self) -> int:
        return operator.index(self._integer)

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(self._integer)

    def __format__(self, spec: str) -> str:
        return format(self._integer, spec)

    def __str__(self) -> str:
        return str(self._integer)

    def __neg__(self) -> Tensor:
        return WholeNumber(Tensor.__neg__(self), -self._integer)

    def __abs__(self) -> Tensor:
        return WholeNumber(Tensor.__abs__(self), self._integer.__abs__())

    def _combined(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if isinstance(left, list | tuple | str) or isinstance(right, list | tuple | str):
            if operation is operator.mul:  # a sequence, repeated
                return (right if left is self else left) * operator.index(self)
        result = operation(*[Tensor(x._value) if isinstance(x, WholeNumber) else x for x in (left, right)])
        a, b = (x._integer if isinstance(x, WholeNumber) else x if type(x) is int else None for x in (left, right))
        if a is None or b is None:
            return result
        if type(b) is int and ((operation is operator.pow and not 0 <= b < 64) or (operation in _DIVISIONS and not b)):
            return result
        return WholeNumber(result, operation(a, b))

    def __add__(self, other: Any) -> Tensor:
        return self._combined(operator.add, self, other)

    def __radd__(self, other: Any) -> Tensor:
        return self._combined(operator.add, other, self)

    def __sub__(self, other: Any) -> Tensor:
        return self._combined(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return self._combined(operator.sub, other, self)

    def __mul__(self, other: Any) -> Tensor:
        return self._combined(operator.mul, self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return self._combined(operator.mul, other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return self._combined(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return self._combined(operator.floordiv, other, self)

    def __mod__(self, other: Any) -> Tensor:
        return self._combined(operator.mod, self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return self._combined(operator.mod, other, self)

    def __pow__(self, other: Any) -> Tensor:
        return self._combined(operator.pow, self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return self._combined(operator.pow, other, self)

    __iadd__, __isub__, __imul__ = __add__, __sub__, __mul__  # type: ignore[assignment]
    __ifloordiv__, __imod__ = __floordiv__, __mod__  # type: ignore[assignment]


_DIVISIONS = (operator.floordiv, operator.mod)
