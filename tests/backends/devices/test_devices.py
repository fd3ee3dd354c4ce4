"""Devices. The extra CPU devices that conftest.py asks for stand in for GPUs."""

import jax
import numpy as np
import pytest

import autodiff as ad
from tests.probes import counting


def residence(x):
    (device,) = x.block_until_ready()._value.data.devices()
    return f"{device.platform}:{device.id}"


def test_the_default_device_is_the_cpu():
    assert ad.devices()[:4] == ["cpu", "cpu:1", "cpu:2", "cpu:3"]
    assert ad.ones(2).device == ad.asarray([1.0], device="cpu:0").device == "cpu"


def test_an_unknown_device_is_refused_with_the_list_of_known_ones():
    for attempt in (lambda: ad.ones(2).to_device("cpu:99"), lambda: ad.ones(2, device="abacus")):
        with pytest.raises(ValueError, match="cpu:1"):
            attempt()


def test_a_device_block_places_new_tensors_and_ends():
    outside = ad.ones(2)
    with ad.device("cpu:2"):
        made = [ad.asarray([1.0]), ad.zeros(2), ad.arange(3), ad.eye(2), ad.Variable(1.0), ad.full(2, 3.0)]
        made += [ad.linspace(0, 1, 3), ad.random.default_rng(0).normal(size=2)]
        assert (ad.ones(2, device="cpu:1").device, (outside + 1).device) == ("cpu:1", "cpu")
    assert {x.device for x in made} == set(map(residence, made)) == {"cpu:2"}
    assert ad.ones(2).device == "cpu"


def test_results_stay_on_their_operands_device_in_full_precision(backend):
    x = ad.asarray([1 + 1e-12, 2.0], device="cpu:1")
    y = x * 2 + np.ones(2) - ad.ones(2)
    y[1] = 7
    assert y.device == residence(y) == "cpu:1"
    assert y.to_device("cpu").tolist() == y.tolist() == [2 + 2e-12, 7]


def test_mixing_two_devices_says_how_to_move_one():
    with pytest.raises(ValueError, match="to_device"):
        ad.ones(2, device="cpu:1") + ad.ones(2, device="cpu:2")


def test_each_gradient_comes_back_to_its_sources_device(backend):
    a, b, c = (ad.Variable([1.0, 2.0], device=device) for device in ("cpu:1", "cpu:2", "cpu"))
    with ad.GradientTape() as tape:
        loss = ad.sum((a * a * c).to_device("cpu:2") * b)
    gradients = tape.gradient(loss, [a, b, c])
    assert [g.device for g in gradients] == ["cpu:1", "cpu:2", "cpu"]
    assert list(map(residence, gradients[:2])) == ["cpu:1", "cpu:2"]
    assert [g.tolist() for g in gradients] == [[2, 16], [1, 8], [1, 8]]


def test_one_cut_can_hold_unrelated_work_on_several_devices(backend):
    xs = [ad.asarray([1.0, 2.0], device=device) for device in ad.devices()[:3]]
    for _ in range(2):
        xs = [x * 2 for x in xs]
    assert [x.tolist() for x in xs] == [[4, 8]] * 3
    assert list(map(residence, xs[1:])) == ["cpu:1", "cpu:2"]


def test_a_late_error_on_a_device_spoils_only_its_dependants(backend):
    x = ad.asarray([1.0, 2.0], device="cpu:1")
    bad, good = x[ad.asarray([2], device="cpu:1")], x + 1
    assert good.tolist() == [2, 3]
    with pytest.raises(IndexError):
        bad.numpy()


def test_cold_code_on_a_device_pays_no_compilation_per_op():
    compiled = []

    def listener(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        with ad.execution("auto"), ad.device("cpu:3"), counting() as added:
            for size in range(20, 40):
                x = ad.linspace(0, 1, size)
                assert ad.max(ad.exp(x)).item() > 1
                assert residence(ad.grad(lambda x: ad.sum(ad.tanh(x) * x[::-1]))(x)) == "cpu:3"
        assert (added.compilations, compiled) == (0, [])
        jax.jit(lambda x: x + 1)(1.0)
        assert compiled  # the listener does hear compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_hot_code_on_a_device_is_promoted_there():
    gradient, x = ad.grad(lambda x: ad.sum(ad.tanh(x) * x)), ad.asarray(np.ones(30_011), device="cpu:1")
    with ad.execution("auto"):
        for _ in range(200):
            gradient(x).block_until_ready()
        with counting() as added:
            assert residence(gradient(x)) == "cpu:1"
    assert (added.xla_runs, added.numpy_runs) == (1, 0)
