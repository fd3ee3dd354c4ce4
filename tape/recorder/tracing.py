"""Tracing: running a function on placeholders to get its graph."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tape import collector
from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import TraceError, user_line
from tape.ir.attrs import FALSE, Attr
from tape.ir.graph import Graph, Node, ancestors, extract, needed
from tape.ir.schema import INPUT, Schema, Signature, input_node, signature
from tape.ir.symbolic_sizes import holds_unknown
from tape.ir.types import PYTHON_SCALARS, Type, type_of
from tape.recorder.log import Log, thread
from tape.recorder.record import position_of
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value


def _constant_to_file(op: Signature, attrs: dict[str, Any]) -> dict[str, Any]:
    weak = {"weak": True} if op.type.weak else {}
    return {"dtype": op.type.dtype, "value": np.frombuffer(attrs["data"], op.type.dtype)[0]} | weak


# A number that is part of the program. It is kept as bytes, since 0.0 == -0.0 and nan != nan.
CONSTANT = Schema(
    "Const",
    lambda *, type, data: type,
    arity=0,
    differentiable=False,
    attrs={"dtype": Attr("dtype", "float64"), "value": Attr("any"), "weak": FALSE},
    to_file=_constant_to_file,
    from_file=lambda attrs: constant_attrs(attrs["value"], type_of((), attrs["dtype"], weak=attrs["weak"])),
)


def constant_attrs(number: Any, type_: Type) -> dict[str, Any]:
    with np.errstate(over="ignore"):
        return {"type": type_, "data": np.array(number, type_.dtype).tobytes()}


# Transforms that use one trace for many runs, between which a Variable may change.
REUSED = ("ad.jit", "ad.trace")

KEPT = 1 << 16  # bytes. A result up to this size is kept for later reads, which then need not go back further.

_graphs: Cache[tuple[Graph, list[int]]] = shared_cache("traced graphs")


class Traced(NamedTuple):
    """`graph` maps the placeholders and then `captured` to the results and then the values of `assigned`."""

    graph: Graph
    captured: list[Tensor]
    assigned: list[Tensor]  # tensors from outside that were updated in place; each is also in `captured`
    log: Trace

    @property
    def stores(self) -> list[Callable[[Tensor], None]]:
        """For each tensor in `assigned`, the function that gives it its new value, as the traced function did."""
        return [x._replace if id(x) in self.log.replaced else x._rebind for x in self.assigned]

    def with_literals(self, accept: Callable[[Any], bool] = lambda number: True) -> Traced:
        """Turn Python numbers that the function itself brought in from hidden inputs into constants."""
        nodes, first = list(self.graph.nodes), self.graph.arity - len(self.captured)
        hidden = {}
        for position, x in enumerate(self.captured, first):
            value = x._value
            if value.id > self.log.first_id and type(value.data) in PYTHON_SCALARS and accept(value.data):
                nodes[position] = (signature(CONSTANT, (), **constant_attrs(value.data, value.type)),)
            else:
                hidden[position] = x
        if len(hidden) == len(self.captured):
            return self
        graph = extract(nodes, [*range(first), *hidden], self.graph.outputs)
        return self._replace(graph=graph, captured=list(hidden.values()))


class Trace(Log):
    """A log that is never flushed. What it uses from outside becomes a hidden input."""

    __slots__ = (
        "assigned",
        "captured",
        "first_id",
        "inspected",
        "keeps_calls",
        "known",
        "name",
        "parent",
        "placeholders",
        "replaced",
        "undo",
        "variables",
    )

    tracing = True

    def __init__(self, name: str, keeps_calls: bool = False) -> None:
        super().__init__()
        self.name, self.keeps_calls = name, keeps_calls
        self.parent = thread.log
        self.budget = self.limit = math.inf
        self.first_id = self.epoch
        self.placeholders = 0
        self.captured: dict[int, Tensor] = {}
        self.assigned: dict[int, tuple[Tensor, Value]] = {}
        self.replaced: set[int] = set()  # the ids of those that got new contents, which their views do not see
        self.undo: list[Callable[[], None]] = []  # puts back what the function did to tensors from outside
        self.inspected: list[tuple[Tensor, Value]] = []  # tensors from outside that Python code has read
        self.known: dict[int, Tensor] = {}  # by position, what has been computed outside for a read
        self.variables: list[weakref.ref] = []  # those made inside

    def placeholder(self, type_: Type) -> Tensor:
        value = Value(type_, self)
        self.placeholders = self.add_input(value, input_node(type_)) + 1
        return Tensor(value)

    def enter(self, value: Value, handle: Tensor | None = None) -> int:
        if value in self.entered:
            return self.entered[value]
        made_here = (value.id if handle is None else handle._identity()) > self.first_id
        position = self.add_input(value, input_node(value.type))
        # The handle itself is kept, so that a later call of the graph sees its later Values.
        self.captured[position] = Tensor(value) if handle is None or made_here else handle
        return position

    def add_number(self, number: Any, node: Node) -> int:
        return self.enter(Value(node[0].type, number))

    def created(self, variable: Tensor) -> None:
        self.variables.append(weakref.ref(variable))

    def rebinding(self, handle: Tensor) -> None:
        super().rebinding(handle)
        self._note_update(handle)

    def replacing(self, variable: Tensor) -> None:
        self._note_update(variable)
        self.replaced.add(id(variable))

    def _note_update(self, handle: Tensor) -> None:
        if handle._identity() < self.first_id and id(handle) not in self.assigned:
            self.captured[position_of(self, handle)] = handle
            self.assigned[id(handle)] = handle, handle._value
            storage = handle._storage
            self.undo.append(partial(_restore, handle, handle._value, storage))
            if storage is not None:
                self.undo.append(storage.snapshot(self.first_id))

    def follows(self, value: Value) -> bool:
        if super().follows(value):
            return True
        if value.data is not self:
            return self.parent.follows(value)
        sources = self._sources(value)[1]
        outside = [
            self.known[p]._value if p in self.known else self.values[p] for p in sources if p >= self.placeholders
        ]
        return any(map(self.parent.follows, outside))

    def _sources(self, value: Value) -> tuple[list[int], list[int]]:
        """The positions that a Value depends on, and those among them that come from outside or are known."""
        used = sorted(ancestors(self.nodes, [position_of(self, Tensor(value))], self.known))
        return used, [p for p in used if p < self.placeholders or p in self.captured or p in self.known]

    def read(self, handle: Tensor) -> Any:
        """What does not depend on a placeholder is computed outside the trace."""
        value = handle._value
        if value.data is not self:
            self._inspect(handle, value, value)
            return self._outside(lambda: self.parent.read(handle))
        used, sources = self._sources(value)
        if sources and sources[0] < self.placeholders:
            raise self._refusal(value, "runs the function on placeholders, which have none")
        results: dict[int, Any] = {}
        for position in sources:
            if position not in self.known:
                source, its_value = self.captured[position], self.values[position]
                self._inspect(source, its_value, value)
                results[position] = source if source._value is its_value else Tensor(its_value)
        results |= {position: self.known[position] for position in sources if position in self.known}
        nodes = {position: self.nodes[position] for position in used if position not in results}
        ops = [op for node in nodes.values() for op in (node[0], *[s for g in node[0].graphs for s in g.signatures()])]
        if any(holds_unknown((*op.attrs.values(), *[t.shape for t in op.outputs])) for op in ops):
            raise self._refusal(value, "does not know the sizes that it depends on")

        def computed() -> Any:
            for position, (op, *operands) in nodes.items():
                results[position] = REPLAY.add((op, *map(results.__getitem__, operands)))
            self.known |= {p: results[p] for p in nodes if nodes[p][0].items is None and nodes[p][0].nbytes <= KEPT}
            return self.parent.read(results[used[-1]])

        return self._outside(computed)

    def _inspect(self, handle: Tensor, value: Value, wanted: Value) -> None:
        if value.id < self.first_id:
            if self.name in REUSED and handle._is_state:
                raise self._refusal(wanted, "reads Variables afresh on each call, so it has none yet")
            self.inspected.append((handle, value))

    def _refusal(self, value: Value, reason: str) -> TraceError:
        static = ", or list the argument in static_argnums" if self.name == "ad.jit" else ""
        return TraceError(
            f"{user_line()} needs the value of a {value.type} tensor, but {self.name} {reason}. Use ad.where, "
            f"ad.cond or ad.while_loop for control flow and ad.debug_print to look at values, or move the read "
            f"outside {self.name}{static}."
        )

    def _outside(self, action: Callable[[], Any]) -> Any:
        thread.log = self.parent
        try:
            return action()
        finally:
            thread.log = self

    def compute(self, value: Value) -> None:
        raise TraceError(
            f"{user_line()} uses a {value.type} placeholder that escaped from {self.name}, for example through a "
            "list or a global. Return it from the function, or assign it to an ad.Variable."
        )

    def flush(self) -> None:
        pass


def trace(
    function: Callable[..., Sequence[Tensor]],
    types: Sequence[Type],
    name: str = "a trace",
    intercepted: bool = False,
    keeps_calls: bool = False,
) -> Traced:
    """Run `function` on placeholders. Tensors that it updates in place get their Values back.

    With `intercepted`, the interceptors that are active now see its ops. With `keeps_calls`, the graph may hold Call
    ops, so it can be replayed or run but not transformed.
    """
    outer = thread.log
    outer.sync()
    log = Trace(name, keeps_calls)
    if intercepted:
        log.intercept(outer.interceptors)
    try:
        thread.log = log
        results = function(*[log.placeholder(type_) for type_ in types])
        assigned = [handle for handle, _ in log.assigned.values()]
        outputs = tuple([position_of(log, x) for x in (*results, *assigned)])
        state = tuple([log.entered[value] for _, value in log.assigned.values()])
        key = (tuple(log.nodes), len(types), outputs, state)
        graph, hidden = _graphs.get(key) or _graphs.put(key, _extracted(*key), graph_weight(len(log.nodes)))
        return Traced(graph, [log.captured[position] for position in hidden], assigned, log)
    finally:
        thread.log = outer
        for restore in log.undo:
            restore()
        log.captured, log.assigned, log.known, log.undo = {}, {}, {}, []
        log.clear()


def _restore(handle: Tensor, value: Value, storage: Any) -> None:
    handle._value, handle._storage = value, storage


def _extracted(
    nodes: Sequence[Node], arity: int, outputs: Sequence[int], state: Sequence[int]
) -> tuple[Graph, list[int]]:
    used = needed(nodes, [*outputs, *state])
    hidden = sorted(position for position in used if position >= arity and nodes[position][0].schema is INPUT)
    return extract(nodes, [*range(arity), *hidden], outputs), hidden


@collector.paused()
def graph_of(function: Callable[..., Sequence[Tensor]], types: Sequence[Type]) -> Graph:
    """The graph of one of the library's own functions, which uses no array but its arguments."""
    traced = trace(function, types).with_literals()
    if traced.captured:
        raise TraceError("a built-in function made an array with NumPy; build it from ops, such as iota")
    return traced.graph


def replay(graph: Graph) -> Callable[..., list[Tensor]]:
    """A graph as a function that records its ops."""
    return lambda *arguments: graph.emit(REPLAY, arguments)
