"""What was not selected contributes zero through every op and transform, in every mode and order."""

import tracemalloc

import numpy as np
import pytest

import autodiff as ad
from autodiff.testing.op_inputs import op_subject
from tests.test_every_op import DRAWN, first_case

rng = np.random.default_rng(0)
NAMES = [
    name
    for name in DRAWN
    if (schema := ad.op_schema(name)).differentiable and schema.kind != "elementwise" and name != "KrylovSolve"
]


@pytest.fixture
def on_numpy():
    with ad.execution("numpy"):
        yield


def close(actual, expected):
    for a, b in zip(ad.tree_leaves(actual), ad.tree_leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-9, 1e-11, equal_nan=False)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_of_nans_that_is_left_out_of_a_batch_adds_nothing(name, on_numpy):
    subject = op_subject(ad.op_schema(name), first_case(ad.op_schema(name)))
    f, inputs = subject.of_floats()
    loss = lambda results: sum(ad.sum(ad.sin(ad.real(y))) for y in results if y.type.inexact)
    expected = ad.grad(lambda xs: loss(f(*xs)))(inputs)
    for index in range(len(inputs)):  # this input is batched, and the others are shared

        def batched(xs):
            rows = ad.stack([xs[index] * np.nan, xs[index]])
            results = ad.vmap(lambda row: f(*xs[:index], row, *xs[index + 1 :]))(rows)
            return loss([y[1] for y in results])

        close(ad.grad(batched)(inputs), expected)


X, W = rng.normal(size=(5, 3)), rng.normal(size=(3, 3))
KEPT = np.array([True, False, True, True, False])
DIRTY = np.where(KEPT[:, None], X, [[np.nan, np.inf, -np.inf]])


@ad.custom_gradient
def layer(x, w):
    y = ad.tanh(x @ w)
    return y, lambda grad: ((grad * (1 - y * y)) @ w.T, x.T @ (grad * (1 - y * y)))


def dense(x, w):
    return ad.tanh(x @ w)


def iterated(row, w):
    return ad.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, ad.tanh(s[1] @ w)), (0, row))[1]


def stacked(x, w):
    return x[:, :, None] * x[:, None, :] + w @ w.T + np.eye(3)


MODELS = {
    "layers": lambda x, w: ad.nn.log_softmax(ad.nn.layer_norm(dense(x, w), w[0], w[1]) @ w),
    "cholesky": lambda x, w: ad.linalg.cholesky(stacked(x, w), check=False)[:, -1],
    "solve": lambda x, w: ad.linalg.solve(w, x.T).T,
    "reductions": lambda x, w: ad.prod(x * w[0], 1, keepdims=True) * ad.linalg.norm(x @ w, axis=1)[:, None],
    "convolution": lambda x, w: ad.nn.conv(x[None], w[None], padding="VALID")[0],
    "custom_gradient": layer,
    "jitted custom_gradient": ad.jit(layer),
    "checkpoint": ad.checkpoint(dense),
    "scan": lambda x, w: ad.scan(lambda carry, row: (carry * 2, dense(row, w * carry)), w[0, 0], x)[1],
    "carried through a scan": lambda x, w: ad.scan(lambda h, _: (dense(h, w), None), x, length=2)[0],
    "cond": ad.jit(lambda x, w: ad.cond(w[0, 0] < 9, dense, ad.matmul, x, w)),
    "while_loop": ad.jit(iterated),
    "chunked vmap": lambda x, w: ad.vmap(lambda row: dense(row, w), chunk_size=2)(x),
}


def losses(name):
    model = MODELS[name]
    dirty = lambda w: ad.sum(ad.where(KEPT[:, None], ad.sin(model(ad.asarray(DIRTY), w)), 0))
    return dirty, lambda w: ad.sum(ad.sin(model(ad.asarray(X), w))[KEPT])


