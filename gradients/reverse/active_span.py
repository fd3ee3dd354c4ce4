"""What a tape keeps of a span of the log: the ops that it follows, and the values that their rules read."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import compress, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any

from gradients.derivative import REFUSES, Derivative, derivative_of
from gradients.registry import Rule
from gradients.shared_rules import shared_use
from tape.cache import Cache, SeenCounter, graph_weight, shared_cache
from tape.ir import schema
from tape.ir.outlines import outlines, wiring
from tape.ir.schema import Signature
from tape.recorder.listeners import Span, picker
from tape.sweep import NOTHING, PLAIN, Equation, Wanted

_NOTHINGS = repeat(NOTHING)
_signature, _outline, _light = itemgetter(0), attrgetter("outline"), attrgetter("light")


class ActiveSpan:
    """A span after activity analysis, given which of its inputs a tape follows. A value's name is its log position.

    Attributes:
        followed: the positions of the results that depend on a followed input. The ops that make them are active.
        saved: the positions of the values that their rules read: JAX's residuals, or PyTorch's saved tensors.
        pure: all of those rules are built in, so their ops are the same on every call.
        light: the ops are also small enough to run one by one, with no planning.
        traits: the bits of `Use.traits`, for all the ops together.
    """

    __slots__ = (
        "_active", "_model", "_ops", "_wiring", "followed", "light", "pick_saved", "pure", "saved", "span", "traits",
    )  # fmt: skip

    def __init__(self, span: Span, followed_inputs: Iterable[int]) -> None:
        # This is `sweep.varied`, fused with making the equations and finding the saved values. Code that is seen once
        # pays for it at every op, and the three as separate passes take over twice as long.
        self.span, inputs = span, tuple(followed_inputs)
        wants = dict.fromkeys(inputs, PLAIN)
        want, version = wants.get, schema.registry_version
        saved: list[int] = []
        self._active: list[tuple[Equation, Wanted]] = []
        self._model: Any = None  # the analysis that this is a copy of, at other sizes
        self._ops: Sequence[Signature] = ()
        self._wiring: Any = None
        self.pure = self.light = True
        traits = 0
        for position, node in enumerate(span.nodes, span.start):
            op = node[0]
            if not op.differentiable:
                continue
            operands: tuple[Any, ...] = node[1:]
            if len(node) == 3:  # twice as fast as the general line
                wanted: tuple[int, ...] = (want(node[1], NOTHING), want(node[2], NOTHING))
            elif len(node) == 2:
                wanted = (want(node[1], NOTHING),)
            else:
                wanted = tuple(map(want, operands, _NOTHINGS))
            if not any(wanted):
                continue
            derivative = op.derivative
            if derivative is None or derivative.version != version:
                derivative = derivative_of(op)
            reads, level, own = derivative.uses.get(wanted) or shared_use(derivative, wanted)
            traits |= own
            if op.items is None:
                outputs: tuple[int, ...] = (position,)
                wants[position] = level
            else:
                outputs = tuple(range(position + 1, position + 1 + len(op.items)))
                wants.update((p, level) for p, type_ in zip(outputs, op.outputs, strict=True) if type_.inexact)
            for index in reads:
                saved.append((operands + outputs)[index])
            if not (derivative.pure and op.light):
                self.pure, self.light = self.pure and derivative.pure, False
            self._active.append(((derivative, operands, outputs), wanted))
        if traits & REFUSES:
            self.pure = self.light = False
        for position in inputs:
            del wants[position]
        self.followed, self.saved = wants.keys(), tuple(dict.fromkeys(saved))
        self.pick_saved, self.traits = picker(self.saved), traits

    @property
    def active(self) -> list[tuple[Equation, Wanted]]:
        """The active ops' equations, as `sweep.varied` gives them. A copy makes its own only if they are needed."""
        if not self._active and self._model is not None:
            pairs = zip(self._ops, self._model.active, strict=True)
            self._active = [
                ((_derivative(op, old.rule), ins, outs), wanted) for op, ((old, ins, outs), wanted) in pairs
            ]
        return self._active

    def wiring(self) -> tuple[Sequence[int], Hashable]:
        """The active ops' places in the span, and all else that a backward pass takes from it but their signatures."""
        if self._wiring is None:
            start, active = self.span.start, self._active
            places = [outputs[0] - start - (op.signature.items is not None) for (op, _, outputs), _ in active]
            equations = [(op.version, inputs, outputs, wanted) for (op, inputs, outputs), wanted in active]
            self._wiring = tuple(places), (tuple(equations), self.span.inputs, self.saved)
        return self._wiring

    def signatures(self) -> Sequence[Signature]:
        return self._ops or [equation[0].signature for equation, _ in self._active]

    def with_signatures(self, ops: Iterator[Signature], span: Span | None = None) -> "ActiveSpan":
        """The same analysis, for the same active ops at other sizes."""
        other, model = object.__new__(ActiveSpan), self._model or self
        other._active, other._model, other._wiring = [], model, model.wiring()
        other._ops, other.span = tuple(islice(ops, len(model._active))), span or self.span
        other.followed, other.saved, other.pick_saved = self.followed, self.saved, self.pick_saved
        other.pure, other.traits = self.pure, self.traits
        other.light = self.pure and not self.traits & REFUSES and all(map(_light, other._ops))
        return other


def _derivative(op: Signature, rule: Rule | None) -> Derivative:
    """With the rule that the op had when it was recorded."""
    found = derivative_of(op)
    return found if found.rule is rule else Derivative(op, rule)


_active_spans: Cache[ActiveSpan] = shared_cache("active spans")
_models: Cache[ActiveSpan] = shared_cache("families of active spans")
_seen = SeenCounter("outlines of spans seen")


def active_span(span: Span, followed: tuple[bool, ...]) -> ActiveSpan:
    key = (span, followed, schema.registry_version)
    analysis = _active_spans.get(key)
    if analysis is None:
        analysis = _analysed(span, followed)
        if span.recurring:
            _active_spans.put(key, analysis, graph_weight(len(span.nodes)))
    return analysis


def _analysed(span: Span, followed: tuple[bool, ...]) -> ActiveSpan:
    """A span with new signatures copies the analysis of one with the same outline."""
    ops = list(map(_signature, span.nodes))
    if all(map(_outline, ops)):
        return ActiveSpan(span, compress(span.inputs, followed))
    key = (outlines(ops), wiring(span.nodes), span.start, followed, schema.registry_version)
    if (model := _models.get(key)) is not None:
        return model.with_signatures(map(ops.__getitem__, model.wiring()[0]), span)
    analysis = ActiveSpan(span, compress(span.inputs, followed))
    return _models.put(key, analysis, graph_weight(len(ops))) if _seen.count(key, len(ops)) > 1 else analysis
