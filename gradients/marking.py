"""Marking results to be differentiated by a function of the caller's, in place of the ops that made them."""

from collections.abc import Callable, Sequence
from typing import Any

from gradients.transcript import Transcript
from tape import ops
from tape.errors import GradientError, TraceError
from tape.graph import Graph
from tape.log import thread
from tape.ops.control import CUSTOM_GRADIENT
from tape.recorder import apply
from tape.tensor import Tensor
from tape.tracing import Trace, trace
from tape.types import OPAQUE
from tape.values import Value

Backward = Callable[..., Sequence[Tensor | None]]  # from the results' cotangents to one gradient per source


def is_watched() -> bool:
    """Whether what is recorded now may be differentiated."""
    return thread.log.tracing or bool(thread.log.listeners)


def followed_now() -> Callable[[Value], bool]:
    """Whether the listeners that are open now follow a Value, for asking from inside another."""
    log = thread.log
    outside: Any = [*log.listeners, log.parent] if isinstance(log, Trace) else log.listeners
    return lambda value: any(each.follows(value) for each in outside)


def with_gradient(
    name: str,
    results: Sequence[Tensor],
    sources: Sequence[Tensor],
    backward: Backward,
    forward: Graph | None = None,
    others: Sequence[Tensor] = (),
    blind: bool = False,
) -> Sequence[Tensor]:
    """The results, marked to be differentiated by `backward`, and with respect to `others` through `forward`.

    A `backward` that is `blind` may use values that no tape can see into, so it is good for first derivatives only.
    """
    log = thread.log
    form: Graph | str | None = None
    captured = [Tensor(Value(OPAQUE, backward))]
    # A graph that is run again has other values than those that `backward` closes over, so it must be traced.
    if log.tracing or (not blind and any(isinstance(listener, Transcript) for listener in log.listeners)):

        def dense(*grads: Tensor) -> list[Tensor]:
            return [ops.zeros_like(x) if g is None else g for x, g in zip(sources, backward(*grads), strict=True)]

        try:
            traced = trace(dense, [x.type for x in results], f"the gradient function of {name}")
            if traced.assigned:
                raise TraceError(f"the gradient function of {name} updates a tensor, which it cannot do inside a trace")
            form, captured = traced.graph, traced.captured
        except (TraceError, GradientError) as error:
            form, captured, blind = (str(error), [], True) if log.tracing else (None, captured, True)
    backward.blind = blind  # type: ignore[attr-defined]
    attrs = {"count": len(results), "sources": len(sources), "forward": forward, "backward": form, "name": name}
    return apply(CUSTOM_GRADIENT, *results, *sources, *others, *captured, **attrs)
