"""Of the calls that scientific scripts commonly make, nearly all are differentiated, and the rest are refused."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.signal
import scipy.spatial
import scipy.stats

import autodiff as ad
from tests.common_calls import CALLS, REFUSED
from tests.scripts import check

ROOT = Path(__file__).parent.parent
ALL = [lines for calls in CALLS.values() for lines in calls]


@pytest.mark.parametrize("lines", [lines for lines in ALL if lines not in REFUSED])
def test_a_common_call_has_the_right_value_and_gradient(lines):
    check(lines, ["reverse"])


@pytest.mark.parametrize("lines", REFUSED)
def test_a_common_call_that_we_lack_is_refused_by_name(lines):
    with pytest.raises(ad.GradientError, match=lines.partition("(")[0]):
        check(lines, ["reverse"])


def test_at_least_220_of_240_are_differentiated():
    assert len(set(ALL)) == 240 and len(set(ALL) - set(REFUSED)) >= 220


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (scipy.linalg.cholesky, "`from autodiff.scipy.linalg import cholesky`"),
        (lambda a: scipy.signal.correlate(a, a), "`from autodiff.scipy.signal import correlate`"),
        (scipy.stats.norm(1).logpdf, "`from autodiff.scipy.stats import norm`"),
        (scipy.stats.multivariate_normal([0, 0]).pdf, "`from autodiff.scipy.stats import multivariate_normal`"),
        (lambda a: scipy.interpolate.CubicSpline([0, 1], a), "`from autodiff.scipy.interpolate import CubicSpline`"),
        (scipy.spatial.distance.pdist, "`from autodiff.scipy.spatial.distance import pdist`"),
        (lambda a: np.polyfit([0, 1], a, 1), "`import autodiff.numpy as np`"),
        (scipy.stats.rankdata, "no `ad` function for scipy.stats.rankdata"),
    ],
)
def test_a_refusal_names_an_import_only_if_that_has_the_function(call, advice):
    with pytest.raises(ad.GradientError, match=advice):
        ad.vjp(call, np.eye(2))


def test_writing_into_a_numpy_array_names_the_import():
    with pytest.raises(ValueError, match=r"`import autodiff\.numpy as np`"):
        ad.grad(lambda x: np.zeros(2).__setitem__(0, x))(1.0)
    assert ad.grad(lambda x: x * np.int64(x))(2.5) == 2


def test_scipys_array_api_code_and_numpys_shuffle_are_refused():
    script = """
import numpy as np, pytest, scipy.special, autodiff as ad
from autodiff.scipy import special
weights = np.array([0.0, 1.0])
with pytest.raises(ad.GradientError, match="from autodiff.scipy.special import logsumexp"):
    ad.grad(lambda b: scipy.special.logsumexp(0 * b, b=b))(weights)
assert ad.grad(lambda b: special.logsumexp(0 * b, b=b))(weights).tolist() == [1, 1]
assert ad.grad(scipy.special.expit)(0.0) == ad.grad(special.expit)(0.0) == 0.25

import autodiff.numpy  # here, since pytest puts the filters of warnings back
with pytest.raises(UserWarning, match="shuffling"):
    np.random.shuffle(autodiff.numpy.eye(3))
"""
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, cwd=ROOT)


def test_the_table_of_what_is_covered_is_current():
    page = runpy.run_path(str(ROOT / "docs/scipy_table.py"))["page"]()
    assert (ROOT / "docs/scipy.md").read_text(encoding="utf-8") == page, "run `python -m docs.scipy_table`"
