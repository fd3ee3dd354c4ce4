"""The layers of larger models, against formulas in NumPy and SciPy, and against PyTorch where it is installed."""

import tracemalloc

import jax
import numpy as np
import pytest
from scipy import ndimage, special

import autodiff as ad
from autodiff import nn

RNG = np.random.default_rng(0)
LABELS, CLASS_WEIGHTS = np.array([2, -100, 0, 3, 2]), np.array([0.5, 1.0, 2.0, 3.0])
SEEN = RNG.random((4, 3, 5)) < 0.6
SEEN[..., 0] = True


def first(f):
    """PyTorch's function of an image, with channels last."""
    return lambda x, *others: f(x.movedim(-1, 1), *others).movedim(1, -1)


def statistics():
    return ad.Variable(np.arange(4.0), trainable=False), ad.Variable(np.full(4, 2.0), trainable=False)


def pairs(torch):
    F, T = torch.nn.functional, torch.tensor
    image, cases = (2, 5, 6, 4), {}
    cases["conv_transpose"] = (
        lambda x, w: nn.conv_transpose(x, w, 2, 1, dilation=(1, 2), groups=2, size=(10, 13)),
        first(lambda x, w: F.conv_transpose2d(x, w.permute(3, 2, 0, 1), None, 2, 1, (1, 0), 2, (1, 2))),
        *[image, (3, 3, 3, 4)],
    )
    cases["rms_norm"] = nn.rms_norm, lambda x, s: F.rms_norm(x, (4,), s, 1e-6), image, (4,)
    cases["group_norm"] = (
        lambda *a: nn.group_norm(*a, 2),
        first(lambda x, *a: F.group_norm(x, 2, *a)),
        image,
        (4,),
        (4,),
    )
    for flag in (True, False):
        cases[f"batch_norm {flag}"] = (
            lambda *a, flag=flag: nn.batch_norm(*a, *statistics(), flag),
            first(lambda x, *a, flag=flag: F.batch_norm(x, *[T(s.numpy()) for s in statistics()], *a, flag)),
            *[image, (4,), (4,)],
        )
    for mode in ("bilinear", "bicubic", "nearest", "nearest-exact"):
        for option in [{}] + [{"align_corners": True}, {"antialias": True}] * mode.startswith("bi"):
            cases[f"resize {mode} {option}"] = (
                lambda x, mode=mode, option=option: nn.resize(x, (12, 4), mode, **option),
                first(lambda x, mode=mode, option=option: F.interpolate(x, (12, 4), mode=mode, **option)),
                image,
            )
    for options in [("bilinear", "zeros", False), ("bilinear", "border", True), ("bilinear", "reflection", False)]:
        cases[f"grid_sample {options}"] = (
            lambda *a, options=options: nn.grid_sample(*a, *options),
            first(lambda *a, options=options: F.grid_sample(*a, *options)),
            *[image, (2, 3, 7, 2)],
        )
    cases["grid_sample 3d"] = (
        nn.grid_sample,
        first(lambda *a: F.grid_sample(*a, align_corners=False)),
        (1, 3, 4, 5, 2),
        (1, 2, 3, 4, 3),
    )
    cases["grid_sample nearest"] = (
        lambda *a: nn.grid_sample(*a, "nearest"),
        first(lambda *a: F.grid_sample(*a, "nearest", align_corners=False)),
        *[image, (2, 3, 7, 2)],
    )
    cases["max_pool"] = (
        lambda x: nn.max_pool(x, 2, 2, 1, (1, 2), True),
        first(lambda x: F.max_pool2d(x, 2, 2, 1, (1, 2), True)),
        image,
    )
    cases["avg_pool"] = (
        lambda x: nn.avg_pool(x, 3, 2, 1, ceil_mode=True),
        first(lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)),
        image,
    )
    for weights in (None, CLASS_WEIGHTS):
        options = {"label_smoothing": 0.1, "reduction": "mean"}
        theirs = options | {"weight": weights if weights is None else T(weights)}
        cases[f"sparse {weights}"] = (
            lambda x, w=weights: nn.sparse_softmax_cross_entropy(x, LABELS, w, ignore_index=-100, **options),
            lambda x, theirs=theirs: F.cross_entropy(x, T(LABELS), **theirs),
            (5, 4),
        )
    cases["dense"] = (
        lambda x, y: nn.softmax_cross_entropy(x, y**2, CLASS_WEIGHTS, **options),
        lambda x, y: F.cross_entropy(x, y**2, **theirs),
        *[(5, 4), (5, 4)],
    )
    cases["binary"] = (
        lambda x, y: nn.sigmoid_cross_entropy(x, nn.sigmoid(y), CLASS_WEIGHTS, pos_weight=3, reduction="sum"),
        lambda x, y: F.binary_cross_entropy_with_logits(
            x, y.sigmoid(), T(CLASS_WEIGHTS), reduction="sum", pos_weight=T(3)
        ),
        *[(5, 4), (5, 4)],
    )
    cases["grouped queries"] = (
        lambda *a: nn.attention(*a, SEEN),
        lambda *a: F.scaled_dot_product_attention(*a, T(SEEN), enable_gqa=True),
        *[(2, 4, 3, 6), (2, 2, 5, 6), (2, 2, 5, 3)],
    )
    return cases


