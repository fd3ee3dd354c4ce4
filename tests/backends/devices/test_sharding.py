"""Groups of devices. The CPU devices that conftest.py asks for stand in for GPUs."""

import pickle

import jax
import numpy as np
import pytest

import autodiff as ad
from backends.xla import compilation
from tests.probes import counting

FOUR = ["cpu", "cpu:1", "cpu:2", "cpu:3"]
RNG = np.random.default_rng(0)
X, LABELS, W = RNG.normal(size=(16, 5)), RNG.integers(0, 3, 16), RNG.normal(size=(5, 3))


def loss_of(w, b, x, labels):
    logits = ad.tanh(x - ad.mean(x, axis=0)) @ w + b
    return ad.mean(ad.nn.sparse_softmax_cross_entropy(logits, labels)) + 0.01 * ad.sum(w * w)


def train(place, steps=4, hold=lambda w: w):
    w, b = ad.Variable(hold(W)), ad.Variable(np.zeros(3))
    optimiser, losses = ad.optim.Adam([w, b], 0.1), []
    for step in range(steps):
        x, labels = place((X + step, LABELS))
        with ad.GradientTape() as tape:
            loss = loss_of(w, b, x, labels)
        optimiser.step(tape.gradient(loss, [w, b]))
        losses.append(loss.item())
    return w, b, losses


@pytest.mark.parametrize("mode", ["auto", "numpy", "xla"])
def test_the_same_loop_trains_data_parallel(mode):
    expected = train(lambda batch: batch)
    with ad.execution(mode):
        actual = train(lambda batch: ad.shard(batch, FOUR))
        with counting() as added:
            train(lambda batch: ad.shard(batch, FOUR), steps=40)
    assert added.compilations == 0 or mode == "auto"
    assert actual[0].device == "cpu"
    for a, b in zip(actual, expected):
        np.testing.assert_allclose(a, b, rtol=1e-11)


def test_variables_can_stay_on_the_group():
    w, _, _ = train(lambda batch: ad.shard(batch, FOUR), 2, lambda w: ad.shard(w, FOUR, axis=None))
    assert w.device == "cpu:0+cpu:1+cpu:2+cpu:3"
    np.testing.assert_allclose(w, train(lambda batch: batch, 2)[0], rtol=1e-11)


def test_each_device_holds_and_computes_its_own_part(backend):
    x = ad.shard(X.T, FOUR, axis=-1).block_until_ready()
    parts = x._value.data.addressable_shards
    assert [part.device.id for part in parts] == [0, 1, 2, 3]
    np.testing.assert_array_equal(np.hstack([part.data for part in parts]), X.T)
    assert ad.shard_shapes(x) == dict.fromkeys(x.device.split("+"), (5, 4))
    assert set(ad.shard_shapes(ad.shard(x, x.device, None)).values()) == {(5, 16)}
    assert backend == "numpy" or set(ad.shard_shapes(W.T @ ad.exp(x)).values()) == {(3, 4)}


def test_a_step_is_one_program_for_all_devices_from_the_first(monkeypatch):
    compiled, compile_ = [], compilation._compiled
    monkeypatch.setattr(compilation, "_compiled", lambda *args: compiled.append(compile_(*args)) or compiled[-1])
    with ad.execution("auto"), counting() as added:
        gradient = ad.grad(lambda w, x: ad.sum(ad.sin(x @ w)))(W, ad.shard(X[:12], FOUR))
    (text,) = [executable.compiled.as_text() for executable in compiled]
    assert (added.xla_runs, added.numpy_runs) == (1, 0)
    assert "all-reduce" in text and "f64[3,5]" in text and "f64[12," not in text
    np.testing.assert_allclose(gradient, X[:12].T @ np.cos(X[:12] @ W))


@pytest.mark.parametrize("rows", [0, 2, 7])
def test_a_batch_need_not_divide_evenly(rows):
    x = ad.shard(X[:rows], FOUR)
    dw, dx = ad.grad(lambda w, x: ad.sum(ad.sin(x @ w)), (0, 1))(W, x)
    np.testing.assert_allclose(dw, X[:rows].T @ np.cos(X[:rows] @ W))
    np.testing.assert_allclose(dx, np.cos(X[:rows] @ W) @ W.T)
    np.testing.assert_array_equal(x, X[:rows])


def test_transforms_go_through_shard():
    def results(place):
        f = lambda x: ad.sum(ad.cumsum(place(x) ** 3, axis=0))
        return [ad.jit(ad.grad(f))(X), ad.hvp(f)(X, X), ad.vmap(f)(np.stack([X, 2 * X])), ad.jvp(f, (X,), (X,))[1]]

    for a, b in zip(results(lambda x: ad.shard(x, FOUR[:2])), results(lambda x: x)):
        np.testing.assert_allclose(a, b)


def test_a_group_is_a_device_like_any_other(capsys):
    x = ad.shard([1.0, 2.0, 3.0, 4.0], jax.devices()[2:4])
    assert x.device == ad.zeros_like(x).device == pickle.loads(pickle.dumps(x)).device == "cpu:2+cpu:3"
    assert ad.ones_like(x).tolist() == [1] * 4 and np.from_dlpack(x).tolist() == [1, 2, 3, 4]
    ad.debug_print("{}", x)
    assert ad.shard(x, FOUR).to_device("cpu:1").tolist() == [1, 2, 3, 4]
    assert capsys.readouterr().out == "[1. 2. 3. 4.]\n"
    assert ad.shard(ad.shard(X[:2], x.device).block_until_ready(), FOUR).tolist() == X[:2].tolist()
    assert ad.shard(x, ["cpu:1"]).device == "cpu:1"
    with pytest.raises(ValueError, match="to_device"):
        x + ad.shard(x, FOUR)


def test_a_failed_check_spoils_only_its_dependants():
    x = ad.shard(X, FOUR)
    bad, good = x[ad.shard(np.array([0, 1, 2, 16]), FOUR)].to_device("cpu") + 1, x + 1
    np.testing.assert_array_equal(good, X + 1)
    with pytest.raises(IndexError):
        bad.numpy()


@pytest.mark.parametrize(
    ("devices", "axis", "message"),
    [([], 0, "distinct"), (["cpu", "cpu:0"], 0, "distinct"), (["cpu", "cpu:99"], 0, "no device"), (FOUR, 2, "axis 2")],
)
def test_bad_devices_and_axes_are_refused(devices, axis, message):
    with pytest.raises(ValueError, match=message):
        ad.shard(X, devices, axis)
