import math
from typing import Any

import numpy as np
from jax import lax

from backends.devices import groups, sharding_of
from backends.registry import Bound, binder
from tape.ir.schema import Signature
from tape.ops.sharding import SHARD


@binder(SHARD, halves=True)
def shard(xp: Any, signature: Signature) -> Bound:
    type_, axis = signature.type, signature.attrs["axis"]
    if xp is np or type_.device not in groups:
        return lambda x: x
    count = groups[type_.device].size
    if axis is not None and math.gcd(type_.shape[axis], count) not in (1, count):
        axis = None  # XLA would split it over some of the devices, a layout that JAX 0.12 cannot name
    sharding = sharding_of(type_.device, None if axis is None else axis + type_.ndim)
    return lambda x: lax.with_sharding_constraint(x, sharding)
