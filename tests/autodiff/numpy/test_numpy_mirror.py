# ruff: noqa: E501
import pickle

import numpy
import pytest

import autodiff as ad
import autodiff.numpy as np
from tests.scripts import check

CASES = [
    "y = np.zeros(6)\nfor i in range(1, 6):\n y[i] = y[i - 1] * x[i] + x[0]\ny",
    "u = np.sin(T); u[1:-1] += x[0] * np.diff(u, 2); v = np.copy(T); v[0] = x[1]; w = np.ones_like(T); w *= x; u, v, w",
    "np.array([[x[0], 1], [0, x[1] ** 2]]), np.asarray([x, x**2], dtype=float), np.full((2, 2), x[0])",
    "np.sum([x[0], x[1] ** 2]), np.mean([x, x**3], axis=0), np.exp([x[0], 2]), np.maximum.reduce([x, T])",
    "np.linalg.solve([[x[0], 1], [2, x[1]]], [1, x[2]]), np.linalg.norm([x[0], x[1]]), np.fft.rfft([x[0], x[1], 3])",
    "y = np.zeros(3); np.add.at(y, [0, 0, 2], [x[0], x[1] ** 2, 1]); np.multiply(y, y, out=y); y",
    "np.trace(A), np.ravel(A, order='F'), np.einsum('ij,j', A, [x[0], 1, 2])",
    "B = np.eye(3); B.flat[::4] += x[:3] ** 2; B.flat[1] = x[4]; B, A.flat[2], list(A.flat)",
    "np.r_[x[0], 1, x**2], np.c_[x, T], np.mgrid[0 : x[0] : 3j, 0:1:2j], np.fromiter((v * v for v in x), float)",
    "np.vectorize(lambda a, b: (a * b, a * x[0]))(x[:, None], Q), np.vectorize(lambda t: t * x[0] ** 2)(Q)",
    "np.vectorize(lambda a, p: np.polyval(p, a), excluded=['p'])(x, p=x[:3])",
    "np.vectorize(lambda a, b: a @ b, signature='(m,n),(n)->(m)')(A, P * x[0])",
    "np.apply_along_axis(lambda row: np.outer(row, x[:2]), 0, P), np.piecewise(T, [T < 0.5], [lambda t: t * x[0], 1])",
    "np.asarray_chkfinite([x[0], 1]), np.asfortranarray(A), np.fromfunction(lambda i, j: i * x[0] + j, (2, 2))",
    "np.polyfit(x, x**4, 2), np.polyfit(T, G[:, :2], 1, w=x, cov=True), np.polyfit(x, T, 2, cov='unscaled')",
    "np.polyfit(x, T, 2, full=True)[::3]",
    "np.poly(x), np.poly(A), np.polydiv(x, [2, x[0], 1])",
    "p = np.poly1d([0 * T[0] + x[0], x[1], 1]); (p * p - 2 * p + 1)(T), p.deriv()(x), p.integ().coeffs, (p**2 / 3)(2.0)",
    "np.poly1d([1, 2, 3])(x), np.poly1d(np.polyfit(T, x, 2))(Q), np.poly1d(x[:2], r=True).c",
    "np.histogram(M, 4, weights=G), np.histogram(x, 3, density=True), np.histogram(T, [0.1, 0.5, 1], weights=x**2)",
    "np.histogram2d(T, x, 2, [(0, 1), (0, 1)], weights=x**2), np.histogramdd(P, (2, 1, 2), weights=x[:4], density=True)",
    "np.polynomial.polynomial.polyval(x, x), np.polynomial.chebyshev.chebval(T, G), np.polynomial.legendre.legval(x, K)",
    "np.polynomial.hermite.hermval2d(x, T, A), np.polynomial.laguerre.lagvander(x, 3)",
    "np.polynomial.hermite_e.hermeder(x**2), np.polynomial.chebyshev.chebint(x, k=[x[0]])",
    "np.polynomial.polynomial.polyfit(x, x**3, 2), np.polynomial.legendre.legfit(T, x, 3, w=x)",
    "p = np.polynomial.Chebyshev(x, domain=[0, 2]); p(T), p.deriv()(x), np.polynomial.Polynomial([1, 2, 3])(x)",
    "np.polynomial.Polynomial.fit(x, x**3, 2)(Q), np.polynomial.Legendre.fit(T, x, 2).coef",
]
EAGER = [  # these need values
    "np.vectorize(lambda t: t**2 if t > 0.5 else np.sin(t))(x)",
    "np.roots([1, x[0], -x[1]]), np.roots([1, x[0], x[1], 2]), np.poly1d([1, x[0], -x[1]]).r",
    "np.linalg.eigvals(S), np.linalg.eig(S)[0], np.histogram(x, 'sturges', weights=None)",
]


