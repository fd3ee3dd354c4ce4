"""Large reductions and products are lowered in other forms than small ones."""

import itertools

import numpy as np
import pytest
import scipy.special

import autodiff as ad
from backends.kernels.reductions_numpy import reduced, summed


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_each_form_of_reduction_matches_numpy(backend, name):
    x = np.random.default_rng(0).normal(size=(64, 3, 20, 2, 16)).astype(np.float32)
    x[1, 2, 3, 1, 4], x[9, 0, 0, 0, 0] = np.nan, np.inf
    results = {axes: getattr(ad, name)(x, axes) for axes in [(1, 3), 3, 4, 0, (0, 2), (0, 4)]}
    for axes, result in results.items():
        np.testing.assert_allclose(result.numpy(), getattr(np, name)(x, axes), atol=3e-4, strict=True)


@pytest.mark.parametrize("shape", [(131, 301), (5000, 7)])
def test_large_maxima_and_softmaxes_keep_infinities_and_nans(backend, shape):
    x = 40 * np.random.default_rng(0).normal(size=shape)
    x[1, -1], x[2, 3], x[3], x[4, :-1] = np.nan, np.inf, -np.inf, -np.inf
    results = ad.max(x, 1), ad.min(x, 1), ad.special.logsumexp(x, 1), ad.nn.softmax(x[4:], 1)
    expected = x.max(1), x.min(1), scipy.special.logsumexp(x, 1), scipy.special.softmax(x[4:], 1)
    for a, b in zip(results, expected):
        np.testing.assert_allclose(a.numpy(), b, rtol=1e-9)


def test_a_product_with_a_long_vector_does_not_drift(backend):
    x = np.full(3_000_000, 0.1, np.float32)
    v, columns = ad.asarray(x), ad.asarray(np.full((len(x), 2), 0.1, np.float32))
    for product, shape in [(v @ v, ()), (v @ columns, (2,)), (v[None] @ columns, (1, 2)), (columns.T @ v, (2,))]:
        np.testing.assert_allclose(product.numpy(), np.full(shape, 30_000, np.float32), rtol=2e-3, strict=True)


@pytest.mark.parametrize(
    "left, right", [("1n", "n"), ("1n", "n1"), ("n", "2n3"), ("21n", "2n3"), ("23n", "2n1"), ("21n", "n")]
)
def test_a_stack_of_products_with_long_vectors_does_not_drift(backend, left, right):
    shapes = [[300_001 if size == "n" else int(size) for size in shape] for shape in (left, right)]
    a, b = (np.full(shape, 0.7, np.float32) for shape in shapes)
    a[..., -1], b.flat[::7] = 1000, 1
    np.testing.assert_allclose((ad.asarray(a) @ b).numpy(), (a.astype(float) @ b).astype(a.dtype), 1e-4, strict=True)


@pytest.mark.parametrize("row, dtype", [((), "float32"), ((4,), "float32"), ((), "complex64")])
@pytest.mark.parametrize("places", [2, 50_000])
def test_a_long_scatter_does_not_drift(backend, row, dtype, places):
    ids = np.arange(600_000) % places
    sums = ad.segment_sum(np.full((len(ids), *row), 0.1, dtype), ids, places)
    assert sums.dtype == dtype
    np.testing.assert_allclose(sums.numpy().T, np.broadcast_to(0.1 * np.bincount(ids), (*row, places)), 1e-6)


def test_a_large_stack_times_a_matrix(backend):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in [(4, 128, 128), (128, 130)])
    np.testing.assert_allclose((ad.asarray(a).mT @ b).numpy(), a.mT @ b, atol=1e-11, strict=True)


@pytest.mark.parametrize("reduce", [ad.sum, ad.max, lambda x: ad.sum(ad.nn.layer_norm(x) + x)])
@pytest.mark.parametrize("size", [20_011, 262_114])
def test_reducing_a_product_with_a_stretched_vector_does_not_crash(reduce, size):
    x, one = ad.asarray(np.ones(size, np.float32)), ad.asarray(np.ones(1, np.float32))
    with ad.execution("xla"):
        assert reduce(x * one * x).item() == (1 if reduce is ad.max else size)


def test_stretching_the_sum_of_a_long_vector_does_not_crash():
    x = np.ones(262_114, np.float32)
    with ad.execution("xla"):
        gradient = ad.grad(lambda y: ad.sum(ad.nn.softmax(y) * x))(x)
        np.testing.assert_allclose(gradient.numpy(), 0, atol=1e-9)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_complex_numbers_are_ranked_as_numpy_ranks_them(name, backend):
    x = np.array([[1 + 1j, 1 + 2j, 1 + 2j, 0.5], [3, complex(0, np.nan), -1, np.nan], [2 - 1j, 2, 2 - 3j, 5]])
    np.testing.assert_array_equal(getattr(ad, name)(x, 1), getattr(np, name)(x, 1))