def test_values_and_gradients_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    for name, (ours, theirs, *shapes) in pairs(torch).items():
        arrays = [RNG.normal(size=shape) for shape in shapes]
        inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
        expected, (actual, pullback) = theirs(*inputs), ad.vjp(ours, *arrays)
        cotangent = RNG.normal(size=expected.shape)
        gradients = torch.autograd.grad(expected, inputs, torch.tensor(cotangent))
        for a, b in zip([actual, *pullback(cotangent)], [expected, *gradients], strict=True):
            np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=1e-9, atol=1e-12, err_msg=name, strict=True)


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def test_layers_follow_their_formulas(backend):
    x, scale, grid = RNG.normal(3, 1, (2, 5, 6, 4)), RNG.normal(size=4), RNG.normal(size=(2, 7, 2))
    logits, (mean, variance) = x[0, :, 0], statistics()
    targets = (0.9 * np.eye(4)[LABELS % 4] + 0.025) * CLASS_WEIGHTS * (LABELS >= 0)[:, None]
    places = ((grid[0, :, ::-1] + 1) * [5, 6] - 1).T / 2
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=np.nan)
    cases = [
        (nn.rms_norm(x, scale), x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale),
        (nn.group_norm(x, scale, 1.0, 2), standardized(x.reshape(2, 30, 2, 2), (1, 3)).reshape(x.shape) * scale + 1),
        (nn.batch_norm(x, None, scale, mean, variance, True), standardized(x, (0, 1, 2)) + scale),
        (mean, 0.9 * np.arange(4) + 0.1 * x.mean((0, 1, 2))),
        (variance, 1.8 + 0.1 * x.var((0, 1, 2), ddof=1)),
        (nn.resize(x, (8, 4)), ndimage.zoom(x, (1, 8 / 5, 4 / 6, 1), order=1, mode="nearest", grid_mode=True)),
        (
            nn.grid_sample(x, grid)[0, :, 1],
            ndimage.map_coordinates(x[0, ..., 1], places, order=1, mode="grid-constant"),
        ),
        (
            nn.avg_pool(x, (1, 2), (1, 2), dilation=2, ceil_mode=True),
            np.nanmean([padded[:, :, :5:2], padded[:, :, 2::2]], 0),
        ),
        (nn.one_hot([[2, 0]], 3), [[[0, 0, 1], [1, 0, 0]]]),
        (
            nn.sparse_softmax_cross_entropy(logits, LABELS, CLASS_WEIGHTS, ignore_index=-100, label_smoothing=0.1),
            -(targets * special.log_softmax(logits, -1)).sum(-1),
        ),
    ]
    for actual, expected in cases:
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-12)


