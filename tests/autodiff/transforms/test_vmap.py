import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
from tape.recorder.tracing import trace

RNG = np.random.default_rng(0)
XS, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 4))


def loss(w, x):
    return ad.sum(ad.tanh(x @ w) ** 2)


@pytest.mark.parametrize("chunk_size", [None, 2, 5])
def test_per_example_gradients_match_the_closed_form(backend, chunk_size):
    y = np.tanh(XS @ W)
    actual = ad.vmap(ad.grad(loss), (None, 0), chunk_size=chunk_size)(W, XS)
    assert_allclose(actual, XS[:, :, None] * (2 * y * (1 - y * y))[:, None, :])


def test_axes_may_be_nested_negative_or_none():
    f = ad.vmap(lambda p, s: (p["x"] * p["k"] * s, p["k"] + 1), ({"x": -1, "k": None}, None), (1, None))
    scaled, shared = f({"x": XS, "k": ad.asarray(2.0)}, 3)
    assert_allclose(scaled, 6 * XS)
    assert shared.item() == 3


def test_the_gradient_of_a_vmapped_model_has_the_hand_batched_ones_products():
    def products(f):
        graph = trace(lambda w, xs: [ad.grad(f)(w, xs)], [ad.asarray(W).type, ad.asarray(XS).type]).graph
        return [op.inputs for op in graph.signatures() if op.schema.name in ("MatMul", "Scan")]

    assert products(lambda w, xs: ad.sum(ad.vmap(loss, (None, 0))(w, xs))) == products(loss)


def test_each_example_draws_its_own_random_numbers():
    rng = ad.random.default_rng(0)
    draw = ad.vmap(lambda x: x * 0 + rng.normal(size=3))
    assert len(np.unique([draw(XS).numpy(), draw(XS).numpy()])) == 30


def test_what_no_example_affects_can_be_read_inside():
    scale = ad.asarray([1.0, 2.0])
    assert_allclose(ad.vmap(lambda x: x * 2 if ad.sum(scale) > 2 else x)(XS), 2 * XS)


def test_an_empty_batch_gives_empty_results(backend):
    assert ad.vmap(ad.grad(loss), (None, 0))(W, XS[:0]).numpy().shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ad.vmap(ad.add)(XS, W), ValueError, "one batch size"),
        (lambda: ad.vmap(ad.sin)(1.0), ValueError, "in_axes"),
        (lambda: ad.vmap(ad.sin, (0, 0))(XS), ValueError, "in_axes"),
        (lambda: ad.vmap(ad.sin, out_axes=None)(XS), ValueError, "out_axes"),
        (lambda: ad.vmap(lambda x: x if x[0] > 0 else -x)(XS), ad.TraceError, r"test_vmap\.py:\d+.*ad\.where"),
        (lambda v=ad.Variable(np.zeros(3)): ad.vmap(v.assign_add)(XS), ad.TraceError, "differs between"),  # noqa: B008
    ],
)
def test_mistakes_are_explained(call, error, text):
    with pytest.raises(error, match=text):
        call()
