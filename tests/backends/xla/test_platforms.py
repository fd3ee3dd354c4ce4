"""Kernels are chosen by the platform that a program is lowered for. A CPU can run those of the others."""

import re

import jax
import numpy as np
import pytest
import scipy.special

import autodiff as ad
from backends import registry
from backends.xla import compilation, executable
from tape.cache import GRAPH_CAPACITY, Cache
from tests import op_programs

RNG = np.random.default_rng(0)
LARGE = RNG.normal(size=(256, 256)).astype("float32")


def module(function, platforms, *inputs):
    return ad.export(ad.trace(function, *inputs), platforms, return_ok=True).mlir_module()


@pytest.fixture
def as_tpu(monkeypatch):
    """Programs are compiled for the CPU, with the kernels of a TPU."""
    monkeypatch.setattr(executable, "lowering_for", lambda platform: registry.lowering_for("tpu"))
    monkeypatch.setattr(compilation, "executables", Cache(GRAPH_CAPACITY))
    monkeypatch.setattr("backends.planner.programs", Cache(GRAPH_CAPACITY))


# A function, its inputs, and what only its formulation for a CPU holds.
CPU_ONLY = {
    "cumsum": (lambda x: ad.cumsum(x, 0), [np.ones((3000, 2), "float32")], "f64"),
    "cumprod's gradient": (ad.grad(lambda x: ad.cumprod(x).sum()), [np.linspace(0.9, 1.1, 50)], "stablehlo.while"),
    "conv": (ad.nn.conv, [LARGE.reshape(4, 128, 128, 1), LARGE[:3, :6].reshape(3, 3, 1, 2)], "stablehlo.slice"),
    "convolve": (ad.convolve, [LARGE[0], LARGE[1, :100]], "stablehlo.while"),
    "sin": (ad.sin, [LARGE], "f64"),
    "sum": (lambda x: ad.sum(x, 0), [LARGE], "stablehlo.slice"),
    "max": (lambda x: ad.max(x.reshape(-1, 4), 1), [LARGE], "stablehlo.slice"),
    "matmul": (ad.matmul, [LARGE, LARGE], "optimization_barrier"),
    "argsort": (ad.argsort, [LARGE[0]], "shift_left"),
    "inv": (ad.linalg.inv, [LARGE[:4, :9].reshape(4, 3, 3)], "4x3x6x"),
}


@pytest.mark.parametrize("name", CPU_ONLY)
def test_an_export_gives_each_platform_its_own_formulation(name):
    function, inputs, mark = CPU_ONLY[name]
    assert mark in module(function, "cpu", *inputs)
    assert mark not in module(function, "cuda", *inputs)
    with ad.execution("numpy"):
        expected = function(*map(ad.asarray, inputs)).numpy()
    with jax.enable_x64(True):
        actual, _ = ad.export(ad.trace(function, *inputs), return_ok=True).call(*inputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_host_ops_in_a_devices_program_follow_its_platform(monkeypatch):
    texts, compile_ = [], executable.compile_with
    monkeypatch.setattr(executable, "compile_with", lambda *args: texts.append(args[0].as_text()) or compile_(*args))
    monkeypatch.setattr(executable, "lowering_for", lambda platform: registry.lowering_for("gpu"))
    with ad.execution("xla"):
        y = ad.cumsum(np.ones((3001, 2)), 0) * ad.asarray(2.0, device="cpu:1")
    assert y[-1].tolist() == [6002, 6002]
    assert texts and not any("stablehlo.while" in text for text in texts)


def test_a_second_cpu_device_gets_the_formulations_of_a_cpu():
    assert "stablehlo.while" in module(lambda x: ad.cumsum(x.to_device("cpu:1"), 0), "cpu", np.ones((3000, 2)))


def test_unknown_sizes_export_for_every_platform():
    def f(x):
        return ad.grad(lambda x: ad.sum(ad.cumprod(x, 0) + ad.cumsum(x, 0) + ad.sort(x, 0)))(x)

    exported, x = ad.export(ad.trace(f, ad.TensorSpec((None, 2), "float32"))), LARGE[:5, :2]
    np.testing.assert_allclose(exported.call(x), f(x), rtol=1e-5)


JAX_OWN = dict.fromkeys(["Beta", "Gamma", "Lgamma", "LogBeta", "ReciprocalGamma"], jax.lax.lgamma)
JAX_OWN |= {"Erfinv": jax.lax.erf_inv, "Ndtri": jax.scipy.special.ndtri}


def asks_for_bits(function):
    with jax.enable_x64(True):
        text = jax.export.export(jax.jit(function), platforms=["tpu"])(np.ones(3)).mlir_module()
    return re.search(r"bitcast_convert.*f64", text)


@pytest.mark.parametrize("name", sorted(set(op_programs.DRAWN) - {"Eig"}))
def test_no_op_asks_a_tpu_for_the_bits_of_a_float64(name):
    if name in JAX_OWN and asks_for_bits(JAX_OWN[name]):
        pytest.xfail("this version of JAX uses the bits in its own function")
    if not ad.op_schema(name).kernels["xla"].host:
        dtypes = ["float64", *["complex128"] * (ad.op_schema(name).kind == "elementwise")]
        for subject in op_programs.subjects(name, dtypes[: 1 + ad.op_schema(name).complex]):
            text = module(subject.function, "tpu", *subject.inputs)
            assert not re.findall(r"(?:bitcast_convert|next_after).*f64", text)


EDGES = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -0.75, 2.0, -3.0, 7.5, 1e-200, -1e-200, 1e200, -1e200, np.inf, -np.inf])
ON_TPU = {
    "signbit": lambda xp, x, y: xp.signbit(x),
    "copysign": lambda xp, x, y: xp.copysign(x, y),
    "%": lambda xp, x, y: x % y,
    "//": lambda xp, x, y: x // y,
    "atanh": lambda xp, x, y: xp.arctanh(x),
    "sort": lambda xp, x, y: xp.argsort(x / y, stable=True),
    "nextafter": lambda xp, x, y: xp.nextafter(xp.where(x == 0, np.pi, x), y) - x,
    "gamma": lambda xp, x, y: (scipy.special if xp is np else ad.special).gamma(x),
}


@pytest.mark.parametrize("name", ON_TPU)
def test_a_tpus_formulations_give_numpys_values_and_signs(name, as_tpu):
    x, y = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    with np.errstate(all="ignore"):
        expected = ON_TPU[name](np, x, y)
    with ad.execution("xla"):
        actual = ON_TPU[name](ad, ad.asarray(x), ad.asarray(y)).numpy()
    np.testing.assert_allclose(actual, expected, rtol=1e-13)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_float64_reaches_python_from_a_tpu_as_pairs_of_float32(as_tpu):
    a, x = np.array([0.3, 1 / 3, 5.0]), np.array([np.pi, np.inf, 0.0])
    with ad.execution("xla"):
        np.testing.assert_allclose(ad.special.gammainc(a, x), scipy.special.gammainc(a, x), rtol=1e-13)
        np.testing.assert_allclose(ad.special.gammainc(a[0], x[0]), scipy.special.gammainc(a[0], x[0]), rtol=1e-13)
