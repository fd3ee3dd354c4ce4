"""Loops that Python unrolled are compiled as loops, and give what the unrolled graph gives."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from backends import program as planning
from backends.numpy.plan import QUIET, Plan
from backends.passes.reroll_loops import rolled
from tape.cache import Cache
from tests.probes import counting
from tests.programs import AUTODIFF, arguments, assert_same, programs, run


@pytest.fixture
def sizes(monkeypatch):
    """For each graph that is compiled, how many ops it had and how many XLA is given."""
    found = []

    def rolling(graph):
        result = rolled(graph)
        found.append((len(graph.body), len(list(result.signatures()))))
        return result

    monkeypatch.setattr("backends.xla.compilation.rolled", rolling)
    return found


def recurrent(xp, steps, w, x):
    h, states = x, []
    for _ in range(steps):
        h = xp.tanh(h @ w + x)
        states.append(h)
    return xp.sum(xp.stack(states, axis=1) ** 2)


def leapfrog(xp, steps, w, x):
    old = new = x
    for _ in range(steps):
        old, new = new, 2 * new - old - 0.01 * xp.sin(new) * w[0]
    return xp.sum(new * old)


def changing_numbers(xp, steps, w, x):
    for step in range(steps):
        x = x * (0.9 + 0.001 * step) + xp.cos(x) * w[step * step % 3]
    return xp.sum(x)


def nested(xp, steps, w, x):
    for _ in range(steps // 4):
        for _ in range(9):
            x = xp.sin(x) + 0.1 * x
        x = xp.tanh(x @ w)
    return xp.sum(x)


def masked(xp, steps, w, x):
    for _ in range(steps):
        x = xp.where(x > 0, xp.log1p(xp.where(x > 0, x, 0)), 0.9 * x) + 0.01 * w[1]
    return xp.sum(x)


def solving(xp, steps, w, x):
    total = 0.0
    for _ in range(steps):
        a = w * xp.tanh(x) + 4 * np.eye(3)
        x, total = xp.linalg.solve(a, x + 1), total + xp.linalg.slogdet(a)[1]
    return total + xp.sum(x)


@pytest.mark.parametrize("f", [recurrent, leapfrog, changing_numbers, nested, masked, solving])
def test_a_loop_compiles_at_one_size_whatever_its_length(f, sizes):
    w, x = np.random.default_rng(0).normal(size=(3, 3)) / 2, np.array([0.3, -0.8, 1.1])
    with jax.enable_x64(True):
        expected = jax.value_and_grad(lambda *args: f(jax.numpy, 40, *args), (0, 1))(w, x)
    with ad.execution("xla"), counting() as added:
        assert_same(ad.value_and_grad(lambda *args: f(ad, 40, *args), (0, 1))(w, x), expected)
        ad.value_and_grad(lambda *args: f(ad, 160, *args), (0, 1))(w, x)
    assert added.numpy_runs == 0
    (_, short), (whole, long) = sizes[-2:]
    assert long < 1.2 * short < whole / 3


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2,), 1)])
def test_a_loop_over_data_whose_states_are_stacked_leaves_nothing_for_each_step(wrap, shape, axis, sizes):
    data = np.random.default_rng(0).normal(size=100).tolist()

    def f(xp, rate):
        states = [rate]
        for number in data:
            states.append(xp.tanh(rate * states[-1] + number))
        return xp.sum(xp.cumsum(xp.stack(states, axis), axis=axis) ** 2)

    rate = np.full(shape, 0.4)
    with ad.execution("xla"):
        actual = wrap(ad.grad(lambda rate: f(ad, rate)))(rate)
    np.testing.assert_allclose(actual.numpy().sum(), f(np, rate + 1e-20j).imag * 1e20, rtol=1e-9)
    assert sizes[-1][1] < 100


def test_many_small_inputs_of_a_loop_are_passed_as_one(monkeypatch):
    rng, executables = np.random.default_rng(0), Cache(10**6)
    monkeypatch.setattr("backends.xla.compilation.executables", executables)
    rows, x, expected = rng.normal(size=(100, 3)), ad.zeros(3), np.zeros(3)
    with ad.execution("xla"):
        for row in rows:
            x, expected = ad.tanh(x + row), np.tanh(expected + row)
        joined = ad.concat(list(rows)) * 2
        assert_same((x, joined), (expected, 2 * rows.ravel()))
    assert sum(len(executable.compiled.in_avals[0]) for executable in executables.contents()) < 8


def test_a_bad_index_inside_a_rolled_loop_is_still_an_error(sizes):
    table, index, total = ad.asarray(np.arange(30.0)), ad.asarray(0) + 0, 0.0
    with ad.execution("xla"):
        for _ in range(40):
            total, index = total + table[index], index + 1
        with pytest.raises(IndexError, match="index 30 is out of bounds"):
            total.item()
    assert sizes[-1][1] < sizes[-1][0] / 3


def test_a_loop_of_writes_does_not_stack_the_array(sizes):
    def f(x):
        y = ad.zeros_like(x)
        for i in range(1, 200):
            y[i] = ad.sin(y[i - 1]) + x[i]
        return ad.sum(y * y)

    x = np.linspace(0, 1, 20_000)
    with ad.execution("numpy"):
        expected = ad.grad(f)(x)
    with ad.execution("xla"):
        assert_same(ad.grad(f)(x), expected)
    assert sizes[-1][1] < 100


def test_a_loop_is_not_rolled_if_that_would_copy_its_weights_or_keep_what_a_checkpoint_drops(sizes):
    def block(x):
        for _ in range(16):
            x = ad.sin(x)
        return x

    x, kept = ad.asarray(np.ones(4000)), []
    with ad.execution("xla"):
        for _ in range(6):
            kept.append(x := block(x))
        x.block_until_ready()
        y = ad.asarray(np.ones(200))
        for _ in range(40):
            y = ad.tanh(ad.asarray(np.eye(200)) @ y)
        y.block_until_ready()
    assert sizes[-2:] == [(96, 96), (80, 80)]


def test_a_loop_compiles_beside_an_input_that_xla_finds_it_does_not_need():
    with ad.execution("xla"):
        replaced = ad.asarray(np.array(1.0))
        replaced[...] = ad.scan(lambda carry, _: (ad.sin(carry), None), ad.asarray(np.array(0.5)), length=2)[0]
        np.testing.assert_allclose(replaced, np.sin(np.sin(0.5)))


def test_a_loop_over_empty_arrays_compiles():
    def step(carry, row):
        return ad.sin(carry) + row, (ad.concat([carry, row]), ad.stack([carry, row]), carry[::-1])

    with ad.execution("xla"):
        last, stacks = ad.scan(step, ad.zeros(0), np.zeros((3, 0)))
        assert [x.numpy().shape for x in (last, *stacks)] == [(0,), (3, 0), (3, 2, 0), (3, 0)]


def repeated(program, steps):
    def loss(inputs):
        total, vectors = 0.0, []
        for _ in range(steps):
            vector = run(program, AUTODIFF, inputs)[0]
            inputs, total = [vector, *inputs[1:]], total + ad.sum(vector * inputs[0])
            vectors.append(vector)
        return total + ad.sum(ad.cumsum(ad.stack(vectors, steps % 2), axis=steps % 2) ** 2) / steps

    return loss


@settings(max_examples=25)
@given(programs(max_steps=9, reads=False), st.integers(12, 14), st.integers(0, 1000))
def test_a_random_program_in_a_loop_is_the_same_rolled(program, steps, seed):
    graphs, original = [], planning.Program._run_on_numpy

    def both(self, data, undo):
        expected = QUIET.copy().run(Plan(self.graph), list(self.pick(data)))
        self._optimise()
        graphs.append(shorter := rolled(self.graph))
        results = QUIET.copy().run(Plan(shorter), list(self.pick(data)))
        assert_same(results, expected)
        assert len(shorter.body) < len(self.graph.body)
        assert_same(results, original(self, data, undo))
        return results

    with ad.execution("numpy"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("backends.costs.OPTIMISE_RUNS", 0)
        patch.setattr("backends.costs.SHARED_RUNS", 0)
        patch.setattr(planning.Program, "_run_on_numpy", both)
        ad.value_and_grad(repeated(program, steps))(arguments(seed))
    assert graphs


@settings(max_examples=3)
@given(programs(max_steps=4, reads=False), st.integers(0, 1000))
def test_a_random_program_in_a_loop_is_the_same_on_xla(program, seed):
    results = []
    for mode in ("numpy", "xla"):
        with ad.execution(mode):
            results.append(ad.value_and_grad(repeated(program, 12))(arguments(seed)))
    assert_same(*results)