@pytest.mark.parametrize("name", MODELS)
def test_rows_of_missing_data_reach_no_shared_weight_in_any_mode(name, on_numpy):
    dirty, clean = losses(name)
    gradient, product = ad.grad(clean)(W), ad.hvp(clean)(W, W.T)
    close(ad.grad(dirty)(W), gradient)
    close(ad.jvp(dirty, (W,), (W.T,))[1], ad.sum(gradient * W.T))
    close(ad.hvp(dirty)(W, W.T), product)
    close(ad.grad(lambda w: ad.sum(ad.grad(dirty)(w) * W.T))(W), product)


def test_the_same_when_compiled():
    names = ["layers", "cholesky", "custom_gradient", "scan", "cond", "while_loop"]
    total = lambda side: lambda w: sum(losses(name)[side](w) for name in names)
    with ad.execution("xla"):
        found = ad.jit(ad.grad(total(0)))(W).numpy()
    close(found, ad.grad(total(1))(W))


def test_later_positions_of_a_padded_sequence_add_nothing(on_numpy):
    def loss(w, x):
        windows = ad.nn.conv(x[None, :, None], ad.reshape(w, (2, 1, 1)), padding="VALID")[0, :, 0]
        return ad.sum(ad.cumprod(ad.cumsum(ad.sin(windows) * w[0]))[:2]) + ad.convolve(x, w, "valid")[0]

    close(*[ad.grad(loss)(W[0, :2], np.array([1, 2, 3, pad, pad])) for pad in (np.nan, 0.0)])


def test_a_surrogate_gradient_is_not_zeroed_by_the_structure_of_its_forward_pass(on_numpy):
    first = ad.custom_gradient(lambda x: (x * np.array([1.0, 0, 0]), lambda grad: grad + grad[::-1]))
    shifted = ad.custom_gradient(lambda x: (x, lambda grad: grad + 1))
    x = np.array([4.0, 0, 16])
    assert ad.grad(lambda x: first(ad.sqrt(x))[0])(x).tolist() == [0.25, 0, 0.125]
    assert ad.grad(lambda x: shifted(ad.sqrt(x))[0])(x).tolist() == [0.5, np.inf, 0.125]


def test_a_hook_and_a_users_op_pass_masks_on(registry, on_numpy):
    product = ad.define_op("UsersProduct")(lambda xp, x, w: x @ w)
    ad.register_gradient("UsersProduct")(lambda op, grad: (grad @ op.inputs[1].T, op.inputs[0].T @ grad))
    seen = []
    loss = lambda w, x: ad.sum(ad.hook(ad.tanh(product(x, w)), seen.append)[KEPT])
    close(ad.grad(loss)(W, DIRTY), ad.grad(loss)(W, X))
    assert len(seen) == 2


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_zeros_of_a_jacobian_are_structural(mode, on_numpy):
    x, inf = np.array([0.0, 4.0, 16.0]), np.inf
    for f, expected in [
        (lambda x: ad.cumsum(ad.sqrt(x[::-1])), [[0, 0, 0.125], [0, 0.25, 0.125], [inf, 0.25, 0.125]]),
        (lambda x: ad.stack([ad.sum(ad.sqrt(x[:2])), x[2]]), [[inf, 0.25, 0], [0, 0, 1]]),
        (lambda x: np.array([[inf, 1, 2], [3, 4, 5]]) @ x, [[inf, 1, 2], [3, 4, 5]]),
        (lambda x: ad.scan(lambda c, v: (c, ad.log(v)), 0.0, x)[1], np.diag([inf, 0.25, 0.0625])),
        (ad.checkpoint(ad.log), np.diag([inf, 0.25, 0.0625])),
        (ad.custom_gradient(lambda x: (ad.log(x), lambda grad: grad / x)), np.diag([inf, 0.25, 0.0625])),
    ]:
        assert ad.jacobian(f, mode=mode)(x).tolist() == np.array(expected).tolist()
    assert ad.hessian(lambda x: ad.sum(x**1.5))(x).tolist() == np.diag([inf, 0.375, 0.1875]).tolist()


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_jacobian_of_a_product_with_a_large_matrix_is_the_matrix_whatever_it_holds(mode, backend):
    matrix = np.random.default_rng(0).choice([1, -2, 0, np.inf, -np.inf, np.nan], (12, 12))
    np.testing.assert_array_equal(ad.jacobian(lambda x: matrix @ -x, mode=mode)(np.ones(12)), -matrix)


