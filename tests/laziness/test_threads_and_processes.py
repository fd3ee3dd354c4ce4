"""Tensors cross threads, Ctrl-C leaves everything usable, and a forked child keeps working."""

import inspect
import itertools
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad
from tests.probes import counting, profiling, python


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_a_pending_tensor_outlives_the_thread_that_recorded_it():
    y = on_another_thread(lambda: ad.asarray([1.0, 2.0]) * 3)
    assert (y + 1).tolist() == [4, 7]


def test_another_thread_can_read_a_tensor_while_its_tape_is_open():
    x = ad.Variable([1.0, 2.0])
    with ad.GradientTape() as tape:
        y = x * x
        assert on_another_thread(y.tolist) == [1, 4]
        total = ad.sum(y * x)
    assert tape.gradient(total, x).tolist() == [3, 12]


def test_another_thread_can_ask_for_the_gradient():
    x = ad.Variable([1.0, 2.0])
    with ad.GradientTape() as tape:
        total = ad.sum(ad.exp(x * 0) * x * x)
    assert on_another_thread(tape.gradient, total, x).tolist() == [2, 4]


def test_work_done_on_another_thread_is_never_silently_left_out_of_a_gradient():
    x = ad.Variable([1.0, 2.0])
    try:
        with ad.GradientTape() as tape:
            total = ad.sum(x + on_another_thread(lambda: x * x))
        gradient = tape.gradient(total, x)
    except ad.GradientError as error:
        assert "thread" in str(error)
    else:
        assert gradient.tolist() == [3, 5]


def test_a_tape_and_an_execution_mode_belong_to_one_thread():
    x = ad.Variable(2.0)
    with ad.execution("xla"), ad.GradientTape(), counting() as added:
        assert on_another_thread(lambda: float(x * 3)) == 6
    assert added.xla_runs == 0


@pytest.mark.parametrize("mode", ["numpy", "xla"])
def test_threads_differentiate_shared_variables_at_once(mode, frequent_switches):
    w = ad.Variable([1.0, 2.0, 3.0])

    def work(factor):
        with ad.execution(mode):
            for step in range(60):
                with ad.GradientTape() as tape:
                    loss = ad.sum(w * w) * (factor + step)
                assert tape.gradient(loss, w).tolist() == [2 * k * (factor + step) for k in (1, 2, 3)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1.0, 100.0, 1000.0, 5000.0]))


def test_a_consumer_reads_while_the_producer_goes_on_writing(frequent_switches):
    handed = queue.Queue(4)

    def produce():
        try:
            x = ad.zeros(5000)
            for step in range(400):
                x[step] = step
                handed.put(ad.sum(x) * 2)
                if step % 7 == 0:
                    x.block_until_ready()
            return x
        finally:
            handed.put(None)

    with ThreadPoolExecutor(1) as pool:
        final = pool.submit(produce)
        totals = []
        while (total := handed.get()) is not None:
            totals.append((total + 1).item())
    assert totals == [step * (step + 1) + 1 for step in range(400)]
    assert final.result()[:400].tolist() == list(range(400))


def interrupted(function, moment):
    """Raise KeyboardInterrupt at the given one of the places where Python looks for signals. False if it is past."""
    moments = itertools.count()

    def hook(frame, event, argument):
        # Python drops an exception in a weak reference's callback or in a generator that the collector closes,
        # and the start of `__exit__` is beyond any library's reach.
        code = frame.f_code
        reachable = not (code.co_flags & inspect.CO_GENERATOR or "weakref" in code.co_filename)
        reachable = reachable and (event, code.co_name) != ("call", "__exit__")
        if event in ("call", "c_return") and reachable and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        with profiling(hook):
            function()
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize("group_bytes", [8, 1 << 20])
def test_ctrl_c_at_any_moment_of_an_optimiser_step_changes_everything_or_nothing(monkeypatch, group_bytes):
    monkeypatch.setattr(ad.optim, "GROUP_BYTES", group_bytes)
    variables = [ad.Variable(0.0), ad.Variable(0.0)]
    optimiser = ad.optim.SGD(variables, 1.0, momentum=1.0)

    def trial(moment):
        happened = interrupted(lambda: optimiser.step([1.0, 1.0]), moment)
        steps = optimiser.steps.item()
        assert [velocity.item() for (velocity,) in optimiser.slots] == [steps] * 2, moment
        assert [x.item() for x in variables] == [-steps * (steps + 1) / 2] * 2, moment
        return happened

    with ad.execution("numpy"):
        for _ in range(3):
            on_another_thread(trial, -1)
        moments = itertools.takewhile(lambda moment: on_another_thread(trial, moment), itertools.count())
        assert len(list(moments)) > 50


