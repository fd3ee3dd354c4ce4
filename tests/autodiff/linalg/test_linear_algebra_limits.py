"""`ad.linalg` and `ad.fft` where formulas break down: singular, repeated, huge, empty and invalid inputs."""

import itertools
import math
import re

import jax
import numpy as np
import pytest
import scipy.linalg

import autodiff as ad
from autodiff import linalg

RNG = np.random.default_rng(0)
ROTATION = np.linalg.qr(RNG.normal(size=(3, 3)))[0]
C = np.array([1.0, 2.0, 3.0])
G = RNG.normal(size=(3, 3))


def symmetric(a):
    return (a + a.T) / 2


def rotated(*values):
    """A symmetric matrix whose repeated eigenvalues differ by rounding."""
    return ROTATION * values @ ROTATION.T


def forward_gradient(f):
    return ad.jacobian(f, mode="forward")


def hessians(f, x):
    """By each pair of modes."""
    pairs = itertools.product(["forward", "reverse"], repeat=2)
    return [ad.jacobian(ad.jacobian(f, mode=inner), mode=outer)(x).numpy() for inner, outer in pairs]


def differences(f, x, h=1e-5):
    steps = h * np.eye(x.size).reshape(-1, *x.shape)
    slopes = np.array([(f(ad.asarray(x + e)).numpy() - f(ad.asarray(x - e)).numpy()) / (2 * h) for e in steps])
    return slopes.reshape(x.shape + slopes.shape[1:])


@pytest.fixture
def on_numpy():
    with ad.execution("numpy"):
        yield


