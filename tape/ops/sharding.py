"""The op that says how a tensor is laid out over a group of devices."""

from tape.ir.schema import Schema

# `axis` counts from the end, so that it is the same under `vmap`. None means whole on each device.
# It computes nothing, and means nothing outside this process.
SHARD = Schema("Shard", lambda x, *, axis: x, kind="elementwise", arity=1, linear=True, listed=False, exact=True)
