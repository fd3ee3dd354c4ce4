import platform

import pytest

from tests.probes import python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's heap that is tuned")
def test_a_large_program_does_not_keep_other_arrays_from_being_given_back():
    script = """
    import numpy as np, autodiff as ad

    resident = lambda: int(open("/proc/self/statm").read().split()[1]) >> 8
    f = ad.jit(ad.grad(lambda w, x: ad.tanh(ad.tanh(x @ w) @ w).sum()))
    f(np.ones((64, 64), "f4"), np.ones((100_000, 64), "f4")).numpy()
    before = resident()
    kept = [np.ones(40 << 17) for _ in range(12)][-1]
    print(resident() - before)
    """
    assert int(python(script).stdout) < 150  # MB, of the 480 that were written
