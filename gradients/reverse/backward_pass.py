"""The backward pass of a tape: the generic sweep, with the arithmetic of graph nodes, Tensors or arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

from gradients.derivative import MASKS, NARROW, ORIGIN, SELECTS, STEEP, Derivative, TracedVjp, unmasked
from gradients.flags import spread
from gradients.flat_points import NEVER, classify
from gradients.masked_rules import through_function
from gradients.masks import Masked
from gradients.registry import is_built_in
from gradients.reverse.active_span import ActiveSpan
from gradients.shared_rules import borrowed, may_borrow
from gradients.stationary_points import Marks
from gradients.two_forms import required_finite
from tape import ops
from tape.cache import Cache, shared_cache
from tape.ir.graph import Builder, CallEmitter, Graph, SymbolicEmitter
from tape.ir.outlines import Resizable
from tape.ir.schema import CALL, Signature, input_node, signature
from tape.ir.types import HALVES, Type, float32
from tape.ops.arithmetic import ADD, CAST
from tape.recorder.log import thread
from tape.recorder.replay import REPLAY, Replay, unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import EPOCH_SIZE
from tape.sweep import MASKED, NOTHING, PLAIN, Cotangent, Equation, Wanted, backpropagate, varied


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
    given: int  # how many arguments seed it: none for ones, a cotangent, or a cotangent and its mask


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


class BackwardPass(Resizable):
    """The function from a tape's saved values and the targets' cotangents to the gradients: the callee of a Call op.

    The first time, it sweeps straight into the emitter that asks, so that a tape seen once builds no graph of its own.
    It has two forms. The careful one has masks and looks for flat points. Both only ever replace a NaN, so an emitter
    that `speculates` gets the plain form, with a check that the gradients are finite.
    """

    __slots__ = (
        "__weakref__",
        "call",
        "emitted",
        "graphs",
        "kept",
        "may_repair",
        "output_types",
        "pure",
        "request",
        "traits",
    )  # fmt: skip

    def __init__(self, request: GradientRequest) -> None:
        self.request = request
        self.output_types = tuple([t.with_shape(t.shape) if t.weak else t for t in request.source_types])
        self.pure, self.traits, recurring = True, 0, True
        for analysis, _, _ in request.segments:
            self.pure &= analysis.pure
            self.traits |= analysis.traits
            recurring &= analysis.span.recurring
        selecting = MASKS if len(request.segments) == 1 else SELECTS
        self.may_repair = bool(self.traits & (selecting | STEEP)) or any([t.given == MASKED for t in request.targets])  # noqa: C419
        self.emitted = False
        self.kept: Sequence[Signature] = ()  # the signatures that no span holds
        self.graphs: dict[bool, Graph] = {}  # by whether it is careful
        self.call = self.signature() if recurring else None  # kept only if it will come again: it makes a cycle

    def signature(self) -> Signature:
        """The op that calls it. It is not interned, since the table's key would keep this alive."""
        call = Signature(CALL, (), {"callee": self, "compile": False}, self.output_types)
        call.light = not self.traits & NARROW and all([s.analysis.light for s in self.request.segments])  # noqa: C419
        return call

    def parts(self) -> tuple[Hashable, list[Signature]]:
        segments, targets, names, types = self.request
        ops = [input_node(type_)[0] for type_ in (*types, *[target.type for target in targets])]
        wiring: list[Hashable] = [names, *[(target.name, target.given) for target in targets]]
        for analysis, input_names, offset in segments:
            ops += analysis.signatures()
            wiring.append((analysis.wiring(), input_names, offset))
        return tuple(wiring), ops

    def with_signatures(self, ops: Iterator[Signature]) -> BackwardPass:
        segments, targets, names, types = self.request
        kept = list(islice(ops, len(self.parts()[1])))
        ops = iter(kept)
        types = tuple([next(ops).type for _ in types])
        targets = tuple([target._replace(type=next(ops).type) for target in targets])
        segments = tuple([segment._replace(analysis=segment.analysis.with_signatures(ops)) for segment in segments])
        other = BackwardPass(GradientRequest(segments, targets, names, types))
        other.kept = kept
        return other

    def emit(self, emitter: CallEmitter, arguments: Sequence[Any]) -> list[Any]:
        careful = not (emitter.concrete or emitter.speculates) and (self.may_repair or bool(self.traits & ORIGIN))
        if emitter.concrete or not self.emitted or not self.pure:
            self.emitted = True
            return self._gradients(emitter, arguments, careful)
        if careful not in self.graphs:
            builder = Builder([input_node(emitter.type(argument)) for argument in arguments])
            self.graphs[careful] = builder.graph(self._gradients(builder, range(len(arguments)), careful)).pruned()
        return emitter.call(self.graphs[careful], arguments)

    def _gradients(self, emitter: CallEmitter, arguments: Sequence[Any], careful: bool) -> list[Any]:
        arithmetic = (_Careful if careful or not self.pure else _Arithmetic)(emitter, self.traits)
        finish = arithmetic.checked if self.may_repair and not careful else arithmetic.total
        gradients = []
        for found, type_ in zip(self._sweep(arithmetic, arguments), self.output_types):  # noqa: B905
            gradients.append(arithmetic.filled(0, type_) if found is None else finish(found[0], type_))
        return gradients

    def record(
        self, arguments: Sequence[Tensor], epochs: list[int], level: int = PLAIN, flat: int = NEVER
    ) -> list[Masked]:
        """Record the careful form op by op, telling interceptors whose rule is running.

        Args:
            epochs: the tape's, in order.
            level: MASKED, if the gradients' masks are wanted.
            flat: the case of `flat_points` that the op has whose graph this differentiates.
        """
        outer, arithmetic = thread.differentiating, _Recording(self.traits, epochs, flat)
        try:
            found = self._sweep(arithmetic, arguments, level)
        finally:
            thread.differentiating = outer
        return [
            Masked(ops.filled(0, t), ops.filled(0, t))
            if pair is None
            else Masked(arithmetic.total(pair[0]), arithmetic.total(pair[1]))
            for pair, t in zip(found, self.output_types, strict=True)
        ]

    def _sweep(self, arithmetic: _Arithmetic, arguments: Sequence[Any], level: int = PLAIN) -> list[Cotangent | None]:
        segments, targets, sources, _ = self.request
        positions: dict[Any, int] = {}  # of the sources, if the equations can go by position and need no renaming
        if len(segments) == 1 and not segments[0].offset and level == PLAIN:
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
            active = varied(equations, names, level)
        arithmetic.prepare(dict(zip(saved, arguments, strict=False)), active)
        rest, seeds = iter(arguments[len(saved) :]), []
        for name, type_, given in targets:
            seed = next(rest) if given else arithmetic.filled(1, type_)
            seeds.append((positions.get(name, name), arithmetic.seed(seed, next(rest) if given == MASKED else None)))
        return backpropagate(active, seeds, names, arithmetic)


