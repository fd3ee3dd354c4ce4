"""Differentiating or compiling a function must not change what it computes. Plain NumPy is the oracle."""

import collections
import contextlib
import dataclasses
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import autodiff as ad

X = np.array([1.0, 2.0, 3.0, 4.0])


def agrees_with_numpy(f, x=X, transform=lambda f: f):
    value, gradient = transform(ad.value_and_grad(f))(x.copy())
    slopes = [(f(x + h) - f(x - h)) / 2e-6 for h in np.eye(len(x)) * 1e-6]
    np.testing.assert_allclose([value.item(), *gradient.tolist()], [f(x.copy()), *slopes], rtol=1e-5, atol=1e-6)


def interest(x):
    start = total = x[0]
    for _ in range(4):
        total *= 1 + x[1] / 40
    return total - start


def running_totals(x):
    total, seen = x.sum(), []
    for element in x:
        total += element
        seen.append(total)
    return seen[0] * seen[-1]


def rows_in_a_loop(x):
    table = np.outer(x, x)
    for row in table:
        row /= row.sum()
    return table[0, 0]


def halves_with_names(x):
    change = np.zeros_like(x)
    front, back = change[:2], change[2:]
    front[:], back[:] = x[2:], -x[:2]
    return (change * change).sum()


def view_sees_its_base(x):
    u = x**2
    left, centre, right = u[:-2], u[1:-1], u[2:]
    for _ in range(3):
        u[1:-1] = centre + 0.2 * (left - 2 * centre + right)
    return u[1]


def through_reshape_and_transpose(x):
    table = np.outer(x, x)
    table.reshape(-1)[::5] *= 3
    table.T[0][1] = x[3]
    return (table**2).sum()


def a_copy_stays_apart(x):
    y = x * 1
    picked, copied, element = y[[0, 1]], y[:2].copy(), y[0]
    y *= 5
    return picked.sum() * copied.sum() + element


@pytest.mark.parametrize("transform", [lambda f: f, ad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "f",
    [interest, running_totals, rows_in_a_loop, halves_with_names, view_sees_its_base, through_reshape_and_transpose,
     a_copy_stays_apart],
)  # fmt: skip
def test_updates_in_place_mean_what_they_do_in_numpy(f, transform):
    agrees_with_numpy(f, X, transform)


def test_a_python_float_stays_immutable():
    def cube(x):
        y = x
        y *= x
        y *= x
        return y

    assert [t.item() for t in ad.value_and_grad(cube)(2.0)] == [8, 12]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum((x - np.ma.masked_equal([2.0, 4, 6, -999], -999)) ** 2),
        lambda x: np.sum((x[0] * pd.Series(X) - pd.Series(X)[::-1]) ** 2),
        lambda x: np.sum(x[0] * pd.Series([1.0, np.nan])),
    ],
)
def test_a_mask_or_an_index_is_honoured_or_refused(f):
    try:
        agrees_with_numpy(f)
    except (ad.GradientError, TypeError) as error:
        assert "mask" in str(error) or "pandas" in str(error)


def test_operators_give_other_types_their_turn():
    assert ad.ones(2) == pytest.approx([1, 1])


def test_dicts_keep_their_order():
    def chain(steps):
        return functools.reduce(lambda y, step: y * step + 1, steps.values(), 1.0)

    value, gradient = ad.value_and_grad(chain)({"z": 2.0, "a": 10.0})
    assert value.item() == 31 and list(gradient) == ["z", "a"] and gradient["z"].item() == 10
    assert list(ad.jit(lambda x: {"z": x, "a": -x})(1.0)) == ["z", "a"]


def test_settings_may_sit_beside_parameters():
    @dataclasses.dataclass
    class Series:
        x: float
        terms: int
        name: str

    assert ad.grad(lambda s: sum(s.x**k for k in range(s.terms)))(Series(3.0, 3, "geometric")).x.item() == 7


def class_default():
    class Model:
        training = True

        def forward(self, x):
            return x * (0.5 if self.training else 1.0)

    model = Model()
    return model.forward, lambda: setattr(model, "training", False)


def dict_that_it_also_writes():
    state = {"rate": 1.0}

    def f(x):
        state["shape"] = x.shape
        return x * state["rate"]

    return f, lambda: state.update(rate=2.0)


def library_container():
    settings = collections.UserDict(rate=1.0)
    return (lambda x: x * settings["rate"]), lambda: settings.update(rate=2.0)


def own_counter():
    state = types.SimpleNamespace(step=0)

    def f(x):
        state.step += 1
        return x * (10 if state.step == 4 else 1)

    return f, lambda: None


