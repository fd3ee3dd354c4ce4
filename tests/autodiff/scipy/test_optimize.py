import math

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.scipy import integrate, optimize
from tests.autodiff.scipy.solver_checks import check

X = np.linspace(0, 2, 7)
Y = 2 * np.exp(-X) + np.sin(9 * X) / 5
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def system(p):
    return lambda x: [x[0] ** 3 + p[0] * x[1] - 2, x[1] - np.sin(x[0] * p[1])]


def bowl(x, p):
    return np.sum(np.cosh(x - p[:2])) + p[2] * x[0] * x[1]


def fields(result, *names):
    return [result[name] for name in names]


def constrained(m, p):
    rules = [{"type": "ineq", "fun": lambda x: p[2] - x @ x}, {"type": "ineq", "fun": lambda x: 9 - x[0]}]
    return fields(m.minimize(bowl, [0.1, 0.1], (p,), "SLSQP", constraints=rules, tol=1e-15), "x", "fun")


CALLS = {
    "brentq": lambda m, p: m.brentq(lambda x, a: x**3 + a * x - p[1], 0, 9 * p[2], p[0]),
    "newton": lambda m, p: m.newton(lambda x: x**3 + x - p, np.ones(3), lambda x: 3 * x**2 + 1),
    "complex newton": lambda m, p: m.newton(lambda z: z**2 + p[0] + 1j * p[1], 1j, tol=1e-13),
    "root_scalar": lambda m, p: m.root_scalar(lambda x: np.exp(x * p[0]) - 2, bracket=[0, 3]).root,
    "fixed_point": lambda m, p: m.fixed_point(lambda x: np.cos(p * x), np.ones(3), xtol=1e-13),
    "fsolve": lambda m, p: m.fsolve(system(p), [1, 1], xtol=1e-12),
    "root": lambda m, p: m.root(system(p), [1, 1], method="lm", tol=1e-13).x,
    "minimize": lambda m, p: fields(m.minimize(bowl, [0, 0], (p,), jac="3-point", tol=1e-9), "x", "fun"),
    "bounds": lambda m, p: m.minimize(bowl, [0, 0], (p,), bounds=[(None, p[2]), (-1, 3)], tol=1e-14).x,
    "constraints": constrained,
    "linear constraint": lambda m, p: (
        m.minimize(bowl, [0, 0], (p,), constraints=m.LinearConstraint([[1, p[0]]], p[1], p[1]), tol=1e-15).x
    ),
    "minimize_scalar": lambda m, p: fields(m.minimize_scalar(lambda x: np.cosh(x - p[0]) + p[1] * x), "x", "fun"),
    "bounded scalar": lambda m, p: m.minimize_scalar(lambda x: p[0] * x, bounds=(p[1], 2), options={"xatol": 1e-12}).x,
    "least_squares": lambda m, p: fields(
        m.least_squares(lambda x: x[0] * np.exp(x[1] * X) - Y * p[0] - p[1], [1, -1], **TIGHT), "x", "cost", "jac"
    ),
    "robust": lambda m, p: (
        m.least_squares(
            lambda x: x[0] + x[1] * X - Y * p[0], [1, 0], bounds=([0, -p[2]], 9), loss="cauchy", f_scale=p[1], **TIGHT
        ).x
    ),
    "curve_fit": lambda m, p: m.curve_fit(
        lambda x, a, b: a * np.exp(-b * x), X * p[0], Y + p[1], sigma=1 + X * p[2], **TIGHT
    ),
    "nnls": lambda m, p: m.nnls(np.cos(X[:, None] * p * [1, 5, 9]), Y * p[0] - 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_solution_has_scipys_value_and_its_slopes(name):
    check(CALLS[name], "optimize", [1.2, 0.8, 0.5], 1e-4, 1e-2 / 3, values=1e-6)


@pytest.mark.parametrize(
    "method", ["BFGS", "Nelder-Mead", "Powell", "L-BFGS-B", "Newton-CG", "trust-exact", "trust-constr"]
)
def test_the_derivative_is_accurate_at_default_tolerances(method):
    best = lambda a: optimize.minimize(lambda x: np.exp(x[0]) - a * x[0] + (x[1] - x[0]) ** 2, [0, 0], method=method).x
    assert_allclose(ad.jacobian(best)(2.0).numpy(), [0.5, 0.5], rtol=1e-5)


def test_our_derivatives_are_handed_to_the_solver():
    f = lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    ours, theirs = optimize.minimize(f, np.zeros(5)), scipy.optimize.minimize(f, np.zeros(5))
    assert type(ours.x) is np.ndarray and ours.nfev < theirs.nfev / 4
    assert_allclose(ours.x, 1, rtol=1e-6)


@pytest.mark.parametrize("f", [lambda x: math.cosh(x[0] - 1), lambda x: (x.tolist()[0] - 1) ** 2, scipy.optimize.rosen])
def test_a_function_that_no_tape_can_follow_is_solved_as_scipy_solves_it(f):
    expected = scipy.optimize.minimize(f, [0.0, 0.0]).x
    assert_allclose(optimize.minimize(f, [0.0, 0.0]).x, expected)
    assert_allclose(ad.grad(lambda a: a * optimize.minimize(f, [0.0, 0.0]).x[0])(1.0).item(), expected[0])


def test_a_function_may_branch_on_values():
    root = lambda a: optimize.brentq(lambda x: x**2 - a if x > 0 else x - a, -1, 9)
    assert_allclose(ad.hessian(root)(4.0).item(), -1 / 32)


def test_a_minimum_just_inside_a_bound_is_not_held_by_it():
    best = lambda a: optimize.minimize_scalar(lambda x: (x - a) ** 2, bounds=(0, 1)).x
    assert_allclose(ad.grad(best)(1e-4).item(), 1)
    rule = {"type": "ineq", "fun": lambda x: x[0]}
    best = lambda a: optimize.minimize(lambda x: np.cosh(x[0] - a), [1.0], constraints=rule, tol=1e-12).x[0]
    assert_allclose(ad.grad(best)(5e-4).item(), 1)


@ad.execution("numpy")
def test_an_answer_that_is_no_solution_has_a_value_and_no_derivative():
    stopped = lambda a: optimize.minimize(lambda x: np.cosh(x[0] - a), [5.0], options={"maxiter": 1}).x[0]
    assert ad.jit(stopped)(0.0) > 1
    with pytest.raises(ad.NotConverged, match="minimize has no derivative"):
        ad.grad(stopped)(0.0).item()


def test_what_comes_from_the_solvers_steps_is_refused_by_name():
    with pytest.raises(ad.GradientError, match="hess_inv"):
        ad.grad(lambda a: optimize.minimize(lambda x: a * x @ x, [1.0]).hess_inv[0, 0])(1.0)


def test_solvers_nest(backend):
    def rate(target):  # shooting: y' = -k y reaches the target at t = 1
        end = lambda k: integrate.solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], rtol=1e-9).y[0, -1]
        return optimize.brentq(lambda k: end(k) - target, 0, 5)

    assert_allclose(ad.jit(ad.grad(rate))(0.25).item(), -4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_minimum_at_a_kink_has_no_derivative(mode):
    best = lambda a: optimize.minimize(lambda x: abs(x[0] - a) + x[0] ** 2 / 9, [0.0], method="Nelder-Mead").x
    with pytest.raises(ad.NotConverged, match="not smooth"):
        ad.jacobian(best, mode=mode)(1.0).numpy()
