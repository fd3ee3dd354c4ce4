"""The caches of programs are bounded in bytes, whatever arrays the programs have worked out."""

import gc
import tracemalloc

import numpy as np
import pytest

import autodiff as ad
from backends.kernels import control
from backends.xla import executable
from tape.cache import NODE_BYTES, Cache
from tape.ir.types import float64, type_of
from tape.recorder.tracing import graph_of


def kept_bytes(function, sizes):
    tracemalloc.start()
    try:
        with ad.execution("auto"):
            for size in sizes:
                function(ad.asarray(np.ones((size, 1000), "float32"))).block_until_ready()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@ad.grad
def by_columns(image):
    y = ad.sqrt(image)
    return ad.sum(ad.abs(y[1:] - y[:-1])[:, 1:])


@ad.grad
def interior(image):
    return ad.sum(ad.sqrt(image)[1:-1, 1:-1])


def test_a_mask_that_repeats_along_an_axis_is_kept_once():
    assert kept_bytes(by_columns, range(1000, 1010)) < 2e6  # whole, each mask is 1 MB
    image = np.ones((1000, 1000), "float32")
    image[:, 0], image[1] = 0, 4
    expected = np.zeros_like(image)
    expected[:2, 1:] = [[-0.5], [0.5]]
    np.testing.assert_array_equal(by_columns(image)[:2], expected[:2])  # column 0 is left out, with its infinite slope


@pytest.mark.parametrize("function", [interior, lambda x: ad.scan(lambda x, _: (interior(x), None), x, np.ones(1))[0]])
def test_other_masks_count_towards_the_size_of_their_cache(function, monkeypatch):
    monkeypatch.setattr("backends.planner.programs", Cache(2_000_000 // NODE_BYTES))
    monkeypatch.setattr(control, "_plans", Cache(2_000_000 // NODE_BYTES))
    assert kept_bytes(function, range(1020, 1036)) < 9e6


def test_an_entry_that_grows_pushes_others_out_sooner():
    cache = Cache(100)
    for key in range(20):
        cache.put(key, key)
        cache.grow(key, 50 * NODE_BYTES)
    assert len(cache) <= 4 and cache.get(19) == 19


def test_the_device_copies_of_an_executables_inputs_are_bounded_together():
    graph = graph_of(lambda *xs: [sum(xs)], [type_of((10_000,), float64)] * 50)
    assert 0 < len(executable.cacheable_inputs(graph)) * 80_000 <= executable.ALL_CACHED_BYTES
