"""Distances and lengths at zero: a norm's gradient, and never a wrong finite number."""

import numpy as np
import pytest

import autodiff as ad

ZERO, W = np.zeros(2), np.array([[2.0, 1], [1, 3]])


@pytest.fixture(autouse=True)
def on_numpy():
    with ad.execution("numpy"):
        yield


def gradients(f, x):
    return [ad.grad(f)(x), ad.jit(ad.grad(f))(x), ad.jacobian(f, mode="forward")(x)]


def hessians(f, x):
    by_rows = ad.stack([ad.grad(lambda x: ad.grad(f)(x)[i])(x) for i in range(len(x))])
    forward = lambda g: ad.jacobian(g, mode="forward")
    return [ad.hessian(f)(x), by_rows, ad.jacobian(forward(f), mode="reverse")(x), forward(forward(f))(x)]


SQUARES = {
    "power": lambda d: ad.sum(d**2),
    "power by a tensor": lambda d: ad.sum(d ** ad.asarray(2.0)),
    "fourth power": lambda d: ad.sum(d**4),
    "product": lambda d: ad.mean(d * d),
    "written twice": lambda d: ad.sum((d - d[::-1] * 2) * (d - d[::-1] * 2)),
    "weighted": lambda d: ad.sum(W[0] * d * d) / 3,
    "dot": lambda d: d @ d,
    "einsum": lambda d: ad.einsum("i,i", d, d),
    "mahalanobis": lambda d: d @ W @ d,
    "gram": lambda d: ad.trace(d[:, None] @ d[None]),
    "complex": lambda d: ad.real((z := d[0] + 1j * d[1]) * ad.conj(z)),
    "modulus": lambda d: ad.sum(ad.abs(d) ** 2),
    "checkpoint": ad.checkpoint(lambda d: d @ d),
    "scan": lambda d: ad.scan(lambda total, x: (total + x * x, None), 0.0, d)[0],
    "expanded": lambda d: ad.maximum((d + 1) @ (d + 1) - 2 * ad.sum(d + 1) + 2, 0),
    "expanded and clipped": lambda d: ad.clip((d + 1) @ (d + 1) - 2 * ad.sum(d + 1) + 2, 0, 9),
    "square of a square": lambda d: (d @ d) ** 2,
}


@pytest.mark.parametrize("name", SQUARES)
def test_a_distance_written_out_has_gradient_zero_and_no_wrong_curvature(name):
    square = SQUARES[name]
    for root in (ad.sqrt, lambda s: (5 * s) ** ad.asarray(0.5)):
        for gradient in gradients(lambda d: ad.exp(root(square(d))), ZERO):
            assert gradient.tolist() == [0, 0]
    for f in (lambda d: ad.cos(ad.sqrt(square(d))), lambda d: ad.sqrt(square(d)) ** 2):
        expected = ad.hessian(f)(np.array([1e-6, 2e-6])).numpy()
        for hessian in hessians(f, ZERO):
            assert np.all(np.isnan(hessian.numpy()) | np.isclose(hessian.numpy(), expected, atol=1e-6))


def test_the_curvature_of_a_distance_between_squares_is_not_cancelled():
    for f in (
        lambda d: ad.sqrt((d @ d) ** 2),
        lambda d: ad.sqrt((d[0] ** 2) ** 2),
    ):
        for hessian in hessians(f, ZERO):
            assert np.isnan(hessian[0, 0].item()) or hessian[0, 0] == 2


@pytest.mark.parametrize("p", [1.5, 3, 3.0, 5])
def test_a_minkowski_distance_has_gradient_zero_and_no_wrong_curvature(p):
    def distance(d, p=p):
        return ad.sum(ad.abs(d) ** p) ** (1 / p)

    for gradient in (ad.grad(distance), ad.jit(ad.grad(distance)), ad.grad(ad.jit(distance))):
        assert gradient(ZERO).tolist() == [0, 0]
    assert ad.grad(lambda p: distance(ad.zeros(2) * p, p))(float(p)) == 0
    for hessian in hessians(lambda d: ad.cos(distance(d)), ZERO):
        assert np.isnan(hessian[0, 0].item())


