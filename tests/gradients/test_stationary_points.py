"""Lengths of something that touches zero with no slope: their curvature is right or NaN, and nothing else is spoilt."""

import numpy as np
import pytest

import autodiff as ad
from backends.settings import settings
from tests.gradients.test_flat_points import ZERO, hessians

FIRST, norm = np.array([1.0, 0]), ad.linalg.norm


def curvatures(f):
    """The second derivative at zero by the first of two unknowns, in each way."""
    slope = ad.jit(ad.grad(f))
    slope(ZERO)
    found = [
        *[hessian[0, 0] for hessian in hessians(f, ZERO)],
        ad.jvp(slope, (ZERO,), (FIRST,))[1][0],
        ad.grad(lambda x: slope(x)[0])(ZERO)[0],
        ad.vmap(ad.hvp(f))(ZERO[None], FIRST[None])[0, 0],
        ad.laplacian(lambda t: f(t * FIRST))(0.0),
        ad.derivatives(f, 2)(ZERO, FIRST)[2],
        ad.sparse_hessian(f)(ZERO).toarray()[0, 0],
    ]
    return np.array(list(map(float, found)))


TOUCHING = {  # a function, and its curvature
    "norm": (lambda d: norm(d**2), 2),
    "abs": (lambda d: ad.sum(ad.abs(d * d)), 2),
    "hypot": (lambda d: ad.hypot(1 - ad.cos(d[0]), d[1] ** 2), 1),
    "modulus": (lambda d: ad.abs(1j * (ad.exp(d[0]) - 1 - d[0])), 1),
    "std": (lambda d: ad.std(d**2), 1),
    "checkpoint": (lambda d: ad.checkpoint(norm)(d**2), 2),
    "cond": (ad.jit(lambda d: ad.cond(d[0] < 1, lambda a, b: norm(a) + b, lambda a, b: b, d**2, d[0] ** 2)), 4),
    "scan": (lambda d: ad.scan(lambda total, x: (total + ad.abs(x * x), None), 0.0, d)[0], 2),
    "a later step": (lambda d: ad.scan(lambda c, x: ((c[0] + ad.abs(c[1]), x * x), None), (0.0, 0.0), d)[0][0], 2),
}


@pytest.mark.parametrize("name", TOUCHING)
def test_the_curvature_of_a_length_that_touches_zero_is_right_or_nan(name):
    f, expected = TOUCHING[name]
    with ad.execution("numpy"):
        found = curvatures(f)
        assert np.all(np.isnan(found) | np.isclose(found, expected))
        assert ad.grad(f)(ZERO).tolist() == [0, 0] and ad.jvp(f, (ZERO,), (FIRST,))[1] == 0


def test_that_holds_at_higher_orders():
    f = lambda d: ad.abs(d**4)
    assert ad.derivatives(f, 3)(0.0)[3] == 0
    for fourth in (ad.derivatives(f, 4)(0.0)[4], ad.grad(ad.grad(ad.grad(ad.grad(f))))(0.0)):
        assert np.isnan(fourth.item()) or fourth == 24


def test_it_spoils_only_its_own_entries(backend):
    f = lambda d: ad.sum(ad.abs(d * d + FIRST))
    for hessian in (ad.jit(ad.hessian(f))(ZERO), ad.jit(ad.jacobian(ad.grad(f), mode="reverse"))(ZERO)):
        assert hessian[0].tolist() == [2, 0] and hessian[1, 0] == 0 and hessian[1, 1] != 0


def test_a_distance_that_stays_zero_has_no_curvature():
    def energy(w, pairs=...):
        features = ad.tanh(np.array([[1.0, 2], [3, 1], [1, 2]]) / 4 * ad.exp(w))
        return ad.sum(ad.exp(-norm(features[:, None] - features, axis=-1)[pairs]))

    with ad.execution("numpy"):
        expected = ad.hessian(energy)(ZERO, np.add.outer(range(3), range(3)) % 2 == 1)[0, 0].item()
        np.testing.assert_allclose(curvatures(energy), expected)


def test_a_kink_of_abs_after_a_curve_keeps_its_convention():
    assert ad.hessian(lambda d: ad.sum(ad.abs(ad.expm1(d))))(ZERO).tolist() == [[0, 0], [0, 0]]


def test_a_first_derivative_does_not_compute_the_tangent(monkeypatch):
    programs = []
    monkeypatch.setattr(settings, "observer", lambda nodes, program: programs.append(program))
    ad.jit(ad.grad(lambda w: ad.sum(ad.abs(ad.tanh(np.ones((3, 2)) @ w)))))(ZERO)
    assert sum(op.schema.name == "MatMul" for op in programs[-1].graph.pruned().signatures()) == 2


def test_drag_on_a_body_that_starts_at_rest_has_its_curvature():
    def distance(p, loop):
        step = lambda s, _: ((s[0] + s[1], s[1] + p[0] - p[1] * norm(s[1]) * s[1]), None)
        start = (ad.zeros(2), ad.zeros(2))
        return ad.sum((ad.scan(step, start, length=3)[0] if loop else step(step(step(start, 0)[0], 0)[0], 0)[0])[0])

    p = np.array([1.0, 0.1])
    for hessian in hessians(lambda p: distance(p, True), p):
        np.testing.assert_allclose(hessian, ad.hessian(distance)(p, False))


