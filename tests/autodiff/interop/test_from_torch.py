import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.interop import torch_functions
from autodiff.testing import GradientMismatch, Unstable, check_gradient, check_stability

torch = pytest.importorskip("torch")

X = np.array([0.3, -1.2, 0.7])


def function(name, forward, backward):
    def saving(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    return type(name, (torch.autograd.Function,), {"forward": staticmethod(saving), "backward": staticmethod(backward)})


def test_every_mode_and_order_agrees_with_our_own(backend):
    def results(f):
        return [
            ad.grad(f)(X),
            ad.jvp(f, (X,), (X**2,))[1],
            ad.hessian(f)(X),
            ad.vmap(ad.grad(f))(np.stack([X, 2 * X])),
            ad.jit(ad.grad(f))(X),
            ad.grad(lambda x: ad.sum(ad.grad(lambda y: ad.sum(ad.grad(f)(y) ** 2))(x)))(X),
        ]

    def model(xp):
        return lambda x: xp.sum(xp.sin(x) * x[0] ** 2)

    for actual, expected in zip(results(ad.from_torch(model(torch))), results(model(ad))):
        assert_allclose(actual, expected, rtol=1e-12, strict=True)


def test_nests_integers_complex_numbers_and_other_arguments():
    def f(params, index, *, power):
        return {"y": params["x"][index] ** power, "top": torch.max(params["x"], 0).indices}

    x = ad.Variable(X, "float32")
    with ad.GradientTape() as tape:
        result = ad.from_torch(f)({"x": x}, torch.tensor([0, 0]), power=2)
        total = ad.sum(result["y"])
    assert (result["y"].dtype, result["top"].item()) == (np.float32, 2)
    assert_allclose(tape.gradient(total, x), [1.2, 0, 0], rtol=1e-6)
    assert ad.grad(lambda z: ad.from_torch(torch.abs)(z) ** 2)(3 + 4j).item() == pytest.approx(6 + 8j)
    assert ad.from_torch(torch.sort)(ad.asarray(X, ad.bfloat16))[0].dtype == ad.bfloat16
    assert [ad.from_torch(lambda x: x[x > 0])(x).size for x in (X, -X)] == [2, 1]


def test_function_runs_once_so_its_gradient_has_its_random_numbers_and_weights(backend):
    x, weight = ad.Variable(np.ones(50)), torch.ones(())
    with ad.GradientTape() as tape:
        y = ad.from_torch(lambda x: torch.nn.functional.dropout(x) * weight.item())(x)
    weight += 1
    assert_allclose(tape.gradient(y, x), y)
    del tape, y
    gc.collect()
    assert not torch_functions._runs
    with pytest.raises(ad.TraceError, match="random"):
        ad.jit(ad.from_torch(torch.nn.functional.dropout))(X)


def test_checker_names_a_function_and_takes_pytorchs_tensors():
    cube = function("Cube", lambda x: x**3, lambda ctx, grad: 2 * grad * ctx.saved_tensors[0] ** 2)
    with pytest.raises(GradientMismatch, match=r"0\.666667 times") as caught:
        check_gradient(ad.from_torch(cube.apply), torch.tensor(X, requires_grad=True))
    assert caught.value.op == "Cube"
    with pytest.raises(Unstable):
        check_stability(ad.from_torch(lambda x: torch.log(1 + torch.exp(x))), X)


def test_missing_derivatives_are_errors_and_the_checker_skips_them():
    backward = torch.autograd.function.once_differentiable(lambda ctx, grad: grad * ctx.saved_tensors[0].cos())
    once = ad.from_torch(function("Once", torch.sin, backward).apply)
    with pytest.raises(ad.GradientError, match="once_differentiable"):
        ad.grad(ad.grad(once))(1.0).item()
    report = check_gradient(once, X, max_examples=3)
    assert report.checks["order 2"].skipped and report.checks["forward"].skipped
    detached = ad.from_torch(function("Detached", torch.clone, lambda ctx, grad: grad.detach()).apply)
    with pytest.raises(ad.GradientError, match="linear"):
        ad.jvp(detached, (1.0,), (1.0,))[1].item()
