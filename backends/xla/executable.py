"""One graph compiled by XLA for one device, and the conventions for calling it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from backends import costs
from backends.devices import jax_device, put, sharding_of
from backends.numpy.blas_threads import on_one_thread
from backends.registry import Array, lowering, lowering_for
from backends.xla import heap
from backends.xla.lowering import lower, pinned_settings, with_flag
from backends.xla.options import compile_with, compiler_options
from backends.xla.packed_inputs import PackedInputs
from backends.xla.routines import as_routine, suits_routine
from tape.ir.graph import Graph
from tape.ir.schema import INPUT
from tape.ir.types import HOST
from tape.recorder.listeners import picker

SAMPLING_CALLS = 32  # how often an executable looks for inputs that have not changed
CACHED_INPUT_BYTES, ALL_CACHED_BYTES = 1 << 17, 1 << 19  # of one input, and of all of an executable's


class Executable:
    """Calling it gives the graph's outputs, all on its device, or None if one of its checks failed.

    It destroys the inputs whose indices are in `donated`, and XLA writes outputs over them.
    On a group of devices, the arrays must come in the shardings `layouts`, and XLA chooses those of the outputs.
    """

    def __init__(
        self, graph: Graph, device: str, layouts: Sequence[Any] | None = None, donated: Sequence[int] = ()
    ) -> None:
        self.device = device
        types = graph.input_types
        # XLA would copy an output that is an input or another output.
        computed = [p for p in dict.fromkeys(graph.outputs) if graph.nodes[p][0].schema is not INPUT]
        self.packed = packed = PackedInputs(graph, computed)
        slots = {position: slot for slot, position in enumerate([*computed, *range(graph.arity)])}
        slots |= {position: slot for slot, position in enumerate(computed)}
        self.order = None if tuple(computed) == graph.outputs else [slots[position] for position in graph.outputs]
        self.pick = picker(packed.arrays)
        self.transferred = [slot for slot, i in enumerate(packed.arrays) if types[i].device != device and not layouts]
        self.wide = any(type_.dtype.itemsize >= 8 for type_ in types)  # JAX would narrow such NumPy arguments
        self.calls, self.pick_cacheable = 0, picker(cacheable_inputs(graph))
        self.sampled: dict[int, np.ndarray] = {}  # holding them keeps their ids theirs, and stops writes in place
        self.device_copies: dict[int, Any] = {}
        self.checked = False

        def program(*arguments: Array) -> list[Array]:
            count = len(packed.arrays)
            ok, results = with_flag(lower, None, packed.graph, [*arguments[:count], *packed.unpack(arguments[count:])])
            self.checked = ok is not None
            return [*results, ok] if self.checked else results

        target, sharding = jax_device(device), sharding_of(device)
        shapes = [(types[i].shape, types[i].dtype, layouts[i] if layouts else sharding) for i in packed.arrays]
        shapes += [(type_.shape, type_.dtype, sharding) for type_ in packed.types]
        donors = [packed.arrays.index(index) for index in donated if index in packed.arrays]
        self.is_large = device == HOST and heap.may_be_large(packed.graph)

        def compiled(function: Callable[..., list[Array]]) -> Any:
            function = partial(heap.on_calling_thread, function) if self.is_large else function
            lowering.barrier_in_loop, lowering.barrier_bytes = False, 0
            with pinned_settings(), lowering_for(target.platform):
                specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=layout) for shape, dtype, layout in shapes]
                jitted = jax.jit(function, out_shardings=sharding if layouts is None else None, donate_argnums=donors)
                lowered = jitted.lower(*specs)
            self.barrier_bytes = lowering.barrier_bytes
            return compile_with(lowered, compiler_options(target.platform, graph))

        self.is_routine = target.platform == "cpu" and not layouts and suits_routine(packed.graph)
        try:
            self.compiled = compiled(partial(as_routine, program) if self.is_routine else program)
        except jax.errors.JaxRuntimeError:
            if not self.is_routine:
                raise
            # XLA has made a fusion that its emitter of routines does not know.
            self.is_routine, self.compiled = False, compiled(program)
        self.call, works = self.compiled, [costs.lapack_work(op.schema, op.inputs) for op in graph.signatures()]
        if target.platform == "cpu" and max(works, default=0) in costs.FUTILE_THREADS:
            self.call = partial(_with_one_lapack_thread, self.compiled)
        if self.is_large:
            self.call = heap.with_reserve(self.call, self.compiled)

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        arguments = list(self.pick(inputs))
        self.calls += 1
        if not self.calls % SAMPLING_CALLS:
            self._cache_inputs(self.pick_cacheable(inputs))
        if self.device_copies:
            arguments = list(map(self.device_copies.get, map(id, arguments), arguments))
        for slot in self.transferred:
            arguments = [*arguments[:slot], put(arguments[slot], self.device), *arguments[slot + 1 :]]
        if self.packed.types:
            arguments = arguments + self.packed.pack(inputs)
        try:
            if self.wide:
                with jax.enable_x64(True):
                    results = self.call(*arguments)
            else:
                results = self.call(*arguments)
        except Exception:
            # The user's own JAX settings may forbid the call. Pinning them all costs too much to do first.
            with pinned_settings():
                results = self.call(*arguments)
        if self.is_routine:
            del results[0]  # see `as_routine`
        if self.is_large:
            results.pop()  # see `on_calling_thread`
        if self.checked and not np.asarray(results.pop()):
            return None
        if self.order is not None:
            results = list(map((results + inputs).__getitem__, self.order))
        return results

    def bytes_written(self) -> float:
        """By XLA's cost analysis, which does not depend on the clock. It takes a barrier for a copy."""
        return (self.compiled.cost_analysis() or {}).get("bytes accessedout{}", 0) - self.barrier_bytes

    def _cache_inputs(self, arguments: Sequence[Any]) -> None:
        """Keep a copy on the device of each small NumPy input that keeps coming. Passing it saves 2 microseconds."""
        small = {id(x): x for x in arguments if type(x) is np.ndarray}
        lasting = small.keys() & self.sampled.keys()
        device_copies = {
            key: self.device_copies[key] if key in self.device_copies else put(small[key], self.device)
            for key in lasting
        }
        self.device_copies, self.sampled = device_copies, small


def _with_one_lapack_thread(compiled: Any, *arguments: Array) -> list[Array]:
    """XLA calls SciPy's LAPACK, whose setting has to last until the program ends."""
    return on_one_thread(lambda: jax.block_until_ready(compiled(*arguments)))


def cacheable_inputs(graph: Graph) -> list[int]:
    """The inputs of which an executable may keep a copy on its device: the smallest of the host's arrays."""
    ops = enumerate(node[0] for node in graph.nodes[: graph.arity])
    small = sorted((op.nbytes, i) for i, op in ops if op.schema is INPUT and op.type.device == HOST)
    totals = accumulate(size for size, _ in small)
    pairs = zip(small, totals, strict=True)
    return [index for (size, index), total in pairs if size <= CACHED_INPUT_BYTES and total <= ALL_CACHED_BYTES]
