import math

import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.scipy import integrate
from tests.autodiff.scipy.solver_checks import check

TIGHT = {"rtol": 1e-10, "atol": 1e-12}
TIMES = np.linspace(0, 1, 4)


def predators(p):
    return lambda t, y: [p[0] * y[0] - y[0] * y[1], y[0] * y[1] - p[1] * y[1] + np.sin(t) ** 2]


def landing(m, p, **options):
    def ground(t, y):
        return y[0] - p[2] * t

    ground.terminal, ground.direction = True, -1
    fall = lambda t, y: [y[1], -9 - p[0] * y[1]]
    return m.solve_ivp(fall, (0, 5), [p[1], 0], "DOP853", events=ground, **TIGHT, **options)


def at_landing(m, p):
    sol = landing(m, p)
    return sol.t_events[0][0], sol.y_events[0][0], sol.y[:, -1], sol.t[-1]


ODES = {
    "start and closure": lambda m, p: m.solve_ivp(predators(p), (0, 1), [p[2], 1], t_eval=TIMES, **TIGHT).y,
    "times": lambda m, p: m.solve_ivp(predators(p), (p[2], -1), [1, 1], "DOP853", -p[0] * TIMES / 2, **TIGHT).y,
    "end": lambda m, p: m.solve_ivp(predators(p), (0, p[2]), [1, 1], "DOP853", **TIGHT).y[:, -1],
    "stiff": lambda m, p: (
        m.solve_ivp(lambda t, y, k: k * (p[1] - y**2), (0, 1), p[2:], "LSODA", TIMES, args=(99 * p[0],), **TIGHT).y
    ),
    "complex": lambda m, p: (
        m.solve_ivp(lambda t, y: 1j * p[0] * y * abs(y), (0, 1), p[1:] + 1j, "DOP853", TIMES, **TIGHT).y
    ),
    "dense": lambda m, p: m.solve_ivp(predators(p), (0, 1), [1, 1], "DOP853", dense_output=True, **TIGHT).sol(p / 2),
    "event": at_landing,
    "odeint": lambda m, p: m.odeint(lambda y, t, a: -a * y**2 + t, p[1], TIMES * p[2], args=(p[0],), **TIGHT),
}


@pytest.mark.parametrize("name", ODES)
def test_an_ode_has_scipys_values_and_their_slopes(name):
    check(ODES[name], "integrate", [1.2, 0.8, 0.5], 1e-5, 1e-3, values=1e-8)


@pytest.mark.parametrize("method", ["DOP853", "LSODA"])
def test_many_parameters_go_through_the_adjoint_equation(method):
    call = lambda m, w: (
        m.solve_ivp(lambda t, y: np.tanh(w @ y), (0, 1), w[0], method, TIMES[::3], rtol=1e-9, atol=1e-9).y
    )
    check(
        call,
        "integrate",
        np.random.default_rng(1).normal(size=(5, 5)) / 2,
        1e-5,
        1e-2 / 3,
        second=method == "DOP853",
        values=1e-7,
    )


def test_a_right_side_may_branch_and_use_math():
    def call(m, p):
        def slope(t, y):
            return [-p[0] * y[0] + math.cos(t) if y[0] > 0 else p[1]]

        return m.solve_ivp(slope, (0, 1), p[1:], "DOP853", TIMES, **TIGHT).y

    check(call, "integrate", [1.2, 0.8], 1e-6, 1e-3, traced=False, second=False)


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853"])
def test_the_compiled_loop_takes_scipys_steps(method):
    def solve(m, p):
        sol = m.solve_ivp(predators(p), (0, 9), [1, 3], method, np.linspace(0, 9, 30))
        return sol.y, sol.nfev

    with ad.execution("xla"):
        states, count = ad.jit(lambda p: solve(integrate, p))(np.array([1.2, 0.8]))
    expected = solve(scipy.integrate, [1.2, 0.8])
    assert_allclose(states.numpy(), expected[0], rtol=1e-9)
    assert count == expected[1]


def test_a_solution_at_rest_still_has_an_accurate_gradient(backend):
    end = lambda u: integrate.solve_ivp(lambda t, y: u - 5 * y, (0, 20), [0.0]).y[0, -1]
    assert_allclose(ad.jit(ad.grad(end))(0.0).item(), 0.2, rtol=1e-5)


def test_a_failed_solve_is_reported_as_scipy_does_and_raises_inside_jit(backend):
    solve = lambda a: integrate.solve_ivp(lambda t, y: a * y**2, (0, 2), [1.0], t_eval=[0.5, 2])
    assert not solve(ad.asarray(1.0)).success and solve(ad.asarray(1.0)).y.shape == (1, 1)
    with pytest.raises(ad.NotConverged, match="step size"):
        ad.jit(lambda a: solve(a).y)(1.0).numpy()


def test_inside_jit_what_has_no_fixed_shape_is_refused():
    p = np.array([1.2, 0.8, 0.5])
    with pytest.raises(ad.TraceError, match="t_eval"):
        ad.jit(lambda p: landing(integrate, p).y[0].max())(p)
    with pytest.raises(ValueError, match="an event ended"), ad.execution("numpy"):
        ad.jit(lambda p: landing(integrate, p, t_eval=[0.1, 4]).y)(p).numpy()


