"""Values that cross threads. A tape sees only its own thread, so it must notice work done for it on another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Protocol
from weakref import WeakKeyDictionary, ref

from tape.errors import GradientError
from tape.ir.graph import Node
from tape.ir.schema import CALL, INPUT, ITEM, SCALAR
from tape.recorder.listeners import Listener
from tape.recorder.value import Value


class ThreadLog(Protocol):
    """What this module asks of a thread's log."""

    epoch: int
    listeners: tuple[Listener, ...]


# For each Value computed while another thread had a listener: stand-ins for the inputs of its flush that such a
# listener may follow, and a bit for each that says whether the Value depends on it.
ancestors: WeakKeyDictionary[Value, tuple[list[Value], int]] = WeakKeyDictionary()
several = False  # whether more than one thread has a log
_logs: set[ref[ThreadLog]] = set()


def register(log: ThreadLog) -> None:
    global several
    several = bool(_logs)
    _logs.add(ref(log, _logs.discard))


def logs() -> list[ThreadLog]:
    return [log for reference in list(_logs) if (log := reference()) is not None]


def has_listener_elsewhere(log: ThreadLog) -> bool:
    """Whether another thread has a listener, which cannot see this log."""
    return any(other.listeners for other in logs() if other is not log)


def note_ancestors(log: ThreadLog, values: Sequence[Value], nodes: Sequence[Node], held: bytes) -> None:
    others = [other for other in logs() if other is not log and other.listeners]
    candidates: list[Value] = []
    bits: dict[int, int] = {}  # by id

    def bit(value: Value) -> int:
        if value.id not in bits:
            # A listener has yet to be shown the newest Values of its own log.
            matters = any(value.epoch == o.epoch or any(x.may_follow(value) for x in o.listeners) for o in others)
            bits[value.id] = matters << len(candidates)
            if matters:
                candidates.append(Value.stand_in(value.id))
                candidates[-1].owner = value.owner
        return bits[value.id]

    found: list[int] = []
    for value, (signature, *operands), is_held in zip(values, nodes, held, strict=True):
        own = 0
        if signature.schema in (INPUT, SCALAR) and signature.type.inexact:
            own = reduce(or_, map(bit, _ancestors_of(value)), bit(value))
        elif signature.differentiable or signature.schema in (ITEM, CALL):
            own = reduce(or_, map(found.__getitem__, operands), 0)
            if own and is_held and value.owner is None:
                ancestors[value] = candidates, own
        found.append(own)


def _ancestors_of(value: Value) -> list[Value]:
    candidates, bits = ancestors.get(value, ((), 0))
    return [x for x, digit in zip(candidates, f"{bits:b}"[::-1], strict=False) if digit == "1"]


def check_arrivals(listener: Listener, inputs: Iterable[Value]) -> None:
    for value in inputs:
        if not listener.follows(value) and any(map(listener.follows, _ancestors_of(value))):
            raise GradientError(
                f"a {value.type} tensor was computed on another thread from a tensor that this thread is "
                "differentiating, and that part of the gradient would be lost. Compute it on this thread, take the "
                "gradient on the other one, or pass it through ad.stop_gradient there."
            )
