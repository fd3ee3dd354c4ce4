"""A program whose shapes keep changing borrows its rules from their families, and gets the same gradients."""

import numpy as np
import pytest

import autodiff as ad
from backends import planner
from gradients.derivative import Derivative
from gradients.shared_rules import MAX_RUNS, MEMBERS

PROGRAMS = {
    "a network": lambda xp, x, y: xp.mean(xp.tanh(xp.tanh(x @ y + y[0]) @ y.T) ** 2),
    "reductions": lambda xp, x, y: xp.sum(xp.max(x, 0) * xp.prod(y, 1) + xp.var(x, 0) * xp.cumsum(x, 0)),
    "indexing": lambda xp, x, y: xp.sum(xp.sin(x[np.arange(len(y)) % 2]) * y[:, :1] + xp.sum(x[:, None] * x[:1])),
    "joins": lambda xp, x, y: xp.sum(xp.exp(xp.concatenate([x, y.T])[1:] / 4) * xp.where(x[0] > 0, x[0], y[:, 0])),
    "reshapes": lambda xp, x, y: xp.sum(xp.cos(x.reshape(-1)[::2])) * xp.sum(xp.stack([x, 2 * x]) @ y),
    "linear algebra": lambda xp, x, y: xp.sum(xp.linalg.solve(x.T @ x + xp.eye(len(y)), y) * xp.linalg.norm(y)),
}
SIZES = [(5, 3, 4), (7, 4, 6), (9, 5, 3), (6, 7, 8), (11, 2, 5), (3, 8, 2), (2, 9, 7), (4, 4, 4), (2, 3, 1), (8, 6, 9)]


def differences(f, x, step=1e-6):
    basis = np.eye(x.size).reshape(-1, *x.shape) * step
    return np.reshape([(f(x + e) - f(x - e)) / (2 * step) for e in basis], x.shape)


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_right_at_every_new_size(name, monkeypatch):
    monkeypatch.setattr(planner, "run_shared", lambda *_, **__: None)
    f, rng = PROGRAMS[name], np.random.default_rng(0)
    monkeypatch.setattr(planner, "program_for", None)  # a failure of the op-by-op tier would fall back on a program
    for rows, inner, columns in SIZES:
        x, y = rng.normal(size=(rows, inner)), rng.normal(size=(inner, columns))
        dx, dy = ad.grad(lambda x, y: f(np, x, y), (0, 1))(x, y)
        np.testing.assert_allclose(dx, differences(lambda x: f(np, x, y), x), 1e-5, 1e-6)
        np.testing.assert_allclose(dy, differences(lambda y: f(np, x, y), y), 1e-5, 1e-6)


def test_no_rule_is_traced_once_its_family_is_known(monkeypatch):
    monkeypatch.setattr(planner, "run_shared", lambda *_, **__: None)
    traced, trace = [], Derivative._trace
    monkeypatch.setattr(Derivative, "_trace", lambda self, *key: traced.append(self) or trace(self, *key))
    gradient, y = ad.grad(lambda y, x: PROGRAMS["a network"](ad, x, y)), np.ones((3, 5))
    for rows in range(101, 102 + MEMBERS + MAX_RUNS):
        gradient(y, np.ones((rows, 3)))
    traced.clear()
    for rows in range(120, 140):
        gradient(y, np.ones((rows, 3)))
    assert traced == []


def test_a_nan_that_was_not_selected_adds_nothing_at_any_size():
    for size in range(41, 50):
        x = np.linspace(-1, 1, size)
        found = ad.grad(lambda x: ad.sum(ad.where(x > 0, ad.sqrt(x) * 2, 0) * 3))(x)
        np.testing.assert_allclose(found, np.where(x > 0, 3 / np.sqrt(np.abs(x) + (x <= 0)), 0))
