"""NumPy's and SciPy's own functions on Tensors, and the libraries that are built on them."""

import collections
import io

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.special
import scipy.stats

import autodiff as ad

A = np.random.default_rng(0).uniform(0.5, 2, (3, 3)) + 2 * np.eye(3)


def after(function, x, *args, **kwargs):
    x = x * 1
    function(x, *args, **kwargs)
    return x


CALLS = {
    "ufunc": lambda x: np.sin(x) + np.arctan2(x, 2) + np.float32(2) * x + A @ x + A / x + 2.0 ** np.abs(x),
    "scipy ufunc": lambda x: (
        scipy.special.erf(x) + scipy.special.psi(x) + scipy.special.xlogy(A, x) + scipy.special.log1p(x)
    ),
    "two results": lambda x: np.divmod(x, 0.7)[1] + np.modf(x)[0],
    "dtype": lambda x: np.multiply(x, 1j, dtype=complex).imag + np.sqrt(x, order="C", casting="unsafe"),
    "where": lambda x: np.log(x - 1, out=np.zeros_like(x), where=x > 1),
    "out": lambda x: after(lambda y: np.multiply(y, x[0], out=y), x) + after(lambda y: np.cumsum(x, 0, None, y), x),
    "reduce": lambda x: (
        np.add.reduce(x) * np.maximum.reduce(x, None) + np.multiply.reduce(x, 1, keepdims=True, initial=2)
    ),
    "any reduce": lambda x: (
        np.logaddexp.reduce(x, (0, 1)) + np.subtract.reduce(x, 1, initial=3) + np.hypot.reduce(x[:0])
    ),
    "accumulate": lambda x: np.add.accumulate(x) + np.maximum.accumulate(x, 1) + np.divide.accumulate(x),
    "outer": lambda x: np.subtract.outer(x[0], x) + np.multiply.outer(A[0], x[1]),
    "reduceat": lambda x: np.add.reduceat(x.ravel(), [0, 4, 4, 2]),
    "at": lambda x: sum(after(f.at, x, ([0, 0, 2], 1), x[0]) for f in (np.add, np.subtract, np.multiply, np.maximum)),
    "gufunc": lambda x: np.vecdot(x, A, axis=0) + np.matvec(x, x[0]),
    "keywords": lambda x: (
        np.sum(a=x, axis=0, keepdims=True) + np.clip(x, a_min=1, a_max=None) + np.var(x, 0, None, None, 1)
    ),
    "more keywords": lambda x: (
        np.take(x, indices=[1], axis=0) + np.median(x, 0, overwrite_input=False) + np.tile(A=x, reps=1)
    ),
    "positions": lambda x: np.max(x, 0, None, True) + np.quantile(x, 0.3, 1, None, False, "lower") + np.round(x, 1),
    "lists": lambda x: (
        np.concatenate([x, A], axis=1) @ np.block([[x], [A]]) + np.select([A > 1], [x]) + np.where(A > 1, x, 0)
    ),
    "varargs": lambda x: (
        np.gradient(x, 2.0, axis=0)
        + np.meshgrid(x[0], x[1], indexing="ij")[1]
        + np.pad(x[1:], ((1, 0), (0, 0)), constant_values=2)
    ),
    "like": lambda x: (
        after(np.copyto, np.zeros(3, like=x), x[0]) + np.array([x[0, 0], 1, 2], like=x) + np.eye(3, M=3, like=x)
    ),
    "in place": lambda x: (
        after(np.fill_diagonal, x, 0) + after(np.put, x, [1], x[2, 2]) + after(np.nan_to_num, x, copy=False)
    ),
    "einsum": lambda x: np.einsum("ij,jk->ki", x, A, optimize=True),
    "linalg": lambda x: (
        np.linalg.solve(x, x[0]) + np.linalg.norm(x, axis=1) + np.linalg.slogdet(x).logabsdet + np.linalg.trace(x)
    ),
    "fft": lambda x: np.fft.irfft(np.fft.rfft(x, axis=0) ** 2, n=3, axis=0),
    "other containers": lambda x: np.stack(collections.deque(x)) + np.hstack(np.linalg.qr(x))[:, 2:5] ** 2,
    "bessel": np.i0,
    "clashing names": lambda x: np.ravel(x) * np.trace(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_code_gives_numpys_values_and_their_gradient(name):
    def f(x):
        return np.sum(np.cos(CALLS[name](x)))

    value, gradient = ad.value_and_grad(f)(A)
    np.testing.assert_allclose([value, f(ad.asarray(A)), ad.jit(f)(A)], f(A), 1e-12)
    step = 1e-7 * np.random.default_rng(1).normal(size=A.shape)
    np.testing.assert_allclose(2 * np.vdot(gradient, step), f(A + step) - f(A - step), 1e-5)


def test_with_no_tape_ufuncs_give_tensors_and_other_functions_arrays():
    x = ad.asarray(A)
    for result in np.exp(x), A @ x, np.add.reduce(x), scipy.special.struve(1, x), np.arange(3, like=x):
        assert type(result) is ad.Tensor
    for result in np.sum(x, 0), np.linalg.inv(x), np.concatenate([x, A]), np.histogram(x)[1], np.zeros_like(x):
        assert type(result) is np.ndarray
    np.reshape(x, 9)[:] = 0
    assert x.tolist() == A.tolist()


def test_an_array_is_updated_in_place_unless_that_loses_a_gradient():
    total, w = np.ones(3), ad.Variable(np.ones(3))
    same = total
    total += w
    with ad.GradientTape():
        total += ad.ones(3)
        for write in (
            total.__iadd__,
            lambda t: np.copyto(total, t),
            lambda t: np.cumsum(t, out=total),
            lambda t: np.add.at(total, [0, 0, 1], t),
        ):
            with pytest.raises(ad.GradientError, match="cannot hold"):
                write(w)
    assert total is same and total.tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (scipy.special.logsumexp, "`from autodiff.scipy.special import logsumexp`"),
        (scipy.special.softmax, "`from autodiff.scipy.special import softmax`"),
        (scipy.linalg.expm, "cannot follow scipy.linalg.expm"),
        (scipy.stats.norm.logpdf, "cannot follow scipy.stats.norm.logpdf"),
        (lambda x: scipy.special.struve(1, x), "no `ad` function for struve"),
        (np.histogram, "`import autodiff.numpy as np`"),
        (np.emath.sqrt, "would lose"),
        (lambda x: np.quantile(x, 0.5, weights=A, method="inverted_cdf"), "ad.quantile takes no argument `weights`"),
        (lambda x: np.matmul(x, x, axes=[(1, 0)] * 3), "takes no argument `axes`"),
        (lambda x: np.array([x[0], x[1]]), "`import autodiff.numpy as np`"),
        (A.dot, "would lose"),
        (scipy.sparse.csr_array(A).dot, "cannot follow scipy.sparse"),
    ],
)
def test_a_call_that_cannot_be_followed_raises_and_says_what_to_use(call, advice):
    with pytest.raises(ad.GradientError, match=advice):
        ad.vjp(call, A)
    call(ad.asarray(A))