# fmt: off
EXACT = {
    "det": (linalg.det, [[1, 3, 0, 0], [2, 6, 0, 0], [0, 0, 3, 1], [0, 0, 1, 2]],
            [[30, -10, 0, 0], [-15, 5, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]),
    "norm": (lambda x: ad.sum(linalg.norm(x, axis=1)), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "eigenvalues": (lambda x: ad.sum(ad.exp(linalg.eigh(symmetric(x))[0])), np.diag([1, 1, 2]),
                    np.diag(np.exp([1, 1, 2]))),
    "eigenvector": (lambda x: ad.sum(linalg.eigh(symmetric(x))[1][:, 2] * C) ** 2, np.diag([1, 1, 3]),
                    [[0, 0, 1.5], [0, 0, 3], [1.5, 3, 0]]),
    "tied_largest": (lambda x: linalg.eigvalsh(symmetric(x))[-1], np.diag([1, 2, 2]), np.diag([0, 0.5, 0.5])),
    "graded": (lambda x: ad.sum(ad.log(linalg.eigvalsh(ad.diag(x * [1e-20, 2e-20, 1])))), [1, 1, 1], [1, 1, 1]),
    "cholesky": (lambda x: ad.sum(linalg.cholesky(symmetric(x))), [[4, 2], [2, 5]], [[3 / 16, 1 / 8], [1 / 8, 1 / 4]]),
    "qr": (lambda x: linalg.qr(x)[1][0, 2] ** 2, [[3, 1, 2], [4, 2, 1]], [[0.64, 0, 2.4], [-0.48, 0, 3.2]]),
    "pinv": (lambda x: ad.sum(linalg.pinv(x[:, None] * np.array([1, 2, 2]))), [3, 4], [-17 / 1125, -31 / 1125]),
    "pinv_of_identity": (lambda x: ad.sum(linalg.pinv(x, 0.1) * G), np.eye(3), -G),
    "nuclear": (lambda x: linalg.norm(x, "nuc"), ROTATION, ROTATION),
    "expm": (lambda x: ad.sum(linalg.expm(x) * G), np.zeros((3, 3)), G),
}
# fmt: on


@pytest.mark.parametrize("name", EXACT)
def test_hard_gradients_are_exact(name, backend):
    f, x, expected = EXACT[name]
    for gradient in [ad.grad(f), forward_gradient(f)][: 1 + (backend == "numpy")]:
        np.testing.assert_allclose(gradient(np.array(x, float)), expected, rtol=1e-9, atol=1e-12)


def leibniz(a):
    def sign(p):
        return (-1) ** sum(i > j for i, j in itertools.combinations(p, 2))

    return sum(sign(p) * math.prod(a[i, j] for i, j in enumerate(p)) for p in itertools.permutations(range(len(a))))


def derivatives(det, a, directions):
    """The gradient, differentiated along none, one, two... of the directions."""
    functions = [ad.grad(lambda x: ad.real(det(x) * (1 - 2j)))]
    for v in directions:
        functions.append(lambda x, f=functions[-1], v=v: ad.jvp(f, [x], [v])[1])
    return np.array([f(a).numpy() for f in functions])


@pytest.mark.parametrize("unit", [0, 1j])
@pytest.mark.parametrize("rank", range(5))
def test_det_has_the_polynomials_derivatives_at_every_rank(rank, unit, on_numpy):
    rng = np.random.default_rng(rank)
    left, right, *directions = rng.integers(-3, 4, (5, 4, 4)) + unit * rng.normal(size=(5, 4, 4)).round()
    a = left[:, :rank] @ right[:rank]
    expected = derivatives(leibniz, a, directions)
    np.testing.assert_allclose(derivatives(linalg.det, a, directions), expected, atol=1e-11 * np.abs(expected).max())


def test_det_hessian_at_rank_two(backend):
    a = np.add.outer(np.arange(4.0), np.arange(1.0, 5.0))
    expected = [[0, -1, -4, -1], [-1, 0, -9, -4], [-4, -9, 0, -1], [-1, -4, -1, 0]]
    np.testing.assert_allclose(ad.hessian(lambda x: linalg.det(a + ad.diag(x)))(np.zeros(4)), expected, atol=1e-9)


def test_cofactors_outlive_a_determinant_that_is_out_of_range(backend):
    a, cofactors = np.array([[1.0, 2], [3, 4]]), np.array([[4.0, -3], [-2, 1]])
    scales = np.array([1e-200, 1, 1e200])[:, None, None]
    np.testing.assert_allclose(ad.grad(lambda x: ad.sum(linalg.det(x)))(a * scales), cofactors * scales, rtol=1e-11)


@pytest.mark.parametrize("p", [2, 3, 0.5, -2])
def test_norms_neither_overflow_nor_underflow(p, backend):
    x, scales = np.array([3.0, -4.0]), np.array([[1e-30], [1], [1e30]])
    size = np.linalg.norm(x, p)
    sizes, pullback = ad.vjp(lambda x: linalg.norm(x, p, axis=1), (x * scales).astype("float32"))
    (gradient,) = pullback(np.ones(3, "float32"))
    np.testing.assert_allclose(sizes, size * scales[:, 0], rtol=1e-5)
    np.testing.assert_allclose(gradient, [np.sign(x) * (np.abs(x) / size) ** (p - 1)] * 3, rtol=1e-5)


@pytest.mark.parametrize("dtype", [float, complex])
def test_every_norm_has_gradient_zero_at_zero(dtype, on_numpy):
    cases = [((3,), p) for p in (None, 1, 3, 0.5, -1, np.inf)] + [((2, 3), p) for p in ("fro", "nuc", 2, -2, 1)]
    for shape, p in cases:
        x = np.zeros(shape, dtype)
        size, gradient = ad.value_and_grad(linalg.norm)(x, p)
        assert size == 0 == ad.jvp(lambda x: linalg.norm(x, p), [x], [x + 1])[1]
        assert not gradient.numpy().any()


def eigh(x):
    return linalg.eigh(symmetric(x))


def top_vector(x):
    return (eigh(x)[1][:, -1] @ C) ** 2


def rebuilt(x, function=lambda w: w):
    w, v = eigh(x)
    return ad.sum((v * function(w)) @ v.T * G)


def rebuilt_from_svd(x, function=lambda s: s):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return ad.sum((u * function(s)) @ vh * G[: len(u), : vh.shape[1]])


def value_and_vector(x):
    w, v = eigh(x)
    return ad.sum(ad.exp(w)) + (v[:, -1] @ C) ** 2


def projector_on_complement(x):
    rest = linalg.qr(x, "complete").Q[:, 1:]
    return ad.sum(rest @ rest.T * G)


TIED, NULL = [np.diag([1.0, 1, 3]), rotated(1, 1, 3)], [np.diag([0.0, 0, 3]), rotated(0, 0, 3)]
ORDERS = {  # functions that are smooth at these points, and how many orders of their derivatives must be finite
    "largest_eigenvalue": (lambda x: eigh(x)[0][-1] ** 3, TIED + NULL, 2),
    "simple_eigenvector": (top_vector, TIED + NULL, 2),
    "spectral_norm": (lambda x: linalg.norm(x, 2) ** 2, [*TIED, *NULL, NULL[1][:2]], 2),
    "nuclear_norm": (lambda x: linalg.norm(x, "nuc"), [*TIED, np.eye(3)[:2]], 2),
    "pinv": (lambda x: ad.sum(linalg.pinv(x) * G), TIED, 2),
    "expm": (lambda x: ad.sum(linalg.expm(x) * G), TIED + NULL, 2),
    "complement": (projector_on_complement, [np.eye(3, 1), np.ones((3, 1))], 2),
    "simple_general_eigenvalue": (lambda x: ad.max(ad.real(linalg.eigvals(x))), TIED, 2),
    "sum_of_exponentials": (lambda x: ad.sum(ad.exp(eigh(x)[0])), TIED, 1),
    "sum_of_squares": (lambda x: ad.sum(linalg.eigvalsh(symmetric(x)) ** 2), NULL, 1),
    "singular_squares": (lambda x: ad.sum(linalg.svdvals(x) ** 2), [*TIED, *NULL, NULL[0][1:]], 1),
    "general_squares": (lambda x: ad.real(ad.sum(linalg.eigvals(x) ** 2)), TIED, 1),
    "values_and_simple_vector": (value_and_vector, TIED + NULL, 1),
    "simple_singular_vector": (lambda x: (linalg.svd(x).U[:, 0] @ C) ** 2, [*TIED, *NULL, NULL[1][:, :2]], 1),
    "null_vector": (lambda x: (linalg.svd(x).Vh[-1] @ C) ** 2, [np.eye(2, 3), np.eye(4, 3) * [2, 1, 0]], 1),
    "rebuilt": (rebuilt, TIED + NULL, 0),
    "matrix_function": (lambda x: rebuilt(x, ad.sin), TIED + NULL, 0),
    "rebuilt_from_svd": (rebuilt_from_svd, [*TIED, *NULL, NULL[0][:, 1:], np.zeros((3, 1))], 0),
    "jordan_block": (lambda x: ad.real(ad.sum(linalg.eigvals(x) ** 2)), [np.eye(2, k=1), np.tri(2).T], 0),
}


@pytest.mark.parametrize("name", ORDERS)
def test_derivatives_at_repeated_values_are_right_or_nan(name, on_numpy):
    f, points, finite_orders = ORDERS[name]
    for x in points:
        first = [ad.grad(f)(x).numpy(), forward_gradient(f)(x).numpy()], differences(f, x)
        second = hessians(f, x), differences(lambda y: ad.asarray(differences(f, y.numpy(), 1e-3)), x, 1e-3)
        for order, (results, expected) in enumerate([first, second], 1):
            for result in results:
                known = ~np.isnan(result)
                assert known.all() or order > finite_orders
                np.testing.assert_allclose(result[known], expected[known], atol=1e-3 * (1 + np.abs(expected).max()))


@pytest.mark.parametrize("x", TIED + NULL)
def test_reverse_mode_ignores_free_vectors_that_have_no_weight(x, on_numpy):
    truncated = lambda s: ad.where(s > 2, s, 0)
    for f in (
        lambda x: (C @ eigh(x)[1])[-1] ** 2,
        lambda x: rebuilt(x, truncated),
        lambda x: rebuilt_from_svd(x, truncated),
    ):
        np.testing.assert_allclose(ad.grad(f)(x), differences(f, x), atol=1e-7)


def test_xla_keeps_what_is_known_at_repeated_values_apart_from_what_is_not():
    with ad.execution("xla"):
        known, unknown = ad.hessian(top_vector)(TIED[1]).numpy(), ad.grad(rebuilt)(NULL[0]).numpy()
    np.testing.assert_allclose(known, differences(ad.grad(top_vector), TIED[1]), atol=1e-6)
    assert np.isnan(unknown).any()


def test_expm_of_large_and_far_from_normal_matrices(backend):
    a = np.array([[[1, 1e8], [0, -1]], [[0, 300], [-300, 0]], [[-1e7, 0], [1, -1]], [[1e-20, 0], [0, 0]]])
    np.testing.assert_allclose(linalg.expm(a), scipy.linalg.expm(a), rtol=1e-8)


def test_cholesky_raises_at_the_call_unless_unchecked(backend):
    a = np.array([[[4.0, 0], [2, 2]], [[1, 0], [2, 1]]])
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        linalg.cholesky(a)
    np.testing.assert_array_equal(linalg.cholesky(a, check=False), [[[2, 0], [1, 1]], [[np.nan, 0], [np.nan] * 2]])
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        ad.jit(linalg.cholesky)(a[1]).numpy()


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 2), (50, 50)])
def test_a_singular_system_fails_at_the_read_and_names_its_line(shape, backend):
    a, b = np.ones(shape), np.ones(shape[-1])
    *failing, fine = linalg.solve(a, b), linalg.inv(a), linalg.solve_triangular(a - 1, b), linalg.det(a)
    for result in failing:
        with pytest.raises(linalg.LinAlgError, match=rf"Singular matrix.*{re.escape(__file__)}:\d+"):
            result.numpy()
    assert not fine.numpy().any()