@pytest.mark.parametrize("lines", CASES)
def test_lines_give_numpys_values_and_slopes(lines):
    check(lines)


@pytest.mark.parametrize("lines", EAGER)
def test_lines_that_read_values_give_numpys_values_and_slopes(lines):
    check(lines, ("reverse", "forward", "second"))


def test_what_needs_no_gradient_is_numpys_own():
    import autodiff.numpy.testing
    from autodiff.numpy.lib.stride_tricks import as_strided

    assert np.random is numpy.random and autodiff.numpy.testing is numpy.testing
    assert np.loadtxt is numpy.loadtxt and np.float32 is numpy.float32 and np.pi == numpy.pi
    assert as_strided is numpy.lib.stride_tricks.as_strided and np.linalg.LinAlgError is numpy.linalg.LinAlgError
    for own in np.arange(3), np.array(["a"]), np.zeros(2, "i4,f8"), np.where(np.ones(2) > 0, "a", "b"):
        assert type(own) is numpy.ndarray
    assert type(np.sqrt(2.0)) is numpy.float64 and {1: "found"}[np.unique([1, 1])[0]]
    assert isinstance(np.sqrt(numpy.ma.masked_array([1.0])), numpy.ma.MaskedArray)
    assert set(numpy.__all__) == set(np.__all__)


def test_new_arrays_of_floats_are_tensors_and_count_as_arrays():
    for made in np.zeros(2), np.array([1.0]), np.linspace(0, 1), np.sin(numpy.ones(2)), np.meshgrid([1.0], [2.0])[0]:
        assert isinstance(made, ad.Tensor) and isinstance(made, np.ndarray)
    assert isinstance(numpy.ones(2), np.ndarray) and not isinstance(np.ones(2).sum(), np.ndarray)


def test_a_view_of_a_numpy_array_stays_a_view():
    base = numpy.zeros((2, 2))
    np.ravel(base)[0] = np.asarray(base)[1, 1] = 1
    assert np.add(base, 1, out=base) is base and base.tolist() == [[2, 1], [1, 2]]


def test_functions_and_objects_can_be_pickled():
    for item in np.sum, np.linalg.solve, np.polynomial.Chebyshev, np.polynomial.legendre.legval:
        assert pickle.loads(pickle.dumps(item)) is item
    assert pickle.loads(pickle.dumps(np.exp))(0.0) == 1


def test_zero_coefficients_keep_their_gradients():
    assert ad.grad(lambda c: np.poly1d(c)(2.0))(numpy.zeros(3)).tolist() == [4, 2, 1]
    assert ad.grad(lambda c: np.polynomial.Polynomial(c)(2.0))(numpy.zeros(3)).tolist() == [1, 2, 4]
    # The root r = 2 of a r^2 + b r + c moves by -(r^2, r, 1) / (2 a r + b).
    assert ad.grad(lambda c: np.roots(c)[0])(numpy.array([0.0, 1, -2])).tolist() == [-4, -2, -1]
    with pytest.raises((ad.GradientError, TypeError)):
        ad.grad(lambda c: (np.polynomial.Polynomial(c) + 1)(2.0))(numpy.zeros(3))


def test_jit_draws_fresh_numbers_through_the_mirror():
    noisy = ad.jit(lambda x: x + np.random.normal())
    assert len({noisy(0.0).item() for _ in range(3)}) == 3


def test_integers_can_be_filled_in_a_trace():
    def largest(rows):
        places = np.zeros(len(rows), dtype=int)
        for i, row in enumerate(rows):
            places[i] = np.argmax(row)
        return places

    assert ad.vmap(largest)(numpy.eye(2)[None]).tolist() == [[0, 1]]


def test_a_whole_script_needs_only_its_imports_changed():
    check(
        """
import pandas
frame = pandas.DataFrame({"t": Q, "group": list("abaab"), "seen": Q < 0.7})
effects, total = dict(zip(np.unique(frame.group), x[:2])), 0
for name, part in frame.groupby("group"):
    life = stats.weibull_min(1 + x[2], scale=np.exp(effects[name]))
    total += np.sum(np.where(part.seen, life.logpdf(part.t), life.logsf(part.t)))
grid = np.linspace(0, 1, 9)
u, kappa, history = np.sin(np.pi * grid), interpolate.interp1d(T, x, "cubic")(grid), np.empty((3, 9))
for n in range(3):
    u[1:-1] += 0.1 * np.diff(kappa[1:] * np.diff(u))
    history[n] = u
K = np.exp(-spatial.distance.cdist(history, history))
K[np.diag_indices_from(K)] += x[5]
total + stats.multivariate_normal(np.zeros(3), K).logpdf(history[:, 4])
"""
    )
