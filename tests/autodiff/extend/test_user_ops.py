import collections
import itertools
import math
import time
import weakref

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import autodiff as ad

pytestmark = pytest.mark.usefixtures("registry")
X = np.array([0.5, -1.5, 2.0])
GAIN = 1.0


@pytest.fixture
def softsign():
    @ad.define_op("Softsign", elementwise=True)
    def softsign(xp, x):
        return x / (1 + xp.abs(x))

    @ad.register_gradient("Softsign")
    def softsign_gradient(op, grad):
        return grad / (1 + ad.abs(op.inputs[0])) ** 2

    return softsign


def test_six_lines_give_every_transform(backend, softsign):
    slope, curvature = (1 + abs(X)) ** -2, -2 * np.sign(X) * (1 + abs(X)) ** -3
    assert_allclose(ad.jit(ad.vmap(ad.grad(softsign)))(X), slope)
    assert_allclose(ad.jvp(softsign, (X,), (X,))[1], slope * X)
    assert_allclose(ad.hessian(lambda x: ad.sum(softsign(x)))(X), np.diag(curvature))
    assert softsign(X.astype("float16")).dtype == ad.float16


def test_a_users_op_and_rule_fuse_into_one_program(softsign):
    with ad.execution("xla"):
        before = ad.counters()
        ad.value_and_grad(lambda x: ad.sum(softsign(ad.sin(x))))(X)
        assert ad.counters().xla_runs == before.xla_runs + 1


def test_a_host_op_takes_attrs_and_has_higher_derivatives(backend, bessel):
    assert_allclose(ad.vmap(ad.grad(ad.grad(lambda x: bessel(x, order=1))))(X), scipy.special.jvp(1, X, 2))


@pytest.mark.parametrize("together", [False, True])
def test_several_inputs_and_outputs_with_inferred_shapes(backend, together):
    @ad.define_op("DotAndOuter")
    def both(xp, x, y):
        return x @ y, x[:, None] * y

    def rule(op, dot, outer):
        x, y = op.inputs
        return dot * y + outer @ y, dot * x + x @ outer

    ad.register_gradient("DotAndOuter")((lambda op, grads: rule(op, *grads)) if together else rule)
    assert_allclose(ad.grad(lambda x: both(x, X)[0])(X), X)
    assert_allclose(ad.jacobian(lambda x: both(x, X)[1], mode="forward")(X), np.eye(3)[:, None] * X[:, None])
    assert_allclose(ad.vmap(both, (0, None))(np.eye(3), X)[0], X)


def test_running_a_cell_again_replaces_the_kernel_everywhere(backend):
    op = ad.define_op("Scale", elementwise=True)(lambda xp, x: 2 * x)
    f = ad.jit(lambda x: op(x))
    pending, _ = op(X), f(X)
    ad.define_op("Scale", elementwise=True)(lambda xp, x: 3 * x)
    assert_allclose([pending, op(X), f(X)], [2 * X, 3 * X, 3 * X])


def test_a_kernel_uses_the_global_as_it_was_when_called(backend, monkeypatch):
    op = ad.define_op("Gain", elementwise=True)(lambda xp, x: GAIN * x)
    first = op(X)
    monkeypatch.setitem(globals(), "GAIN", 4.0)
    assert_allclose([op(X), first], [4 * X, X])


def test_a_rule_sees_real_values_on_every_call(backend, softsign):
    seen = []
    ad.register_gradient("Softsign")(lambda op, grad: seen.append((op.inputs[0].item(), grad.item())) or grad)
    for x in (1.0, 2.0, 3.0):
        ad.grad(lambda x: 5 * softsign(x))(x)
    assert seen == [(1, 5), (2, 5), (3, 5)]


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (lambda op, grad: (grad, grad), "2 values for 1 input"),
        (lambda op, grad: None, "returned nothing"),
        (lambda op, grad: grad[:2], r"shape \(2,\) for input 0"),
        (lambda op, grad: ad.sum(grad), r"shape \(\) for input 0"),
        (lambda op, grad: grad > 0, "dtype bool for input 0"),
        (lambda op, grad: grad * 1j, "dtype complex128 for input 0"),
        (lambda op, grad: "grad", "str for input 0"),
    ],
)
def test_a_wrong_result_names_the_op_the_input_and_the_rules_line(softsign, rule, text):
    ad.register_gradient("Softsign")(rule)
    with pytest.raises(ad.GradientError, match=rf"Softsign .*test_user_ops\.py:{rule.__code__.co_firstlineno}.*{text}"):
        ad.elementwise_grad(softsign)(X)


