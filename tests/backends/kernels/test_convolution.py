"""Each formula for a convolution, and for its gradient in the kernel, against the sum that defines them."""

import numpy as np
import pytest

import autodiff as ad
from tape.ops.windows import CONV, CONV_KERNEL_GRADIENT, span
from tape.recorder.record import apply
from tests.probes import allocated_bytes


def drawn(rng, dtype):
    """An image, a kernel and attrs, of any kind: plain, grouped, depthwise, transposed, or with many taps."""
    rank, groups = rng.choice([1, 2, 2, 3]), int(rng.choice([1, 1, 2, 3, 9]))
    channels, outputs = rng.choice([1, 1, 2, 13]), groups * rng.choice([1, 2, 5])
    choose = lambda options: tuple(map(int, rng.choice(options, rank)))
    window, ones = choose([[3, 20, 131], [1, 2, 3, 5], [1, 2]][rank - 1]), (1,) * rank
    stride, spread = [(ones, ones), (window, ones), (choose([1, 2, 3]), ones), (ones, choose([1, 2, 4])),
                      (choose([1, 2]), choose([2, 3]))][rng.integers(5)]  # fmt: skip
    dilation, padding = choose([1, 1, 1, 2]), tuple(zip(choose([0, 1, 5, -1]), choose([0, 2, -1])))
    space = [span(size, gap) + 2 + rng.integers(8) for size, gap in zip(window, dilation)]
    shapes = (rng.integers(1, 4), *space, groups * channels), (*window, channels, outputs)
    x, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)  # every sum is exact
    return x, w, {"spread": spread, "padding": padding, "dilation": dilation, "stride": stride, "groups": groups}


def defined(x, w, rng, spread, padding, dilation, stride, groups):
    """The result, a cotangent for it, and the gradient in the kernel."""
    image = np.zeros((len(x), *map(span, x.shape[1:-1], spread), x.shape[-1]), x.dtype)
    image[:, *[slice(None, None, gap) for gap in spread]] = x
    image = np.pad(image, [(0, 0), *[(before + 1, after + 1) for before, after in padding], (0, 0)])
    image = image[:, *[slice(1, -1)] * len(spread)]
    counts = [(n - span(k, d)) // s + 1 for n, k, d, s in zip(image.shape[1:], w.shape, dilation, stride)]
    y, gradient = np.zeros((len(x), *counts, w.shape[-1]), x.dtype), np.zeros_like(w)
    cotangent = rng.integers(-3, 4, y.shape).astype(x.dtype)
    for tap in np.ndindex(w.shape[:-2]):
        met = image[:, *[slice(t * d, t * d + span(n, s), s) for t, d, n, s in zip(tap, dilation, counts, stride)]]
        parts = [np.split(array, groups, -1) for array in (met, w[tap], y, cotangent, gradient[tap])]
        for inputs, weights, results, cotangents, gradients in zip(*parts):
            results += inputs @ weights
            gradients += np.tensordot(inputs, cotangents, [range(x.ndim - 1)] * 2)
    return y, cotangent, gradient


@pytest.mark.parametrize(("mode", "count"), [("numpy", 60), ("xla", 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_random_convolutions(mode, count, dtype):
    rng, pairs = np.random.default_rng(list(dtype.encode())), []
    with ad.execution(mode):
        for _ in range(count):
            x, w, attrs = drawn(rng, dtype)
            y, cotangent, gradient = defined(x, w, rng, **attrs)
            x, w, cotangent = map(ad.asarray, (x, w, cotangent))
            pairs.append((apply(CONV, x, w, **attrs), y, attrs))
            pairs.append((apply(CONV_KERNEL_GRADIENT, x, cotangent, window=w.shape[:-2], **attrs), gradient, attrs))
        for actual, expected, attrs in pairs:
            np.testing.assert_array_equal(actual.numpy(), expected, str(attrs), strict=True)


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "groups"),
    [((2, 6, 44, 3), (3, 3, 1, 6), 1, 3), ((2, 300, 2), (67, 1, 2), 3, 2), ((2, 7, 6, 9), (3, 2, 9, 2), 1, 1),
     ((2, 5, 4, 12), (1, 1, 12, 7), 2, 1)],
    ids=["uneven runs", "many taps", "few outputs", "one tap"],
)  # fmt: skip
def test_the_shapes_that_have_formulas_of_their_own(backend, image, kernel, stride, groups):
    rng, rank = np.random.default_rng(0), len(image) - 2
    x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in (image, kernel))
    attrs = {"spread": (1,) * rank, "padding": ((1, 0),) * rank, "dilation": (1,) * rank, "stride": (stride,) * rank}
    y, cotangent, gradient = defined(x, w, rng, **attrs, groups=groups)
    found = apply(CONV_KERNEL_GRADIENT, x, cotangent, window=w.shape[:-2], **attrs, groups=groups)
    np.testing.assert_array_equal(apply(CONV, x, w, **attrs, groups=groups).numpy(), y, strict=True)
    np.testing.assert_array_equal(found.numpy(), gradient, strict=True)


def test_the_input_gradient_of_a_patch_embedding_spreads_no_zeros():
    x, w = ad.asarray(np.ones((1, 128, 128, 3))), ad.asarray(np.ones((16, 16, 3, 64)))
    gradient = ad.grad(lambda x: ad.sum(ad.nn.conv(x, w, stride=16, padding="VALID")))
    with ad.execution("numpy"):
        assert allocated_bytes(lambda: gradient(x).block_until_ready(), 1 << 16) < 20 * x.nbytes
    assert (gradient(x).numpy() == 64).all()
