import gc
import os

# Two test processes on two cores gain nothing from BLAS threads, and devices are needed before JAX starts.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
import hypothesis
import pytest
import scipy.special

import autodiff as ad

gc.set_threshold(50_000)  # collecting over JAX's many objects would be a twentieth of the tests' time

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=["numpy", "xla"])
def backend(request):
    """Runs a test once on each backend."""
    with ad.execution(request.param):
        yield request.param


@pytest.fixture
def registry():
    """Lets a test define ops and replace rules, and puts the registry back afterwards."""
    from gradients.registry import RULES
    from tape.ir.schema import SCHEMAS, registry_changed

    saved = [(table, dict(table)) for table in (RULES, SCHEMAS)]
    yield
    for table, contents in saved:
        table.clear()
        table.update(contents)
    registry_changed()


@pytest.fixture
def bessel(registry):
    """A user's op, "BesselJ", that runs on the host, takes an attr and has a rule written in terms of itself."""

    @ad.define_op("BesselJ", elementwise=True, host=True)
    def bessel(xp, x, *, order):
        return scipy.special.jv(order, x)

    @ad.register_gradient("BesselJ")
    def rule(op, grad):
        (x,), n = op.inputs, op.attrs["order"]
        return grad * (bessel(x, order=n - 1) - bessel(x, order=n + 1)) / 2

    return bessel
