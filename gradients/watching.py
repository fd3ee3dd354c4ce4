"""The tape behind `GradientTape`, which is told of its sources as it goes and remembers what it saw."""

from collections.abc import Sequence
from typing import Any

from gradients.reverse import Tape
from tape.listeners import Stretch
from tape.log import thread
from tape.schema import INPUTS
from tape.tensor import Tensor
from tape.values import Value


class WatchingTape(Tape):
    """Follows the tensors that it is asked to watch and, if `watch_variables`, every trainable Variable."""

    def __init__(self, watch_variables: bool = True) -> None:
        super().__init__()
        self.watch_variables = watch_variables
        self.log = thread.log
        self.sources: dict[int, int] = {}  # a handle's identity, to the name of its first followed Value
        self.restarts: dict[int, list[int]] = {}  # and of each Value that it was given out of the tape's sight
        self.watched: dict[int, Any] = {}  # the id of each first Value, to its Variable's name, for showing
        self.variables: list[Tensor] = []
        self.seen: list[tuple[Stretch, int, list[int]]] = []  # with the epoch, and the ids of the inputs
        self.numbers: list[Any] = []  # the bare numbers of those stretches, for showing the tape
        self.late: dict[int, tuple[int, int]] = {}  # for a late source: its id, and how many stretches preceded

    def watch(self, x: Tensor) -> None:
        self.log.sync()
        value = x._value
        if value.type.inexact:
            if self.seen and self.name_of(value) is None:
                self.late.setdefault(x._identity(), (value.id, len(self.seen)))
            self._follow(x, value)

    def _follow(self, x: Tensor, value: Value) -> None:
        id_, name = value.epoch + value.position, self.name_of(value)
        is_new = name is None
        if name is None:
            name = self.names[id_] = -1 - len(self.names)
        if (identity := x._origin or x._value.id) in self.sources:
            if is_new and not self.saw(value):
                self.restarts.setdefault(identity, []).append(name)
        else:
            self.sources[identity] = name
            self.watched[id_] = None if type(x) is Tensor else x.name
            if value.owner is not None:
                self.variables.append(x)

    def absorb(self, stretch: Stretch, values: list[Value], epoch: int) -> None:
        ids = []
        for value in stretch.pick_inputs(values):
            ids.append(value.epoch + value.position)
            if value.owner is not None and self.watch_variables and (variable := value.owner()) is not None:
                self._follow(variable, value)
        self.seen.append((stretch, epoch, ids))
        if stretch.numbers:
            self.numbers += [values[position].data for position in stretch.numbers]
        super().absorb(stretch, values, epoch)

    def follows(self, value: Value) -> bool:
        return self.name_of(value) is not None or (self.watch_variables and value.owner is not None)

    def source_name(self, x: Tensor) -> int | None:
        name = self.sources.get(x._origin or x._value.id)
        if name is None and x._origin:  # an intermediate result, which has since been updated in place
            name = self.name_of(Value.stand_in(x._origin))
        return self.name_of(x._value) if name is None else name

    def saw(self, value: Value) -> bool:
        """Whether it was computed while the tape was recording."""
        for stretch, epoch, _ in reversed(self.seen):
            if epoch == value.epoch and stretch.start <= value.position < stretch.end:
                return stretch.nodes[value.position - stretch.start][0].schema not in INPUTS
        return False

    def used_before_watching(self) -> set[int]:
        """The identities of the sources that a differentiable op had used before they were watched."""
        waiting = {id_: (identity, count) for identity, (id_, count) in self.late.items()}
        found = set()
        for index, (stretch, *_) in enumerate(self.seen[: max([count for _, count in waiting.values()], default=0)]):
            ids = self.ids_in(index)
            for id_ in {ids[p] for node in stretch.nodes if node[0].differentiable for p in node[1:]} & waiting.keys():
                if index < waiting[id_][1]:
                    found.add(waiting[id_][0])
        return found

    def ids_in(self, index: int) -> dict[int, int]:
        """The id of the Value at each position that one of the stretches in `seen` mentions."""
        stretch, epoch, ids = self.seen[index]
        return {p: epoch + p for p in range(stretch.start, stretch.end)} | dict(zip(stretch.inputs, ids, strict=True))

    def gradient(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        cotangents: Sequence[Tensor | None] | None = None,
        release: bool = True,
    ) -> Sequence[Tensor]:
        self.log.sync()
        if not self.restarts:
            return super().gradient(targets, sources, cotangents, release)
        later = [(index, name) for index, x in enumerate(sources) for name in self.restarts.get(x._identity(), ())]
        named = [(self.source_name(x), x.type) for x in sources] + [(name, sources[i].type) for i, name in later]
        gradients = list(self._gradient(targets, named, cotangents, release))
        for index, _ in reversed(later):
            gradients[index] = gradients[index] + gradients.pop()
        return gradients
