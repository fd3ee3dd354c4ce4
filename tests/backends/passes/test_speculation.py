"""A program runs without the masks of its derivatives until it needs them."""

import numpy as np
import pytest

import autodiff as ad
from backends.settings import settings
from tests.gradients.test_masks_through_everything import DIRTY, KEPT, W, X, close, dense


def loss(w, x):
    return ad.sum(ad.scan(lambda h, _: (dense(h, w), None), dense(x, w), length=2)[0][KEPT])


@pytest.mark.parametrize("transform", [ad.grad, lambda f: ad.jit(ad.grad(f))])
def test_a_program_has_no_masks_until_it_needs_them(transform, monkeypatch, backend):
    programs, gradient = [], transform(lambda w, x: loss(w, x) if backend == "xla" else -loss(w, x))
    monkeypatch.setattr(settings, "observer", lambda nodes, program: programs.append(program))
    has_masks = lambda: any(op.schema.name == "MaskUnselected" for op in programs[-1].graph.signatures())
    expected = gradient(W, X).numpy()
    assert not has_masks()
    close(gradient(W, DIRTY), expected)
    assert has_masks()


def test_what_would_hide_a_nan_sees_the_masked_gradient():
    signs = ad.jit(lambda w, x: ad.grad(loss)(w, x) > 0)
    assert signs(W, DIRTY).tolist() == signs(W, X).tolist()


def test_a_second_run_repeats_no_write_and_no_print(capsys):
    total = ad.ones((3, 3)).block_until_ready()
    with ad.GradientTape() as tape:
        w = ad.Variable(W)
        value = loss(w, DIRTY)
    total[0] += 1
    close(tape.gradient(value, w), ad.grad(loss)(W, X))
    assert total[0].tolist() == [2, 2, 2]
    printing = ad.jit(lambda w, x: (ad.debug_print("once"), ad.grad(loss)(w, x))[1])
    assert np.isfinite(printing(W, DIRTY).numpy()).all() and capsys.readouterr().out == "once\n"


def test_a_jacobian_under_jit_has_its_masks_for_whatever_differentiates_or_batches_it(backend):
    scale = ad.Variable(1.0)
    slopes = ad.jit(ad.jacobian(lambda x: scale * ad.sqrt(x)))
    for factor in (1.0, 2.0):
        scale.assign(factor)
        x = np.array([0.0, 4.0])
        assert slopes(x + 1)[0].tolist() == [factor / 2, 0]
        assert slopes(x).tolist() == ad.jit(slopes)(x).tolist() == [[np.inf, 0], [0, factor / 4]]
        assert ad.vmap(slopes)(x[None]).tolist() == [[[np.inf, 0], [0, factor / 4]]]
        assert ad.grad(lambda x: slopes(x)[1, 1])(x).tolist() == [0, -factor / 32]


@pytest.mark.parametrize("hidden", [1.0, np.nan, 1e200])
def test_a_gradient_for_each_example_is_checked_by_its_factors(hidden, backend):
    x, kept = np.random.default_rng(0).normal(size=(2, 16, 40)), np.arange(16) > 0
    x[:, 0] = hidden
    loss = lambda w, row, y, keep: ad.where(keep, (row @ w) @ y * y[0], 0)
    found = ad.vmap(ad.grad(loss), (None, 0, 0, 0))(np.eye(40), *x, kept).numpy()
    assert not found[0].any()
    close(found[1:], x[0, 1:, :, None] * x[1, 1:, None] * x[1, 1:, :1, None])
