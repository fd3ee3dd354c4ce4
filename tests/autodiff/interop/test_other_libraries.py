"""Our functions inside JAX and PyTorch, and JAX's inside ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

X = np.array([0.3, -1.2, 2.0])
Z = np.array([1 + 2j, -0.5 + 0.25j])


def model(xp):
    return lambda x: xp.sum(xp.sin(x) * x[::-1] ** 2)


@ad.custom_gradient
def clipped(x):
    return x, lambda grad: ad.clip(grad, -1, 1)


@pytest.fixture
def straight_through(registry):
    ad.register_gradient("Round")(lambda op, grad: grad * op.inputs[0])
    return ad.round


JAX_TRANSFORMS = {
    "grad": jax.grad,
    "jit of hessian": lambda f: jax.jit(jax.hessian(f)),
    "grad of jit of vmap": lambda f: jax.grad(lambda x: jax.jit(jax.vmap(f, 1))(jnp.outer(x, x)).sum()),
    "grad of jacfwd": lambda f: jax.jit(jax.grad(lambda x: jax.jacfwd(f)(x) @ x)),
    "scan": lambda f: jax.grad(lambda x: jax.lax.scan(lambda c, _: (c + f(c) / 9, None), x, length=2)[0].sum()),
}


@pytest.mark.parametrize("name", JAX_TRANSFORMS)
def test_jax_transforms_our_function_in_float64(name):
    with jax.enable_x64(True):
        actual, expected = (
            jax.block_until_ready(JAX_TRANSFORMS[name](f)(X)) for f in (ad.to_jax(model(ad)), model(jnp))
        )
    assert_allclose(actual, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_uses_our_rules(wrap, straight_through):
    def gradient(f):
        return wrap(jax.grad(lambda x: 5 * ad.to_jax(f)(x).sum()))(jnp.asarray(X))

    assert_allclose(gradient(straight_through), 5 * X, rtol=1e-6)
    assert_allclose(gradient(clipped), [1, 1, 1])
    assert_allclose(gradient(lambda x: ad.where(x > 0, ad.sqrt(x), 0))[1], 0)
    with pytest.raises(ad.GradientError, match="linear"):
        wrap(lambda x: jax.jvp(ad.to_jax(clipped), (x,), (x,)))(jnp.asarray(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_to_jax_takes_nests_integers_and_complex_numbers_and_keeps_float64_inside(wrap):
    big = ad.Variable(1e12)

    @ad.to_jax
    def f(params, index, *, scale):
        return {"y": (params["x"][index] + big - big) * scale, "at": ad.argmax(params["x"])}

    def loss(params, index):
        result = f(params, index, scale=2)
        return result["y"], result["at"]

    (y, at), grads = wrap(jax.value_and_grad(loss, has_aux=True))({"x": jnp.asarray(X)}, jnp.array(2))
    assert (y, y.dtype, at, at.dtype, grads["x"].tolist()) == (4, np.float32, 2, np.int32, [0, 0, 2])
    assert not jax.config.jax_enable_x64
    ours, theirs = (wrap(jax.grad(lambda z: g(z * 1j).imag.sum()))(Z) for g in (ad.to_jax(ad.sin), jnp.sin))
    assert_allclose(ours, theirs, rtol=1e-5)


def test_to_jax_branches_on_values_where_jax_has_them_and_reports_failed_checks():
    branch, take = ad.to_jax(lambda x: x * x if x > 0 else -x), ad.to_jax(lambda x, i: x[i])
    assert (jax.grad(branch)(3.0), jax.grad(branch)(-3.0)) == (6, -1)
    with pytest.raises(ad.TraceError, match=r"jax\.jit"):
        jax.jit(branch)(3.0)
    with pytest.raises(ad.TraceError, match="cannot update"):
        jax.jit(ad.to_jax(ad.Variable(0.0).assign))(3.0)
    with pytest.raises(IndexError):
        take(X, np.array(3))
    assert np.isnan(jax.jit(take)(X, 3)) and jax.jit(take)(np.arange(3), 2) == 2
    with pytest.raises(Exception, match="a check failed"):
        jax.jit(take)(np.arange(3), 3).block_until_ready()


def test_optax_trains_our_model():
    optax = pytest.importorskip("optax")
    inputs = np.random.default_rng(0).normal(size=(32, 3))
    loss = ad.to_jax(lambda p: ad.mean((ad.nn.bias_add(inputs @ p["w"], p["b"])[:, 0] - (inputs @ X + 1)) ** 2))
    optimiser, params = optax.sgd(0.2, momentum=0.5), {"w": jnp.zeros((3, 1)), "b": jnp.zeros(1)}

    @jax.jit
    def step(params, state):
        updates, state = optimiser.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for _ in range(80):
        params, state = step(params, state)
    assert_allclose([*params["w"][:, 0], *params["b"]], [*X, 1], rtol=1e-4)


def test_our_transforms_take_a_jax_function(backend):
    def results(f):
        mapped = ad.vmap(f, 1)
        return [
            ad.jit(ad.value_and_grad(f))(X)[1],
            ad.hessian(f)(X),
            ad.grad(lambda x: mapped(ad.outer(x, x)).sum())(X),
        ]

    for actual, expected in zip(results(ad.from_jax(model(jnp))), results(model(ad))):
        assert_allclose(actual, expected, rtol=1e-12, strict=True)


def test_from_jax_takes_nests_keys_integers_and_complex_numbers_and_keeps_float32(backend):
    def f(params, index, key, scale, *, axis):
        noise = jax.random.normal(key, (3,)) + jnp.zeros(3)
        return {"y": jnp.sum((params["x"] * noise)[index] * scale, axis), "at": jnp.argmax(params["x"])}

    x, key, index = ad.Variable(X, np.float32), jax.random.key(1), np.array([0, 2])
    with ad.GradientTape() as tape:
        result = ad.from_jax(f)({"x": x}, index, key, 2.0, axis=0)
    assert (result["y"].dtype, result["at"].item()) == (np.float32, 2)
    assert_allclose(tape.gradient(result["y"], x), jax.random.normal(key, (3,)) * np.array([2, 0, 2]), rtol=1e-6)
    with pytest.raises(ValueError, match="does not fit"):
        ad.from_jax(f)({"x": x}, index + 2**32, key, 2.0, axis=0)["y"].item()
    ours, theirs = (ad.grad(lambda z: ad.sum(ad.imag(g(z * 1j))))(Z) for g in (ad.sin, ad.from_jax(jnp.sin)))
    assert_allclose(ours, theirs)


def test_from_jax_uses_the_modes_and_rules_that_jax_has():
    tripled = jax.custom_vjp(lambda x: x)
    tripled.defvjp(lambda x: (x, None), lambda _, grad: (3 * grad,))
    assert ad.grad(ad.from_jax(tripled))(1.0).item() == ad.jvp(ad.from_jax(tripled), (1.0,), (1.0,))[1].item() == 3
    doubling = ad.from_jax(lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: 2 * x, x))
    assert ad.jvp(doubling, (1.0,), (1.0,))[1].item() == 8
    with pytest.raises(ad.GradientError, match="reverse mode"):
        ad.grad(doubling)(1.0)


def test_from_jax_traces_again_only_when_something_changes():
    scale, traces = 2, iter(range(9))

    def f(x, rate):
        return x * rate * scale + 100 * next(traces)

    assert [ad.from_jax(f)(1.0, rate).item() for rate in (1.0, 2.0)] == [2, 4]
    scale = 3
    assert ad.from_jax(f)(1.0, 1.0).item() == 103


def test_a_function_can_go_there_and_back(backend):
    w = ad.asarray(X) * 2
    f = ad.from_jax(ad.to_jax(lambda x: ad.sum(clipped(x) * w)))
    assert_allclose(ad.grad(f)(X), [0.6, -1, 1])


def test_pytorch_differentiates_our_function_in_every_mode_and_order():
    torch = pytest.importorskip("torch")
    f = ad.to_torch(lambda x, z: (ad.sin(x) * x[::-1], x[0] * z * ad.conj(z[::-1])))
    inputs = [torch.tensor(x, requires_grad=True) for x in (X, Z)]
    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, inputs)
    g, x = ad.to_torch(model(ad)), torch.tensor(X)
    assert_allclose(torch.func.hessian(g)(x), ad.hessian(model(ad))(X))
    assert_allclose(torch.vmap(torch.func.grad(g))(torch.stack([x, 2 * x]))[1], ad.grad(model(ad))(2 * X))


def test_a_pytorch_model_uses_our_rules_and_the_values_of_the_forward_pass(straight_through):
    torch = pytest.importorskip("torch")
    rng, scale = ad.random.default_rng(0), ad.Variable(np.float32(1))

    @ad.to_torch
    def layer(inputs, *, rate):
        x = inputs["x"]
        kept = ad.nn.dropout(x, rate, rng) * scale if x.sum() > 0 else x
        return {"kept": kept, "rules": straight_through(x) + clipped(x), "unused": ad.sqrt(0 * x), "at": x.argmax()}

    x = torch.arange(1.0, 21.0, requires_grad=True)
    result = layer({"x": x}, rate=0.5)
    scale.assign(7)
    assert result["kept"].dtype == torch.float32 and result["at"] == 19 and 0 in result["kept"]
    assert torch.equal(torch.autograd.grad(result["kept"].sum(), x, retain_graph=True)[0], result["kept"] / x)
    (5 * result["rules"]).sum().backward()
    assert torch.equal(x.grad, 5 * x + 1)


def test_from_jax_follows_the_attributes_that_its_code_reads_and_no_others():
    class Model:
        gain = 1.0

        def __init__(self):
            self.losses, self.table = [], {"shift": 0.0}

        def __call__(self, x):
            traces.append(1)
            self.table["shape"] = x.shape
            return x * self.gain + self.table["shift"]

    model, traces = Model(), []
    f, results = ad.from_jax(model), []
    for change in (
        lambda: model.losses.append(1),
        lambda: setattr(model, "gain", 2),
        lambda: model.table.update(shift=3),
    ):
        results.append(f(1.0).item())
        change()
    assert ([*results, f(1.0).item()], len(traces)) == ([1, 1, 2, 5], 3)
