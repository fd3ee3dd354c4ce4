import numpy as np
import pytest

import autodiff as ad

X = np.array([1.0, 2.0, 3.0])
GRADIENTS = {
    "eager": ad.grad,
    "jit of grad": lambda f: ad.jit(ad.grad(f)),
    "grad of jit": lambda f: ad.grad(ad.jit(f)),
    "checkpoint": lambda f: ad.grad(ad.checkpoint(f)),
}
each_way = pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)


@each_way
def test_a_hook_may_replace_the_gradient(gradient):
    f = gradient(lambda x, limit: ad.sum(ad.hook(3 * x, lambda grad: ad.minimum(grad, limit)) ** 2))
    assert f(X, 13.0).tolist() == [18, 36, 39]
    assert f(X, 7.0).tolist() == [18, 21, 21]


@each_way
@pytest.mark.parametrize("look", [lambda g: g, lambda g: g * 1, lambda g: g.numpy()], ids=["keep", "compute", "read"])
def test_a_hook_sees_the_gradient_of_every_call(gradient, look):
    seen = []
    f = gradient(lambda x: ad.sum(ad.hook(3 * x, lambda grad: seen.append(look(grad))) ** 2))
    for scale in (1, 2, 3):
        assert f(scale * X).tolist() == (18 * scale * X).tolist()
    assert [grad.tolist() for grad in seen] == [(6 * scale * X).tolist() for scale in (1, 2, 3)]


def test_a_compiled_hook_may_print_or_branch_on_values(backend, capsys):
    def f(x):
        x = ad.hook(x, lambda grad: ad.debug_print("{}", grad))
        return ad.sum(ad.hook(x, lambda grad: -grad if grad[0] > 2 else None) ** 2)

    compiled = ad.jit(ad.grad(f))
    assert [compiled(X).tolist(), compiled(2 * X).tolist()] == [[2, 4, 6], [-4, -8, -12]]
    assert capsys.readouterr().out == "[2. 4. 6.]\n[ -4.  -8. -12.]\n"


def test_a_hook_takes_containers_and_works_under_vmap_and_scan():
    def swapped(x):
        pair = ad.hook({"a": x, "b": x * 0}, lambda grads: {"a": grads["b"], "b": grads["a"]})
        return 2 * pair["a"] + 5 * pair["b"]

    assert ad.vmap(ad.grad(swapped))(X).tolist() == [5, 5, 5]
    seen = []
    loop = lambda x: ad.scan(lambda carry, _: (2 * ad.hook(carry, seen.append), None), x, length=3)[0]
    assert ad.grad(loop)(1.0) == 8 and [grad.item() for grad in seen] == [2, 4, 8]


def test_a_wrong_gradient_from_a_hook_is_an_error():
    with pytest.raises(ValueError, match="what the hook returned"):
        ad.grad(lambda x: ad.sum(ad.hook(x, ad.sum)))(X)
    with pytest.raises(TypeError, match="no gradient"):
        ad.hook(ad.arange(3), print)


def test_linearize_runs_the_forward_pass_once(registry):
    runs = []

    @ad.define_op("Counted", elementwise=True, host=True)
    def counted(xp, x):
        runs.append(x.shape)
        return np.exp(x)

    ad.register_gradient("Counted")(lambda op, grad: grad * op.outputs[0])
    value, derivative = ad.linearize(lambda p, c: {"y": counted(p["x"]) * c, "n": 2.0}, {"x": X}, 2.0)
    for tangent in np.eye(3):
        result = derivative({"x": tangent}, 1.0)
        np.testing.assert_allclose(result["y"].numpy(), np.exp(X) * (2 * tangent + 1))
    np.testing.assert_allclose(value["y"].numpy(), 2 * np.exp(X))
    assert result["n"] == 0 and runs.count((3,)) == 1


def test_linearize_agrees_with_jvp_and_composes(backend):
    w, rng = ad.Variable(2.0), ad.random.default_rng(0)

    def f(x):
        return ad.scan(lambda carry, row: (ad.sin(carry * row * w), carry), x[0], x)[1] if x[0] > 0 else x

    value, derivative = ad.linearize(f, X)
    expected, matrix = f(X), ad.jacobian(f)(X)
    w.assign(5.0)
    assert ad.allclose(value, expected) and ad.allclose(ad.vmap(derivative)(np.eye(3)).T, matrix)
    noisy, scaled = ad.linearize(lambda x: x * rng.normal(size=3), X)
    assert ad.allclose(scaled(X), noisy)
    curvature = ad.jit(ad.grad(lambda x: ad.linearize(ad.sin, x)[1](1.0)))(0.5)
    assert ad.allclose(curvature, -np.sin(0.5))


def test_a_hook_that_only_looks_changes_no_derivative():
    x, look = np.array([-1.0, 4.0]), lambda x: ad.hook(x, lambda grad: None)
    assert ad.grad(lambda x: ad.sum(ad.where(x > 0, look(ad.sqrt(x)), 0)))(x).tolist() == [0, 0.25]
    assert ad.hessian(lambda x: ad.sum(look(x) ** 3))(x).tolist() == [[-6, 0], [0, 24]]
