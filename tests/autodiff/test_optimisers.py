import pickle

import numpy as np
import pytest

import autodiff as ad

RATES = [0.1, 0.05, 0.2, 0.01]


def sgd(x, gradients, momentum):
    velocity = 0
    for rate, grad in zip(RATES, gradients):
        velocity = momentum * velocity + grad
        x = x - rate * velocity
    return x


def adam(x, gradients):
    mean = power = 0
    for step, (rate, grad) in enumerate(zip(RATES, gradients), 1):
        mean, power = 0.9 * mean + 0.1 * grad, 0.999 * power + 0.001 * abs(grad) ** 2
        x = x - rate * mean / (1 - 0.9**step) / (np.sqrt(power / (1 - 0.999**step)) + 1e-8)
    return x


OPTIMISERS = {
    "plain": (ad.optim.SGD, lambda x, gradients: sgd(x, gradients, 0)),
    "momentum": (lambda *args: ad.optim.SGD(*args, momentum=0.9), lambda x, gradients: sgd(x, gradients, 0.9)),
    "adam": (ad.optim.Adam, adam),
}
TOLERANCES = {"float64": 1e-13, "float32": 1e-6, "complex128": 1e-13, "float16": 2e-3, "bfloat16": 2e-2}


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_steps_follow_the_formula_as_the_rate_changes(backend, name, wrap):
    make, formula = OPTIMISERS[name]
    variables = {dtype: ad.Variable([1, -1, 0.5], dtype) for dtype in TOLERANCES}
    optimiser = make(variables, 1.0)
    step = wrap(optimiser.step)
    real = np.random.default_rng(0).normal(size=(4, 3)) * [1, 1e-4, 0]  # squared, the second is zero in float16
    gradients = {dtype: real + 1j * real[::-1] if dtype == "complex128" else real for dtype in TOLERANCES}
    for index, rate in enumerate(RATES):
        optimiser.learning_rate = rate
        step({dtype: ad.asarray(grads[index], dtype) for dtype, grads in gradients.items()})
    assert optimiser.steps.item() == 4
    for dtype, x in variables.items():
        assert x.dtype == dtype
        np.testing.assert_allclose(x.tolist(), formula(np.array([1, -1, 0.5]), gradients[dtype]), 0, TOLERANCES[dtype])


def test_a_training_loop_settles_on_one_program():
    w = ad.Variable(np.zeros(3))
    optimiser = ad.optim.Adam([w], 0.1)
    with ad.execution("xla"):
        for step in range(200):
            optimiser.learning_rate = 0.3 * 0.98**step
            with ad.GradientTape() as tape:
                loss = ad.sum((w - 2) ** 2)
            optimiser.step(tape.gradient(loss, [w]))
            loss.item()
            if step == 3:
                compiled = ad.counters().compilations
        assert ad.counters().compilations == compiled
    np.testing.assert_allclose(w.numpy(), 2, atol=1e-3)


def test_a_pickled_optimiser_carries_on():
    optimiser = ad.optim.Adam(ad.Variable(1.0), 0.1)
    optimiser.step(2.0)
    restored = pickle.loads(pickle.dumps(optimiser))
    optimiser.step(3.0)
    restored.step(3.0)
    assert restored.variables.item() == optimiser.variables.item()


def test_an_open_tape_follows_a_step():
    w, x = ad.Variable(1.0), ad.Variable(3.0)
    optimiser = ad.optim.SGD(w, 0.5)
    with ad.GradientTape() as tape:
        optimiser.step(x * 2)
        y = w * x
    assert tape.gradient(y, x).item() == 1 - 2 * 3


@pytest.mark.parametrize(
    "bad", [[np.ones(2)], [np.ones(2), np.ones(1)], [np.ones(2), None], [np.ones(2), 1j * np.ones(3)]]
)
def test_a_bad_gradient_changes_nothing(bad):
    variables = [ad.Variable(np.zeros(2)), ad.Variable(np.zeros(3))]
    optimiser = ad.optim.Adam(variables, 0.1)
    with pytest.raises((ValueError, TypeError), match="gradient"):
        optimiser.step(bad)
    assert (variables[0].tolist(), optimiser.steps.item()) == ([0, 0], 0)


def test_bad_arguments_are_explained():
    w = ad.Variable(1.0)
    with pytest.raises(TypeError, match="Variables"):
        ad.optim.SGD([ad.ones(2)], 0.1)
    with pytest.raises(ValueError, match="twice"):
        ad.optim.SGD([w, w], 0.1)
    with pytest.raises(ValueError, match="learning rate"):
        ad.optim.Adam([w], -0.1)


def test_a_model_updated_in_groups_takes_the_same_steps(monkeypatch):
    def train():
        variables = [ad.Variable(np.arange(n, dtype=float)) for n in (3, 5, 3, 2)]
        optimiser = ad.optim.Adam(variables, 0.1)
        for _ in range(3):
            optimiser.step([ad.cos(x) for x in variables])
        return ad.concat(variables).tolist(), optimiser.steps.item()

    whole = train()
    monkeypatch.setattr(ad.optim, "GROUP_BYTES", 45)
    assert train() == whole


def test_a_cancelled_step_of_a_large_model_reaches_every_variable():
    variables = [ad.Variable(np.zeros(ad.optim.GROUP_BYTES // 8)) for _ in range(4)]
    optimiser, token = ad.optim.SGD(variables, 1.0), ad.CancellationToken()
    gradients = [ad.ones_like(variables[0])] * 4
    token.cancel()
    with ad.execution("numpy"):
        with pytest.raises(ad.Cancelled), ad.cancellable(token):
            optimiser.step(gradients)
        assert [x[-1].item() for x in variables] == [-optimiser.steps.item()] * 4


def test_a_variable_given_as_the_learning_rate_is_followed():
    w, rate = ad.Variable(0.0), ad.Variable(1.0, trainable=False)
    optimiser = ad.optim.SGD([w], rate)
    rate.assign(2.0)
    optimiser.step([1.0])
    assert w == -2
