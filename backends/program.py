"""A program runs on NumPy until compiling it would have paid off, and on XLA from then on."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from backends import costs
from backends.cancellation import scopes
from backends.constants import constant_bytes
from backends.devices import NoHostDevice, customs, fetch, groups, put, runtime
from backends.devices.unchecked import verified
from backends.numpy.codegen import generate_function, suits_codegen
from backends.numpy.plan import QUIET, Plan, Undo
from backends.passes.stages import Stage, has_isolated_device, isolated_stages, last_device
from backends.registry import NUMPY, Bound
from backends.settings import settings, totals
from backends.work import Work, optimised_work, speculative_work, work_of
from backends.xla.compilation import CompileError, DeviceRunner, XlaGraph
from backends.xla.donation import is_shared
from backends.xla.lowering import UntraceableKernel
from backends.xla.pipeline import Pipeline, Runner
from backends.xla.sharded import split_axis
from tape import collector
from tape.errors import Failure
from tape.ir.graph import Node
from tape.ir.schema import INPUTS
from tape.ir.types import HOST
from tape.recorder.listeners import picker
from tape.recorder.pending import Store

_NUMPY_DATA = {np.ndarray, float, int, bool, np.float32, np.float64, np.int64, np.bool_}
_REFUSALS = CompileError, NoHostDevice, UntraceableKernel


class State(IntEnum):
    """How far a program has come. It only moves down this list, and ends at one of the last three."""

    RECORDED = 0  # its graph is as it was recorded, and `due` is the run at which to consider optimising it
    OPTIMISED = 1  # `due` is the run at which to consider compiling it
    SCHEDULED = 2  # from here on, `due` is the first run that "auto" mode gives to XLA
    COMPILED = 3  # `compiled` runs it
    REFUSED = 4  # `refusal` says why XLA cannot
    EMPTY = 5  # it has no results and no effects, and is never run


RECORDED, OPTIMISED, SCHEDULED, COMPILED, REFUSED, EMPTY = State  # a global is faster to read than a member


@collector.paused()
def program_for(nodes: tuple[Node, ...], held: bytes, grow: Callable[[int], None], runs: int) -> Program:
    """The program that computes those of a flush's nodes that are held."""
    work, speculates = speculative_work(nodes, held)
    if speculates:
        return SpeculativeProgram(work, grow, runs, partial(work_of, nodes, held))
    return (SplitProgram if has_isolated_device(work.graph) else Program)(work, grow, runs)


