"""Every op, every workload and a training step compile for a GPU, and give NumPy's results. See conftest.py."""

import re

import numpy as np
import pytest

import autodiff as ad
from benchmarks.contenders import WORKLOADS
from benchmarks.timing import Measurement, disagreement
from notebooks import digits_demo
from tests import op_programs
from tests.probes import counting

QUICK = {
    "ArgSort", "Cholesky", "Conv", "Cumsum", "Eig", "Igamma", "LinearRecurrence", "Scan", "Scatter", "SlidingDots",
    "Solve", "tiny", "mlp_small", "pendulum", "mixture", "convnet", "gpt",
}  # fmt: skip


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in names]


@pytest.mark.quick
def test_every_registered_op_is_tried():
    assert set(op_programs.NAMES) == {name for name in ad.list_ops() if not ad.op_schema(name).user_defined}


@pytest.mark.parametrize("name", marked(op_programs.NAMES))
def test_an_op_and_its_gradient(name, gpu):
    subjects = op_programs.subjects(name)
    for subject in subjects:
        with ad.execution("numpy"):
            parts = op_programs.with_gradient(subject)
            expected = op_programs.results_on("cpu", parts)
        with ad.execution("xla"), counting() as added:
            actual = op_programs.results_on(gpu.name, parts)
        op_programs.assert_close(actual, expected, subject.inputs)
        assert added.numpy_runs == 0
    assert subjects and gpu.programs


@pytest.mark.parametrize("name", marked(WORKLOADS))
def test_a_workload(name, gpu):
    loss, params, batches = WORKLOADS[name](ad)

    def answer(device):
        placed = lambda xs: [ad.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in xs]
        value, gradients = ad.value_and_grad(loss)(placed(params), *placed(batches[0]))
        assert value.device == device
        return Measurement(answers=[[x.numpy() for x in (value, *gradients)]])

    with ad.execution("numpy"):
        expected = answer("cpu")
    with ad.execution("xla"), counting() as added:
        actual = answer(gpu.name)
    assert disagreement(actual, expected) < 1
    assert gpu.programs and added.numpy_runs == 0


@pytest.mark.quick
def test_the_demo_is_promoted_to_the_gpu_and_learns(gpu, monkeypatch, capsys):
    monkeypatch.setattr(digits_demo, "STEPS", 500)
    with ad.execution("auto"), ad.device(gpu.name):
        digits_demo.main()
    report = capsys.readouterr().out
    assert float(re.search(r"accuracy: ([\d.]+)%", report)[1]) >= 95
    assert int(re.search(r"(\d+) steps on XLA", report)[1]) > 400
    assert any("SparseSoftmaxCrossEntropy" in repr(graph) for graph in gpu.graphs)


@pytest.mark.quick
def test_a_training_step_with_labels_updates_in_place(gpu):
    rng = np.random.default_rng(0)
    start, x, labels = rng.normal(size=(512, 256)), rng.normal(size=(8, 512)), rng.integers(256, size=8)

    def train(device):
        w = ad.Variable(start, device=device)
        optimiser = ad.optim.Adam([w])
        for _ in range(4):
            with ad.GradientTape() as tape:
                loss = ad.mean(ad.nn.sparse_softmax_cross_entropy(x @ w / 20, ad.asarray(labels, device=device)))
            optimiser.step(tape.gradient(loss, [w]))
        return w.numpy()

    with ad.execution("numpy"):
        expected = train("cpu")
    with ad.execution("xla"):
        np.testing.assert_allclose(train(gpu.name), expected, rtol=1e-9)
    assert max(program.memory_analysis().alias_size_in_bytes for program in gpu.programs) == 4 * start.nbytes


@pytest.mark.quick
def test_a_stack_of_matrices_is_factored_as_squares(gpu):
    a = np.random.default_rng(0).normal(size=(64, 5, 5))
    with ad.execution("xla"):
        x = ad.asarray(a, device=gpu.name)
        solution, inverse = ad.linalg.solve(x, x[..., :2]), ad.linalg.inv(x)
        np.testing.assert_allclose(solution, np.linalg.solve(a, a[..., :2]), atol=1e-9)
        np.testing.assert_allclose(inverse, np.linalg.inv(a), atol=1e-9)
    factored = [line for program in gpu.programs for line in program.as_text().splitlines() if "getrf" in line]
    assert factored and all("= (f64[64,5,5]" in line for line in factored)


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "spelling"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_a_convolution_in_half_precision_stays_in_it(dtype, spelling, gpu):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (2, 8, 8, 16)), rng.integers(-1, 2, (3, 3, 16, 16))  # all sums are exact

    def results(device):
        y, pullback = ad.vjp(ad.nn.conv, *[ad.asarray(v, dtype, device=device) for v in (x, w)])
        return [v.numpy() for v in (y, *pullback(ad.ones_like(y)))]

    with ad.execution("xla"):
        np.testing.assert_equal(results(gpu.name), results("cpu"))
    calls = [line for program in gpu.programs for line in program.as_text().splitlines() if "__cudnn$conv" in line]
    assert calls and all(f"= ({spelling}[" in line for line in calls)
