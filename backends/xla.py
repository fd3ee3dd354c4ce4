"""The XLA backend: a graph compiled for one device."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from backends.binding import Array, lowering
from backends.devices import jax_device, put, runtime, sharding_of
from backends.lowering import lower, pinned_settings, with_flag
from backends.packing import Packs
from backends.routines import as_routine, suits_routine, witnessed
from tape.graph import Graph
from tape.listeners import picker
from tape.schema import INPUT

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # The simplifier changes results (`x / c` becomes `x * (1 / c)`), and the expander removes our barriers.
        "xla_disable_hlo_passes": "algsimp,cse_barrier_expander",
        # The YNNPACK library would also take convolutions, where it is slower, and reductions, where it gains nothing,
        # skips NaN in `max`, and with JAX 0.10 crashes on `sum(x * v * x)` if `v` has shape (1,).
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    },
    # Triton's matrix products take ten times as long to compile, and run no faster.
    "gpu": {"xla_disable_hlo_passes": "cse_barrier_expander", "xla_gpu_enable_triton_gemm": False},
}

THREADED_BYTES = 1 << 20  # up to this size, sharing an op between threads costs more than it saves
SEQUENTIAL_BYTES = 1 << 13  # and up to this one so does running ops side by side, by a third in a Kalman filter
SEQUENTIAL = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
RESIDENCE_CALLS, RESIDENT_BYTES = 32, 1 << 17


class Executable:
    """Calling it gives the graph's outputs, or None if one of its checks failed.

    On a group of devices, the arrays must come in the shardings `layouts`, and XLA chooses those of the outputs.
    """

    def __init__(self, graph: Graph, device: str, layouts: Sequence[Any] | None = None) -> None:
        self.device = device
        types = graph.input_types
        # XLA would copy an output that is an input or another output.
        computed = [p for p in dict.fromkeys(graph.outputs) if graph.nodes[p][0].schema is not INPUT]
        self.packs = packs = Packs(graph, computed)
        slots = {position: slot for slot, position in enumerate([*computed, *packs.arrays])}
        self.order = None if tuple(computed) == graph.outputs else [slots[position] for position in graph.outputs]
        self.pick = picker(packs.arrays)
        self.visitors = [slot for slot, i in enumerate(packs.arrays) if types[i].device != device and not layouts]
        self.wide = any(type_.dtype.itemsize >= 8 for type_ in types)  # JAX would narrow such NumPy arguments
        self.calls = 0
        self.sampled: dict[int, np.ndarray] = {}  # holding them keeps their ids theirs, and stops writes in place
        self.residents: dict[int, Any] = {}
        self.leavers = [(slot, t.device) for slot, t in enumerate(graph.output_types) if t.device != device]
        self.checked = False

        def program(*arguments: Array) -> list[Array]:
            count = len(packs.arrays)
            ok, results = with_flag(lower, None, packs.graph, [*arguments[:count], *packs.unpack(arguments[count:])])
            self.checked = ok is not None
            return [*results, ok] if self.checked else results

        target, sharding = jax_device(device), sharding_of(device)
        shapes = [(types[i].shape, types[i].dtype, layouts[i] if layouts else sharding) for i in packs.arrays]
        shapes += [((len(indices),), dtype, sharding) for dtype, indices in packs.contents.items()]
        self.witnessed = target.platform == "cpu" and not layouts and suits_routine(packs.graph)
        function = partial(as_routine, partial(witnessed, program)) if self.witnessed else program
        lowering.fenced_loop = False
        with pinned_settings():
            specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=layout) for shape, dtype, layout in shapes]
            lowered = jax.jit(function, out_shardings=sharding if layouts is None else None).lower(*specs)
        self.compiled = _compile(lowered, _options(target.platform, graph))

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        arguments = given = list(self.pick(inputs))
        self.calls += 1
        if not self.calls % RESIDENCE_CALLS:
            self._settle(given)
        if self.residents:
            arguments = list(map(self.residents.get, map(id, given), given))
        for slot in self.visitors:
            arguments = [*arguments[:slot], put(arguments[slot], self.device), *arguments[slot + 1 :]]
        if self.packs.pickers:
            arguments = arguments + self.packs.pack(inputs)
        try:
            if self.wide:
                with jax.enable_x64(True):
                    results = self.compiled(*arguments)
            else:
                results = self.compiled(*arguments)
        except Exception:
            # The user's own JAX settings may forbid the call. Pinning them all costs too much to do first.
            with pinned_settings():
                results = self.compiled(*arguments)
        if self.witnessed:
            del results[0]
        if self.checked and not np.asarray(results.pop()):
            return None
        runtime.latest = list(map(weakref.ref, results))
        if self.order is not None:
            results = list(map((results + given).__getitem__, self.order))
        for slot, device in self.leavers:
            results[slot] = put(results[slot], device)
        return results

    def _settle(self, arguments: list[Any]) -> None:
        """Give small NumPy inputs that keep coming a twin on the device, which takes 2 microseconds less to pass."""
        small = {id(x): x for x in arguments if type(x) is np.ndarray and x.nbytes <= RESIDENT_BYTES}
        lasting = small.keys() & self.sampled.keys()
        residents = {
            key: self.residents[key] if key in self.residents else put(small[key], self.device) for key in lasting
        }
        self.residents, self.sampled = residents, small


def _options(platform: str, graph: Graph) -> dict[str, Any] | None:
    """The compiler's options for a graph that has just been lowered."""
    options = COMPILER_OPTIONS.get(platform)
    if options is None or platform != "cpu":
        return options
    passes = [options["xla_disable_hlo_passes"]]
    if lowering.fenced_loop:  # this pass makes one kernel of a small loop, and aborts at a barrier in it
        passes.append("small-while-loop-hoisting")
    largest = max((type_.nbytes for op in graph.signatures() for type_ in (*op.inputs, *op.outputs)), default=0)
    if largest <= THREADED_BYTES:
        passes.append("cpu-parallel-task-assigner")
    if largest <= SEQUENTIAL_BYTES:
        options = options | SEQUENTIAL
    return options | {"xla_disable_hlo_passes": ",".join(passes)}


def _compile(lowered: Any, options: dict[str, Any] | None) -> Any:
    """Compile on another thread. Ctrl-C then returns at once, and the process still waits for XLA before it exits."""

    def work() -> Any:
        with jax.enable_x64(True):
            return lowered.compile(compiler_options=options)

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)
