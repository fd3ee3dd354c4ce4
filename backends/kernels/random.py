import math
from typing import Any

import numpy as np

from backends.registry import Array, kernel
from tape.ir.types import Shape
from tape.ops.random import RANDOM_BITS

# Threefry-2x32 with 20 rounds: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA
BLOCK = 1 << 15  # NumPy encrypts this many counters at a time, so that its hundred passes stay in the cache


def _halves(words: Array) -> tuple[Array, Array]:
    return (words >> 32).astype(np.uint32), words.astype(np.uint32)


def threefry(key: Array, counters: Array) -> Array:
    first, second = _halves(key)
    keys = first, second, first ^ second ^ PARITY
    high, low = _halves(counters)
    high, low = high + first, low + second
    for group in range(1, 6):
        for bits in ROTATIONS[1 - group % 2]:
            high += low
            low = ((low << bits) | (low >> (32 - bits))) ^ high
        high += keys[group % 3]
        low += keys[(group + 1) % 3] + group
    return (high.astype(np.uint64) << 32) | low.astype(np.uint64)


@kernel(RANDOM_BITS, passes=100)
def random_bits(xp: Any, key: Array, *, shape: Shape) -> Array:
    keys, counters = key[..., None], xp.arange(math.prod(shape), dtype=np.uint64)
    if xp is np and counters.size > BLOCK:
        bits = np.concatenate(
            [threefry(keys, part) for part in np.split(counters, range(BLOCK, counters.size, BLOCK))], -1
        )
    else:
        bits = threefry(keys, counters)
    return bits.reshape((*key.shape, *shape))