@pytest.mark.parametrize(("padding", "size"), [("SAME", (6, 12)), ("VALID", (8, 11)), ([1, (0, 1)], (6, 10))])
def test_conv_transpose_is_the_transpose_of_conv(padding, size):
    y, w, x = (RNG.normal(size=shape) for shape in [(2, 3, 4, 5), (4, 2, 3, 5), (2, *size, 3)])
    assert ad.allclose(ad.sum(nn.conv_transpose(y, w, (2, 3), padding) * x), ad.sum(nn.conv(x, w, (2, 3), padding) * y))


def test_batch_norm_takes_a_traced_flag_and_keeps_half_precision():
    x, state, twin = RNG.normal(500, 100, (9, 4)).astype("float16"), statistics(), statistics()
    compiled = ad.jit(lambda x, training: nn.batch_norm(x, None, None, *state, training))
    for training in (True, False):
        y = compiled(x, training)
        assert y.dtype == "float16" and ad.allclose(y, nn.batch_norm(x, None, None, *twin, training), 1e-2, 1e-2)
        assert ad.allclose(ad.stack(state), ad.stack(twin))


def plain_attention(q, k, v, visible):
    scores = jax.numpy.where(visible, q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    return jax.nn.softmax(scores) @ v


@pytest.mark.parametrize(
    ("backend", "causal"), [("numpy", False), ("numpy", True), ("xla", True)], indirect=["backend"]
)
def test_attention_in_blocks_agrees_with_the_formula(backend, monkeypatch, causal):
    for name, value in {"LONG": 10, "KEPT": 10, "BLOCK_BYTES": 1, "MIN_BLOCK": 2}.items():
        monkeypatch.setattr(nn.multihead, name, value)
    arrays = [RNG.normal(size=shape).astype("float32") for shape in [(4, 7, 3), (2, 9, 3), (2, 9, 2)]]
    mask = RNG.random((7, 9) if causal else (4, 1, 9)) < 0.7
    mask[..., 0] = True
    visible = mask & np.tri(7, 9, 2 if causal else 9, dtype=bool)
    theirs = lambda q, k, v: (plain_attention(q, k.repeat(2, 0), v.repeat(2, 0), visible) ** 3).sum()
    expected = jax.jit(jax.value_and_grad(theirs, (0, 1, 2)))(*arrays)
    ours = lambda *a: ad.sum(nn.attention(*a, mask, causal, offset=2 * causal) ** 3)
    for a, b in zip(ad.tree_leaves(ad.value_and_grad(ours, (0, 1, 2))(*arrays)), ad.tree_leaves(expected)):
        np.testing.assert_allclose(a.numpy(), b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("backend", "offset"), [("numpy", 0), ("numpy", -3), ("xla", 2)], indirect=["backend"])
def test_attention_in_causal_bands_agrees_with_one_softmax(backend, monkeypatch, offset):
    q, k, v = (RNG.normal(size=shape) for shape in [(4, 9, 3), (2, 12, 3), (2, 12, 2)])
    mask = RNG.random((9, 12)) < 0.7
    mask[4] = mask[:, 1] = False
    q[0], k[:, 1], v[:, 1] = 1e3 * q[0], np.nan, np.inf
    loss = lambda *a: ad.sum(nn.attention(*a, mask, True, offset=offset) ** 3)  # an array keeps it out of the cache
    with ad.execution("numpy"):
        expected = ad.value_and_grad(loss, (0, 1, 2))(q, k, v)
    for name, value in {"MANY": 1, "MIN_BLOCK": 2}.items():
        monkeypatch.setattr(nn.multihead, name, value)
    for a, b in zip(ad.tree_leaves(ad.value_and_grad(loss, (0, 1, 2))(q, k, v)), ad.tree_leaves(expected)):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-10, equal_nan=False)


