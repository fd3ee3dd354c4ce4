"""Activations, losses, normalisation and attention."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import autodiff as ad
from tape import ops

nn, inf = ad.nn, np.inf


def logistic(x):
    return 1 / (1 + mp.exp(-x))


ACTIVATIONS = {
    "sigmoid": (nn.sigmoid, logistic),
    "softplus": (nn.softplus, lambda x: mp.log1p(mp.exp(x))),
    "log_sigmoid": (nn.log_sigmoid, lambda x: -mp.log1p(mp.exp(-x))),
    "silu": (nn.silu, lambda x: x * logistic(x)),
    "elu": (nn.elu, lambda x: x if x > 0 else mp.expm1(x)),
    "leaky_relu": (nn.leaky_relu, lambda x: x if x > 0 else x / 100),
    "gelu": (nn.gelu, lambda x: x * mp.ncdf(x)),
    "gelu by tanh": (
        lambda x: nn.gelu(x, approximate=True),
        lambda x: x * logistic(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
    ),
    "binary loss": (lambda x: nn.sigmoid_cross_entropy(x, 1), lambda x: mp.log1p(mp.exp(-x))),
}


def slope(f):
    return ad.grad(lambda x: ad.sum(f(x)))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 3e-5), (np.float64, 1e-12)])
def test_activations_keep_relative_accuracy_to_second_order(backend, dtype, rtol):
    points = np.array([-900, -45, -12, -5, -0.3, -1e-9, 1e-9, 0.6, 3, 9, 45, 900], dtype)
    x = ad.asarray(np.tile(points, 100))  # large enough for the vectorised kernels
    results = {name: [f(x), slope(f)(x), slope(slope(f))(x)] for name, (f, _) in ACTIVATIONS.items()}
    for name, (_, exact) in ACTIVATIONS.items():
        with mp.workdps(60):
            expected = [[float(mp.diff(exact, float(t), order)) for t in points] for order in range(3)]
        actual = np.array([y.numpy()[: len(points)] for y in results[name]])
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, rtol, max(np.finfo(dtype).tiny * 1e4, 1e-55), err_msg=name)


def test_activations_at_infinity(backend):
    x = np.array([-inf, inf], np.float32)
    for f, values, slopes in [
        (nn.gelu, [0, inf], [0, 1]),
        (nn.softplus, [0, inf], [0, 1]),
        (nn.sigmoid, [0, 1], [0, 0]),
    ]:
        assert (f(x).tolist(), slope(f)(x).tolist(), slope(slope(f))(x).tolist()) == (values, slopes, [0, 0])
    assert nn.sigmoid_cross_entropy(x, [0, 1]).tolist() == [0, 0]


def test_relu_hides_what_it_leaves_out(backend):
    assert slope(lambda x: nn.relu(ad.sqrt(x)))(np.array([0.0, 4])).tolist() == [0, 0.25]


def attention(q, k, v, mask):
    return jax.nn.softmax(jnp.where(mask, q @ k.mT / np.sqrt(q.shape[-1]), -inf)) @ v


def layer_norm(x, scale, bias, eps):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps**2) * scale + bias


LABELS, MASK = np.array([[0, 3, 1], [2, 2, 0]]), np.array([True, False, True, True])
LAYERS = {
    "softmax": (lambda x: nn.softmax(x, (0, 2)), lambda x: jax.nn.softmax(x, (0, 2)), (2, 3, 4)),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), lambda x: jax.nn.log_softmax(x, 0), (2, 3)),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: jax.nn.logsumexp(x, 1), (2, 3, 4)),
    "bias last": (nn.bias_add, jnp.add, (2, 3, 4), (4,)),
    "bias second": (lambda x, b: nn.bias_add(x, b, "NCHW"), lambda x, b: x + b[:, None, None], (2, 3, 3, 3), (3,)),
    "dense loss": (nn.softmax_cross_entropy, lambda x, y: -(y * jax.nn.log_softmax(x)).sum(-1), (2, 1, 4), (3, 4)),
    "sparse loss": (
        lambda x: nn.sparse_softmax_cross_entropy(x, LABELS),
        lambda x: -(np.eye(4)[LABELS] * jax.nn.log_softmax(x)).sum(-1),
        (2, 3, 4),
    ),
    "binary loss": (nn.sigmoid_cross_entropy, lambda x, y: jax.nn.softplus(x) - x * y, (5,), (5,)),
    "layer_norm": (lambda x, s, b, e: nn.layer_norm(x, s, b, e**2), layer_norm, (2, 3, 4), (4,), (4,), ()),
    "attention": (
        lambda q, k, v: nn.attention(q, k, v, MASK, causal=True),
        lambda q, k, v: attention(q, k, v, MASK & np.tri(3, 4, dtype=bool)),
        *[(2, 3, 5), (4, 5), (2, 4, 2)],
    ),
}


def two_orders(library, f, arguments):
    gradient = library.grad(lambda xs: (f(*xs) ** 3).sum())
    return [
        f(*arguments),
        *gradient(arguments),
        *library.grad(lambda xs: sum((g**2).sum() for g in gradient(xs)))(arguments),
    ]


@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_jax_to_second_order_and_under_vmap(name):
    ours, theirs, *shapes = LAYERS[name]
    stacks = [np.random.default_rng(index).normal(size=(2, *shape)) for index, shape in enumerate(shapes)]
    with jax.enable_x64(True):
        expected = jax.jit(jax.vmap(lambda xs: two_orders(jax, theirs, xs)))(stacks)
    for backend in ("numpy", "xla"):
        with ad.execution(backend):
            alone = two_orders(ad, ours, [ad.asarray(x[0]) for x in stacks])
            together = ad.vmap(lambda xs: two_orders(ad, ours, xs))(stacks)
            for one, both, right in zip(alone, together, map(np.asarray, expected), strict=True):
                np.testing.assert_allclose(both.numpy(), right, rtol=1e-9, atol=1e-12, strict=True)
                np.testing.assert_allclose(one.numpy(), right[0], rtol=1e-9, atol=1e-12)


CONFIDENT = {
    "softmax": lambda x: -nn.softmax(x)[0],
    "log_softmax": lambda x: -nn.log_softmax(x)[0],
    "dense": lambda x: nn.softmax_cross_entropy(x, np.array([1, 0, 0])),
    "sparse": lambda x: nn.sparse_softmax_cross_entropy(x, 0),
}


@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 15), (np.float64, 60)])
def test_a_confident_prediction_keeps_its_loss_and_derivatives(backend, dtype, gap):
    x, small = np.array([gap, 0, -inf], dtype), np.exp(-gap)
    hessian = small * np.array([[1, -1, 0], [-1, 1, 0], [0, 0, 0]])
    results = {
        name: (f(x), ad.grad(f)(x), ad.hessian(f)(x), ad.jacobian(f, mode="forward")(x))
        for name, f in CONFIDENT.items()
    }
    for name, (value, gradient, curvature, forward) in results.items():
        np.testing.assert_allclose(value.numpy(), -1 if name == "softmax" else small, 1e-5, err_msg=name)
        np.testing.assert_allclose([gradient.numpy(), forward.numpy()], [-hessian[0]] * 2, 1e-5, err_msg=name)
        np.testing.assert_allclose(curvature.numpy(), hessian, 1e-5, err_msg=name)
    np.testing.assert_allclose(ad.hessian(ops.logsumexp)(x).numpy(), hessian, 1e-5)


def test_rows_that_are_not_finite(backend):
    x = np.array([[-inf, -inf], [inf, 0], [np.nan, 0], [1e300, 1e300]])
    np.testing.assert_array_equal(ops.logsumexp(x, 1).numpy(), [-inf, inf, np.nan, 1e300])
    np.testing.assert_array_equal(slope(lambda x: ops.logsumexp(x, 1))(x), [[0, 0], [1, 0], [np.nan] * 2, [0.5] * 2])
    assert ops.logsumexp(np.ones((1, 0)), 1).tolist() == [-inf]
    wide = np.zeros(5000, np.float32)
    wide[77] = np.nan
    assert np.isnan(nn.log_softmax(wide).numpy()).all()


def test_softmax_of_a_huge_product_is_finite(backend):
    x = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
    np.testing.assert_array_equal(nn.softmax(ad.asarray(x) * 1e11).numpy(), np.eye(16)[x.argmax(1)])


def test_a_query_that_sees_nothing_gives_zeros(backend):
    x, mask = np.arange(6.0).reshape(3, 2), np.array([[0, 0, 0], [1, 0, 0], [0, 0, 1]], bool)
    for form in (mask, np.where(mask, 0, -inf)):
        y, pullback = ad.vjp(lambda q, k, v: nn.attention(q, k, v, form), x, x, x)
        assert y.tolist() == [[0, 0], [0, 1], [4, 5]]
        assert [g[:, 0].tolist() for g in pullback(np.ones((3, 2)))] == [[0, 0, 0], [0, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(backend, label):
    with pytest.raises(IndexError, match=f"label {label}"):
        nn.sparse_softmax_cross_entropy(np.ones((1, 3)), [label])
    pending = nn.sparse_softmax_cross_entropy(np.ones((1, 3)), ad.asarray([label]) + 0)
    with pytest.raises(IndexError, match=f"label {label}"):
        pending.numpy()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_stays_half_and_finite(backend, dtype):
    x = ad.asarray([[300.0, -300, 0, 0], [7, 7, 7, 7]], dtype)
    layers = [nn.layer_norm, nn.softmax, nn.gelu, lambda x: nn.gelu(x, True), lambda x: nn.fake_quant(x, 1e-3, 0)]
    results = [y for f in layers for y in (f(x), slope(f)(x))]
    assert all(y.dtype == x.dtype and np.isfinite(y.tolist()).all() for y in results)
    np.testing.assert_allclose(results[0][0].tolist(), [2**0.5, -(2**0.5), 0, 0], 1e-2)


def test_fake_quant_passes_gradients_straight_through(backend):
    x = np.array([-inf, -0.3, 0.6, 1.1, 9])

    def quantised(x, scale, zero_point):
        return nn.fake_quant(x, scale, zero_point, -2, 3)

    assert quantised(x, 0.5, 1).tolist() == [-1.5, -0.5, 0.5, 1, 1]
    to_x, to_scale, to_zero = ad.jacobian(quantised, (0, 1, 2))(x, 0.5, 1.0)
    np.testing.assert_array_equal(to_x, np.diag([0, 1, 1, 1, 0]))
    np.testing.assert_allclose(to_scale, [-3, -0.4, -0.2, -0.2, 2])
    np.testing.assert_array_equal(to_zero, [-0.5, 0, 0, 0, -0.5])


def test_dropout_scales_what_it_keeps(backend):
    rng, x = ad.random.default_rng(0), np.ones(4000, np.float32)
    y, pullback = ad.vjp(lambda x: nn.dropout(x, 0.2, rng), x)
    assert (y.dtype, set(y.tolist()), y.tolist()) == (np.float32, {0, 1.25}, pullback(x)[0].tolist())
    assert np.mean(y.numpy() == 0) == pytest.approx(0.2, abs=0.02)
    assert [set(nn.dropout(x, rate, rng).tolist()) for rate in (0, 1)] == [{1}, {0}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.bias_add(x, np.ones(1)), "one element for each channel"),
        (lambda x: nn.bias_add(x, np.ones(3), "CHWN"), "data_format"),
        (lambda x: nn.softmax_cross_entropy(x, np.array([0, 1])), "use sparse_softmax"),
        (lambda x: nn.sparse_softmax_cross_entropy(x, np.eye(2, 3, dtype=int)), "use softmax_cross"),
        (lambda x: nn.sigmoid_cross_entropy(x[:, :1], x[:, 0]), "one label for each"),
        (lambda x: nn.attention(x, x.T, x), "attention takes"),
        (lambda x: nn.dropout(x, 1.5, ad.random.default_rng(0)), "from 0 to 1"),
        (lambda x: nn.fake_quant(x, 0.0, 0), "must be positive"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))
