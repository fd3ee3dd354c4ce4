"""Forward mode, Jacobians and Hessians. All run the function on real values, so it may read them and branch."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from autodiff.containers.trees import flatten_like, nest, settled
from autodiff.transforms.calls import Argnums, FlatCall, wraps
from autodiff.transforms.vmap import checked_chunk_size
from gradients import jacobians
from gradients.concrete_trace import ConcreteTrace, staged, trace_concrete
from gradients.forward.jvp import push_forward
from tape.errors import GradientError
from tape.ir.graph import Graph
from tape.recorder.replay import distinct
from tape.recorder.tensor import Tensor

__all__ = ["hessian", "hvp", "jacobian", "jvp", "value_and_jacobian"]

Mode = Literal["auto", "forward", "reverse"]


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative in the direction `tangents`. Both are tuples, one entry per argument."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples of primals and of tangents. For one argument, write ad.jvp(f, (x,), (v,)).")
    call = FlatCall(f, primals, {}, tuple(range(len(primals))), has_aux)
    directions = flatten_like(tuple(tangents), call.structure, call.leaves, "the tangents")
    results, derivatives = push_forward(call, call.leaves, directions)
    pair = call.result.unflatten(results), call.result.unflatten(settled(derivatives))
    return (*pair, call.aux) if has_aux else pair


def trace_call(call: FlatCall) -> ConcreteTrace:
    run = trace_concrete(call, call.leaves)
    for x in run.results:
        if not x._value.type.inexact:
            raise GradientError(f"the function returned a {x.type} tensor, which has no derivative. Use has_aux=True.")
    return run


def _in_either_mode(derive: Callable[[str], Sequence[Tensor]], first: str, graph: Graph) -> Sequence[Tensor]:
    """A user's rule that is not known to be linear has only a reverse mode, and a complex result only a forward one."""
    try:
        return derive(first)
    except GradientError as error:
        if any(type_.kind == "c" for type_ in graph.output_types):
            raise
        try:
            return derive("reverse" if first == "forward" else "forward")
        except GradientError:
            raise error from None


def _jacobian(call: FlatCall, mode: Mode, chunk_size: int | None, keep_value: bool) -> tuple[Any, Any]:
    results, graph, arguments = trace_call(call)
    count = len(call.leaves)
    derive = partial(staged, jacobians.jacobian, graph, arguments, count, chunk_size, two_forms=True)
    best = jacobians.best_mode(graph.input_types[:count], graph.output_types, mode)
    blocks = _in_either_mode(derive, best, graph) if mode == "auto" else derive(best)
    value = call.result.unflatten(distinct(results)) if keep_value else None
    del results, arguments, derive
    return value, nest(settled(blocks), call.result, call.structure)


def _check_options(mode: str, chunk_size: int | None) -> None:
    checked_chunk_size(chunk_size)
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f'mode must be "auto", "forward" or "reverse", not {mode!r}')


def jacobian(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    mode: Mode = "auto",
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that returns the derivative of each result of `f` by each argument at `argnums`.

    Each block has the shape `result.shape + argument.shape`. Blocks are nested as the results, then as the arguments.

    Args:
        mode: "forward" costs a pass per input element and "reverse" one per output element. "auto" takes the fewer.
        chunk_size: how many of those passes to hold in memory at once. By default, all.
    """
    _check_options(mode, chunk_size)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, args, kwargs, argnums, has_aux)
        return call.with_aux(_jacobian(call, mode, chunk_size, keep_value=False)[1])

    return wraps(f, "jacobian", evaluate, argnums)


def value_and_jacobian(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    mode: Mode = "auto",
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """As `jacobian`, returning `(value, jacobian)`, or with `has_aux` `((value, aux), jacobian)`."""
    _check_options(mode, chunk_size)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, args, kwargs, argnums, has_aux)
        value, blocks = _jacobian(call, mode, chunk_size, keep_value=True)
        return call.with_aux(value), blocks

    return wraps(f, "value_and_jacobian", evaluate, argnums)


def hessian(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, chunk_size: int | None = None
) -> Callable[..., Any]:
    """A function that returns `f`'s second derivatives: the Jacobian of its Jacobian, forward over reverse."""
    checked_chunk_size(chunk_size)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, args, kwargs, argnums, has_aux)
        graph, arguments = trace_call(call)[1:]
        derive = partial(staged, jacobians.hessian, graph, arguments, len(call.leaves), chunk_size, two_forms=True)
        blocks = _in_either_mode(derive, "forward", graph)
        del arguments, derive
        return call.with_aux(nest(settled(blocks), call.result, call.structure, call.structure))

    return wraps(f, "hessian", evaluate, argnums)


def hvp(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function `(x, v, *args)` that returns the Hessian of `f(x, *args)` times `v`, without forming it."""

    def evaluate(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, (x, *args), kwargs, 0, False)
        vector = flatten_like(v, call.structure, call.leaves, "the vector")
        graph, arguments = trace_call(call)[1:]
        derive = partial(staged, jacobians.hessian_product, graph, [*arguments, *vector], len(vector))
        blocks = _in_either_mode(derive, "forward", graph)
        del arguments, derive
        return nest(settled(blocks), call.result, call.structure)

    wrapper = wraps(f, "hvp", evaluate)
    wrapper.__signature__ = inspect.signature(evaluate, follow_wrapped=False)  # type: ignore[attr-defined]
    return wrapper
