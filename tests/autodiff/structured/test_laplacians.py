import tracemalloc

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from tests import programs

RNG = np.random.default_rng(0)
X, W = RNG.uniform(0.5, 1.5, 4), RNG.normal(size=(4, 4))

FUNCTIONS = {
    "network": lambda x: ad.tanh(ad.nn.gelu(x @ W) @ W) @ W[0],
    "softmax": lambda x: ad.nn.softmax(x @ W),
    "layer norm": lambda x: ad.nn.layer_norm(x * x, x, x),
    "determinants": lambda x: ad.linalg.slogdet(W + x[:, None] * x)[1] + ad.linalg.det(W * x),
    "complex": lambda x: ad.stack([abs(ad.fft.fft(x * x)) ** 3, ad.exp(1j * (x @ W))]),
    "scan": lambda x: ad.scan(lambda c, w: (ad.sin(c * w + x), c[0] * c[1]), x, W)[1],
    "cond": ad.jit(lambda x: ad.cond(x[0] > 0, lambda: ad.prod(x) ** 2, lambda: x[0])),
    "checkpoint": ad.checkpoint(lambda x: ad.sin(x @ W) / x),
    "custom gradient": ad.custom_gradient(lambda x: (ad.round(x), lambda grad: grad * x * x)),
    "unselected NaN": lambda x: ad.where(x > 1, ad.sin(ad.sqrt(x - 1)[::-1][::-1]), x**3),
    "linear": lambda x: x @ W,
}


def trace_of_hessian(f, x):
    return np.trace(ad.hessian(f)(x).numpy(), axis1=-2, axis2=-1)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_the_trace_of_the_hessian(name):
    f = FUNCTIONS[name]
    found = ad.laplacian(f)(X).numpy()
    np.testing.assert_allclose(found, trace_of_hessian(f, X), atol=1e-10, equal_nan=False)


@settings(max_examples=25)
@given(programs.programs(12), st.integers(0, 99))
def test_random_programs_agree_with_the_hessian(program, seed):
    f = lambda inputs: programs.run(program, programs.AUTODIFF, inputs)[0]
    inputs = programs.arguments(seed)
    flat, unravel = ad.ravel(inputs)
    programs.assert_same(ad.laplacian(f)(inputs), trace_of_hessian(lambda x: f(unravel(x)), flat))


@pytest.mark.parametrize("limit", [1 << 23, 12])
def test_it_composes_with_vmap_grad_and_jit_in_chunks_or_not(backend, limit, monkeypatch):
    monkeypatch.setattr("autodiff.structured.laplacians.MAX_ELEMENTS", limit)
    f = lambda w, x: ad.sum(ad.tanh(x @ w) ** 2) * x[limit % 3]
    loss = lambda laplacian: lambda w: ad.sum(ad.vmap(laplacian, (None, 0))(w, W) ** 2)
    by_hessian = lambda w, x: ad.sum(ad.hessian(f, 1)(w, x) * np.eye(4))
    programs.assert_same(ad.jit(ad.grad(loss(ad.laplacian(f, 1))))(W), ad.grad(loss(by_hessian))(W))


def test_users_ops_need_only_their_rule(registry):
    softsign = ad.define_op("Softsign", elementwise=True)(lambda xp, x: x / (1 + xp.abs(x)))
    ad.register_gradient("Softsign")(lambda op, grad: grad / (1 + abs(op.inputs[0])) ** 2)
    norm = ad.define_op("Length")(lambda xp, x: xp.sqrt(xp.sum(x * x)))
    ad.register_gradient("Length")(lambda op, grad: grad * op.inputs[0] / op.outputs[0])
    f = lambda x: norm(softsign(x @ W))
    np.testing.assert_allclose(ad.vmap(ad.laplacian(f))(W), [trace_of_hessian(f, x) for x in W])


def test_many_unknowns_take_far_less_memory_than_the_hessian():
    x = np.linspace(0, 1, 20_000)
    tracemalloc.start()
    try:
        with ad.execution("numpy"):
            found = ad.laplacian(lambda x: ad.sum(ad.sin(x) * x))(x).item()
        assert tracemalloc.get_traced_memory()[1] < x.size**2 * 8 / 100
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(np.sum(2 * np.cos(x) - x * np.sin(x)))


def test_a_physics_informed_network_learns_poissons_equation():
    rng = np.random.default_rng(1)
    points, unseen = rng.uniform(size=(2, 100, 2))
    exact = lambda points: np.prod(np.sin(np.pi * points), axis=1)
    start, unravel = ad.ravel([rng.normal(size=(2, 12)), rng.normal(size=12), rng.normal(size=12)])

    def u(flat, x):
        w, b, out = unravel(flat)
        return x[0] * (1 - x[0]) * x[1] * (1 - x[1]) * (ad.tanh(x @ w + b) @ out)

    def loss(flat):
        return ad.mean((ad.vmap(ad.laplacian(u, 1), (None, 0))(flat, points) + 2 * np.pi**2 * exact(points)) ** 2)

    step = ad.jit(ad.value_and_grad(loss))
    fit = scipy.optimize.minimize(step, start.numpy(), jac=True, method="BFGS", options={"maxiter": 300})
    np.testing.assert_allclose(ad.vmap(u, (None, 0))(fit.x, unseen), exact(unseen), atol=5e-3)


@pytest.mark.parametrize("transform", [ad.laplacian, ad.sparse_jacobian, ad.sparse_hessian])
def test_a_point_in_place_of_argnums_is_explained(transform):
    with pytest.raises(TypeError, match=rf"ad\.{transform.__name__}\(f\)\(x\)"):
        transform(ad.sum, np.ones(3))
