"""Our programs and the user's JAX settings leave each other alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autodiff as ad
from tests.probes import counting, python

SETTINGS = {
    "no x64": lambda: jax.enable_x64(False),
    "x64": lambda: jax.enable_x64(True),
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "dtype promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "default device": lambda: jax.default_device(jax.devices("cpu")[2]),
    "transfer guard": lambda: jax.transfer_guard("disallow"),
    "check_tracer_leaks": jax.check_tracer_leaks,
}


@pytest.mark.parametrize(("rows", "name"), list(enumerate(SETTINGS, 2)))
def test_a_users_jax_setting_changes_no_result(rows, name):
    matrix, vector, counts = np.ones((rows, 3)), np.array([1e-12, np.nan, np.inf]), np.array([2**40])
    with SETTINGS[name](), ad.execution("xla"), counting() as added:
        for _ in range(2):
            x = ad.asarray(matrix) + ad.asarray(vector) * ad.asarray(np.float32(2))
            y = ad.asarray(counts) + 1
            np.testing.assert_array_equal(x.numpy(), matrix + vector * 2, strict=True)
            assert y.item() == 2**40 + 1
    assert added.numpy_runs == 0


def test_a_tensor_can_be_computed_while_jax_is_tracing():
    def f(x):
        with ad.execution("xla"):
            return x * ad.sum(ad.asarray([1.0, 2.0, 4.0]) * 3).item()

    assert jax.jit(f)(2.0) == 42


def test_float64_and_int64_stay_wide_without_a_global_setting():
    with ad.execution("xla"):
        x = ad.asarray([1.0]) + 1e-15
        assert (x - 1).item() == (1 + 1e-15) - 1
        assert ad.grad(lambda x: ad.sum(x * x))(x).item() == 2 * (1 + 1e-15)
    assert jnp.ones(1).dtype == np.float32


def test_jax_starts_only_when_needed_and_keeps_its_settings():
    script = """
        import jax
        before = dict(jax.config.values)
        import autodiff as ad

        assert ad.grad(ad.sin)(0.0).item() == 1
        jax.config.update("jax_num_cpu_devices", 3)  # this raises once JAX has started
        with ad.execution("xla"):
            assert ad.grad(ad.sin)(0.0).item() == 1
        assert (ad.counters().numpy_runs, ad.counters().xla_runs) == (1, 1)
        assert dict(jax.config.values) == before | {"jax_num_cpu_devices": 3}
    """
    python(script, AUTODIFF_EXECUTION="")


def test_the_environment_sets_the_default_execution_mode():
    script = "import autodiff as ad; (ad.ones(2) + 1).tolist(); print(ad.counters().xla_runs)"
    assert python(script, AUTODIFF_EXECUTION="xla").stdout.strip() == "1"
    assert "AUTODIFF_EXECUTION" in python(script, check=False, AUTODIFF_EXECUTION="fast").stderr
    with pytest.raises(ValueError, match="'numpy' or 'xla'"), ad.execution("fast"):
        pass