def test_a_powered_exponential_kernel_is_differentiable_by_its_scale_and_power():
    kernel = lambda p, gaps: ad.sum(ad.exp(-((gaps / p[0]) ** p[1])))
    for gradient in gradients(lambda p: kernel(p, np.array([0.0, 1])), np.array([2, 0.7])):
        np.testing.assert_allclose(gradient, ad.grad(kernel)(np.array([2, 0.7]), np.ones(1)))


def test_the_weights_of_a_distance_may_be_differentiated_too():
    for f in (lambda p: ad.sqrt(ad.sum(p[2] * p[:2] * p[:2])), lambda p: ad.sqrt(p[:2] @ (W * p[2]) @ p[:2])):
        for gradient in gradients(f, np.array([0.0, 0, 1])):
            assert gradient.tolist() == [0, 0, 0]


def test_a_matern_kernel_is_differentiable_by_its_length_scales():
    points = np.array([[0.0, 1], [2, 3], [0, 1]])
    squares = (points[:, None] - points) ** 2
    for scaled in (lambda s: squares.sum(-1) / s[0] ** 2, lambda s: squares @ s, lambda s: ad.sum(squares * s, -1)):
        kernel = lambda s, nudge=0.0: ad.sum((1 + (r := ad.sqrt(3 * scaled(s) + nudge))) * ad.exp(-r))
        for gradient in gradients(kernel, W[0]):
            np.testing.assert_allclose(gradient, ad.grad(kernel)(W[0], 1e-30))


def test_the_gradient_through_adam_with_a_weight_that_gets_no_gradient():
    def after_training(start):
        w, mean, square = start, 0.0, 0.0
        for _ in range(3):
            g = ad.grad(lambda w: ad.sum((w * np.array([1.0, 0]) - 3) ** 2))(w)
            mean, square = 0.9 * mean + 0.1 * g, 0.99 * square + 0.01 * g * g
            w = w - 0.1 * mean / (ad.sqrt(square) + 1e-8)
        return ad.sum(w)

    for gradient in gradients(after_training, W[0]):
        assert np.isfinite(gradient[0].item()) and gradient[1] == 1


@pytest.mark.parametrize("wrap", [lambda f: f, ad.checkpoint])
def test_what_is_not_flat_keeps_its_infinity_or_nan(wrap):
    cube = wrap(lambda x: x * x * x)
    for f in (lambda x: ad.sqrt(x) ** 2, lambda x: ad.sqrt(x) * ad.sqrt(x), lambda x: ad.cbrt(cube(x)), ad.sqrt):
        for gradient in gradients(f, 0.0):
            assert not np.isfinite(gradient.item())
    assert ad.grad(lambda x: ad.sqrt(x[0] * x[1]))(np.array([0.0, 1])).tolist() == [np.inf, 0]