def test_the_curve_may_be_inside_a_users_op(registry):
    square = ad.define_op("UsersSquare", elementwise=True)(lambda xp, x: x * x)
    ad.register_gradient("UsersSquare")(lambda op, grad: 2 * grad * op.inputs[0])
    f = lambda d: ad.linalg.norm(square(d))
    assert np.isnan(np.diagonal(ad.hessian(f)(np.zeros(2)))).all()
    assert np.isnan(ad.grad(lambda x: ad.grad(f)(x)[0])(np.zeros(2))[0])
    assert not ad.hessian(lambda x: ad.linalg.norm(square(x) - square(x)))(np.ones(2)).any()


same = ad.custom_gradient(lambda x: (x, lambda grad: grad))
squared = ad.custom_gradient(lambda x: (ad.stop_gradient(x * x), lambda grad: 2 * grad * x))
exponential = ad.custom_gradient(lambda x: (ad.exp(x), lambda grad: grad * ad.exp(x)))
clipped = ad.custom_gradient(lambda x: (x, lambda grad: ad.clip(grad, -9, 9)))
scaled = ad.custom_gradient(lambda x, y: (x * y, lambda grad: (grad * y, None)))
hooked = lambda x: ad.hook(x, lambda grad: None)

BY_CUSTOM_GRADIENT = {  # a function, and its curvature
    "in the function": (lambda d: norm(squared(d)), 2),
    "before it": (lambda d: norm(same(d * d)), 2),
    "after it": (lambda d: norm(exponential(d) - 1 - d), 1),
    "two of them": (lambda d: norm(same(squared(hooked(d)))), 2),
    "two lengths": (lambda d: ad.abs(1j * squared(d)[0]) + ad.abs(same(d[0]) ** 2), 4),
    "a missing gradient": (lambda d: norm(scaled(d * d, ad.ones(2))), 2),
    "in a checkpoint": (lambda d: ad.checkpoint(norm)(squared(d)), 2),
}


def eager_curvatures(f):
    reverse = [ad.grad(lambda x: ad.grad(f)(x)[0])(ZERO)[0] for _ in range(3)]
    return np.array(list(map(float, [*reverse, ad.jvp(ad.grad(f), (ZERO,), (FIRST,))[1][0]])))


@pytest.mark.parametrize("name", BY_CUSTOM_GRADIENT)
def test_the_curve_may_pass_through_a_custom_gradient(name):
    f, expected = BY_CUSTOM_GRADIENT[name]
    found = eager_curvatures(f)
    assert np.all(np.isnan(found) | np.isclose(found, expected))
    assert ad.vjp(ad.grad(f), ZERO)[0].tolist() == [0, 0]


def test_the_curve_may_pass_through_a_gradient_function_that_is_not_linear():
    f = lambda d: norm(clipped(d * d))
    for found in (ad.grad(lambda x: ad.grad(f)(x)[0])(ZERO)[0], ad.hessian(f)(ZERO)[0, 0]):
        assert np.isnan(found.item()) or found == 2


def test_a_gradient_function_before_a_length_runs_once_in_each_pass():
    seen = []
    f = lambda d: norm(ad.hook(d * d, lambda grad: seen.append(ad.stop_gradient(grad).tolist())))
    with ad.GradientTape() as tape:
        tape.watch(x := ad.asarray(FIRST))
        slope = ad.grad(f)(x)[0]
        assert seen == [[1, 0]]
    assert tape.gradient(slope, x).tolist() == [2, 0] and len(seen) == 2


@pytest.mark.parametrize("place", ["custom_gradient", "op", "elsewhere"])
def test_a_distance_that_stays_zero_has_no_curvature_beside_a_users_rule(registry, place):
    users_exp = ad.define_op("UsersExp", elementwise=True)(lambda xp, x: xp.exp(x))
    ad.register_gradient("UsersExp")(lambda op, grad: grad * op.outputs[0])

    def energy(w):  # the first point and the last coincide, and lie 1 + exp(2 * w[0]) - exp(w[0]) from the other
        points = {"custom_gradient": exponential, "op": users_exp}.get(place, ad.exp)(np.array([[1], [2], [1]]) * w[0])
        points = points + np.array([[0], [1], [0]])
        return ad.sum(norm(points[:, None] - points, axis=-1))

    np.testing.assert_allclose(eager_curvatures(lambda w: energy(w) + ad.sum(same(w) ** 3)), 4 * 3)


def test_a_penalty_on_the_zeros_of_a_custom_gradient_has_no_curvature():
    rounded = ad.custom_gradient(lambda x: (ad.round(x), lambda grad: grad))
    rectified = ad.custom_gradient(lambda x: (ad.maximum(x, 0), lambda grad: grad * (x > 0)))
    f = lambda d: ad.sum(ad.abs(rounded(d))) + norm(rectified(d - 1)) + d @ d
    np.testing.assert_allclose(eager_curvatures(f), 2)
