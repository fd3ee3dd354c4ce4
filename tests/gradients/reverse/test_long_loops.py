"""Long loops and long sums: bounded memory, and no drift in low precision."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import autodiff as ad

X = np.array([0.3, -0.7, 1.1])


def step(x, rate):
    return x + rate * ad.sin(x[::-1])


def looped(x, rate, steps, max_steps=None):
    return ad.sum(ad.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, step(s[1], rate)), (0, x), max_steps)[1])


def scanned(x, rate, steps, checkpoint=False):
    return ad.sum(ad.scan(lambda x, _: (step(x, rate), None), x, length=steps, checkpoint=checkpoint)[0])


def close(actual, expected):
    for a, b in zip(ad.tree_leaves(actual), ad.tree_leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-10)


@pytest.mark.parametrize("max_steps", [None, 10**12])
def test_a_while_loop_has_the_gradient_of_the_steps_that_it_took(max_steps, backend, monkeypatch):
    monkeypatch.setattr("gradients.reverse.recomputation.MAX_PLACES", 4)
    gradient = ad.jit(ad.grad(lambda x, rate, steps: looped(x, rate, steps, max_steps), (0, 1)))
    for steps in (0, 1, 2, 5, 70):
        found = [x.numpy() for x in gradient(X, np.array(0.05), np.array(steps))]
        with ad.execution("numpy"):
            close(found, ad.grad(scanned, (0, 1))(X, 0.05, steps))


def test_a_while_loop_can_be_batched_and_differentiated_again():
    with ad.execution("numpy"):
        loop, expected = ad.jit(lambda x: looped(x, 0.1, 5)), ad.hessian(scanned)(X, 0.1, 5)
        close(ad.hessian(loop)(X), expected)
        close(ad.grad(lambda x: ad.grad(loop)(x)[0])(X), expected[0])
        each = ad.vmap(lambda steps: ad.grad(looped)(X, 0.1, steps))(np.array([3, 0, 6]))
        close(each, ad.stack([ad.grad(scanned)(X, 0.1, steps) for steps in (3, 0, 6)]))
        with pytest.raises(ValueError, match="max_steps=100"):
            ad.jit(ad.grad(lambda x: looped(x, 0.1, 101, 100)))(X).numpy()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 9, 11])
def test_a_scan_with_checkpoints_gives_the_same(length, reverse):
    def f(x, xs, checkpoint):
        last, ys = ad.scan(lambda c, r: (step(c, r), c * r), x, xs, reverse=reverse, checkpoint=checkpoint)
        return ad.sum(last) + ad.sum(ys * np.arange(length)[:, None])

    close(*[ad.value_and_grad(f, (0, 1))(X, np.linspace(0, 1, length), flag) for flag in (True, False)])


@pytest.mark.parametrize("loop", [scanned, looped])
def test_the_memory_of_a_long_loop_is_a_fraction_of_its_history(loop, monkeypatch):
    monkeypatch.setattr("autodiff.transforms.control_flow.HISTORY_BYTES", 1 << 20)
    x, steps = np.linspace(0, 1, 5000), 900
    with ad.execution("numpy"):
        tracemalloc.start()
        ad.jit(ad.grad(lambda x: loop(x, 1e-3, steps, None)))(x).numpy()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < steps * x.nbytes / 2


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_narrow_weight_that_is_used_often_gets_all_its_gradient(dtype):
    one, count = np.ones(2, dtype), 2560
    wide = lambda x: ad.sum(ad.astype(x, ad.float32))
    for f in (
        lambda w: sum(wide(w[1]) + wide(w[0] * one[0]) for _ in range(count // 8)) * 8,
        lambda w: ad.scan(lambda total, _: (total + wide(w * one), None), np.float32(0), length=count)[0],
        lambda w: wide(w[np.arange(2 * count) % 2]),
    ):
        gradient = ad.grad(f)(one)
        assert gradient.dtype == dtype and gradient.tolist() == [count, count]


def test_the_terms_of_a_long_scan_do_not_drift():
    total = lambda w: ad.mean(ad.scan(lambda _, x: (_, w * x), 0.0, np.full(1_000_000, 0.7, np.float32))[1])
    with ad.execution("xla"):
        np.testing.assert_allclose(ad.grad(total)(np.float32(1)), 0.7, 1e-6)


@pytest.mark.parametrize(
    ("shape", "axes"), [((300_001, 2), (0,)), ((2, 300_001, 3), (1,)), ((700, 2, 600), (0, 2)), ((500, 500, 3), (0, 1))]
)
def test_single_precision_sums_do_not_drift(shape, axes):
    x, count = np.full(shape, 0.7, np.float32), np.prod([shape[axis] for axis in axes])
    with ad.execution("numpy"):
        for y in (ad.asarray(x), ad.asarray(x.T.copy()).T, ad.broadcast_to(ad.asarray(np.float32(0.7)), shape)):
            np.testing.assert_allclose(ad.mean(y, axes), 0.7, 5e-6)
            np.testing.assert_allclose(ad.linalg.vector_norm(y, axis=axes), 0.7 * count**0.5, 5e-6)


def test_a_float32_weight_that_a_python_loop_uses_often_does_not_drift():
    w, steps = ad.asarray(np.ones(2, np.float32)), 20_000
    with ad.GradientTape() as tape:
        tape.watch(w)
        doubled, total = w * 2, w
        for _ in range(steps):
            total = total + doubled * 0.7
    expected = steps * float(np.float32(0.7))
    found = tape.gradient(total, [w, doubled, total])
    np.testing.assert_allclose(found, [[2 * expected + 1] * 2, [expected] * 2, [1, 1]], rtol=3e-5)
