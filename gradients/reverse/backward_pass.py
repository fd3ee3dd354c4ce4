"""The backward pass of a tape: the generic sweep, with the arithmetic of graph nodes, Tensors or arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gradients.reverse.active_span import ActiveSpan
from tape import ops
from tape.cache import Cache, shared_cache
from tape.ir.graph import Builder, CallEmitter, Graph, SymbolicEmitter
from tape.ir.schema import CALL, Signature, input_node, signature
from tape.ir.types import Type
from tape.ops.arithmetic import ADD
from tape.recorder.log import thread
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import EPOCH_SIZE
from tape.sweep import Cotangent, Equation, Wanted, backpropagate, varied


class Segment(NamedTuple):
    """One span on a tape. The analysis is shared by all tapes that meet an equal span, and the rest places it."""

    analysis: ActiveSpan
    input_names: tuple[int | None, ...]  # the tape's name for each input of the span, or None if it is not followed
    offset: int  # a result's name is its position in the log plus this

    def renamed_inputs(self) -> dict[int, int]:
        """From the position of each followed input to its name."""
        pairs = zip(self.analysis.span.inputs, self.input_names, strict=True)
        return {position: name for position, name in pairs if name is not None}


class Target(NamedTuple):
    """A value to be differentiated."""

    name: int
    type: Type
    has_cotangent: bool  # if not, it is seeded with ones


class GradientRequest(NamedTuple):
    """The structure of a gradient that is asked of a tape, and the key under which its backward pass is cached."""

    segments: tuple[Segment, ...]
    targets: tuple[Target, ...]
    source_names: tuple[int | None, ...]  # None for a source that the tape did not follow
    source_types: tuple[Type, ...]


def named_equations(segments: Sequence[Segment]) -> tuple[list[Equation], list[int]]:
    """A tape's equations, and the names of the values that it saved."""
    equations: list[Equation] = []
    saved: list[int] = []
    for segment in segments:
        name, offset = segment.renamed_inputs().get, segment.offset
        equations += [
            (op, [name(p, p + offset) for p in inputs], [p + offset for p in outputs] if offset else outputs)
            for (op, inputs, outputs), _ in segment.analysis.active
        ]
        saved += [name(p, p + offset) for p in segment.analysis.saved]
    return equations, saved


class BackwardPass:
    """The function from a tape's saved values and the targets' cotangents to the gradients: the callee of a Call op.

    The first time, it sweeps straight into the emitter that asks, so that a tape seen once builds no graph of its own.
    """

    __slots__ = ("__weakref__", "call", "emitted", "graph", "output_types", "pure", "request")

    def __init__(self, request: GradientRequest) -> None:
        self.request = request
        self.output_types = tuple([t.with_shape(t.shape) if t.weak else t for t in request.source_types])
        self.pure = all([segment.analysis.pure for segment in request.segments])  # noqa: C419
        self.emitted = False
        self.graph: Graph | None = None
        self.call: Signature | None = None  # kept only if it will come again, since it makes a reference cycle
        if all([segment.analysis.span.recurring for segment in request.segments]):  # noqa: C419
            self.call = self.signature()

    def signature(self) -> Signature:
        """The op that calls it. It is not interned, since the table's key would keep this alive."""
        call = Signature(CALL, (), {"callee": self, "compile": False}, self.output_types)
        call.light = all([segment.analysis.light for segment in self.request.segments])  # noqa: C419
        return call

    def emit(self, emitter: CallEmitter, arguments: Sequence[Any]) -> list[Any]:
        if emitter.concrete or not self.emitted or not self.pure:
            self.emitted = True
            return self.sweep(_Arithmetic(emitter, self.output_types), arguments)
        if self.graph is None:
            builder = Builder([input_node(emitter.type(argument)) for argument in arguments])
            gradients = self.sweep(_Arithmetic(builder, self.output_types), range(len(arguments)))
            self.graph = builder.graph(gradients).pruned()
        return self.graph.emit(emitter, arguments)

    def record_intercepted(self, arguments: Sequence[Tensor], epochs: list[int]) -> list[Tensor]:
        """Record the pass op by op, telling interceptors whose rule is running. `epochs` are the tape's, in order."""
        outer = thread.differentiating
        try:
            return self.sweep(_InterceptedArithmetic(self.output_types, epochs), arguments)
        finally:
            thread.differentiating = outer

    def sweep(self, arithmetic: _Arithmetic, arguments: Sequence[Any]) -> list[Any]:
        segments, targets, sources, _ = self.request
        positions: dict[Any, int] = {}  # of the sources, if the equations can go by position and need no renaming
        if len(segments) == 1 and not segments[0].offset:
            inputs = segments[0].renamed_inputs()
            positions = dict(zip(inputs.values(), inputs, strict=True))
            if len(positions) < len(inputs) or not positions.keys() <= set(sources):
                positions = {}
        names = [positions.get(name, name) for name in sources]
        saved: Sequence[int]
        if positions:
            active, saved = segments[0].analysis.active, segments[0].analysis.saved
        else:
            equations, saved = named_equations(segments)
            active = varied(equations, names)
        arithmetic.saved = dict(zip(saved, arguments, strict=False))
        given = iter(arguments[len(saved) :])
        seeds = [(positions.get(n, n), next(given) if has else arithmetic.filled(1, t)) for n, t, has in targets]
        return list(map(arithmetic.total, backpropagate(active, seeds, names, arithmetic)))


