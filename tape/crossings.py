"""Values that cross threads. A tape hears only its own thread, so it must notice work done for it on another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, ref

from tape.errors import GradientError
from tape.graph import Node
from tape.listeners import Listener
from tape.schema import INPUT, ITEM, SCALAR
from tape.values import Value

if TYPE_CHECKING:
    from tape.log import Log

MAX_ANCESTORS = 64

# For each Value computed while another thread had a listener: the inputs it depends on, by id, without their data.
ancestors: WeakKeyDictionary[Value, dict[int, Value]] = WeakKeyDictionary()
several = False  # whether more than one thread has a log
_logs: set[ref[Log]] = set()


def register(log: Log) -> None:
    global several
    several = bool(_logs)
    _logs.add(ref(log, _logs.discard))


def logs() -> list[Log]:
    return [log for reference in list(_logs) if (log := reference()) is not None]


def is_overheard(log: Log) -> bool:
    """Whether another thread has a listener, which cannot see this log."""
    return any(other.listeners for other in logs() if other is not log)


def note_ancestors(values: Sequence[Value], nodes: Sequence[Node], held: bytes) -> None:
    found: list[dict[int, Value]] = []
    for value, (signature, *operands), is_held in zip(values, nodes, held, strict=True):
        own: dict[int, Value] = {}
        if signature.schema in (INPUT, SCALAR) and signature.type.inexact:
            shell = Value.stand_in(value.id)
            shell.owner = value.owner
            own = {**ancestors.get(value, {}), value.id: shell}
        elif signature.differentiable or signature.schema is ITEM:
            for operand in operands:
                if len(own) < MAX_ANCESTORS:
                    own |= found[operand]
            if own and is_held and value.owner is None:
                ancestors[value] = dict(list(own.items())[-MAX_ANCESTORS:])
        found.append(own)


def check_arrivals(listener: Listener, inputs: Iterable[Value]) -> None:
    for value in inputs:
        if not listener.follows(value) and any(map(listener.follows, ancestors.get(value, {}).values())):
            raise GradientError(
                f"a {value.type} tensor was computed on another thread from a tensor that this thread is "
                "differentiating, and that part of the gradient would be lost. Compute it on this thread, take the "
                "gradient on the other one, or pass it through ad.stop_gradient there."
            )
