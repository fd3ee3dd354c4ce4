"""A program with large temporaries finds its memory still mapped at the next call."""

import platform
import resource

import numpy as np
import pytest

import autodiff as ad

LIBRARY, VERSION = platform.libc_ver()


@pytest.mark.skipif(LIBRARY != "glibc" or tuple(map(int, VERSION.split("."))) < (2, 35), reason="another allocator")
def test_the_temporaries_of_a_large_program_cause_no_page_faults():
    def loss(x):
        for _ in range(6):
            x = ad.tanh(x)
        return ad.sum(x)

    x, gradient, faults = ad.asarray(np.full(1 << 22, 0.5, np.float32)), ad.grad(loss), []
    with ad.execution("xla"):
        for _ in range(8):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            found = gradient(x).numpy()[-1]
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    value, slope = 0.5, 1
    for _ in range(6):
        value, slope = np.tanh(value), slope / np.cosh(value) ** 2
    assert found == pytest.approx(slope, rel=1e-5)
    assert min(faults) < 1000  # mapping them again would take over 16,000
