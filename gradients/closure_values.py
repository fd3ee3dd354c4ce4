"""Running a `custom_gradient` rule on the values that its closed-over tensors had in the forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from tape.errors import GradientError
from tape.ir.schema import Signature
from tape.recorder.interceptors import Substituter
from tape.recorder.log import Moment
from tape.recorder.record import intercepting
from tape.recorder.tensor import Tensor, writes
from tape.recorder.value import Value
from tape.variable import Counter


class ClosureValues(Substituter):
    """The Values that a function's closed-over tensors had in its forward pass. It is an interceptor for its rule.

    A rule that uses a tensor which has been written since gets the old Value if that is one of those, and otherwise
    raises. Tensors that the rule itself updates are its state, and so are random generators.
    """

    def __init__(self, name: str, used: Sequence[Value]) -> None:
        self.name, self.moment, self.writes = name, Moment(), writes.count
        owners = [value.owner and value.owner() for value in used]
        self.values = {value.id if x is None else x._identity(): value for x, value in zip(owners, used, strict=True)}
        self.later: list[tuple[Tensor, Value]] = []

    def call(self, rule: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if writes.count == self.writes:
            return rule(*arguments)
        self.later = []
        with intercepting(self):
            result = rule(*arguments)
        for x, value in self.later:
            if x._value is value:
                raise GradientError(
                    f"the gradient function of {self.name} uses a {x.type} tensor that was updated in place after the "
                    "forward pass. Give it a copy, made in the forward pass with .copy()."
                )
        return result

    def __call__(self, op: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        return record(op, list(map(self.reading, inputs)))

    def reading(self, x: Tensor) -> Tensor:
        value = x._value
        if not x._origin or not self.moment.found(x._origin) or self.moment.found(value.id) or isinstance(x, Counter):
            return x
        if x._origin in self.values:
            return Tensor(self.values[x._origin])
        if not any(x is other for other, _ in self.later):
            self.later.append((x, value))
        return x
