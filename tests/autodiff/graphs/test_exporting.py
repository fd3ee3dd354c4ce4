import subprocess
import sys

import jax
import numpy as np
import pytest

import autodiff as ad
from tape.ir.schema import SCHEMAS
from tape.recorder.record import apply

WITH_JAX_ALONE = """
import sys, jax, numpy as np
exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
assert exported.platforms == ("cpu", "cuda", "tpu") and not {"autodiff", "tape"} & set(sys.modules)
for rows in (1, 5):
    x, w = np.linspace(-1, 1, rows * 3, dtype="float32").reshape(rows, 3), np.arange(3, dtype="float32")
    params, dx = exported.call({"w": w}, x, np.float32(1))
    slopes = (1 - np.tanh(x @ w) ** 2) / rows
    np.testing.assert_allclose(params["w"], slopes @ x, atol=1e-6)
    np.testing.assert_allclose(dx, np.outer(slopes, w), atol=1e-6)
"""


def test_a_fresh_process_with_jax_alone_runs_an_exported_gradient(tmp_path):
    specs = {"w": ad.TensorSpec((3,), "float32")}, ad.TensorSpec((None, 3), "float32")
    graph = ad.trace(lambda params, x: ad.tanh(x @ params["w"]).mean(), *specs)
    (tmp_path / "program").write_bytes(ad.export(graph.gradient()).serialize())
    subprocess.run([sys.executable, "-I", "-c", WITH_JAX_ALONE, "program"], cwd=tmp_path, check=True, timeout=100)


def test_exported_slices_and_sizes_give_the_functions_numbers():
    def f(x):
        return ad.concat([x[1:] - x[:-1], x[:2] / x.shape[0], x[::-2], x[-1:] * x[0]])

    exported = ad.export(ad.trace(f, ad.TensorSpec((None,))))
    with jax.enable_x64(True):
        for x in (np.arange(3.0) ** 2 + 1, np.arange(6.0) ** 2 + 1):
            np.testing.assert_allclose(exported.call(x), f(ad.asarray(x)).numpy())


def test_an_exported_program_refuses_sizes_that_the_trace_ruled_out():
    exported = ad.export(ad.trace(lambda x: x[2], ad.TensorSpec((None,), "float32")))
    with pytest.raises(ValueError, match="n0 >= 3"):
        exported.call(np.ones(2, "float32"))


def test_a_failed_check_gives_nan_or_a_flag():
    x, specs = np.arange(3, dtype="float32"), (ad.TensorSpec((None,), "float32"), ad.TensorSpec((), "int32"))
    exported = ad.export(ad.trace(lambda x, i: x[i], *specs))
    np.testing.assert_array_equal([exported.call(x, np.int32(i)) for i in (-1, 3)], [2, np.nan])
    comparing = ad.trace(lambda x, i: x[i] > 0, *specs)
    with pytest.raises(ValueError, match="return_ok=True"):
        ad.export(comparing)
    flagged = ad.export(comparing, return_ok=True)
    assert [bool(flagged.call(x, np.int32(i))[1]) for i in (2, 3)] == [True, False]


def test_what_cannot_leave_the_process_is_named(registry):
    on_host = ad.define_op("OnHost", elementwise=True, host=True)(lambda xp, x: x)
    with pytest.raises(ValueError, match="OnHost runs Python"):
        ad.export(ad.trace(on_host, 1.0))
    count = ad.Variable(0, name="count")
    with pytest.raises(ValueError, match="updates count"):
        ad.export(ad.trace(lambda: count.assign_add(1)))


class Draw:
    def size(self, minimum=0):
        return max(minimum, 3)

    def shape(self, min_rank=0, min_size=0):
        return (3,) * max(min_rank, 2)

    def choice(self, options):
        return options[0]

    def array(self, *shape, low=None, high=None):
        return np.ones(shape, "float32")

    def indices(self, size, *shape):
        return np.zeros(shape, "int64")


def sampled(schema):
    """A function that records the op, and its arguments. None for ops that the version 1 file covers instead."""
    if schema.sample is not None:
        inputs, attrs = schema.sample(Draw())
    elif schema.kind in ("elementwise", "reduction") and schema.name not in ("Assert", "CheckIndex"):
        inputs = [np.ones((3, 3), "float32")] * schema.arity
        attrs = {"axes": (0,)} if schema.kind == "reduction" else {}
        try:
            schema.infer(*[ad.asarray(x).type for x in inputs], **attrs)
        except TypeError:
            inputs = [x.astype("int32") for x in inputs]
    else:
        return None
    return (lambda *xs: apply(schema, *xs, **attrs)), inputs


SAMPLED = [name for name, schema in SCHEMAS.items() if ad.op_schema(name).portable and sampled(schema)]


@pytest.mark.parametrize("name", SAMPLED)
def test_every_op_is_saved_and_lowers_for_every_platform(name):
    function, inputs = sampled(SCHEMAS[name])
    graph = ad.trace(function, *inputs)
    assert ad.Graph.from_json(graph.to_json()) == graph
    platforms = ("cpu",) if name == "Eig" else ("cpu", "cuda", "tpu")
    if SCHEMAS[name].kernels["xla"].host:
        with pytest.raises(ValueError, match="runs Python code"):
            ad.export(graph)
    else:
        assert ad.export(graph, platforms, return_ok=True).platforms == platforms


def test_the_ops_that_have_no_sample_lower_too():
    x = ad.TensorSpec((3, 3), "float32")

    def f(x):
        rng = ad.random.default_rng(0)
        looped = ad.while_loop(lambda x: x.sum() < 9, ad.checkpoint(ad.exp), x)
        custom = ad.custom_gradient(lambda x: (x, lambda grad: grad))
        order = ad.searchsorted(x[0], x[1])
        scanned = ad.scan(lambda c, row: (ad.cond(row[0] > 0, ad.sin, custom, c), None), x, x)[0]

        def written(x):
            y = ad.linalg.solve(x, x)
            y[order] = ad.sort(x)
            return y.sum() + ad.linalg.eigh(x)[1].sum()

        root = ad.grad(lambda x: ad.fixed_point(lambda y, x: ad.cos(x * y), x, x).sum())(x)
        return root + looped + scanned + ad.grad(written)(x) + rng.normal(size=3, scale=x[0])

    graph = ad.trace(f, x)
    assert ad.export(graph).platforms == ("cpu", "cuda", "tpu")
    assert ad.Graph.from_json(graph.to_json()) == graph
