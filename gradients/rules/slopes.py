"""What the rules of elementwise ops share."""

from collections.abc import Callable
from typing import Any

from gradients.registry import Op, register_gradient
from tape import ops
from tape.errors import GradientError
from tape.recorder.tensor import Tensor

Pair = tuple[Tensor, Tensor]


def conj(x: Tensor) -> Tensor:
    """The conjugate, which records nothing for a real tensor."""
    return ops.conj(x) if x.type.kind == "c" else x


def promoted(op: Op) -> list[Tensor]:
    """An op's inputs in the dtype of its result."""
    return [ops.cast(x, op.outputs[0].dtype) for x in op.inputs]


def fixed_first_input(op: Op) -> list[Tensor]:
    """As `promoted`, for an op that has no derivative in its first input."""
    if op.needs[0]:
        raise GradientError(
            f"{op.name} has no derivative in its first argument, the order. "
            "Pass a constant there, or put ad.stop_gradient on it."
        )
    return promoted(op)


def slope(name: str, derivative: Callable[[Tensor, Tensor], Any]) -> None:
    """Register the rule of an op of one input, from its derivative in terms of the input and the result."""

    @register_gradient(name)
    def rule(op: Op, grad: Tensor) -> Tensor:
        return grad * conj(derivative(op.inputs[0], op.outputs[0]))

    rule.__module__ = derivative.__module__  # the op table links to the formula


def inverse_slope(name: str, reciprocal: Callable[[Tensor, Tensor], Any]) -> None:
    """As `slope`, from the reciprocal of the derivative."""

    @register_gradient(name)
    def rule(op: Op, grad: Tensor) -> Tensor:
        return grad / conj(reciprocal(op.inputs[0], op.outputs[0]))

    rule.__module__ = reciprocal.__module__


def zero_gradient(op: Op, grad: Tensor) -> tuple[None, ...]:
    return (None,) * len(op.inputs)


def flat(*names: str) -> None:
    """Register ops that are constant between their steps."""
    register_gradient(*names)(zero_gradient)
