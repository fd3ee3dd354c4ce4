import functools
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
PACKED = 128  # up to this many counters, arithmetic on one long Python integer is faster than a hundred NumPy calls
WORD = 0xFFFFFFFF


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
            wrapped = low >> (32 - bits)
            low <<= bits
            low |= wrapped
            low ^= high
        high += keys[group % 3]
        low += keys[(group + 1) % 3] + group
    return (high.astype(np.uint64) << 32) | low.astype(np.uint64)


@functools.cache
def _lanes(count: int) -> tuple[int, int]:
    """Integers of `count` lanes of 64 bits: one with 1 in each lane, and one with each lane's number."""
    return sum(1 << 64 * lane for lane in range(count)), sum(lane << 64 * lane for lane in range(count))


def _packed_threefry(key: int, count: int) -> np.ndarray:
    """`threefry` of the first counters. Each word has a lane of a Python integer, whose upper half takes carries."""
    ones, counters = _lanes(count)
    mask, first, second = ones * WORD, key >> 32, key & WORD
    keys = first, second, first ^ second ^ PARITY
    high, low = first * ones, (second * ones + counters) & mask
    for group in range(1, 6):
        for bits in ROTATIONS[1 - group % 2]:
            high += low
            low <<= bits
            low = ((low | low >> 32) ^ high) & mask
        high += keys[group % 3] * ones
        low = (low + (keys[(group + 1) % 3] + group) * ones) & mask
    return np.frombuffer(((high & mask) << 32 | low).to_bytes(8 * count, "little"), "<u8").astype(np.uint64)


@kernel(RANDOM_BITS, passes=100)
def random_bits(xp: Any, key: Array, *, shape: Shape) -> Array:
    if xp is np and not key.ndim and math.prod(shape) <= PACKED:
        return _packed_threefry(int(key), math.prod(shape)).reshape(shape)
    keys, counters = key[..., None], xp.arange(math.prod(shape), dtype=np.uint64)
    if xp is np and counters.size > BLOCK:
        bits = np.concatenate(
            [threefry(keys, part) for part in np.split(counters, range(BLOCK, counters.size, BLOCK))], -1
        )
    else:
        bits = threefry(keys, counters)
    return bits.reshape((*key.shape, *shape))