def test_an_op_with_no_rule_shows_the_code_to_write_but_only_if_it_matters():
    op = ad.define_op("Mystery")(lambda xp, x: x * 2)
    for derivative in (ad.elementwise_grad(op), lambda x: ad.jvp(op, (x,), (x,))):
        with pytest.raises(ad.GradientError, match=r'@ad\.register_gradient\("Mystery"\)'):
            derivative(X)
    assert_allclose(ad.jvp(lambda x: [op(x), x * 3][1], (X,), (X,))[1], 3 * X)


@pytest.mark.parametrize(
    "rule",
    [
        lambda op, grad: ad.clip(grad, -1, 1),
        lambda op, grad: ad.where(grad > 0, grad, 0),
        lambda op, grad: grad + 1,
        lambda op, grad: op.inputs[0],
        lambda op, grad: grad.numpy() * 2,
    ],
)
def test_forward_mode_refuses_a_rule_that_is_not_linear(softsign, rule):
    ad.register_gradient("Softsign")(rule)
    with pytest.raises(ad.GradientError, match="linear in `grad`"):
        ad.jvp(softsign, (X,), (X,))
    assert ad.jacobian(lambda x: ad.concat([softsign(x)] * 2))(X).shape == (6, 3)  # "auto" turns to reverse


def test_an_error_in_a_host_kernel_names_its_line_and_spoils_only_its_dependents(backend):
    log = ad.define_op("Log_", host=True)(lambda xp, x: np.array([math.log(value) for value in x]))
    bad, good = log(X), ad.exp(X)
    assert_allclose(good, np.exp(X))
    with pytest.raises(ValueError, match=r"test_user_ops\.py"):
        bad.numpy()


def test_a_kernel_that_xla_cannot_compile_is_told_about_host():
    op = ad.define_op("Branchy")(lambda xp, x: x if x[0] > 0 else -x)
    with ad.execution("xla"), pytest.raises(TypeError, match="host=True"):
        op(X).numpy()
    with ad.execution("auto"):
        assert_allclose(ad.jit(op)(X), X)


@pytest.mark.parametrize("name", ["kernel", "self", "count", "length", "index"])
def test_an_attr_may_have_a_name_that_the_library_uses(backend, name):
    op = ad.define_op("Named")(lambda xp, x, **attrs: x * len(attrs[name]))
    assert_allclose(op(X, **{name: "two"}), 3 * X)


def test_built_in_names_and_array_attrs_are_refused():
    with pytest.raises(ValueError, match="built-in"):
        ad.define_op("Tanh")
    with pytest.raises(TypeError, match="positional inputs"):
        ad.define_op("Shift")(lambda xp, x, *, by: x + by)(X, by=X)


@ad.custom_gradient
def exponential(x):
    y = ad.exp(x)
    return y, lambda grad: grad * y


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: ad.grad(ad.grad(f)),
        ad.hessian,
        lambda f: ad.grad(ad.grad(ad.jit(f))),
        lambda f: ad.grad(ad.grad(ad.checkpoint(f))),
        lambda f: lambda x: ad.jvp(ad.grad(f), (x,), (1.0,))[1],
        lambda f: ad.grad(lambda x: ad.vmap(f)(x[None])[0]),
    ],
)
def test_a_custom_gradient_composes(backend, transform):
    assert_allclose(transform(exponential)(1.0), math.e)


