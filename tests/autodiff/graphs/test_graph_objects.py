import collections
import copy
import pickle

import numpy as np
import pytest

import autodiff as ad

X = np.random.default_rng(0).normal(size=(5, 3))
W = np.random.default_rng(1).normal(size=(3, 3))
Pair = collections.namedtuple("Pair", "first second")


def loss(x, w):
    hidden = ad.tanh(x @ w)
    return ad.sum(hidden * hidden, 1).mean()


@pytest.fixture(scope="module")
def graph():
    return ad.trace(loss, ad.TensorSpec((None, 3)), W)


def test_nodes_have_ops_values_attrs_producers_and_consumers(graph):
    assert [node.op for node in graph.nodes] == ["MatMul", "Tanh", "Mul", "Sum", "Mean"]
    product, tanh, square, total, mean = graph.nodes
    assert [(v.name, v.shape, v.dtype) for v in product.inputs] == [("x", (None, 3), float), ("w", (3, 3), float)]
    assert total.attrs == {"axes": (1,)}
    assert graph.consumers(tanh.outputs[0]) == (square,)
    assert graph.consumers(graph.outputs[0]) == ()
    assert (graph.producer(graph.outputs[0]), graph.producer(graph.inputs[0])) == (mean, None)
    assert "v3: float64[n0] = Sum(v2, axes=(1,))" in str(graph)
    with pytest.raises(ValueError, match="another graph"):
        graph.consumers(graph.gradient().outputs[0])


def test_an_op_with_several_results_is_one_node():
    (node,) = ad.trace(lambda a: ad.linalg.slogdet(a)[1], W).nodes
    assert (node.op, len(node.outputs)) == ("LogMatrixDeterminant", 2)


def test_an_array_in_place_of_a_function_gives_the_matrix_trace():
    assert ad.trace(W, offset=1).item() == pytest.approx(np.trace(W, 1))


TRANSFORMS = {
    "call": lambda f: f(X, W),
    "grad": lambda f: ad.grad(f, 1)(X, W),
    "hessian": lambda f: ad.hessian(f, 1)(X, W),
    "jvp": lambda f: ad.jvp(f, (X, W), (X, W))[1],
    "vmap": lambda f: ad.vmap(ad.grad(f), (0, None))(X[:, None], W),
    "jit": lambda f: ad.jit(ad.grad(f))(X, W),
    "trace": lambda f: ad.trace(lambda x: f(x[1:], W), ad.TensorSpec(("m", 3)))(X),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_graph_transforms_as_its_function_does(graph, name):
    np.testing.assert_allclose(TRANSFORMS[name](graph).numpy(), TRANSFORMS[name](loss).numpy(), atol=1e-14)


def test_the_gradient_graph_matches_the_closed_form(graph, backend):
    hidden = np.tanh(X @ W)
    inner = 3 * 2 * hidden * (1 - hidden**2) / len(X)
    dx, dw = graph.gradient()(X, W, 3.0)
    np.testing.assert_allclose(dx.numpy(), inner @ W.T)
    np.testing.assert_allclose(dw.numpy(), X.T @ inner)


def test_the_gradient_graph_marks_its_backward_pass_and_has_a_gradient():
    backward = ad.trace(lambda x: ad.sin(ad.exp(x)), np.array(0.5)).gradient()
    assert [node.op for node in backward.nodes if not node.backward] == ["Exp"]
    e = np.exp(0.5)
    assert backward.gradient()(0.5, 1.0, 1.0)[0].item() == pytest.approx(e * np.cos(e) - e * e * np.sin(e))


def test_integer_arguments_and_results_pass_no_gradient():
    backward = ad.trace(lambda x, i: (x[i], i + 1), X[0], np.array([2, 2])).gradient()
    assert [g.tolist() for g in backward(X[0], [2, 2], [1.0, 2.0], [0, 0])] == [[0, 0, 3], [0, 0]]


def test_nesting_is_kept_in_calls_gradients_and_files():
    def f(params, pair):
        return {"y": [params["w"] * pair.first, None], "z": (pair.second + params["b"][0],)}

    arguments = ({"w": X[0], "b": [X[1]]}, Pair(X[2], X[3]))
    graph = ad.trace(f, *arguments)
    assert [value.name for value in graph.inputs] == ["params.w", "params.b[0]", "pair.first", "pair.second"]
    for each in (graph, ad.Graph.from_json(graph.to_json())):
        assert ad.tree_map(ad.Tensor.tolist, each(*arguments)) == ad.tree_map(np.ndarray.tolist, f(*arguments))
        params, pair = each.gradient()(*arguments, f(*arguments))
        np.testing.assert_allclose(params["w"].numpy(), X[0] * X[2] ** 2)
        np.testing.assert_allclose(pair[1].numpy(), X[3] + X[1])
        with pytest.raises(TypeError, match="takes the arguments"):
            each({"w": X[0], "c": [X[1]]}, arguments[1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X,), TypeError, "takes the arguments"),
        ((X[0], W), ValueError, r"input x is float64\[n0, 3\], and got float64\[3\]"),
        ((X.T, W), ValueError, r"got float64\[3, 5\]"),
        ((X, W.astype("float32")), TypeError, "astype"),
    ],
)
def test_wrong_arguments_are_named(graph, arguments, error, message):
    with pytest.raises(error, match=message):
        graph(*arguments)


