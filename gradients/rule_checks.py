"""What a gradient function must return, and the errors that say how one fell short."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from gradients.registry import Rule, is_built_in
from tape import ops
from tape.errors import GradientError, place
from tape.ir.schema import Signature
from tape.ir.types import Type, broadcast_shapes
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor


def checked(
    results: Any,
    inputs: Sequence[Type],
    outputs: Sequence[Type],
    needs: Sequence[bool],
    broadcast: tuple[int, ...] | None,
    name: str,
    rule: Callable[..., Any],
) -> list[Tensor | None]:
    """What a rule returned, as a Tensor or None for each input. `broadcast` is an elementwise op's shape."""

    def mistake(what: str) -> GradientError:
        return GradientError(f"the gradient function of {name} ({rule_line(rule)}) {what}")

    if results is None and not is_built_in(rule):
        raise mistake("returned nothing. Is `return` missing? For no gradient, return zeros or a tuple of None.")
    results = list(results) if isinstance(results, tuple | list) else [results]
    if len(results) != len(inputs):
        raise mistake(
            f"returned {len(results)} value{'s' * (len(results) != 1)} for {len(inputs)} "
            f"input{'s' * (len(inputs) != 1)}. Return one per input, in order, with None for no gradient."
        )
    for index, (grad, type_, needed) in enumerate(zip(results, inputs, needs, strict=True)):
        if grad is None or not needed:
            results[index] = None
            continue
        if not isinstance(grad, numbers.Number) and not hasattr(grad, "__array__"):
            raise mistake(f"returned a {type(grad).__name__} for input {index}, which is {type_}. Return a Tensor.")
        number = type(grad) in (int, float)
        grad = results[index] = ops.full(broadcast or type_.shape, grad, type_.dtype) if number else as_tensor(grad)
        if not grad.type.inexact:
            raise mistake(f"returned dtype {grad.dtype} for input {index}, which is {type_}. Gradients are floats.")
        if grad.type.kind == "c" and not is_built_in(rule) and all(t.kind != "c" for t in (*inputs, *outputs)):
            raise mistake(f"returned dtype {grad.dtype} for input {index}, which is {type_}. Take its real part.")
        if grad.shape != type_.shape and not _can_unbroadcast(grad.shape, type_.shape, broadcast, is_built_in(rule)):
            raise mistake(f"returned shape {grad.shape} for input {index}, which has shape {type_.shape}.")
    return results


def _can_unbroadcast(shape: tuple[int, ...], to: tuple[int, ...], broadcast: Any, built_in: bool) -> bool:
    if not built_in:
        return shape == broadcast
    try:
        return broadcast is not None or broadcast_shapes(shape, to) == shape
    except ValueError:
        return False


def takes_one(function: Callable[..., Any], after: int = 0) -> bool:
    """Whether a user's function has just one parameter for cotangents, after some others."""
    try:
        inspect.signature(function).bind_partial(*range(after + 2))
    except TypeError:
        return True
    parameters = list(inspect.signature(function).parameters.values())
    return len(parameters) > after + 1 and parameters[after + 1].default is not inspect.Parameter.empty


def rule_line(rule: Rule | None) -> str:
    code = getattr(getattr(rule, "func", rule), "__code__", None)
    return repr(rule) if code is None else f"{code.co_name}, {place(code.co_filename, code.co_firstlineno)}"


def missing_rule(signature: Signature) -> GradientError:
    name, count = signature.schema.name, len(signature.inputs)
    inputs = ["x"] if count == 1 else [f"x{index}" for index in range(count)]
    grads = ["grad"] if signature.items is None else [f"grad{index}" for index in range(len(signature.items))]
    return GradientError(
        f"the op {name} has no gradient function. Register one:\n\n"
        f'    @ad.register_gradient("{name}")\n'
        f"    def {name.lower()}_gradient(op, {', '.join(grads)}):\n"
        f"        {', '.join(inputs) + ',' * (count == 1)} = op.inputs\n"
        f"        return {', '.join(f'{grads[0]} * ...' for _ in inputs)}  # one gradient per input\n\n"
        "or put ad.stop_gradient on its inputs."
    )
