import dataclasses
import math
import pickle

import jax
import numpy as np
import optax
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
    monkeypatch.setattr(ad.optim.rules, "GROUP_BYTES", 45)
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


def descend(optimiser, variables, wrap, steps=4):
    """Steps on a loss whose gradient is `cos(x)`."""

    @wrap
    def step():
        with ad.GradientTape() as tape:
            loss = sum(ad.sum(ad.sin(x)) for x in ad.tree_leaves(variables))
        optimiser.step(tape.gradient(loss, variables))

    for _ in range(steps):
        step()
    return step


def by_optax(transformation, values, steps=4):
    with jax.enable_x64(True):
        state = transformation.init(values)
        for _ in range(steps):
            changes, state = transformation.update(jax.tree.map(np.cos, values), state, values)
            values = jax.tree.map(np.asarray, optax.apply_updates(values, changes))
    return values


START = {"z": np.array([[1.0, -2.0], [0.5, 3.0]]), "a": np.array([0.3, 0.1])}
WARM_COSINE = optax.warmup_cosine_decay_schedule(0, 0.1, 2, 5)
MASKED = optax.chain(optax.clip_by_global_norm(1.0), optax.lion(WARM_COSINE, mask={"z": True, "a": False}))
PAIRS = {
    "adamw": (lambda v: ad.optim.AdamW(v, 0.1, 0.3), optax.adamw(0.1, weight_decay=0.3)),
    "schedule": (lambda v: ad.optim.SGD(v, lambda step: 0.1 / (1 + step)), optax.sgd(lambda step: 0.1 / (1 + step))),
    "cosine": (lambda v: ad.optim.Adam(v, ad.optim.CosineDecay(0.1, 5, warmup=2)), optax.adam(WARM_COSINE)),
    "optax": (lambda v: ad.optim.Optax(v, MASKED), MASKED),
}


@pytest.mark.parametrize(("name", "wrap"), [*[(name, ad.jit) for name in PAIRS], ("schedule", lambda f: f)])
def test_steps_agree_with_optax_and_settle_on_one_program(name, wrap):
    variables = ad.tree_map(ad.Variable, START)
    with ad.execution("xla"):
        step = descend(PAIRS[name][0](variables), variables, wrap)
        for key, expected in by_optax(PAIRS[name][1], START).items():
            np.testing.assert_allclose(variables[key].numpy(), expected, rtol=1e-6)
        step(), step()
        before = ad.counters()
        step(), step(), step()
        assert (ad.counters().compilations, ad.counters().xla_runs) == (before.compilations, before.xla_runs + 3)
    explanation = ad.explain(step)
    assert "runs eagerly" not in explanation


def test_a_schedule_may_be_any_python_and_can_be_replaced():
    w = ad.Variable(0.0)
    optimiser = ad.optim.SGD([w], lambda step: [1.0, math.sqrt(4)][step] if step < 2 else -1)
    optimiser.step([1.0])
    assert optimiser.learning_rate == 2
    optimiser.step([1.0])
    with pytest.raises(ValueError, match="learning rate"):
        optimiser.step([1.0])
    optimiser.learning_rate = 4
    optimiser.step([1.0])
    assert (w.item(), optimiser.steps.item()) == (-7, 3)


def test_schedules_follow_their_formulas():
    rates = lambda schedule: [float(schedule(step)) for step in range(6)]
    assert rates(ad.optim.LinearDecay(4.0, 4, end=2.0, warmup=2)) == [0, 2, 4, 3, 2, 2]
    assert rates(ad.optim.ExponentialDecay(4.0, 2, 0.25)) == [4, 2, 1, 0.5, 0.25, 0.125]
    assert rates(ad.optim.ExponentialDecay(4.0, 2, 0.5, staircase=True)) == [4, 4, 2, 2, 1, 1]
    with pytest.raises(ValueError, match="warmup"):
        ad.optim.CosineDecay(1.0, 10, warmup=10)


def test_optax_takes_dataclasses_half_precision_and_extra_arguments():
    @dataclasses.dataclass
    class Layer:
        weight: ad.Variable
        name: str = "dense"

    layer = Layer(ad.Variable([1.0], "float16"))
    optimiser = ad.optim.Optax(layer, optax.polyak_sgd(max_learning_rate=10.0))
    optimiser.step(Layer(ad.asarray([2.0], "float16")), value=np.float32(1))
    assert layer.weight.tolist() == [0.5] and layer.weight.dtype == "float16"
    with pytest.raises(AttributeError, match="no effect"):
        optimiser.learning_rate = 0
    with pytest.raises(TypeError, match=r"optax\.adam\(1e-3\)"):
        ad.optim.Optax(layer, optax.adam)


def test_clipping_scales_all_gradients_together(backend):
    gradients = {"b": ad.asarray([3e30], "float32"), "a": [ad.asarray([[4e30]], "float32"), "setting"]}
    clipped = ad.optim.clip_by_global_norm(gradients, 10.0)
    assert list(clipped) == ["b", "a"] and clipped["a"][1] == "setting" and clipped["b"].dtype == "float32"
    np.testing.assert_allclose([clipped["b"].item(), clipped["a"][0].item()], [6, 8], rtol=1e-6)
    small = [ad.asarray([300, 400], "float16"), ad.zeros(2)]
    assert ad.optim.global_norm(small) == 500 and ad.optim.clip_by_global_norm(small, math.inf)[0].tolist() == [
        300,
        400,
    ]
    assert ad.optim.clip_by_global_norm(small[1], 0).tolist() == [0, 0]


def test_a_pickled_optimiser_is_named_by_its_public_class():
    data = pickle.dumps(ad.optim.AdamW([ad.Variable(1.0)], ad.optim.CosineDecay(0.1, 10)))
    assert b"autodiff.optim." not in data and pickle.loads(data).learning_rate == 0.1


@pytest.mark.parametrize("schedule", [lambda step: min(step, 2) * math.cos(0), optax.linear_schedule(0.0, 2.0, 2)])
def test_under_jit_a_schedule_may_be_plain_python_or_jax(backend, schedule):
    w = ad.Variable(0.0)
    step = ad.jit(ad.optim.SGD([w], schedule).step)
    assert [(step([1.0]), w.item())[1] for _ in range(4)] == [0, -1, -3, -5]
