"""What a backward pass sweeps over: a tape's equations under the tape's names, and blocks of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from gradients.flat_points import classify
from gradients.reverse.active_span import ActiveSpan
from tape.ir.types import Type
from tape.sweep import PLAIN, Equation, Name, Wanted, varied

Active = Sequence[tuple[Equation, Wanted]]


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


class Block:
    """A run of equations with built-in rules, between two that have a user's. The sweep takes it for one op.

    Users' rules run on every call, so a pass that has one cannot be a graph. Its blocks can.
    """

    __slots__ = ("active", "traced")

    def __init__(self, active: Active) -> None:
        self.active = active
        self.traced: dict[Wanted, Any] = {}  # by which of its results have a cotangent, and which of those a mask


class Schedule:
    """The equations of a request that depend on its sources.

    Attributes:
        saved, sources, targets: their names.
        sweeps: how often it has been used.
    """

    def __init__(self, request: GradientRequest, level: int) -> None:
        segments, targets, sources, _ = request
        positions: dict[Any, int] = {}  # of the sources, if the equations can go by position and need no renaming
        if len(segments) == 1 and not segments[0].offset and level == PLAIN:
            inputs = segments[0].renamed_inputs()
            positions = dict(zip(inputs.values(), inputs, strict=True))
            if len(positions) < len(inputs) or not positions.keys() <= set(sources):
                positions = {}
        self.sources = [positions.get(name, name) for name in sources]
        self.targets = [positions.get(target.name, target.name) for target in targets]
        self.active: Active
        self.saved: Sequence[int]
        if positions:
            self.active, self.saved = segments[0].analysis.active, segments[0].analysis.saved
        else:
            equations, self.saved = named_equations(segments)
            self.active = varied(equations, self.sources, level)
        self.sweeps = 0
        self._flat_points: dict[int, dict[Name, int]] = {}

    def flat_points(self, outside: int) -> dict[Name, int]:
        if outside not in self._flat_points:
            self._flat_points[outside] = classify(self.active, outside)
        return self._flat_points[outside]

    @cached_property
    def in_blocks(self) -> Active:
        """`active`, with a Block for each run of built-in rules. What makes a source stays outside, to be seen."""
        sources, found = set(self.sources), list[tuple[Equation, Wanted]]()
        uses = Counter([*self.targets, *[name for (_, inputs, _), _ in self.active for name in inputs]])
        for is_pure, group in groupby(self.active, lambda item: item[0][0].pure and sources.isdisjoint(item[0][2])):
            run = list(group)
            if not is_pure:
                found += run
                continue
            inside = Counter([name for (_, inputs, _), _ in run for name in inputs])
            made = dict.fromkeys([name for (_, _, outputs), _ in run for name in outputs])
            wants = {
                n: level for (_, inputs, _), wanted in run for n, level in zip(inputs, wanted, strict=True) if level
            }
            inputs = [name for name in wants if name not in made]
            outputs = [name for name in made if uses[name] > inside[name]]
            found.append(((Block(run), inputs, outputs), tuple(map(wants.__getitem__, inputs))))
        return found
