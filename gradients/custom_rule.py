"""Marking results to be differentiated by a function of the caller's, in place of the ops that made them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gradients.concrete_trace import ConcreteTracer, trace_concrete
from tape import ops
from tape.errors import GradientError, TraceError
from tape.ir.graph import Graph
from tape.ir.types import OPAQUE
from tape.ops.control import CUSTOM_GRADIENT
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import Trace, trace
from tape.recorder.value import Value

SPARE_ORDERS = 4  # that a traced rule serves, beyond those of the transforms around it


@dataclass(slots=True)
class PythonVjp:
    """A gradient function that has not been traced into a graph.

    Attributes:
        function: from the results' cotangents to one gradient, or None, for each source.
        again: makes the same call, with the same rule, on other tensors. The checker isolates a rule with it.
        first_order_only: `function` may use values that left the library, which no tape can differentiate.
        keeps_graph: its next run on real values is to be written down. See `gradients.stationary_points`.
        traced: the graph of that run, and the tensors that it takes after the cotangents.
    """

    function: Callable[..., Sequence[Tensor | None]]
    again: Callable[..., Sequence[Tensor]]
    first_order_only: bool = False
    keeps_graph: bool = False
    traced: tuple[Graph, list[Tensor]] | None = None

    def run(self, sources: Sequence[Tensor], *grads: Tensor) -> Sequence[Tensor | None]:
        """Call `function`, once."""
        if not self.keeps_graph or thread.log.tracing:
            return self.function(*grads)
        self.keeps_graph = False
        gradients: list[Tensor | None] = []

        def dense(*grads: Tensor) -> list[Tensor]:
            gradients.extend(self.function(*grads))
            return [ops.zeros_like(x) if g is None else g for x, g in zip(sources, gradients, strict=True)]

        _, graph, arguments = trace_concrete(dense, grads, lambda value: False)
        self.traced = graph, arguments[len(grads) :]
        return gradients


def is_watched() -> bool:
    """Whether what is recorded now may be differentiated."""
    return thread.log.tracing or bool(thread.log.listeners)


def followed_now() -> Callable[[Value], bool]:
    """Whether the listeners that are open now follow a Value, for asking from inside another."""
    log = thread.log
    outside: Any = [*log.listeners, log.parent] if isinstance(log, Trace) else log.listeners
    return lambda value: any(each.follows(value) for each in outside)


class _Nesting(threading.local):
    orders: int | None = None  # how many more rules may be traced inside the one being traced


_nesting = _Nesting()


@contextmanager
def _deeper(name: str) -> Iterator[None]:
    """Tracing a rule that calls its own function traces that rule again, for one more order. This ends the descent."""
    outer = orders = _nesting.orders
    if orders is None:
        log, orders = thread.log, SPARE_ORDERS
        while log is not None:
            log, orders = log.parent, orders + len(log.listeners)
    if not orders:
        raise GradientError(
            f"{name} has a gradient function that calls a custom_gradient, and was recorded for derivatives of lower "
            "order than this one. For every order, make it an op with ad.define_op and ad.register_gradient."
        )
    try:
        _nesting.orders = orders - 1
        yield
    finally:
        _nesting.orders = outer


def with_gradient(
    name: str,
    results: Sequence[Tensor],
    sources: Sequence[Tensor],
    backward: PythonVjp,
    forward: Graph | None = None,
    others: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The results, marked to be differentiated by `backward`, and with respect to `others` through `forward`."""
    log = thread.log
    form: Graph | str | None = None
    captured = [Tensor(Value(OPAQUE, backward))]
    # A graph that is run again has other values than those that `backward` closes over, so it must be traced.
    is_replayed = any(isinstance(listener, ConcreteTracer) for listener in log.listeners)
    if log.tracing or (is_replayed and not backward.first_order_only):

        def dense(*grads: Tensor) -> list[Tensor]:
            pairs = zip(sources, backward.function(*grads), strict=True)
            return [ops.zeros_like(x) if g is None else g for x, g in pairs]

        try:
            with _deeper(name):
                traced = trace(dense, [x.type for x in results], f"the gradient function of {name}")
            if traced.assigned:
                raise TraceError(f"the gradient function of {name} updates a tensor, which it cannot do inside a trace")
            form, captured = traced.graph, traced.captured
        except (TraceError, GradientError) as error:
            backward.first_order_only = True
            if log.tracing:
                form, captured = str(error), []
    attrs = {"count": len(results), "sources": len(sources), "forward": forward, "backward": form, "name": name}
    return apply(CUSTOM_GRADIENT, *results, *sources, *others, *captured, **attrs)
