import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from tests import programs

RNG = np.random.default_rng(0)
W, P = RNG.normal(size=(3, 3)) / 4, RNG.normal(size=3)


def layer(x, p):
    return ad.tanh(W @ x + p)


def unrolled(f, x, params, steps=60):
    for _ in range(steps):
        x = f(x, params)
    return x


def by_scipy(p):
    assert type(p) is np.ndarray
    return scipy.optimize.root(lambda x: np.tanh(W @ x + p) - x, np.zeros(3), tol=1e-13)


SOLVERS = {
    "fixed_point": lambda p: ad.fixed_point(layer, np.zeros(3), p, tol=1e-14),
    "implicit": ad.implicit(lambda x, p: layer(x, p) - x, by_scipy),
}
TRANSFORMS = {
    "value": lambda f: f,
    "reverse": lambda f: ad.jacobian(f, mode="reverse"),
    "forward": lambda f: ad.jacobian(f, mode="forward"),
    "hessian": ad.hessian,
    "reverse twice": lambda f: ad.grad(lambda p: ad.sum(ad.grad(lambda p: f(p)[0])(p) ** 2)),
    "forward twice": lambda f: lambda p: ad.jvp(lambda p: ad.jvp(f, (p,), (P,))[1], (p,), (P,)),
    "grad of jit": lambda f: ad.grad(lambda p: ad.jit(f)(p)[0]),
    "jit of grad": lambda f: ad.jit(ad.grad(lambda p: f(p)[0])),
    "grad of vmap": lambda f: ad.grad(lambda p: ad.sum(ad.vmap(f)(p * W) ** 2)),
    "taylor": lambda f: ad.derivatives(f, 5),
    "laplacian": ad.laplacian,
    "sparse": lambda f: lambda p: ad.sparse_jacobian(f)(p).toarray(),
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_agrees_with_unrolling(name, solver):
    transform = TRANSFORMS[name]
    expected = transform(lambda p: ad.scan(lambda x, _: (layer(x, p), None), np.zeros(3), length=60)[0])(P)
    programs.assert_same(transform(SOLVERS[solver])(P), expected)


@settings(max_examples=10)
@given(programs.programs(8), st.integers(0, 99))
def test_random_programs_agree_with_unrolling(program, seed):
    x0, *params = programs.arguments(seed)
    f = lambda x, params: programs.run(program, programs.AUTODIFF, [x / 20, *params])[0]
    found = ad.grad(lambda params: ad.sum(ad.fixed_point(f, x0, params, tol=1e-13) ** 2))(params)
    programs.assert_same(found, ad.grad(lambda params: ad.sum(unrolled(f, x0, params, 15) ** 2))(params))


def test_containers_and_closed_over_tensors_are_differentiated(backend):
    scale = ad.Variable(0.3)

    def gradients(solve):
        p, shift = {"a": ad.asarray(P), "name": "kept"}, ad.asarray(0.2)
        f = lambda x, p: {"u": layer(x["u"], p["a"]) * scale, "z": 0.3j * x["z"] + ad.sum(x["u"]) * shift}
        with ad.GradientTape() as tape:
            tape.watch([p["a"], shift])
            x = solve(f, {"u": np.zeros(3), "z": 0}, p)
            loss = ad.sum(x["u"]) + abs(x["z"])
        return tape.gradient(loss, [p["a"], shift, scale])

    programs.assert_same(gradients(ad.fixed_point), gradients(lambda f, x, p: unrolled(f, x, p, 20)), 1e-8)


def test_float32_converges_with_the_default_tolerance(backend):
    root = lambda a: ad.fixed_point(lambda x, a: (x + a / x) / 2, np.float32(1), a)
    value, slope = ad.value_and_grad(root)(np.float32(2))
    assert value.dtype == slope.dtype == np.float32
    np.testing.assert_allclose([value.item(), slope.item()], [2**0.5, 8**-0.5], rtol=1e-6)


def test_users_ops_and_branches_work_inside(registry):
    half_cos = ad.define_op("HalfCos", elementwise=True, host=True)(lambda xp, x: np.cos(x) / 2)
    ad.register_gradient("HalfCos")(lambda op, grad: -grad * ad.sin(op.inputs[0]) / 2)
    f = lambda x, p: half_cos(x * p) if x > 0 else x + 1
    second = lambda solve: ad.hessian(lambda p: solve(f, ad.asarray(-2.5), p))(0.8)
    programs.assert_same(second(ad.fixed_point), second(unrolled), 1e-8)


def test_memory_does_not_grow_with_the_steps():
    def peak(rate):
        tracemalloc.start()
        try:
            with ad.execution("numpy"):
                f = lambda x, p: rate * x + ad.sin(p + 1e-6 * x)
                ad.grad(lambda p: ad.sum(ad.fixed_point(f, p, p)))(np.ones(20_000))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(0.95) < 1.5 * peak(0.1)


HARD = {
    "poisson": 300**2 * (2 * np.eye(300) - np.eye(300, k=1) - np.eye(300, k=-1)),
    "random": RNG.normal(size=(120, 120)),
    "rotation": np.roll(np.eye(40), 1, 0),
    "badly scaled": np.diag(np.logspace(-5, 5, 30)) @ (np.eye(30) + RNG.normal(size=(30, 30)) / 20),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_linear_systems_are_solved(name, backend):
    a = HARD[name]
    solve = ad.implicit(lambda x, b: a @ x - b, lambda b: scipy.linalg.solve(a, b))
    found, expected = ad.grad(lambda b: solve(b)[0])(np.ones(len(a))), np.linalg.inv(a)[0]
    np.testing.assert_allclose(found, expected, atol=1e-7 * abs(expected).max())


FAILURES = {
    "diverges": lambda p: ad.fixed_point(lambda x, p: 2 * x + p, 1.0, p),
    "too few steps": lambda p: ad.fixed_point(lambda x, p: ad.cos(x * p), 1.0, p, max_steps=3),
    "NaN": lambda p: ad.fixed_point(lambda x, p: ad.log(x - p), 0.5, p),
    "no root": ad.implicit(lambda x, p: x * x + p, lambda p: 0.3),
    "tiny residual": ad.implicit(lambda x, p: 1e-12 * (x - p), lambda p: p + 1),
    "singular adjoint": ad.grad(ad.implicit(lambda x, p: x * x - (p - 1), lambda p: np.sqrt(p - 1))),
    "singular tangent": lambda p: ad.jvp(lambda p: ad.fixed_point(lambda x, p: x + p - 1, 0.0, p), (p,), (1.0,))[1],
    "gradient that needs no root": ad.grad(lambda p: ad.fixed_point(lambda x, p: 2 * x + p, 1.0, p)),
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit], ids=["eager", "jit"])
def test_a_failed_solve_raises(name, wrap):
    with pytest.raises(ad.NotConverged):
        wrap(FAILURES[name])(1.0).numpy()


def test_a_failed_adjoint_raises_at_an_eager_call():
    with pytest.raises(ad.NotConverged, match="singular"):
        FAILURES["singular adjoint"](1.0)


def test_scipys_own_failures_become_not_converged():
    solver = lambda p: scipy.optimize.newton(lambda x: x * x + p, 1.0, lambda x: 2 * x + 0.1, maxiter=5)
    with pytest.raises(ad.NotConverged, match="Failed to converge"):
        ad.implicit(lambda x, p: x * x + p, solver)(1.0)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="one equation per unknown"):
        ad.implicit(lambda x, p: ad.sum(x - p), lambda p: p)(P)
    with pytest.raises(TypeError, match="nested"):
        ad.fixed_point(lambda x, p: (x, x), 1.0, None)
    with pytest.raises(TypeError, match="shapes"):
        ad.fixed_point(lambda x, p: ad.stack([x, x]) / 2, 1.0, None)
    with pytest.raises(ValueError, match="max_steps"):
        ad.fixed_point(layer, P, P, max_steps=0)


@pytest.mark.parametrize("transform", [lambda f: f, ad.jit])
@pytest.mark.parametrize("unit", [1, 1j])
def test_a_linear_solver_takes_the_place_of_the_krylov_method(transform, unit):
    matrix, calls = np.array([[3, unit], [0.5, 2]]), []

    def linear_solver(x, params, vector, transposed):
        calls.append(transposed)
        jacobian = matrix + params["shift"] * np.eye(2)
        return {"x": np.linalg.solve(jacobian.conj().T if transposed else jacobian, vector["x"])}

    solve = ad.implicit(
        lambda x, p: matrix @ x["x"] + p["shift"] * x["x"] - 1,
        lambda p: {"x": np.linalg.solve(matrix + p["shift"] * np.eye(2), np.ones(2))},
        linear_solver=linear_solver,
    )
    ours = lambda a: ad.real(solve({"shift": a})["x"][0] ** 2)
    dense = lambda a: ad.real(ad.linalg.solve(matrix + a * np.eye(2), np.ones(2))[0] ** 2)
    with ad.execution("numpy"):
        np.testing.assert_allclose(transform(ad.hessian(ours))(0.5).item(), ad.hessian(dense)(0.5).item())
    assert set(calls) == {False, True}
