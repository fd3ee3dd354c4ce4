"""Array functions in the hard places: zeros, ties, infinities, long axes, odd dtypes and bad arguments."""

import itertools

import numpy as np
import pytest

import autodiff as ad

inf, nan = np.inf, np.nan

GRADIENTS = {
    "std of equal values": (ad.std, [0.1, 0.1, 0.1], [0, 0, 0]),
    "std of one constant row": (lambda x: ad.std(x, 1).sum(), [[2, 2], [1, 3]], [[0, 0], [-0.5, 0.5]]),
    "std of huge and tiny values": (
        lambda x: ad.std(x, 1).sum(),
        [[1e200, 3e200], [1e-200, 3e-200]],
        [[-0.5, 0.5]] * 2,
    ),
    "prod that underflows": (ad.prod, [1e-200, 1e-200, 1e200], [1, 1, 0]),
    "prod beside a row with a zero": (lambda x: ad.prod(x, 1).sum(), [[2, 3], [0, 5]], [[3, 2], [5, 0]]),
    "sort with ties": (lambda x: ad.sort(x) @ np.arange(4.0), [2, 1, 2, 1], [2, 0, 3, 1]),
    "descending sort with ties": (lambda x: ad.sort(x, descending=True) @ np.arange(4.0), [2, 1, 2, 1], [0, 2, 1, 3]),
    "median ignores a root of zero": (lambda x: ad.median(ad.sqrt(x)), [0, 4, 9], [0, 0.25, 0]),
    "median beside infinities": (ad.median, [inf, 4, -inf], [0, 1, 0]),
    "quantile at an element ignores its neighbour": (lambda x: ad.quantile(x, 0.5), [inf, 4, -inf], [0, 1, 0]),
    "quantile at an element beside a root of zero": (lambda x: ad.quantile(ad.sqrt(x), 1.0), [0, 4], [0, 0.25]),
    "quantile in q": (lambda q: ad.quantile([0.0, 1, 3], q).sum(), [0, 0.7, 1], [2, 4, 4]),
    "nanmean": (lambda x: ad.nanmean(x**2), [1, nan, 3], [1, 0, 3]),
    "nanstd": (ad.nanstd, [1, nan, 3], [-0.5, 0, 0.5]),
    "nanvar beside a row of NaN": (lambda x: ad.nanvar(x, 1)[0], [[1, 3], [nan, nan]], [[-1, 1], [0, 0]]),
    "nanmax with ties": (ad.nanmax, [3, nan, 3], [0.5, 0, 0.5]),
    "tril ignores the other triangle": (lambda x: ad.tril(ad.log(x)).sum(), [[1, 0], [2, 4]], [[1, 0], [0.5, 0.25]]),
    "trace ignores the rest": (lambda x: ad.sqrt(x).trace(), [[1, 0], [0, 4]], [[0.5, 0], [0, 0.25]]),
    "select ignores the rest": (
        lambda x: ad.select([x > 0, x < 0], [ad.log(x), ad.sqrt(-x)]).sum(),
        [2, 0, -4],
        [0.5, 0, -0.25],
    ),
    "interp at knots and outside": (
        lambda x: ad.interp(x, [0, 1, 2], [0, 1, 4]).sum(),
        [-inf, 0, 1, 2, inf],
        [0, 1, 3, 3, 0],
    ),
    "interp with a repeated knot": (lambda xp: ad.interp(0.5, xp, [0, 1, 5]), [0, 1, 1], [-0.5, -0.5, 0]),
    "polyval at zero": (lambda x: ad.polyval([3, 2, 1], x).sum(), [0, 1], [2, 8]),
    "unique": (lambda x: ad.unique(x) @ np.array([1.0, 10]), [5, 2, 5], [10, 1, 0]),
    "trim_zeros": (lambda x: ad.trim_zeros(x).sum(), [0, 1, 0, 2, 0], [0, 1, 1, 1, 0]),
    "arange": (lambda x: ad.arange(x[0], x[1], x[2]).sum(), [1, 2.2, 0.5], [3, 0, 3]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_is_exact(name, backend):
    f, x, expected = GRADIENTS[name]
    for transform in [ad.grad] + [lambda f: ad.jacobian(f, mode="forward")] * (backend == "numpy"):
        np.testing.assert_allclose(transform(f)(np.array(x, float)), expected, 1e-12, 1e-15)


def test_third_derivatives_of_products_are_exact_at_zeros():
    x = np.array([0.0, 2, 0, 0])
    whole, running = np.zeros((2, 4, 4, 4))
    for i, j, k, other in itertools.permutations(range(4)):
        whole[i, j, k] = x[other]
        running[i, j, k] = x[other] + (other == 3)
    assert ad.jacobian(ad.hessian(ad.prod))(x).tolist() == whole.tolist()
    assert ad.jacobian(ad.hessian(lambda x: ad.cumprod(x).sum()))(x).tolist() == running.tolist()


def test_long_scans_and_convolutions_match_numpy(backend):
    x = 1 + np.random.default_rng(0).normal(size=6000) / 100
    t, wide = ad.asarray(x), x.reshape(20, 300)
    pairs = [
        (ad.cumsum(t), np.cumsum(x)),
        (ad.cumsum(t, reverse=True), np.cumsum(x[::-1])[::-1]),
        (ad.cumprod(t.reshape(wide.shape), 0), np.cumprod(wide, 0)),
        (ad.grad(lambda t: ad.cumprod(t).sum())(t), np.cumsum(np.cumprod(x)[::-1])[::-1] / x),
        (ad.convolve(t, t[:70]), np.convolve(x, x[:70])),
        (ad.correlate(t, t[5:]), np.correlate(x, x[5:])),
    ]
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, 1e-11)


def test_sorting_is_stable_in_every_dtype(backend):
    special = np.random.default_rng(0).choice([0.0, -0.0, 1.5, -2, inf, -inf, nan, -nan], (2, 600))
    whole = np.random.default_rng(1).integers(-(2**31), 2**31, (2, 600)) >> 28 << 28
    arrays = [special.astype(dtype) for dtype in ("f2", "f4", "f8")] + [whole + 1j * whole[::-1], whole > 0]
    arrays += [whole.astype(dtype) for dtype in ("i4", "u4", "i8")] + [np.sin(np.arange(1200.0)).reshape(2, 600)]
    for actual, x in zip([ad.argsort(x) for x in arrays], arrays, strict=True):
        np.testing.assert_array_equal(actual.numpy(), np.argsort(x, stable=True), strict=True)


def test_integers_and_booleans_keep_numpys_dtypes():
    for x in np.array([[3, 1, 4], [1, 5, 9]], np.int8), np.array([[True, False, True], [True, True, False]]):
        calls = [
            lambda m, x: m.cumsum(x), lambda m, x: m.prod(x, 0), lambda m, x: m.var(x), lambda m, x: m.median(x, 1),
            lambda m, x: m.tril(x), lambda m, x: m.diag(x[0]), lambda m, x: m.pad(x, 2, "mean"), lambda m, x: m.diff(x),
            lambda m, x: m.vecdot(x, x), lambda m, x: m.convolve(x[0], x[1]), lambda m, x: m.average(x, 0, x + True),
            lambda m, x: m.nansum(x), lambda m, x: m.nanmax(x), lambda m, x: m.isclose(x, 1), lambda m, x: m.kron(x, x),
            lambda m, x: m.unique(x, axis=1), lambda m, x: m.pad(x, 1, constant_values=1), lambda m, x: m.cov(x),
        ]  # fmt: skip
        for call in calls:
            np.testing.assert_allclose(call(ad, x).numpy(), call(np, x), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint64", "float32", "complex64"])
def test_differences_hold_in_dtypes_with_no_sign_or_no_order(dtype):
    x = np.array([3, 1, 20], dtype)
    for call in lambda m: m.polysub([1.0, 2.0], x), lambda m: m.pad(x, (5, 6), "reflect", reflect_type="odd"):
        np.testing.assert_array_equal(call(ad).numpy(), call(np), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ad.quantile(x, 1.5), ValueError, "range from 0 to 1"),
        (lambda x: ad.percentile(x, ad.exp(x + 9)).numpy(), ValueError, "range from 0 to 100.*test_array_edges"),
        (lambda x: ad.average(x, weights=x * 0).numpy(), ZeroDivisionError, "sum to zero"),
        (lambda x: ad.nanargmax(x * nan).numpy(), ValueError, "only NaN"),
        (lambda x: ad.take(x, [6]), IndexError, "out of bounds"),
        (lambda x: ad.take_along_axis(x, [[3]]), IndexError, "out of bounds"),
        (lambda x: ad.bincount([1, -1]), IndexError, "bin -1"),
        (lambda x: ad.split(x, 2, 1), ValueError, "array_split"),
        (lambda x: ad.pad(x, -1), ValueError, "non-negative"),
        (lambda x: ad.pad(x, 1, "edge", constant_values=1), ValueError, "takes no constant_values"),
        (lambda x: ad.repeat(x, -1), ValueError, "non-negative"),
        (lambda x: ad.tensordot(x, x, 1), ValueError, "sizes differ"),
        (lambda x: ad.cumulative_sum(x), ValueError, "axis is needed"),
        (lambda x: ad.fill_diagonal(x.numpy(), 0), TypeError, "only a Tensor"),
        (lambda x: ad.jit(ad.nonzero)(x), ad.TraceError, "placeholders"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ad.ones((2, 3)))


def test_a_key_that_equals_a_remembered_one_keeps_its_own_meaning():
    x, bound = ad.asarray(np.arange(6.0).reshape(3, 2)), ad.asarray(1)
    assert [x[key].shape for key in (1, 1, True, slice(bound), slice(1))] == [(2,), (2,), (1, 3, 2), (1, 2), (1, 2)]
    bound += 1
    assert x[:bound].shape == (2, 2)
    with pytest.raises(IndexError):
        x[1.0]


def test_the_namespace_describes_itself_as_the_standard_asks():
    xp = ad.ones(1).__array_namespace__(api_version="2025.12")
    info = xp.__array_namespace_info__()
    assert xp is ad and xp.__array_api_version__ == "2025.12" and info.default_device() in info.devices()
    assert set(info.dtypes(kind="real floating")) == {"float32", "float64"}
    assert xp.isdtype(xp.bfloat16, ("bool", "real floating")) and not xp.can_cast(xp.float64, xp.float32)
    assert xp.result_type(ad.ones(1, xp.float32), 1j, xp.int8) == xp.complex64
    assert xp.finfo(xp.complex64).eps == 2.0**-23 and xp.iinfo(ad.ones(1, xp.uint8)).max == 255
    found = xp.unique_all(ad.asarray([[2, nan], [2, nan]]))
    assert found.counts.tolist() == [2, 1, 1] and found.inverse_indices.shape == (2, 2)


def test_the_spread_of_equal_numbers_has_gradient_exactly_zero(backend):
    assert not ad.grad(ad.std)(np.full(7, 0.3, "float32")).numpy().any()


def test_a_half_precision_gather_counts_past_2048(backend):
    assert ad.grad(lambda b: ad.sum(b[np.zeros(5000, int)]))(np.ones(1, "float16")).item() == 5000
