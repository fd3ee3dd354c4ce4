"""`ad.linalg` and `ad.fft` on ordinary inputs: values against NumPy and SciPy, derivatives against differences."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.linalg

import autodiff as ad

SCIPY = {name: getattr(scipy.linalg, name) for name in ("cho_solve", "expm", "solve_triangular")}
NUMPY = SimpleNamespace(linalg=SimpleNamespace(**vars(np.linalg), **SCIPY), fft=np.fft)
NORMS = (None, "ortho", "forward", "backward")


def draw(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    x = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


def dominant(a):
    return a + 9 * np.eye(a.shape[-1], dtype=a.dtype)


def completed(m, a):
    """A full SVD, with the part that any basis may fill replaced by its projector."""
    u, s, vh = m.linalg.svd(a)
    k = s.shape[-1]
    return u[..., :k], vh[..., :k, :], u[..., k:] @ u[..., k:].mT.conj(), vh[..., k:, :].mT.conj() @ vh[..., k:, :]


# A name, the function of a namespace and its arguments, and their shapes.
CASES = {
    "solve_vector": (lambda m, a, b: m.linalg.solve(a, b), (3, 3), (3,)),
    "solve_stack_one_vector": (lambda m, a, b: m.linalg.solve(a, b), (2, 3, 3), (3,)),
    "solve_one_matrix_stack": (lambda m, a, b: m.linalg.solve(a, b), (3, 3), (2, 3, 2)),
    "solve_broadcast": (lambda m, a, b: m.linalg.solve(a, b), (2, 1, 3, 3), (2, 3, 1)),
    "solve_shared_factors": (lambda m, a, b: m.linalg.solve(dominant(a / 3), b), (50, 50), (50, 2)),
    "solve_triangular": (lambda m, a, b: m.linalg.solve_triangular(dominant(a), b, "C"), (3, 3), (3,)),
    "solve_unit": (lambda m, a, b: m.linalg.solve_triangular(a, b, lower=True, unit_diagonal=True), (3, 3), (3, 2)),
    "cho_solve": (lambda m, a, b: m.linalg.cho_solve((dominant(a), False), b), (3, 3), (3, 2)),
    "inv": (lambda m, a: (m.linalg.inv(a), m.linalg.inv(a[0])), (2, 3, 3)),
    "det": (lambda m, a: (m.linalg.det(a), m.linalg.det(a[0, :1, :1])), (2, 4, 4)),
    "slogdet": (lambda m, a: m.linalg.slogdet(a), (2, 3, 3)),
    "cholesky": (lambda m, a: m.linalg.cholesky(dominant(a)), (2, 3, 3)),
    "cholesky_upper": (lambda m, a: m.linalg.cholesky(dominant(a), upper=True), (3, 3)),
    "eigh": (lambda m, a: m.linalg.eigh(a), (2, 3, 3)),
    "eigh_upper": (lambda m, a: (m.linalg.eigh(a, "U"), m.linalg.eigvalsh(a, "U")), (3, 3)),
    "eig": (lambda m, a: (m.linalg.eig(a), m.linalg.eigvals(a)), (2, 3, 3)),
    "svd_square": (lambda m, a: m.linalg.svd(a), (2, 3, 3)),
    "svd_tall": (lambda m, a: m.linalg.svd(a, full_matrices=False), (4, 2)),
    "svd_wide": (lambda m, a: (m.linalg.svd(a, full_matrices=False), m.linalg.svdvals(a)), (3, 4)),
    "svd_full_tall": (completed, (4, 2)),
    "svd_full_wide": (completed, (2, 5)),
    "qr_tall": (lambda m, a: (m.linalg.qr(a), m.linalg.qr(a, "r")), (2, 4, 3)),
    "qr_wide": (lambda m, a: m.linalg.qr(a), (2, 4)),
    "qr_complete": (lambda m, a: m.linalg.qr(a, "complete"), (5, 2)),
    "qr_raw": (lambda m, a: (m.linalg.qr(a, "raw"), m.linalg.qr(a.T, "raw")), (3, 2)),
    "pinv": (lambda m, a: (m.linalg.pinv(a), m.linalg.pinv(a[0].T)), (2, 4, 3)),
    "pinv_low_rank": (lambda m, a, b: m.linalg.pinv(a @ b, rtol=1e-5), (4, 2), (2, 3)),
    "pinv_truncated": (lambda m, a: m.linalg.pinv(a, rcond=0.6), (4, 3)),
    "pinv_hermitian": (lambda m, a: m.linalg.pinv(a, hermitian=True), (3, 3)),
    "lstsq_tall": (lambda m, a, b: [m.linalg.lstsq(a, b)[k] for k in (0, 1, 3)], (5, 2), (5,)),
    "lstsq_wide": (lambda m, a, b: m.linalg.lstsq(a, b)[:2], (2, 4), (2, 3)),
    "lstsq_low_rank": (lambda m, a, b, c: m.linalg.lstsq(a @ b, c, 1e-5)[0], (5, 2), (2, 3), (5,)),
    "expm": (lambda m, a: (m.linalg.expm(a), m.linalg.expm(3 * a[0])), (2, 3, 3)),
    "matrix_power": (lambda m, a: [m.linalg.matrix_power(dominant(a) / 9, n) for n in (-3, 0, 1, 6)], (2, 2, 2)),
    "multi_dot": (lambda m, *parts: m.linalg.multi_dot(parts), (2,), (2, 5), (5, 1), (1, 3)),
    "tensor_systems": (
        lambda m, a, b: (m.linalg.tensorinv(a, 1), m.linalg.tensorsolve(a, b, axes=(0,))),
        (4, 2, 2),
        (2, 2),
    ),
    "products": (
        lambda m, a, b: (m.linalg.cross(a, b), m.linalg.outer(b, b), m.linalg.trace(a), m.linalg.diagonal(a, offset=1)),
        (2, 2, 3),
        (3,),
    ),
    "vector_norms": (lambda m, x: [m.linalg.norm(x, p, 0) for p in (None, 1, 3, 0.5, -2, np.inf, -np.inf, 0)], (3, 2)),
    "matrix_norms": (
        lambda m, x: [m.linalg.norm(x, p, (2, 0), True) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)],
        (3, 2, 4),
    ),
    "standard_norms": (lambda m, x: (m.linalg.vector_norm(x, axis=(0, 2), ord=3), m.linalg.matrix_norm(x)), (2, 3, 2)),
    "cond": (lambda m, a: [m.linalg.cond(a, p) for p in (None, -2, 1, "fro")], (3, 3)),
    "fft": (lambda m, x: (m.fft.fft(x), m.fft.ifft(x, 7, 0, "ortho"), m.fft.fft(x, 2, norm="forward")), (3, 4)),
    "fftn": (lambda m, x: (m.fft.fftn(x), m.fft.ifft2(x, (3, 2)), m.fft.fftn(x, axes=(1, 1))), (2, 3, 2, 3)),
    "rfft": (
        lambda m, x: [m.fft.rfft(x.real, n, 0, norm) for n, norm in zip((5, 4, 8, 1), NORMS)],
        (5, 2),
    ),
    "irfft": (
        lambda m, x: [m.fft.irfft(x, n, 0, norm) for n, norm in zip((None, 5, 8, 2), NORMS)],
        (3, 2),
    ),
    "rfftn": (
        lambda m, x: (m.fft.rfftn(x.real), m.fft.rfft2(x.real, (3, 5), (3, 0)), m.fft.irfftn(x), m.fft.irfft2(x)),
        (2, 3, 2, 4),
    ),
    "hfft": (lambda m, x: (m.fft.hfft(x), m.fft.hfft(x, 5, norm="forward"), m.fft.ihfft(x.real)), (4,)),
    "fftshift": (lambda m, x: (m.fft.fftshift(x), m.fft.ifftshift(x, 1)), (4, 5)),
}  # fmt: skip


def leaves(tree):
    return [np.asarray(x) for x in jax.tree.leaves(tree)]


def assert_close(actual, expected, tolerance):
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(1, np.abs(wanted).max(initial=0)))


def setting(name, dtype):
    """A case's function, a real scalar function made from it, its arguments, and a direction."""
    function, *shapes = CASES[name]

    def scalar(arguments):
        parts = jax.tree.leaves(function(ad, *arguments))
        return sum(ad.sum(ad.real(x * draw(x.shape, complex, k))) for k, x in enumerate(parts))

    points = [[draw(shape, dtype, seed + k) for k, shape in enumerate(shapes)] for seed in (1, 10)]
    return function, scalar, *points


