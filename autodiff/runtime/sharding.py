"""`shard`: a tensor spread over several devices."""

from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import flatten
from backends.devices import devices as devices_of_kind
from backends.devices import group_name, groups
from backends.xla.sharded import layout, unwrapped
from tape import ops
from tape.ir.types import PYTHON_SCALARS
from tape.ops.sharding import SHARD
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor

__all__ = ["shard", "shard_shapes"]


def shard(x: Any, devices: str | Iterable[Any], axis: int | None = 0) -> Any:
    """`x`, or each array in a nest of them, split along `axis` over the devices. Gradients flow back through it.

    The result has the shape of `x`, and its device is the group, such as "gpu:0+gpu:1". Ops on it run on all the
    members at once, and tensors and Variables on the host join in.

    Args:
        devices: names from `ad.devices()`, or a kind such as "gpu" for all of those, or another tensor's `.device`.
        axis: None gives each device a whole copy.
    """
    if isinstance(devices, str):
        devices = devices_of_kind(devices) or [devices]
    if not isinstance(devices, Iterable):
        raise TypeError(f"ad.shard takes a list of devices, such as ad.devices()[:2], not {devices!r}")
    device = group_name(list(devices))
    numbers = isinstance(x, list) and all(type(leaf) in PYTHON_SCALARS for leaf in flatten_any(x)[0])
    leaves, structure = flatten(ops.asarray(x) if numbers else x, "the value to shard")
    results = []
    for leaf in leaves:
        from_end = None if axis is None else normalize_axis_index(axis, leaf.ndim, f"sharding {leaf.type}") - leaf.ndim
        if device in groups:
            results.append(apply(SHARD, ops.move(leaf, device), axis=from_end))
        else:
            results.append(ops.array(leaf, device=device))
    return structure.unflatten(results)


def shard_shapes(x: Any) -> dict[str, tuple[int, ...]]:
    """The shape of the part of a tensor that each of its devices holds. It computes the tensor."""
    x = as_tensor(x)
    if x.device not in groups:
        return {x.device: x.shape}
    axis, members = layout(unwrapped(thread.log.read(x))), x.device.split("+")
    return dict.fromkeys(members, tuple(n // len(members) if i == axis else n for i, n in enumerate(x.shape)))
