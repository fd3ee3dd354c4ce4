"""The tape: it listens to the log, keeps what the rules will read, and gives gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

from gradients.flags import spread
from gradients.flat_points import NEVER
from gradients.masks import Masked
from gradients.reverse.active_span import active_span
from gradients.reverse.backward_pass import BackwardPass
from gradients.reverse.schedule import GradientRequest, Segment, Target
from tape import ops
from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import GradientError
from tape.ir.graph import Graph
from tape.ir.types import Type
from tape.recorder.listeners import Span
from tape.recorder.listening import Listening
from tape.recorder.log import thread
from tape.recorder.record import identity
from tape.recorder.replay import FEW_OPS, REPLAY, Replay, call, call_as_one, fresh, unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.value import EPOCH_SIZE, Value
from tape.sweep import MASKED, PLAIN

Function = Callable[..., Sequence[Tensor]]
Seeds = Sequence[Tensor | Masked | None]  # a cotangent for each target

_backward_passes: Cache[BackwardPass] = shared_cache("backward passes")
_NONES = repeat(None)
_type = attrgetter("_value.type")


class _ByRules(Replay):
    """For a pass that users' rules interrupt: it records a built-in rule as one op, where that is quicker."""

    def call(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        return list(call(graph, arguments)) if len(graph.body) > FEW_OPS else graph.emit(self, arguments)


_BY_RULES = _ByRules()


class Tape(Listening):
    """A reverse-mode tape over flat lists of Tensors. It records nothing per op: it is shown the log a span at a time.

    It holds only the Values that a rule reads, so the rest stay temporaries. It knows a Value by a name, which is an
    integer: negative for a source, and for a result its position in the log plus an offset for the log's epoch.
    """

    def __init__(self, sources: Sequence[Tensor] = ()) -> None:
        self.segments: list[Segment] = []
        self.saved: list[Value] = []
        self.epochs: dict[int, tuple[int, Collection[int]]] = {}  # an offset, and the positions that are followed
        self.names: dict[int, int] = {}  # of the sources, by their Values' ids
        for x in sources:
            if (value := x._value).type.inexact:
                self.names[value.epoch + value.position] = -1 - len(self.names)

    def name_of(self, value: Value) -> int | None:
        """None if the tape does not follow it."""
        found = self.epochs.get(value.epoch)
        if found is not None and value.position in found[1]:
            return found[0] + value.position
        return self.names.get(value.epoch + value.position)

    def source_name(self, x: Tensor) -> int | None:
        """As a source, a tensor means its Value when the tape began to follow it."""
        return self.names.get(x._origin or x._value.epoch + x._value.position)

    def follows(self, value: Value) -> bool:
        return self.name_of(value) is not None

    def is_source(self, value: Value) -> bool:
        return value.id in self.names

    def absorb(self, span: Span, values: list[Value], epoch: int) -> None:
        input_names = tuple(map(self.name_of, span.pick_inputs(values)))
        analysis = active_span(span, tuple(map(is_not, input_names, _NONES)))
        if not analysis.followed:
            return
        found = self.epochs.get(epoch)
        if found is None:
            found = self.epochs[epoch] = len(self.epochs) * EPOCH_SIZE, analysis.followed
        elif type(found[1]) is set:
            found[1].update(analysis.followed)
        else:  # the first span's own, which other tapes share
            self.epochs[epoch] = found[0], {*found[1], *analysis.followed}
        self.saved += analysis.pick_saved(values)
        self.segments.append(Segment(analysis, input_names, found[0]))

    def release(self) -> None:
        if self.recording:
            self.close()
        self.segments, self.saved, self.epochs, self.names = [], [], {}, {}

    def gradient(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        cotangents: Seeds | None = None,
        release: bool = True,
    ) -> Sequence[Tensor]:
        """Record the backward pass. A cotangent of None means ones, and an unfollowed source gets zeros."""
        names, types = tuple(map(self.source_name, sources)), tuple(map(_type, sources))
        return self._gradient(targets, names, types, cotangents, release, self.segments, self.saved)

    def _gradient(
        self,
        targets: Sequence[Tensor],
        source_names: tuple[int | None, ...],
        source_types: tuple[Type, ...],
        cotangents: Seeds | None,
        release: bool,
        segments: Sequence[Segment],
        saved: list[Value],
    ) -> Sequence[Tensor]:
        backward, arguments = self._backward_pass(targets, source_names, source_types, cotangents, segments, saved)
        epochs = self.epochs
        if release:
            self.release()
        if backward.pure and unobserved():
            return call_as_one(backward.call or backward.signature(), arguments)
        tensors, log = list(map(Tensor, arguments)), thread.log
        if not log.interceptors:
            # A rule may return a tensor of the user's, so each result gets a Value of its own.
            return [identity(x) for x in backward.emit(_BY_RULES if unobserved() else REPLAY, tensors)]
        gradients = [identity(x) for x, _ in backward.record(tensors, list(epochs))]
        if not log.listeners:
            log.report([*targets, *gradients])
        return gradients

    def masked_gradient(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor], cotangents: Seeds, level: int, flat: int
    ) -> list[Masked]:
        """`gradient`, as a part of a larger backward pass. See `BackwardPass.record`."""
        names, types = tuple(map(self.source_name, sources)), tuple(map(_type, sources))
        backward, arguments = self._backward_pass(targets, names, types, cotangents, self.segments, self.saved)
        epochs = list(self.epochs)
        self.release()
        return backward.record(list(map(Tensor, arguments)), epochs, level, flat)

    def _backward_pass(
        self,
        targets: Sequence[Tensor],
        source_names: tuple[int | None, ...],
        source_types: tuple[Type, ...],
        cotangents: Seeds | None,
        segments: Sequence[Segment],
        saved: list[Value],
    ) -> tuple[BackwardPass, list[Value]]:
        """The pass, and its arguments."""
        if self.damaged:
            raise GradientError("the tape was interrupted while it was recording. Record the computation again.")
        seeded, given = [], list[Value]()
        for target, cotangent in zip(targets, cotangents or _NONES):  # noqa: B905
            name, type_ = self.name_of(target._value), target._value.type
            if name is not None:
                count = len(given)
                for x in cotangent if isinstance(cotangent, Masked) else [cotangent]:
                    if x is not None:
                        x = identity(x) if thread.log.tracing else x  # a trace must see which handle is read
                        given.append(ops.move(ops.cast(x, type_.dtype), type_.device)._value)
                seeded.append(Target(name, type_, len(given) - count))
        request = GradientRequest(tuple(segments), tuple(seeded), source_names, source_types)
        backward = _backward_passes.get(request)
        if backward is None:
            backward = BackwardPass(request)
            if backward.call is not None:
                _backward_passes.put(request, backward, graph_weight(sum(len(s.analysis.followed) for s in segments)))
        return backward, saved + given


