"""The log of pending ops that each thread keeps, and when it is flushed."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tape import collector
from tape.errors import Failure, user_frame
from tape.ir.graph import Node
from tape.ir.schema import Signature, input_node
from tape.ir.types import HOST, OPAQUE, PYTHON_SCALARS
from tape.recorder import layout, threads
from tape.recorder.interceptors import Inspector, Interceptor, Substituter
from tape.recorder.listeners import Listener, span_of
from tape.recorder.pending import PendingOps
from tape.recorder.signature_table import SIGNATURES
from tape.recorder.value import EPOCH_SIZE, Handle, Value, entry_node, new_epoch

NODE_BUDGET = 16_384  # a longer log is flushed
BYTE_BUDGET = 64 << 20  # and so is one that alone keeps this many bytes of inputs alive
SHARING_NODES = 128  # past this length, uses of one Python number share an input
LONG_NODES = 512  # past this length, Python's garbage collector is slowed down
POLLS = 700  # how often a read asks whether a device is done, before it sleeps

_new = object.__new__


class Log(PendingOps):
    """The ops that one thread has recorded and not yet run. It shows them to listeners, and decides when to flush."""

    __slots__ = (
        "budget", "closures", "entered_bytes", "interceptors", "limit", "lock", "long", "max_span", "numbers", "phase",
        "reads", "signatures", "synced_to", "thread", "written",
    )  # fmt: skip
    tracing = False
    keeps_calls = True
    parent: Any = None  # for a trace, the log in which it began
    first_id: int  # and the id below which Values are from outside it

    def __init__(self) -> None:
        self.closures: list[weakref.ref[Any]] = []  # the opaque inputs
        self.listeners = ()
        self.max_span = math.inf  # the least of the listeners' limits on a span's length
        self.phase: Any = None  # where the user's code was at the last budget flush
        self.interceptors: tuple[Interceptor, ...] = ()
        # Empty while there are interceptors, so that the fast paths all miss.
        self.signatures: dict[tuple, Any] = SIGNATURES
        self.thread = threading.current_thread()
        self.lock = threading.RLock()
        self.long = False  # it is past LONG_NODES
        self.reads = 0  # how many times Python has read a value
        self.written: dict[int, weakref.ref[Any]] = {}  # the storages whose stale views a listener has yet to see
        self.clear()

    def clear(self) -> None:
        PendingOps.clear(self)
        self.numbers: dict[int, tuple[int, Node, Any]] = {}  # the shared Python numbers, by id
        self.synced_to = 0  # the listeners have seen the nodes before this position
        self.entered_bytes = 0
        self.budget: float = NODE_BUDGET
        self.limit = min(NODE_BUDGET, self.max_span, LONG_NODES)  # past this position, `at_limit` is called
        if self.long:
            self.long = False
            collector.resume()

    # Recording

    def enter(self, value: Value, handle: Handle = None) -> int:
        """The position of a Value from another epoch, which becomes an input if it is not one yet."""
        position = self.entered.get(value)
        if position is not None:
            return position
        data, type_ = value.data, value.type
        if type(data) is not np.ndarray:
            if type(data) in PYTHON_SCALARS:
                return self.add_input(value, entry_node(value))
            if isinstance(data, Log):
                data.compute(value)
            elif type_ is OPAQUE:
                self.closures.append(weakref.ref(value))
        self.entered_bytes += type_.nbytes
        if self.entered_bytes > BYTE_BUDGET:
            self._weigh_inputs()
        return self.add_input(value, type_.input or input_node(type_))

    def enter_number(self, number: Any, how: tuple[Node, Callable[[Any], Any]]) -> int:
        """Make a Python number an input, given its node and its converter.

        In a long log, such as an unrolled loop, uses of one number object share an input: XLA then compiles four
        times faster. Equal numbers do not, or a changing one would change the program by meeting another.
        """
        node, fit = how
        if len(self.nodes) < SHARING_NODES or not node[0].type.inexact:
            return self.add_number(fit(number), node)
        found = self.numbers.get(id(number))
        if found is None or found[1] != node:
            found = self.numbers[id(number)] = self.add_number(fit(number), node), node, number
        return found[0]

    def rebinding(self, handle: Handle) -> None:
        """Told before a handle is given a new Value."""
        for listener in self.listeners:
            listener.rebinding(handle)

    def replacing(self, variable: Handle) -> None:
        """Told before a Variable is given new contents that its views do not see."""

    def refresh_views(self, listener: Listener) -> None:
        """Record the stale views of what a listener saw written, before it stops listening."""
        for key, reference in list(self.written.items()):
            if (storage := reference()) is not None and listener in storage.listeners:
                storage.refresh()
                del self.written[key]

    def intercept(self, interceptors: tuple[Interceptor, ...]) -> None:
        self.interceptors = interceptors
        self.signatures = {} if interceptors else SIGNATURES

    def created(self, variable: Handle) -> None:
        """Told of each new Variable."""

    def is_inspected(self) -> bool:
        """Whether an interceptor looks at values, and so needs loops and maps to run as plain Python."""
        return not self.tracing and any(isinstance(each, Inspector) for each in self.interceptors)

    def report(self, results: Sequence[Handle]) -> None:
        """Show the inspectors what is about to reach the user."""
        for interceptor in self.interceptors:
            if isinstance(interceptor, Inspector):
                for x in results:
                    interceptor.result(x)

    # Listeners

    def listen(self, listeners: tuple[Listener, ...]) -> None:
        """Replace the listeners, outermost first, from this point of the log on."""
        if self.listeners:
            self.sync()
        self.synced_to = len(self.nodes)
        max_span = math.inf
        for listener in listeners:
            if listener.max_span < max_span:
                max_span = listener.max_span
        if max_span != math.inf or self.max_span != math.inf:
            self.max_span = max_span
            self._set_limit()
        self.listeners = listeners

    def sync(self) -> None:
        """Show the listeners the nodes that they have not seen.

        Doing this in bulk, where it can be cached, is why an open tape adds nothing to the cost of an op.
        """
        start, end, listeners = self.synced_to, len(self.nodes), self.listeners
        if start == end or not listeners:
            return
        values, epoch, max_span = self.values, self.epoch, self.max_span
        span = span_of(start, tuple(self.nodes[start:]))
        if span.recurring and (self.span is None or end - start > len(self.span.nodes)):
            self.span = span
        # Forward mode records ops as it absorbs them. A flush among those must compute what later listeners keep.
        _held = max_span != math.inf and (values[start:], span.pick_inputs(values))
        depth = 0
        try:
            self.synced_to = end
            for listener in listeners:
                self.listeners = listeners[:depth]  # only the listeners outside it see those ops
                listener.absorb(span, values, epoch)
                if self.synced_to != len(self.nodes):
                    self.sync()
                    self.synced_to = len(self.nodes)
                if threads.several and threads.ancestors:
                    threads.check_arrivals(listener, span.pick_inputs(values))
                depth += 1
        except BaseException:
            for listener in listeners[depth:]:
                listener.damaged = True
            raise
        finally:
            self.listeners, self.max_span = listeners, max_span
        if max_span != math.inf:
            self._set_limit()

    def follows(self, value: Value) -> bool:
        """Whether a tape is differentiating something that this Value depends on."""
        if not self.listeners:
            return False
        self.sync()
        return any(listener.follows(value) for listener in self.listeners)

    # Flushes

    def read(self, handle: Handle) -> Any:
        """The data of a tensor, computed now if need be."""
        if self.interceptors:
            for interceptor in self.interceptors:
                handle = interceptor.reading(handle) if isinstance(interceptor, Substituter) else handle
        value = handle._value
        self.reads += 1
        if isinstance(value.data, Log):
            value.data.compute(value)
        data = value.data
        if type(data) is Failure:
            raise data.error
        if hasattr(data, "is_ready") and not data.is_ready():
            for _ in range(POLLS):  # waking from a sleep takes longer than a small program runs
                if data.is_ready():
                    break
        if self.interceptors:
            self.report([handle])
        return data

    def compute(self, value: Value) -> None:
        """Give a pending Value of this log its data, on whichever thread asks."""
        if thread.log is not self and not (self.thread is threading.current_thread() and thread.log.tracing):
            with self.lock:
                if value.data is self:
                    self.run_snapshot()
        elif not self.run_unplanned():
            self.flush()
        elif not self.listeners:
            self._keep_layouts()
            self.clear()

    def flush(self) -> None:
        """Compute every pending Value that something still holds, and begin again with no nodes."""
        if self.listeners:
            self.sync()
            for listener in self.listeners[::-1]:
                listener.before_flush(self)
        while self.closures:  # one that no tape has kept must not keep the tensors that it closes over
            if self.is_sole_holder(closure := self.closures.pop()):
                closure().data = None  # type: ignore[union-attr]
        if self.nodes:
            with self.lock:
                self._keep_layouts()
                self.run()
                self.clear()

    def _keep_layouts(self) -> None:
        if self.layouts or layout.permuted:
            layout.carry_over(self)

    def at_limit(self, latest: Signature) -> None:
        """Over budget, flush once the user's loop is at the same point as last time, so that programs repeat."""
        if len(self.nodes) > LONG_NODES and not self.long:
            self.long = True
            collector.defer()
            self._set_limit()
        if len(self.nodes) <= self.budget:
            if len(self.nodes) > self.synced_to + self.max_span:
                self.sync()
            return
        frame = user_frame()
        caller = frame.f_back
        phase = (latest, frame.f_code, frame.f_lasti, caller and caller.f_lasti)
        if self.phase in (None, phase) or len(self.nodes) > self.budget + NODE_BUDGET // 4:
            self.phase = phase
            self.flush()

    def _set_limit(self) -> None:
        self.limit = min(self.budget, self.synced_to + self.max_span, math.inf if self.long else LONG_NODES)

    def _weigh_inputs(self) -> None:
        """End the budget early if the log is all that keeps many bytes alive."""
        orphans = filter(self.is_sole_holder, list(map(weakref.ref, self.entered)))
        self.entered_bytes = 0
        if sum(reference().type.nbytes for reference in orphans) > BYTE_BUDGET // 2:  # type: ignore[union-attr]
            if self.budget < len(self.nodes):  # still waiting since the last weighing: any phase will do
                self.phase = None
            self.budget = min(self.budget, len(self.nodes))
            self.limit = min(self.limit, self.budget)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.log = Log()  # where ops go: the thread's own log, or the innermost trace
        self.device = HOST  # where new tensors go
        self.differentiating: Any = None  # for interceptors: the signature and result id of the op whose rule runs
        threads.register(self.log)
        self.life = set[None]()  # it goes when the thread ends, while a log with pending Values may stay
        weakref.finalize(self.life, _abandoned, weakref.ref(self.log)).atexit = False


