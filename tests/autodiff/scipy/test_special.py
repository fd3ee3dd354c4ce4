# ruff: noqa: E501
import mpmath
import numpy as np
import pytest
import scipy.special

import autodiff as ad
from autodiff.scipy import special
from tests.scripts import check

CASES = [
    "special.gammaincinv(3 * x[0], x), special.gammainccinv(x + 2, x[1])",
    "special.betaincinv(x[0], 3 * x[1], x), special.betainccinv(2, x, x[2]), special.betaincc(x, 2 * x[0], x[1])",
    "special.stdtr(9 * x[0], (T - 0.4) * x), special.stdtr(4, x - 0.52), special.stdtrit(9 * x[0], x)",
    "special.binom(9 * x, 2 * x[0]), special.binom(x - x[0] + 2, K), special.poch(x, 3 * x[0])",
    "special.comb(9 * x, 2), special.factorial(4 * x), special.loggamma(x), special.cosm1(x), special.powm1(x, x[0])",
    "special.exp1(x), special.expi(3 * x - 1), special.expn(K, x), special.sici(x), special.shichi(x), special.spence(2 * x)",
    "special.ellipk(x - 0.31), special.ellipe(x - 0.31), special.ellipkm1(x)",
    "special.ellipkinc(9 * x - 3, x[::-1]), special.ellipeinc(9 * x - 3, x - 0.31), special.ellipj(4 * x, x[0])",
    "special.wofz(x + 1j * x[::-1]), special.dawsn(30 * x - 9), special.erfi(x), special.wofz(30 * x + 0.1j)",
    "special.voigt_profile(T, x[0], x[1]), special.voigt_profile(x, 0, x[1])",
    "special.airy(9 * x - 6), special.fresnel(3 * x), special.owens_t(x, x[0] - T), special.ndtri_exp(-9 * x)",
    "special.lambertw(x - 0.31), special.lambertw(-x / 3, -1), special.lambertw(x * (1 + 2j), k=2)",
    "special.hyp0f1(x[0], 9 * x - 4), special.hyp1f1(x[0] - T, x[1], 9 * x - 5)",
    "special.hyp2f1(x[0], 2 * x[1], 3 * x[2], 5 * x - 4), special.hyp2f1(x[0] - 2.31, 1, 2, x)",
    "special.kv(9 * x[0] * (T - 0.2), 3 * x), special.kve(x, 90 * x[0])",
    "[f(K[:4], 3 * x[:4] + 2, d) for d in (False, True) for f in (special.spherical_jn, special.spherical_yn)]",
    "special.spherical_in(2, x), special.spherical_kn(1, x, derivative=True), special.spherical_jn(1, x - 0.31)",
    "special.jvp(1, x), special.yvp(0, x, 2), special.ivp(2, x, 3), special.kvp(x[0], x)",
    "special.eval_legendre(K, x), special.eval_chebyt(5, x), special.eval_chebyu(3, x), special.eval_sh_legendre(2, x)",
    "special.eval_hermite(3, x), special.eval_hermitenorm(K, x), special.eval_laguerre(4, x), special.legendre(3)(x)",
    "special.eval_jacobi(K, x[0], x[1], x), special.eval_gegenbauer(4, x[0], x), special.eval_genlaguerre(3, x[0], x)",
    "special.chdtr(x[0], x), special.chdtrc(3, x), special.chdtri(4 * x[0], x), special.gdtr(x[0], x[1], x)",
    "special.fdtr(9 * x[0], 9 * x[1], x), special.fdtrc(2, 3, x), special.fdtri(9 * x[0], 9 * x[1], x)",
    "special.pdtr(K, x), special.pdtrc(K, x), special.bdtr(K, 8, x), special.bdtrc(K, 8, x), special.gdtrc(2, 3, x)",
    "special.inv_boxcox(x, x - 0.31), special.inv_boxcox1p(x, x[0]), special.pseudo_huber(x[0], x - 0.52)",
    "special.logsumexp([x[0], x[1]], b=[1, 2]), special.softmax(G, axis=1), special.expit([x[0], 1]), special.zeta(3, x)",
]