def test_a_custom_gradient_compiles_once_though_its_closure_is_new_each_time():
    with ad.execution("xla"):
        ad.grad(exponential)(1.0)
        before = ad.counters().compilations
        assert_allclose(ad.grad(exponential)(2.0), math.exp(2))
    assert ad.counters().compilations == before


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_closed_over_variables_get_the_bodys_gradient_or_the_rules(wrap):
    w, x = ad.Variable(X), ad.Variable(np.ones(3))
    through_body = ad.custom_gradient(lambda x: (x * w * w, lambda grad: 7 * grad))
    by_rule = ad.custom_gradient(lambda x: (x * w, lambda grad, variables: (7 * grad, [9 * grad] * len(variables))))
    for f, expected in [(through_body, 2 * X), (by_rule, [9] * 3)]:
        with ad.GradientTape() as tape:
            y = wrap(f)(x)
        assert_allclose(tape.gradient(y, [x, w]), [[7] * 3, expected])


def test_a_custom_gradient_takes_nested_arguments_and_results():
    @ad.custom_gradient
    def f(pair, scale):
        return (pair["a"] * scale, pair["b"]), lambda g, h: ({"a": 10 * g, "b": 20 * h}, None)

    assert ad.grad(lambda p: sum(f(p, 3.0)))({"a": 1.0, "b": 1.0}) == {"a": 10, "b": 20}


def test_an_override_holds_for_ops_recorded_in_its_block_only(backend):
    x = ad.Variable(X)
    rounded = ad.jit(ad.round)
    rounded(X)
    with ad.GradientTape() as tape:
        with ad.override_gradient("Round", lambda op, grad: grad):
            inside = ad.round(x) + 10 * rounded(x) + 100 * ad.vmap(ad.round)(x)
        total = inside + 1000 * ad.round(x)
    assert_allclose(tape.gradient(total, x), [111] * 3)


def test_a_host_kernel_may_itself_use_the_library():
    slope = ad.define_op("Slope", host=True)(lambda xp, x: ad.elementwise_grad(ad.sin)(x).numpy())
    assert_allclose(slope(ad.asarray(X) * 2) + 1, np.cos(2 * X) + 1)


def test_a_custom_gradient_holds_for_an_argument_passed_by_name():
    f = ad.custom_gradient(lambda x, option=2: (option * x, lambda grad: 10 * grad))
    assert ad.grad(lambda x: f(x=x, option=np.array(3.0)))(2.0) == 10


@pytest.mark.parametrize("host", [False, True])
def test_a_kernel_sees_its_state_as_it_was_when_called(backend, host):
    gain, table = 2.0, {"shift": 1.0}
    op = ad.define_op("Affine", elementwise=True, host=host)(lambda xp, x: gain * x + table["shift"])
    results = [op(X)]
    gain = 3.0
    results.append(op(X))
    table["shift"] = 5.0
    assert_allclose([*results, op(X)], [2 * X + 1, 3 * X + 1, 3 * X + 5])


def test_a_kernel_that_counts_its_calls_stays_lazy():
    calls = []
    op = ad.define_op("Counted", host=True)(lambda xp, x: calls.append(1) or x)
    op(X).numpy()
    calls.clear()
    op(X)
    assert (op(X + 1).tolist(), calls) == ((X + 1).tolist(), [1])


def test_a_dtype_that_depends_on_values_is_refused():
    with pytest.raises(TypeError, match="complex"):
        ad.define_op("Root_", elementwise=True, host=True)(lambda xp, x: np.emath.sqrt(x))(X).numpy()


def test_a_custom_gradients_body_may_use_numpy_for_first_derivatives_only():
    @ad.custom_gradient
    def sine(x):
        slope = math.cos(x)
        return np.sin(np.asarray(x)), lambda grad: grad * slope

    assert_allclose([ad.grad(sine)(1.0), ad.jacobian(sine)(1.0), ad.jvp(sine, (1.0,), (1.0,))[1]], [math.cos(1)] * 3)
    for second in (ad.grad(ad.grad(sine)), ad.hessian(sine)):
        with pytest.raises(ad.GradientError, match="no second derivative"):
            second(1.0)
    w = ad.Variable(2.0)
    with ad.GradientTape(), pytest.raises(ad.GradientError, match="would lose"):
        ad.custom_gradient(lambda x: (np.asarray(x * w), lambda grad: grad))(X)


