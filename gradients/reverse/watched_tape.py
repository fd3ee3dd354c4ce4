"""The tape behind `GradientTape`. Its sources are added while it records, and it keeps the spans for drawing."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import islice
from operator import add
from typing import Any
from weakref import ref

from gradients.reverse.schedule import named_equations
from gradients.reverse.tape import Seeds, Tape
from tape.errors import GradientError
from tape.ir.graph import Graph, ancestors
from tape.ir.schema import INPUTS, Signature
from tape.ops.control import CHECKPOINT, CUSTOM_GRADIENT, SCAN
from tape.recorder.listeners import Span
from tape.recorder.log import thread
from tape.recorder.record import IDENTITY
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value
from tape.sweep import useful
from tape.variable import Variable


class WatchingTape(Tape):
    """Follows the tensors that it is asked to watch and, if `watch_variables`, every trainable Variable.

    As a source, a watched tensor means its Value when it was first followed, and any other its present Value.
    """

    def __init__(self, watch_variables: bool = True) -> None:
        super().__init__()
        self.watch_variables = watch_variables
        self.log = thread.log
        self.sources: dict[int, int] = {}  # a handle's identity, to the name of its first followed Value
        # For each Value that a source was given out of the tape's sight or by an optimiser: its name, to the identity.
        self.restarts: dict[int, int] = {}
        self.stepped: dict[int, int] = {}  # the identity of each Variable that an optimiser updated, to its last name
        self.updates: set[int] = set()  # the indices of the segments that optimisers recorded
        self.firsts: list[tuple[int, int]] = []  # for each segment, its lowest name and where its saved Values start
        self.watched: dict[int, Any] = {}  # the id of each first Value, to its Variable's name, for showing
        self.variables: list[Tensor] = []
        self.seen: list[tuple[Span, int, list[int]]] = []  # with the epoch, and the ids of the inputs
        self.numbers: list[Any] = []  # the bare numbers of those spans, for showing the tape
        self.used: set[int] = set()  # the ids that the differentiable ops of the first `examined` spans took
        self.examined = 0
        self.too_late: set[int] = set()  # the identities of the sources that were used before they were watched

    def watch(self, x: Tensor) -> None:
        value = x._value
        self.log.sync()
        if value.type.inexact:
            if self.seen and self.name_of(value) is None and self._has_used(value):
                self.too_late.add(x._identity())
            self._follow(x, value)
            if x._storage is not None and x._link is not None:
                x._storage.watch(x, ref(self))

    def _has_used(self, value: Value) -> bool:
        for index in range(self.examined, len(self.seen)):
            ids = self.ids_in(index)
            self.used.update(ids[p] for node in self.seen[index][0].nodes if node[0].differentiable for p in node[1:])
        self.examined = len(self.seen)
        return value.id in self.used

    def _follow(self, x: Tensor, value: Value) -> None:
        id_, name = value.epoch + value.position, self.name_of(value)
        is_new = name is None
        if name is None:
            name = self.names[id_] = -1 - len(self.names)
        if (identity := x._origin or id_) in self.sources:
            if is_new and not self.saw(value):
                self.restarts[name] = identity
        else:
            self.sources[identity] = name
            self.watched[id_] = x.name if isinstance(x, Variable) else None
            if value.owner is not None:
                self.variables.append(x)

    def absorb(self, span: Span, values: list[Value], epoch: int) -> None:
        ids = []
        for value in span.pick_inputs(values):
            ids.append(value.epoch + value.position)
            if value.owner is not None and self.watch_variables and (variable := value.owner()) is not None:
                self._follow(variable, value)
        self.seen.append((span, epoch, ids))
        if span.numbers:
            self.numbers += [values[position].data for position in span.numbers]
        saved = len(self.saved)
        super().absorb(span, values, epoch)
        if len(self.segments) > len(self.firsts):
            self.firsts.append((self.segments[-1].offset + span.start, saved))

    def step_begins(self) -> int:
        return len(self.segments)

    def step_ends(self, begun: int, variables: Sequence[Tensor]) -> None:
        self.updates.update(range(begun, len(self.segments)))
        for x in variables:
            if x._identity() in self.sources and (name := self.name_of(x._value)) is not None:
                self.restarts[name], self.stepped[x._identity()] = x._identity(), name

    def follows(self, value: Value) -> bool:
        return self.name_of(value) is not None or (self.watch_variables and value.owner is not None)

    def source_name(self, x: Tensor) -> int | None:
        name = self.sources.get(x._origin or x._value.id)
        return self.name_of(x._value) if name is None else name

    def saw(self, value: Value) -> bool:
        """Whether it was computed while the tape was recording."""
        for span, epoch, _ in reversed(self.seen):
            if epoch == value.epoch and span.start <= value.position < span.end:
                return span.nodes[value.position - span.start][0].schema not in INPUTS
            if epoch + span.end <= value.id:
                break
        return False

    def ids_in(self, index: int) -> dict[int, int]:
        """The id of the Value at each position that one of the spans in `seen` mentions."""
        span, epoch, ids = self.seen[index]
        return {p: epoch + p for p in range(span.start, span.end)} | dict(zip(span.inputs, ids, strict=True))

    def gradient(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        cotangents: Seeds | None = None,
        release: bool = True,
    ) -> Sequence[Tensor]:
        self.log.sync()
        if not self.restarts and (release or len(self.segments) < 4):
            return super().gradient(targets, sources, cotangents, release)
        gradients: dict[int, Tensor] = {}
        wanted = [[self.source_name(x)] for x in sources]
        stepped = [index for index, x in enumerate(sources) if x._identity() in self.stepped]
        if stepped:
            # An optimiser's Variable means each of its Values where that was used, and not through the later steps.
            segments, names = self._reaching(targets, self.updates)
            for index in stepped:
                wanted[index] = self._versions(sources[index], names)
            gradients = self._summed(
                targets, sources, {i: wanted[i] for i in stepped if wanted[i]}, cotangents, segments
            )
        if rest := [index for index in range(len(sources)) if index not in gradients]:
            segments, names = self._reaching(targets, ())
            for index in rest:
                latest = self.stepped.get(sources[index]._identity())
                wanted[index] = self._versions(sources[index], names) if latest is None else [latest]
            gradients |= self._summed(targets, sources, {i: wanted[i] or [None] for i in rest}, cotangents, segments)
        if release:
            self.release()
        self.log.sync()  # the backward pass gets a segment of its own, which later gradients can leave out
        return [gradients[index] for index in range(len(sources))]

    def _segment_of(self, name: int) -> int:
        return bisect_right(self.firsts, name, key=lambda first: first[0]) - 1

    def _saved_by(self, segment: int) -> list[Value]:
        start = self.firsts[segment][1]
        return self.saved[start : start + len(self.segments[segment].analysis.saved)]

    def _reaching(self, targets: Sequence[Tensor], skipped: Collection[int]) -> tuple[list[int], set[int]]:
        """The indices of the segments that the targets depend on, and the names that those take from outside."""
        pending = [self.name_of(x._value) for x in targets]
        segments, names = set(), set()
        while pending:
            if (name := pending.pop()) is not None and name not in names:
                names.add(name)
                if name >= 0 and (index := self._segment_of(name)) not in skipped and index not in segments:
                    segments.add(index)
                    pending += self.segments[index].input_names
        return sorted(segments), names

    def _versions(self, x: Tensor, names: Collection[int]) -> list[Any]:
        first, identity = self.source_name(x), x._identity()
        later = sorted(name for name in names if self.restarts.get(name) == identity)
        return [first, *later] if first in names or identity not in self.stepped else later

    def _summed(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        wanted: dict[int, list[Any]],
        cotangents: Seeds | None,
        segments: list[int],
    ) -> dict[int, Tensor]:
        """For the index of each source, the sum of the gradients by some names, through these segments alone."""
        if not wanted:
            return {}
        saved = [x for i in segments for x in self._saved_by(i)]
        names = tuple([name for each in wanted.values() for name in each])
        types = tuple([sources[index].type for index, each in wanted.items() for _ in each])
        chosen = [self.segments[i] for i in segments]
        parts = iter(self._gradient(targets, names, types, cotangents, False, chosen, saved))
        return {index: reduce(add, islice(parts, len(names))) for index, names in wanted.items()}

    def check_activations(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Raise if the gradient by a tensor that was computed under the tape would miss one of its uses."""
        reached: set[int] | None = None
        for x in sources:
            if x._identity() in self.sources:
                continue
            name = self.name_of(x._value)
            is_updated = bool(x._origin) and (name is not None or self.name_of(Value.stand_in(x._origin)) is not None)
            op, output, siblings = self._producer(name)
            if not is_updated and op is None:
                continue
            if reached is None:
                reached = useful(named_equations(self.segments)[0], [self.name_of(y._value) for y in targets])
            if is_updated and name not in reached:
                raise GradientError(
                    f"a {x.type} source was updated in place, and the target does not depend on the value that it has "
                    "now. For the gradient by an earlier value, leave that tensor alone: write y = x + v, not x += v."
                )
            if op is not None and _feeds(op, output, [i for i, name in enumerate(siblings) if name in reached]):
                where = "ad.checkpoint" if op.schema is CHECKPOINT else "ad.scan" if op.schema is SCAN else "ad.cond"
                raise GradientError(
                    f"a {x.type} source is also used inside the {where} that computed it, where the tape cannot see "
                    f"it. Add zeros to it there and ask for the gradient by those, or do without {where}."
                )

    def _producer(self, name: int | None) -> tuple[Signature | None, int, Sequence[int]]:
        """If an op that holds graphs computed this name: the op, which result it is, and the names of all results."""
        if name is None or name < 0:
            return None, 0, ()
        analysis, _, offset = self.segments[self._segment_of(name)]
        nodes, start, position = analysis.span.nodes, analysis.span.start, name - offset
        if nodes[position - start][0].schema is IDENTITY and nodes[position - start][1] >= start:
            position = nodes[position - start][1]
        item, *operands = nodes[position - start]
        op = nodes[operands[0] - start][0] if operands and operands[0] >= start else item
        if not op.graphs or op.schema is CUSTOM_GRADIENT or item not in (op.items or ()):
            return None, 0, ()
        return op, item.attrs["index"], range(offset + operands[0] + 1, offset + operands[0] + 1 + len(op.outputs))


def _feeds(op: Signature, output: int, used: Sequence[int]) -> bool:
    """Whether, inside an op's graphs, one of its results goes into others that are used."""
    others = [index for index in used if index != output]
    carries = op.attrs["carries"] if op.schema is SCAN else 0
    if others and output >= carries:
        others += range(carries)

    def feeds(graph: Graph) -> bool:
        position = graph.outputs[output]
        is_passed_through = carries <= position < graph.arity
        return not is_passed_through and position in ancestors(graph.nodes, [graph.outputs[i] for i in others])

    return any(feeds(graph) for graph in op.graphs if len(graph.outputs) == len(op.outputs))
