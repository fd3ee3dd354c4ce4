import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.scipy import linalg
from tests.autodiff.scipy.solver_checks import check

X = np.random.default_rng(3).normal(size=(4, 4))
EYE = np.eye(4)
STRUCTURES = ["gen", "sym", "her", "pos", "diagonal", "tridiagonal", "upper triangular"]


def heavy(x):
    """Positive definite by either triangle, and not symmetric."""
    return x + 9 * EYE


def wave(x):
    return x + 1j * x.T**2


def hermitian(x):
    return x @ x.conj().T + np.eye(len(x))


CALLS = {
    "solve": lambda m, x: (
        [m.solve(heavy(x), x[0], assume_a=kind) for kind in STRUCTURES] + [m.solve(x, x.T[:, :2] ** 2, transposed=True)]
    ),
    "inverses": lambda m, x: [
        m.inv(heavy(x)),
        m.det(x),
        m.norm(x, 1),
        m.pinv(x[:3], atol=1e-9),
        m.pinvh(x, lower=False),
    ],
    "cholesky": lambda m, x: [
        m.cholesky(heavy(x)),
        m.cholesky(heavy(x), True),
        m.cho_solve(m.cho_factor(heavy(x)), x[0]),
    ],
    "solve_triangular": lambda m, x: m.solve_triangular(heavy(x), x, "T", check_finite=False),
    "lu": lambda m, x: [*m.lu(wave(x)), *m.lu(x[:3], permute_l=True), *m.lu(x[:, :3], p_indices=True)],
    "lu_solve": lambda m, x: [m.lu_solve(m.lu_factor(wave(x)), x[0], trans) for trans in range(3)],
    "qr": lambda m, x: [*m.qr(x[:, :3], mode="economic", pivoting=True), *m.qr(x[:, :2], mode="r")],
    "svd": lambda m, x: [m.svd(x[:3], False)[2] ** 2, m.svdvals(x), *m.polar(x)],
    "lstsq": lambda m, x: m.lstsq(x[:, :2], x[0]),
    "eig": lambda m, x: [m.eigvals(x), m.eigvals(x, heavy(x.T)), abs(m.eig(x)[1])],
    "eigh": lambda m, x: [m.eigvalsh(x, heavy(x.T), lower=False), m.eigh(x, subset_by_index=[1, 2])[1] ** 2],
    "tridiagonal": lambda m, x: m.eigvalsh_tridiagonal(x[0], x[1, 1:], "i", (0, 1)),
    "functions": lambda m, x: [f(heavy(x) / 9) for f in (m.expm, m.sqrtm, m.logm, m.sinm, m.coshm)],
    "solve_banded": lambda m, x: m.solve_banded((2, 1), wave(x), x[:, :2]),
    "solveh_banded": lambda m, x: [m.solveh_banded(x[:3] + 9 * EYE[k, :3, None], x[3], lower=k == 0) for k in (0, 2)],
    "solve_toeplitz": lambda m, x: m.solve_toeplitz((heavy(x)[0], x[1]), x[2]),
    "sylvester": lambda m, x: m.solve_sylvester(heavy(wave(x)), wave(x)[:2, :2], wave(x)[:, 2:]),
    "lyapunov": lambda m, x: [
        m.solve_continuous_lyapunov(heavy(x), x.T),
        m.solve_discrete_lyapunov(wave(x) / 9, wave(x)),
    ],
    "continuous riccati": lambda m, x: m.solve_continuous_are(
        x, x.T[:, :2], hermitian(x), hermitian(x[:2]), s=x[:, 2:] / 9
    ),
    "discrete riccati": lambda m, x: m.solve_discrete_are(wave(x) / 4, x[:, :2], hermitian(wave(x)), hermitian(x[:2])),
    "patterns": lambda m, x: [
        m.toeplitz(wave(x)[0]),
        m.toeplitz(x[0], x[1, :2]),
        m.hankel(x[0]),
        m.circulant(x[0]),
        m.block_diag(x, x[0], 3),
    ],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_scipys_value_and_its_slopes(name):
    check(CALLS[name], "linalg", X, step=1e-5)


def test_a_real_matrix_has_a_complex_root_if_it_must():
    a = np.array([[-1.0, 1], [0, 4]])
    assert_allclose(linalg.sqrtm(ad.asarray(a)).numpy(), scipy.linalg.sqrtm(a))
    with pytest.raises(ValueError, match="complex matrix"), ad.execution("numpy"):
        ad.jit(linalg.sqrtm)(a).numpy()


def test_errors_are_scipys_and_an_unsupported_argument_is_named():
    with pytest.raises(ValueError, match="infs or NaNs"):
        linalg.inv(ad.asarray(X) * np.nan).numpy()
    with pytest.raises(linalg.LinAlgError):
        linalg.cholesky(-ad.eye(2))
    with pytest.raises(ad.GradientError, match="`left`"):
        ad.grad(lambda x: linalg.eig(x, left=True)[0][0].real)(X)
