import math

import mpmath
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from tape.recorder.tracing import trace
from tests import programs

A = np.array([[2.0, 0.3], [0.3, 1.5]])
B = np.array([[0.4, -0.2], [-0.2, 0.7]])


def mp_matrix(x):
    return mpmath.matrix(A) + x * mpmath.matrix(B)


def mp_softmax(x):
    return mpmath.exp(x * x) / (mpmath.exp(x * x) + mpmath.exp(-x))


FUNCTIONS = {
    "exp of sin": (lambda x: ad.exp(ad.sin(x)), lambda x: mpmath.exp(mpmath.sin(x))),
    "tanh": (lambda x: ad.tanh(x * x), lambda x: mpmath.tanh(x * x)),
    "quotient": (lambda x: ad.log(1 + x) / (2 + ad.cos(x)), lambda x: mpmath.log(1 + x) / (2 + mpmath.cos(x))),
    "roots": (lambda x: ad.sqrt(1 + x**2) + x**2.5, lambda x: mpmath.sqrt(1 + x**2) + x**2.5),
    "power": (lambda x: x**x, lambda x: x**x),
    "inverses": (lambda x: ad.atan(x) + ad.asin(x), lambda x: mpmath.atan(x) + mpmath.asin(x)),
    "atan2": (lambda x: ad.atan2(x, 1 - x * x), lambda x: mpmath.atan2(x, 1 - x * x)),
    "logaddexp": (lambda x: ad.logaddexp(x, x * x), lambda x: mpmath.log(mpmath.exp(x) + mpmath.exp(x * x))),
    "special": (lambda x: ad.special.erf(x) * ad.special.expit(x), lambda x: mpmath.erf(x) / (1 + mpmath.exp(-x))),
    "softmax": (lambda x: ad.nn.softmax(ad.stack([x * x, -x]))[0], mp_softmax),
    "prod": (lambda x: ad.prod(ad.stack([x, ad.exp(x), ad.sin(x)])), lambda x: x * mpmath.exp(x) * mpmath.sin(x)),
    "solve": (lambda x: ad.linalg.solve(A + x * B, np.array([1.0, 0]))[0], lambda x: (mp_matrix(x) ** -1)[0, 0]),
    "slogdet": (lambda x: ad.linalg.slogdet(A + x * B)[1], lambda x: mpmath.log(mpmath.det(mp_matrix(x)))),
    "det": (lambda x: ad.linalg.det(A + ad.exp(x) * B), lambda x: mpmath.det(mp_matrix(mpmath.exp(x)))),
    "expm": (lambda x: ad.linalg.expm(A + ad.sin(x) * B)[0, 1], lambda x: mpmath.expm(mp_matrix(mpmath.sin(x)))[0, 1]),
    "cholesky": (lambda x: ad.linalg.cholesky(A + x * B)[1, 1], lambda x: mpmath.cholesky(mp_matrix(x))[1, 1]),
    "complex": (lambda x: abs(ad.exp(1j * x) + 2), lambda x: mpmath.sqrt(5 + 4 * mpmath.cos(x))),
}


def nested(f, order, x, v):
    results = [f(x)]
    for _ in range(order):
        f = lambda x, f=f: ad.jvp(f, (x,), (v,))[1]
        results.append(f(x))
    return results


@pytest.mark.parametrize("name", FUNCTIONS)
def test_order_sixteen_agrees_with_mpmath(name):
    f, exact = FUNCTIONS[name]
    with mpmath.workdps(40):
        expected = [float(d) for d in mpmath.diffs(exact, mpmath.mpf(0.6), 16)]
    np.testing.assert_allclose([d.item() for d in ad.derivatives(f, 16)(0.6)], expected, rtol=1e-8)


@settings(max_examples=20)
@given(programs.programs(10), st.integers(0, 99))
def test_random_programs_agree_with_nested_jvp(program, seed):
    f = lambda inputs: programs.run(program, programs.AUTODIFF, inputs)[0]
    x, v = programs.arguments(seed), programs.arguments(seed + 1)
    programs.assert_same(ad.derivatives(f, 3)(x, v), nested(f, 3, x, v))


def looped(x):
    return ad.scan(lambda c, w: (ad.sin(c * w) + x, c * x), x, np.array([0.5, 0.7, 0.9]))[1][-1]


def test_graphs_grow_polynomially():
    def size(f, order):
        graph = trace(ad.derivatives(f, order), [ad.asarray(0.5).type]).graph
        return sum(1 for _ in graph.signatures())

    for f in (FUNCTIONS["tanh"][0], FUNCTIONS["quotient"][0], looped):
        assert size(f, 16) < 5 * size(f, 8)


def test_loops_and_branches_are_expanded(backend):
    def f(x):
        grown = ad.while_loop(lambda y: y < 3, lambda y: y * y + x, x)
        return ad.cond(x > 0, lambda: ad.log(grown) * looped(x), lambda: x)

    programs.assert_same(ad.jit(ad.derivatives(f, 3))(0.6), nested(f, 3, 0.6, 1.0))


def test_it_composes_with_grad_vmap_and_jit(backend):
    third = lambda x, a: ad.derivatives(lambda x: ad.exp(a * x), 3)(x)[3]
    x = np.array([0.0, 0.5])
    by_x, by_a = ad.jit(ad.vmap(ad.grad(third, (0, 1)), (0, None)))(x, 2.0)
    np.testing.assert_allclose(by_x, 16 * np.exp(2 * x))
    np.testing.assert_allclose(by_a, (12 + 8 * x) * np.exp(2 * x))


def test_polynomials_are_exact_and_unselected_sides_are_left_out():
    assert [d.item() for d in ad.derivatives(lambda x: x**5, 7)(0)] == [0, 0, 0, 0, 0, 120, 0, 0]
    assert [d.item() for d in ad.derivatives(lambda x: ad.where(x > 0, ad.sqrt(x), x * x), 3)(-1.0)] == [1, -2, 2, 0]
    results = ad.derivatives(lambda p, c: {"y": c * p[0] * p[1]}, 2)([np.float32(2), np.float32(3)], None, 2)
    assert [(d["y"].item(), d["y"].dtype) for d in results] == [(y, np.float32) for y in (12, 10, 4)]


def test_users_rules_are_followed_to_high_order(bessel):
    found = ad.derivatives(lambda x: bessel(x, order=1), 12)(0.8)
    np.testing.assert_allclose([d.item() for d in found], [scipy.special.jvp(1, 0.8, k) for k in range(13)])

    @ad.custom_gradient
    def log(x):
        return ad.stop_gradient(ad.log(x)), lambda grad: grad / x

    found = ad.derivatives(ad.checkpoint(log), 12)(1.0)
    np.testing.assert_allclose([d.item() for d in found[1:]], [(-1) ** k * math.factorial(k) for k in range(12)])


def test_a_long_chain_needs_no_recursion():
    def f(x):
        for _ in range(1500):
            x = x + 1
        return x * x

    assert [d.item() for d in ad.derivatives(f, 2)(0.0)] == [1500**2, 3000, 2]


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="negative"):
        ad.derivatives(ad.sin, -1)
    with pytest.raises(TypeError, match="integer"):
        ad.derivatives(ad.sin, 2.0)
    with pytest.raises(ValueError, match="the direction"):
        ad.derivatives(ad.sin, 2)(np.ones(2), np.ones(3))
