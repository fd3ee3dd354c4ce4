"""Elementwise ops whose kernels take other forms on large arrays."""

import operator

import numpy as np
import pytest
import scipy.stats

import autodiff as ad
from backends import planner


@pytest.mark.parametrize(
    "shapes",
    [((40, 1, 3), (30, 3)), ((40, 30, 1), (40, 30, 4)), ((1501, 2), (2,)), ((7, 101, 24), (1, 24)), ((3,), (1501, 3))],
)
@pytest.mark.parametrize("dtype", ["float32", "int16", "complex128"])
def test_arithmetic_that_broadcasts_beside_a_short_axis(shapes, dtype):
    a, b = (np.random.default_rng(len(shape)).integers(1, 99, shape).astype(dtype) for shape in shapes)
    with ad.execution("numpy"):
        for function in (operator.add, operator.sub, operator.mul, operator.truediv):
            np.testing.assert_array_equal(function(ad.asarray(a), ad.asarray(b)).numpy(), function(a, b), strict=True)


def test_gelu_and_its_slope_are_accurate_everywhere_when_computed_together(backend):
    x = np.append(np.linspace(-12, 12, 70_001), [0.918228655, -0.918228655, 1e30, np.nan]).astype(np.float32)
    together = ad.jit(lambda x: (ad.nn.gelu(x), ad.grad(lambda x: ad.sum(ad.nn.gelu(x)))(x)))
    for _ in range(3):
        value, slope = (y.numpy() for y in together(x))
    assert "GeluAndSlope" in [op.schema.name for op in planner.programs.contents()[-1].graph.signatures()]
    wide = x.astype(float)
    below, moment = scipy.stats.norm.cdf(wide), wide * scipy.stats.norm.pdf(wide)
    allowed = 5e-7 * (1 + np.minimum(wide, 0) ** 2 / 4)  # the rounding of `x * x` grows in the exponential
    assert not (np.abs(value - wide * below) > allowed * np.abs(wide * below)).any()
    assert not (np.abs(slope - below - moment) > allowed * (below + np.abs(moment))).any()
    assert np.flatnonzero(np.isnan(value)) == np.flatnonzero(np.isnan(slope)) == len(x) - 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_slopes_of_tanh_and_sigmoid_keep_their_tails(backend, dtype):
    x = np.append(np.linspace(-40, 40, 2001), [-1e4, 1e4, np.inf, -np.inf]).astype(dtype)
    with np.errstate(over="ignore"):
        slopes = {ad.tanh: np.cosh(x.astype(float)) ** -2, ad.nn.sigmoid: np.cosh(x.astype(float) / 2) ** -2 / 4}
    for function, expected in slopes.items():
        found = ad.grad(lambda x: ad.sum(function(x)))(x)
        np.testing.assert_allclose(found.numpy(), expected, 10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["hypot", "logaddexp"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("extremes", [False, True])
def test_functions_of_two_long_arrays_match_numpys(name, dtype, extremes):
    limits = np.finfo(dtype)
    special = [0, limits.tiny, limits.tiny**0.6, limits.max / 2, np.inf, np.nan] if extremes else []
    values = np.append(np.geomspace(1e-3, 1e3, 40), special).astype(dtype)
    a, b = np.meshgrid(*[np.append(values, -values)] * 2)
    with ad.execution("numpy"), np.errstate(all="ignore"):
        result, expected = getattr(ad, name)(ad.asarray(a), ad.asarray(b)).numpy(), getattr(np, name)(a, b)
    cancelled = 4 * limits.eps if name == "logaddexp" else 0
    np.testing.assert_allclose(result, expected, rtol=4 * limits.eps, atol=cancelled, strict=True)