def test_each_example_meets_only_the_infinities_that_it_selects(backend):
    draw = np.random.default_rng(0).choice
    matrix = draw([1, -2, np.inf, -np.inf, np.nan], (12, 12), p=[0.4, 0.4, 0.09, 0.09, 0.02])
    chosen, weights = draw([True, False], (20, 12)), draw([-1.0, 0, 1, 2], (20, 12))
    slopes = ad.vmap(ad.grad(lambda x, c, w: ad.sum(ad.where(c, w * (matrix @ x), 0))), (None, 0, 0))
    with np.errstate(invalid="ignore"):
        expected = np.where(chosen[..., None], weights[..., None] * matrix, 0).sum(1)
    np.testing.assert_array_equal(slopes(np.ones(12), chosen, weights), expected)


@pytest.mark.parametrize("transform", [ad.jacobian, lambda f: ad.jacobian(f, mode="forward"), ad.hessian])
def test_an_infinite_entry_does_not_copy_a_matrix_for_each_row(transform, on_numpy):
    matrix, x = ad.ones((200, 200)), np.arange(200.0)
    f = lambda x: ad.sin(matrix @ ad.sqrt(x))
    tracemalloc.start()
    found = transform((lambda x: ad.sum(f(x))) if transform is ad.hessian else f)(x).numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(found[1:, 1:]).all() and not np.isfinite(found[0, 0]) and peak < 40 * found.nbytes


def test_a_sparse_jacobian_with_an_infinite_entry(on_numpy):
    f = lambda x: ad.log(x[1:]) + x[:-1] ** 2
    x = np.array([1.0, 0, 2, 4])
    assert ad.sparse_jacobian(f)(x).toarray().tolist() == [[2, np.inf, 0, 0], [0, 0, 0.5, 0], [0, 0, 4, 0.25]]


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_taylor_mode_and_the_laplacian_give_zero_for_what_a_selection_left_out(wrap, on_numpy):
    f, x = lambda x: ad.sum(ad.sqrt(ad.nn.relu(x) * 4)), np.array([-1.0, 4])
    close(wrap(ad.derivatives(f, 3))(x), [4, 1 / 2, -1 / 16, 3 / 128])
    close(wrap(ad.laplacian(f))(x), -1 / 16)


@pytest.mark.parametrize("undo", [ad.sum, lambda grad: grad])
def test_a_users_elementwise_rule_may_undo_broadcasting_or_not(undo, registry, on_numpy):
    scaled = ad.define_op("UsersScale", elementwise=True)(lambda xp, x, w: x * w)
    ad.register_gradient("UsersScale")(lambda op, grad: (grad * op.inputs[1], undo(grad * op.inputs[0])))
    assert ad.grad(lambda w: ad.sum(scaled(np.array([1, np.nan, 4]), w)[::2]))(2.0) == 5


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_gradient_of_a_jacobian_holds_no_matrix_for_each_row(mode, on_numpy):
    matrix = np.random.default_rng(0).normal(size=(200, 200))
    penalty = lambda w: ad.sum(ad.jacobian(lambda x: ad.sin(x @ w), mode=mode)(np.zeros(200)) ** 2)
    tracemalloc.start()
    found = ad.grad(penalty)(matrix).numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    close(found, 2 * matrix)
    assert peak < 40 * matrix.nbytes


def test_the_gradient_of_a_jacobian_ignores_a_missing_row_of_its_matrix(on_numpy):
    def penalty(scale, rows):
        features = ad.tanh(rows * scale)
        return ad.sum(ad.jacobian(lambda w: ad.sin(features @ w)[1:], mode="reverse")(np.ones(12)) ** 2)

    rows = np.random.default_rng(0).normal(size=(12, 12))
    missing = np.where(np.arange(12)[:, None] > 0, rows, np.nan)
    close(ad.grad(penalty)(0.5, missing), ad.grad(penalty)(0.5, rows))
    close(ad.jvp(lambda scale: penalty(scale, missing), (0.5,), (1.0,))[1], ad.grad(penalty)(0.5, rows))
