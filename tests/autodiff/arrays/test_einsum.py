import numpy as np
import pytest

import autodiff as ad

CASES = [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("ij,jk", (2, 3), (3, 4)),
    ("bA", (2, 3)),
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("iii,i->i", (2, 2, 2), (2,)),
    ("ijij", (2, 3, 2, 3)),
    ("i,i", (3,), (3,)),
    ("i,j", (3,), (2,)),
    ("ij,ij->i", (2, 3), (2, 3)),
    ("ij,ij->", (1, 3), (2, 1)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("ij,jk->ki", (2, 0), (0, 4)),
    ("ij,j->i", (2, 1), (0,)),
    (",i->i", (), (3,)),
    ("", ()),
    ("...ij,...jk->...ik", (5, 1, 2, 3), (4, 3, 2)),
    ("i...,i...", (3, 2), (3, 4, 1)),
    ("...ii->i...", (2, 3, 3)),
    ("b h q d, b h k d -> b q h k", (2, 3, 4, 5), (2, 3, 2, 5)),
    ("ab,bc,cd,de,ea->", (2, 3), (3, 4), (4, 2), (2, 3), (3, 2)),
    ("ia,ib,ic,x->abc", (3, 2), (3, 2), (3, 2), (4,)),
]


def test_values_and_gradients_match_numpy(backend):
    rng, results = np.random.default_rng(0), []
    for subscripts, *shapes in CASES:
        arrays, tangents = ([rng.normal(size=shape) for shape in shapes] for _ in range(2))
        expected = np.einsum(subscripts, *arrays)
        weights = rng.normal(size=expected.shape)
        slopes = [np.einsum(subscripts, *arrays[:i], t, *arrays[i + 1 :]) for i, t in enumerate(tangents)]
        y, pullback = ad.vjp(lambda *xs: ad.einsum(subscripts, *xs), *arrays)
        results.append((y, expected, subscripts))
        for grad, tangent, slope in zip(pullback(weights), tangents, slopes):
            results.append((ad.sum(grad * tangent), np.sum(slope * weights), subscripts))
    for actual, expected, subscripts in results:
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-12, err_msg=subscripts, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, np.complex64])
def test_dtypes_are_numpys(dtype):
    a = np.arange(6).reshape(2, 3).astype(dtype)
    for operands in [("ij->j", a), ("ij,kj", a, a), ("ij,ij->i", a, a), ("ij,j", a, np.ones(3, np.int16))]:
        np.testing.assert_array_equal(ad.einsum(*operands).numpy(), np.einsum(*operands), strict=True)


def test_interleaved_form():
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(8.0).reshape(4, 2)
    for operands in [(a, [..., 30], b, [30, 1]), (a, [27, 3, 0], b, [0, 27], [3]), (a, [40, 2, 1])]:
        np.testing.assert_array_equal(ad.einsum(*operands, optimize="greedy").numpy(), np.einsum(*operands))


def test_the_order_avoids_large_intermediates():
    tall, wide = np.ones((200_000, 1)), np.ones((1, 200_000))
    assert ad.einsum("ij,jk,k->i", tall, wide, np.ones(200_000))[0].item() == 200_000


def test_the_result_is_a_new_tensor():
    x = ad.ones(2)
    y = ad.einsum("i->i", x)
    y += 1
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 2)], "different sizes for 'j'"),
        ("ii", [(1, 3)], "different sizes"),
        ("ij", [(2,)], "one letter for each axis"),
        ("i,i", [(2,)], "2 operands"),
        ("i->j", [(2,)], "in no operand"),
        ("i->ii", [(2,)], "twice"),
        ("i.", [(2,)], "not letters"),
        ("...i->i", [(2, 2)], "needs '...' too"),
    ],
)
def test_bad_subscripts_are_explained(subscripts, shapes, message):
    with pytest.raises(ValueError, match=message):
        ad.einsum(subscripts, *map(np.ones, shapes))
