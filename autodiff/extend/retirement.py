"""Freeing what an op closed over once it is retired: a kernel that was replaced, or a JAX function that was dropped.

Programs in the caches hold such an op, and count for little there however large its closure is. It cannot simply be
emptied, since a tape or a graph may still run it. So retired bytes age the caches, which keep what is used meanwhile.
"""

import gc
import weakref

from tape.cache import SHARED
from tape.recorder import signature_table

RETIRED_BYTES = 16 << 20  # that age the caches by one generation
_retired: list[int] = []  # a finaliser may interrupt anything, so it only adds to this


def retire_with(owner: object, nbytes: int) -> None:
    """Count `nbytes` as retired once `owner` is gone. If enough have been, age the caches now."""
    weakref.finalize(owner, _retired.append, nbytes).atexit = False
    if sum(_retired) >= RETIRED_BYTES:
        _retired.clear()
        _age_caches()


def _age_caches() -> None:
    signature_table.clear()
    for cache in SHARED.values():
        cache.age()
    gc.collect()  # a signature's traced rules may refer to it