def difference(function, x, direction, h=1e-6):
    sides = [leaves(function([ad.asarray(a + t * v) for a, v in zip(x, direction)])) for t in (h, -h)]
    return [(above - below) / (2 * h) for above, below in zip(*sides)]


@pytest.mark.parametrize("name", CASES)
def test_values_and_dtypes_are_numpys(name):
    for dtype, tolerance in ((np.float64, 1e-11), (np.complex128, 1e-11), (np.float32, 3e-4)):
        function, _, x, _ = setting(name, dtype)
        with ad.execution("numpy"):
            actual, expected = leaves(function(ad, *map(ad.asarray, x))), leaves(function(NUMPY, *x))
        assert_close(actual, expected, tolerance)
        assert [a.real.dtype for a in actual] == [e.real.dtype for e in expected]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", CASES)
def test_every_mode_and_second_order_match_differences(name, dtype):
    _, scalar, x, v = setting(name, dtype)
    with ad.execution("numpy"):
        slope = difference(scalar, x, v)
        assert_close(sum(np.vdot(g, d).real for g, d in zip(leaves(ad.grad(scalar)(x)), v)), slope, 1e-6)
        assert_close(ad.jvp(scalar, [x], [v])[1], slope, 1e-6)
        curvature = difference(ad.grad(scalar), x, v)
        assert_close(ad.jvp(ad.grad(scalar), [x], [v])[1], curvature, 1e-5)
        assert_close(ad.vjp(ad.grad(scalar), x)[1](v), curvature, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_vmap_matches_a_loop(name):
    _, scalar, x, y = setting(name, float)
    function = ad.value_and_grad(lambda *arguments: scalar(arguments))
    with ad.execution("numpy"):
        for k in range(len(x)):
            examples = [leaves(function(*x[:k], a, *x[k + 1 :])) for a in (x[k], y[k])]
            axes = tuple(0 if index == k else None for index in range(len(x)))
            batched = ad.vmap(function, axes)(*x[:k], np.stack([x[k], y[k]]), *x[k + 1 :])
            assert_close(batched, [np.stack(pair) for pair in zip(*examples)], 1e-10)


# One case for each kernel, and for each path through it.
REAL = (
    "solve_vector solve_broadcast inv slogdet cholesky eigh_upper svd_tall pinv_low_rank expm vector_norms rfft rfftn"
)
COMPLEX = "solve_shared_factors solve_triangular det eigh eig svd_wide qr_complete fftn irfft"


@pytest.mark.parametrize("name", REAL.split() + COMPLEX.split())
def test_xla_agrees_with_numpy(name):
    _, scalar, x, _ = setting(name, complex if name in COMPLEX.split() else float)
    results = []
    for mode in ("numpy", "xla"):
        with ad.execution(mode):
            results.append(leaves(ad.jit(ad.value_and_grad(scalar))(x)))
    assert_close(*results, 1e-9)


def test_the_columns_that_complete_an_svd_have_their_own_derivative():
    a, v, weights = (draw(shape, float, seed) for seed, shape in enumerate([(5, 2), (5, 2), (5, 5)]))
    scalar = lambda arguments: ad.sum(ad.linalg.svd(arguments[0]).U * weights)
    assert_close(np.vdot(ad.grad(scalar)([a])[0], v), difference(scalar, [a], [v]), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_kernels_for_large_single_precision_matrices_factor_them(dtype, monkeypatch):
    monkeypatch.setattr("backends.kernels.linalg_factors.SINGLE_PRECISION_SIZE", 0)
    a = draw((41, 41), dtype)
    hermitian = a + a.T.conj()
    (w, v), (u, s, vh), (q, r), (z, e) = ad.linalg.eigh(hermitian), ad.linalg.svd(a), ad.linalg.qr(a), ad.linalg.eig(a)
    assert {x.dtype for x in (v, u, vh, q, r)} == {np.dtype(dtype)}
    assert_close([v * w @ v.T.conj(), u * s @ vh, q @ r, e * z], [hermitian, a, a, a @ e], 1e-4)
    assert_close([ad.linalg.eigvalsh(hermitian), ad.linalg.svdvals(a)], [w, s], 1e-5)


@pytest.mark.parametrize("shape", [(2, 9, 9), (1000, 3, 3), (70, 70), (1, 5, 5)])
@pytest.mark.parametrize("unit", [False, True])
def test_triangular_systems_of_every_size_read_one_triangle(shape, unit):
    a, b = dominant(draw(shape, float)) / 8, draw((shape[-1], 7), float)
    for lower, triangle in ((True, np.tril), (False, np.triu)):
        read = triangle(a)
        meant = np.where(np.eye(shape[-1]), 1, read) if unit else read
        solution = ad.linalg.solve_triangular(np.where(read == 0, np.nan, a), b, lower=lower, unit_diagonal=unit)
        assert_close(solution, np.linalg.solve(meant, b), 1e-12)


def test_results_have_the_standards_field_names_and_integers_become_float64():
    a = [[2, 1], [1, 3]]
    fields = [getattr(ad.linalg, name)(a)._fields for name in ("eigh", "eig", "qr", "svd", "slogdet")]
    assert fields == [*[("eigenvalues", "eigenvectors")] * 2, ("Q", "R"), ("U", "S", "Vh"), ("sign", "logabsdet")]
    results = ad.linalg.det(a), ad.linalg.norm(a), ad.linalg.pinv(a), ad.linalg.solve(a, [1, 2]), ad.fft.irfft(a)
    assert {x.dtype for x in results} == {np.dtype(float)}
    assert ad.linalg.eigvals(a).dtype == complex


def test_ranks_and_residuals_are_numpys():
    a, b = draw((5, 2), float) @ draw((2, 3), float), draw((5,), float)
    fit = ad.linalg.lstsq(a, b)
    assert (fit.rank.item(), fit.residuals.shape) == (2, (0,))
    graded = np.stack([np.diag([1, 1e-3, 0]), np.eye(3)])
    assert ad.linalg.matrix_rank(graded).tolist() == [2, 3]
    assert (
        ad.linalg.matrix_rank(graded, rtol=[0.1, 0.1]).tolist() == ad.linalg.matrix_rank(graded, 0.1).tolist() == [1, 3]
    )


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_are_numpys(n):
    assert_close(
        [ad.fft.fftfreq(n, 0.3), ad.fft.rfftfreq(n, d=2)], [np.fft.fftfreq(n, 0.3), np.fft.rfftfreq(n, 2)], 1e-15
    )
    assert ad.fft.fftfreq(n, dtype=ad.float32).dtype == np.float32
