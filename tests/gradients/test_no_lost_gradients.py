"""A request for a gradient gets the right number or a GradientError."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest

import autodiff as ad
from tape.recorder.log import thread


def test_a_scans_states_are_refused_where_the_loop_uses_them_and_given_where_it_does_not():
    w = ad.Variable(2.0)
    with ad.GradientTape(persistent=True) as tape:
        last, (states, doubles) = ad.scan(lambda h, _: (h * w, (h * w, 2 * h)), 1.0, length=3)
        last, states = ad.scan(lambda h, _: ((new := h * w), new), 1.0, length=3)
        total = ad.sum(states**2) + ad.sum(doubles)
    with pytest.raises(ad.GradientError, match=r"inside the ad\.scan"):
        tape.gradient(last, states)
    assert [g.tolist() for g in tape.gradient(total, [states, doubles])] == [[4, 8, 16], [1, 1, 1]]


def test_a_checkpoints_results_are_sources_like_any_other():
    w = ad.Variable(2.0)
    with ad.GradientTape() as tape:
        a, b = ad.checkpoint(lambda: (w * 2, w * 3))()
        y = a * b
    assert tape.gradient(y, [a, b]) == [6, 4]


def after_steps(optimiser, w, steps=2):
    for _ in range(steps):
        with ad.GradientTape() as inner:
            loss = w**2
        optimiser.step(inner.gradient(loss, [w]))
    return w * 1


@pytest.mark.parametrize("kind", ["variable", "tensor", "float32", "set", "property"])
def test_a_step_is_differentiable_by_its_learning_rate(kind):
    w = ad.Variable(1.0)
    rate = ad.Variable(0.125) if kind == "variable" else ad.asarray(0.125, "float32" if kind == "float32" else None)
    optimiser = ad.optim.SGD([w], 0.5 if kind == "set" else rate)
    rate = optimiser.learning_rate if kind == "property" else rate
    with ad.GradientTape() as tape:
        tape.watch(rate)
        if kind == "set":
            optimiser.learning_rate = rate
        result = after_steps(optimiser, w)  # (1 - 2 * rate) ** 2
    assert tape.gradient(result, rate) == -3


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_adam_is_differentiable_inside_grad(wrap):
    def trained(rate):
        w = ad.Variable(1.0)
        return after_steps(ad.optim.Adam([w], rate), w, 3)

    slope = (trained(0.1 + 1e-6) - trained(0.1 - 1e-6)).item() / 2e-6
    assert wrap(ad.grad(trained))(0.1).item() == pytest.approx(slope)


def test_a_training_loop_in_one_tape_has_each_steps_own_gradient_in_linear_time():
    w, b = ad.Variable(1.0), ad.Variable(3.0)
    optimiser, recorded = ad.optim.SGD([w, b], 0.01, momentum=0.5), []
    with ad.GradientTape(persistent=True) as tape:
        for _ in range(40):
            before = len(thread.log.nodes)
            gradients = tape.gradient(w * w * b, [w, b])
            recorded.append(len(thread.log.nodes) - before)
            assert [g.item() for g in gradients] == pytest.approx([2 * w.item() * b.item(), w.item() ** 2])
            optimiser.step(gradients)
    assert max(recorded) < 30


def test_gradients_inside_an_open_tape_sweep_only_what_the_target_depends_on(monkeypatch):
    from gradients.reverse import tape as module

    sizes, original = [], module.BackwardPass
    monkeypatch.setattr(
        module, "BackwardPass", lambda request: sizes.append(len(request.segments)) or original(request)
    )
    w = ad.Variable(1.0)
    with ad.GradientTape(persistent=True) as tape:
        shared = w * 3
        slopes = [tape.gradient(shared * w * k, w) for k in range(50)]
        assert tape.gradient(slopes[-1], w) == 6 * 49
    assert slopes == [6 * k for k in range(50)] and max(sizes) < 6


def test_setting_what_an_optimiser_ignores_raises():
    optimiser = ad.optim.Adam([ad.Variable(1.0)])
    for name in ("lr", "weight_decay"):
        with pytest.raises(AttributeError, match="learning_rate"):
            setattr(optimiser, name, 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_optimiser_that_was_pickled_apart_from_its_model_says_so(clone):
    params = {"w": [ad.Variable(1.0)], "name": "x"}
    optimiser, gradients = ad.optim.SGD(params, 1.0), {"w": [ad.ones(())], "name": "x"}
    apart = clone(optimiser)
    with pytest.raises(RuntimeError, match="apart from its model"):
        apart.step(gradients)
    apart.variables["w"][0].assign(5.0)
    apart.step(gradients)
    assert apart.variables["w"][0] == 4
    for model in (params, params["w"], params["w"][0]):
        model, together = clone((model, optimiser))
        together.step(gradients)
        assert ad.ravel(model)[0] == 0


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, x: rng.normal(0, x), lambda rng, x: rng.exponential(x), lambda rng, x: rng.uniform(0, x),
        lambda rng, x: rng.weibull(x), lambda rng, x: rng.geometric(x), lambda rng, x: rng.pareto(x),
        lambda rng, x: rng.choice(2, p=ad.stack([x, 1 - x])), lambda rng, x: ad.nn.dropout(ad.ones(()), x, rng),
        lambda rng, x: rng.integers(0, ad.astype(4 * x, int)),
    ],
)  # fmt: skip
def test_a_bad_parameter_of_a_draw_raises_wherever_it_is(draw, backend):
    rng = ad.random.default_rng(0)
    jitted = ad.jit(lambda x: draw(rng, x))
    assert np.isfinite(jitted(0.5).item())
    for f in (jitted, lambda x: draw(rng, ad.asarray(x) * 1)):
        with pytest.raises(ValueError):
            f(-0.5).item()
    assert np.isfinite(rng.random().item())


def doubled(x, limit, **options):
    return ad.while_loop(lambda y: y < 100, lambda y: y * 2, x, max_steps=limit, **options)


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_loop_raises_if_it_runs_out_of_steps_unless_truncated(wrap, backend):
    assert wrap(lambda x: doubled(x, 7))(1.0) == 128 and wrap(lambda x: doubled(x, 3, truncate=True))(1.0) == 8
    for f in (lambda x: doubled(x, 6), ad.grad(lambda x: doubled(x, 6))):
        with pytest.raises(ValueError, match="max_steps=6"):
            wrap(f)(1.0).item()


def test_an_example_that_skips_a_loop_does_not_run_out_of_steps(backend):
    f = ad.vmap(lambda x: ad.cond(x > 0, lambda x: doubled(x, 3), lambda x: x, x))
    assert f(np.array([-1.0, 20.0])).tolist() == [-1, 160]


def test_a_rule_gets_the_old_value_of_a_closed_over_tensor_or_raises():
    x, gain, hidden, total = ad.Variable(1.0), ad.Variable(2.0), ad.ones(()), ad.Variable(0.0, trainable=False)

    def rule(grad):
        total.assign_add(grad)
        return grad * gain.item() * gain

    with ad.GradientTape(persistent=True) as tape:
        y = ad.custom_gradient(lambda x: (gain * x, rule))(x)
        z = ad.custom_gradient(lambda x: (x, lambda grad: grad * hidden))(x)
    gain.assign(5.0)
    assert [tape.gradient(y, x), tape.gradient(y, x), tape.gradient(z, x), total] == [4, 4, 1, 2]
    hidden *= 2
    with pytest.raises(ad.GradientError, match="after the forward pass"):
        tape.gradient(z, x)


@ad.custom_gradient
def sin(x):
    return ad.sin(x), lambda grad: grad * cos(x)


@ad.custom_gradient
def cos(x):
    return ad.cos(x), lambda grad: -grad * sin(x)


@pytest.mark.parametrize(
    "wrapped",
    [
        ad.jit(sin),
        ad.checkpoint(sin),
        lambda x: ad.vmap(sin)(x[None])[0],
        lambda x: ad.scan(lambda c, _: (sin(c), None), x, length=1)[0],
    ],
)
def test_rules_may_call_each_other(wrapped):
    slopes = [ad.jvp(wrapped, (1.0,), (1.0,))[1], ad.hessian(wrapped)(1.0), ad.grad(ad.grad(ad.grad(wrapped)))(1.0)]
    assert [x.item() for x in slopes] == pytest.approx([np.cos(1), -np.sin(1), -np.cos(1)])


def test_a_rule_that_could_never_run_is_refused(registry):
    spike = ad.custom_gradient(lambda x: (x > 0, lambda grad: grad))
    with pytest.raises(ad.GradientError, match="cannot carry a gradient"):
        ad.grad(lambda x: spike(x) * 2.0)(1.0)
    with pytest.raises(ValueError, match="never run"):
        ad.register_gradient("Less")


def test_a_tape_closes_if_its_exit_is_interrupted_before_the_first_line(monkeypatch):
    from tape.recorder.listening import Listening

    original, calls = Listening.close, []

    def close(self, *ignored):
        calls.append(self)
        if len(calls) == 1:
            raise KeyboardInterrupt
        original(self)

    monkeypatch.setattr(Listening, "close", close)
    with pytest.raises(KeyboardInterrupt), ad.GradientTape():
        pass
    assert not thread.log.listeners


def test_a_thread_that_ends_with_a_long_log_leaves_the_collector_as_it_was():
    def work():
        kept.append(ad.ones(()))
        for _ in range(2000):
            kept[0] = kept[0] + 1

    thread.log.flush()
    kept, before = [], gc.get_threshold()
    (worker := threading.Thread(target=work)).start()
    worker.join()
    assert gc.get_threshold() == before and kept[0] == 2001


def test_reading_constants_in_a_trace_does_not_repeat_their_ops():
    def f(x):
        count = ad.zeros(())
        for step in range(300):
            count = count + 1
            x = x * 1
            assert count.item() == step + 1
        assert len(thread.log.parent.nodes) < 10 and len(thread.log._sources(count._value)[0]) == 1
        return x

    assert ad.jit(f)(1.0) == 1


def test_a_refused_derivative_does_not_break_another_of_the_same_op():
    x = np.linspace(0.1, 1.1, 6)
    slopes = lambda f: [ad.jvp(f, (x,), (np.ones(6),))[1].tolist(), ad.elementwise_grad(f)(x).tolist()]
    by_argument = lambda y: ad.special.yv(x, y)
    expected = [slopes(by_argument) for _ in range(3)][-1]
    for transform in (ad.elementwise_grad, lambda f: lambda y: ad.jvp(f, (y,), (y,)), ad.jacobian):
        with pytest.raises(ad.GradientError, match="first argument"):
            transform(lambda y: ad.special.yv(y, 2 * y))(x)
    np.testing.assert_allclose(slopes(by_argument), expected)
    assert ad.grad(lambda y: (ad.special.yv(y, 2 * y), ad.sum(y))[1])(x).tolist() == [1] * 6
