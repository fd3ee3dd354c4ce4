"""The backward pass of a tape: the generic sweep over its schedule, in one of the algebras."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from gradients.derivative import MASKS, NARROW, ORIGIN, SELECTS, STEEP
from gradients.flat_points import NEVER
from gradients.masks import Masked
from gradients.reverse.algebras import Careful, Plain, Recording
from gradients.reverse.schedule import GradientRequest, Schedule
from tape import ops
from tape.ir.graph import Builder, CallEmitter, Graph
from tape.ir.outlines import Resizable
from tape.ir.schema import CALL, Signature, input_node
from tape.ir.types import complex64, float32
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor
from tape.sweep import MASKED, PLAIN, Cotangent, backpropagate, backpropagate_in_parts

PART = 4096  # equations. In single precision, a pass several times as long adds up its gradients a part at a time.


class BackwardPass(Resizable):
    """The function from a tape's saved values and the targets' cotangents to the gradients: the callee of a Call op.

    The first time, it sweeps straight into the emitter that asks, so that a tape seen once builds no graph of its own.
    It has two forms. The careful one has masks and looks for flat points. Both only ever replace a NaN, so an emitter
    that `speculates` gets the plain form, with a check that the gradients are finite.
    """

    __slots__ = (
        "__weakref__", "call", "emitted", "graphs", "may_repair", "output_types", "pure", "request",
        "schedules", "traits",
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
        self.schedules: dict[int, Schedule] = {}  # by level, if users' rules make it sweep on every call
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
        types = tuple([next(ops).type for _ in types])
        targets = tuple([target._replace(type=next(ops).type) for target in targets])
        segments = tuple([segment._replace(analysis=segment.analysis.with_signatures(ops)) for segment in segments])
        return BackwardPass(GradientRequest(segments, targets, names, types))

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
        algebra = (Careful if careful or not self.pure else Plain)(emitter, self.traits)
        finish = algebra.checked if self.may_repair and not careful else algebra.total
        gradients = []
        for found, type_ in zip(self._sweep(algebra, arguments), self.output_types):  # noqa: B905
            gradients.append(algebra.filled(0, type_) if found is None else finish(found[0], type_))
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
        outer, algebra = thread.differentiating, Recording(self.traits, epochs, flat)
        try:
            found = self._sweep(algebra, arguments, level)
        finally:
            thread.differentiating = outer
        return [
            Masked(ops.filled(0, t), ops.filled(0, t))
            if pair is None
            else Masked(algebra.total(pair[0]), algebra.total(pair[1]))
            for pair, t in zip(found, self.output_types, strict=True)
        ]

    def _sweep(self, algebra: Plain, arguments: Sequence[Any], level: int = PLAIN) -> list[Cotangent | None]:
        schedule = self.schedules.get(level) or Schedule(self.request, level)
        if not self.pure:
            self.schedules[level] = schedule
        schedule.sweeps += 1
        active = algebra.prepare(dict(zip(schedule.saved, arguments, strict=False)), schedule)
        rest, seeds = iter(arguments[len(schedule.saved) :]), []
        for name, (_, type_, given) in zip(schedule.targets, self.request.targets, strict=True):
            seed = next(rest) if given else algebra.filled(1, type_)
            seeds.append((name, algebra.seed(seed, next(rest) if given == MASKED else None)))
        if len(active) > 4 * PART and any(type_.dtype in (float32, complex64) for type_ in self.output_types):
            return algebra.finished(backpropagate_in_parts(active, seeds, schedule.sources, algebra, PART))
        return algebra.finished(backpropagate(active, seeds, schedule.sources, algebra))
