"""The algebras that a backward pass sweeps in: with or without masks, over graph nodes, Tensors or arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from typing import Any

from gradients.derivative import MARKED, NARROW, ORIGIN, STEEP, Derivative, TracedVjp, unmasked
from gradients.flags import spread
from gradients.flat_points import NEVER
from gradients.masked_rules import through_function
from gradients.masks import Masked
from gradients.registry import is_built_in
from gradients.reverse.schedule import Active, Block, Schedule
from gradients.shared_rules import borrowed, may_borrow
from gradients.stationary_points import Marks
from gradients.two_forms import required_finite
from tape import ops
from tape.cache import Cache, shared_cache
from tape.ir.graph import Builder, CallEmitter, Graph, SymbolicEmitter
from tape.ir.schema import Signature, input_node, signature
from tape.ir.types import HALVES, Type, float32
from tape.ops.arithmetic import ADD, CAST
from tape.recorder.log import thread
from tape.recorder.replay import REPLAY, Replay, unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import EPOCH_SIZE
from tape.sweep import MASKED, NOTHING, PLAIN, Cotangent, Equation, Wanted, backpropagate

_fill_graphs: Cache[Graph] = shared_cache("fill graphs", 1000)
_add_signatures: Cache[Signature] = shared_cache("cotangent sums", 1000)


class Plain:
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

    def prepare(self, saved: dict[Any, Any], schedule: Schedule) -> Active:
        """Take the values that the rules read, by name, and say what to sweep over."""
        self.saved = saved
        return schedule.active

    def seed(self, value: Any, mask: Any) -> Cotangent:
        return value, None

    def finished(self, found: list[Cotangent | None]) -> list[Cotangent | None]:
        """The sources' cotangents, from those that the sweep found."""
        return found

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
            arrived, given = _levels(cotangents), self._flattened(cotangents)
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

    def _flattened(self, cotangents: list[Any]) -> list[Any]:
        return [self.total(x) for c in cotangents if c for x in c if x is not None]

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


def _levels(cotangents: list[Any]) -> Wanted:
    return tuple([NOTHING if c is None else PLAIN if c[1] is None else MASKED for c in cotangents])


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


class Careful(Plain):
    """The algebra with masks and flat points, and with users' rules, which run on Tensors."""

    __slots__ = ("marks", "outside")

    def __init__(self, emitter: CallEmitter, traits: int, outside: int = NEVER) -> None:
        super().__init__(emitter, traits)
        self.outside = outside

    def prepare(self, saved: dict[Any, Any], schedule: Schedule) -> Active:
        self.saved, self.flat = saved, schedule.flat_points(self.outside) if self.traits & STEEP or self.outside else {}
        # A pass that users' rules interrupt is not kept, so it matters only whether this one is differentiated.
        is_last = isinstance(self.emitter, Replay) and unobserved()
        wants_marks = self.traits & (MARKED if is_last else ORIGIN)
        self.marks = Marks(self.emitter, saved, schedule.active, is_last) if wants_marks else None
        in_blocks = schedule.sweeps > 1 and not (wants_marks or self.outside or thread.log.interceptors)
        return schedule.in_blocks if in_blocks else schedule.active

    def seed(self, value: Any, mask: Any) -> Cotangent:
        return value, mask

    def finished(self, found: list[Cotangent | None]) -> list[Cotangent | None]:
        if self.marks is None or not self.marks.late:
            return found
        return self.marks.with_late_marks([c and (self.total(c[0]), c[1]) for c in found])

    def vjp(self, equation: Equation, wanted: Wanted, cotangents: list[Any]) -> Iterable[tuple[int, Cotangent]]:
        derivative, inputs, outputs = equation
        if type(derivative) is Block:
            return self._through_block(equation, cotangents)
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

    def _through_block(self, equation: Equation, cotangents: list[Any]) -> list[tuple[int, Cotangent]]:
        block, arrived = equation[0], _levels(cotangents)
        given = self._flattened(cotangents)
        if arrived not in block.traced:
            block.traced[arrived] = self._traced_block(equation, arrived, given)
        graph, reads, places = block.traced[arrived]
        results = self.call(graph, [*map(self.saved.__getitem__, reads), *given])
        return [(index, (results[grad], None if mask is None else results[mask])) for index, grad, mask in places]

    def _traced_block(self, equation: Equation, arrived: Wanted, given: list[Any]) -> TracedVjp:
        """As a rule's traced form, but `reads` are names."""
        block, inputs, outputs = equation
        names = dict.fromkeys([n for (_, ins, outs), _ in block.active for n in (*ins, *outs) if n in self.saved])
        builder = Builder([input_node(self.emitter.type(x)) for x in (*map(self.saved.__getitem__, names), *given)])
        inner = Careful(builder, self.traits)
        inner.saved, inner.flat, inner.marks = {name: index for index, name in enumerate(names)}, self.flat, None
        rest = iter(range(len(names), builder.arity))
        pairs = zip(outputs, arrived, strict=True)
        seeds = [(name, (next(rest), next(rest) if level == MASKED else None)) for name, level in pairs if level]
        results: list[int] = []
        places = []
        for index, found in enumerate(backpropagate(block.active, seeds, inputs, inner)):
            if found is not None:
                places.append((index, len(results), None if found[1] is None else len(results) + 1))
                results += inner._flattened([found])
        graph = builder.graph(results)
        reads = [index for index in graph.used_inputs() if index < len(names)]
        graph = graph.pruned([*reads, *range(len(names), graph.arity)])
        return TracedVjp(graph, tuple(map(list(names).__getitem__, reads)), tuple(places))


class Recording(Careful):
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
