"""The backward pass of a tape: the generic sweep, handed the arithmetic of graphs and Tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from gradients.reverse.activity import Piece
from tape import ops
from tape.cache import Cache
from tape.ir.graph import Builder, Graph
from tape.ir.schema import CALL, Signature, input_node, signature
from tape.ir.types import Type
from tape.ops.arithmetic import ADD
from tape.recorder.log import thread
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import EPOCH_SIZE
from tape.sweep import Cotangent, Step, downstream, sweep_back

# A piece; for each of its inputs the tape's name for it, or None; and what it adds to a position to name a result.
Link = tuple[Piece, tuple[int | None, ...], int]
# A gradient that is asked of a tape: its links; for each target a name, a type, and whether a cotangent is
# given; and for each source a name, or None if the tape did not follow it, and a type.
Request = tuple[tuple[Link, ...], tuple[tuple[int, Type, bool], ...], tuple[tuple[int | None, Type], ...]]


def named_steps(links: Sequence[Link]) -> tuple[list[Step], list[int]]:
    """A tape's steps, and the names of the values that it saved."""
    steps: list[Step] = []
    saved: list[int] = []
    for piece, wiring, offset in links:
        wired = {p: name for p, name in zip(piece.span.inputs, wiring, strict=True) if name is not None}.get
        steps += [
            (op, [wired(p, p + offset) for p in inputs], [p + offset for p in outputs] if offset else outputs)
            for (op, inputs, outputs), _ in piece.active
        ]
        saved += [wired(p, p + offset) for p in piece.saved]
    return steps, saved


class Backward:
    """A callee from a tape's saved values and the given cotangents to the gradients.

    It sweeps straight into whichever emitter asks first, so that a tape seen once builds no graph of its own.
    """

    __slots__ = ("__weakref__", "call", "emitted", "graph", "output_types", "pure", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.output_types = tuple([t.with_shape(t.shape) if t.weak else t for _, t in request[2]])
        self.pure = all([link[0].pure for link in request[0]])  # noqa: C419
        self.emitted = False
        self.graph: Graph | None = None
        self.call: Signature | None = None  # kept only if it will come again, since it makes a cycle
        if all([link[0].span.recurring for link in request[0]]):  # noqa: C419
            self.call = self.signature()

    def signature(self) -> Signature:
        """The op that calls it. It is not interned, since the table's key would keep this alive."""
        call = Signature(CALL, (), {"callee": self, "compile": False}, self.output_types)
        call.light = all([link[0].light for link in self.request[0]])  # noqa: C419
        return call

    def emit(self, emitter: Any, arguments: Sequence[Any]) -> list[Any]:
        if not self.emitted or not self.pure or not hasattr(emitter, "type"):
            self.emitted = True
            return self.sweep(_Arithmetic(emitter, self.output_types), arguments)
        if self.graph is None:
            builder = Builder([input_node(emitter.type(argument)) for argument in arguments])
            self.graph = builder.graph(
                self.sweep(_Arithmetic(builder, self.output_types), range(len(arguments)))
            ).pruned()
        return self.graph.emit(emitter, arguments)

    def announce(self, arguments: Sequence[Tensor], epochs: list[int]) -> list[Tensor]:
        """Record the pass, telling interceptors whose rule is running. `epochs` are the tape's, in order."""
        outer = thread.differentiating
        try:
            return self.sweep(_Announcing(self.output_types, epochs), arguments)
        finally:
            thread.differentiating = outer

    def sweep(self, arithmetic: _Arithmetic, arguments: Sequence[Any]) -> list[Any]:
        links, targets, sources = self.request
        names: list[Any] = [name for name, _ in sources]
        moved = {}
        if len(links) == 1 and not links[0][2]:
            piece, wiring, _ = links[0]
            moved = {name: p for p, name in zip(piece.span.inputs, wiring, strict=True) if name is not None}
        if moved and moved.keys() <= set(names) and len(moved) + wiring.count(None) == len(wiring):
            # The piece has done the first pass already, by position.
            active, saved = piece.active, piece.saved
            names = [moved.get(name, name) for name in names]
        else:
            (steps, saved), moved = named_steps(links), {}  # type: ignore[assignment]
            active = downstream(steps, names)
        arithmetic.saved = dict(zip(saved, arguments, strict=False))
        given = iter(arguments[len(saved) :])
        seeds = [(moved.get(name, name), next(given) if has else arithmetic.filled(1, t)) for name, t, has in targets]
        return list(map(arithmetic.total, sweep_back(active, seeds, names, arithmetic)))


_fills: Cache[Graph] = Cache(1000)
_sums: Cache[Any] = Cache(1000)


class _Arithmetic:
    """The sweep's algebra, over an emitter's results: positions in a graph, Tensors or arrays.

    An emitter with a `plus` may put a sum off, as a list of terms for its `total`.
    """

    __slots__ = ("add", "call", "emitter", "saved", "sources")

    def __init__(self, emitter: Any, sources: Sequence[Type]) -> None:
        self.emitter, self.sources, self.call = emitter, sources, emitter.call
        self.add: Callable[[Any, Any], Any] = getattr(emitter, "plus", None) or partial(_add, emitter)
        self.saved: dict[Any, Any] = {}

    def pull(self, step: Step, wanted: tuple[int, ...], cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        derivative, inputs, outputs = step
        saved = self.saved
        if not derivative.pure:
            values = [Tensor(saved[name]._value) for name in (*inputs, *outputs)] if derivative.rule else []
            return derivative.pull(values, wanted, cotangents)
        if len(cotangents) > 1:
            arrived, given = tuple(c is not None for c in cotangents), [self.total(c[0]) for c in cotangents if c]
            graph, reads, places = derivative.plan(wanted, arrived, False)
        elif cotangents[0][1] is None:
            grad = cotangents[0][0]
            given = [self.total(grad) if type(grad) is list else grad]
            graph, reads, places = derivative.plans.get(wanted) or derivative.plan(wanted, (True,), False)
        else:
            given = list(map(self.total, cotangents[0]))
            graph, reads, places = derivative.plan(wanted, (True,), True)
        if reads:
            names, arguments = (*inputs, *outputs), []
            for index in reads:
                arguments.append(saved[names[index]])
            given = arguments + given
        results, pulled = self.call(graph, given) if graph.body else given, []
        for index, grad, mask in places:
            pulled.append((index, (results[grad], None if mask is None else results[mask])))
        return pulled

    def total(self, terms: Any) -> Any:
        return self.emitter.total(terms) if type(terms) is list else terms

    def zeros(self, source: int) -> Any:
        return self.filled(0, self.sources[source])

    def filled(self, number: int, type_: Type) -> Any:
        graph = _fills.get((number, type_))
        if graph is None:
            graph = _fills.put((number, type_), graph_of(lambda: [ops.filled(number, type_)], []))
        return self.call(graph, [])[0]


def _add(emitter: Any, a: Any, b: Any) -> Any:
    type_ = emitter.type(a)
    return emitter.add((_sums.get(type_) or _sums.put(type_, signature(ADD, (type_, type_))), a, b))


class _Announcing(_Arithmetic):
    __slots__ = ("epochs",)

    def __init__(self, sources: Sequence[Type], epochs: list[int]) -> None:
        super().__init__(REPLAY, sources)
        self.epochs = epochs

    def pull(self, step: Step, wanted: tuple[int, ...], cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        index, position = divmod(step[2][0], EPOCH_SIZE)
        thread.differentiating = step[0].signature, self.epochs[index] + position
        return super().pull(step, wanted, cotangents)
