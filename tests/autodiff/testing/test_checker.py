import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import scipy.integrate
from hypothesis import find, given, settings
from hypothesis import strategies as st

import autodiff as ad
from autodiff.testing import GradientMismatch, Inconclusive, check_gradient, check_op, tensors

X = np.array([0.3, -1.2, 0.7])
A = np.random.default_rng(0).normal(size=(3, 3))


def custom(forward, backward, name="f"):
    def function(*xs):
        return forward(*xs), lambda grad: backward(grad, *xs)

    function.__name__ = name
    return ad.custom_gradient(function)


def mismatch(*args, check=check_gradient, **options):
    with pytest.raises(GradientMismatch) as caught:
        check(*args, **options)
    return caught.value


bad_cos = custom(ad.cos, lambda g, x: g * ad.sin(x), "bad_cos")
good_sin = custom(ad.sin, lambda g, x: g * ad.cos(x), "good_sin")
bad_below_zero = custom(lambda x: x * abs(x), lambda g, x: 2 * g * x, "bad_below_zero")


def test_mismatch_is_shrunk_and_holds_both_gradients():
    error = mismatch(bad_cos, A)
    (x,), (cotangent,) = error.inputs, error.cotangents
    assert x.shape == (1, 1)
    np.testing.assert_allclose(error.expected, -cotangent * np.sin(x), rtol=1e-8)
    np.testing.assert_allclose(error.actual, cotangent * np.sin(x))


@pytest.mark.parametrize("x", [X, X.astype("float32"), X + 1j, -2.0])
def test_printed_code_fails_in_the_same_way(x):
    error = mismatch(bad_cos, x)
    assert error.code in str(error)
    assert np.array_equal(mismatch(error.code, {"np": np} | globals(), check=eval).actual, error.actual)


@pytest.mark.parametrize(
    ("forward", "backward", "args", "words"),
    [
        (ad.cos, lambda g, x: g * ad.sin(x), [X], "sign"),
        (lambda x: x * x, lambda g, x: g * x, [X], "0.5 times"),
        (lambda x: x * x, lambda g, x: g * x, [2.0], "0.5 times"),
        (lambda x: x.T, lambda g, x: g, [A], "transpose"),
        (lambda a, x: a @ x, lambda g, a, x: (ad.outer(g, x), a @ g), [A, X], "transpose"),
        (ad.exp, lambda g, z: g * ad.exp(z), [X + 1j], "conjugate"),
        (lambda x, y: x * y, lambda g, x, y: (g * x, g * y), [X, X**2], "swapped"),
        (lambda x: ad.sum(x * x), lambda g, x: 2 * x, [X], "ignores `grad`"),
        (lambda x: 2 * x, lambda g, x: 2 * ad.clip(g, -9, 9), [X], "not linear"),
        (ad.prod, lambda g, x: g * ad.prod(x) / x, [np.array([0.0, 2.0])], "NaN"),
        (ad.sin, lambda g, x: g * np.cos(x.numpy()), [X], "pass order=1"),
        (ad.sin, lambda g, x: g[:1], [X], "returned shape"),
        (ad.sin, lambda g, x: 1 / 0, [X], "ZeroDivisionError"),
    ],
)
def test_plain_patterns_are_named(forward, backward, args, words):
    assert words in str(mismatch(custom(forward, backward), *args, search=False))


def test_without_search_only_the_given_inputs_count():
    assert check_gradient(bad_below_zero, abs(X), search=False).cases == 1
    assert np.array_equal(mismatch(bad_below_zero, X, search=False).inputs[0], X)
    assert mismatch(bad_below_zero, abs(X)).inputs[0] < 0


def test_order_sets_the_highest_derivative():
    inner = custom(ad.cos, lambda g, x: -g * ad.stop_gradient(ad.sin(x)), "inner")
    outer = custom(ad.sin, lambda g, x: g * inner(x))
    check_gradient(outer, X, search=False)
    assert mismatch(outer, X, order=3, search=False).order == 3


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit, ad.checkpoint])
def test_faulty_function_is_named_deep_inside_a_model(wrap):
    def model(params, x):
        h = good_sin(ad.tanh(x @ params["w"]))
        return ad.sum(good_sin(bad_cos(h) @ params["w"]) ** 2)

    error = mismatch(wrap(model), {"w": A}, X, search=False)
    assert error.op == "bad_cos"
    assert error.inputs[0]["w"].shape == (3, 3)


