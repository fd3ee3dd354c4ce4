"""The options that XLA's compiler is given, and what happens when it does not know one."""

import re
from typing import Any

import jax

from backends.devices.threads import in_background
from backends.registry import lowering
from tape.ir.graph import Graph

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # The simplifier changes results (`x / c` becomes `x * (1 / c)`), and the expander removes our barriers.
        "xla_disable_hlo_passes": "algsimp,cse_barrier_expander",
        # The YNNPACK library would also take convolutions, where it is slower, and reductions, where it gains nothing,
        # skips NaN in `max`, and with JAX 0.10 crashes on `sum(x * v * x)` if `v` has shape (1,).
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors, they gain up to a fifth
    },
    # Triton's matrix products take ten times as long to compile, and run no faster. The expander stays on here: a GPU's
    # compiler runs it after fusing, and has no code for a barrier.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}

THREADED_BYTES = 1 << 18  # below this size, sharing an op between threads costs more than it saves
SEQUENTIAL_BYTES = 1 << 13  # and up to this one so does running ops side by side, by a third in a Kalman filter
SEQUENTIAL = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def compiler_options(platform: str, graph: Graph) -> dict[str, Any] | None:
    """The compiler's options for a graph that has just been lowered."""
    options = COMPILER_OPTIONS.get(platform)
    if options is None or platform != "cpu":
        return options
    passes = [options["xla_disable_hlo_passes"]]
    if lowering.barrier_in_loop:  # this pass makes one kernel of a small loop, and aborts at a barrier in it
        passes.append("small-while-loop-hoisting")
    largest = max((type_.nbytes for op in graph.signatures() for type_ in (*op.inputs, *op.outputs)), default=0)
    if largest < THREADED_BYTES:
        passes.append("cpu-parallel-task-assigner")
    if largest <= SEQUENTIAL_BYTES:
        options = options | SEQUENTIAL
    return options | {"xla_disable_hlo_passes": ",".join(passes)}


def compile_with(lowered: Any, options: dict[str, Any] | None) -> Any:
    """Compile. The options are XLA's internals, which any release may rename: those that an error names are dropped."""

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
