"""What a tape keeps of a span of the log: the ops that it follows, and the values that their rules read."""

import copy
from collections.abc import Hashable, Iterable, Iterator
from itertools import compress, repeat
from typing import Any

from gradients.derivative import REFUSES, Derivative, derivative_of
from gradients.registry import Rule
from gradients.shared_rules import shared_use
from tape.cache import Cache, graph_weight, shared_cache
from tape.ir import schema
from tape.ir.schema import Signature
from tape.recorder.listeners import Span, picker
from tape.sweep import NOTHING, PLAIN, Equation, Wanted

_NOTHINGS = repeat(NOTHING)


class ActiveSpan:
    """A span after activity analysis, given which of its inputs a tape follows. A value's name is its log position.

    Attributes:
        active: the equations that depend on a followed input, as `sweep.varied` gives them.
        followed: the positions of their results.
        saved: the positions of the values that their rules read: JAX's residuals, or PyTorch's saved tensors.
        pure: all of those rules are built in, so their ops are the same on every call.
        light: the ops are also small enough to run one by one, with no planning.
        traits: the bits of `Use.traits`, for all the ops together.
    """

    __slots__ = ("active", "followed", "light", "pick_saved", "pure", "saved", "span", "traits")

    def __init__(self, span: Span, followed_inputs: Iterable[int]) -> None:
        # This is `sweep.varied`, fused with making the equations and finding the saved values. Code that is seen once
        # pays for it at every op, and the three as separate passes take over twice as long.
        self.span, inputs = span, tuple(followed_inputs)
        wants = dict.fromkeys(inputs, PLAIN)
        want, version = wants.get, schema.registry_version
        saved: list[int] = []
        self.active: list[tuple[Equation, Wanted]] = []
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
            self.active.append(((derivative, operands, outputs), wanted))
        if traits & REFUSES:
            self.pure = self.light = False
        for position in inputs:
            del wants[position]
        self.followed, self.saved = wants.keys(), tuple(dict.fromkeys(saved))
        self.pick_saved, self.traits = picker(self.saved), traits

    def wiring(self) -> Hashable:
        """All that a backward pass takes from it, but for the signatures."""
        equations = [
            (derivative.version, inputs, outputs, wanted) for (derivative, inputs, outputs), wanted in self.active
        ]
        return tuple(equations), self.span.inputs, self.saved

    def signatures(self) -> list[Signature]:
        return [equation[0].signature for equation, _ in self.active]

    def with_signatures(self, ops: Iterator[Signature]) -> "ActiveSpan":
        """The same analysis, for the same ops at other sizes. The caller must keep those alive."""
        other = copy.copy(self)
        other.active = [
            ((_derivative(next(ops), derivative.rule), inputs, outputs), wanted)
            for (derivative, inputs, outputs), wanted in self.active
        ]
        return other


def _derivative(op: Signature, rule: Rule | None) -> Derivative:
    """With the rule that the op had when it was recorded."""
    found = derivative_of(op)
    return found if found.rule is rule else Derivative(op, rule)


_active_spans: Cache[ActiveSpan] = shared_cache("active spans")


def active_span(span: Span, followed: tuple[bool, ...]) -> ActiveSpan:
    key = (span, followed, schema.registry_version)
    analysis = _active_spans.get(key)
    if analysis is None:
        analysis = ActiveSpan(span, compress(span.inputs, followed))
        if span.recurring:
            _active_spans.put(key, analysis, graph_weight(len(span.nodes)))
    return analysis
