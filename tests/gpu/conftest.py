"""A device named "gpu:0": the machine's own, or else an H100 that XLA compiles for and that is not there.

In the second case each program goes down to machine code with the options, stages and kernels of a real run. A CPU
device then runs the same kernels in its place, so that results can still be compared and later programs get inputs.
"""

import functools
from types import SimpleNamespace

import jax
import pytest
from jax.experimental import topologies

import autodiff as ad
from backends import devices, registry
from backends.xla import compilation, executable, options
from tape.cache import GRAPH_CAPACITY, Cache

GPU = "gpu:0"
H100 = """
platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 80000000000 memory_bandwidth: 3350000000000
}
"""


@functools.cache
def absent_gpu():
    pytest.importorskip("jax_cuda12_plugin", reason="`make test-gpu` installs XLA's GPU compiler")
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]


def opaque_call(function, shapes, ok, *buffers):
    """JAX lowers a call to Python only for a device that is there. What surrounds the call is compiled all the same."""
    ok, *buffers = jax.lax.optimization_barrier((ok, *buffers))
    total = sum(buffer.sum(dtype="uint8") for buffer in buffers)
    return jax.lax.optimization_barrier([ok, *[jax.numpy.full(s.shape, total, s.dtype) for s in shapes[1:]]])


def compiled_for(target, *arguments):
    untuned = options.COMPILER_OPTIONS["gpu"] | {"xla_gpu_autotune_level": 0}  # tuning would need the device
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "jax_device", lambda name: target)
        patch.setattr(executable, "sharding_of", lambda name: jax.sharding.SingleDeviceSharding(target))
        patch.setattr(jax, "pure_callback", opaque_call)
        patch.setattr("jax_cuda12_plugin._versions.cusolver_get_version", lambda: 11705)  # `eig` asks the library
        patch.setitem(options.COMPILER_OPTIONS, "gpu", untuned)
        return executable.Executable(*arguments)


def with_gpu_kernels(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "lowering_for", lambda platform: registry.lowering_for("gpu"))
        return executable.Executable(*arguments)


@pytest.fixture
def gpu(monkeypatch):
    """The device's `name`, and the `graphs` and XLA's `programs` that the test has had compiled for it."""
    target = None if GPU in ad.devices() else absent_gpu()
    if target is not None:
        for table in (devices.names._by_name(), devices.names._local()):
            monkeypatch.setitem(table, GPU, jax.devices("cpu")[-1])
    found = SimpleNamespace(name=GPU, graphs=[], programs=[])

    def compiled(graph, device, *rest):
        if device != GPU:
            return executable.Executable(graph, device, *rest)
        real = (
            executable.Executable(graph, device, *rest)
            if target is None
            else compiled_for(target, graph, device, *rest)
        )
        found.graphs.append(graph)
        found.programs.append(real.compiled)
        return real if target is None else with_gpu_kernels(graph, device, *rest)

    monkeypatch.setattr(compilation, "Executable", compiled)
    monkeypatch.setattr(compilation, "executables", Cache(GRAPH_CAPACITY))
    monkeypatch.setattr("backends.planner.programs", Cache(GRAPH_CAPACITY))
    return found
