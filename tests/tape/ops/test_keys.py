"""Reads and writes by any of NumPy's keys: values, gradients and batching, against NumPy itself."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import autodiff as ad


@st.composite
def keys(draw):
    """A shape and a key for it, mixing every kind of entry. NumPy may still refuse it."""
    shape = draw(npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    picked = draw(npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3))
    bound = st.none() | st.integers(-6, 6)
    key, axis, ellipsis = [], 0, False
    while axis < len(shape) and len(key) < 6 and draw(st.integers(0, 7)) < 7:
        kind = draw(st.sampled_from(["array", "slice", "int", "array", "slice", "mask", "new", "ellipsis", "flag"]))
        size = max(shape[axis], 1)
        if kind == "slice":
            key.append(slice(draw(bound), draw(bound), draw(st.sampled_from([None, 1, 2, -1, -3]))))
        elif kind == "int":
            key.append(draw(st.sampled_from([int, np.int32]))(draw(st.integers(-size, size - 1))))
        elif kind == "array":
            part = draw(npst.broadcastable_shapes(picked, max_dims=len(picked), min_side=0 if 0 in picked else 1))
            key.append(draw(npst.arrays(np.int16, part, elements=st.integers(-size, size - 1), fill=st.nothing())))
        elif kind == "mask":
            key.append(draw(npst.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))], fill=st.nothing())))
            axis += key[-1].ndim - 1
        elif kind == "ellipsis" and not ellipsis:
            key.append(...)
            axis, ellipsis = axis + draw(st.integers(0, len(shape) - axis)) - 1, True
        else:
            key.append(draw(st.booleans()) if kind == "flag" else None)
            axis -= 1
        axis += 1
    return shape, key[0] if len(key) == 1 and draw(st.booleans()) else tuple(key)


def converted(key, convert):
    if isinstance(key, tuple):
        return tuple(converted(item, convert) for item in key)
    return convert(key) if isinstance(key, np.ndarray) else key


def accesses(x, values, key):
    written, added, filled = (np.copy(x) if isinstance(x, np.ndarray) else ad.copy(x) for _ in range(3))
    written[key] = values
    np.add.at(added, key, values)
    filled[key] = values.sum()
    return x[key], written, added, filled


def check(shape, key, convert):
    random = np.random.default_rng(0)

    def draw(shape):  # small whole numbers, so that every sum is exact
        return random.integers(-99, 99, shape).astype(float)

    x = draw(shape)
    try:
        part = np.shape(x[key])
    except IndexError:
        with pytest.raises(IndexError):
            ad.asarray(x)[converted(key, convert)].numpy()
        return
    values, ours = draw(part), converted(key, convert)
    expected = accesses(x, values, key)
    weights = tuple(draw(np.shape(y)) for y in expected)

    def run(x, values):
        results, pullback = ad.vjp(lambda *inputs: accesses(*inputs, ours), x, values)
        return results, pullback(weights)

    results, (dx, dvalues) = ad.vmap(run)(np.stack([x, -x]), np.stack([values, -values]))
    for actual, alone, wanted in zip(results, run(x, values)[0], expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), np.stack([wanted, -wanted]), strict=True)
        np.testing.assert_array_equal(alone.numpy(), wanted, strict=True)
    # The accesses are linear, so the gradient is their transpose.
    total = sum(np.vdot(w, y) for w, y in zip(weights, expected, strict=True))
    assert np.vdot(dx[1], x) + np.vdot(dvalues[1], values) == total


@hypothesis.settings(max_examples=120)
@hypothesis.given(keys(), st.sampled_from([np.asarray, ad.asarray]))
def test_any_key_works_as_in_numpy(case, convert):
    with ad.execution("numpy"):
        check(*case, convert)


@hypothesis.settings(max_examples=8)
@hypothesis.given(keys())
def test_any_key_works_on_xla(case):
    with ad.execution("xla"):
        check(*case, ad.asarray)


def test_indices_may_differ_between_the_examples_of_a_batch(backend):
    x, rows = np.arange(24.0).reshape(2, 3, 4), np.array([[2, 2], [-1, 0]])

    def f(x, rows):
        return *accesses(x, x[:2, 1:3] * 2, (rows, slice(1, 3))), x[rows[0], None, ::-1], x[rows[1], rows]

    for actual, *expected in zip(ad.vmap(f)(x, rows), *map(f, x, rows), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected)


@pytest.mark.parametrize(
    "key", [3, -4, [0, 3], (0, 0, 0), 1.0, [0.5], "a", (..., ...), [True, False], 2**64, [[0], [0, 1]]]
)
def test_a_bad_key_raises_at_once(key):
    with pytest.raises((IndexError, ValueError)):
        ad.ones((3, 2))[key]


def test_lists_ranges_and_tensors_are_keys_and_slice_bounds():
    x, i = np.arange(12.0).reshape(3, 4), ad.asarray(0) + 1
    t = ad.asarray(x)
    pairs = [
        (t[[2, 0]], x[[2, 0]]), (t[[]], x[[]]), (t[range(2), (1, 3)], x[range(2), (1, 3)]), (t[[i, 0]], x[[1, 0]]),
        (t[i : i + 2, ::i], x[1:3]), (t[[True, False, True]], x[::2]), (t[t > 4], x[x > 4]), (t[np.uint8(2)], x[2]),
    ]  # fmt: skip
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@pytest.mark.parametrize("shape, mask_shape", [((3, 2), (0,)), ((3, 2), (3, 0)), ((3, 2), (0, 2)), ((0, 1), (0, 0))])
def test_an_empty_axis_of_a_mask_matches_any_axis(backend, shape, mask_shape):
    values, mask = np.ones(shape), np.zeros(mask_shape, bool)
    for key in (mask, ad.asarray(mask)):
        x = ad.asarray(values)
        assert np.asarray(x[key]).shape == values[mask].shape
        np.testing.assert_array_equal(ad.grad(lambda x, key=key: ad.sum(x[key]))(x), np.zeros(shape))
        x[key] = 5.0
        np.testing.assert_array_equal(x, values)