class Program:
    """The work of one flush, with how often it has run and what has been prepared for running it.

    Args:
        grow: called with the number of bytes, whenever the program comes to keep more alive than its nodes.
        runs: how often the work has already run without a program.
    """

    def __init__(self, work: Work, grow: Callable[[int], None], runs: int = 0) -> None:
        self.nodes, self.graph, self.sources, self.results, self.dead, self.jitted = work
        self.grow, self.runs, self.pick = grow, runs, picker(work.sources)
        self.remote = [(i, t.device) for i, t in enumerate(self.graph.output_types) if t.device != HOST]
        self.state, self.due = RECORDED if self.results or self.graph.has_effect() else EMPTY, 0.0
        self.plan: Plan | None = None
        self.function: Bound | None = None  # generated from the plan
        self.for_xla: XlaGraph | None = None  # kept from estimating its compile time until it is compiled
        self.compiled: Runner | None = None
        self.refusal: Exception | None = None

    def run(self, data: list[Any], undo: Undo, store: Store | None = None) -> list[Any] | None:
        """The results, or None if they have gone to `store`. `data` has an entry for each of `nodes`."""
        mode = settings.mode if runtime.usable else "numpy"
        self.runs += 1
        if self.state < SCHEDULED:
            self._review(mode)
        if self.runs >= self.due if mode == "auto" else mode == "xla":
            try:
                return self._run_on_xla(data, undo, store)
            except _REFUSALS as error:
                return self._run_refused(error, mode, data, store)
        return self._run_on_numpy(data, undo)

    # From one state to the next

    def _review(self, mode: str) -> None:
        """Optimise the graph and decide when to compile it, once the time lost on NumPy would have paid for that."""
        if mode == "numpy":
            if self.runs > 1:
                self._optimise()
            return
        if mode == "auto" and not self.jitted:
            if self.runs < self.due:
                return
            if self.state is RECORDED:
                saving = costs.saving(self.graph)
                wait = math.ceil(costs.OPTIMISE_NODE * len(self.graph.nodes) / saving) if saving > 0 else math.inf
                if self.runs < (due := min(wait, costs.OPTIMISE_RUNS)):
                    self.due = due
                    return
                self._optimise()
                # Estimating the compile time takes as long as several runs. It can wait until the least would pay.
                due = costs.runs_on_numpy(costs.COMPILE, costs.saving(self.graph), bool(self.remote))
                if self.runs <= due < math.inf:
                    self.due = due + 1
                    return
        self._optimise()
        self.due, self.state = self.runs_on_numpy() + 1, SCHEDULED

    @collector.paused()
    def _optimise(self) -> None:
        """Run the passes, and drop the unused inputs. That is not worth the time for a graph that never comes back."""
        if self.state is not RECORDED:
            return
        work = optimised_work(Work(self.nodes, self.graph, self.sources, self.results, self.dead, self.jitted))
        self.grow(constant_bytes(work.graph))
        self.graph, self.sources, self.dead, self.pick = work.graph, work.sources, work.dead, picker(work.sources)
        self.plan, self.state = None, OPTIMISED

    def runs_on_numpy(self) -> float:
        """How many runs it gets in "auto" mode before it is compiled."""
        if self.state >= SCHEDULED:
            return self.due - 1
        saving = costs.saving(self.graph)
        if saving <= 0 and not (self.jitted and (self.remote or costs.runs_inline(self.graph))):
            return math.inf
        cost = self._for_xla().compile_time()
        if self.jitted and cost <= max(costs.JIT_WAIT, costs.JIT_RUNS * saving):
            return 0
        return costs.runs_on_numpy(cost, saving, bool(self.remote))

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
        if for_xla.excess_traffic() > max(costs.saving(self.graph), costs.XLA_CALL):
            self.due = math.inf  # XLA has made a program that is slower than NumPy, and only "xla" mode will run it

    # Running

    def _run_on_xla(self, data: list[Any], undo: Undo, store: Store | None) -> list[Any] | None:
        if self.state is not COMPILED:
            if self.state is REFUSED:
                raise copy.copy(self.refusal)  # type: ignore[misc]
            self._compile()
        compiled: Any = self.compiled
        if type(compiled) is DeviceRunner and compiled.donated:
            shared = [index for index in compiled.donated if is_shared(data, self.sources[index])]
            if Failure not in map(type, inputs := list(self.pick(data))):
                totals.xla_runs += 1
                destroyed = [self.sources[index] for index in compiled.donated]
                if compiled.in_place(inputs, shared, partial(self._store_results, store, destroyed)):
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
        self.for_xla, self.state = None, REFUSED
        if mode == "xla" and type(error) is not NoHostDevice:
            return [Failure(error)] * len(self.results)
        if type(error) is CompileError and last_device(self.graph) != HOST:
            if store is not None:
                temporaries = {p for p, node in enumerate(self.nodes) if node[0].schema not in INPUTS}
                self._store_results(store, list(temporaries.difference(self.results)), self._run_on_numpy(data, None))
            raise error
        self.due = math.inf
        if first and type(error) is not UntraceableKernel:
            warnings.warn(f"{error}\nThe program stays on NumPy, which may be slower.", RuntimeWarning, stacklevel=1)
        return self._run_on_numpy(data, None)

    def _store_results(self, store: Any, spent: list[int], results: list[Any]) -> None:
        """Also clear the `spent` nodes: a log that is flushed again before it is reset must not read or run them."""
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
            except Exception:  # light ops may run again, and the plan goes on with what does not depend on the failure
                pass
        if self.plan is None:
            with collector.paused():
                self.plan = Plan(self.graph)
        if self.runs == costs.CODEGEN_RUNS and suits_codegen(self.graph):
            self.function = generate_function(self.graph, dict(self.plan.converters))
        donated = set(map(id, map(data.__getitem__, self.dead))) if self.dead and undo is not None else ()
        results = QUIET.copy().run(self.plan.run, inputs, donated, undo)
        for index, device in self.remote:
            results[index] = put(results[index], device, split_axis(self.graph, self.graph.outputs[index]))
        return results


class SpeculativeProgram(Program):
    """A program that leaves out the masks of its derivatives until one is not finite, and has them from then on."""

    def __init__(self, work: Work, grow: Callable[[int], None], runs: int, careful: Callable[[], Work]) -> None:
        super().__init__(work, grow, runs)
        self.careful: Callable[[], Work] | None = careful

    def run(self, data: list[Any], undo: Undo, store: Store | None = None) -> list[Any] | None:
        results = Program.run(self, data, undo, store)
        if self.careful is None or results is None or Failure not in map(type, results):
            return results
        while undo:
            undo.pop()()
        Program.__init__(self, self.careful(), self.grow, self.runs - 1)
        self.careful = None
        return Program.run(self, data, undo, store)


class SplitProgram(Program):
    """A program that reaches a group of devices or a custom one. Each of its stages is a program of its own."""

    def run(self, data: list[Any], undo: Undo, store: Store | None = None) -> list[Any] | None:
        self.runs += 1
        if self.compiled is None:
            self._optimise()
            self.compiled = Pipeline(self.graph, isolated_stages(self.graph), partial(_stage_runner, self.grow))
            self.due, self.state = math.inf, COMPILED
        try:
            return self.compiled(list(self.pick(data)))
        except _REFUSALS as error:
            return self._run_refused(error, settings.mode, data, store)


def _stage_runner(grow: Callable[[int], None], stage: Stage) -> Runner:
    """Runs one of `isolated_stages`. NumPy takes over where an input is a Failure."""
    graph, outputs = stage.graph, set(stage.graph.outputs)
    held = bytes(p < graph.arity or p in outputs for p in range(len(graph.nodes)))
    program = Program(work_of(graph.nodes, held), grow)
    if stage.device in groups:  # a group is compiled at once: NumPy would use one device
        program._optimise()
        program.state = SCHEDULED
    order = picker(list(map({p: index for index, p in enumerate(program.results)}.__getitem__, graph.outputs)))

    def run(inputs: list[Any]) -> list[Any]:
        if stage.device in customs and Failure not in map(type, inputs := list(map(verified, inputs))):
            return customs[stage.device].run(graph, inputs)
        on_numpy = stage.device == NUMPY or stage.device in customs
        return list(order(program._run_on_numpy(inputs, None) if on_numpy else program.run(inputs, [])))

    return run
