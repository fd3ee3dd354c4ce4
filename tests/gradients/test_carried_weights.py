"""Weights that a loop's carry hands on unchanged: their gradients do not drift."""

import ml_dtypes
import numpy as np
import pytest

import autodiff as ad


def step(carry):
    count, w, total = carry
    return count + 1, w, total + ad.astype(w * w, ad.float32)


def looped(carry, steps, **options):
    return ad.while_loop(lambda carry: carry[0] < steps, step, carry, **options)


LOOPS = {
    "scan": lambda carry, n: ad.scan(lambda c, _: (step(c), None), carry, length=n)[0],
    "checkpointed scan": lambda carry, n: ad.scan(lambda c, _: (step(c), None), carry, length=n, checkpoint=True)[0],
    "while_loop": looped,
    "max_steps": lambda carry, n: looped(carry, n, max_steps=n + 3),
    "batched": lambda carry, n: [x[0] for x in ad.vmap(lambda n: looped(carry, n))(np.array([n, 2]))],
}


def total(w, name, steps):
    _, last, squares = LOOPS[name]((0, w, np.float32(0)), steps)
    return squares + 64 * ad.astype(last, ad.float32)


@pytest.mark.parametrize("name", LOOPS)
def test_a_half_precision_weight_in_the_carry(name, backend):
    gradient = ad.jit(ad.grad(lambda w: total(w, name, 480)))(np.ones((), ml_dtypes.bfloat16))
    assert gradient.dtype == ml_dtypes.bfloat16 and gradient.item() == 2 * 480 + 64


@pytest.mark.parametrize("name", LOOPS)
def test_its_second_derivative(name):
    with ad.execution("numpy"):
        assert ad.jit(ad.grad(ad.grad(lambda w: total(w, name, 5))))(np.float16(3)) == 10


def test_a_float32_weight_in_the_carry_of_a_long_scan():
    with ad.execution("xla"):
        gradient = ad.jit(ad.grad(lambda w: total(w, "scan", 1_000_000)))(np.float32(0.35))
    np.testing.assert_allclose(gradient, 700_064, 1e-6)


def test_what_was_not_selected_of_it_adds_nothing(backend):
    def first(x):
        return ad.scan(lambda w, _: (w, w * w), ad.sqrt(x), length=3)[1][:, 1].sum()

    assert ad.grad(first)(np.array([0, 4], np.float16)).tolist() == [0, 3]