def test_python_numbers_fit_their_inputs():
    graph = ad.trace(lambda x, rate: x * rate, ad.TensorSpec((), "float32"), 0.5)
    assert (graph(3, 2).item(), graph(3.0, 2.0).dtype) == (6, "float32")
    with pytest.raises(TypeError, match="int32"):
        ad.trace(ad.negative, ad.TensorSpec((), "int32"))(1.5)


def test_variables_are_read_on_each_call_and_frozen_in_files():
    w, offset = ad.Variable(2.0, name="w"), ad.asarray(1.0)
    graph = ad.trace(lambda x: w * x + offset, np.array(0.0))
    saved = ad.Graph.from_json(graph.to_json())
    w.assign(5.0)
    offset += 100
    with ad.GradientTape() as tape:
        y = graph(3.0)
    assert (y.item(), tape.gradient(y, w).item(), saved(3.0).item()) == (16, 3, 7)
    assert [value.name for value in saved.constants] == ["w", "constant"]


def test_updates_happen_on_each_call_even_after_loading():
    rng = ad.random.default_rng(0)
    graph = ad.trace(lambda x: ad.nn.dropout(x, 0.5, rng), ad.TensorSpec((None,)))
    loaded = ad.Graph.from_json(graph.to_json())
    draws = [[each(np.ones(40)).tolist() for _ in range(2)] for each in (graph, loaded)]
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def test_a_result_is_a_new_tensor():
    x = ad.asarray(X[0])
    first, second = ad.trace(lambda x: (x, x), x)(x)
    first += 1
    assert second.tolist() == x.tolist() == X[0].tolist()


def test_graphs_compare_by_content_and_pickle(graph):
    assert len({graph, ad.trace(lambda a, b: loss(a, b), ad.TensorSpec((None, 3)), W), copy.deepcopy(graph)}) == 1
    assert ad.trace(lambda x: x @ W, X) != ad.trace(lambda x: x @ W.T, X) != graph
    assert ad.trace(lambda x: x * 0.0, X) != ad.trace(lambda x: x * -0.0, X)
    assert pickle.loads(pickle.dumps(ad.trace(lambda x: Pair(x, -x), 1.0)))(2.0).second.item() == -2


def test_a_tape_gives_its_graph_even_after_its_gradient():
    w, x = ad.Variable(W, name="w"), ad.asarray(X)
    for _ in range(2):
        with ad.GradientTape() as tape:
            hidden = ad.tanh(x @ w)
            hidden.numpy()
            y = ad.sum(hidden * 2)
        w.assign_sub(tape.gradient(y, w))
    assert [node.op for node in tape.graph.nodes] == ["MatMul", "Tanh", "Const", "Mul", "Sum"]
    assert [value.name for value in tape.graph.inputs] == ["w", "x1"]
    assert tape.graph(W, X).item() == pytest.approx(2 * np.tanh(X @ W).sum())


def test_a_tapes_graph_says_that_it_lacks_a_python_gradient_function():
    w = ad.Variable(2.0)
    with ad.GradientTape() as tape:
        ad.custom_gradient(lambda x: (x * x, lambda grad: grad))(w)
    assert tape.graph(3.0).item() == 9
    with pytest.raises(ad.GradientError, match="does not hold it"):
        tape.graph.gradient()
