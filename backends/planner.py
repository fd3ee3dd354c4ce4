"""The planner: it runs each cut on NumPy until compiling it would have paid off, and on XLA from then on."""

from __future__ import annotations

import gc
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from backends import costs
from backends.binding import NUMPY
from backends.cancellation import check, checked, scopes
from backends.devices import customs, fetch, groups, put, runtime
from backends.immediate import run_immediately
from backends.numpy import QUIET, Plan, Undo
from backends.optimiser import optimised
from backends.partitioning import Partitioned, split_axis
from backends.rewrites import Simplifier
from backends.rolling import rolled
from backends.splitting import Runner, Stage, Staged, by_place, reaches_apart, stages
from backends.xla import Executable
from tape.cache import Cache, Sights, graph_cache, graph_weight
from tape.cuts import Cut
from tape.errors import Failure
from tape.graph import Graph, Node, needed
from tape.listeners import picker
from tape.ops.indexing import SCATTER, SLICE_UPDATE
from tape.schema import INPUTS, input_node
from tape.types import HOST, OPAQUE

MODES = ("auto", "numpy", "xla")


def checked_mode(mode: str, source: str) -> str:
    if mode not in MODES:
        raise ValueError(f"{source} must be 'auto', 'numpy' or 'xla', not {mode!r}")
    return mode


class _Settings(threading.local):
    mode = checked_mode(os.environ.get("AUTODIFF_EXECUTION") or "auto", "AUTODIFF_EXECUTION")

    witness: Callable[[tuple[Node, ...], Program | None], None] | None = None  # told of each run, for `explain`


class _Totals:
    numpy_runs = xla_runs = compilations = 0


settings, totals = _Settings(), _Totals()
programs: Cache[Program] = graph_cache()
executables: Cache[Runner] = graph_cache()
_sights = Sights()
_signature, _light, _nbytes = itemgetter(0), attrgetter("light"), attrgetter("nbytes")
_NUMPY_DATA = {np.ndarray, float, int, np.float32, np.float64}


def execute(cut: Cut, data: list[Any], undo: Undo) -> tuple[Sequence[int], Sequence[Any]]:
    """Run a cut: the positions of the pending nodes that are held, and their data."""
    program = programs.get(cut)
    if program is None:
        nodes = _nodes_of(cut)
        results: list[Any] = []
        if _is_passing(cut, nodes) and hurry(nodes, data, results):
            kept = [p for p in compress(range(len(nodes)), cut.held) if nodes[p][0].schema not in INPUTS]
            return kept, list(map(results.__getitem__, kept))
        with _collector_paused():
            program = Program(nodes, cut.held)
        programs.put(cut, program, graph_weight(len(nodes) + len(program.graph.nodes)))
    if program.idle:
        return (), ()
    if scopes:
        check()
    if settings.witness is not None:
        settings.witness(program.nodes, program)
    return program.results, program.run(data, undo)