def numpy_noise():
    rng = np.random.default_rng(0)
    return (lambda x: x + rng.normal()), lambda: None


def rebound_state():
    state = {"w": ad.ones(())}

    def f(x):
        state["w"] = state["w"] - 0.1 * x
        return state["w"]

    return f, lambda: None


@pytest.mark.parametrize(
    "make", [class_default, dict_that_it_also_writes, library_container, own_counter, numpy_noise, rebound_state]
)
def test_jit_returns_what_the_function_would_or_raises(make):
    def results(wrap):
        f, change = make()
        f = wrap(f)
        before = [f(ad.ones(())).item() for _ in range(2)]
        change()
        return before + [f(ad.ones(())).item() for _ in range(3)]

    try:
        assert results(ad.jit) == results(lambda f: f)
    except ad.TraceError:
        assert make in (own_counter, numpy_noise, rebound_state)


def test_a_loop_that_runs_out_of_steps_says_so():
    with pytest.raises(Exception, match="max_steps"):
        ad.while_loop(lambda n: n < 100, lambda n: n + 1, 0, max_steps=10).item()


def right_or_refused(gradient, expected):
    with contextlib.suppress(ad.GradientError):
        assert gradient().item() == pytest.approx(expected)


def test_an_activation_that_was_updated_in_place_means_its_present_value():
    w = ad.Variable([2.0])
    with ad.GradientTape() as tape:
        h = w * 1
        h += 3 * h
        loss = ad.sum(h * h)
    assert tape.gradient(loss, h).item() == 16


def test_an_activation_inside_a_checkpoint():
    w = ad.Variable(2.0)
    with ad.GradientTape() as tape:
        result, inner = ad.checkpoint(lambda x: (3 * (s := x * w), s))(1.0)
    right_or_refused(lambda: tape.gradient(result, inner), 3)


def test_a_gradient_through_an_optimiser():
    decay, w = ad.Variable(0.5), ad.Variable(1.0)
    optimiser = ad.optim.SGD([w], 0.1)
    with ad.GradientTape() as outer:
        with ad.GradientTape() as inner:
            loss = decay * w**2
        optimiser.step(inner.gradient(loss, [w]))
        after = w * 1
    assert outer.gradient(after, decay).item() == pytest.approx(-0.2)


def test_work_on_another_thread_with_many_inputs():
    data = [ad.ones(()) for _ in range(200)]
    with ThreadPoolExecutor(1) as pool:
        f = lambda x: x * x + pool.submit(lambda: sum(data) * x).result()
        right_or_refused(lambda: ad.grad(f)(1.0), 202)


def test_a_rule_sees_the_values_of_its_forward_pass():
    x, gain = ad.Variable(1.0), ad.Variable(2.0)
    with ad.GradientTape() as tape:
        y = ad.custom_gradient(lambda x: (gain * x, lambda grad: grad * gain))(x)
    gain.assign(5.0)
    right_or_refused(lambda: tape.gradient(y, x), 2)


def test_a_rule_that_wraps_a_built_in_one_is_the_users():
    original, scales = ad.get_gradient("Sin"), iter([1.0, 2.0, 3.0])
    ad.register_gradient("Sin")(functools.wraps(original)(lambda op, grad: grad * next(scales)))
    try:
        assert [ad.grad(ad.sin)(0.0).item() for _ in range(3)] == [1, 2, 3]
    finally:
        ad.register_gradient("Sin")(original)


def test_a_rule_may_call_its_own_function():
    @ad.custom_gradient
    def exp(x):
        return ad.exp(x), lambda grad: grad * exp(x)

    assert ad.jit(ad.hessian(exp))(0.0).item() == 1 and ad.vmap(ad.grad(exp))(np.zeros(2)).tolist() == [1, 1]


def test_a_watched_tensor_means_its_value_when_watched():
    x = ad.ones(1)
    with ad.GradientTape() as tape:
        tape.watch(x)
        x *= 3
        y = ad.sum(x * x)
    assert tape.gradient(y, x).item() == 18


def test_training_inside_one_open_tape():
    w = ad.Variable(1.0)
    optimiser = ad.optim.SGD([w], 0.25)
    with ad.GradientTape(persistent=True) as tape:
        optimiser.step(tape.gradient(w * w, [w]))
        right_or_refused(lambda: tape.gradient(w * w, w), 1)


def test_dicts_pair_by_key_and_ints_keep_their_gradient():
    assert ad.tree_map(lambda a, b: a - b, {"z": 5, "a": 1}, {"a": 1, "z": 2}) == {"z": 3, "a": 0}
    assert [g.item() for g in ad.grad(lambda p: p[0] * p[1])([2, 3])] == [3, 2]
