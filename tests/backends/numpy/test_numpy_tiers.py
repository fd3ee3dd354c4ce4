"""NumPy runs a program op by op, then by a plan, then as a generated function. Users cannot tell them apart."""

import numpy as np
import pytest
import scipy.special

import autodiff as ad
from backends import costs
from tests.probes import allocated_bytes

RUNS = costs.CODEGEN_RUNS + 3


@pytest.fixture(autouse=True)
def on_numpy():
    with ad.execution("numpy"):
        yield


def test_shared_weights_and_tables_get_every_term_in_every_tier():
    rng = np.random.default_rng(0)
    table, w, words = rng.normal(size=(7, 5)), rng.normal(size=(5, 5)), [3, 1, 3, 6]

    def loss(table, w):
        rows = [table[word] for word in words]
        return (
            ad.sum(w) + sum(ad.sum(row @ w) for row in rows) + ad.sum(table[np.array([0, 0])]) + ad.sum(w * table[:5])
        )

    to_table = np.outer(np.bincount(words, minlength=7), w.sum(1)) + np.pad(w, [(0, 2), (0, 0)])
    to_table[0] += 2
    for _ in range(RUNS):
        gradients = ad.grad(loss, (0, 1))(table, w)
        np.testing.assert_allclose(gradients[0], to_table)
        np.testing.assert_allclose(gradients[1], 1 + table[words].sum(0)[:, None] + table[:5])


def test_a_first_gradient_of_many_rows_of_a_large_table_makes_the_table_once():
    table = ad.asarray(np.ones((5000, 64)))
    gradient = ad.grad(lambda table: sum(ad.sum(ad.sin(table[7 * row])) for row in range(60)))
    assert allocated_bytes(lambda: gradient(table).block_until_ready(), table.nbytes // 2) < 3 * table.nbytes


def test_an_error_in_a_hot_program_spoils_only_what_depends_on_it():
    x = ad.asarray([1.0, 2.0, 3.0])

    def step(index):
        results = x[ad.asarray(index) + 0], x * 2
        ad.grad(ad.sum)(x)  # a cut
        return results

    for _ in range(RUNS):
        assert step(1)[0].item() == 2
    bad, good = step(5)
    assert good.tolist() == [2, 4, 6]
    with pytest.raises(IndexError, match="index 5"):
        bad.item()


def test_a_hot_program_writes_into_no_array_that_is_still_wanted():
    x = ad.asarray([1.0, 2.0, 3.0])

    def f(x):
        y = +x
        y[0] = 5.0
        z = +y
        z[1] = 7.0
        z[2] = y[1]
        return ad.sum(y * z)

    for _ in range(RUNS):
        value, gradient = ad.value_and_grad(f)(x)
        assert (value.item(), gradient.tolist(), x.tolist()) == (45, [0, 10, 2], [1, 2, 3])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("other", [0.0, -0.0, 2.0])
def test_a_large_selection_keeps_every_bit(dtype, other):
    x = np.resize(np.array([1.5, np.nan, -np.inf, -0.0, -3], dtype), 5001)
    chosen = np.arange(5001) % 3 == 0
    for arguments in [(x, other), (other, x)]:
        assert ad.where(chosen, *arguments).numpy().tobytes() == np.where(chosen, *arguments).tobytes()


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 2), (0, 1, 2)])
def test_a_sum_by_a_product_is_a_sum(axes):
    x = np.random.default_rng(0).normal(size=(5, 4, 6)).transpose(1, 2, 0).copy()
    x[1, 2, 3], x[3, 0, 0] = np.inf, np.nan
    np.testing.assert_allclose(ad.sum(x, axes), x.sum(axes), strict=True)
    np.testing.assert_allclose(ad.sum(ad.asarray(x).T, axes), x.T.sum(axes), strict=True)


@pytest.mark.parametrize("scale", [1, 29, 31, 500])
def test_softmax_and_its_loss_are_accurate_on_both_sides_of_the_shortcut(scale):
    logits = (scale * np.array([[1, -1, 0.3], [-1, -0.9, -1], [1, 1, 0.99]])).astype("float32")
    wide, labels = logits.astype(float), np.array([0, 2, 1])
    np.testing.assert_allclose(ad.nn.softmax(logits), scipy.special.softmax(wide, -1), rtol=1e-5, atol=1e-37)
    others = np.where(np.eye(3)[labels] > 0, -np.inf, wide - wide[range(3), labels][:, None])
    expected = np.logaddexp(0, scipy.special.logsumexp(others, -1))
    np.testing.assert_allclose(ad.nn.sparse_softmax_cross_entropy(logits, labels), expected, rtol=1e-5, atol=1e-37)


def test_a_kernel_of_several_passes_covers_every_block():
    x = np.linspace(-5, 5, 2 * 50_001).reshape(2, -1)
    np.testing.assert_allclose(ad.nn.sigmoid(ad.asarray(x).T), scipy.special.expit(x.T))


def test_a_sum_of_a_broadcast_does_not_write_it_out():
    wide = ad.broadcast_to(np.ones(200), (20_000, 200))
    assert allocated_bytes(lambda: (ad.sum(wide, 0) + ad.sum(wide, 1)[:200]).block_until_ready(), 1 << 20) == 0
