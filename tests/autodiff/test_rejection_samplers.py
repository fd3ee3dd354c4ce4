import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import autodiff as ad
from autodiff.random import default_rng

N = 30_000
CONTINUOUS = [
    *[("gamma", (shape, 2.0), stats.gamma(shape, scale=2)) for shape in (0.05, 1.0, 7.0, 1e9)],
    ("beta", (0.5, 3.0), stats.beta(0.5, 3)),
    ("chisquare", (3,), stats.chi2(3)),
    ("standard_t", (2.5,), stats.t(2.5)),
    ("f", (3, 7), stats.f(3, 7)),
]
DISCRETE = [
    *[("poisson", (lam,), stats.poisson(lam)) for lam in (0.2, 9.9, 10, 300, 1e14)],
    *[
        ("binomial", pair, stats.binom(*pair))
        for pair in [(5, 0.4), (20, 0.5), (100, 0.95), (10**9, 0.3), (10**12, 3e-12)]
    ],
    ("negative_binomial", (2.5, 0.2), stats.nbinom(2.5, 0.2)),
]


@pytest.mark.parametrize(("name", "parameters", "distribution"), CONTINUOUS + DISCRETE)
def test_distributions(name, parameters, distribution):
    x = getattr(default_rng(0), name)(*parameters, size=N).numpy()
    quantiles = distribution.cdf(x)
    if x.dtype == np.int64:  # spread each count evenly over its share of the quantiles
        quantiles -= np.random.default_rng(0).random(N) * (quantiles - distribution.cdf(x - 1))
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-3


def test_dirichlet_has_beta_marginals_and_survives_tiny_parameters():
    x = default_rng(0).dirichlet([[1.0, 2.0, 3.0], [1e-4] * 3], (N, 2)).numpy()
    assert stats.kstest(x[:, 0, 1], stats.beta(2, 4).cdf).pvalue > 1e-3
    assert np.allclose(x.sum(-1), 1) and x.min() > 0 and np.allclose(x[:, 1].mean(0), 1 / 3, atol=0.02)


@pytest.mark.parametrize("classes", [4, 40])
def test_categorical_is_batched(classes):
    logits = np.random.default_rng(0).normal(size=(2, 1, classes))
    logits[..., [0, -1]] = -np.inf
    rng = default_rng(0)
    by_size = rng.categorical(logits, (N // 10, 2, 5)).numpy()
    by_batch = rng.categorical(np.broadcast_to(logits.T, (classes, N // 2, 2)), axis=0).numpy()
    for row, p in enumerate(special.softmax(logits[:, 0], -1)):
        for draws in (by_size[:, row].ravel(), by_batch[:, row]):
            counts = np.bincount(draws, minlength=classes)
            assert counts[0] == counts[-1] == 0 and stats.chisquare(counts[1:-1], p[1:-1] * N / 2).pvalue > 1e-3


def test_the_gradient_of_a_gamma_draw_keeps_its_quantile():
    shapes = np.repeat([0.01, 0.7, 3.0, 15.9, 16.0, 500.0], 3)
    draw = lambda a: ad.log(default_rng(0).gamma(a))
    first = ad.elementwise_grad(draw)
    rows = zip(shapes, *[f(shapes).tolist() for f in (draw, first, ad.elementwise_grad(first))])
    for a, y, slope, curvature in rows:
        with mp.workdps(30):
            d = lambda *orders: mp.diff(lambda a, y: mp.gammainc(a, 0, mp.exp(y), regularized=True), (a, y), orders)
            expected = -d(1, 0) / d(0, 1)
            second = -(d(2, 0) + 2 * d(1, 1) * expected + d(0, 2) * expected**2) / d(0, 1)
        assert slope == pytest.approx(float(expected), rel=1e-9) and curvature == pytest.approx(float(second), rel=1e-6)


@pytest.mark.parametrize(
    ("statistic", "at", "expected"),
    [
        (lambda rng, a: rng.gamma(a, a), 0.5, 1),
        (lambda rng, a: rng.beta(a, 3.0), 2.0, 3 / 25),
        (lambda rng, a: rng.dirichlet(ad.stack([a, a * 0 + 1, a * 0 + 2], -1))[:, 1], 2.0, -1 / 25),
        (lambda rng, df: rng.chisquare(df) ** 2, 40.0, 82),
        (lambda rng, df: rng.standard_t(df) ** 2, 12.0, -2 / 100),
    ],
)
def test_mean_gradients_have_their_closed_forms(statistic, at, expected):
    slopes = ad.elementwise_grad(lambda a: statistic(default_rng(0), a))(np.full(N, at)).numpy()
    assert abs(slopes.mean() - expected) < 4 * stats.sem(slopes) < 0.2 * abs(expected)


def test_both_backends_draw_the_same_under_jit_and_vmap():
    def results():
        rng = default_rng(3)

        def draws(a):
            counts = rng.poisson(a, 9), rng.binomial(60, a / 50, 9), rng.categorical(ad.stack([a, a]), 9)
            return ad.value_and_grad(lambda a: ad.sum(rng.gamma(a, size=9)))(a), counts

        compiled = ad.jit(ad.vmap(draws))
        return [x.numpy() for _ in range(2) for x in ad.tree_leaves(compiled(np.array([0.3, 4.0, 4.0, 30.0])))]

    with ad.execution("numpy"):
        expected = results()
    with ad.execution("xla"):
        for a, b in zip(results(), expected):
            np.testing.assert_allclose(a, b, rtol=1e-10)
    assert len({*expected[0], *expected[5]}) == 8


def test_both_backends_draw_the_same_from_a_long_array():
    def draws(backend):
        with ad.execution(backend):
            return default_rng(0).gamma(np.linspace(1, 2, 2**14)).numpy()

    np.testing.assert_allclose(draws("xla"), draws("numpy"), rtol=1e-10)


def test_edges_and_dtypes():
    rng = default_rng(0)
    assert rng.binomial([0, 7, 7], [0.5, 0, 1]).tolist() == [0, 0, 7] and rng.poisson(0) == 0 == rng.gamma(0.0)
    x = rng.beta(np.float32(0.01), 0.01, 1000)
    assert x.dtype == np.float32 and 0 < x.min() and x.max() < 1 and rng.poisson(np.ones((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize("name", ["gamma", "standard_t", "poisson", "binomial"])
def test_a_bad_parameter_is_an_error_even_if_it_is_computed(name, bad):
    draw = lambda x: getattr(default_rng(0), name)(*[50] * (name == "binomial"), x, size=50)
    with pytest.raises(ValueError, match="must be"):
        draw(bad)
    with ad.execution("numpy"), pytest.raises(ValueError, match="must be"):
        ad.jit(draw)(bad).numpy()


@pytest.mark.parametrize("method", ["random", "poisson", "binomial", "gamma"])
def test_the_first_draws_do_not_depend_on_how_many_follow(method):
    means = np.resize([0.01, 0.7, 3, 9.9, 10, 14, 300, 1e6], 600)

    def draws(count):
        sample, mean = getattr(ad.random.default_rng(5), method), means[:count]
        if method == "gamma":
            return ad.grad(lambda a: ad.sum(sample(a)))(mean).numpy()
        return sample(*{"random": [count], "poisson": [mean], "binomial": [2_000_000, mean / 2e6]}[method]).numpy()

    with ad.execution("numpy"):
        for count in (1, 128, 256):
            np.testing.assert_allclose(draws(count), draws(600)[:count], rtol=1e-11)
