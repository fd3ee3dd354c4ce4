"""Running a graph that has been split into stages."""

from collections.abc import Callable, Sequence
from typing import Any

from backends.cancellation import checked
from backends.passes.stages import Stage
from tape.ir.graph import Graph

Runner = Callable[[list[Any]], list[Any] | None]  # from inputs to outputs, or to None if a check has failed
Fallback = Callable[[Stage, list[Any], Exception], list[Any]]


class Pipeline:
    """A graph as stages that run in turn. Calling it gives the outputs, or None if a stage does."""

    def __init__(self, graph: Graph, stages: Sequence[Stage], prepare: Callable[[Stage], Runner]) -> None:
        self.outputs = graph.outputs
        last_stage = {position: index for index, stage in enumerate(stages) for position in stage.inputs}
        self.runners = [prepare(stage) for stage in stages]
        self.stages = stages
        self.dying = [
            {p for p in stage.inputs if last_stage[p] == index} - set(graph.outputs)
            for index, stage in enumerate(stages)
        ]

    def __call__(self, inputs: list[Any], fallback: Fallback | None = None) -> list[Any] | None:
        """A run cannot be repeated once it has donated an input. If a later stage raises, `fallback` computes it."""
        values, committed = dict(enumerate(inputs)), False
        steps = zip(self.runners, self.stages, self.dying, strict=True)
        for run, stage, dying in steps if fallback else checked(steps):
            operands = [values[position] for position in stage.inputs]
            try:
                results = run(operands)
            except Exception as error:
                if fallback is None or not committed:
                    raise
                results = fallback(stage, operands, error)
            if results is None:
                return None
            committed |= bool(stage.donated)
            values.update(zip(stage.outputs, results, strict=True))
            for position in dying:
                del values[position]
        return [values[position] for position in self.outputs]
