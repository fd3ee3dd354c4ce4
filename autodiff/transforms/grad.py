"""Reverse mode as functions: `grad`, `value_and_grad`, `elementwise_grad` and `vjp`."""

from collections.abc import Callable
from typing import Any

from autodiff.containers.structure import LEAF
from autodiff.containers.trees import flatten_like, settled
from autodiff.transforms.calls import Argnums, FlatCall, wraps
from gradients.reverse.tape import record_on_tape
from tape.errors import GradientError
from tape.recorder.tensor import Tensor

__all__ = ["elementwise_grad", "grad", "value_and_grad", "vjp"]


def _gradient(call: FlatCall, scalar: bool, keep_value: bool) -> tuple[Any, Any]:
    results, tape, sources = record_on_tape(call, call.leaves)
    if scalar:
        type_ = results[0]._value.type if call.result is LEAF else None
        if type_ is None or type_.ndim or type_.kind != "f":
            raise GradientError(
                f"grad needs a function that returns one real float scalar, and this one returned "
                f"{call.result.unflatten([x.type for x in results])}. Reduce it with ad.sum, use ad.jacobian or "
                "ad.elementwise_grad, or pass has_aux=True for a (loss, aux) pair."
            )
    gradients = tape.gradient(results, sources)
    value = call.result.unflatten(results) if keep_value else None
    del results, sources  # what is still held at the flush gets computed and returned
    return value, call.like_arguments(settled(gradients))


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns `f`'s scalar value and its gradient with respect to the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)`, and the result is `((value, aux), gradient)`.
    """

    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = FlatCall(f, args, kwargs, argnums, has_aux)
        value, gradients = _gradient(call, scalar=True, keep_value=True)
        return ((value, call.aux) if has_aux else value), gradients

    return wraps(f, "value_and_grad", evaluate, argnums)


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the gradient of scalar `f` with respect to the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)`, and the result is `(gradient, aux)`.
    """

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, args, kwargs, argnums, has_aux)
        return call.with_aux(_gradient(call, scalar=True, keep_value=False)[1])

    return wraps(f, "grad", evaluate, argnums)


def elementwise_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of the sum of `f`'s results: for an elementwise `f`, its derivative at each element."""

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, args, kwargs, argnums, has_aux)
        return call.with_aux(_gradient(call, scalar=False, keep_value=False)[1])

    return wraps(f, "elementwise_grad", evaluate, argnums)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from a cotangent of that result to a tuple of cotangents of the primals."""
    call = FlatCall(f, primals, {}, tuple(range(len(primals))), has_aux)
    results, tape, sources = record_on_tape(call, call.leaves)
    targets = [Tensor(x._value) for x in results]  # the caller may update the results in place

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        cotangents = flatten_like(cotangent, call.result, targets, "the cotangent")
        return call.like_arguments(settled(tape.gradient(targets, sources, cotangents, release=False)))

    value = call.result.unflatten(results)
    return (value, pullback, call.aux) if has_aux else (value, pullback)
