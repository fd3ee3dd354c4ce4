"""Computing a log's pending Values: all that are held, or a few for a read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple, Protocol

from tape import hooks
from tape.cpython import held_flags
from tape.ir.graph import Node
from tape.recorder import threads
from tape.recorder.buffer import NodeBuffer
from tape.recorder.listeners import Listener, Span
from tape.recorder.value import Value

FEW_NODES, FEW_BYTES = 40, 1 << 18  # a read that waits for no more than this runs it without a flush


class Flush(NamedTuple):
    """The work that a log hands over, which is also the key under which that is cached."""

    parts: tuple[tuple[Node, ...] | Span, ...]  # the nodes, in runs. One that a listener saw is hashed by its identity.
    held: bytes  # for each node, whether its Value is still wanted
    pending: bytes | None  # and whether it has yet to be computed, if some ops have run already


Store = Callable[[Sequence[int], Sequence[Any]], None]  # gives the Values at some positions their data


class Executor(Protocol):
    """The log's one way up, to the backends. See `tape.hooks`."""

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


_new = tuple.__new__
_data = attrgetter("data")
_set_data = Value.data.__set__  # type: ignore[attr-defined, misc]


def _store(values: list[Value], positions: Sequence[int], data: Sequence[Any]) -> None:
    deque(map(_set_data, map(values.__getitem__, positions), data), 0)  # one step, for Ctrl-C


class PendingOps(NodeBuffer):
    """Nodes that have yet to be run, and the three ways to run them."""

    __slots__ = ("listeners", "partly_computed", "span", "unplanned", "unplanned_bytes")

    listeners: tuple[Listener, ...]  # outermost first

    def clear(self) -> None:
        NodeBuffer.clear(self)
        self.span: Span | None = None  # the longest run of the nodes that has come before
        self.unplanned: list[Any] = []  # the results of the first nodes, which were run for a read
        self.unplanned_bytes = 0
        self.partly_computed = False  # a run was interrupted, or another thread has run a snapshot

    def run_unplanned(self) -> bool:
        """Run a few light nodes one by one. An open tape then sees one span, however many reads it holds."""
        results = self.unplanned
        start = len(results)
        if (
            len(self.nodes) > start + FEW_NODES
            or self.partly_computed
            or (threads.several and threads.has_listener_elsewhere(self))
        ):
            return False
        nodes, values = self.nodes[start:], self.values[start:]
        size = 0
        for node in nodes:
            size += node[0].nbytes if node[0].light else FEW_BYTES
        self.unplanned_bytes += size
        if size >= FEW_BYTES or self.unplanned_bytes > 16 * FEW_BYTES:
            return False
        self.partly_computed = True  # in case of Ctrl-C
        if not hooks.executor.run_unplanned(nodes, map(_data, values), results):
            del results[start:]
            return False
        for value in values:
            if value.data is self:
                value.data = results[value.position]
        self.partly_computed = False
        return True

    def run(self) -> None:
        """Compute the pending Values that something holds. The log must then be cleared."""
        if self.partly_computed:
            hooks.executor.wait()
        self.entered.clear()  # it would count as a holder
        values, nodes, span = self.values, self.nodes, self.span
        if span is None:
            parts: tuple[Any, ...] = (tuple(nodes),)
        else:
            parts = tuple(nodes[: span.start]), span, tuple(nodes[span.end :])
        partly, self.unplanned = self.partly_computed or bool(self.unplanned), []
        self.partly_computed = True
        self._execute(values, nodes, parts, held_flags(values), partly, partial(_store, values))

    def run_snapshot(self) -> None:
        """The same, for the log of another thread, which may be appending and must find it as it was."""
        hooks.executor.wait()
        values, nodes = self.values, self.nodes
        held = held_flags(values)
        values, nodes = values[: len(held)], nodes[: len(held)]
        # Inputs must survive for the owner's own flush, and the newest Value may be half recorded.
        held = bytes([flag or x.data is not self or x is values[-1] for x, flag in zip(values, held, strict=True)])
        self.partly_computed = True
        self._execute(values, nodes, (tuple(nodes),), held, True, None)

    def _execute(
        self, values: list[Value], nodes: list[Node], parts: tuple, held: bytes, partly: bool, store: Store | None
    ) -> None:
        data = list(map(_data, values))
        if threads.several and threads.has_listener_elsewhere(self):
            threads.note_ancestors(self, values, nodes, held)
        flush = _new(Flush, (parts, held, bytes(map(is_, data, repeat(self))) if partly else None))
        undo: list[Callable[[], None]] = []
        computed: Sequence[int] = ()
        try:
            computed, results = hooks.executor.execute(flush, data, undo, store)
            _store(values, computed, results)
        except BaseException:
            if not computed or values[computed[0]].data is self:
                for restore in reversed(undo):
                    restore()
            raise
