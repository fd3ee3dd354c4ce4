"""A backward pass that users' rules interrupt keeps the runs between them as graphs, and gives the same gradients."""

import numpy as np
import pytest

import autodiff as ad
from gradients.reverse.algebras import Careful

X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def blocks_are_used(monkeypatch):
    used, through_block = [], Careful._through_block
    monkeypatch.setattr(Careful, "_through_block", lambda *given: used.append(1) or through_block(*given))
    yield
    assert used


@ad.custom_gradient
def cube(x):
    return x**3, lambda grad: 3 * grad * x**2


def test_values_that_skip_a_rule_get_both_their_terms(backend):
    def f(x):
        y = ad.sin(x) * 2
        return ad.sum(ad.exp(cube(y + x) / 50) * y + x)

    for x in X * np.arange(1, 7)[:, None] / 6:
        y, slope = 2 * np.sin(x), 2 * np.cos(x)
        expected = np.exp((y + x) ** 3 / 50) * (slope + y * 3 * (y + x) ** 2 * (slope + 1) / 50) + 1
        np.testing.assert_allclose(ad.grad(f)(x), expected)


def test_a_rule_runs_on_every_call_and_may_change_what_it_gives():
    factors = iter([2, 3, None, 5, None, 7])

    @ad.custom_gradient
    def scaled(x, y):
        factor = next(factors)
        return x + y, lambda grad: (factor and factor * grad, grad)

    gradient = ad.grad(lambda x: ad.sum(scaled(x * x, x * 10) * 2))
    for factor in [2, 3, 0, 5, 0, 7]:
        np.testing.assert_allclose(gradient(X), 4 * factor * X + 20)


def test_masks_and_flat_points_pass_through_blocks(backend):
    masked = ad.grad(lambda x: ad.sum(ad.where(x > 0, cube(ad.sqrt(x)) * 2, 0) * 3))
    distance = ad.grad(lambda x: ad.sqrt(ad.sum(cube(x * 2 - x) ** 2)))
    for _ in range(4):
        np.testing.assert_allclose(masked(X), 9 * np.sqrt(np.maximum(X, 0)))
        assert distance(np.zeros(3)).tolist() == [0, 0, 0]


def test_an_outer_tape_sees_the_ops_of_a_block():
    curvature = ad.grad(ad.grad(lambda x: ad.sin(cube(2 * x + 1))))
    for x in np.linspace(0, 1, 5):
        u = 2 * x + 1
        assert curvature(x).item() == pytest.approx(24 * u * np.cos(u**3) - 36 * u**4 * np.sin(u**3))


def test_a_source_or_target_inside_a_block_gets_its_gradient():
    for _ in range(4):
        x = ad.asarray(X)
        with ad.GradientTape() as tape:
            tape.watch(x)
            y = x * 3
            z = y * y
            total = ad.sum(cube(z + y))
        dx, dy = tape.gradient([total, z], [x, y])
        expected = 3 * (9 * X**2 + 3 * X) ** 2 * (6 * X + 1) + 6 * X
        np.testing.assert_allclose([dx, dy], [3 * expected, expected])