_fill_graphs: Cache[Graph] = shared_cache("fill graphs", 1000)
_add_signatures: Cache[Signature] = shared_cache("cotangent sums", 1000)


class _Arithmetic:
    """The sweep's algebra, over an emitter's results: positions in a graph, Tensors or arrays."""

    __slots__ = ("add", "call", "emitter", "saved", "sources")

    def __init__(self, emitter: CallEmitter, sources: Sequence[Type]) -> None:
        self.emitter: Any = emitter
        self.sources, self.call = sources, emitter.call
        self.add: Callable[[Any, Any], Any] = emitter.plus if emitter.concrete else partial(_add, emitter)
        self.saved: dict[Any, Any] = {}

    def vjp(self, equation: Equation, wanted: Wanted, cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        derivative, inputs, outputs = equation
        saved = self.saved
        if not derivative.pure:
            values = [Tensor(saved[name]._value) for name in (*inputs, *outputs)] if derivative.rule else []
            return derivative.vjp(values, wanted, cotangents)
        if len(cotangents) > 1:
            arrived, given = tuple(c is not None for c in cotangents), [self.total(c[0]) for c in cotangents if c]
            graph, reads, places = derivative.traced_vjp(wanted, arrived, False)
        elif cotangents[0][1] is None:
            grad = cotangents[0][0]
            given = [self.total(grad) if type(grad) is list else grad]
            graph, reads, places = derivative.vjps.get(wanted) or derivative.traced_vjp(wanted, (True,), False)
        else:
            given = list(map(self.total, cotangents[0]))
            graph, reads, places = derivative.traced_vjp(wanted, (True,), True)
        if reads:
            names, arguments = (*inputs, *outputs), []
            for index in reads:
                arguments.append(saved[names[index]])
            given = arguments + given
        results, gradients = self.call(graph, given) if graph.body else given, []
        for index, grad, mask in places:
            gradients.append((index, (results[grad], None if mask is None else results[mask])))
        return gradients

    def total(self, terms: Any) -> Any:
        """A cotangent as one value. A concrete emitter may have put its sum off, as a list of terms."""
        return self.emitter.total(terms) if type(terms) is list else terms

    def zeros(self, source: int) -> Any:
        return self.filled(0, self.sources[source])

    def filled(self, number: int, type_: Type) -> Any:
        graph = _fill_graphs.get((number, type_))
        if graph is None:
            graph = _fill_graphs.put((number, type_), graph_of(lambda: [ops.filled(number, type_)], []))
        return self.call(graph, [])[0]


def _add(emitter: SymbolicEmitter, a: Any, b: Any) -> Any:
    type_ = emitter.type(a)
    return emitter.add((_add_signatures.get(type_) or _add_signatures.put(type_, signature(ADD, (type_, type_))), a, b))


class _InterceptedArithmetic(_Arithmetic):
    """Records on Tensors, and publishes which forward op each rule belongs to, for `detect_nans` to blame."""

    __slots__ = ("epochs",)

    def __init__(self, sources: Sequence[Type], epochs: list[int]) -> None:
        super().__init__(REPLAY, sources)
        self.epochs = epochs

    def vjp(self, equation: Equation, wanted: Wanted, cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        derivative, _, outputs = equation
        index, position = divmod(outputs[0], EPOCH_SIZE)
        thread.differentiating = derivative.signature, self.epochs[index] + position
        return super().vjp(equation, wanted, cotangents)
