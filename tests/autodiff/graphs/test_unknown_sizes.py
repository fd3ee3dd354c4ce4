"""A graph traced with unknown sizes must agree with the function itself at every size."""

import itertools
import math

import numpy as np
import pytest

import autodiff as ad
from autodiff.graphs.formulas import parse_size
from tape.ir.symbolic_sizes import Symbol, evaluate, slice_range, unknown_sizes

W = np.random.default_rng(0).normal(size=(4, 4))
ROWS = ad.TensorSpec((None, 4))


def _written(x):
    x = x * 1
    x[1:, 0] = x[:-1, 1]
    x[-1] += 2
    return x


@ad.custom_gradient
def _halved_gradient(x):
    return x * 1, lambda grad: grad / 2 / x.shape[0]


FUNCTIONS = {
    "matmul": lambda x: ad.tanh(x @ W) @ x.T,
    "flatten": lambda x: x.reshape(-1),
    "reshape": lambda x: x.reshape(-1, 2, 2).reshape(x.shape[0], -1),
    "reshape_sliced": lambda x: x[1:].reshape(-1, 2),
    "concat": lambda x: ad.concat([x, x * x, W]),
    "stack": lambda x: ad.stack([x, x * x], 1),
    "tail": lambda x: x[1:] - x[:-1],
    "middle": lambda x: x[2:] - 2 * x[1:-1] + x[:-2],
    "rejoined": lambda x: ad.concat([x[:1], x[1:] ** 2]) + x,
    "head": lambda x: x[:2],
    "last_two": lambda x: x[-2:],
    "strided": lambda x: ad.concat([x[::2], x[1::2], x[::-1], x[-2::-3]]),
    "halves": lambda x: ad.concat([x[x.shape[0] // 2 :], x[: x.shape[0] // 2]]) * x,
    "column": lambda x: x[:, 0] * x[..., -1],
    "ends": lambda x: x[0] * x[-1] + x[x.shape[0] - 1],
    "written": _written,
    "gather": lambda x: x[np.array([0, -1, 0])],
    "diagonal_gather": lambda x: x[ad.arange(x.shape[0]), ad.argmax(x, 1)],
    "mean": lambda x: x - x.mean(0) + ad.mean(x),
    "max": lambda x: x.max(0) + ad.min(x) + ad.prod(x, 0),
    "variance": lambda x: ad.var(x, 0) + ad.std(ad.concat([x, W]), 0, ddof=1),
    "size_as_number": lambda x: x / x.shape[0] + x.shape[0] ** -0.5 * x + 1.0 / x.size + np.sqrt(x.shape[0]),
    "size_product": lambda x: x.reshape(np.prod(x.shape)) * math.prod(x.shape),
    "size_in_shape": lambda x: ad.concat([x, ad.ones((x.shape[0], 1))], 1) + ad.zeros((x.shape[0], 5)),
    "eye": lambda x: ad.linalg.solve(x @ x.T + ad.eye(x.shape[0]), x),
    "cholesky": lambda x: ad.linalg.cholesky(x @ x.T + ad.eye(x.shape[0]), check=False),
    "triangle": lambda x: ad.tril(x @ x.T) + ad.trace(x @ x.T) + ad.diag(x[:, 0]),
    "cumsum": lambda x: ad.cumsum(x, 0) + ad.cumprod(x, 0),
    "sort": lambda x: ad.sort(x, 0) + ad.sort(x, 0, descending=True),
    "rearranged": lambda x: ad.roll(ad.flip(x), 1, 0) + ad.tile(x, (2, 1))[: x.shape[0]],
    "repeat": lambda x: ad.repeat(x, 2, 0),
    "pad": lambda x: ad.pad(x, 1),
    "diff": lambda x: ad.diff(x, axis=0),
    "linspace": lambda x: x * ad.linspace(0, 1, x.shape[0] + 1)[1:, None],
    "where": lambda x: ad.where(x > 0, ad.sqrt(x), 0),
    "einsum": lambda x: ad.einsum("bi,ij,cj->bc", x, W, x),
    "svd": lambda x: ad.linalg.svdvals(x @ x.T + ad.diag(ad.arange(x.shape[0]))) + x[:1, 0],
    "fft": lambda x: abs(ad.fft.fftshift(ad.fft.fft(x, axis=0))),
    "norm": lambda x: ad.linalg.norm(x, axis=0) + ad.linalg.norm(x),
    "softmax": lambda x: ad.nn.softmax(x, 0) + ad.nn.log_softmax(x) + ad.special.logsumexp(x),
    "cross_entropy": lambda x: ad.nn.sparse_softmax_cross_entropy(ad.nn.bias_add(x, W[0]), ad.argmin(x, 1)).mean(),
    "layer_norm": lambda x: ad.nn.layer_norm(ad.nn.gelu(x), W[0], W[1]),
    "attention": lambda x: ad.nn.attention(x, x, x, causal=True),
    "conv_batch": lambda x: ad.nn.max_pool(ad.nn.conv(x[:, :, None], W[:3, None]), 2),
    "conv_length": lambda x: ad.nn.conv(x[None], np.stack([W, W.T, W]), stride=2),
    "grad": ad.grad(lambda x: ad.mean(ad.sin(x @ W)) + x[0, 0] ** 3),
    "jvp": lambda x: ad.jvp(lambda x: ad.sin(x).mean(0), (x,), (x,))[1],
    "jacobian": lambda x: ad.jacobian(lambda x: ad.sin(x).mean(0))(x),
    "vmap": ad.vmap(ad.grad(lambda row: ad.sum(ad.tanh(W @ row)) * row[1])),
    "vmap_inside": lambda x: ad.vmap(lambda column: column[1:].sum() * column[-1], 1)(x),
    "scan": lambda x: ad.scan(lambda carry, row: (ad.tanh(carry @ W + row), carry * row), W[0], x)[1],
    "scan_batch": lambda x: ad.scan(lambda carry, row: (carry * row / x.shape[0], None), x, W)[0],
    "cond": lambda x: ad.cond(x.sum() > 0, ad.sin, lambda x: x / x.shape[0], x),
    "jit": ad.jit(lambda x: x[1:] / x.shape[0]),
    "checkpoint": ad.checkpoint(lambda x: ad.sin(x).mean(0)),
    "custom_gradient": _halved_gradient,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_match_the_function_at_each_size(name):
    f = FUNCTIONS[name]
    graph = ad.trace(f, ROWS)
    loaded = ad.Graph.from_json(graph.to_json())
    backward = ad.Graph.from_json(loaded.gradient().to_json())
    assert loaded == graph
    for rows in (1, 2, 5):
        x = ad.asarray(np.random.default_rng(rows).normal(size=(rows, 4)))
        expected, pullback = ad.vjp(f, x)
        cotangent = np.random.default_rng(1).normal(size=expected.shape)
        for each in (graph, loaded):
            np.testing.assert_allclose(each(x).numpy(), expected.numpy(), rtol=1e-12, strict=True)
        np.testing.assert_allclose(backward(x, cotangent)[0].numpy(), pullback(cotangent)[0].numpy(), atol=1e-10)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_graphs_and_their_gradients_export_with_unknown_sizes(name):
    graph = ad.trace(FUNCTIONS[name], ROWS)
    both = ad.trace(lambda x: (y := graph(x), graph.gradient()(x, y)), ROWS)
    if name in ("svd", "fft"):  # JAX needs to know the sizes that these work along
        with pytest.raises(ad.TraceError, match="Give the size"):
            ad.export(both)
    else:
        assert not isinstance(ad.export(both).in_avals[0].shape[0], int)


def test_slices_of_an_unknown_axis_are_pythons():
    ends = (None, 0, 1, 3, -1, -3)
    for item in itertools.starmap(slice, itertools.product(ends, ends, (1, 2, -1, -2))):
        n = Symbol("n")
        with unknown_sizes():
            formulas = slice_range(item, n.size)
        assert n.least <= 1
        for size in range(n.least, 6):
            start, length, step = (evaluate(formula, {n: size}) for formula in formulas)
            assert [start + step * i for i in range(length)] == list(range(size))[item]


@pytest.mark.parametrize(
    "text", ["(n - 3) // 2", "(6*n*m) // (2*m)", "n % 3 - (m + 1) // n", "max(n, m) * min(n, 4)", "-n // -2", "-1 % n"]
)
def test_formulas_follow_integer_arithmetic_and_print_as_they_parse(text):
    symbols = {name: Symbol(name) for name in "nm"}
    size = parse_size(text, symbols.get)
    assert parse_size(str(size), symbols.get) == size
    for n, m in itertools.product(range(1, 7), repeat=2):
        assert evaluate(size, {symbols["n"]: n, symbols["m"]: m}) == eval(text)


def test_shapes_are_inferred_as_formulas():
    graph = ad.trace(lambda x: (x.reshape(-1), ad.concat([x, W]), x[1:], x.T @ x), ad.TensorSpec(("n", 4)))
    assert [v.spec.shape for v in graph.outputs] == [("4*n",), ("n + 4", 4), ("max(n - 1, 0)", 4), (4, 4)]
    assert [v.shape for v in graph.outputs] == [(None,), (None, 4), (None, 4), (4, 4)]


def test_an_empty_batch_works():
    assert ad.trace(lambda x: (x[1:] @ W).sum(0), ROWS)(np.zeros((0, 4))).tolist() == [0] * 4


def test_a_size_used_as_a_number_keeps_float32():
    graph = ad.trace(lambda x: x / x.shape[0] * (1 / x.shape[0]), ad.TensorSpec((None,), "float32"))
    assert graph(np.ones(2, "float32")).dtype == graph.gradient().outputs[0].dtype == "float32"


@pytest.mark.parametrize(
    "f", [ad.add, ad.vmap(ad.dot), lambda x, y: x.T @ y, lambda x, y: ad.scan(lambda c, r: (c, r[0]), 0.0, (x, y))[1]]
)
def test_sizes_that_an_op_needs_equal_are_checked_and_never_broadcast(f):
    graph = ad.trace(f, ROWS, ROWS)
    np.testing.assert_allclose(graph(W, W).numpy(), f(ad.asarray(W), ad.asarray(W)).numpy())
    with pytest.raises(ValueError, match="n0 = 4"):
        graph(W, W[:1])


def test_sizes_that_nothing_relates_stay_independent():
    assert ad.trace(lambda x, y: x @ y.T, ROWS, ROWS)(W, W[:1]).shape == (4, 1)


def test_names_and_formulas_relate_sizes():
    graph = ad.trace(lambda x, y: x.reshape(-1, 2).sum(1) * y, ad.TensorSpec(("2*n",)), ad.TensorSpec(("n",)))
    assert graph([1, 2, 3, 4], [1, 10]).tolist() == [3, 70]
    with pytest.raises(ValueError, match="do not broadcast"):
        ad.trace(ad.add, ad.TensorSpec(("n",)), ad.TensorSpec(("m",)))


@pytest.mark.parametrize(("f", "least"), [(lambda x: x[2], 3), (lambda x: x[-4], 4), (lambda x: x[:2] + W[:2], 2)])
def test_what_a_trace_assumed_is_checked_at_the_call(f, least):
    graph = ad.Graph.from_json(ad.trace(f, ROWS).to_json())
    np.testing.assert_array_equal(graph(W[:least]).numpy(), f(W[:least]))
    for each in (graph, ad.trace(graph, ROWS)):
        with pytest.raises(ValueError, match=f"needs n0 >= {least}"):
            each(W[: least - 1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * len(x),
        lambda x: sum(x),
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: x if x.shape[0] > 4 else -x,
        lambda x: x if x.shape[0] == 1 else -x,
        lambda x: x + ad.ones(x.shape).numpy(),
        lambda x: x * ad.asarray(x.shape[0]).item(),
    ],
)
def test_python_that_needs_an_unknown_size_is_refused_on_its_line(f):
    with pytest.raises(ad.TraceError, match=r"test_unknown_sizes\.py"):
        ad.trace(f, ROWS)
    assert ad.ones(2).sum().item() == 2


def test_an_unknown_size_does_not_match_a_known_one():
    with pytest.raises(ValueError, match="do not broadcast"):
        ad.trace(lambda x: x + W, ROWS)


def test_a_size_cannot_be_used_after_its_trace():
    escaped = []
    ad.trace(lambda x: escaped.append(x.shape[0]), ROWS)
    for use in (ad.zeros, lambda n: ad.ones(2) * n):
        with pytest.raises(ad.TraceError, match="only inside"):
            use(escaped[0])
