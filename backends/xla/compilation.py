"""From an optimised graph to what runs it on XLA: its stages, their executables, and the cache of those."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax

from backends import costs
from backends.constants import constant_bytes
from backends.devices import NoHostDevice, fetch, groups, has_host_device, put
from backends.devices.threads import uninterrupted
from backends.devices.unchecked import verified
from backends.numpy.plan import QUIET, Plan
from backends.passes.reroll_loops import rolled
from backends.passes.stages import Stage, host_first, last_device, stages
from backends.settings import totals
from backends.xla.deferred_checks import DeferredChecks, can_defer
from backends.xla.donation import with_donations
from backends.xla.executable import Executable, cacheable_inputs
from backends.xla.lowering import UntraceableKernel, pinned_settings
from backends.xla.pipeline import Pipeline, Runner
from backends.xla.sharded import Partitioned
from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import Failure
from tape.ir.graph import Graph
from tape.ir.types import HOST

executables: Cache[Runner] = shared_cache("XLA executables")
CODE_BYTES = 400_000  # about what XLA keeps for a small program
CONSTANT_COPIES = 3  # the graph's, and those in XLA's module and its executable
DISCOUNT = 8  # an executable is slow to make again, so the caches divide its size by this


class CompileError(RuntimeError):
    """XLA failed to compile a program."""


class XlaGraph:
    """A graph prepared for XLA, whose cost of compiling can be asked before it is compiled.

    Its loops are rerolled and it is split into stages. For a device, checks are deferred and dead inputs are donated.

    Args:
        dead: the inputs that nothing reads afterwards.
    """

    def __init__(self, graph: Graph, dead: Collection[int]) -> None:
        graph = rolled(graph)
        self.device, self.deferred, start = last_device(graph), None, graph.arity
        if self.device != HOST:
            graph, start = host_first(graph)
            if can_defer([node[0] for node in graph.nodes[start:]]):
                self.deferred = DeferredChecks(graph, start, self.device)
                graph = self.deferred.graph
        self.graph, self.stages = graph, stages(graph, start)
        if self.deferred is not None and not any(stage.device in groups for stage in self.stages):
            self.stages = with_donations(graph, self.stages, dead)

    def _stays_on_numpy(self, stage: Stage) -> bool:
        """Whether a stage is a little host work beside a device's, such as counting steps."""
        return stage.device == HOST != self.device and (costs.saving(stage.graph) <= 0 or not has_host_device())

    def _keys(self) -> set[tuple[Graph, str, tuple[int, ...]]]:
        return {stage.key for stage in self.stages if not self._stays_on_numpy(stage)}

    def compile_time(self) -> float:
        """The estimated time to compile those of its stages that are not compiled yet."""
        return sum(costs.compile_time(key[0]) for key in self._keys() if executables.get(key) is None)

    def nbytes(self) -> int:
        """What its executables keep alive, as the caches weigh it."""
        return sum(_nbytes(key[0]) for key in self._keys())

    def excess_traffic(self) -> float:
        """Once it is compiled: the time that a run on the host loses by copies that NumPy would not make."""
        found = [(stage.graph, executables.get(stage.key)) for stage in self.stages if self.device == HOST]
        return sum(costs.excess_traffic(graph, x.bytes_written()) for graph, x in found if type(x) is Executable)

    def compile(self) -> Runner:
        """Calling the result gives the outputs, or None if NumPy has to run the graph to find an error."""
        pipeline = Pipeline(self.graph, self.stages, self._runner)
        runners: list[Any] = [run for run, s in zip(pipeline.runners, self.stages, strict=True) if s.device != HOST]
        if any(stage.donated for stage in self.stages) and any(run.checked for run in runners):
            # A kernel has a check that its op does not declare, so NumPy may need the inputs.
            self.stages = [stage._replace(donated=()) for stage in self.stages]
            return self.compile()
        if any(type_.device != HOST for node in self.graph.nodes for type_ in node[0].outputs):
            return DeviceRunner(self.graph, pipeline, self.deferred)
        return pipeline if len(self.stages) > 1 else pipeline.runners[0]

    def _runner(self, stage: Stage) -> Runner:
        if self._stays_on_numpy(stage):
            return partial(_unless_failed, Plan(stage.graph))
        executable = executables.get(stage.key)
        if executable is None:
            if stage.device in groups:
                executable = Partitioned(stage.graph, stage.device, _compiled)
            else:
                executable = _compiled(stage.graph, stage.device, None, stage.donated)
            executables.put(stage.key, executable, graph_weight(len(stage.graph.nodes), _nbytes(stage.graph)))
        return executable


