"""Functions of a matrix have the right derivatives at repeated and close eigenvalues."""

import numpy as np
import pytest
import scipy.linalg

import autodiff as ad
from autodiff import linalg

rng = np.random.default_rng(0)
Q = np.linalg.qr(rng.normal(size=(4, 4)))[0]
WEIGHTS, DIRECTION = (x + x.T for x in rng.normal(size=(2, 4, 4)))


def with_spectrum(*values):
    return (Q * values) @ Q.T


def by_blocks(function, a, e):
    """The first and second derivatives along `e`: blocks of the function of a block bidiagonal matrix."""
    top = function(np.kron(np.eye(3), a) + np.kron(np.eye(3, k=1), e))[: len(a)]
    return top[:, len(a) : -len(a)], 2 * top[:, -len(a) :]


def derivatives_along(function, a, e):
    total = lambda x: ad.sum(function(x) * WEIGHTS)
    return [ad.sum(ad.grad(total)(a) * e).item(), ad.sum(ad.hvp(total)(a, e) * e).item()]


@pytest.mark.parametrize(
    ("f", "reference"),
    [
        (ad.exp, scipy.linalg.expm),
        (ad.sqrt, scipy.linalg.sqrtm),
        (lambda x: x**5, lambda a: np.linalg.matrix_power(a, 5)),
        (lambda x: 1 / (1 + ad.exp(9 * (x - 2))), lambda a: np.linalg.inv(I12 + scipy.linalg.expm(9 * (a - 2 * I12)))),
    ],
)
def test_matrix_function_at_every_gap(f, reference):
    with ad.execution("numpy"):
        for gap in [0, *10.0 ** np.arange(-15, 0)]:
            a = with_spectrum(1, 1 + gap, 1 + 3 * gap, 2.5)
            expected = [np.sum(x.real * WEIGHTS) for x in by_blocks(reference, a, DIRECTION)]
            first, second = derivatives_along(lambda x: linalg.matrix_function(x, f), a, DIRECTION)
            assert first == pytest.approx(expected[0], rel=1e-9) and second == pytest.approx(expected[1], rel=1e-7), gap


I12 = np.eye(12)


@pytest.mark.parametrize("spectrum", [(0, 0, 0, 0), (-1, -1, 1, 1), (1e-17, 3e-17, 1e-12, 1e-9), (-2, -1, 1, 2)])
def test_matrix_function_at_spectra_that_could_mislead_it(spectrum):
    a = with_spectrum(*spectrum)
    for f, reference in [(lambda x: ad.exp(x) - 1, scipy.linalg.expm), (ad.sin, scipy.linalg.sinm)]:
        expected = [np.sum(x * WEIGHTS) for x in by_blocks(reference, a, DIRECTION)]
        found = derivatives_along(lambda x: linalg.matrix_function(x, f), a, DIRECTION)
        np.testing.assert_allclose(found, expected, 1e-8, 1e-9)


def test_a_density_matrix_at_a_degenerate_level(backend):
    h = with_spectrum(-1, -1, 1, 1) + 0j

    def energy(h, mu):
        return ad.real(ad.sum(linalg.matrix_function(h, lambda w: ad.nn.sigmoid(3 * (mu - w))) * WEIGHTS))

    def plain(h, mu):
        return ad.real(ad.sum(linalg.inv(np.eye(4) + linalg.expm(3 * (h - mu * np.eye(4)))) * WEIGHTS))

    with ad.execution("numpy"):
        references = [x.numpy() for x in ad.grad(plain, (0, 1))(h, 0.2)]
    for found, expected in zip(ad.grad(energy, (0, 1))(h, 0.2), references, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-11)


def test_matrix_function_gives_nan_for_derivatives_that_it_does_not_know():
    along = lambda t: linalg.matrix_function(np.eye(2) * t, ad.exp)[0, 0]
    np.testing.assert_allclose(ad.derivatives(along, 3)(0.0), [1, 1, 1, np.nan])
    root = lambda a: ad.sum(linalg.matrix_function(a, ad.sqrt))
    value, gradient = ad.value_and_grad(root)(np.diag([0.0, 4.0]))
    assert value == 2 and np.isnan(gradient.numpy()).all()
    with pytest.raises(ValueError, match="elementwise"):
        linalg.matrix_function(np.eye(2), ad.sum)


def test_values_of_general_matrices(backend):
    a = rng.normal(size=(2, 4, 4)) + 4 * np.eye(4)
    for x in (a, a * (1 + 2j) * 1e-8):
        for name in ("sqrtm", "logm"):
            np.testing.assert_allclose(getattr(linalg, name)(x), [getattr(scipy.linalg, name)(m) for m in x], 1e-9)
    for x, side in [(a[0], "right"), (a[0, :2], "left"), (a[0, :, :2] * 1j, "right")]:
        for found, expected in zip(linalg.polar(x, side), scipy.linalg.polar(x, side), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-12)
    assert np.isnan(linalg.sqrtm(-np.eye(2)).numpy()).all() and np.isnan(linalg.logm(np.zeros((2, 2))).numpy()).all()
    assert np.isnan(ad.grad(lambda a: ad.sum(linalg.sqrtm(a)))(np.diag([0.0, 1])).numpy()).all()
    np.testing.assert_allclose(linalg.sqrtm(-np.eye(2) + 0j), 1j * np.eye(2))
    np.testing.assert_allclose(linalg.sqrtm(with_spectrum(0, 0, 1, 4)), with_spectrum(0, 0, 1, 2), atol=1e-7)


@pytest.mark.parametrize(
    "strain",
    [
        lambda f: linalg.logm(f.T @ f) / 2,
        lambda f: linalg.sqrtm(f.T @ f) - np.eye(3),
        lambda f: linalg.polar(f).P - np.eye(3),
        lambda f: linalg.matrix_function(f.T @ f, ad.log) / 2,
    ],
)
def test_every_strain_energy_is_linear_elasticity_at_the_identity(strain):
    identity = np.eye(9).reshape(3, 3, 3, 3)
    stiffness = ad.hessian(lambda f: ad.sum(strain(f) ** 2))(np.eye(3))
    np.testing.assert_allclose(stiffness, identity + identity.swapaxes(0, 1), atol=1e-12)


def test_the_generalised_eigenproblem():
    a, b = WEIGHTS, with_spectrum(1, 2, 3, 4)
    w, v = (x.numpy() for x in linalg.eigh(np.triu(a), np.triu(b), UPLO="U"))
    np.testing.assert_allclose(w, scipy.linalg.eigvalsh(a, b))
    np.testing.assert_allclose([v.T @ a @ v, v.T @ b @ v], [np.diag(w), np.eye(4)], atol=1e-12)
    slope = ad.grad(lambda t: linalg.eigvalsh(a, b + t * DIRECTION)[0])(0.0)
    assert slope.item() == pytest.approx(-w[0] * v[:, 0] @ DIRECTION @ v[:, 0])
    np.testing.assert_allclose(linalg.eigvalsh(np.triu(a), "U"), np.linalg.eigvalsh(a))
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        linalg.eigvalsh(a, -b).numpy()


def test_detect_nans_names_these_when_it_blames_a_repeated_value():
    def by_hand(a):
        w, v = linalg.eigh(a)
        return ad.sum((v * ad.sqrt(w)) @ v.T)

    with pytest.raises(ad.NonFiniteError, match="matrix_function, sqrtm, logm"), ad.detect_nans():
        ad.grad(by_hand)(np.eye(2))
