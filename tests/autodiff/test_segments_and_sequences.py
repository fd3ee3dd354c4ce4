import jax
import numpy as np
import pytest

import autodiff as ad
from tape.ops import keys

RNG = np.random.default_rng(0)


def test_segment_reductions_and_their_gradients_agree_with_jax(backend):
    values, ids = RNG.integers(0, 3, (12, 2)).astype(float), RNG.integers(0, 3, 12) * 2  # with ties and empty segments
    weights = RNG.normal(size=(4, 6, 2))

    def reductions(module, mean, x):
        parts = [f(x, ids, 6) for f in (module.segment_sum, module.segment_max, module.segment_min, mean)]
        return sum((part[::2] * w[::2]).sum() for part, w in zip(parts, weights)), parts

    mean = lambda x, ids, n: jax.ops.segment_sum(x, ids, n) / np.maximum(np.bincount(ids, minlength=n), 1)[:, None]
    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(lambda x: reductions(jax.ops, mean, x), has_aux=True))(values)
    actual = ad.grad(lambda x: reductions(ad, ad.segment_mean, x), has_aux=True)(values)
    for a, b in zip(ad.tree_leaves(actual), ad.tree_leaves(expected), strict=True):
        np.testing.assert_allclose(a.numpy(), b)


def test_segment_edges(backend):
    results = [
        ad.segment_max([np.nan, 1, 2, 5, np.nan], [0, 0, 1, 2, 2]),
        ad.segment_min(np.array([3, -1], "int8"), [1, 1], 2),
        ad.segment_mean(np.ones(70_000, "float16"), np.zeros(70_000, int), 1),
        ad.segment_sum(np.ones((0, 2)), [], 1),
        ad.vmap(lambda ids: ad.segment_max(np.arange(3.0), ids, 2))(np.array([[0, 0, 1], [1, 0, 1]])),
    ]
    np.testing.assert_equal(
        [x.tolist() for x in results], [[np.nan, 2, np.nan], [127, -1], [1], [[0, 0]], [[1, 2]] * 2]
    )
    with pytest.raises(IndexError, match="segment id -1"):
        ad.jit(lambda ids: ad.segment_sum(np.ones(2), ids, 2))(np.array([0, -1])).numpy()


@pytest.mark.parametrize("ufunc", [np.add, np.maximum, np.minimum])
@pytest.mark.parametrize("shape", [(50, 8), (3, 50, 8), (9, 50)])
def test_large_scatters_agree_with_numpy(ufunc, shape):
    x, key = RNG.normal(size=shape), (slice(None),) * shape.index(50) + (RNG.integers(-50, 50, (30, 100)),)
    values = RNG.normal(size=x[key].shape)
    with ad.execution("numpy"):
        arguments = ad.asarray(x), key, values
        result = (
            keys.written(*arguments, True) if ufunc is np.add else keys.with_extremum(*arguments, ufunc is np.maximum)
        )
    ufunc.at(x, key, values)
    np.testing.assert_allclose(result.numpy(), x)


def test_top_k_is_a_stable_sort_cut_short(backend):
    odd = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, 0.0, -1.0, 1.0])
    cases = [RNG.normal(size=(9, 61)), RNG.integers(0, 40, (2, 403)), RNG.permuted(np.tile(odd, (80, 1)), axis=1)]
    cases += [cases[2].astype("float32"), np.tile(odd, (1, 7))]
    results = [ad.top_k(x, k) for x in cases for k in (3, 6)]
    for (values, indices), (x, k) in zip(results, [(x, k) for x in cases for k in (3, 6)]):
        expected = np.argsort(-np.nan_to_num(x, nan=99, posinf=98), kind="stable")[:, :k]
        np.testing.assert_equal([indices.numpy(), values.numpy()], [expected, np.take_along_axis(x, expected, 1)])


def test_top_k_takes_an_axis_and_has_a_gradient():
    x = np.array([[1.0, 5.0], [3.0, 4.0], [2.0, 6.0]])
    assert ad.grad(lambda x: ad.sum(ad.top_k(x, 2, axis=0)[0] * [[2], [1]]))(x).tolist() == [[0, 1], [2, 0], [1, 2]]
    with pytest.raises(ValueError, match="k must be"):
        ad.top_k(x, 3)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 13])
