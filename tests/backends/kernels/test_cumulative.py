"""Scans of arrays that are large enough to be transposed, against NumPy."""

import numpy as np
import pytest

import autodiff as ad


@pytest.mark.parametrize(("shape", "axis"), [((3, 150, 80), 2), ((300, 40, 3), 1)])
def test_a_large_running_product_and_its_gradient(backend, shape, axis):
    rng = np.random.default_rng(0)
    x, weights = rng.uniform(0.8, 1.2, (2, *shape))
    y, pullback = ad.vjp(lambda x: ad.cumprod(x, axis=axis), x)
    expected = np.cumprod(x, axis)
    np.testing.assert_allclose(pullback(weights)[0], np.flip(np.flip(weights * expected, axis).cumsum(axis), axis) / x)
    np.testing.assert_allclose(y, expected)
