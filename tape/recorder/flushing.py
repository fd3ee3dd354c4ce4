"""Computing a log's pending Values: all that are held, or a few for a read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tape.ir.graph import Node
from tape.recorder import threads
from tape.recorder.listeners import Span
from tape.recorder.value import Value, held_flags

if TYPE_CHECKING:
    from tape.recorder.log import Log

FEW_NODES, FEW_BYTES = 40, 1 << 18  # a read that waits for no more than this runs it without a flush


class Flush(NamedTuple):
    """The work that a log hands over, which is also the key under which that is cached."""

    parts: tuple[tuple[Node, ...] | Span, ...]  # the nodes, in runs. One that a listener saw is hashed by its identity.
    held: bytes  # for each node, whether its Value is still wanted
    pending: bytes | None  # and whether it has yet to be computed, if some ops have run already


Store = Callable[[Sequence[int], Sequence[Any]], None]  # gives the Values at some positions their data


class Executor(Protocol):
    """The log's one way up, to the backends. `autodiff` sets it once."""

    def execute(
        self, flush: Flush, data: list[Any], undo: list[Callable[[], None]], store: Store | None = None
    ) -> tuple[Sequence[int], Sequence[Any]]:
        """The positions and data of the pending nodes that are held. Writes into `data` are noted in `undo`.

        A run that cannot be undone hands those to `store` itself, even after Ctrl-C has left this call.
        """

    def wait(self) -> None:
        """Let any such run end."""

    def run_unplanned(self, nodes: list[Node], data: Iterable[Any], results: list[Any]) -> bool:
        """Append the results of some light nodes to those of the nodes before them, or decline."""


executor: Executor = None  # type: ignore[assignment]

_new = tuple.__new__
_data = attrgetter("data")
_set_data = Value.data.__set__  # type: ignore[attr-defined, misc]


def run_unplanned(log: Log) -> bool:
    """Run a few light nodes one by one. An open tape then sees one span, however many reads it holds."""
    results = log.unplanned
    start = len(results)
    if (
        len(log.nodes) > start + FEW_NODES
        or log.partly_computed
        or (threads.several and threads.has_listener_elsewhere(log))
    ):
        return False
    nodes, values = log.nodes[start:], log.values[start:]
    size = 0
    for node in nodes:
        size += node[0].nbytes if node[0].light else FEW_BYTES
    log.unplanned_bytes += size
    if size >= FEW_BYTES or log.unplanned_bytes > 16 * FEW_BYTES:
        return False
    log.partly_computed = True  # in case of Ctrl-C
    if not executor.run_unplanned(nodes, map(_data, values), results):
        del results[start:]
        return False
    for value in values:
        if value.data is log:
            value.data = results[value.position]
    log.partly_computed = False
    return True


def run(log: Log) -> None:
    """Compute the pending Values that something holds. The log must then start afresh."""
    if log.partly_computed:
        executor.wait()
    log.entered.clear()  # it would count as a holder
    values, nodes, span = log.values, log.nodes, log.span
    if span is None:
        parts: tuple[Any, ...] = (tuple(nodes),)
    else:
        parts = tuple(nodes[: span.start]), span, tuple(nodes[span.end :])
    partly, log.unplanned = log.partly_computed or bool(log.unplanned), []
    log.partly_computed = True
    _execute(log, values, nodes, parts, held_flags(values), partly, partial(_store, values))


def _store(values: list[Value], positions: Sequence[int], data: Sequence[Any]) -> None:
    deque(map(_set_data, map(values.__getitem__, positions), data), 0)  # one step, for Ctrl-C


def run_snapshot(log: Log) -> None:
    """The same, for the log of another thread, which may be appending and must find it as it was."""
    executor.wait()
    values, nodes = log.values, log.nodes
    held = held_flags(values)
    values, nodes = values[: len(held)], nodes[: len(held)]
    # Inputs must survive for the owner's own flush, and the newest Value may be half recorded.
    held = bytes([flag or x.data is not log or x is values[-1] for x, flag in zip(values, held, strict=True)])
    log.partly_computed = True
    _execute(log, values, nodes, (tuple(nodes),), held, True, None)


def _execute(
    log: Log, values: list[Value], nodes: list[Node], parts: tuple, held: bytes, partly: bool, store: Store | None
) -> None:
    data = list(map(_data, values))
    if threads.several and threads.has_listener_elsewhere(log):
        threads.note_ancestors(log, values, nodes, held)
    flush = _new(Flush, (parts, held, bytes(map(is_, data, repeat(log))) if partly else None))
    undo: list[Callable[[], None]] = []
    computed: Sequence[int] = ()
    try:
        computed, results = executor.execute(flush, data, undo, store)
        _store(values, computed, results)
    except BaseException:
        if not computed or values[computed[0]].data is log:
            for restore in reversed(undo):
                restore()
        raise
