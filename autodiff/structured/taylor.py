"""Derivatives of high order along a line."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.containers.trees import flatten_like, settled
from autodiff.structured.freezing import frozen
from autodiff.structured.series import expand
from autodiff.transforms.calls import FlatCall, wraps
from autodiff.transforms.jacobians import trace_call
from gradients.concrete_trace import staged
from gradients.forward.control import filled
from tape import ops
from tape.ir.graph import Graph
from tape.recorder.tensor import Tensor


def derivatives(f: Callable[..., Any], order: int) -> Callable[..., list[Any]]:
    """A function `(x, v=None, *args)` that returns `[f(x), Df[v], ..., D^order f[v, ..., v]]`.

    These are the derivatives of `f(x + t * v, *args)` at `t = 0`, not divided by factorials. By default `v` is all
    ones, which gives the ordinary derivatives of a scalar or elementwise function.
    """
    if isinstance(order, bool) or not hasattr(order, "__index__"):
        raise TypeError(f"the order must be an integer, not {order!r}. Write ad.derivatives(f, 4)(x).")
    if (order := operator.index(order)) < 0:
        raise ValueError(f"the order cannot be negative, and is {order}")

    def evaluate(x: Any, v: Any = None, *args: Any, **kwargs: Any) -> list[Any]:
        call = FlatCall(f, (x, *args), kwargs, 0, False)
        direction = [] if v is None else flatten_like(v, call.structure, call.leaves, "the direction")
        graph, arguments = trace_call(call)[1:]
        results = staged(_along_line, graph, [*arguments, *direction], len(call.leaves), order, two_forms=True)
        del arguments
        settled(results)
        return [call.result.unflatten(results[k :: order + 1]) for k in range(order + 1)]

    wrapper = wraps(f, "derivatives", evaluate)
    del wrapper.__wrapped__  # type: ignore[attr-defined]  # its signature is not f's
    return wrapper


def _along_line(
    graph: Graph, arguments: Sequence[Tensor], count: int, order: int, careful: bool = True
) -> list[Tensor]:
    graph = frozen(graph, count) if careful else graph
    direction = arguments[graph.arity :] or [ops.ones_like(x) for x in arguments[:count]]
    series = [[x, *direction[index : index + 1]] for index, x in enumerate(arguments[: graph.arity])]
    return [x for result in expand(graph, series, order) for x in filled(result)]
