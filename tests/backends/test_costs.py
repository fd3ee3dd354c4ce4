"""What the planner's estimates keep on NumPy."""

import numpy as np
import pytest

import autodiff as ad
from backends import costs
from backends.xla import lowering
from tests.probes import counting


@pytest.fixture(autouse=True)
def default_mode():
    with ad.execution("auto"):
        yield


def determinant(rows):
    if len(rows) == 1:
        return rows[0][0]
    minors = [[row[:j] + row[j + 1 :] for row in rows[1:]] for j in range(len(rows))]
    return sum((-1) ** j * rows[0][j] * determinant(minor) for j, minor in enumerate(minors))


def test_jit_does_not_wait_for_a_compilation_that_would_take_too_long(monkeypatch):
    monkeypatch.setattr(costs, "JIT_WAIT", costs.COMPILE)
    a = np.random.default_rng(0).normal(size=(5, 5))
    with counting() as added:
        gradient = ad.jit(ad.grad(lambda a: determinant([list(row) for row in a])))(a)
        np.testing.assert_allclose(gradient, np.linalg.det(a) * np.linalg.inv(a).T)
    assert added.compilations == 0


def test_compiling_never_takes_much_longer_than_the_time_already_lost():
    for cost, saving in [(500e6, 70e3), (60e6, 100.0)]:
        assert costs.runs_on_numpy(cost, saving) * saving >= cost - costs.MAX_RISK - saving


def writes(xp, x):
    y, total = x * 1, 0
    for step, i in enumerate([5, 9, 2, 7, 3, 8]):
        total = total * 0.5 + xp.sin(y[i + 1])
        y[i] = step
    return y, total


@pytest.mark.parametrize("barriers", [True, False])
def test_writes_are_compiled_in_place_or_else_left_to_numpy(barriers, monkeypatch):
    monkeypatch.setattr(costs, "saving", lambda graph: 100.0)
    if not barriers:
        monkeypatch.setattr(lowering, "COPY_BYTES", 1 << 40)
    x, f = np.arange(200_000.0 + barriers), ad.jit(lambda x: writes(ad, x))
    f(x)[0].block_until_ready()
    with counting() as added:
        for actual, expected in zip(f(x), writes(np, x)):
            np.testing.assert_allclose(actual, expected)
    assert (added.xla_runs, added.numpy_runs) == (barriers, not barriers)
