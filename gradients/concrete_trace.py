"""Concrete tracing: the graph of one real run of a function, as `torch.jit.trace` makes.

The function gets real values and not placeholders, so it may read them and branch. Jacobians, checkpoints and
custom gradients are built on such graphs.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

from gradients.derivative import has_pure_rules
from gradients.reverse.active_span import active_span
from gradients.two_forms import TwoForms
from tape.cache import Cache, graph_weight, shared_cache
from tape.ir import schema
from tape.ir.graph import Graph, Node, extract, needed
from tape.ir.schema import INPUTS, input_node
from tape.ir.types import Type
from tape.ops.powers import GraphListener, with_smooth_squares
from tape.recorder.listeners import Span
from tape.recorder.listening import Listening
from tape.recorder.log import thread
from tape.recorder.replay import call, distinct, fresh, keeps_calls
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import Value

_id = attrgetter("id")
_graphs: Cache[tuple[Graph, list[int]]] = shared_cache("concrete traces")
_staged: Cache[Any] = shared_cache("transformed concrete traces")


class ConcreteTracer(Listening, GraphListener):
    """A listener that keeps the structure of every op, across flushes, but only the Values that came from outside."""

    def __init__(self, followed_outside: Callable[[Value], bool]) -> None:
        self.parts: list[tuple[Span, tuple[int, ...]]] = []  # with a name for each input and number
        self.names: dict[int, int] = {}  # by id: `-1 - index` among the externals, or `offset + position`
        self.externals: list[Value] = []
        self.offset = 0
        self.made: list[ref[Value]] | None = None  # if asked for, every Value that was seen
        self.on_escape: Callable[[], None] | None = None
        self.followed_outside = followed_outside
        self.followed: set[int] = set()  # worked out only when someone asks
        self.examined = (0, 0, 0)  # how many parts and externals that covers, and the offset there

    def name(self, value: Value) -> int:
        name = self.names.get(value.id)
        if name is None:
            self.externals.append(value)
            name = self.names[value.id] = -len(self.externals)
        return name

    def absorb(self, span: Span, values: list[Value], epoch: int) -> None:
        self.parts.append((span, tuple([self.name(values[p]) for p in chain(span.inputs, span.numbers)])))
        start, end = span.start, span.end
        ids = range(epoch + start, epoch + end)
        self.names.update(zip(ids, range(self.offset + start, self.offset + end), strict=True))
        self.offset += end
        if self.made is not None:
            self.made += map(ref, values[start:end])

    def survivors(self) -> list[Value]:
        """The float Values that were computed here and that something besides the log still holds."""
        outside = set(map(_id, self.externals))
        alive = [reference for reference in self.made or () if not self.log.is_sole_holder(reference)]
        values = [value for r in alive if (value := r()) is not None and value.id not in outside]
        return [value for value in values if isinstance(value.type, Type) and value.type.inexact]

    def may_follow(self, value: Value) -> bool:
        return value.id in self.names or self.followed_outside(value)

    def excuses(self, value: Value) -> bool:
        return self.on_escape is not None and not self.follows(value) and self.on_escape() is None

    def follows(self, value: Value) -> bool:
        parts, externals, offset = self.examined
        self.followed.update(
            -1 - index for index, x in enumerate(self.externals[externals:], externals) if self.followed_outside(x)
        )
        for span, input_names in self.parts[parts:]:
            flags = tuple([name in self.followed for name in input_names[: len(span.inputs)]])
            analysis = active_span(span, flags)
            entered = [position for position, flag in zip(span.inputs, flags, strict=True) if flag]
            self.followed.update(offset + position for position in (*entered, *analysis.followed))
            offset += span.end
        self.examined = len(self.parts), len(self.externals), offset
        return self.names[value.id] in self.followed if value.id in self.names else self.followed_outside(value)


class ConcreteTrace(NamedTuple):
    """`graph` computes `results` from `arguments`, which are the function's own and then whatever else it used."""

    results: Sequence[Tensor]
    graph: Graph
    arguments: list[Tensor]


def trace_concrete(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    followed_outside: Callable[[Value], bool] | None = None,
    survivors: bool = False,
    on_escape: Callable[[], None] | None = None,
) -> ConcreteTrace:
    """Run a function, and return the graph of what it did. By default, it is its arguments that count as followed.

    With `survivors`, the results are whatever it computed that is still held, however that left the function.
    With `on_escape`, which is told of each time, what depends on nothing followed outside may be converted to NumPy.
    """
    sources = fresh(arguments)
    own = [x._value for x in sources]
    is_own = set(own).__contains__
    counts = is_own if followed_outside is None else lambda value: not is_own(value) and followed_outside(value)
    with ConcreteTracer(counts) as tracer:
        tracer.made, tracer.on_escape = [] if survivors else None, on_escape
        for value in own:
            tracer.name(value)
        results = function(*sources)
    if survivors:
        results = list(map(Tensor, tracer.survivors()))
    outputs = tuple([tracer.name(x._value) for x in results])
    externals = tracer.externals
    key = (tuple(tracer.parts), tuple([value.type for value in externals]), len(own), outputs)
    graph, used = _graphs.get(key) or _graphs.put(key, _joined_spans(*key), graph_weight(tracer.offset))
    return ConcreteTrace(results, graph, [Tensor(externals[index]) for index in used])


def _joined_spans(
    parts: Sequence[tuple[Span, tuple[int, ...]]], types: Sequence[Type], arity: int, outputs: Sequence[int]
) -> tuple[Graph, list[int]]:
    nodes: list[Node] = [input_node(type_) for type_ in types]
    places = {-1 - index: index for index in range(len(types))}
    offset = 0
    for span, input_names in parts:
        for position, name in zip(chain(span.inputs, span.numbers), input_names, strict=True):
            places[offset + position] = places[name]
        for position, node in enumerate(span.nodes, span.start):
            if node[0].schema not in INPUTS:
                places[offset + position] = len(nodes)
                nodes.append((node[0], *[places[offset + operand] for operand in node[1:]]))
        offset += span.start + len(span.nodes)
    results = [places[name] for name in outputs]
    reached = needed(nodes, results, effects=False)
    used = [index for index in range(len(types)) if index < arity or index in reached]
    return extract(nodes, used, results, effects=False), used


def staged(
    transform: Callable[..., Sequence[Tensor]],
    graph: Graph,
    arguments: Sequence[Tensor],
    *options: Hashable,
    two_forms: bool = False,
) -> Sequence[Tensor]:
    """`transform(graph, arguments, *options)`. If only built-in rules can run in it, it is traced once and cached.

    With `two_forms`, the transform takes `careful=False` to leave out masks that a finite result does not need.
    """
    types, is_lazy = tuple([x._value.type for x in arguments]), two_forms and keeps_calls()
    key = (transform, graph, types, options, is_lazy, schema.registry_version)
    found = _staged.get(key)
    if found is None:

        def traced(**form: bool) -> Graph:
            source = graph if form else with_smooth_squares(graph)
            return graph_of(lambda *inputs: transform(source, inputs, *options, **form), types)

        first = has_pure_rules(graph) and (traced(careful=False) if is_lazy else traced())
        found = TwoForms(first, traced) if is_lazy and first else first
        _staged.put(key, found, graph_weight(len((first or graph).nodes) * (1 + 2 * is_lazy)))
    if found is False or thread.log.interceptors:
        return distinct(transform(graph, arguments, *options), arguments)
    return call(found, arguments)