UNARY = "det slogdet inv eigh eigvalsh eig eigvals svd svdvals qr pinv expm matrix_rank matrix_norm"


def everything(a):
    results = {name: getattr(linalg, name)(a) for name in UNARY.split()}
    return results | {
        "solve": linalg.solve(a, a),
        "solve_triangular": linalg.solve_triangular(a, a, lower=True),
        "cholesky": linalg.cholesky(a, check=False),
        "nuclear": linalg.matrix_norm(a, ord="nuc"),
    }


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (2, 0, 0)])
def test_empty_matrices_give_numpys_results(shape, backend):
    a = np.zeros(shape)
    results = everything(a)
    for name in ("det", "slogdet", "inv", "eigh", "eig", "svd", "qr", "pinv", "cholesky", "matrix_norm"):
        for got, expected in zip(*map(jax.tree.leaves, (results[name], getattr(np.linalg, name)(a))), strict=True):
            np.testing.assert_array_equal(got, expected)
            assert got.shape == expected.shape
    with ad.execution("numpy"):
        total = lambda a: sum(ad.sum(ad.abs(x)) for x in jax.tree.leaves(everything(a)))
        assert ad.grad(total)(a).numpy().shape == shape


def test_a_matrix_that_is_not_finite_spoils_only_itself_on_both_backends():
    a = np.tile([[4.0, 1], [1, 3]], (6, 1, 1))
    a[1, 0, 0], a[2, 1, 0], a[3, 0, 1], a[4, 1, 1], a[5, 1, 0] = np.nan, np.nan, np.nan, np.inf, -np.inf
    outcomes = []
    for mode in ("numpy", "xla"):
        with ad.execution(mode):
            outcomes.append(jax.tree.map(np.asarray, everything(a)))
    for name, result in outcomes[0].items():
        for x, y in zip(jax.tree.leaves(result), jax.tree.leaves(outcomes[1][name])):
            assert np.isfinite(x[0]).all()
            if name in ("inv", "solve"):  # builds of LAPACK differ in whether they pivot on a NaN
                assert np.isnan(x[1]).any() and np.isnan(y[1]).any()
                x, y = np.delete(x, 1, 0), np.delete(y, 1, 0)
            np.testing.assert_allclose(x, y, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.inv(np.ones((2, 3))), linalg.LinAlgError, "square"),
        (lambda: linalg.svd(np.ones(3)), linalg.LinAlgError, "needs a matrix"),
        (lambda: linalg.solve(np.ones((4, 3, 3)), np.ones((4, 3))), ValueError, r"b\[..., None\]"),
        (lambda: linalg.lstsq(np.ones((4, 3)), np.ones(3)), linalg.LinAlgError, "4 rows"),
        (lambda: linalg.cho_solve(np.eye(2), np.ones(2)), TypeError, "pair"),
        (lambda: linalg.qr(np.eye(2), "economic"), ValueError, "mode"),
        (lambda: linalg.eigh(np.eye(2), "X"), ValueError, "UPLO"),
        (lambda: linalg.norm(np.eye(2), 3), ValueError, "ord"),
        (lambda: linalg.norm(np.ones(2), "fro"), ValueError, "ord"),
        (lambda: linalg.norm(np.ones((2, 2, 2)), 1), ValueError, "vector_norm"),
        (lambda: ad.fft.fft(np.ones(3), 0), ValueError, "at least one point"),
        (lambda: ad.fft.fft(np.ones(3), norm="unit"), ValueError, "norm"),
        (lambda: ad.fft.rfft(np.ones(3, complex)), TypeError, "real"),
        (lambda: ad.fft.fft2(np.ones(3)), IndexError, "axis"),
    ],
)
def test_bad_arguments_are_reported_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("order", [2, 3, 4])
def test_a_singular_matrix_in_a_long_stack_spoils_no_other(order):
    stack = np.random.default_rng(0).normal(size=(10, 30, order, order))
    stack[[0, 7], [5, 29], -1] = 0
    cofactors = np.empty_like(stack)
    for i, j in np.ndindex(order, order):
        cofactors[..., i, j] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(stack, i, -2), j, -1))
    np.testing.assert_allclose(ad.grad(lambda a: ad.linalg.det(a).sum())(stack), cofactors, atol=1e-10)
    definite, failed = stack @ stack.mT + np.eye(order), np.linalg.det(stack) == 0
    factors = ad.linalg.cholesky(np.where(failed[..., None, None], -definite, definite), check=False).numpy()
    np.testing.assert_allclose(factors[~failed], np.linalg.cholesky(definite[~failed]), atol=1e-10)
    assert failed.sum() == 2 and np.isnan(factors[failed][:, 0, 0]).all()
