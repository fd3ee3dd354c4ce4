"""Recording a whole graph: op by op for whatever listens, and otherwise as one node."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Final, Protocol

from tape import hooks
from tape.ir.graph import Graph, Node
from tape.ir.schema import CALL, ITEM, Signature, signature
from tape.ir.types import Type
from tape.recorder import threads
from tape.recorder.listeners import span_of
from tape.recorder.log import Log, thread
from tape.recorder.pending import Flush
from tape.recorder.record import append_several, identity, position_of, record
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value, entry_node

FEW_OPS, MANY_OPS = 3, 4096  # a graph between these is recorded in one go. A longer one may need flushes on the way.

_new, _data = object.__new__, attrgetter("data")


class Replay:
    """The emitter that records nodes again, on Tensors."""

    concrete: Final = False
    speculates = False

    def add(self, node: Node) -> Any:
        if node[0].schema is ITEM:
            return node[1][node[0].attrs["index"]]
        if node[0].schema is CALL:
            return call(node[0].attrs["callee"], node[1:])
        return record(node[0], node[1:])

    def call(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        log = thread.log
        if log.interceptors or log.tracing or not FEW_OPS < len(graph.body) <= min(log.max_span, MANY_OPS):
            return graph.emit(self, arguments)
        return _appended(log, graph, arguments) or graph.emit(self, arguments)

    def type(self, x: Tensor) -> Type:
        return x._value.type


REPLAY = Replay()


def _appended(log: Log, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor] | None:
    """Record a graph's ops in one go, in a third of the time. None if it holds a call, which has to be opened."""
    places, nodes = [position_of(log, x) for x in arguments], list[Node]()
    start = end = len(log.nodes)
    for node in graph.body:
        op = node[0]
        if len(node) == 3:
            nodes.append((op, places[node[1]], places[node[2]]))
        elif op.schema is ITEM:
            places.append(places[node[1]] + 1 + op.attrs["index"])
            continue
        else:
            nodes.append((op, *map(places.__getitem__, node[1:])))
        places.append(end)
        if op.items is not None:
            if op.schema is CALL:
                return None
            nodes += [(item, end) for item in op.items]
        end = start + len(nodes)
    log.extend(nodes)
    results = [arguments[p] if p < graph.arity else Tensor(log.values[places[p]]) for p in graph.outputs]
    if end > log.limit:
        log.at_limit(nodes[-1][0])
    return results


class Callee(Protocol):
    """A Graph, or something that can write one out when asked."""

    @property
    def output_types(self) -> tuple[Type, ...]: ...

    def emit(self, emitter: Any, arguments: Sequence[Any]) -> list[Any]: ...


def unobserved() -> bool:
    """Whether ops go to the backends without any tape, trace or interceptor looking at them."""
    log = thread.log
    return not (log.listeners or log.tracing or log.interceptors)


def keeps_calls() -> bool:
    """Whether a callee may stay one node. It may in `jit`'s trace too, since a replay that is observed opens it."""
    log = thread.log
    return log.keeps_calls and not (log.listeners or log.interceptors)


def call(callee: Callee, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    """Record a whole graph: as one node, unless something needs to see its ops."""
    if unobserved():
        results = call_as_one(call_signature(callee), [x._value for x in arguments])
    elif not isinstance(callee, Graph) and keeps_calls():
        results = record(call_signature(callee), arguments)  # a trace must see which handles are read
    else:
        results = REPLAY.call(callee, arguments) if isinstance(callee, Graph) else callee.emit(REPLAY, arguments)
        results = distinct(results, arguments)
    if isinstance(callee, Graph) and callee.has_effect():
        thread.log.flush()  # so that it prints now
    return results


def call_signature(callee: Callee, compile: bool = False) -> Signature:
    return signature(CALL, (), callee=callee, compile=compile)


def call_as_one(signature_: Signature, arguments: Sequence[Value]) -> Sequence[Tensor]:
    log = thread.log
    epoch, enter = log.epoch, log.enter
    return append_several(log, (signature_, *[a.position if a.epoch is epoch else enter(a) for a in arguments]))


class Compiled:
    """A graph that goes straight to the executor, to be compiled at once. For `jit`, when nothing is listening."""

    def __init__(self, graph: Graph) -> None:
        self.call = call_signature(graph, compile=True)
        self.flushes: dict[tuple[type, ...], Flush] = {}  # by the classes of the data

    def __call__(self, arguments: list[Value]) -> list[Tensor]:
        data = list(map(_data, arguments))
        flush = self.flushes.get(tuple(map(type, data)))
        if flush is None:
            for value in arguments:
                if isinstance(value.data, Log):
                    value.data.compute(value)
            data = list(map(_data, arguments))
            flush = self.flushes.get(tuple(map(type, data))) or self._flush(arguments)
            self.flushes[tuple(map(type, data))] = flush
        results = []
        for value in map(Value, self.call.type, hooks.executor.execute(flush, data, [])[1]):
            results.append(tensor := _new(Tensor))
            tensor._value, tensor._origin, tensor._storage = value, 0, None
        return results

    def _flush(self, arguments: list[Value]) -> Flush:
        count = len(arguments)
        items = [(item, count) for item in self.call.items or ()]
        nodes: Any = (*map(entry_node, arguments), (self.call, *range(count)), *items)
        return Flush((span_of(0, nodes),), bytes([True] * len(nodes)), None)


def distinct(results: Sequence[Tensor], others: Sequence[Tensor] = ()) -> list[Tensor]:
    """The results, with a copy in place of any that shares its Value with another tensor."""
    taken = {x._value for x in others}
    fresh = []
    for x in results:
        fresh.append(identity(x) if x._value in taken else x)
        taken.add(x._value)
    return fresh


def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each tensor. If nothing needs to see it made, one that is computed records no op."""
    shares, copies = unobserved() and not threads.several, []
    for x in tensors:
        value = x._value
        if shares and not isinstance(value.data, Log):
            copies.append(copy := _new(Tensor))
            copy._value, copy._origin, copy._storage = Value(value.type, value.data), 0, None
        else:
            copies.append(identity(x))
    return copies
