"""What gets compiled and when: never for a changed scalar, and by counts and sizes alone."""

import numpy as np
import pytest

import autodiff as ad
from backends.xla import compilation
from tests.probes import counting, python


def written(x, i):
    x = ad.array(x)
    x[i] = i / 2
    return x


SCALARS = {
    "rate": lambda xp, x, i: x - 0.1 * i * x,
    "count": lambda xp, x, i: x / (i + 1),
    "NumPy scalar": lambda xp, x, i: x * np.float64(i),
    "flag": lambda xp, x, i: xp.where(i % 2 == 0, x, -x),
    "base": lambda xp, x, i: (i + 0.5) ** x,
    "exponent": lambda xp, x, i: x ** (0.51 + i / 7),
    "large exponent": lambda xp, x, i: x ** (100 + i),
    "bounds": lambda xp, x, i: xp.clip(x, i / 10, 1 + i / 10),
    "fill": lambda xp, x, i: x + xp.full(8, i / 2),
    "converted": lambda xp, x, i: x + xp.asarray(i / 2),
    "index": lambda xp, x, i: x[i],
    "negative index": lambda xp, x, i: x[-1 - i],
    "NumPy index": lambda xp, x, i: x[np.int64(i)],
    "window": lambda xp, x, i: x[i : i + 3],
    "index array": lambda xp, x, i: x[[i, 0]],
    "write": lambda xp, x, i: written(x, i) if xp is ad else np.where(np.arange(8) == i, i / 2, x),
    "range": lambda xp, x, i: x + xp.arange(i, i + 8),
    "linspace": lambda xp, x, i: x + xp.linspace(0, i, 8),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_changing_scalar_compiles_nothing_new(name):
    values, f = np.linspace(0.5, 1.5, 8), SCALARS[name]
    with ad.execution("xla"), counting() as added:
        for i in range(5):
            np.testing.assert_allclose(f(ad, ad.asarray(values), i), f(np, values, i), rtol=1e-12)
    assert added.compilations <= 1


def test_a_changing_seed_compiles_nothing_new():
    with ad.execution("xla"), counting() as added:
        draws = {ad.random.default_rng(seed).normal(size=3)[0].item() for seed in range(5)}
    assert added.compilations <= 1
    assert len(draws) == 5


def test_scalars_that_happen_to_be_equal_are_still_separate_inputs():
    x = ad.asarray([1.0, 2.0, 3.0])
    with ad.execution("xla"), counting() as added:
        for a, b in [(2.0, 2.0), (2.0, 3.0), (0.0, 1.0), (1.0, 0.0)]:
            assert (x * a + x * b).tolist() == [a + b, 2 * (a + b), 3 * (a + b)]
    assert added.compilations <= 1


def test_code_starts_on_numpy_and_is_compiled_once_when_it_keeps_coming_back():
    gradient, x = ad.grad(lambda x: ad.sum(ad.tanh(x) * ad.sin(x))), ad.asarray(np.ones(20_011))
    with ad.execution("auto"):
        with counting() as cold:
            first = gradient(x).numpy()
        with counting() as warming:
            for _ in range(1000):
                gradient(x)
        with counting() as hot:
            last = gradient(x).numpy()
    assert (cold.numpy_runs, cold.xla_runs, cold.compilations) == (1, 0, 0)
    assert warming.compilations == 1
    assert (hot.numpy_runs, hot.xla_runs, hot.compilations) == (0, 1, 0)
    np.testing.assert_allclose(last, first, rtol=1e-12)


def test_code_whose_shapes_keep_changing_is_never_compiled():
    gradient = ad.grad(lambda x: ad.sum(ad.tanh(x) * ad.sin(x)))
    with ad.execution("auto"), counting() as added:
        for size in range(1000, 1300):
            gradient(np.ones(size))
    assert added.compilations == 0


def test_fresh_processes_promote_at_the_same_call_and_give_the_same_bits_whatever_the_clock_says():
    script = """
        import hashlib, itertools, os, time
        import numpy as np
        import autodiff as ad

        ticks = itertools.count(step=int(os.environ["TICK"]))
        time.perf_counter = time.process_time = time.perf_counter_ns = lambda: next(ticks)
        x, digest = ad.asarray(np.linspace(-1, 1, 50_000, dtype="float32")), hashlib.sha256()
        for step in range(300):
            x = x - 0.01 * ad.grad(lambda x: ad.sum(ad.tanh(x) * ad.exp(-x * x)))(x)
            digest.update(x.numpy().tobytes())
        print(ad.counters().xla_runs, ad.counters(), digest.hexdigest())
    """
    first, second = (python(script, TICK=tick, PYTHONHASHSEED=tick, AUTODIFF_EXECUTION="").stdout for tick in "09")
    assert first == second
    assert int(first.split()[0]) > 0


def test_a_graph_is_rolled_once_on_its_way_to_xla(monkeypatch):
    graphs, rolled = [], compilation.rolled
    monkeypatch.setattr(compilation, "rolled", lambda graph: graphs.append(graph) or rolled(graph))
    x = ad.asarray(np.ones(200_003))
    with ad.execution("auto"), counting() as added:
        for _ in range(200):
            ad.exp(-ad.tanh(x * x + x) * x).block_until_ready()
    assert (added.compilations, len(graphs)) == (1, 1)
