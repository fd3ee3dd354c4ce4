# ruff: noqa: E501
import numpy as np
import pytest
import scipy.interpolate

import autodiff as ad
from autodiff.scipy import interpolate
from tests.scripts import check

# Knots, values and queries that all depend on x. Some queries lie beyond the knots.
DATA = "t = T + 0.05 * x; y = np.sin(5 * x); q = 1.2 * x[:5] - 0.25 + Q / 9\n"
LINES = [
    "[interpolate.interp1d(t, y, kind, fill_value='extrapolate')(q) for kind in ('linear', 'nearest', 'previous', 'next', 'zero', 'quadratic', 'cubic')]",
    "interpolate.interp1d(x, G, axis=0, bounds_error=False, fill_value=(x[0], x))(q), interpolate.interp1d(T, M)(x), interpolate.interp1d(T, y, 3)(0.5)",
    "s = interpolate.CubicSpline(t, y); s(q), s(q, 2), s.derivative()(q), s.antiderivative(2)(q), s.integrate(x[0], 1.1), s.c, s(q, extrapolate=False)",
    "[interpolate.CubicSpline(t, G, 1, ends)(q) for ends in ('natural', 'clamped', ((1, x), (2, x**2)), ('not-a-knot', 'natural'))]",
    "[interpolate.CubicSpline(t[:n], y[:n], bc_type=ends)(q) for n in (2, 3, 4) for ends in ('not-a-knot', 'natural')]",
    "[(s := interpolate.CubicSpline(t[:n], np.append(y[: n - 1], y[0]), bc_type='periodic'))(3 * q) for n in (2, 3, 6)], s.integrate(-x[0], 3)",
    "interpolate.CubicSpline(T, M)(x.reshape(2, 3)), interpolate.PchipInterpolator(T, K).derivative()(x), interpolate.CubicSpline(T, K).integrate(0, x[0])",
    "interpolate.PchipInterpolator(t, G, axis=1)(q), interpolate.pchip_interpolate(t, np.cumsum(x), q, [0, 1]), interpolate.PchipInterpolator(t[:2], y[:2])(q)",
    "interpolate.CubicHermiteSpline(t, y, x)(q), interpolate.Akima1DInterpolator(t, y)(q), interpolate.Akima1DInterpolator(t, G, method='makima')(q)",
    "interpolate.PPoly(G[:3, :5], t)(q), interpolate.PPoly(M[:2, :5], T[::-1])(q)",
    "[interpolate.make_interp_spline(t, y, k)(q) for k in range(6)]",
    "s = interpolate.make_interp_spline(t, G, bc_type=([(1, x)], 'natural'), axis=1); s(q), s(q, 1), s.derivative(2)(q), s.antiderivative()(q), s.integrate(-1, x[0], False)",
    "interpolate.make_interp_spline(T, [0, 1, 3, 2, 1, 0], bc_type='periodic')(3 * x), interpolate.BSpline(np.arange(9.0), x, 2, 'periodic').integrate(x[0], 9)",
    "[interpolate.splev(q, interpolate.splrep(t, y, k=k), der, ext) for k, der, ext in [(3, 0, 0), (2, 1, 1), (3, 0, 3), (3, 1, 3)]], interpolate.splrep(t, y)[:2]",
    "interpolate.splev(x, interpolate.splrep(T, K, s=1)), interpolate.splev(x, interpolate.splprep([T, K], s=0)[0]), interpolate.splev(x, interpolate.make_interp_spline(T, y))",
    "s = interpolate.InterpolatedUnivariateSpline(t, y, ext='const'); s(q), s.derivative()(q), s.integral(0, x[0]), interpolate.UnivariateSpline(T, K)(x)",
    "[interpolate.RegularGridInterpolator((t, T[::-1]), G, method, False, x[0])(np.c_[q, Q]) for method in ('linear', 'nearest', 'cubic_legacy')]",
    "interpolate.RegularGridInterpolator((T, T), M)((x[:, None], Q)), interpolate.interpn((T,), G, x), interpolate.interpn((T, T), G, [x[0], 2], bounds_error=False, fill_value=None)",
    "s = interpolate.RectBivariateSpline(t, T, G, ky=2); s(Q, Q), s.ev(q, Q, dx=1), interpolate.RectBivariateSpline(T, T, M)(x[0], x[1])",
]
CASES = [DATA + lines for lines in LINES]


@pytest.mark.parametrize("lines", CASES)
def test_lines_give_scipys_values_and_slopes(lines):
    check(lines)


def test_an_interpolant_with_no_tensor_behaves_as_scipys():
    x, y = np.arange(5.0), np.array([1.0, -1, 2, 0.5, -3])
    ours, theirs = interpolate.CubicSpline(x, y), scipy.interpolate.CubicSpline(x, y)
    assert ours(x / 2).tolist() == theirs(x / 2).tolist() and type(ours(x)) is np.ndarray
    assert ours.derivative().roots().tolist() == theirs.derivative().roots().tolist()
    assert interpolate.UnivariateSpline(x, y, s=1).get_residual() == pytest.approx(1, rel=1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y: interpolate.splrep(range(5), y, s=1), ad.GradientError, "`s`"),
        (lambda y: interpolate.make_interp_spline(range(5), y, bc_type="periodic"), ad.GradientError, "bc_type"),
        (lambda y: interpolate.CubicSpline(range(5), y).roots(), ad.GradientError, "CubicSpline.roots"),
        (lambda y: interpolate.interpn([range(5)], y, [1.0], "pchip"), ad.GradientError, "pchip"),
        (lambda y: interpolate.interp1d(range(5), y)(7.0), ValueError, "range"),
        (lambda y: interpolate.CubicSpline([0, 2, 1, 3, 4], y)(1.0), ValueError, "increasing"),
    ],
)
def test_bad_and_unsupported_calls_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        ad.value_and_grad(call)(np.ones(5))[0].item()


def test_scipys_other_functions_take_and_make_our_splines():
    check("interpolate.splder(interpolate.make_smoothing_spline(T, K))(x), interpolate.BSpline.basis_element(T)(x)")
