import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

X = np.array([0.3, -0.7, 1.2])
W = np.arange(6.0).reshape(2, 3) / 5


def model(xp, x, w):
    return {"a": xp.tanh(w @ x), "b": xp.sum(xp.sin(x[1:]) * x[:-1])}


def assert_trees_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert a.shape == e.shape
        assert_allclose(a, e, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_jacobian_blocks_are_nested_as_in_jax(backend, mode, chunk_size):
    actual = ad.jacobian(lambda x, w: model(ad, x, w), (0, 1), mode, chunk_size=chunk_size)(X, W)
    with jax.enable_x64(True):
        assert_trees_close(actual, jax.jit(jax.jacobian(lambda x, w: model(jnp, x, w), (0, 1)))(X, W))


def test_hessian_and_its_product_match_jax(backend):
    def loss(xp):
        return lambda p: xp.sum(model(xp, *p)["a"] ** 2) * model(xp, *p)["b"]

    vector = (X[::-1], W + 1)
    with jax.enable_x64(True):
        assert_trees_close(ad.hessian(loss(ad))((X, W)), jax.jit(jax.hessian(loss(jnp)))((X, W)))
        assert_trees_close(
            ad.hvp(loss(ad))((X, W), vector), jax.jvp(jax.jit(jax.grad(loss(jnp))), ((X, W),), (vector,))[1]
        )


def newton_root(a):
    x = a
    while abs((x * x - a).item()) > 1e-13:
        x = (x + a / x) / 2
    return x


def test_transforms_that_run_on_real_values_allow_reads_and_loops(backend):
    assert_allclose(ad.jvp(newton_root, (4.0,), (3.0,)), (2, 0.75))
    assert_allclose(ad.jacobian(newton_root, mode="forward")(4.0), 0.25)
    assert_allclose(ad.hessian(newton_root)(4.0), -1 / 32)
    assert_allclose(ad.grad(ad.checkpoint(newton_root))(4.0), 0.25)


def test_value_and_jacobian_passes_aux_through_and_runs_the_function_once():
    calls = []
    (value, aux), jacobian = ad.value_and_jacobian(lambda x: (calls.append(1) or x * x, "note"), has_aux=True)(X)
    assert_allclose(value, X * X)
    assert_allclose(jacobian, np.diag(2 * X))
    assert (aux, calls) == ("note", [1])


def test_tape_jacobian_is_differentiable_and_spends_the_tape(backend):
    x = ad.Variable(X)
    with ad.GradientTape() as outer:
        with ad.GradientTape() as inner:
            y = x**3
        total = ad.sum(inner.jacobian(y, x))
    assert_allclose(outer.gradient(total, x), 6 * X)
    with pytest.raises(ad.GradientError, match="persistent"):
        inner.jacobian(y, x)


def test_nested_tangents_are_not_confused():
    def outer(x):
        return x * ad.jvp(lambda y: x + y, (x,), (1.0,))[1]

    assert ad.jvp(outer, (3.0,), (1.0,))[1].item() == 1


def test_forward_mode_memory_does_not_grow_with_the_number_of_steps():
    def peak(steps):
        def f(x):
            for _ in range(steps):
                x = ad.sin(x) * x + 0.5
            return x

        tracemalloc.start()
        with ad.execution("numpy"):
            ad.jvp(f, (np.ones(100_000),), (np.ones(100_000),))
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(400) < peak(40) + 20 * 800_000  # keeping one array per step would take 360 more


def test_a_first_jacobian_or_vmap_needs_no_compiler():
    before = ad.counters().compilations
    with ad.execution("auto"):
        ad.hessian(lambda x: ad.sum(ad.cos(x) * x[::-1]))(np.ones(11)).numpy()
        ad.vmap(ad.grad(lambda x: ad.sum(ad.cos(x) ** 3)))(np.ones((13, 11))).numpy()
    assert ad.counters().compilations == before


def test_a_complex_result_has_the_derivative_along_the_real_axis():
    z = np.array([1 + 2j, 0.5j])
    assert_allclose(ad.jacobian(lambda z: z**3)(z), np.diag(3 * z**2))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ad.jvp(ad.sin, X, X), TypeError, r"\(x,\)"),
        (lambda: ad.jvp(ad.sin, (X,), (W,)), ValueError, "tangents"),
        (lambda: ad.jacobian(ad.sin, mode="fwd"), ValueError, "forward"),
        (lambda: ad.jacobian(ad.sin, chunk_size=0), ValueError, "chunk_size"),
        (lambda: ad.jacobian(ad.argmax)(X), ad.GradientError, "int64"),
        (lambda: ad.jacobian(lambda x: x * float(x[0]))(X), ad.GradientError, r"\.item\(\)"),
        (lambda: ad.jvp(lambda x: x * float(x[0]), (X,), (X,)), ad.GradientError, r"\.item\(\)"),
    ],
)
def test_mistakes_are_explained(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize("kind", ["jacobian", "custom", "rule"])
def test_forward_mode_memory_is_flat_in_jacobians_and_with_a_users_rule(registry, kind):
    sine = ad.custom_gradient(lambda x: (ad.sin(x), lambda g: g * ad.cos(x))) if kind == "custom" else ad.sin
    if kind == "rule":
        ad.register_gradient("Sin")(lambda op, grad: grad * ad.cos(op.inputs[0]))

    def f(s):
        return functools.reduce(lambda x, _: sine(x), range(150), s * np.ones(100_000))

    tracemalloc.start()
    with ad.execution("numpy"):
        _ = ad.jacobian(f, mode="forward")(1.0) if kind == "jacobian" else ad.jvp(f, (1.0,), (1.0,))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 800_000
