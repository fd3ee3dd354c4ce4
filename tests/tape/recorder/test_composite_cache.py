"""A function whose ops are recorded again from memory behaves as if it had run."""

import numpy as np
import pytest

import autodiff as ad

CALLS = {
    "roll": lambda xp, x, y: xp.roll(x, 1, 0) + xp.roll(y, -2, axis=1),
    "stack": lambda xp, x, y: xp.stack([x, x]) + xp.stack([x, y]) + 2 * xp.stack([y, x]),
    "var": lambda xp, x, y: xp.var(x, 0, ddof=1) + xp.var(y, 0, ddof=0) + xp.var(x, axis=1, keepdims=True),
    "zeros": lambda xp, x, y: xp.zeros((3, 3), "float32") + xp.ones(3, dtype=xp.float64) * x,
    "keys": lambda xp, x, y: x[1] + x[-1] + y[:, 1:2] + y[:, 2:3] + x[::-1] + y[True],
    "norm": lambda xp, x, y: xp.linalg.norm(x, 1, 0) + xp.linalg.norm(x, None, 1) + xp.linalg.norm(y),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("budget", [7, 16_384])
def test_later_calls_with_other_values_are_right_wherever_a_cut_falls(name, budget, monkeypatch):
    monkeypatch.setattr("tape.recorder.log.NODE_BUDGET", budget)
    pairs = np.random.default_rng(0).normal(size=(12, 2, 3, 3))
    results = [CALLS[name](ad, *map(ad.asarray, pair)) for pair in pairs]
    for result, pair in zip(results, pairs):
        np.testing.assert_allclose(result, CALLS[name](np, *pair), strict=True)


def test_a_recalled_tensor_is_made_on_the_device_of_the_moment():
    for _ in range(3):
        assert ad.zeros(2).device == "cpu"
        with ad.device("cpu:1"):
            assert ad.zeros(2).device == "cpu:1"


def test_a_recalled_result_is_a_tensor_of_its_own():
    x = ad.asarray([1.0, 2.0])
    for _ in range(3):
        y = ad.roll(x, 0)
        y += 1
        assert (x.tolist(), y.tolist()) == ([1, 2], [2, 3])


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x, k: xp.zeros(k),
        lambda xp, x, k: xp.eye(3, k=k),
        lambda xp, x, k: xp.trace(x, k),
        lambda xp, x, k: xp.flip(x, k),
        lambda xp, x, k: xp.ones((k, k)),
        lambda xp, x, k: xp.roll(x, k, 0),
    ],
)
def test_a_tensor_that_stands_for_an_integer_is_read_on_every_call(f):
    x = np.arange(9.0).reshape(3, 3) ** 2
    for k in (0, 1, 0, 1):
        for given in (ad.asarray(k), ad.asarray(k) + 0):
            np.testing.assert_array_equal(f(ad, ad.asarray(x), given), f(np, x, k), strict=True)