def _nodes_of(cut: Cut) -> tuple[Node, ...]:
    """A cut's nodes, with an input in place of each op that has run already."""
    nodes = tuple(chain.from_iterable(cut.parts))
    if cut.pending is None:
        return nodes
    return tuple(
        [
            node if waits or len(node) == 1 else input_node(node[0].type if node[0].items is None else OPAQUE)
            for node, waits in zip(nodes, cut.pending, strict=True)
        ]
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many tuples and no cycles. Collecting as it goes would triple its time on a long graph."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_passing(cut: Cut, nodes: tuple[Node, ...]) -> bool:
    """Whether a cut is light, and has not yet come often enough to be worth planning."""
    signatures = list(map(_signature, nodes))
    if not all(map(_light, signatures)) or sum(map(_nbytes, signatures)) > costs.UNPLANNED_BYTES:
        return False
    return _sights.count(cut) <= costs.UNPLANNED_RUNS


def hurry(nodes: Sequence[Node], data: Iterable[Any], results: list[Any]) -> bool:
    """Run light nodes with no plan. It declines if one fails: a plan knows how to spoil only what depends on it."""
    if settings.mode == "xla" and runtime.usable:
        return False
    try:
        QUIET.copy().run(run_immediately, checked(nodes) if scopes else nodes, data, results)
    except Exception:
        return False
    totals.numpy_runs += 1
    if settings.witness is not None:
        settings.witness(tuple(nodes), None)
    return True


class Program:
    """The work of one cut, and its history."""

    def __init__(self, nodes: tuple[Node, ...], held: bytes) -> None:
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
        self.urgent, self.due = simplifier.urgent, False
        self.dead = [position for position in self.sources if not held[position]]
        self.remote = [(i, t.device) for i, t in enumerate(self.graph.output_types) if t.device != HOST]
        self.plan: Plan | None = None
        self.apart = reaches_apart(self.graph)
        self.compiled: Runner | None = None
        self.refusal: Exception | None = None  # why XLA cannot compile it
        self.runs, self.tidy, self.pick = 0, False, picker(self.sources)
        self.lost = self.saving = 0.0
        self.price: float | None = None

    def run(self, data: list[Any], undo: Undo) -> list[Any]:
        mode = settings.mode if runtime.usable else "numpy"
        self.runs += 1
        if self.apart:
            return self._run_by_place(data)
        if mode == "auto" and not self.due:
            self.due = self._is_due()
        if mode == "xla" or (mode == "auto" and self.due):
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
        elif mode == "numpy" and self.runs == 2:
            self._tidy()
        return self._run_on_numpy(data, undo)

    def _run_by_place(self, data: list[Any]) -> Any:
        if self.compiled is None:
            self._tidy()
            self.compiled = Staged(self.graph, by_place(self.graph), _in_its_place)
        return self.compiled(list(self.pick(data)))

    def _is_due(self) -> bool:
        """Whether the time lost on NumPy, this run included, has reached the price of compiling."""
        if self.price is None:
            self.saving = self.saving or costs.saving(self.graph)
            is_heavy = self.lost + self.saving >= costs.TIDY_NODE * len(self.graph.nodes)
            if is_heavy or self.urgent or self.runs >= costs.TIDY_RUNS:
                self._tidy()
                self.saving = costs.saving(self.graph)
                if self.urgent and (self.remote or not costs.is_awkward(self.graph)):
                    return True  # `jit` does not wait, unless NumPy is the faster
                self.price = _price(self.graph) if self.saving > 0 and not self.urgent else math.inf
        self.lost += self.saving
        return self.price is not None and self.lost >= self.price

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

    def _compile(self) -> None:
        self._tidy()
        try:
            graph = rolled(self.graph)
            staged = Staged(graph, stages(graph), _executable)
            self.compiled = staged if len(staged.stages) > 1 else staged.stages[0][0]
        except Exception as error:  # a user's kernel that JAX cannot trace
            self.refusal = error

    def _run_on_numpy(self, data: list[Any], undo: Undo) -> list[Any]:
        totals.numpy_runs += 1
        if self.plan is None:
            with _collector_paused():
                self.plan = Plan(self.graph)
        inputs = list(self.pick(data))
        if not _NUMPY_DATA.issuperset(map(type, inputs)):
            inputs = list(map(fetch, inputs))
        donated = self.dead and set(map(id, map(data.__getitem__, self.dead)))
        results = QUIET.copy().run(self.plan.run, inputs, donated, undo)
        for index, device in self.remote:
            results[index] = put(results[index], device, split_axis(self.graph, self.graph.outputs[index]))
        return results


def _price(graph: Graph) -> float:
    """The estimated time to compile those of a graph's stages that are not compiled yet."""
    keys = {(stage.graph, stage.device) for stage in stages(graph)}
    return sum(costs.compilation(key[0]) for key in keys if executables.get(key) is None)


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
    program.apart, program.due = False, stage.device in groups  # a group does not wait: NumPy would use one device
    order = picker(list(map({p: index for index, p in enumerate(program.results)}.__getitem__, graph.outputs)))

    def run(inputs: list[Any]) -> list[Any]:
        if stage.device in customs and Failure not in map(type, inputs):
            return customs[stage.device].run(graph, inputs)
        on_numpy = stage.device == NUMPY or stage.device in customs
        return list(order(program._run_on_numpy(inputs, []) if on_numpy else program.run(inputs, [])))

    return run
