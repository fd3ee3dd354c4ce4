"""`checkpoint`: trading computation for memory in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff.transforms.calls import call_unchanged, wraps
from gradients.concrete_trace import trace_concrete
from gradients.custom_rule import followed_now, is_watched
from tape import ops
from tape.ir.graph import Graph
from tape.ir.schema import signature
from tape.ops.control import CHECKPOINT
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.record import IDENTITY, apply, position_of
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

__all__ = ["checkpoint"]


def _mark(values: Sequence[Value], graph: Graph, inputs: Sequence[Tensor]) -> None:
    """Make the Values that a graph computed the results of a Checkpoint op, wherever the function has put them."""
    log = thread.log
    if log.tracing:  # a tape that later follows the trace must not keep the first run's values either
        firsts = graph.emit(REPLAY, list(map(ops.stop_gradient, inputs)))
    twins = [Tensor(log.release(value)) for value in values]
    attrs = {"count": len(values), "sources": 0, "forward": graph, "backward": None, "name": "checkpoint"}
    marked = apply(CHECKPOINT, *(firsts if log.tracing else twins), *inputs, **attrs)
    for value, result in zip(values, marked, strict=True):
        log.adopt(value, (signature(IDENTITY, (value.type,)), position_of(log, result)))
    log.sync()  # a tape looks for Variables among the inputs of each stretch


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, keeping none of its intermediate values for the backward pass, which computes them again.

    Its Python runs only once, so branches and random numbers are the same both times.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_watched() or thread.log.is_inspected():
            return call_unchanged(f, args, kwargs)
        listeners, returned = thread.log.listeners, []

        def run() -> list[Tensor]:
            returned.append(call_unchanged(f, args, kwargs))
            return []

        followed = followed_now()
        with paused(*listeners):
            survivors, graph, inputs = trace_concrete(run, [], followed, survivors=True)
        if survivors:
            _mark([x._value for x in survivors], graph, inputs)
        return returned.pop()

    return wraps(f, "checkpoint", wrapper)