def test_a_function_that_we_lack_runs_under_a_tape_if_it_gives_no_floats():
    x = ad.Variable(A)
    with ad.GradientTape():
        assert np.array2string(x) == np.array2string(A)
        assert not np.shares_memory(x, A)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.add(x[0], 1, out=x[1]),
        lambda x: np.add.at(x[0], [0, 0], 1),
        lambda x: np.copyto(x[:, 1], 7),
        lambda x: np.fill_diagonal(x[1:], 7),
        lambda x: x[0, ::-1].sort(),
        lambda x: x.T.fill(0),
        lambda x: np.nan_to_num(x[0], copy=False),
    ],
)
def test_a_write_into_a_nameless_slice_reaches_its_base(write):
    x, expected = ad.asarray(A), A.copy()
    x[0, 0] = expected[0, 0] = np.inf
    write(x)
    write(expected)
    np.testing.assert_array_equal(x, expected)


def test_a_function_that_we_lack_still_writes_to_out():
    out = ad.zeros(3)
    assert scipy.special.struve(1, ad.asarray(A[0]), out=out) is out
    np.testing.assert_allclose(out, scipy.special.struve(1, A[0]))
    assert np.quantile(A, 0.5, 0, out, weights=A, method="inverted_cdf") is out
    np.testing.assert_allclose(out, np.quantile(A, 0.5, 0, weights=A, method="inverted_cdf"))


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize(
    "method",
    [
        "BFGS",
        "L-BFGS-B",
        "CG",
        "SLSQP",
        "TNC",
        "Newton-CG",
        "trust-exact",
        "trust-ncg",
        "trust-krylov",
        "trust-constr",
        "dogleg",
    ],
)
def test_minimize_takes_the_transforms(method):
    curvature = {"hess": ad.hessian(rosenbrock)} if method in ("trust-exact", "trust-constr", "dogleg") else {}
    curvature |= {"hessp": ad.hvp(rosenbrock)} if method in ("Newton-CG", "trust-ncg", "trust-krylov") else {}
    with ad.execution("numpy"):
        result = scipy.optimize.minimize(
            ad.value_and_grad(rosenbrock), [0.9, 0.8], jac=True, method=method, **curvature
        )
    np.testing.assert_allclose(result.x, 1, atol=1e-2)


