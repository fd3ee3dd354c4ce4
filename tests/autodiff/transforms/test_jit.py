from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

X = np.array([0.5, 1.5, 2.5])
SCALE = 2.0


def test_python_runs_once_per_signature(backend):
    runs = []
    f = ad.jit(lambda x, k: runs.append(1) or x * k)
    for x, k in [(X, 2.0), (X + 1, 3.0), (X[:2], 4.0), (X, 5.0)]:
        assert_allclose(f(x, k), x * k)
    assert len(runs) == 2


def test_python_numbers_keep_the_dtype_that_they_would_without_jit():
    assert ad.jit(lambda x, k: x * (k / 2 + 1))(X.astype("float32"), 3).dtype == ad.float32


def test_static_arguments_and_strings_reach_the_function_as_they_are():
    f = ad.jit(lambda x, n, how: {"sum": ad.sum, "max": ad.max}[how](x[:n]), static_argnums=1)
    assert [f(X, 2, "sum").item(), f(X, 3, "sum").item(), f(X, 2, "max").item()] == [2, 4.5, 1.5]


def test_a_whole_optimiser_step_matches_the_eager_one(backend):
    def train(wrap):
        w = ad.Variable(X)
        optimiser = ad.optim.Adam([w], 0.1)

        @wrap
        def step(target):
            with ad.GradientTape() as tape:
                loss = ad.sum((w - target) ** 2)
            optimiser.step(tape.gradient(loss, [w]))
            return loss

        for index in range(4):
            optimiser.learning_rate = 0.1 / (index + 1)
            step(X * index)
            w[0] = 1.0
        return w

    assert_allclose(train(ad.jit), train(lambda f: f))


def test_dropout_draws_a_new_mask_on_each_call():
    rng = ad.random.default_rng(0)
    f = ad.jit(lambda x: ad.nn.dropout(x, 0.5, rng))
    assert f(np.ones(64)).tolist() != f(np.ones(64)).tolist()


def test_a_rebound_global_is_seen_and_compiles_nothing(monkeypatch):
    f = ad.jit(lambda x: x * SCALE * 7)
    with ad.execution("xla"):
        f(X)
        before = ad.counters().compilations
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        assert_allclose(f(X), 21 * X)
    assert ad.counters().compilations == before


def test_changes_to_cells_attributes_containers_arrays_and_tensors_are_seen():
    cell, config, table, array, tensor = 1, SimpleNamespace(gain=1), {"k": ad.ones(3)}, np.ones(3), ad.ones(3)

    def helper(x):
        return x * config.gain * table["k"]

    f = ad.jit(lambda x: helper(x) * cell * array * tensor)
    totals = [f(1.0)[0].item()]
    cell = 2
    totals.append(f(1.0)[0].item())
    for change in (
        lambda: setattr(config, "gain", 3),
        lambda: table.update(k=ad.full(3, 5.0)),
        lambda: array.fill(7),
        lambda: tensor.__imul__(11),
    ):
        change()
        totals.append(f(1.0)[0].item())
    assert totals == [1, 2, 6, 30, 210, 2310]


def test_a_rule_registered_later_takes_effect(registry):
    f = ad.jit(ad.grad(ad.sin))
    f(0.0)
    ad.register_gradient("Sin")(lambda op, grad: 5 * grad)
    assert f(0.0).item() == 5


def test_a_tape_sees_through_jit_to_the_variables_inside(backend):
    w = ad.Variable(X)
    f = ad.jit(lambda x: ad.sum(w * w * x))
    f(X)
    with ad.GradientTape() as tape:
        y = f(X)
    assert_allclose(tape.gradient(y, w), 2 * X * X)


def test_arguments_and_buffers_made_inside_do_not_carry_updates_over():
    @ad.jit
    def f(x):
        buffer = ad.asarray(np.zeros(3))
        buffer[0] += x[0]
        x += 1
        return buffer

    x = ad.asarray(X)
    assert f(x).tolist() == f(x).tolist() == [0.5, 0, 0]
    assert_allclose(x, X)


def test_an_error_that_needs_values_names_its_line(backend):
    f = ad.jit(lambda x, i: x[i])
    assert f(X, 1).item() == 1.5
    with pytest.raises(IndexError, match=r"index 3 .*test_jit\.py"):
        f(X, 3).item()


def test_reads_name_the_line_and_the_way_out():
    with pytest.raises(ad.TraceError, match=r"test_jit\.py:\d+.*ad\.cond.*static_argnums"):
        ad.jit(lambda x: x if x > 0 else -x)(1.0)
    w = ad.Variable(1.0)
    with pytest.raises(ad.TraceError, match="Variables afresh"):
        ad.jit(lambda x: x * w.item())(1.0)


def test_placeholders_and_variables_cannot_escape():
    kept = []
    ad.jit(lambda x: kept.append(x * 2))(X)
    with pytest.raises(ad.TraceError, match="escaped"):
        kept[0] + 1
    with pytest.raises(ad.TraceError, match="before the first call"):
        ad.jit(lambda x: kept.append(ad.Variable(X)))(X)


def test_a_static_parameter_is_static_by_position_and_by_name():
    for decorator in (ad.jit(static_argnames="n"), ad.jit(static_argnums=1)):
        f = decorator(lambda x, n: ad.sum(x[:n]))
        assert [f(X, 1).item(), f(X, n=2).item(), f(X, n=3).item()] == [0.5, 2, 4.5]


def test_slots_lazy_attributes_and_a_rules_globals_are_guarded(registry, monkeypatch):
    class Config:
        __slots__ = ("gain", "lazy")

    config = Config()
    config.gain, config.lazy = 1.0, None
    op = ad.define_op("Same")(lambda xp, x: x)
    ad.register_gradient("Same")(lambda op, grad: grad * SCALE)

    def f(x):
        config.lazy = config.lazy or 1.0
        return op(x) * config.gain * config.lazy

    slope = ad.jit(ad.grad(f))
    slopes = [slope(1.0).item()]
    for owner, name, value in [(config, "gain", 3.0), (config, "lazy", 5.0), (globals(), "SCALE", 7.0)]:
        (monkeypatch.setitem if isinstance(owner, dict) else setattr)(owner, name, value)
        slopes.append(slope(1.0).item())
    assert slopes == [2, 6, 30, 105]


def test_a_captured_tangent_or_cotangent_is_read_again():
    c = ad.Variable(1.0)
    f = ad.jit(lambda x: (ad.jvp(ad.exp, (x,), (c,))[1], ad.vjp(ad.exp, x)[1](c)[0]))
    f(0.0)
    c.assign(2.0)
    assert f(0.0) == (2, 2)


def test_an_unseeded_generator_inside_jit_is_refused():
    with pytest.raises(ad.TraceError, match="same numbers"):
        ad.jit(lambda: ad.random.default_rng().normal())()
