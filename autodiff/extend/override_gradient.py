"""`override_gradient`: another rule for an op, within a block."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradients.custom_rule import PythonVjp, is_watched, with_gradient
from gradients.derivative import Derivative
from gradients.registry import Rule, op_schema
from tape.ir.schema import Signature
from tape.recorder.record import apply, intercepting
from tape.recorder.tensor import Tensor
from tape.sweep import PLAIN

__all__ = ["override_gradient"]


def override_gradient(name: str, rule: Rule) -> AbstractContextManager[None]:
    """A block in which the named op is recorded with `rule`, an `(op, grad)` function, as its gradient.

    The ops keep it after the block ends. Other threads are not affected.
    """
    op_schema(name)
    if not callable(rule):
        raise TypeError(f"a gradient function takes (op, grad), but {rule!r} cannot be called")

    def interceptor(signature: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        result = record(signature, inputs)
        if signature.schema.name != name or not is_watched() or not any(t.inexact for t in signature.outputs):
            return result
        results = [result] if signature.items is None else result
        values = [x._value for x in (*inputs, *results)]

        def backward(*grads: Tensor) -> list[Tensor | None]:
            pairs = Derivative(signature, rule).vjp(
                list(map(Tensor, values)), [PLAIN] * len(inputs), [(g, None) for g in grads]
            )
            gradients = {index: grad for index, (grad, _) in pairs}
            return [gradients.get(index) for index in range(len(inputs))]

        def again(*tensors: Tensor) -> Sequence[Tensor]:
            with override_gradient(name, rule):
                result = apply(signature.schema, *tensors, **signature.attrs)
            return [result] if signature.items is None else result

        marked = with_gradient(name, results, inputs, PythonVjp(backward, again))
        return marked[0] if signature.items is None else marked

    return intercepting(interceptor)
