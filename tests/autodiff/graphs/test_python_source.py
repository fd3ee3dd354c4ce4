import ast
import json

import numpy as np
import pytest

import autodiff as ad
from autodiff.testing import check_gradient
from autodiff.testing.packing import inexact
from tests import op_programs

X, W = np.array([0.3, -1.2, 0.7]), np.arange(9.0).reshape(3, 3) / 10


def defined(graph):
    exec(graph.to_python(), namespace := {})
    return namespace["f"]


def assert_same(graph, *inputs):
    ours, theirs = [], []
    ad.tree_map(lambda a, b: (ours.append(a), theirs.append(b)), defined(graph)(*inputs), graph(*inputs))
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-5 if a.dtype.itemsize < 8 else 1e-12, strict=True)


@pytest.mark.parametrize("name", op_programs.NAMES)
def test_text_of_every_op_and_its_gradient_gives_the_graphs_results(name):
    with ad.execution("numpy"):
        for subject in op_programs.subjects(name, ["float32"]):
            for part in op_programs.with_gradient(subject) if any(map(inexact, subject.inputs)) else [subject]:
                graph = ad.trace(lambda *xs: list(part.function(*xs)), *part.inputs)
                if "<function" not in repr(graph):  # a solver on the host
                    assert_same(graph, *part.inputs)


def test_backward_pass_reads_as_a_formula_and_can_be_edited_into_a_rule():
    text = ad.trace(lambda x: x * ad.sin(2 * x), ad.TensorSpec((None,))).gradient().to_python()
    assert "ad.cos(" in text and "apply_op" not in text
    exec(text, namespace := {})
    check_gradient(ad.custom_gradient(lambda x: (x * ad.sin(2 * x), lambda g: namespace["f"](x, g))), X, max_examples=3)


def test_loops_stay_loops(backend):
    def model(xs, h):
        h, ys = ad.scan(lambda h, x: (ad.tanh(W @ h + x), ad.sum(h)), h, xs)
        h = ad.cond(h[0] > 0, lambda: h * 2, lambda: -h)
        return {"h": h, "ys": [ys]}

    xs = np.random.default_rng(0).normal(size=(500, 3))
    graph = ad.trace(model, xs, X)
    text = graph.gradient().to_python()
    assert text.count("ad.scan(") == 2 and len(text.splitlines()) < 60
    assert_same(graph, xs, X)
    expected = graph.gradient()(xs, X, {"h": X, "ys": [xs[:, 0]]})
    np.testing.assert_allclose(defined(graph.gradient())(xs, X, X, xs[:, 0])[0], expected[0], rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[1:] - x[:-1],
        lambda x: ad.mean(x[::-1] * ad.arange(x.shape[0])),
        lambda x: ad.concat([x[::2], x[-1:], x[3:0:-2]]).reshape(1, -1),
        lambda x: ad.scan(lambda c, row: (c * row, c), 1.0, x)[1],
    ],
)
def test_unknown_sizes_come_from_the_inputs(f):
    graph = ad.trace(f, ad.TensorSpec(("lambda_",)))
    for x in (np.arange(1.0, 6), np.arange(1.0, 9)):
        assert_same(graph, x)
        assert_same(graph.gradient(), x, graph(x).numpy())


def test_precedence_constants_and_weak_types_are_kept():
    table = np.random.default_rng(0).normal(size=100).astype("float32")

    def f(x, rate):
        a = (-x) ** 2 - (x - (x - 0.1)) / (x * -3) + -(x**2)
        return a * rate, (x < 0) == (a > np.inf), ad.where(x > 0, 1, -np.inf), x[0] * table, x * np.float64(0.1), rate

    assert_same(ad.trace(f, X.astype("float32"), 0.5), X.astype("float32"), 0.25)


def test_updated_variables_are_updated_by_the_text():
    total = ad.Variable(1.0)

    def f(x):
        before = total * 1
        total.assign_add(x)
        return before

    f = defined(ad.trace(f, 0.0))
    assert [f(2.0).item(), f(3.0).item(), f(0.0).item(), total.item()] == [1, 3, 6, 1]


@pytest.mark.parametrize(
    "name", ["x=print('ran')", "a\nprint('ran')#", "'''\"\\", "ad", "class", "v999", "1", "\uff41\uff44"]
)
def test_names_from_a_file_stay_text(name, capsys):
    def f(x, i):
        return {"KEY": ad.custom_gradient(lambda x: (ad.sin(x), lambda g: g))(x * W)[i]}

    text = ad.trace(f, ad.TensorSpec((3,), name="NAME"), np.array([1])).to_json()
    for marker in ("NAME", "KEY", "<lambda>"):
        text = text.replace(f'"{marker}"', json.dumps(name))
    graph = ad.Graph.from_json(text)
    assert_same(graph, X, np.array([2]))
    assert not capsys.readouterr().out
    assert "print" not in {node.id for node in ast.walk(ast.parse(graph.to_python())) if isinstance(node, ast.Name)}


def test_users_op_is_written_by_its_name(bessel):
    assert_same(ad.trace(lambda x: bessel(x, order=2), X).gradient(), X, X)


def test_what_text_cannot_hold_is_refused():
    for f in (ad.from_jax(abs), ad.implicit(lambda z, p: z**3 - p, lambda p: np.cbrt(p))):
        with pytest.raises(ad.GraphFormatError, match="cannot be written"):
            ad.trace(f, X).to_python()


def test_op_by_name_is_checked():
    with pytest.raises(IndexError):
        ad.Graph.apply_op("Gather", X, np.array([3])).numpy()
    with pytest.raises(TypeError, match="takes the attrs"):
        ad.Graph.apply_op("Sin", X, axis=0)