def _abandoned(reference: weakref.ref[Log]) -> None:
    if (log := reference()) is None or log.long:
        collector.resume()


thread = _Thread()


class Moment:
    """A point in this thread's work, which tells the Values that it found from those that it made afterwards."""

    def __init__(self) -> None:
        log = thread.log
        self.epoch, self.rest = new_epoch(), range(log.epoch + len(log.nodes), log.epoch + EPOCH_SIZE)

    def found(self, id_: int) -> bool:
        return id_ < self.epoch and id_ not in self.rest


@contextmanager
def separate_log() -> Iterator[None]:
    """Record out of sight of this thread's tapes and traces, and of a flush that it may be in the middle of."""
    outer, device = thread.log, thread.device
    try:
        thread.log, thread.device = Log(), HOST
        yield
    finally:
        inner, thread.log, thread.device = thread.log, outer, device
        if inner.long and not outer.long:
            collector.resume()


@contextmanager
def recording_in(log: Log, listeners: tuple[Listener, ...]) -> Iterator[None]:
    """Record into a log for which this thread is responsible, seen by just these listeners."""
    outer, before = thread.log, log.listeners
    try:
        thread.log = log
        if listeners != before:
            log.listen(listeners)
        yield
    finally:
        before = tuple([listener for listener in before if listener.recording])
        try:
            if log.listeners != before:
                log.listen(before)
        finally:
            thread.log, log.listeners = outer, before


def _unlock_logs() -> None:
    """A thread that held a lock does not exist in a forked child."""
    for log in threads.logs():
        log.lock = threading.RLock()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_logs)