def test_ctrl_c_at_any_moment_of_a_cut_loses_nothing_and_repeats_nothing():
    def trial(moment):
        x = (ad.asarray(np.ones(5000)) * 2).block_until_ready()
        x[0] += 1  # in place, so running it twice would show
        x[np.array([1, 2])] *= 5
        y = ad.sum(x * x + 1)
        happened = interrupted(y.item, moment)
        assert (x[:4].tolist(), y.item()) == ([3, 10, 10, 2], 25_197), moment
        return happened

    with ad.execution("numpy"):
        trial(-1)
        assert len(list(itertools.takewhile(trial, itertools.count()))) > 20


def test_ctrl_c_at_any_moment_of_a_training_step_leaves_the_next_one_right():
    def trial(moment):
        w = ad.Variable([1.0, 2.0])

        def step():
            with ad.GradientTape() as tape:
                loss = ad.sum(w * w)
                loss.item()
                loss = loss * 0.25
            w.assign_sub(tape.gradient(loss, w))
            return w.tolist()

        with ad.execution("numpy"):
            happened = interrupted(step, moment)
            before = w.tolist()
            assert before in ([1, 2], [0.5, 1]), moment
            assert step() == [before[0] / 2, before[1] / 2], moment
            assert float(ad.sum(w)) == sum(before) / 2, moment  # it would raise if a tape had been left open
        return happened

    on_another_thread(trial, -1)
    assert len(list(itertools.takewhile(lambda moment: on_another_thread(trial, moment), itertools.count()))) > 50


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("starter", ["autodiff", "jax"])
def test_a_child_forked_after_xla_started_keeps_working_on_numpy(starter):
    script = """
        import os, signal, traceback
        import jax.numpy as jnp, numpy as np
        import autodiff as ad

        gradient, x = ad.grad(lambda x: ad.sum(x * x)), ad.asarray(np.arange(50_000.0))
        if os.environ["STARTER"] == "jax":
            jnp.ones(3).block_until_ready()
            made = x * 2
        else:
            with ad.execution("xla"):
                made = gradient(x)
        pending = made + 1
        if os.fork() == 0:
            signal.alarm(100)
            try:
                before = ad.counters()
                assert pending[1].item() == 3
                with ad.execution("xla"):
                    assert gradient(made)[1].item() == 4
                assert ad.counters().xla_runs == before.xla_runs
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.wait()[1] == 0
        with ad.execution("xla"):
            assert gradient(pending)[1].item() == 6
        assert ad.counters().xla_runs > 0
    """
    python(script, STARTER=starter)


def test_ctrl_c_while_compiling_leaves_the_tensor_readable_and_the_exit_clean():
    python("""
        import os, signal, threading
        import jax
        import autodiff as ad

        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile_ = jax.stages.Lowered.compile

        def interrupting(*args, **kwargs):
            jax.stages.Lowered.compile = compile_
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return compile_(*args, **kwargs)

        jax.stages.Lowered.compile = interrupting
        with ad.execution("xla"):
            y = ad.sum(ad.asarray([1.0, 2.0]) ** 2)
            try:
                y.item()
            except KeyboardInterrupt:
                assert y.item() == 5
            else:
                raise AssertionError("nothing was interrupted")
    """)


@pytest.mark.parametrize("derivative", [ad.grad, ad.jacobian, lambda f: lambda x: ad.jvp(f, (x,), (1.0,))])
def test_no_mode_loses_a_result_that_another_thread_computed(derivative):
    with pytest.raises(ad.GradientError, match="another thread"):
        derivative(lambda x: on_another_thread(lambda: x * 3))(1.0)
