from typing import Any

import numpy as np

from backends.registry import Array, kernel


@kernel("Size", passes=0)
def size_(xp: Any, *, size: int) -> Array:
    return xp.asarray(size).astype(np.int64)