@pytest.mark.parametrize("method", ["trf", "lm", "dogbox"])
def test_least_squares_takes_the_jacobian(method):
    times = np.linspace(0, 1, 9)

    def residuals(p):
        return p[0] * ad.exp(p[1] * times) - 2 * np.exp(-times)

    result = scipy.optimize.least_squares(residuals, [1.0, 0.0], jac=ad.jacobian(residuals), method=method)
    np.testing.assert_allclose(result.x, [2, -1], 1e-6)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_solve_ivp_takes_the_jacobian(method):
    def field(t, y):
        return ad.stack([y[1], -y[0]])

    jacobian = ad.jacobian(field, argnums=1)
    with ad.execution("numpy"):
        result = scipy.integrate.solve_ivp(
            field, (0, 1), ad.asarray([0.0, 1.0]), method, jac=jacobian, rtol=1e-6, atol=1e-8
        )
    np.testing.assert_allclose(result.y[:, -1], [np.sin(1), np.cos(1)], 1e-4)


def test_matplotlib_draws_tensors():
    figure = pytest.importorskip("matplotlib.figure").Figure(figsize=(2, 2))
    axes, x, a = figure.subplots(), ad.linspace(0, 1, 3), ad.asarray(A)
    (line,) = axes.plot(x, x**2)
    axes.plot([y.sum() for y in a])
    axes.scatter(x, x, c=x, s=x + 1)
    axes.bar(x, x)
    axes.errorbar(x, x, yerr=x)
    axes.fill_between(x, x, 2 * x)
    axes.contour(*ad.meshgrid(x, x), a)
    axes.quiver(x, x, a, a)
    axes.axhline(x[1])
    assert axes.hist(a[0], bins=2)[0].sum() == 3
    image = axes.imshow(a)
    figure.savefig(io.BytesIO(), format="raw")
    assert line.get_xydata()[:, 1].tolist() == [0, 0.25, 1] and image.get_array().tolist() == A.tolist()


def test_pandas_takes_tensors():
    pandas, a = pytest.importorskip("pandas"), ad.asarray(A)
    frame = pandas.DataFrame({"x": a[0]})
    frame["y"] = a[1]
    frame["z"] = frame["x"] * 0 + a[2]
    for table in frame.T, pandas.DataFrame(a), pandas.concat([pandas.Series(row) for row in a], axis=1).T:
        np.testing.assert_array_equal(table.to_numpy(), A, strict=True)
    np.testing.assert_allclose(ad.grad(lambda x: ad.sum(x * frame["y"]))(A[0]), A[1])