def test_associative_scan_gives_every_prefix(length, reverse):
    xs, order = {"m": RNG.normal(size=(2, length, 2, 2)), "s": RNG.normal(size=(1, length))}, -1 if reverse else 1
    result = ad.associative_scan(lambda a, b: {"s": a["s"] + b["s"], "m": a["m"] @ b["m"]}, xs, 1, reverse)
    products = xs["m"][:, ::order].copy()
    for index in range(1, length):
        products[:, index] = products[:, index - 1] @ products[:, index]
    np.testing.assert_allclose(result["m"].numpy()[:, ::order], products)
    np.testing.assert_allclose(result["s"].numpy()[:, ::order], xs["s"][:, ::order].cumsum(1))


def test_associative_scan_has_the_gradient_of_a_loop(backend):
    a, b = RNG.normal(size=(2, 7))
    parallel = lambda a, b: ad.associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b))[1]
    loop = lambda a, b: ad.scan(lambda h, x: (h * x[0] + x[1],) * 2, 0.0, (a, b))[1]
    assert ad.allclose(*[ad.grad(lambda a: ad.sum(f(a, b) ** 2))(a) for f in (parallel, loop)])


def windows(x, i, starts):
    y = x.copy()
    y[i : i + 2, 1] = 7
    y[2 * (i - 1) : i * 2] += x[starts[0] : starts[0] + 2]
    view = y[1:][i - 1 : i + 2]
    y *= 2
    return y, view, x[-i - 2 : -i, None, [1, 0]], x[i:i]


def test_a_window_may_be_at_a_traced_position(backend):
    x, compiled = np.arange(16.0).reshape(8, 2), ad.jit(windows)
    for i in (1, 4):
        starts = np.array([i + 1, 0])
        assert [y.tolist() for y in compiled(x, i, starts)] == [y.tolist() for y in windows(x, i, starts)]
    gradient = ad.jit(ad.grad(lambda x, i: ad.sum(x[i : i + 2] ** 2)))
    assert gradient(np.arange(4.0), 2).tolist() == [0, 0, 4, 6]
    for overhanging in (3, -2, -5):
        with pytest.raises(IndexError, match="a window of 2"):
            gradient(np.arange(4.0), overhanging).numpy()


def test_a_window_may_follow_a_variable_a_carry_or_a_batch():
    x, position, width = ad.arange(12.0).reshape(2, 6), ad.Variable(0), ad.Variable(1)

    @ad.jit
    def following():
        position.assign_add(2)
        return x[0, position - 2 : position]

    assert [following().tolist(), following().tolist()] == [[0, 1], [2, 3]]
    assert ad.scan(lambda i, _: (i + 3, x[1, i : i + 3]), 0, length=2)[1].tolist() == [[6, 7, 8], [9, 10, 11]]
    assert ad.vmap(lambda i: x[::-1, None, i : i + 1])(np.array([4, 1])).ravel().tolist() == [10, 4, 7, 1]
    assert ad.vmap(lambda row, i: row[i : i + 2])(x, np.array([4, 1])).tolist() == [[4, 5], [7, 8]]
    for unknown in (lambda i: x[0, i : 2 * i], lambda i: x[0, i : i + width], lambda i: x[0, :i]):
        with pytest.raises(ad.TraceError):
            ad.jit(unknown)(1)


@pytest.mark.parametrize("kind", ["distinct", "some ties", "all tied", "nan", "integers"])
def test_top_k_of_long_lines_is_the_start_of_a_stable_sort(kind):
    x = np.random.default_rng(0).normal(size=(2, 3, 2500)).astype("float32")
    x[0, 0, -1] = 9
    x = {"some ties": x.round(1), "all tied": 0 * x, "integers": (20 * x).astype("int16")}.get(kind, x)
    if kind == "nan":
        x[0, 1, [7, 2400]], x[1, 1, 3] = np.nan, np.inf
    expected = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    with ad.execution("numpy"):
        np.testing.assert_array_equal(ad.top_k(x, 5)[1].numpy(), expected[..., :5])