def test_faulty_op_is_named_in_a_model_a_loop_and_an_override(registry):
    def model(x):
        return ad.sum(good_sin(ad.tanh(x @ A)))

    def overridden(x):
        with ad.override_gradient("Tanh", lambda op, grad: grad):
            return model(x)

    assert mismatch(overridden, X).op == "Tanh"
    ad.register_gradient("Tanh")(lambda op, grad: grad * (1 - op.outputs[0]))
    error = mismatch(model, X)
    assert error.op == "Tanh"
    assert __file__ in str(error)
    assert mismatch(lambda x: ad.scan(lambda c, _: (ad.tanh(good_sin(c)), c), x, None, length=2)[0], X).op == "Tanh"


def test_op_that_only_a_rule_uses_is_blamed_at_second_order():
    error = mismatch(custom(ad.sin, lambda g, x: g * bad_cos(x)), X, search=False)
    assert (error.op, error.order) == ("bad_cos", 2)


def test_gradient_lost_through_a_read_is_caught():
    assert mismatch(lambda x: x * x.numpy(), X).op is None


def test_nested_arguments_and_results_with_integers_and_other_leaves():
    def f(params, labels, power, mode):
        assert (power, mode) == (3, "fast")
        y = params["w"] @ params["b"][0]
        return {"loss": ad.sum(y[labels] ** power), "rest": (y, ad.argmax(y))}

    report = check_gradient(f, {"w": A, "b": [X, None]}, np.array([2, 0]), 3, "fast", max_examples=8)
    assert all(tally.cases for tally in report.checks.values())


def test_closed_over_variables_are_checked_and_left_as_they_were():
    w, calls = ad.Variable(X, name="w"), ad.Variable(0, trainable=False)

    def loss(activation):
        calls.assign_add(1)
        return ad.sum(activation(w))

    assert check_gradient(lambda: loss(good_sin)).checks["order 2"].cases
    error = mismatch(lambda x: x * loss(bad_cos), 2.0)
    assert error.op == "bad_cos"
    assert "Variable 'w'" in str(error)
    assert (w.tolist(), calls.item()) == (X.tolist(), 0)
    with ad.GradientTape() as tape:
        y = ad.sum(w * w)
    assert tape.gradient(y, w).tolist() == (2 * X).tolist()


def test_function_that_reads_values_and_may_never_finish():
    def root(x):
        y = x
        while abs(y * y - x) > 1e-13:
            y = (y + x / y) / 2
        return y

    report = check_gradient(root, 2.0, max_examples=6)
    assert report.checks["order 1"].cases
    assert report.checks["batching"].skipped


def test_random_functions_are_diagnosed():
    ours, theirs = ad.random.default_rng(0), np.random.default_rng(0)
    for f in (lambda x: x * ours.normal(size=3), lambda x: x * theirs.normal(size=3)):
        with pytest.raises(Inconclusive, match="not deterministic"):
            check_gradient(f, X)
    check_gradient(lambda x: ad.nn.dropout(x * x, 0.5, ad.random.default_rng(0)), A, max_examples=3)


@pytest.mark.parametrize(
    ("f", "x"),
    [(abs, np.zeros(2)), (ad.log, -abs(X)), (ad.sin, np.zeros(0)), (lambda x: 1e20 + ad.sin(x), X), (ad.floor, 1.0)],
)
def test_check_that_could_not_fail_does_not_pass(f, x):
    with pytest.raises(Inconclusive):
        check_gradient(f, x, search=False)


def test_kink_spoils_only_its_own_direction():
    x = np.array([0.0, 2.0])
    check_gradient(lambda x: ad.sum(abs(x)), x, search=False)
    mismatch(custom(lambda x: ad.sum(abs(x)), lambda g, x: 2 * g * ad.sign(x)), x, search=False)


def test_same_seed_gives_the_same_report_without_compiling():
    before = ad.counters().compilations
    with ad.execution("xla"):
        first, again, other = (repr(check_gradient(ad.tanh, X, seed=seed, max_examples=5)) for seed in (0, 0, 1))
    assert first == again != other
    assert ad.counters().compilations == before


def test_tensors_keeps_the_search_in_bounds():
    check_gradient(bad_below_zero, tensors(shape=(None, 3), min_value=0))
    (x,) = mismatch(bad_below_zero, tensors(shape=(None, 3), max_value=-2)).inputs
    assert x.shape == (1, 3)
    assert (x <= -2).all()


def test_any_strategy_is_searched_and_shrunk():
    check_gradient(bad_below_zero, st.floats(0.1, 5), max_examples=5)
    lists = st.lists(st.integers(-9, 9), min_size=1).map(lambda xs: np.array(xs, float))
    assert mismatch(bad_below_zero, lists).inputs[0].tolist() == [-1.0]


@given(tensors((None, 2), "float32", min_value=0.1, max_value=3))
def test_tensors_draws_what_it_is_asked_for(x):
    assert (x.shape[1:], x.dtype) == ((2,), np.float32)
    assert all(0.1 <= value <= 3 for value in x.numpy().ravel().tolist())


