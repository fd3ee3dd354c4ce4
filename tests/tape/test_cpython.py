"""Reference counts permit writes in place, so they must be exact on every supported Python."""

from types import SimpleNamespace

import numpy as np

from tape.cpython import MANY, attribute_holders, item_holders, memory_holders


def test_each_other_reference_counts_once():
    items, owner = [object()], SimpleNamespace(x=object())
    for _ in range(100):  # past the point at which the interpreter specialises the code
        counts = item_holders(items, 0), attribute_holders(owner, "x")
        assert counts == (0, 0)
    held = items[0], owner.x, owner.x
    counts = item_holders(items, 0), attribute_holders(owner, "x")
    assert counts == (1, 2) and held


def test_memory_is_free_only_if_no_other_array_can_reach_it():
    base = np.zeros(4)
    arrays = [np.zeros(4), np.zeros(4)[1:], base[1:], base, np.broadcast_to(0.0, 4), np.frombuffer(bytearray(8)), 1.5]
    counts = [memory_holders(arrays, index) for index in range(len(arrays))]
    assert counts == [0, 0, MANY, 2, MANY, MANY, MANY]
