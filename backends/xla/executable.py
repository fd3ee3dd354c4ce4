"""The XLA backend: a graph compiled for one device."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from backends.devices import jax_device, put, sharding_of
from backends.registry import Array, lowering, lowering_for
from backends.threads import in_background
from backends.xla.lowering import lower, pinned_settings, with_flag
from backends.xla.options import as_routine, suits_routine, witnessed
from backends.xla.scalar_inputs import Packs
from tape.ir.graph import Graph
from tape.ir.schema import INPUT
from tape.ir.types import HOST
from tape.recorder.listeners import picker

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # The simplifier changes results (`x / c` becomes `x * (1 / c)`), and the expander removes our barriers.
        "xla_disable_hlo_passes": "algsimp,cse_barrier_expander",
        # The YNNPACK library would also take convolutions, where it is slower, and reductions, where it gains nothing,
        # skips NaN in `max`, and with JAX 0.10 crashes on `sum(x * v * x)` if `v` has shape (1,).
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    },
    # Triton's matrix products take ten times as long to compile, and run no faster. The expander stays on here: a GPU's
    # compiler runs it after fusing, and has no code for a barrier.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}

THREADED_BYTES = 1 << 20  # up to this size, sharing an op between threads costs more than it saves
SEQUENTIAL_BYTES = 1 << 13  # and up to this one so does running ops side by side, by a third in a Kalman filter
SEQUENTIAL = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
RESIDENCE_CALLS = 32
RESIDENT_BYTES, ALL_RESIDENT_BYTES = 1 << 17, 1 << 19  # of one input, and of all of an executable's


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
        self.packs = packs = Packs(graph, computed)
        slots = {position: slot for slot, position in enumerate([*computed, *packs.arrays])}
        self.order = None if tuple(computed) == graph.outputs else [slots[position] for position in graph.outputs]
        self.pick = picker(packs.arrays)
        self.visitors = [slot for slot, i in enumerate(packs.arrays) if types[i].device != device and not layouts]
        self.wide = any(type_.dtype.itemsize >= 8 for type_ in types)  # JAX would narrow such NumPy arguments
        self.calls, self.pick_small = 0, picker(resident_slots(graph))
        self.sampled: dict[int, np.ndarray] = {}  # holding them keeps their ids theirs, and stops writes in place
        self.residents: dict[int, Any] = {}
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
        donors = [slots[index] - len(computed) for index in donated]
        lowering.fenced_loop = False
        with pinned_settings(), lowering_for(target.platform):
            specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=layout) for shape, dtype, layout in shapes]
            jitted = jax.jit(function, out_shardings=sharding if layouts is None else None, donate_argnums=donors)
            lowered = jitted.lower(*specs)
        self.compiled = _compile(lowered, _options(target.platform, graph))

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        arguments = given = list(self.pick(inputs))
        self.calls += 1
        if not self.calls % RESIDENCE_CALLS:
            self._settle(self.pick_small(inputs))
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
        if self.order is not None:
            results = list(map((results + given).__getitem__, self.order))
        return results

    def _settle(self, arguments: Sequence[Any]) -> None:
        """Give small NumPy inputs that keep coming a twin on the device, which takes 2 microseconds less to pass."""
        small = {id(x): x for x in arguments if type(x) is np.ndarray}
        lasting = small.keys() & self.sampled.keys()
        residents = {
            key: self.residents[key] if key in self.residents else put(small[key], self.device) for key in lasting
        }
        self.residents, self.sampled = residents, small


def resident_slots(graph: Graph) -> list[int]:
    """The inputs that may get a twin: the smallest of the host's arrays."""
    ops = enumerate(node[0] for node in graph.nodes[: graph.arity])
    small = sorted((op.nbytes, i) for i, op in ops if op.schema is INPUT and op.type.device == HOST)
    totals = accumulate(size for size, _ in small)
    pairs = zip(small, totals, strict=True)
    return [index for (size, index), total in pairs if size <= RESIDENT_BYTES and total <= ALL_RESIDENT_BYTES]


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
    """The options are XLA's internals, which any release may rename. One that its error names is left out."""

    def work() -> Any:
        left = dict(options or {})
        while True:
            try:
                with jax.enable_x64(True):
                    return lowered.compile(compiler_options=left or None)
            except Exception as error:
                unknown = left.keys() & re.findall(r"\w+", str(error))
                if not unknown:
                    raise
                left = {name: value for name, value in left.items() if name not in unknown}

    return in_background(work)  # after a Ctrl-C inside the compiler, JAX 0.10 crashes at exit
