"""The passes that only large arrays get, applied to random programs on small ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
from backends import planner
from backends import program as planning
from backends.numpy.plan import QUIET, Plan
from backends.passes import merge_axes, pooling, stencils
from tests.programs import AUTODIFF, arguments, assert_same, loss, programs


def compared(rewrite, function, inputs):
    """Run a function, and check that each of its programs gives the same once rewritten. Returns the new graphs."""
    graphs, original = [], planning.Program._run_on_numpy

    def both(self, data, undo):
        self._optimise()
        graphs.append(rewrite(self.graph))
        results = QUIET.copy().run(Plan(graphs[-1]), list(self.pick(data)))
        assert_same(results, original(self, data, undo))
        return results

    with ad.execution("numpy"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("backends.costs.OPTIMISE_RUNS", 0)
        patch.setattr("backends.costs.SHARED_RUNS", 0)
        patch.setattr(planning.Program, "_run_on_numpy", both)
        function(inputs)
    assert graphs
    return graphs


@settings(max_examples=40)
@given(programs(max_steps=20, reads=False), st.integers(0, 1000))
def test_shifted_reads_give_what_shifted_writes_do(program, seed):
    def function(inputs):
        return loss(program, AUTODIFF)(inputs)[0] * ad.sum(ad.sin(inputs[1][1:, :2] + inputs[1][:2, 1:]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stencils, "MIN_BYTES", 0)
        patch.setattr(stencils, "MAX_GROWTH", 10)
        graphs = compared(stencils.with_shifted_reads, ad.grad(function), arguments(seed))
    assert any(op.schema is stencils.PAD for graph in graphs for op in graph.signatures())


@settings(max_examples=40)
@given(programs(max_steps=20, reads=False), st.integers(0, 1000))
def test_merging_the_last_two_axes_changes_nothing(program, seed):
    def function(inputs):
        tall = ad.concat([inputs[1], inputs[1] * loss(program, AUTODIFF)(inputs)[0]])
        return ad.sum(ad.sin(tall[1:] - inputs[3][:1] * tall[:-1]) * inputs[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge_axes, "MIN_BYTES", 0)
        patch.setattr(merge_axes, "SHORT", 4)
        graphs = compared(merge_axes.with_merged_axes, ad.grad(function), arguments(seed))
    assert any(op.outputs[0].shape == (15,) for graph in graphs for op in graph.signatures())


@pytest.mark.parametrize("shape", [(90, 100), (50, 60, 3)])
def test_the_gradient_of_a_large_stencil_on_xla(shape):
    def energy(xp, u):
        for _ in range(2):
            u = u[1:-1, 1:-2] + 0.1 * xp.tanh(u[2:, 3:] + u[:-2, :-3])
        return xp.sum(u * u)

    u, direction = np.random.default_rng(0).normal(size=(2, *shape))
    with ad.execution("xla"):
        gradient = ad.grad(lambda u: energy(ad, u))(u)
    np.testing.assert_allclose(np.vdot(gradient.numpy(), direction), energy(np, u + 1e-20j * direction).imag * 1e20)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_traced_jacobian_does_not_repeat_a_weight_for_each_row(mode):
    rng = np.random.default_rng(0)
    x, w, v = rng.normal(size=6), rng.normal(size=(6, 7)), rng.normal(size=(5, 7))
    found = ad.jit(ad.jacobian(lambda x, w, v: v @ ad.tanh(x @ w), mode=mode))(x, w, v)
    np.testing.assert_allclose(found, v @ (w / np.cosh(x @ w) ** 2).T)
    products = [op for op in planner.programs.contents()[-1].graph.signatures() if op.schema.name == "MatMul"]
    assert products and all(x.size <= 42 for op in products for x in op.inputs)


@pytest.mark.parametrize("shapes", [((3, 4), (5, 4, 2)), ((3, 4), (4, 1)), ((1, 3, 4), (2, 1, 4, 1))])
def test_products_with_a_broadcast_matrix(shapes):
    def products(xp, a, b):
        stack = xp.broadcast_to(a, (5, 3, 4))
        return stack @ b, xp.swapaxes(b, -1, -2) @ xp.swapaxes(stack, -1, -2)

    a, b = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    with ad.execution("xla"):
        for found, expected in zip(ad.jit(lambda a, b: products(ad, a, b))(a, b), products(np, a, b)):
            np.testing.assert_allclose(found, expected, strict=True)


@pytest.mark.parametrize("backend", ["numpy", "xla"])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_one_factorization_serves_a_matrix_and_its_transpose(backend, dtype):
    def results(xp, a, b):
        linalg = xp.linalg
        return linalg.inv(a), linalg.inv(a.T), linalg.solve(a, b), *linalg.slogdet(a), *linalg.slogdet(a.T)

    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(50, 100 if dtype is np.complex128 else 50)).view(dtype), rng.normal(size=50).astype(dtype)
    function = ad.jit(lambda a, b: results(ad, a, b))
    with ad.execution(backend):
        for _ in range(20):
            found = [x.numpy() for x in function(a, b)]
        names = [op.schema.name for op in planner.programs.contents()[-1].graph.signatures()]
        with pytest.raises(np.linalg.LinAlgError):
            function(a * 0, b)[0].numpy()
    assert names.count("Lu") == (1 if dtype is np.float64 else 2) and "MatrixInverse" not in names
    for x, expected in zip(found, results(np, a, b), strict=True):
        np.testing.assert_allclose(x, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding"),
    [((2, 9, 8, 3), 2, 2, "VALID"), ((2, 9, 8, 3), 3, 2, "SAME"), ((1, 7, 6, 2), (3, 2), 1, "VALID"),
     ((2, 20, 1), 2, 3, "VALID"), ((1, 6, 7, 5, 2), (5, 1, 2), (2, 3, 2), 0)],
)  # fmt: skip
def test_pooling_straight_from_the_image_shares_ties_and_keeps_nans(shape, window, stride, padding, monkeypatch):
    def pooled(x):
        y = ad.nn.max_pool(x, window, stride, padding)
        return ad.sum(y * np.arange(y.size).reshape(y.shape)), y

    x, gradient = np.random.default_rng(0).integers(4, size=shape).astype(float), ad.grad(pooled, has_aux=True)
    x.flat[5], x.flat[7] = np.nan, -np.inf
    monkeypatch.setattr(pooling, "MIN_SIZE", 0)
    with ad.execution("numpy"):
        expected = [y.numpy() for y in gradient(x)]
    with ad.execution("xla"):
        for found, wanted in zip(gradient(x), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted)
    schemas = {op.schema for op in pooling.with_direct_pooling(planner.programs.contents()[-1].graph).signatures()}
    assert schemas >= {pooling.POOL, pooling.TIES, pooling.UNPOOL} and pooling.FRAME not in schemas