def _nbytes(graph: Graph) -> int:
    cached = sum(graph.nodes[index][0].nbytes for index in cacheable_inputs(graph))
    return (CODE_BYTES + CONSTANT_COPIES * constant_bytes(graph) + 2 * cached) // DISCOUNT


def _compiled(graph: Graph, device: str, layouts: Sequence[Any] | None, donated: Sequence[int] = ()) -> Executable:
    try:
        executable = Executable(graph, device, layouts, donated)
    except (UntraceableKernel, NoHostDevice):
        raise
    except Exception as error:
        raise CompileError(
            f"XLA failed to compile a program for {device}: {type(error).__name__}: {error}\n"
            'Inside `with ad.execution("numpy"):` nothing is compiled.'
        ) from error
    totals.compilations += 1
    return executable


def _on_numpy(plan: Plan, inputs: list[Any]) -> list[Any]:
    return QUIET.copy().run(plan.run, list(map(fetch, inputs)))


def _unless_failed(plan: Plan, inputs: list[Any]) -> list[Any] | None:
    results = _on_numpy(plan, inputs)
    return None if Failure in map(type, results) else results


class DeviceRunner:
    """Runs the stages of a graph that has tensors on a device. With deferred checks, it waits for none of them.

    Attributes:
        donated: the inputs that a call destroys. If there are any, call `in_place`.
    """

    def __init__(self, graph: Graph, pipeline: Pipeline, deferred: DeferredChecks | None) -> None:
        self.pipeline, self.deferred = pipeline, deferred
        parts = pipeline.stages
        self.donated = [stage.inputs[index] for stage in parts for index in stage.donated]
        made_on = {position: stage.device for stage in parts for position in stage.outputs if position >= graph.arity}
        devices = [(position, graph.nodes[position][0].type.device) for position in graph.outputs]
        self.outgoing = [(slot, device) for slot, (p, device) in enumerate(devices) if made_on.get(p, device) != device]

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        if self.deferred is None:
            inputs = list(map(verified, inputs))
            return None if Failure in map(type, inputs) else self._delivered(self.pipeline(inputs), [])
        inherited = self.deferred.unwrap(inputs)
        return self._delivered(self.pipeline(inputs), inherited)

    def in_place(self, inputs: list[Any], shared: Sequence[int], store: Callable[[list[Any]], None]) -> bool:
        """Run, and hand the results to `store`, as one step that goes on after Ctrl-C. False if NumPy has to run it.

        The donated inputs among `shared` have other holders, so copies of those are destroyed instead.
        """
        inherited = self.deferred.unwrap(inputs)  # type: ignore[union-attr]
        errors: list[Exception] = []

        def fallback(stage: Stage, operands: list[Any], error: Exception) -> list[Any]:
            errors.append(error)
            return _on_numpy(Plan(stage.graph), operands)

        def launch() -> bool:
            with pinned_settings():  # a call that the user's settings made raise could not be repeated
                for index in shared:
                    inputs[index] = jax.device_put(inputs[index], may_alias=False)
                results = self._delivered(self.pipeline(inputs, fallback), inherited)
            if results is not None:
                store(results)
            if errors:
                raise errors[0]
            return results is not None

        return uninterrupted(launch)

    def _delivered(self, results: list[Any] | None, inherited: Any) -> list[Any] | None:
        """The results, marked with their checks, and on the devices that their types name."""
        if results is None:
            return None
        if self.deferred is not None:
            self.deferred.wrap(results, inherited)
        for slot, device in self.outgoing:
            try:
                results[slot] = put(results[slot], device)
            except Exception as error:
                results[slot] = Failure(error, f"in a copy to {device}")
        return results