@pytest.mark.parametrize("lines", CASES)
def test_lines_give_scipys_values_and_slopes(lines):
    check(lines)


@pytest.mark.parametrize(
    ("ours", "exact", "points"),
    [
        (special.kv, mpmath.besselk, [(0.0, 1.0), (0.3, 1e-8), (-2.5, 0.1), (80.0, 3.0), (1.5, 300.0)]),
        (special.hyp1f1, mpmath.hyp1f1, [(-2.0, 1.5, 3.0), (0.0, 2.0, 1.0), (1.5, 0.5, -80.0), (3.0, -1.5, 40.0)]),
        (special.hyp2f1, mpmath.hyp2f1, [(1.0, 1.0, 2.0, 0.98), (-3.0, 0.5, 1.5, 0.4), (0.5, 2.0, 3.0, -30.0)]),
        (special.ellipkinc, mpmath.ellipf, [(1.57, 0.9999), (0.5, 3.0), (7.0, -300.0)]),
        (special.binom, mpmath.binomial, [(3.0, 5.0), (300.0, 150.0), (2.5, -1.0)]),
        (special.dawsn, lambda x: mpmath.sqrt(mpmath.pi) / 2 * mpmath.exp(-x * x) * mpmath.erfi(x), [(1e4,), (11.9,)]),
    ],
)
def test_slopes_are_accurate_at_hard_points(ours, exact, points):
    with mpmath.workdps(30):
        for point in points:
            expected = [
                float(mpmath.re(mpmath.diff(exact, point, order))) for order in np.eye(len(point), dtype=int).tolist()
            ]
            actual = ad.grad(lambda p: ours(*p))(np.array(point))
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-15 * np.abs(expected).max())


def test_values_are_scipys_at_the_edges_of_each_domain():
    """SciPy's own functions may not return at extreme values, so these are moderate."""
    values, checks = np.array([0.0, 0.3, 1.0, 2.5, 7.0, -0.4]), []
    for name in {*ad.special.__all__} - {*ad.special.basic.__all__}:
        if isinstance(theirs := getattr(scipy.special, name), np.ufunc):
            inputs = [x.ravel() for x in np.meshgrid(*[values] * theirs.nin)]
            if name.startswith(("eval_", "expn", "bdtr")):
                inputs[name.startswith("bdtr")] = abs(inputs[name.startswith("bdtr")]).astype(int)
            if name == "eval_gegenbauer":  # at alpha = 0, SciPy's releases differ
                inputs[1] = inputs[1] + 0.1
            checks.append((name, getattr(ad.special, name)(*inputs), np.array(theirs(*inputs))))
    for name, actual, expected in checks:
        np.testing.assert_allclose(np.array(actual), expected, 1e-10, 1e-13, err_msg=name)


def test_xlogy_of_a_long_array_has_scipys_zeros():
    for y in np.linspace(0.0, 2, 300), np.linspace(0.1, 2, 300):
        x = np.arange(300) % 3
        np.testing.assert_allclose(ad.special.xlogy(x, y), scipy.special.xlogy(x, y), 1e-15)


def test_a_series_that_cannot_be_summed_gives_nan_and_not_a_wrong_slope():
    assert np.isnan(ad.grad(lambda b: special.hyp0f1(b, -3000.0))(1.5).item())
    assert np.isnan(ad.grad(lambda a: special.hyp2f1(a, 0.5, 3.0, 1.0))(0.5).item())


def test_a_whole_number_has_no_derivative():
    for function in special.expn, special.spherical_jn, special.eval_legendre:
        with pytest.raises(ad.GradientError, match="no derivative"):
            ad.grad(function)(2.0, 0.5)


def test_calls_with_no_tensor_are_scipys():
    assert type(special.gammaln(np.ones(2))) is np.ndarray and special.comb(50, 25, exact=True) == 126410606437752
    assert special.roots_legendre is scipy.special.roots_legendre