def test_tensors_shrinks():
    (x,) = find(tensors(), lambda x: bool(ad.any(x > 5))).tolist()
    assert x == round(x, 3)


@settings(max_examples=3, suppress_health_check=[])
@given(tensors(3, min_value=0.5, max_value=2))
def test_works_inside_given(x):
    check_gradient(good_sin, x, search=False)
    assert mismatch(lambda x, y: bad_cos(x * y), x, st.floats(0.5, 1), max_examples=2).op == "bad_cos"


def test_check_op_on_an_elementwise_op(registry):
    ad.define_op("Softsign", elementwise=True)(lambda xp, x: x / (1 + xp.abs(x)))
    assert "no gradient function" in str(mismatch("Softsign", check=check_op))
    ad.register_gradient("Softsign")(lambda op, grad: grad / (1 + op.inputs[0]) ** 2)
    error = mismatch("Softsign", check=check_op)
    assert error.op == "Softsign"
    assert error.inputs[0] < 0
    mismatch(error.code, {"np": np} | globals(), check=eval)
    check_op("Softsign", domain=(0, None), max_examples=10)
    ad.register_gradient("Softsign")(lambda op, grad: grad / (1 + abs(op.inputs[0])) ** 2)
    check_op("Softsign")


def test_check_op_on_a_host_op_with_attrs(bessel):
    check_op("BesselJ", attrs={"order": 1}, domain=(0, None))
    with pytest.raises(Inconclusive, match="order"):
        check_op("BesselJ")


def test_check_op_finds_shapes_and_integer_inputs_by_trying(registry):
    ad.define_op("Apply")(lambda xp, a, x: xp.einsum("ij,j->i", a, x))
    ad.register_gradient("Apply")(lambda op, g: (ad.outer(g, op.inputs[1]), op.inputs[0].T @ g))
    check_op("Apply", max_examples=20)
    ad.define_op("Pick")(lambda xp, x, i: x[i])
    ad.register_gradient("Pick")(lambda op, g: (ad.zeros_like(op.inputs[0]), None))
    assert mismatch("Pick", check=check_op).inputs[1].dtype == np.int64


def test_check_op_on_a_replaced_built_in_rule(registry):
    ad.register_gradient("Sin")(lambda op, grad: grad * ad.cos(op.inputs[0]))
    check_op("Sin", max_examples=6)
    assert "conjugate" in str(mismatch("Sin", dtypes=["complex128"], check=check_op))


def test_op_wrongly_declared_elementwise_fails_in_batching(registry):
    centre = ad.define_op("Centre", elementwise=True)(lambda xp, x: x - xp.mean(x))
    ad.register_gradient("Centre")(lambda op, grad: grad - ad.mean(grad))
    error = mismatch(lambda x: ad.sin(centre(x)), X)
    assert (error.op, error.mode) == ("Centre", "batching")


def test_wrong_forward_mode_is_caught(monkeypatch):
    jvp = ad.jvp
    monkeypatch.setattr("autodiff.testing.modes.jvp", lambda f, xs, vs: jvp(f, xs, [2 * v for v in vs]))
    assert mismatch(ad.sin, X).mode == "forward"


def test_notebook_display_is_well_formed_and_escaped():
    page = ElementTree.fromstring(mismatch(custom(ad.cos, lambda g, x: g, "<b>&"), X)._repr_html_())
    assert "<b>&" in "".join(page.itertext())
    assert len(page.findall(".//{*}circle")) == 25
    assert "order 2" in "".join(
        ElementTree.fromstring(check_gradient(ad.sin, 1, search=False)._repr_html_()).itertext()
    )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: check_gradient("Sin"), TypeError, "check_op"),
        (lambda: check_gradient(ad.sin, np.arange(3)), TypeError, "no float"),
        (lambda: check_gradient(ad.sin, X, order=0), ValueError, "order"),
        (lambda: check_gradient(ad.matmul, A, X[:2]), ValueError, "inner sizes"),
        (lambda: check_gradient(ad.sin, X, noise=1), ValueError, "noise"),
        (lambda: check_gradient(ad.sin, X, reference=X), TypeError, "reference"),
        (lambda: check_op("sin"), KeyError, "Sin"),
        (lambda: check_op("Sin", domain=(2, 1)), ValueError, "domain"),
        (lambda: tensors(min_value=2, max_value=1), ValueError, "above"),
    ],
)
def test_bad_arguments_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_mode_that_compared_nothing_is_not_counted():
    forward = check_gradient(ad.sin, X.astype("float16"), search=False).checks["forward"]
    assert not forward.cases
    assert "half precision" in forward.skipped


def test_factor_in_the_message_is_the_one_in_the_table():
    error = mismatch(custom(lambda x: ad.sum(x) / x.size**0.5, lambda g, x: g * ad.ones_like(x)), X)
    assert f"gives {(error.actual / error.expected)[0]:.6g} times" in str(error)
    assert "1.73205" not in str(error)