@pytest.mark.parametrize("shape", [(300, 5), (300, 40), (20, 300), (1301, 7), (3, 1301, 3), (6, 9, 4, 9, 5), (1, 5000)])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_numpy_reductions_over_every_set_of_axes(shape, layout):
    x = np.asarray(np.random.default_rng(0).normal(size=shape), np.float32, layout)
    x.flat[77] = np.nan
    for axes in [axes for k in range(x.ndim + 1) for axes in itertools.combinations(range(x.ndim), k)]:
        np.testing.assert_allclose(summed(x, axes), x.sum(axes, float).astype(x.dtype), atol=2e-4, strict=True)
        flags = [(np.logical_and, x > -2), (np.logical_and, x != 0), (np.logical_or, x > 2), (np.logical_or, x > 9)]
        for ufunc, operand in [(np.maximum, x), (np.minimum, x), (np.maximum, x > 2), *flags]:
            np.testing.assert_array_equal(reduced(ufunc, operand, axes), ufunc.reduce(operand, axes), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_large_selection_with_operands_that_broadcast(dtype):
    rng, shapes = np.random.default_rng(0), [(), (90,), (70, 1), (70, 90)]
    for shape, *others in itertools.product(shapes, repeat=3):
        x, y = (rng.choice(np.array([-0.0, 0, 1.5, np.nan, -np.inf], dtype), size) for size in others)
        for condition in (rng.random(shape) < 0.5, np.ones(shape, bool)):
            with ad.execution("numpy"):
                found, expected = ad.where(condition, ad.asarray(x), y).numpy(), np.where(condition, x, y)
            assert found.shape == expected.shape and found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("left, right", [((1, 1), (1, 3)), ((3, 1), (1, 1)), ((3, 1), (1,)), ((1,), (1, 3))])
def test_zero_times_nan_is_nan_in_a_product_with_one_element(backend, left, right):
    for a, b in [(0.0, np.nan), (np.nan, 0.0)]:
        assert np.isnan((ad.full(left, a) @ ad.full(right, b)).numpy()).all()


def test_a_transposed_matrix_times_a_long_column_does_not_drift(backend):
    a, b = (ad.asarray(np.full((100_000, columns), 0.1, np.float32)) for columns in (2, 1))
    np.testing.assert_allclose((a.T @ b).numpy(), 1000, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("left, right", [("n2", "n2"), ("n3", "n3"), ("2n3", "2n3"), ("n3", "2n2"), ("n1", "n3")])
@pytest.mark.parametrize("size", [30_000, 250_001])
def test_a_tiny_product_of_long_matrices_does_not_drift_on_xla(left, right, size, dtype):
    a, b = (np.full([size if n == "n" else int(n) for n in shape], 0.7, dtype) for shape in (left, right))
    a[..., -1, 0], b.flat[::7] = 1000, 1
    with ad.execution("xla"):
        product = ad.jit(lambda a, b: a.mT @ b)(a, b).numpy()
    np.testing.assert_allclose(product, (a.mT.astype(complex) @ b), 1e-5)
    assert product.dtype == dtype


def test_a_complex_matrix_times_a_long_vector_does_not_drift(backend):
    a, b = ad.asarray(np.full((200_000, 4), 0.7j, np.complex64)), np.ones(200_000, np.complex64)
    np.testing.assert_allclose((a.T @ b).numpy(), 140_000j, rtol=1e-4)


@pytest.mark.parametrize("rows", [2, 8, 32])
def test_a_column_below_the_length_of_blocks_drifts_no_more_than_a_vector_on_xla(rows):
    a, b = np.full((65_000, rows), 0.7, np.float32), np.ones((65_000, 1), np.float32)
    with ad.execution("xla"):
        product = ad.jit(lambda a, b: a.T @ b)(a, b).numpy()
    np.testing.assert_allclose(product, np.full((rows, 1), 45_500, np.float32), 1e-4, strict=True)


@pytest.mark.parametrize("stack", [(), (2,)])
def test_the_gradient_of_a_filter_on_a_long_signal_does_not_drift(backend, stack):
    signal = np.full((*stack, 1_000_003), 0.7, np.float32)
    signal[..., -1] = 1000
    gradient = lambda x: ad.grad(lambda taps: ad.sum(ad.convolve(x, taps, "valid")))(np.ones(2, np.float32))
    found = (ad.vmap(gradient) if stack else gradient)(signal)
    expected = np.stack([signal[..., 1:].sum(-1, float), signal[..., :-1].sum(-1, float)], -1)
    np.testing.assert_allclose(found.numpy(), expected.astype(np.float32), 1e-4, strict=True)
