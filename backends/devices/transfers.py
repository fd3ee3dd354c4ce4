"""Copying a Value's data to a device, and back to NumPy."""

import threading
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from backends.devices.custom import CustomBuffer
from backends.devices.names import customs, groups, has_host_device, runtime, sharding_of
from backends.devices.unchecked import Unchecked, subject_to, verified
from tape.errors import Failure
from tape.ir.types import HOST

launching = threading.RLock()  # devices of a group that got two programs in different orders would wait for each other


class MultiProcessArray:
    """An array of which other processes hold parts. Reading it gathers them, so every process has to."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(_whole(self.array), dtype)

    def block_until_ready(self) -> None:
        self.array.block_until_ready()


def put(data: Any, device: str, axis: int | None = None) -> Any:
    """Data, on a device. In a group it is split along `axis`, which must divide evenly.

    No two of JAX's arrays that this gives share memory, so an array's holders are all that can see it donated.
    """
    if type(data) is Unchecked:
        if device != HOST and device not in customs and runtime.usable:
            return subject_to(data.checks, put(data.array, device, axis))
        data = verified(data)
    if type(data) is CustomBuffer and data.custom is not customs.get(device):
        data = fetch(data)
    if type(data) in (Failure, CustomBuffer):
        return data
    if device in customs:
        return customs[device].copy_on(data)
    if not runtime.usable or (device == HOST and not has_host_device()):
        return fetch(data)
    sharding = sharding_of(device, axis)
    array = data.array if type(data) is MultiProcessArray else data
    if isinstance(array, jax.Array) and len(array.sharding.device_set) > 1:
        if device in groups and isinstance(array.sharding, NamedSharding) and array.sharding.mesh == groups[device]:
            return wrapped(_laid_out(array, sharding))
        data = _whole(array)
    elif isinstance(array, jax.Array) and array.sharding == sharding:
        return array
    alias = False if isinstance(data, jax.Array) else None
    with jax.enable_x64(True):
        if device in groups and axis is None and isinstance(data, jax.Array):  # one `device_put` would wait for it
            copies = [jax.device_put(data, member, may_alias=alias) for member in groups[device].local_devices]
            return jax.make_array_from_single_device_arrays(data.shape, sharding, copies)
        if sharding.is_fully_addressable:
            return jax.device_put(data, sharding, may_alias=alias)
        # Each process takes its own parts. `device_put` would first send them all round to compare them.
        whole = np.asarray(data)
        return wrapped(jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__))


def wrapped(array: Any) -> Any:
    """One of JAX's arrays as a Value's data, which `np.asarray` must be able to read."""
    return array if array.is_fully_addressable or array.is_fully_replicated else MultiProcessArray(array)


def _whole(array: Any) -> Any:
    """A group's array on one device of this process. `device_put` would wait for it, even if each has a copy."""
    if not array.is_fully_replicated:
        array = _laid_out(array, array.sharding.update(spec=PartitionSpec()))
    return array.addressable_data(0)


def _laid_out(array: Any, sharding: Any) -> Any:
    with launching, jax.enable_x64(True):
        return array if array.sharding.is_equivalent_to(sharding, array.ndim) else jax.device_put(array, sharding)


def fetch(data: Any) -> Any:
    """Data as the NumPy backend takes it. An XLA array on the CPU is not copied."""
    if type(data) is CustomBuffer:
        return data.fetched()
    data = verified(data)
    return np.asarray(data) if isinstance(data, jax.Array) or type(data) is MultiProcessArray else data