def record_on_tape(function: Function, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tape, list[Tensor]]:
    """Run a function under a new tape: its results, the tape, and the sources that stand for the arguments.

    Each argument gets a fresh identity, so a function that also closes over it is not confused with it.
    """
    sources = fresh(arguments)
    with Tape(sources) as tape:
        return function(*sources), tape, sources


def with_others_fixed(function: Function, arguments: Sequence[Tensor], varying: Sequence[bool]) -> Function:
    """`function` as a function of the flagged arguments alone."""
    return lambda *given: function(*spread(given, varying, arguments))


def pull_back(
    function: Function,
    arguments: Sequence[Tensor],
    needs: Sequence[bool],
    cotangents: Seeds,
) -> list[Tensor | None]:
    """A vector-Jacobian product: the gradient of each needed argument, or None. A cotangent of None means zero."""
    results, tape, sources = record_on_tape(
        with_others_fixed(function, arguments, needs), list(compress(arguments, needs))
    )
    arrived = [cotangent is not None for cotangent in cotangents]
    return spread(tape.gradient(list(compress(results, arrived)), sources, list(compress(cotangents, arrived))), needs)


def masked_pull_back(
    function: Function,
    arguments: Sequence[Tensor],
    needs: Sequence[bool],
    cotangents: Sequence[Masked | None],
    with_masks: bool,
    flat: int = NEVER,
) -> list[Any]:
    """`pull_back`, from and to `Masked` values. `flat` says what may follow the function: see `flat_points`."""
    results, tape, sources = record_on_tape(
        with_others_fixed(function, arguments, needs), list(compress(arguments, needs))
    )
    arrived = [cotangent is not None for cotangent in cotangents]
    targets, seeds = list(compress(results, arrived)), list(compress(cotangents, arrived))
    return spread(tape.masked_gradient(targets, sources, seeds, MASKED if with_masks else PLAIN, flat), needs)


def vjp_function(function: Function, needs: Sequence[bool], arrived: Sequence[bool]) -> Function:
    """`pull_back` as a flat function: from the inputs, then the cotangents that arrived, to the needed gradients."""

    def backward(*given: Tensor) -> list[Any]:
        gradients = pull_back(function, given[: len(needs)], needs, spread(given[len(needs) :], arrived))
        return list(compress(gradients, needs))

    return backward
