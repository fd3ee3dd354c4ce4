"""The benchmarks compare like with like, and notice when they do not."""

import json
import time

import jax
import numpy as np
import pytest

import autodiff as ad
from benchmarks import __main__ as runner
from benchmarks import jax_adapter, op_sweep, promotion, report, workloads
from benchmarks.contenders import BEYOND_JAX, WORKLOADS
from benchmarks.timing import Measurement, disagreement, measure_apart


def answered(*arrays):
    return Measurement(answers=[[np.asarray(x) for x in arrays]])


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workloads_gradient_is_the_slope_of_its_loss(name):
    workloads.rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    loss, params, batches = WORKLOADS[name](ad)
    params = [x.astype(float) for x in params]
    data = [ad.asarray(x) if isinstance(x, np.ndarray) else x for x in batches[0]]
    direction = [workloads.normal(*x.shape, dtype=float) for x in params]
    with ad.execution("numpy"):
        slope = sum(np.vdot(g.numpy(), v) for g, v in zip(ad.grad(loss)(params, *data), direction))
        above, below = (loss([ad.asarray(x + h * v) for x, v in zip(params, direction)], *data) for h in (1e-8, -1e-8))
        np.testing.assert_allclose(slope, (above - below).item() / 2e-8, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("name", sorted(WORKLOADS.keys() - BEYOND_JAX))
def test_the_jax_adapter_has_every_name_that_a_workload_calls(name):
    loss, params, batches = WORKLOADS[name](jax_adapter)
    with jax.enable_x64(True):
        assert jax.eval_shape(loss, params, *batches[0]).shape == ()


def test_a_wrong_nan_or_misshapen_gradient_disagrees():
    right = answered([1.0, 2.0])
    assert disagreement(answered([1.0, 2.0 + 1e-12]), right) < 1
    for wrong in ([1.0, 2.001], [1.0, np.nan], [[1.0, 2.0]]):
        assert report.agreement({"ours": answered(wrong), "theirs": answered([1.0, 2.0])}) == "NO: ours"
    assert report.agreement({"ours": right, "theirs": report.CANNOT}) == "unchecked"


def test_the_sweeps_print_their_tables(capsys):
    assert op_sweep.main(["^add", "--seconds", "0"]) == promotion.main(["37", "--seconds", "0"]) == 0
    printed = capsys.readouterr().out
    assert "| add 512x512 512x512 " in printed and "| **all programs** " in printed


def test_a_contender_that_hangs_is_stopped():
    assert measure_apart(time.sleep, 1000, seconds=1, limit=0.1).failure == "over 0.1 s"


def test_the_command_prints_tables_and_writes_json(tmp_path, capsys):
    path = tmp_path / "results.json"
    options = ["--only", "autodiff,jax.jit", "--seconds", "0.01", "--limit", "200", "--json", str(path)]
    assert runner.main(["tiny", *options]) == 0
    row = json.loads(path.read_text())["results"]["tiny"]
    assert row["agreement"] == "yes"
    assert list(row["autodiff"]["totals"]) == ["1", "30", "1000"]
    assert "| **overhead** " in capsys.readouterr().out