LENGTHS = {
    "norm": (ad.linalg.norm, np.eye(2)),
    "scaled": (lambda x: 3 * ad.linalg.norm(x, keepdims=True) / 2, 2.25 * np.eye(2)),
    "hypot": (lambda x: ad.hypot(x[0], x[1]), np.eye(2)),
    "modulus": (lambda x: ad.abs(x[0] + 1j * x[1]), np.eye(2)),
    "abs": (lambda x: ad.abs(x[0]), np.diag([1.0, 0])),
    "std": (ad.std, np.array([[1, -1], [-1, 1]]) / 4),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_powers_of_a_length_have_their_curvature_at_the_origin(name):
    length, form = LENGTHS[name]
    for power, factor in [(ad.square, 2), (lambda r: ad.exp(-(r**2.0)), -2), (lambda r: r**3, 0), (lambda r: r**4, 0)]:
        f = lambda x: ad.sum(power(length(x)))
        for hessian in hessians(f, ZERO):
            np.testing.assert_allclose(hessian, factor * form, atol=1e-15)
        assert ad.laplacian(f)(ZERO).item() == pytest.approx(factor * np.trace(form))
    np.testing.assert_allclose(ad.hessian(lambda x: ad.sum((r := length(x)) * r))(ZERO), 2 * form, atol=1e-15)
    np.testing.assert_allclose(ad.hvp(lambda x: ad.sum((r := length(x)) * r))(ZERO, W[0]), 2 * form @ W[0], atol=1e-15)
    for other, factor in [(ad.cos, -1), (lambda r: r * r, 2)]:
        for hessian in hessians(lambda x: ad.sum(other(length(x))), ZERO):
            assert np.all(np.isnan(hessian.numpy()) | np.isclose(hessian.numpy(), factor * form))


def test_a_kink_of_abs_has_no_curvature():
    assert ad.hessian(lambda x: ad.sum(ad.abs(x) + x * x))(ZERO).tolist() == [[2, 0], [0, 2]]


def test_the_distance_from_a_point_to_itself_has_no_curvature():
    def energy(p, pairs):
        distances = ad.linalg.norm(ad.reshape(p[:4], (2, 1, 2)) / p[4] - ad.reshape(p[:4], (2, 2)) / p[4], axis=-1)
        return ad.sum(ad.exp(-distances[pairs]))

    p = np.array([0.0, 1, 2, 3, 1.5])
    for hessian in hessians(lambda p: energy(p, ...), p):
        np.testing.assert_allclose(hessian, ad.hessian(energy)(p, ~np.eye(2, dtype=bool)), atol=1e-15)


HOLDERS = {
    "nothing": lambda f: f,
    "a selected row": lambda f: lambda x: ad.vmap(f)(ad.stack([x, x + 1]))[0],
    "checkpoint": ad.checkpoint,
    "cond": lambda f: ad.jit(lambda x: ad.cond(x[0] < 9, f, ad.sum, x)),
    "scan": lambda f: lambda x: ad.scan(lambda carry, row: (carry, f(row)), 0.0, x[None])[1][0],
    "while_loop": lambda f: ad.jit(
        lambda x: ad.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(x)), (0, 0.0))[1]
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("square", [lambda d: d @ d, lambda d: ad.sum(2 - 2 * ad.cos(d))])
def test_a_bounded_distance_has_no_wrong_curvature(holder, square):
    bounded = HOLDERS[holder](lambda d: ad.maximum(square(d), 0))
    f = lambda d: ad.cos(ad.sqrt(bounded(d)))
    assert ad.grad(f)(ZERO).tolist() == [0, 0]
    for hessian in hessians(f, ZERO):
        assert np.all(np.isnan(hessian.numpy()) | np.isclose(hessian.numpy(), -np.eye(2)))


@pytest.mark.parametrize("holder", HOLDERS)
def test_nor_has_one_that_is_bounded_outside_what_holds_its_square(holder):
    f = lambda d: ad.cos(ad.sqrt(ad.maximum(HOLDERS[holder](lambda d: ad.sum(d**2))(d), 0)))
    for hessian in hessians(f, ZERO):
        assert np.all(np.isnan(hessian.numpy()) | np.isclose(hessian.numpy(), -np.eye(2)))


def test_clipped_steps_of_adam_in_separate_loops_keep_their_gradient():
    def step(x, w):
        slope = ad.clip(ad.grad(lambda x: ad.sum(ad.sqrt(1 + w * x**2)))(x), -9, 9)
        return x - 0.1 * slope / (ad.sqrt(slope**2) + 0.1)

    def trained(w, start):
        for _ in range(2):
            start = ad.scan(lambda x, _: (step(x, w), None), start, length=2)[0]
        return ad.sum(start**2)

    np.testing.assert_allclose(ad.grad(trained)(2.0, np.array([0.0, 1])), ad.grad(trained)(2.0, np.ones(1)))
