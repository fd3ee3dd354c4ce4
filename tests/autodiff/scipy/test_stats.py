# ruff: noqa: E501
import pickle

import mpmath
import numpy as np
import pytest
import scipy.stats

import autodiff as ad
from autodiff.scipy import stats
from autodiff.testing import check_gradient
from tests.scripts import check

CONTINUOUS = {
    "norm": "", "expon": "", "uniform": "", "cauchy": "", "laplace": "", "logistic": "", "gumbel_r": "", "halfnorm": "",
    "rayleigh": "", "lognorm": "x[2]", "gamma": "3 * x[2]", "invgamma": "9 * x[2]", "chi2": "9 * x[2]", "t": "9 * x[2]",
    "weibull_min": "3 * x[2]", "pareto": "9 * x[2]", "beta": "3 * x[2], x[4]", "f": "9 * x[2], 9 * x[4]",
    "genextreme": "x[2] - 0.3", "genpareto": "x[2] - 0.52", "truncnorm": "-x[2], 2 * x[4]", "triang": "x[2]",
}  # fmt: skip
DISCRETE = {
    "poisson": "9 * x[0]", "binom": "6, x[0]", "bernoulli": "x[0]", "geom": "x[0]", "nbinom": "9 * x[0], x[1]",
    "betabinom": "7, x[0], x[1]",
}  # fmt: skip
CASES = [
    *[
        f"d = stats.{name}({shapes}{', ' * bool(shapes)}loc=x[3], scale=x[1]); y = 2 * x - 0.7\n"
        "d.pdf(y), d.logpdf(y), d.cdf(y), d.logcdf(y), d.sf(y), d.logsf(y), d.ppf(x), d.isf(Q), d.entropy(), d.mean(), d.std()"
        for name, shapes in CONTINUOUS.items()
    ],
    *[
        f"d = stats.{name}({shapes}); k = np.append(K, [-1, 0.5])\n"
        "d.pmf(k), d.logpmf(k), d.cdf(k), d.logcdf(k), d.sf(k), d.logsf(k), d.ppf(Q), d.mean(), d.var()"
        for name, shapes in DISCRETE.items()
    ],
    "stats.poisson.entropy(900 * x**3), stats.binom.entropy(9, x), stats.skellam.logpmf(K - 3, x[0], x)",
    "stats.skewnorm.logpdf(T, x[0] - 0.31), stats.skewnorm.cdf(9 * x - 5, 3 * x[0]), stats.skewnorm.ppf(Q, x[0])",
    "stats.vonmises.logpdf(T, x[0], x[1]), stats.vonmises.cdf(9 * x, 30 * x[0]), stats.invgauss.ppf(Q, x[0])",
    "stats.cauchy.logpdf(0.31, x), stats.logistic.logpdf(0.31, x), stats.genlogistic.logpdf(0.31, 2, x), stats.t.cdf(0.31, 3, x)",
    "stats.genextreme.logpdf(T, x[0] - 0.31), stats.genextreme.ppf(Q, x[0] - 0.31), stats.truncnorm.logpdf(T, x[3], np.inf)",
    "stats.gamma.logpdf(x=x, a=[[1], [-1]], scale=x[0]), stats.norm.cdf(np.nan, x), stats.norm.pdf(T, scale=x - 0.4)",
    "stats.norm.ppf([0, 1, 2], x[0], x[1]), stats.expon.ppf([0, 0.5], x[0]), stats.t.interval(0.9, 9 * x), stats.norm.nnlf(x[:2], T)",
    "stats.uniform(x[0], x[1]).support(), stats.gamma(x).median(), stats.gamma.rvs(2, x[0], x[1], size=3, random_state=0)",
    "stats.multivariate_normal.logpdf(P, x[:3], S), stats.multivariate_normal(x[:3], x[3:]).pdf(P[0]), stats.multivariate_normal(cov=S).entropy()",
    "stats.multivariate_normal([0, 1], [[2, 1], [1, 2]]).logpdf(x.reshape(3, 1, 2)), stats.multivariate_normal.pdf(T, x[0], x[1])",
    "stats.multivariate_t.logpdf(P, x[:3], S, 9 * x[0]), stats.wishart.logpdf(S, 4 + x[0], S @ S), stats.invwishart(4, S).pdf(np.eye(3))",
    "d = stats.dirichlet(3 * x[:3]); d.logpdf(x[3:] / x[3:].sum()), d.pdf([[0.2, 0.1], [0.3, 0.6]]), d.entropy(), d.mean(), d.var()",
    "stats.multinomial.logpmf([[1, 2, 3], [1, 1, 1]], 6, x[:3] / x[:3].sum()), stats.multinomial(3, [x[0], 1 - x[0]]).pmf([1, 2])",
    "k = stats.gaussian_kde(x); k(T), k.logpdf(x), k.integrate_box_1d(-np.inf, x[0]), k.factor * x[0], k.covariance",
    "stats.gaussian_kde(G[:2], 'silverman', x).pdf(P.T[:2]), stats.gaussian_kde(T, x[0])(Q), stats.gaussian_kde(M[:2]).logpdf(x[:2])",
    "stats.skew(G), stats.skew(x, bias=False), stats.kurtosis(G, None, False), stats.kurtosis(G, 1, bias=False, keepdims=True)",
    "stats.zscore(G, 1, 1), stats.zmap(T, x), stats.sem(G), stats.variation(x, ddof=1), stats.moment(G, [2, 3]), stats.circmean(9 * x)",
    "stats.gmean(x), stats.gmean(1 + G**2, 1, weights=x), stats.hmean(x, weights=T), stats.trim_mean(G, 0.2), stats.iqr(G, 0, scale='normal')",
    "stats.median_abs_deviation(x), stats.entropy(x), stats.entropy(G**2, x, base=2, axis=1), stats.entropy([x[0], 1])",
    "tuple(stats.pearsonr(x, T)), tuple(stats.pearsonr(G, M, axis=1, alternative='less')), stats.pearsonr(x, x**2).statistic",
    "fit = stats.linregress(x, T * x); tuple(fit), fit.intercept_stderr, fit[0]",
    "tuple(stats.ttest_1samp(G, x[0])), tuple(stats.ttest_rel(x, T)), tuple(stats.ttest_ind(x, Q)), tuple(stats.ttest_ind(x, Q, equal_var=False))",
]


