"""The log of pending ops that each thread keeps, and when it is flushed."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from sys import getrefcount
from typing import TYPE_CHECKING, Any

import numpy as np

from tape import collector
from tape.errors import Failure, user_frame
from tape.ir.graph import Node
from tape.ir.schema import Signature, input_node
from tape.ir.types import HOST, OPAQUE, PYTHON_SCALARS
from tape.recorder import flushing, layout, threads
from tape.recorder.listeners import Listener, Span, span_of
from tape.recorder.value import EPOCH_SIZE, Value, entry_node, new_epoch

if TYPE_CHECKING:
    from tape.recorder.tensor import Tensor

NODE_BUDGET = 16_384
BYTE_BUDGET = 64 << 20  # of inputs that only the log keeps alive
SHARING_NODES, LONG_NODES = 128, 512
POLLS = 700

# (signature, inputs, a function that records them as usual) to the result.
Interceptor = Callable[[Signature, Sequence["Tensor"], Callable[..., Any]], Any]

SIGNATURES: dict[tuple, Any] = {}  # the recorder's table, from a call's types and attrs to its signature

_new = object.__new__


class Log:
    """The ops that one thread has recorded and not yet run.

    Nodes name their operands by position and hold no Values. So the nodes are already the key under
    which the work is cached, and a Value's reference count tells whether anyone else still holds it.
    """

    __slots__ = (
        "__weakref__",
        "budget",
        "closures",
        "entered",
        "entered_bytes",
        "epoch",
        "interceptors",
        "layouts",
        "limit",
        "listeners",
        "lock",
        "long",
        "max_span",
        "nodes",
        "numbers",
        "partly_computed",
        "phase",
        "reads",
        "signatures",
        "span",
        "synced_to",
        "thread",
        "unplanned",
        "unplanned_bytes",
        "values",
        "written",
    )  # fmt: skip
    tracing = False
    parent: Any = None  # for a trace, the log in which it began
    first_id: int  # and the id below which Values are from outside it

    def __init__(self) -> None:
        self.closures: list[weakref.ref[Any]] = []  # the opaque inputs
        self.listeners: tuple[Listener, ...] = ()
        self.max_span = math.inf  # the least of the listeners'
        self.phase: Any = None  # where the user's code was at the last budget flush
        self.interceptors: tuple[Interceptor, ...] = ()
        self.signatures = SIGNATURES  # empty while there are interceptors, so that every op takes the slow road
        self.thread = threading.current_thread()
        self.lock = threading.RLock()
        self.long, self.reads = False, 0
        self.written: dict[int, weakref.ref[Any]] = {}  # the storages whose stale views a listener has yet to see
        self.start_afresh()

    def start_afresh(self) -> None:
        epoch = new_epoch()
        # These two grow by `+=` and not by `append`, a call after which Ctrl-C could strike between them.
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.epoch = epoch
        self.entered: dict[Value, int] = {}  # the positions of the Values from other epochs
        self.numbers: dict[int, tuple[int, Node, Any]] = {}
        self.unplanned: list[Any] = []  # the results of the first nodes, which were run for a read
        self.synced_to = 0  # the listeners have seen the nodes before this position
        self.span: Span | None = None  # the longest run of them that has come before
        self.entered_bytes = self.unplanned_bytes = 0
        self.partly_computed = False
        self.layouts: dict[int, bool] = {}  # by position, for `tape.recorder.layout`
        self.budget: float = NODE_BUDGET
        self.limit = min(NODE_BUDGET, self.max_span, LONG_NODES)  # past this position, `at_limit` is called
        if self.long:
            self.long = False
            collector.resume()

    # Recording

    def position(self, value: Value) -> int | None:
        return value.position if value.epoch is self.epoch else self.entered.get(value)

    def enter(self, value: Value, handle: Tensor | None = None) -> int:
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

    def add_input(self, value: Value, node: Node) -> int:
        position = len(self.nodes)
        self.values += (value,)
        self.nodes += (node,)
        self.entered[value] = position
        return position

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

    def add_number(self, number: Any, node: Node) -> int:
        value = _new(Value)
        value.type, value.data, value.owner = node[0].type, number, None
        value.epoch = self.epoch
        value.position = position = len(self.nodes)
        self.values += (value,)
        self.nodes += (node,)
        return position

    def rebinding(self, handle: Tensor) -> None:
        """Told before a handle is given a new Value."""
        for listener in self.listeners:
            listener.rebinding(handle)

    def replacing(self, variable: Tensor) -> None:
        """Told before a Variable is given new contents that its views do not see."""

    def refresh_views(self, listener: Listener) -> None:
        """Record the stale views of what a listener saw written, before it stops listening."""
        for key, reference in list(self.written.items()):
            if (storage := reference()) is not None and listener in storage.listeners:
                storage.refresh()
                del self.written[key]

    def release(self, value: Value) -> Value:
        """Give a Value's place and data to a new one, so that `adopt` can make it stand for another op's result."""
        twin = Value(value.type, value.data)
        if (position := self.position(value)) is not None:
            self.values[position] = twin
            if self.entered.pop(value, None) is None:
                twin.epoch, twin.position = self.epoch, position
            else:
                self.entered[twin] = position
        return twin

    def adopt(self, value: Value, node: Node) -> None:
        """Record a node whose result is an existing Value, which must come out equal to what it was."""
        value.data, value.epoch, value.position = self, self.epoch, len(self.nodes)
        self.values += (value,)
        self.nodes += (node,)

    def is_sole_holder(self, reference: weakref.ref[Any]) -> bool:
        """Whether a Value is in this log, and nothing else holds it."""
        if reference() is None or self.position(reference()) is None:  # type: ignore[arg-type]
            return False
        return getrefcount(reference()) == 2 + (reference() in self.entered)

    def intercept(self, interceptors: tuple[Interceptor, ...]) -> None:
        self.interceptors = interceptors
        self.signatures = {} if interceptors else SIGNATURES

    def created(self, variable: Tensor) -> None:
        """Told of each new Variable."""

    def is_inspected(self) -> bool:
        """Whether an interceptor looks at values, and so needs loops and maps to run as plain Python."""
        return not self.tracing and any(hasattr(interceptor, "result") for interceptor in self.interceptors)

    def report(self, results: Sequence[Tensor]) -> None:
        """Show the interceptors that have a `result` method what is about to reach the user."""
        for interceptor in self.interceptors:
            for x in results if hasattr(interceptor, "result") else ():
                interceptor.result(x)  # type: ignore[attr-defined]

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
        if not self.listeners:
            return False
        self.sync()
        return any(listener.follows(value) for listener in self.listeners)

    # Flushes

    def read(self, handle: Tensor) -> Any:
        """The data of a tensor, computed now if need be."""
        if self.interceptors:
            for interceptor in self.interceptors:
                handle = getattr(interceptor, "reading", lambda x: x)(handle)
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
        if thread.log is not self and not (self.thread is threading.current_thread() and thread.log.tracing):
            with self.lock:
                if value.data is self:
                    flushing.run_snapshot(self)
        elif not flushing.run_unplanned(self):
            self.flush()
        elif not self.listeners:
            self._keep_layouts()
            self.start_afresh()

    def flush(self) -> None:
        """Compute every pending Value that something still holds, and start afresh."""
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
                flushing.run(self)
                self.start_afresh()

    def _keep_layouts(self) -> None:
        if self.layouts or layout.permuted:
            layout.carry_over(self)

    def at_limit(self, latest: Signature) -> None:
        """Over budget, flush once the user's loop is at the same point as last time, so that the pieces repeat."""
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
        log.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_logs)