def pipeline(xp, x):
    return x if xp is np else x * 1


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_kernel_sees_whatever_state_it_can_reach_as_it_was_when_called(backend, host, wrap):
    class Settings:
        gain = 1.0

    settings, table, offset = Settings(), collections.UserDict(shift=0.0), np.zeros(3)

    def shifted(x):
        return x + table["shift"] + offset

    op = wrap(ad.define_op("Affine", host=host)(lambda xp, x: shifted(x) * settings.gain))
    results = [op(X)]
    for change in (lambda: setattr(settings, "gain", 2.0), lambda: table.update(shift=1.0), lambda: offset.fill(3)):
        change()
        results.append(op(X))
    assert_allclose(results, [X, 2 * X, 2 * (X + 1), 2 * (X + 4)])


@pytest.mark.parametrize("host", [False, True])
def test_a_kernel_sees_a_variable_as_it_was_when_called(backend, host):
    w = ad.Variable(1.0)
    op = ad.define_op("Weighted", host=host)(lambda xp, x: x * w.numpy())
    first = op(X)
    w.assign(2.0).block_until_ready()
    assert_allclose([op(X), first], [2 * X, X])


@pytest.mark.parametrize("source", [np.random.default_rng(0).random, itertools.count().__next__, time.perf_counter])
@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_kernel_with_state_of_its_own_runs_on_every_call(backend, source, wrap):
    op = wrap(ad.define_op("Noisy")(lambda xp, x: x + source()))
    assert len({op(X)[0].item() for _ in range(5)}) == 5


def test_a_kernel_that_uses_only_code_and_constants_waits_for_its_neighbours(bessel):
    op = ad.define_op("Turned")(lambda xp, x: pipeline(xp, x) * np.pi * GAIN + math.sqrt(2))
    before = ad.counters()
    y = op(bessel(op(X), order=1))
    assert ad.counters() == before and y.shape == X.shape


def batch_op(batch):
    op = ad.define_op("Batch")(lambda xp, w: xp.sum(batch * w))
    ad.register_gradient("Batch")(lambda op, grad: grad * batch.sum())
    return op


@pytest.mark.parametrize("make", [batch_op, lambda batch: ad.from_jax(lambda w: (batch * w).sum())])
@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_the_closures_of_earlier_batches_are_freed(make, wrap):
    batches = []
    for step in range(8):
        batches.append(weakref.ref(batch := np.full(2_200_000, float(step))))
        assert wrap(ad.grad(make(batch)))(1.0) == step * batch.size
    assert [batch() is None for batch in batches[:4]] == [True] * 4


def test_a_graph_keeps_its_kernel_however_often_the_op_is_defined_again():
    graph = ad.trace(batch_op(np.ones(2_200_000)), 1.0)
    for _ in range(3):
        batch_op(np.zeros(2_200_000))
    assert graph(2.0) == 4_400_000


def test_a_declared_result_type_replaces_the_guess_and_hessians_fall_back_to_reverse_mode(registry):
    import scipy.linalg

    calls = []

    @ad.define_op("Sqrtm", host=True, returns=lambda a: a)
    def root(xp, a):
        calls.append(a.shape)
        return scipy.linalg.sqrtm(a)

    @ad.register_gradient("Sqrtm")
    def rule(op, grad):
        (a,), n = op.inputs, len(grad)
        return root(ad.concat([ad.concat([a.T, grad], 1), ad.concat([0 * a, a.T], 1)]))[:n, n:]

    a = np.array([[2.0, 0.3, 0], [0.1, 1, 0.2], [0, 0.4, 3]])
    assert root(a).numpy().dtype == np.float64 and calls == [(3, 3)]
    expected = ad.hessian(lambda a: ad.sum(ad.linalg.sqrtm(a) ** 3))(a).numpy()
    np.testing.assert_allclose(ad.hessian(lambda a: ad.sum(root(a) ** 3))(a), expected, atol=1e-9)
    np.testing.assert_allclose(ad.hvp(lambda a: ad.sum(root(a) ** 3))(a, a), np.tensordot(expected, a), atol=1e-9)
    with pytest.raises(TypeError, match="declares float64"):
        root(-a).numpy()
    with pytest.raises(TypeError, match="TensorSpec"):
        ad.define_op("Undeclared", returns=lambda a: a.shape)(lambda xp, a: a)(a)
