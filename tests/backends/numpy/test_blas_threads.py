"""Small products use one of OpenBLAS's threads, and leave the user's setting as it was."""

import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import autodiff as ad
from backends.numpy import blas_threads


def counts():
    return {library["num_threads"] for library in ThreadpoolController().select(internal_api="openblas").info()}


@pytest.mark.skipif(not counts(), reason="NumPy uses another BLAS")
def test_the_setting_is_one_during_a_small_product_and_comes_back_even_after_an_error():
    with ThreadpoolController().limit(limits=2, user_api="blas"):
        before = counts()
        assert blas_threads.on_one_thread(lambda x, y: counts(), None, None) == {1}
        with pytest.raises(ValueError):
            blas_threads.on_one_thread(np.matmul, np.ones(2), np.ones(3))
        with ad.execution("numpy"):
            assert (ad.ones((64, 128)) @ ad.ones((128, 64))).numpy().min() == 128
        assert counts() == before


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [((64, 64), (64, 128), True), ((8, 8), (8, 8), False), ((512, 512), (512, 512), False), ((10**5,), (10**5,), True),
     ((8, 16, 64), (64, 64), True), ((100, 8, 8), (100, 8, 8), False)],
)  # fmt: skip
def test_which_products_are_small(a, b, expected):
    assert blas_threads.suits_one_thread(ad.zeros(a).type, ad.zeros(b).type) is expected


@pytest.mark.parametrize("backend", ["numpy", "xla"])
@pytest.mark.parametrize(("size", "limited"), [(4, False), (100, True)])
def test_lapack_gets_one_thread_for_matrices_of_middling_size(backend, size, limited, monkeypatch):
    settings = []
    monkeypatch.setattr(blas_threads, "_CONTROLS", [(lambda: 2, settings.append)])
    with ad.execution(backend):
        np.testing.assert_allclose(ad.linalg.inv(2 * np.eye(size)).numpy(), np.eye(size) / 2)
    assert settings == [1, 2] * limited


def test_scipys_threads_are_limited_too_in_a_process_that_imports_autodiff_first():
    script = """
import autodiff, scipy.linalg, threadpoolctl
from backends.numpy.blas_threads import on_one_thread
with threadpoolctl.threadpool_limits(2, "blas"):
    libraries = on_one_thread(threadpoolctl.threadpool_info)
assert all(library["num_threads"] == 1 for library in libraries if library["internal_api"] == "openblas"), libraries
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
