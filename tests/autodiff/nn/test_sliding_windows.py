"""Convolution and pooling, against loops over the windows."""

import numpy as np
import pytest

import autodiff as ad


def windows(x, window, stride, padding, dilation=1, fill=0.0):
    """`[batch, *counts, taps, channels]`."""
    rank = x.ndim - 2
    window, stride, dilation = (np.broadcast_to(sizes, rank) for sizes in (window, stride, dilation))
    spans, space = (window - 1) * dilation + 1, np.array(x.shape[1:-1])
    if padding == "SAME":
        totals = np.maximum((-(-space // stride) - 1) * stride + spans - space, 0)
        padding = list(zip(totals // 2, totals - totals // 2))
    x = np.pad(x, [(0, 0), *([(0, 0)] * rank if padding == "VALID" else padding), (0, 0)], constant_values=fill)
    counts = (np.array(x.shape[1:-1]) - spans) // stride + 1
    result = np.empty((len(x), *counts, window.prod(), x.shape[-1]), x.dtype)
    for place in np.ndindex(*counts):
        for tap, offset in enumerate(np.ndindex(*window)):
            result[:, *place, tap] = x[:, *(place * stride + offset * dilation)]
    return result


def conv(x, w, stride=1, padding="SAME", dilation=1, groups=1):
    pairs = zip(np.split(windows(x, w.shape[:-2], stride, padding, dilation), groups, -1), np.split(w, groups, -1))
    return np.concatenate([np.tensordot(a, b.reshape(-1, *b.shape[-2:])) for a, b in pairs], -1)


def check(results, tolerance):
    for index, (actual, expected) in enumerate(results):
        assert actual.shape == np.shape(expected)
        scale = tolerance * max(np.abs(expected).max(initial=0), 1)
        np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=scale, err_msg=f"result {index}")


CONVOLUTIONS = [
    ((2, 8, 1), (3, 1, 2), {"stride": 2, "dilation": 2}),
    ((2, 7, 6, 8), (3, 2, 8, 9), {"stride": (2, 3)}),
    ((1, 6, 7, 12), (3, 3, 6, 8), {"groups": 2, "padding": [(0, 3), (4, 1)], "dilation": (1, 2)}),
    ((2, 5, 5, 3), (2, 2, 1, 6), {"groups": 3, "padding": "VALID", "stride": 2}),
    ((1, 3, 4, 3, 5), (2, 2, 2, 5, 2), {}),
    ((2, 140, 2), (130, 1, 4), {"padding": "VALID", "stride": 3, "groups": 2}),
    ((0, 4, 12), (3, 12, 2), {}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_conv_and_its_gradients(backend, dtype):
    rng, results = np.random.default_rng(0), []
    for image, kernel, options in CONVOLUTIONS:
        x, dx, w, dw = (rng.normal(size=shape).astype(dtype) for shape in (image, image, kernel, kernel))
        y, pullback = ad.vjp(lambda x, w: ad.nn.conv(x, w, **options), x, w)
        grad = rng.normal(size=y.shape).astype(dtype)
        to_x, to_w = pullback(grad)
        results += [
            (y, conv(x, w, **options)),
            (ad.sum(to_x * dx), np.sum(grad * conv(dx, w, **options))),
            (ad.sum(to_w * dw), np.sum(grad * conv(x, dw, **options))),
        ]
    check(results, 500 * np.finfo(dtype).eps)


def test_conv_at_second_order_and_in_complex_numbers(backend):
    rng, options = np.random.default_rng(1), {"stride": 2, "groups": 2}
    x, dx, ex, w, dw, ew = (rng.normal(size=(*s, 2)) @ [1, 1j] for s in [(2, 5, 4)] * 3 + [(3, 2, 2)] * 3)

    def loss(arguments):
        return ad.sum(ad.abs(ad.nn.conv(*arguments, **options)) ** 2) / 2

    def pair(a, b):
        return conv(a, w, **options) + conv(x, b, **options)

    mixed = conv(dx, ew, **options) + conv(ex, dw, **options)
    expected = np.vdot(pair(dx, dw), pair(ex, ew)) + np.vdot(conv(x, w, **options), mixed)
    hx, hw = ad.vjp(ad.grad(loss), (x, w))[1]((dx, dw))[0]
    assert ad.real(ad.sum(hx * ex.conj()) + ad.sum(hw * ew.conj())).item() == pytest.approx(expected.real)


def test_vmap_gives_per_example_gradients(backend):
    rng = np.random.default_rng(2)
    xs, ws = rng.normal(size=(3, 2, 5, 4, 4)), rng.normal(size=(3, 2, 3, 2, 6))
    gradient = ad.grad(lambda x, w: ad.sum(ad.nn.max_pool(ad.nn.conv(x, w, groups=2), 2, 1) ** 2), (0, 1))
    results = []
    for axes in [(0, None), (None, 0), (0, 0)]:
        with ad.execution("numpy"):
            alone = [gradient(xs[i * (axes[0] == 0)], ws[i * (axes[1] == 0)]) for i in range(3)]
            expected = [np.stack([grad.numpy() for grad in grads]) for grads in zip(*alone)]
        results += zip(ad.vmap(gradient, axes)(xs if axes[0] == 0 else xs[0], ws if axes[1] == 0 else ws[0]), expected)
    check(results, 1e-12)


POOLS = [
    ((2, 6, 4, 3), 2, 2, "VALID"),
    ((2, 7, 5, 2), (3, 2), (2, 3), "SAME"),
    ((1, 9, 2), 2, 4, "VALID"),
    ((1, 4, 3, 5, 1), 2, 1, "SAME"),
    ((2, 7, 2), 5, 2, [(1, 3)]),
    ((1, 140, 1), 135, 1, "VALID"),
]


def test_pools_and_their_gradients_with_ties(backend):
    rng, results = np.random.default_rng(3), []
    for shape, *geometry in POOLS:
        x, dx = rng.integers(-4, 0, shape).astype(float), rng.normal(size=shape)
        seen, moved = windows(x, *geometry, fill=-np.inf), windows(dx, *geometry)
        for pool, chosen in (ad.nn.max_pool, seen == seen.max(-2, keepdims=True)), (ad.nn.avg_pool, seen > -np.inf):
            y, pullback = ad.vjp(lambda x: pool(x, *geometry), x)
            grad = rng.normal(size=y.shape)
            results.append((y, seen.mean(-2, where=chosen)))
            results.append((ad.sum(pullback(grad)[0] * dx), np.sum(grad * moved.mean(-2, where=chosen))))
    check(results, 1e-12)


def test_max_pool_keeps_nan_and_integers(backend):
    x = np.zeros((1, 8192, 1), np.float32)
    x[0, 5] = np.nan
    assert np.flatnonzero(np.isnan(ad.nn.max_pool(x, 2).numpy())).tolist() == [2]
    y = ad.nn.max_pool(np.array([[[-3], [-5], [-7]]], np.int8), 2, padding="SAME")
    assert (y.dtype, y.tolist()) == (np.int8, [[[-3], [-7]]])


def test_what_max_pool_leaves_out_contributes_exactly_zero(backend):
    x = np.array([0.0, 4, 0, 16, 0])[None, :, None]
    grad = ad.grad(lambda x: ad.sum(ad.nn.max_pool(ad.sqrt(x), 2)))(x)
    assert grad[0, :, 0].tolist() == [0, 0.25, 0, 0.125, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ad.nn.conv(x, np.ones((3, 3, 2, 4))), "in // groups"),
        (lambda x: ad.nn.conv(x, np.ones((3, 3, 4))), "with 4 axes"),
        (lambda x: ad.nn.conv(x, np.ones((5, 5, 3, 4)), padding="VALID"), "does not fit"),
        (lambda x: ad.nn.conv(x, np.ones((3, 3, 3, 4)), stride=0), "stride must be"),
        (lambda x: ad.nn.conv(x, np.ones((3, 3, 3, 4)), padding="FULL"), "padding must be"),
        (lambda x: ad.nn.max_pool(x, (2, 2, 2)), "window must be"),
        (lambda x: ad.nn.max_pool(x, 5), "does not fit"),
        (lambda x: ad.nn.avg_pool(x, 2, padding=2), "smaller than the window"),
        (lambda x: ad.nn.avg_pool(x[0, 0], 2), "batch"),
    ],
)
def test_bad_geometry_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 4, 4, 3)))