def test_the_memory_of_long_attention_is_far_below_that_of_its_scores():
    x = ad.asarray(RNG.normal(size=(8192, 4)), "float32")
    with ad.execution("numpy"):
        tracemalloc.start()
        ad.grad(lambda x: ad.sum(nn.attention(x, x, x, causal=True)))(x).block_until_ready()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8192**2 * 4 / 3


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit], ids=["eager", "jit"])
def test_decoding_with_a_cache_agrees_with_one_causal_call(wrap):
    q, k, v = (RNG.normal(size=shape) for shape in [(4, 6, 3), (2, 6, 3), (2, 6, 5)])
    cache = nn.KeyValueCache((2, 7, 3), "float64", width=5)
    step = wrap(lambda *a: nn.attention(*a, causal=True, cache=cache))
    parts = [step(q[:, a:b], k[:, a:b], v[:, a:b]) for a, b in [(0, 2), (2, 4), (4, 6)]]
    assert ad.allclose(ad.concat(parts, 1), nn.attention(q, k, v, causal=True)) and cache.length == 6
    with pytest.raises(IndexError, match="cache is full"):
        step(q[:, :2], k[:, :2], v[:, :2]).numpy()


def test_what_a_query_may_not_see_cannot_spoil_it():
    q, k, v = RNG.normal(size=(3, 4, 2))
    bad_k, bad_v, mask = k.copy(), v.copy(), np.array([True, True, False, False])
    bad_k[2], bad_v[3] = np.nan, np.inf
    for form in (mask, np.where(mask, 0, -np.inf)):
        both = ad.value_and_grad(lambda *a: ad.sum(nn.attention(*a, form) ** 2), (0, 1, 2))
        assert all(map(ad.allclose, ad.tree_leaves(both(q, bad_k, bad_v)), ad.tree_leaves(both(q, k, v))))
    y = nn.attention(q, k, bad_v, causal=True)
    assert ad.allclose(y[:3], nn.attention(q, k, v, causal=True)[:3]) and not ad.any(ad.isfinite(y[3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.conv_transpose(x, np.ones((3, 3, 4, 5))), "`out` channels"),
        (lambda x: nn.conv_transpose(x, np.ones((3, 3, 5, 4)), 2, size=9), "cannot take"),
        (lambda x: nn.group_norm(x, None, None, 3), "must divide"),
        (lambda x: nn.group_norm(x, np.ones(3), None, 1), "channels last"),
        (lambda x: nn.batch_norm(x, None, None, np.zeros(4), np.ones(4), True), "ad.Variable"),
        (lambda x: nn.batch_norm(x[:1, 0, 0], None, None, *statistics(), True), "more than one value"),
        (lambda x: nn.resize(x, (2, 6, 6, 4)), "2 spatial axes"),
        (lambda x: nn.resize(x, 6, "area"), "method must be"),
        (lambda x: nn.grid_sample(x, x), "grid_sample takes"),
        (lambda x: nn.one_hot([3], 3), "label 3"),
        (lambda x: nn.softmax_cross_entropy(x, x, np.ones(2)), "each class"),
        (lambda x: nn.softmax_cross_entropy(x, x, label_smoothing=2), "from 0 to 1"),
        (lambda x: nn.attention(x, x[:, :2], x[:, :2]), "must divide"),
        (lambda x: nn.attention(x, x, x, offset=1), "causal=True"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(np.ones((2, 3, 3, 4)))


def test_a_graph_that_resizes_can_be_saved(tmp_path):
    x, resize = ad.asarray(RNG.normal(size=(2, 5, 4, 3))), lambda x: nn.resize(x, (7, 9), "cubic")
    ad.trace(resize, x).save(tmp_path / "resize.json")
    assert ad.allclose(ad.load(tmp_path / "resize.json")(x), resize(x))