_fill_graphs: Cache[Graph] = shared_cache("fill graphs", 1000)
_add_signatures: Cache[Signature] = shared_cache("cotangent sums", 1000)


class _Arithmetic:
    """The sweep's algebra with no masks, over an emitter's results: positions in a graph, Tensors or arrays.

    A sum that is not finished is a list. A concrete emitter keeps terms in it. Otherwise it holds the sum of some
    cotangents of half precision, in float32, and their own type.
    """

    __slots__ = ("add", "borrows", "call", "emitter", "flat", "saved", "traits")

    def __init__(self, emitter: CallEmitter, traits: int) -> None:
        self.emitter: Any = emitter
        self.traits, self.call = traits, emitter.call
        self.borrows = may_borrow(emitter)
        self.flat: dict[Any, int] | None = None  # the cases of `flat_points`, if this is careful
        self.add: Callable[[Any, Any], Any] = (
            emitter.plus if emitter.concrete else partial(_add_widely if traits & NARROW else _add, emitter)
        )

    def prepare(self, saved: dict[Any, Any], active: Sequence[tuple[Equation, Wanted]]) -> None:
        self.saved = saved

    def seed(self, value: Any, mask: Any) -> Cotangent:
        return value, None

    def vjp(self, equation: Equation, wanted: Wanted, cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        (derivative, inputs, outputs), call = equation, self.call
        if self.flat is None and len(cotangents) == 1:
            grad = cotangents[0][0]
            given = [self.total(grad) if type(grad) is list else grad]
            traced = derivative.vjps.get(wanted)
            if traced is None:
                traced, call = self._rule(derivative, unmasked(wanted), (PLAIN,), NEVER)
                if derivative.vjps:  # it has graphs of its own by now
                    derivative.plain_vjp(wanted)
        else:
            arrived = tuple([NOTHING if c is None else PLAIN if c[1] is None else MASKED for c in cotangents])
            given = [self.total(x) for c in cotangents if c for x in c if x is not None]
            if self.flat is None:
                traced, call = self._rule(derivative, unmasked(wanted), arrived, NEVER)
            else:
                traced, call = self._rule(derivative, wanted, arrived, self.flat.get(outputs[0], NEVER))
        graph, reads, places = traced
        if reads:
            names, saved, arguments = (*inputs, *outputs), self.saved, []
            for index in reads:
                arguments.append(saved[names[index]])
            given = arguments + given
        results, gradients = call(graph, given) if graph.body else given, []
        for index, grad, mask in places:
            gradients.append((index, (results[grad], None if mask is None else results[mask])))
        return gradients

    def _rule(self, derivative: Derivative, *form: Any) -> tuple[TracedVjp, Callable[..., list[Any]]]:
        """An op's traced rule, and what to call its graph with. An op at new sizes borrows its family's."""
        found = borrowed(derivative, Derivative.traced_vjp, *form) if self.borrows else None
        if found is None:
            return derivative.traced_vjp(*form), self.call
        shared, values = found
        if self.emitter.concrete:
            return shared.traced, partial(self.emitter.call_polymorphic, shared.symbols, values)
        return shared.traced, partial(shared.recorded, values)

    def total(self, terms: Any, type_: Type | None = None) -> Any:
        """A cotangent as one value."""
        if type(terms) is not list:
            return terms
        return self.emitter.total(terms) if self.emitter.concrete else _cast(self.emitter, terms[0], terms[1])

    def checked(self, terms: Any, type_: Type) -> Any:
        """`total`, failing unless that is finite."""
        return required_finite(self.emitter, self.total(terms), type_)

    def filled(self, number: int, type_: Type) -> Any:
        graph = _fill_graphs.get((number, type_))
        if graph is None:
            graph = _fill_graphs.put((number, type_), graph_of(lambda: [ops.filled(number, type_)], []))
        return self.call(graph, [])[0]


def _add(emitter: SymbolicEmitter, a: Any, b: Any) -> Any:
    type_ = emitter.type(a)
    return emitter.add((_add_signatures.get(type_) or _add_signatures.put(type_, signature(ADD, (type_, type_))), a, b))


def _cast(emitter: SymbolicEmitter, x: Any, dtype: Any) -> Any:
    return emitter.add((signature(CAST, (emitter.type(x),), dtype=dtype), x))


def _add_widely(emitter: SymbolicEmitter, a: Any, b: Any) -> Any:
    """In bfloat16, 256 + 1 is 256: a weight that is used often would lose most of its gradient."""
    dtype = a[1] if type(a) is list else emitter.type(a).dtype
    if dtype not in HALVES:
        return _add(emitter, a, b)
    return [_add(emitter, *[x[0] if type(x) is list else _cast(emitter, x, float32) for x in (a, b)]), dtype]


class _Careful(_Arithmetic):
    """The algebra with masks and flat points, and with users' rules, which run on Tensors."""

    __slots__ = ("marks", "outside")

    def __init__(self, emitter: CallEmitter, traits: int, outside: int = NEVER) -> None:
        super().__init__(emitter, traits)
        self.outside = outside

    def prepare(self, saved: dict[Any, Any], active: Sequence[tuple[Equation, Wanted]]) -> None:
        self.saved, self.flat = saved, classify(active, self.outside) if self.traits & STEEP or self.outside else {}
        # A pass that users' rules interrupt is not kept, so it matters only whether this one is differentiated.
        wants_marks = self.traits & ORIGIN and not (isinstance(self.emitter, Replay) and unobserved())
        self.marks = Marks(self.emitter, saved, active) if wants_marks else None

    def seed(self, value: Any, mask: Any) -> Cotangent:
        return value, mask

    def vjp(self, equation: Equation, wanted: Wanted, cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        derivative, inputs, outputs = equation
        if derivative.pure:
            found = super().vjp(equation, wanted, cotangents)
            if self.marks is None or outputs[0] not in self.marks.wanted:
                return found
            return self.marks.applied(equation, cotangents[0] and self.total(cotangents[0][0]), found)
        flat = self.flat.get(outputs[0], NEVER) if self.flat else NEVER
        values = [Tensor(self.saved[name]._value) for name in (*inputs, *outputs)] if derivative.rule else []
        cotangents = [c and Masked(self.total(c[0]), self.total(c[1])) for c in cotangents]
        if derivative.rule is None or is_built_in(derivative.rule) or derivative.keeps_shape:
            return derivative.vjp(values, wanted, cotangents, flat)
        present = [c is not None for c in cotangents]

        def rule(*grads: Tensor) -> list[Tensor | None]:
            found = dict(derivative.vjp(values, wanted, spread(map(Masked, grads), present)))
            return [found[index][0] if index in found else None for index in range(len(inputs))]

        results = through_function(rule, list(compress(cotangents, present)))
        return [(index, x) for index, x in enumerate(results) if x is not None]


class _Recording(_Careful):
    """Records on Tensors, and publishes which forward op each rule belongs to, for `detect_nans` to blame."""

    __slots__ = ("epochs",)

    def __init__(self, traits: int, epochs: list[int], outside: int) -> None:
        super().__init__(REPLAY, traits, outside)
        self.epochs = epochs

    def vjp(self, equation: Equation, wanted: Wanted, cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        if thread.log.interceptors:
            index, position = divmod(equation[2][0], EPOCH_SIZE)
            thread.differentiating = equation[0].signature, self.epochs[index] + position
        return super().vjp(equation, wanted, cotangents)
