"""A program runs on NumPy until compiling it would have paid off, and on XLA from then on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from backends import costs
from backends.binding import NUMPY, Bound
from backends.cancellation import scopes
from backends.devices import customs, fetch, groups, put, runtime
from backends.generating import function_of
from backends.numpy import QUIET, Plan, Undo
from backends.optimiser import optimised
from backends.partitioning import Partitioned, split_axis
from backends.rewrites import Simplifier
from backends.rolling import rolled
from backends.settings import settings, totals
from backends.splitting import Runner, Stage, Staged, by_place, reaches_apart, stages
from backends.xla import Executable
from tape import collector
from tape.cache import Cache, graph_cache, graph_weight
from tape.errors import Failure
from tape.graph import Graph, Node, needed
from tape.listeners import picker
from tape.ops.indexing import SCATTER, SLICE_UPDATE
from tape.schema import INPUTS
from tape.types import HOST

executables: Cache[Runner] = graph_cache()
_NUMPY_DATA = {np.ndarray, float, int, bool, np.float32, np.float64, np.int64, np.bool_}


class Program:
    """The work of one cut, and its history."""

    @collector.paused()
    def __init__(self, nodes: tuple[Node, ...], held: bytes, runs: int = 0) -> None:
        self.nodes = nodes
        # Positions in the log: of the graph's inputs, and of its outputs.
        self.sources = [position for position, node in enumerate(nodes) if len(node) == 1 and node[0].schema in INPUTS]
        simplifier = Simplifier([nodes[position] for position in self.sources])
        moved: list[Any] = [None] * len(nodes)
        for index, position in enumerate(self.sources):
            moved[position] = index
        self.results = [p for p in compress(range(len(nodes)), held) if moved[p] is None and nodes[p][0].items is None]
        # Dead nodes go first. A later twin would otherwise be merged into one, and be computed long before its use.
        for position in sorted(needed(nodes, self.results)):
            if moved[position] is None:
                moved[position] = simplifier.add((nodes[position][0], *map(moved.__getitem__, nodes[position][1:])))
        self.graph = simplifier.graph([moved[position] for position in self.results])
        self.idle = not self.results and not any(node[0].effect for node in simplifier.nodes)
        self.urgent = simplifier.urgent
        self.dead = [position for position in self.sources if not held[position]]
        self.remote = [(i, t.device) for i, t in enumerate(self.graph.output_types) if t.device != HOST]
        self.plan: Plan | None = None
        self.function: Bound | None = None
        self.apart = reaches_apart(self.graph)
        self.compiled: Runner | None = None
        self.refusal: Exception | None = None  # why XLA cannot compile it
        self.runs, self.tidy, self.pick = runs, False, picker(self.sources)
        self.review: float = 0  # the run at which to think again about compiling
        self.patience = math.inf  # how many runs it gets on NumPy

    def run(self, data: list[Any], undo: Undo) -> list[Any]:
        mode = settings.mode if runtime.usable else "numpy"
        self.runs += 1
        if self.apart:
            return self._run_by_place(data)
        if mode == "auto" and self.runs >= self.review:
            self._decide()
        if mode == "xla" or (mode == "auto" and self.runs > self.patience):
            if self.compiled is None and self.refusal is None:
                self._compile()
            if self.compiled is not None:
                inputs = list(self.pick(data))
                if Failure not in map(type, inputs):
                    totals.xla_runs += 1
                    if (results := self.compiled(inputs)) is not None:
                        return results
            elif mode == "xla":
                return [Failure(self.refusal)] * len(self.results)  # type: ignore[arg-type]
        elif mode == "numpy" and self.runs > 1 and not self.tidy:
            self._tidy()
        return self._run_on_numpy(data, undo)

    def _run_by_place(self, data: list[Any]) -> Any:
        if self.compiled is None:
            self._tidy()
            self.compiled = Staged(self.graph, by_place(self.graph), _in_its_place)
        return self.compiled(list(self.pick(data)))

    def _decide(self) -> None:
        """Optimise the graph and work out when to compile it, unless it has not yet lost enough time for that."""
        saving = costs.saving(self.graph)
        wait = math.ceil(costs.TIDY_NODE * len(self.graph.nodes) / saving) if saving > 0 else math.inf
        self.review = min(wait, costs.TIDY_RUNS)
        if self.urgent or self.runs >= self.review:
            self._tidy()
            self.review, self.patience = math.inf, self.runs_on_numpy()

    def runs_on_numpy(self) -> float:
        saving = costs.saving(self.graph)
        if self.urgent:  # `jit` does not wait, unless NumPy is the faster
            return 0 if saving > 0 or self.remote or costs.runs_inline(self.graph) else math.inf
        return costs.runs_on_numpy(self._price(), saving) if saving > 0 else math.inf

    def _price(self) -> float:
        """The time to compile those of its stages that are not compiled yet."""
        keys = {(stage.graph, stage.device) for stage in self._for_xla()[1]}
        return sum(costs.compilation(key[0]) for key in keys if executables.get(key) is None)

    @collector.paused()
    def _tidy(self) -> None:
        """Optimise the graph and drop its dead inputs, which is not worth the time for one that never comes back."""
        if self.tidy:
            return
        graph = optimised(self.graph.pruned())
        used = graph.used_inputs()
        graph, sources = graph.pruned(used), [self.sources[index] for index in used]
        written = {node[1] for node in graph.body if node[0].schema in (SLICE_UPDATE, SCATTER)}
        self.dead = list(set(self.dead).intersection(sources[p] for p in written if p < graph.arity))
        self.graph, self.sources, self.pick, self.plan, self.tidy = graph, sources, picker(sources), None, True

    def _for_xla(self) -> tuple[Graph, list[Stage]]:
        graph = rolled(self.graph)
        return graph, stages(graph)

    def _compile(self) -> None:
        self._tidy()
        try:
            staged = Staged(*self._for_xla(), _executable)
            self.compiled = staged if len(staged.stages) > 1 else staged.stages[0][0]
        except Exception as error:  # a user's kernel that JAX cannot trace
            self.refusal = error

    def _run_on_numpy(self, data: list[Any], undo: Undo) -> list[Any]:
        totals.numpy_runs += 1
        inputs = list(self.pick(data))
        if not _NUMPY_DATA.issuperset(map(type, inputs)):
            inputs = list(map(fetch, inputs))
        elif self.function is not None and not scopes:
            try:
                return QUIET.copy().run(self.function, *inputs)
            except Exception:  # light ops may run again, and the plan knows how to spoil only what depends on this
                pass
        if self.plan is None:
            with collector.paused():
                self.plan = Plan(self.graph)
        if self.runs == costs.GENERATING_RUNS and all(node[0].light for node in self.graph.nodes):
            self.function = function_of(self.graph, dict(self.plan.numbers))
        donated = self.dead and set(map(id, map(data.__getitem__, self.dead)))
        results = QUIET.copy().run(self.plan.run, inputs, donated, undo)
        for index, device in self.remote:
            results[index] = put(results[index], device, split_axis(self.graph, self.graph.outputs[index]))
        return results


def _executable(stage: Stage) -> Runner:
    executable = executables.get((stage.graph, stage.device))
    if executable is None:
        if stage.device in groups:
            executable = Partitioned(stage.graph, stage.device, _compiled)
        else:
            executable = _compiled(stage.graph, stage.device)
        executables.put((stage.graph, stage.device), executable, graph_weight(len(stage.graph.nodes)) + 400)
    return executable


def _compiled(graph: Graph, device: str, layouts: Sequence[Any] | None = None) -> Executable:
    executable = Executable(graph, device, layouts)
    totals.compilations += 1
    return executable


def _in_its_place(stage: Stage) -> Runner:
    """A stage of `by_place`, as a program of its own. NumPy takes over where an input is a Failure."""
    graph, outputs = stage.graph, set(stage.graph.outputs)
    program = Program(graph.nodes, bytes(p < graph.arity or p in outputs for p in range(len(graph.nodes))))
    program.apart = False
    if stage.device in groups:  # a group does not wait: NumPy would use one device
        program.review, program.patience = math.inf, 0
    order = picker(list(map({p: index for index, p in enumerate(program.results)}.__getitem__, graph.outputs)))

    def run(inputs: list[Any]) -> list[Any]:
        if stage.device in customs and Failure not in map(type, inputs):
            return customs[stage.device].run(graph, inputs)
        on_numpy = stage.device == NUMPY or stage.device in customs
        return list(order(program._run_on_numpy(inputs, []) if on_numpy else program.run(inputs, [])))

    return run
