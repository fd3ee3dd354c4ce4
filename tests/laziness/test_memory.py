"""Memory stays flat, temporaries die early, and element-by-element loops copy nothing."""

import gc
import sys
import weakref

import numpy as np
import pytest

import autodiff as ad
from tape.cache import Cache
from tape.collector import GENERATIONAL
from tests.probes import allocated_bytes, counting, peak_bytes

SIZE = 200_000
BYTES = 8 * SIZE


@pytest.fixture(autouse=True)
def on_numpy():
    with ad.execution("numpy"):
        yield


def test_a_million_steps_that_read_nothing_run_in_flat_memory():
    x, one, blocks = ad.zeros(2), ad.asarray([1.0, 1.0]), []
    with ad.execution("auto"), counting() as added:
        for _ in range(200):
            for _ in range(5000):
                x = x + one
            blocks.append(sys.getallocatedblocks())
        assert x.tolist() == [1e6, 1e6]
    assert max(blocks[100:]) < max(blocks[:100]) + 100_000  # a leak of one object a step would add 500,000
    assert added.compilations <= 6


def test_a_loop_that_feeds_in_large_arrays_and_reads_nothing_holds_few_of_them():
    array = np.ones(SIZE)

    def loop():
        total = ad.zeros(SIZE)
        for _ in range(400):
            total = total + array
        assert total[0].item() == 400

    assert peak_bytes(loop) < 120 * BYTES


def test_the_pieces_of_a_loop_that_the_budget_cuts_repeat(monkeypatch):
    monkeypatch.setattr("tape.recorder.log.NODE_BUDGET", 200)
    x, expected = ad.asarray([0.5, 0.25]), np.array([0.5, 0.25])
    with ad.execution("xla"), counting() as added:
        for _ in range(600):
            x = ad.sin(x) + ad.cos(x) * 0.5 - 0.1
            expected = np.sin(expected) + np.cos(expected) * 0.5 - 0.1
        np.testing.assert_allclose(x, expected)
    assert added.xla_runs > 15
    assert added.compilations <= 3  # the first piece, the last, and all the others


def test_shapes_that_never_come_back_are_forgotten(monkeypatch):
    monkeypatch.setattr("tape.recorder.signature_table.MAX_SIGNATURES", 200)
    for cache in [x for x in gc.get_objects() if type(x) is Cache]:
        monkeypatch.setattr(cache, "_capacity", min(cache._capacity, max(cache._capacity // 50, 100)))
    gradient, blocks = ad.grad(lambda x: ad.sum(ad.sin(x) * x)), []
    for first in (1, 601):
        for size in range(first, first + 600):
            gradient(np.ones(size))
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 600 * 20  # keeping a shape takes some hundreds of objects


def test_a_cache_is_bounded_and_keeps_what_is_in_use():
    cache = Cache(10)
    cache.put("busy", 1)
    for key in range(1000):
        cache.put(key, key)
        assert cache.get("busy") == 1
    assert len(cache) <= 20


def test_a_step_leaves_nothing_for_the_cycle_collector():
    w = ad.Variable([1.0, 2.0])

    def step():
        with ad.GradientTape() as tape:
            loss = ad.sum(ad.sin(w) * w)
        w.assign_sub(0.1 * tape.gradient(loss, w) + ad.grad(ad.sum)(w))
        loss.item()

    for _ in range(5):
        step()
    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            step()
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_a_computed_tensor_and_a_spent_tape_let_go_of_their_inputs():
    x = ad.asarray(np.ones(SIZE))
    data = weakref.ref(x._value.data)
    with ad.GradientTape() as tape:
        tape.watch(x)
        y = ad.sum(ad.sin(x))
    gradient = tape.gradient(y, x).block_until_ready()
    del x
    assert data() is None
    assert gradient.shape == (SIZE,)


def test_each_temporary_is_freed_at_its_last_use():
    x = ad.asarray(np.ones(SIZE))

    def chain():
        y = x
        for _ in range(30):
            y = ad.sin(y) * ad.cos(y) + ad.flip(y)
        y.block_until_ready()

    assert peak_bytes(chain) < 4.5 * BYTES


VIEWS = {
    "reshape": lambda xp, x: xp.reshape(x, (2, -1)),
    "slice": lambda xp, x: x[1:],
    "transpose": lambda xp, x: xp.reshape(x, (2, -1)).T,
    "flip": lambda xp, x: x[::-1],
    "broadcast": lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
    "copy": lambda xp, x: +x,
    "real": lambda xp, x: xp.real(x),
    "stop_gradient": lambda xp, x: ad.stop_gradient(x) if xp is ad else x,
}


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_buffer_is_not_reused_while_something_views_it(name, computed):
    values = np.linspace(0, 1, 10_000)
    x, y, z = (ad.asarray(values) * factor for factor in (2, 3, 4))
    kept, also_kept, view = (VIEWS[name](ad, each).copy() for each in (x, y, z))  # NumPy's kernels still give views
    if computed:
        kept.block_until_ready()
    x = -x  # each of these could write into a buffer that has just lost a holder
    y[5] = -1
    view[1] = -1
    view = -view
    np.testing.assert_array_equal(kept, VIEWS[name](np, values * 2))
    np.testing.assert_array_equal(also_kept, VIEWS[name](np, values * 3))
    np.testing.assert_array_equal(z, values * 4)


def reads(x, pause):
    total = 0.0
    for i in range(40):
        total = total + x[i] * x[i + 1]
        pause(total)
    return total


def gathers(x, pause):
    return sum(pause(ad.sum(x[np.array([i, i + 1])] ** 2)) for i in range(40))


def writes(x, pause):
    y = ad.zeros_like(x)
    for i in range(40):
        y[i] = x[i] * 2
        pause(y)
    return ad.sum(y)


def recurrence(x, pause):
    x = ad.array(x)
    for i in range(40):
        x[i + 1] = ad.sin(x[i])
        pause(x)
    return x[40]


@pytest.mark.parametrize("pause", [lambda x: x, ad.Tensor.block_until_ready], ids=["lazy", "reading"])
@pytest.mark.parametrize("loop", [reads, gathers, writes, recurrence])
def test_a_loop_over_elements_does_not_copy_the_array_at_each_step(loop, pause):
    x = ad.asarray(np.ones(SIZE))
    assert allocated_bytes(lambda: loop(x, pause).item(), at_least=SIZE) <= 4 * BYTES
    assert allocated_bytes(lambda: ad.grad(loop)(x, pause).block_until_ready(), at_least=SIZE) <= 12 * BYTES


@pytest.mark.skipif(not GENERATIONAL, reason="this Python has no generations to promote to")
def test_a_long_gradient_promotes_nothing_to_the_oldest_generation_and_leaves_the_collector_as_it_was(request):
    def chain(x):
        for _ in range(10_000):
            x = -x
        older.append(gc.get_count()[2])
        return x

    older, thresholds, ours = [], (700, 10, 10), gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*ours))
    gc.set_threshold(*thresholds)
    gc.collect()
    assert ad.grad(chain)(1.0).item() == 1
    assert older == [0]
    assert gc.get_threshold() == thresholds