def test_with_no_tensor_the_results_are_numpys():
    assert type(integrate.solve_ivp(predators([1, 1]), (0, 1), [1, 1]).y) is np.ndarray
    assert type(integrate.odeint(lambda y, t: -y, 1, TIMES)) is np.ndarray
    assert integrate.quad(math.sin, 0, 1) == scipy.integrate.quad(math.sin, 0, 1)


INTEGRALS = {
    "quad": lambda m, p: m.quad(lambda x, a: np.exp(-a * x * x) * p[1], p[1], 3 * p[2], args=p[0])[0],
    "infinite": lambda m, p: m.quad(lambda x: np.exp(-p[0] * x) * x ** p[1], p[2], np.inf)[0],
    "singular": lambda m, p: m.quad(lambda x: np.cos(p[0] * x) * x ** -p[2], 0, 1)[0],
    "weighted": lambda m, p: m.quad(lambda x: np.exp(-p[0] * x), 0, np.inf, weight="cos", wvar=2)[0],
    "complex": lambda m, p: m.quad(lambda x: np.exp(1j * p[0] * x), 0, p[1], complex_func=True)[0],
    "quad_vec": lambda m, p: m.quad_vec(lambda x: np.sin(np.outer(p, p) * x), 0, p[0])[0],
    "dblquad": lambda m, p: m.dblquad(lambda y, x: np.exp(p[0] * x * y), 0, p[1], 0, lambda x: x * p[2])[0],
    "fixed_quad": lambda m, p: m.fixed_quad(lambda x: np.exp(p[0] * x), p[1], p[2], n=4)[0],
    "simpson": lambda m, p: [m.simpson(np.sin(np.outer(p, p)), dx=p[0], axis=0), m.simpson(p[:2] ** 2, p[1:])],
    "uneven simpson": lambda m, p: m.simpson(np.exp(TIMES * p[0]), x=TIMES ** p[1] + TIMES),
    "cumulative": lambda m, p: [m.cumulative_trapezoid(np.outer(p, p), p, axis=0, initial=0), m.trapezoid(p, p**2)],
}


@pytest.mark.parametrize("name", INTEGRALS)
def test_an_integral_has_scipys_value_and_its_slopes(name):
    check(INTEGRALS[name], "integrate", [1.2, 0.8, 0.5], step=1e-3)


@pytest.mark.parametrize("limits", [(0, 2), (2, -np.inf), (-np.inf, np.inf)])
def test_an_integrand_may_branch(limits):
    call = lambda m, p: m.quad(lambda x: np.exp(-p[0] * x * x) * (math.cos(x) if x > 0 else p[1]), *limits)[0]
    check(call, "integrate", [1.2, 0.8], step=1e-3, traced=False, second=False)


def test_the_weights_parameter_is_refused_by_name():
    with pytest.raises(ad.GradientError, match="wvar"):
        ad.grad(lambda w: integrate.quad(np.exp, 0, 1, weight="sin", wvar=w)[0])(1.0)


def test_a_right_side_that_is_nan_fails_and_does_not_hang():
    assert integrate.solve_ivp(lambda t, y: y * ad.asarray(np.nan), (1, 2), [1.0]).status == -1


def final(slope, span=(0, 2), start=1.0):
    return integrate.solve_ivp(slope, span, [start], "DOP853", rtol=1e-8).y[0, -1]


JUMPS = {
    "in time": lambda a: final(lambda t, y: np.where(t < a, 1.0, 0.0) - y),
    "in time, by a branch": lambda a: final(lambda t, y: [1.0 if t < a else 0.0]),
    "in the state": lambda a: final(lambda t, y: a * np.floor(y)),
    "in the state, by a branch": lambda a: final(lambda t, y: a if y[0] < 2 else 3 * a),
    "integrand": lambda a: integrate.quad(lambda x: x * (x > a), 0, 1)[0],
    "integrand, by a branch": lambda a: integrate.quad(lambda x: x if x > a else 0, 0, 1)[0],
    "second derivative at a kink": ad.grad(lambda a: integrate.quad(lambda x: abs(x - a), 0, 1)[0]),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_that_moves_is_refused(name):
    with pytest.raises(ad.GradientError, match="jumps at"):
        ad.grad(JUMPS[name])(0.7).item()


def test_kinks_fixed_jumps_and_split_intervals_are_differentiated():
    kinked = lambda a: integrate.quad(lambda x: np.where(x < a, x, a), 0, 1)[0]
    fixed = lambda a: final(lambda t, y: np.where(t < 1, a, 0.0))
    split = lambda a: final(lambda t, y: -y, (a, 2), final(lambda t, y: 1 - y, (0, a)))
    assert_allclose([ad.grad(f)(0.7).item() for f in (kinked, fixed, split)], [0.3, 1, np.exp(-1.3)], rtol=1e-4)


def test_a_constant_problem_under_a_tape_may_use_math():
    f = lambda a: a * final(lambda t, y: ad.asarray([math.cos(y[0])])) + a * integrate.quad(math.exp, 0, 1)[0]
    assert_allclose(ad.grad(f)(2.0).item(), f(1.0).item())


def test_a_solution_found_earlier_is_differentiable_in_time():
    sol = integrate.solve_ivp(lambda t, y: -y, (0, 2), ad.ones(1), "DOP853", dense_output=True, **TIGHT).sol
    assert_allclose(ad.hessian(lambda t: sol(t)[0])(0.7).item(), np.exp(-0.7), rtol=1e-6)