@pytest.mark.parametrize("lines", CASES)
def test_lines_give_scipys_values_and_slopes(lines):
    check(lines)


def test_the_short_tail_of_a_skew_normal_keeps_its_digits():
    exact = mpmath.quad(lambda t: 2 * mpmath.npdf(t) * mpmath.ncdf(4 * t) * 1e34, [-4, -3.3, -3.1, -3]) / 1e34
    value, _ = ad.value_and_grad(lambda a: stats.skewnorm.logcdf(-3.0, a))(4.0)
    assert value.item() == pytest.approx(float(mpmath.log(exact)), rel=1e-9)


def test_what_cannot_be_followed_is_refused_by_name_and_runs_otherwise():
    with pytest.raises(ad.GradientError, match=r"scipy.stats.burr.mean"):
        ad.grad(lambda c: stats.burr.mean(c, 2.0))(5.0)
    with pytest.raises(ad.GradientError, match="`nan_policy`"):
        ad.grad(lambda x: stats.skew(x, nan_policy="omit"))(np.arange(4.0))
    with pytest.raises(ad.GradientError, match="`allow_singular`"):
        ad.grad(lambda m: stats.multivariate_normal(m, allow_singular=True).logpdf(0.0))(1.0)
    with pytest.raises(ad.GradientError, match=r"gaussian_kde.resample"):
        ad.grad(lambda x: stats.gaussian_kde(x).resample(1).sum())(np.arange(4.0))
    data = ad.asarray([0.5, 1.0])
    assert ad.grad(lambda w: w * stats.nct.pdf(data, 3, 1).sum())(1.0) == scipy.stats.nct.pdf([0.5, 1], 3, 1).sum()


def test_calls_with_no_tensor_are_scipys():
    draws = stats.gamma(2.0, scale=3).rvs(50, random_state=0)
    assert draws.tolist() == scipy.stats.gamma(2.0, scale=3).rvs(50, random_state=0).tolist()
    assert stats.norm.fit(draws) == scipy.stats.norm.fit(draws) and type(stats.norm.cdf(draws)) is np.ndarray
    assert stats.kstest(draws, stats.gamma(2, scale=3).cdf) == scipy.stats.kstest(draws, "gamma", (2, 0, 3))
    assert stats.multivariate_normal([1, 2], seed=0).rvs(3).shape == (3, 2) and stats.norm(2).moment(2) == 5
    for frozen in stats.norm(1, 2), stats.multivariate_normal([1.0]), stats.gaussian_kde(draws):
        assert pickle.loads(pickle.dumps(frozen)).pdf(0.5) == frozen.pdf(0.5)


def test_a_likelihood_is_the_same_on_xla():
    def loss(p):
        data = np.array([0.4, 1.3, 2.0])
        terms = stats.gamma.logpdf(data, p[0], scale=p[1]) + stats.t.logpdf(data, p[0]) + stats.poisson.logpmf(2, p[1])
        return ad.sum(terms + stats.norm.logsf(data, *p))

    with ad.execution("xla"):
        actual = ad.jit(ad.grad(loss))(np.array([1.5, 0.7]))
    np.testing.assert_allclose(actual, ad.grad(loss)(np.array([1.5, 0.7])), rtol=1e-10)


@pytest.mark.parametrize(
    "f", [lambda p: stats.gamma.logsf(p[0], p[1], scale=p[2]), lambda p: stats.linregress([0, 1, 3], p).stderr]
)
def test_the_checker_accepts_every_mode(f):
    assert check_gradient(f, np.array([0.7, 1.6, 0.9]), max_examples=1).tally("order 2").cases


def test_a_result_keeps_its_last_field_through_jit():
    fit = ad.jit(lambda y: stats.linregress([0, 1, 3], y))(np.array([1.0, 3, 2]))
    assert fit.intercept_stderr.item() == pytest.approx(scipy.stats.linregress([0, 1, 3], [1, 3, 2]).intercept_stderr)


def test_a_density_has_a_slope_at_the_end_of_its_support():
    check("stats.beta.pdf(T, 1 + x[0], 1 + x[1]), stats.gamma.pdf(T, 1 + x[0], scale=x[1])")


def test_jit_never_repeats_draws():
    with pytest.raises(ad.TraceError, match="draws"):
        ad.jit(lambda x: x + stats.norm.rvs())(0.0)
