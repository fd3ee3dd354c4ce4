"""A program runs on NumPy until compiling it would have paid off, and on XLA from then on."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from backends import costs
from backends.cancellation import scopes
from backends.devices import NoHostDevice, customs, fetch, groups, put, runtime
from backends.numpy.codegen import function_of
from backends.numpy.plan import QUIET, Plan, Undo
from backends.passes.algebra import optimised
from backends.passes.constant_folding import constant_bytes
from backends.passes.simplify import Simplifier
from backends.passes.stages import Runner, Stage, Staged, by_place, last_device, reaches_apart
from backends.registry import NUMPY, Bound
from backends.settings import settings, totals
from backends.unchecked import verified
from backends.xla.compilation import CompileError, DeviceRunner, XlaGraph
from backends.xla.donation import is_shared
from backends.xla.lowering import UntraceableKernel
from backends.xla.sharded import split_axis
from tape import collector
from tape.errors import Failure
from tape.ir.graph import Node, needed
from tape.ir.schema import INPUTS
from tape.ir.types import HOST
from tape.ops.indexing import SCATTER, SLICE_UPDATE
from tape.recorder.flushing import Store
from tape.recorder.listeners import picker

_NUMPY_DATA = {np.ndarray, float, int, bool, np.float32, np.float64, np.int64, np.bool_}


class State(IntEnum):
    """How far a program has come. It only moves down this list, to one of the last three."""

    RECORDED = 0  # its graph is as it was recorded, and `due` is the run at which to think about optimising it
    OPTIMISED = 1
    SCHEDULED = 2  # from here on, `due` is the first run that "auto" mode gives to XLA
    COMPILED = 3  # `compiled` runs it
    REFUSED = 4  # `refusal` says why XLA cannot
    SPLIT = 5  # it reaches a group or a custom device, and `compiled` runs a program for each place


RECORDED, OPTIMISED, SCHEDULED, COMPILED, REFUSED, SPLIT = State  # a global is faster to read than a member


class Program:
    """The work of one flush, and its history.

    Args:
        grow: told of the bytes that it comes to keep alive, besides its nodes.
        whole: it is the part of another program for one place, and is not split again.
    """

    @collector.paused()
    def __init__(
        self, nodes: tuple[Node, ...], held: bytes, grow: Callable[[int], None], runs: int = 0, whole: bool = False
    ) -> None:
        self.nodes, self.grow, self.runs = nodes, grow, runs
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
        self.urgent, self.splits = simplifier.urgent, not whole and reaches_apart(self.graph)
        self.pick = picker(self.sources)
        self.dead = [position for position in self.sources if not held[position]]
        self.remote = [(i, t.device) for i, t in enumerate(self.graph.output_types) if t.device != HOST]
        self.state, self.due = RECORDED, 0.0
        self.plan: Plan | None = None
        self.function: Bound | None = None
        self.for_xla: XlaGraph | None = None  # kept from pricing it until it is compiled
        self.compiled: Runner | None = None
        self.refusal: Exception | None = None

    def run(self, data: list[Any], undo: Undo, store: Store | None = None) -> list[Any] | None:
        """The results, or None if they have gone to `store`."""
        mode = settings.mode if runtime.usable else "numpy"
        self.runs += 1
        if self.state < SCHEDULED:
            self._review(mode)
        if self.state is SPLIT or (self.runs >= self.due if mode == "auto" else mode == "xla"):
            try:
                return self._run_on_xla(data, undo, store)
            except (CompileError, NoHostDevice, UntraceableKernel) as error:
                return self._run_refused(error, mode, data, store)
        return self._run_on_numpy(data, undo)

    # From one state to the next

    def _review(self, mode: str) -> None:
        """Optimise the graph and work out when to compile it, unless it has not yet lost enough time for that."""
        if self.splits:
            self._optimise()
            self.compiled = Staged(self.graph, by_place(self.graph), partial(_in_its_place, self.grow))
            self.due, self.state = math.inf, SPLIT
            return
        if mode == "numpy":
            if self.runs > 1:
                self._optimise()
            return
        if mode == "auto" and self.state is RECORDED and not self.urgent:
            if self.runs < self.due:
                return
            saving = costs.saving(self.graph)
            wait = math.ceil(costs.TIDY_NODE * len(self.graph.nodes) / saving) if saving > 0 else math.inf
            if self.runs < (due := min(wait, costs.TIDY_RUNS)):
                self.due = due
                return
        self._optimise()
        self.due, self.state = self.runs_on_numpy() + 1, SCHEDULED

    @collector.paused()
    def _optimise(self) -> None:
        """This also drops the dead inputs. It is not worth the time for a graph that never comes back."""
        if self.state is not RECORDED:
            return
        graph = optimised(self.graph.pruned())
        used = graph.used_inputs()
        graph, sources = graph.pruned(used), [self.sources[index] for index in used]
        self.grow(constant_bytes(graph))
        written = {node[1] for node in graph.body if node[0].schema in (SLICE_UPDATE, SCATTER)}
        reusable = [p for i, p in enumerate(sources) if i in written or graph.nodes[i][0].type.device != HOST]
        self.dead = list(set(self.dead).intersection(reusable))
        self.graph, self.sources, self.pick, self.plan, self.state = graph, sources, picker(sources), None, OPTIMISED

    def runs_on_numpy(self) -> float:
        """How many runs it gets in "auto" mode before it is compiled."""
        if self.state >= SCHEDULED:
            return self.due - 1
        saving = costs.saving(self.graph)
        if self.urgent:  # `jit` does not wait, unless NumPy is the faster
            return 0 if saving > 0 or self.remote or costs.runs_inline(self.graph) else math.inf
        return costs.runs_on_numpy(self._for_xla().price(), saving) if saving > 0 else math.inf

    def _for_xla(self) -> XlaGraph:
        dead = set(self.dead)
        found = self.for_xla or XlaGraph(self.graph, [i for i, p in enumerate(self.sources) if p in dead])
        self.for_xla = None if self.state is RECORDED else found
        return found

    def _compile(self) -> None:
        for_xla = self._for_xla()
        compiled = for_xla.compile()
        self.grow(for_xla.nbytes())
        self.compiled, self.for_xla, self.state = compiled, None, COMPILED

    # Running

    def _run_on_xla(self, data: list[Any], undo: Undo, store: Store | None) -> list[Any] | None:
        if self.state is not COMPILED:
            if self.state is SPLIT:
                return self.compiled(list(self.pick(data)))  # type: ignore[misc]
            if self.state is REFUSED:
                raise copy.copy(self.refusal)  # type: ignore[misc]
            self._compile()
        compiled: Any = self.compiled
        if type(compiled) is DeviceRunner and compiled.donated:
            shared = [index for index in compiled.donated if is_shared(data, self.sources[index])]
            if Failure not in map(type, inputs := list(self.pick(data))):
                totals.xla_runs += 1
                destroyed = [self.sources[index] for index in compiled.donated]
                if compiled.in_place(inputs, shared, partial(self._hand_over, store, destroyed)):
                    return None
        elif Failure not in map(type, inputs := list(self.pick(data))):
            totals.xla_runs += 1
            if (results := compiled(inputs)) is not None:
                return results
        return self._run_on_numpy(data, undo)

    def _run_refused(self, error: Exception, mode: str, data: list[Any], store: Store | None) -> list[Any]:
        """XLA cannot compile the graph. NumPy computes the results even where this raises, so that none is lost."""
        first = self.refusal is None
        self.refusal = copy.copy(error)  # without the traceback, whose frames hold this run's data
        if self.state is not SPLIT:
            self.for_xla, self.state = None, REFUSED
        if mode == "xla" and type(error) is not NoHostDevice:
            return [Failure(error)] * len(self.results)
        if type(error) is CompileError and (self.state is SPLIT or last_device(self.graph) != HOST):
            if store is not None:
                temporaries = {p for p, node in enumerate(self.nodes) if node[0].schema not in INPUTS}
                self._hand_over(store, list(temporaries.difference(self.results)), self._run_on_numpy(data, None))
            raise error
        self.due = math.inf
        if first and type(error) is not UntraceableKernel:
            warnings.warn(f"{error}\nThe program stays on NumPy, which may be slower.", RuntimeWarning, stacklevel=1)
        return self._run_on_numpy(data, None)

    def _hand_over(self, store: Any, spent: list[int], results: list[Any]) -> None:
        """The log may be flushed again before it is reset, and must not then read or run the nodes that are spent."""
        store([*self.results, *spent], [*results, *[None] * len(spent)])

    def _run_on_numpy(self, data: list[Any], undo: Undo | None) -> list[Any]:
        """With `undo`, it may write into the inputs that are dead."""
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
        donated = set(map(id, map(data.__getitem__, self.dead))) if self.dead and undo is not None else ()
        results = QUIET.copy().run(self.plan.run, inputs, donated, undo)
        for index, device in self.remote:
            results[index] = put(results[index], device, split_axis(self.graph, self.graph.outputs[index]))
        return results


def _in_its_place(grow: Callable[[int], None], stage: Stage) -> Runner:
    """A stage of `by_place`, as a program of its own. NumPy takes over where an input is a Failure."""
    graph, outputs = stage.graph, set(stage.graph.outputs)
    held = bytes(p < graph.arity or p in outputs for p in range(len(graph.nodes)))
    program = Program(graph.nodes, held, grow, whole=True)
    if stage.device in groups:  # a group does not wait: NumPy would use one device
        program._optimise()
        program.state = SCHEDULED
    order = picker(list(map({p: index for index, p in enumerate(program.results)}.__getitem__, graph.outputs)))

    def run(inputs: list[Any]) -> list[Any]:
        if stage.device in customs and Failure not in map(type, inputs := list(map(verified, inputs))):
            return customs[stage.device].run(graph, inputs)
        on_numpy = stage.device == NUMPY or stage.device in customs
        return list(order(program._run_on_numpy(inputs, None) if on_numpy else program.run(inputs, [])))

    return run