def test_failure_on_empty_inputs_alone_says_so():
    fails_when_empty = custom(ad.sum, lambda g, x: g * ad.ones_like(x) * (x.size / x.size))
    assert "only on empty inputs: it was right on all the" in str(mismatch(fails_when_empty, X))
    wrong_too = custom(lambda x: ad.sum(abs(x)), lambda g, x: g * ad.ones_like(x) * (x.size / x.size))
    assert mismatch(wrong_too, np.zeros(0)).inputs[0].size


def test_stationary_point_counts_as_checked():
    assert check_gradient(ad.cos, 0.0, search=False).checks["order 1"].cases
    mismatch(custom(ad.cos, lambda g, x: g * (0.01 - ad.sin(x))), 0.0, search=False)


@given(st.sampled_from([np.zeros(2), np.zeros(0), X]))
def test_example_with_no_slope_does_not_fail_a_hypothesis_test(x):
    assert check_gradient(abs, x, search=False).cases == 1


def test_kink_is_held_against_a_rule_and_not_against_the_chain_rule():
    assert check_gradient(lambda x: good_sin(ad.nn.relu(x) - 0.1 * ad.nn.relu(-x)), X).cases
    every_tie = custom(ad.max, lambda g, x: g * (x == ad.max(x)), "every_tie")
    error = mismatch(lambda x: 3 * every_tie(x * x), np.array([1.0, -1.0]), search=False)
    assert error.op == "every_tie"
    assert error.actual == pytest.approx(2 * error.expected)
    assert check_gradient(ad.max, np.ones(2), search=False).checks["order 1"].cases


def test_aimed_inputs_stay_in_bounds_and_in_the_shapes_given(registry):
    check_gradient(custom(lambda x: ad.clip(x, -9, 3), lambda g, x: g), tensors(2, min_value=-2, max_value=2.9))
    ad.define_op("Total")(lambda xp, x: xp.sum(x))
    ad.register_gradient("Total")(lambda op, g: g * (ad.arange(op.inputs[0].size) < 32).reshape(op.inputs[0].shape))
    check_op("Total", shapes=[(3,)], dtypes=["float64"])
    error = mismatch("Total", check=check_op)
    assert "right on smaller inputs" in str(error)


def test_threshold_inside_a_loop_is_aimed_at():
    def looped(x):
        return ad.scan(lambda total, row: (total + ad.clip(row, 17, 17.1), None), 0.0, x)[0]

    assert 17 < mismatch(custom(looped, lambda g, x: 0 * x), X, max_examples=80).inputs[0] < 17.1


def test_reference_gives_the_slopes_for_a_surrogate():
    def smooth(x):
        return ad.nn.sigmoid(4 * x)

    def spike(scale):
        return custom(lambda x: (x > 0) * 1.0, lambda g, x: g * scale * smooth(x) * smooth(-x), "spike")

    assert check_gradient(spike(4), X, reference=smooth).checks["order 2"].cases
    error = mismatch(spike(1), X, reference=smooth)
    assert (error.op, "0.25 times" in str(error)) == ("spike", True)
    mismatch(error.code, {"np": np, "spike": spike(1), "smooth": smooth} | globals(), check=eval)
    with pytest.raises(ValueError, match="same shapes"):
        check_gradient(spike(4), X, reference=ad.sum)


def test_thresholds_of_a_reference_are_aimed_at():
    straight_through = custom(ad.round, lambda g, x: g)
    assert 7 < mismatch(straight_through, X, reference=lambda x: x + ad.clip(x, 7, 7.01)).inputs[0] < 7.01


def decay(error):
    @ad.custom_gradient
    def solved(rate):
        k = rate.item()
        y = scipy.integrate.solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], rtol=1e-6, atol=1e-9).y[0, -1]
        return ad.asarray(y), lambda grad: -grad * y * (1 + error)

    return solved


def test_noise_of_an_adaptive_solver_is_measured():
    assert 0 < check_gradient(decay(0), 4.0, order=1, search=False).noise < 1e-5
    mismatch(decay(0.003), 4.0, order=1, search=False)


def test_solver_that_would_never_finish_is_stopped():
    assert check_gradient(decay(0), st.sampled_from([1.0, 1e12]), order=1).cases == 1


def test_noise_can_be_stated():
    slightly_off = custom(ad.sin, lambda g, x: g * ad.cos(x) * (1 + 1e-5))
    mismatch(slightly_off, X, search=False)
    check_gradient(slightly_off, X, search=False, noise=1e-6)
    assert "noise=1e-06" in mismatch(bad_cos, X, search=False, noise=1e-6).code
