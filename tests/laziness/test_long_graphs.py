"""Long and tangled programs: every walk is iterative and linear, and none hangs the compiler."""

import numpy as np
import pytest

import autodiff as ad
from tests.probes import calls_made, counting, python


def chain(x, length):
    for _ in range(length):
        x = -x
    return x


def ladder(x, length):
    for _ in range(length):
        x = x * 0.25 + x * 0.75
    return x


def fan(x, length):
    return ad.sum(ad.stack([x * 1.0 for _ in range(length)])) / length


def chain_with_reads(x, length):
    for _ in range(length):
        x = (-x).block_until_ready()
    return x


def test_the_gradient_of_a_chain_of_a_million_ops():
    with ad.execution("numpy"):
        value, gradient = ad.value_and_grad(chain)(3.0, 1_000_001)
    assert (value.item(), gradient.item()) == (-3, -1)


def test_the_gradient_of_a_ladder_of_diamonds():
    value, gradient = ad.value_and_grad(ladder)(3.0, 5000)
    assert (value.item(), gradient.item()) == (3, 1)


@pytest.mark.parametrize("f", [chain, ladder, fan, chain_with_reads])
def test_four_times_the_ops_take_four_times_the_work(f):
    with ad.execution("numpy"):
        short, long = (calls_made(lambda: ad.grad(f)(1.0, length).item()) for length in (250, 1000))
    assert long < 5 * short


def test_a_very_long_program_is_split_into_pieces_that_share_an_executable(monkeypatch):
    monkeypatch.setattr("backends.passes.stages.MAX_STAGE", 256)
    monkeypatch.setattr("backends.passes.find_loops.MAX_PERIOD", 0)

    def run(x, xp):
        for _ in range(1500):
            x = xp.sin(x) + 0.3 * x
        return x

    with ad.execution("xla"), counting() as added:
        np.testing.assert_allclose(run(ad.asarray([0.5, -2.0]), ad), run(np.array([0.5, -2.0]), np))
    assert 1 < added.compilations <= 4  # of more than 17 pieces
    assert added.numpy_runs == 0


def test_unrolled_loops_compile_and_run():
    # Without barriers these never finish, so they get a process that can be stopped.
    python("""
        import numpy as np
        import autodiff as ad
        from benchmarks.workloads import pendulum

        def logistic(x):
            for _ in range(100):
                x = 2.8 * x * (1 - x) + 0.01 * ad.sin(x)
            return ad.sum(x)

        cases = [pendulum(ad)[:2], (logistic, np.linspace(0.2, 0.7, 8))]
        for loss, params in cases:
            with ad.execution("numpy"):
                expected = ad.grad(loss)(params)
            with ad.execution("xla"):
                actual = ad.grad(loss)(params)
            np.testing.assert_allclose(np.array(actual), np.array(expected), rtol=1e-3, atol=1e-5)
        assert ad.counters().xla_runs >= len(cases)
    """)
