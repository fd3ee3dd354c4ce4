"""A compiler's failure is never silent, and loses nothing."""

import gc
import warnings
import weakref

import jax
import numpy as np
import pytest

import autodiff as ad
from backends import devices
from backends.xla import compilation, options
from tape.cache import GRAPH_CAPACITY, Cache
from tests.probes import counting, python


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(compilation, "executables", Cache(GRAPH_CAPACITY))
    monkeypatch.setattr("backends.planner.programs", Cache(GRAPH_CAPACITY))
    with ad.execution("auto"), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.fixture
def broken(monkeypatch):
    def compile_(self, compiler_options=None):
        raise jax.errors.JaxRuntimeError("INTERNAL: no code for this")

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)


def test_this_jaxlib_knows_every_option():
    jax.jit(abs).lower(1.0).compile(compiler_options=options.COMPILER_OPTIONS["cpu"] | options.SEQUENTIAL)
    jax.jit(abs).lower(1.0).compile(compiler_options=options.COMPILER_OPTIONS["gpu"])


def test_options_that_xla_does_not_know_are_left_out_and_the_rest_still_hold(monkeypatch):
    renamed = {"xla_renamed": True, "xla_disable_hlo": "", "xla_cpu_scheduler_type": "RENAMED"}
    monkeypatch.setattr(options, "SEQUENTIAL", renamed)
    with counting() as added:
        assert ad.jit(lambda x: ad.floor(x / 49.0))(np.full(3, 49.0)).tolist() == [1] * 3  # 0 with XLA's simplifier
    assert (added.xla_runs, added.numpy_runs) == (1, 0)


def test_on_the_host_it_warns_once_and_numpy_goes_on(broken):
    f, x = ad.jit(ad.exp), ad.zeros(2).block_until_ready()
    with pytest.warns(RuntimeWarning, match="(?s)no code for this.*stays on NumPy") as caught:
        assert [f(x).tolist() for _ in range(3)] == [[1, 1]] * 3
    assert len(caught) == 1
    assert "no code for this" in ad.explain(f, x)


def test_in_xla_mode_the_read_raises(broken):
    with ad.execution("xla"):
        y = ad.exp(np.zeros(2))
    with pytest.raises(RuntimeError, match="no code for this"):
        y.numpy()


@pytest.mark.parametrize("device", ["cpu:1", "cpu:1+cpu:2"])
def test_on_a_device_it_raises_every_time_and_no_tensor_is_lost(device, request):
    w, other = ad.Variable(np.zeros(5_000_000), device=device).block_until_ready(), ad.Variable(0.0)
    request.getfixturevalue("broken")
    for step in range(1, 4):
        w.assign_add(1)
        other.assign_add(2)
        with pytest.raises(RuntimeError, match=r"compile a program for cpu:1.*no code for this"):
            w.block_until_ready()
        assert (w.item(0), other.item(), (other + 1).item()) == (step, 2 * step, 2 * step + 1)


def test_a_print_beside_a_devices_failure_runs_once(request, capsys):
    x = ad.asarray(np.ones(5_000_000), device="cpu:1").block_until_ready()
    printing = ad.trace(lambda x: ad.debug_print("{}", ad.sum(x)), x)
    request.getfixturevalue("broken")
    with pytest.raises(RuntimeError, match="no code for this"):
        printing(x)
        (x + 1).item(0)
    assert (ad.asarray(1.0) + 1).item() == 2
    assert capsys.readouterr().out == "5000000.0\n"


def test_a_refusal_keeps_no_data_alive(broken):
    x = ad.asarray(np.zeros(2))
    data = weakref.ref(x._value.data)
    with warnings.catch_warnings(action="ignore"):
        ad.jit(ad.exp)(x)
    del x
    gc.collect()
    assert data() is None


@pytest.mark.parametrize("device", ["cpu", "cpu:1", "cpu:1+cpu:2"])
def test_a_kernel_that_jax_cannot_trace_stays_on_numpy_quietly(device, registry):
    clipped = ad.define_op("Clipped", elementwise=True)(lambda xp, x: x if x.max() < 1 else x / x.max())
    f = ad.jit(clipped)
    assert [f(ad.asarray([1.0, 4.0], device=device)).tolist() for _ in range(2)] == [[0.25, 1]] * 2


def test_without_a_cpu_platform_the_host_uses_numpy_and_devices_use_xla(monkeypatch):
    for table in ("_local", "_by_name"):
        others = {name: x for name, x in getattr(devices.names, table)().items() if name not in ("cpu", "cpu:0")}
        monkeypatch.setattr(devices.names, table, others.copy)
    assert ad.devices()[:2] == ["cpu", "cpu:1"]
    w, x = ad.Variable([1.0, 2.0]), ad.asarray([3.0, 4.0], device="cpu:1")
    with ad.execution("xla"):
        before = ad.counters().numpy_runs
        gradient = ad.grad(lambda w: ad.sum(w * w * x))(w)
    assert (gradient.device, gradient.tolist(), ad.counters().numpy_runs) == ("cpu", [6, 16], before)
    for f, argument in [(ad.exp, w), (lambda x: ad.special.gammainc(x, x), x)]:
        with pytest.warns(RuntimeWarning, match="JAX_PLATFORMS=cuda,cpu"):
            assert (ad.jit(f)(argument).numpy() > 0).all()


def test_a_thread_that_outlives_the_main_one_and_an_exit_handler_can_compile():
    script = """
        import atexit, threading
        import numpy as np
        import autodiff as ad

        def work(size):
            with ad.execution("xla"):
                w = ad.Variable(np.zeros(size), device="cpu:1").block_until_ready()
                print(w.assign_add(1).item(0), ad.counters().numpy_runs)

        atexit.register(work, 100_001)
        threading.Thread(target=lambda: (threading.main_thread().join(), work(100_000))).start()
    """
    result = python(script)
    assert (result.stdout, result.stderr) == ("1.0 0\n" * 2, "")


def test_a_loop_that_cannot_be_one_routine_is_still_compiled():
    rng = np.random.default_rng(0)
    xs, u = rng.normal(size=(200, 16)), rng.normal(size=(16, 16)) / 8
    inputs = ad.asarray(xs)

    def last(u):
        return ad.scan(lambda h, x: (ad.nn.relu(u @ h + x), h), inputs[0], inputs)[1][-1]

    with ad.execution("xla"):
        found = ad.jit(ad.jacobian(last))(u).numpy()
    state, slope = xs[0], np.zeros((16, 16, 16))
    for x in xs[:-1]:
        slope = (np.tensordot(u, slope, 1) + np.eye(16)[..., None] * state) * (u @ state + x > 0)[:, None, None]
        state = np.maximum(u @ state + x, 0)
    np.testing.assert_allclose(found, slope, atol=1e-12)
