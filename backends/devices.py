"""Devices by name, and moving data between them. JAX's runtime starts only when one is needed.

A name stands for one of JAX's devices ("gpu:1"), for a group of them ("gpu:0+gpu:1"), or for a custom device.
"""

import contextlib
import functools
import importlib
import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from backends.custom import Buffer, Custom
from backends.threads import wait
from backends.unchecked import Unchecked, subject_to, verified
from tape.errors import Failure
from tape.ir.types import HOST


class _Runtime:
    started = False
    usable = True  # false in a child that was forked after the start: XLA would hang there
    platforms: tuple[str, ...] = ()  # those that have been asked for their devices


class NoHostDevice(RuntimeError):
    """JAX was started without its CPU platform, so XLA cannot work on the host."""


runtime = _Runtime()
customs: dict[str, Custom] = {}
groups: dict[str, Mesh] = {}
launching = threading.RLock()  # devices of a group that got two programs in different orders would wait for each other


@functools.cache
def _by_name() -> dict[str, Any]:
    """Every device of every PJRT plug-in. With several processes, "gpu:1@3" is the second GPU of process 3."""
    runtime.started = True
    found, counts = {}, Counter[Any]()
    platforms = importlib.import_module("jax.extend.backend").backends()  # late: it adds 50 ms to an import
    runtime.platforms = tuple(platforms)
    for platform in sorted(platforms, key=lambda platform: platform != "cpu"):
        for device in jax.devices(platform):
            kind, process = device.platform.lower(), device.process_index
            name = f"{kind}:{counts[kind, process]}"
            counts[kind, process] += 1
            found[f"{name}@{process}" if jax.process_count() > 1 else name] = device
    return found


@functools.cache
def _local() -> dict[str, Any]:
    """The devices of this process, under their canonical names."""
    named = {name.removesuffix(f"@{jax.process_index()}"): device for name, device in _by_name().items()}
    return {HOST if name == "cpu:0" else name: device for name, device in named.items() if "@" not in name}


def devices(kind: str | None = None) -> list[str]:
    """The names of the devices, or of those of one kind: "cpu", others such as "gpu:0", then the custom ones.

    After `ad.distributed.initialize`, those of every process, in the same order in each.
    """
    names = [*[HOST if name == "cpu:0" else name for name in _by_name()], *customs]
    names = names if has_host_device() else [HOST, *names]
    return [name for name in names if kind is None or name.partition(":")[0] == kind.replace("cuda", "gpu")]


def device_name(device: Any) -> str:
    """The canonical name of a device. "gpu" means "gpu:0"."""
    if device in (HOST, "cpu:0"):
        return HOST
    if isinstance(device, str):
        if device in groups or device.removesuffix(":0") in customs:
            return device if device in groups else device.removesuffix(":0")
        if "+" in device:
            return group_name(device.split("+"))
        if device in _local():
            return device
    name, found = _find(device)
    if found.process_index != jax.process_index():
        raise ValueError(f"the device {name} belongs to another process. Reach it with ad.shard(x, devices).")
    return next(name for name, known in _local().items() if known is found)


def _find(device: Any) -> tuple[str, Any]:
    """The name by which every process knows one of JAX's devices, and that device."""
    name = str(device).replace("cuda", "gpu")
    name = name if ":" in name else f"{name}:0"
    for known, found in _by_name().items():
        if found is device or known in (name, f"{name}@{jax.process_index()}"):
            return known, found
    hint = ' For an NVIDIA GPU, install the "cuda" extra.' if name.startswith("gpu") else ""
    raise ValueError(f"there is no device {device!r}; the devices are {', '.join(devices())}.{hint}")


def group_name(members: Sequence[Any]) -> str:
    """The name of the device that these make together."""
    if len(members) == 1:
        return device_name(members[0])
    hint = 'Name some, such as ["gpu:0", "gpu:1"], or all of one kind, such as ad.devices("gpu").'
    if any(str(member).removesuffix(":0") in customs for member in members):
        raise ValueError(f"a tensor cannot be spread over custom devices. {hint}")
    found = dict(map(_find, members))
    if len(found) != len(members) or len({device.platform for device in found.values()}) != 1:
        raise ValueError(f"a tensor is spread over distinct devices of one kind, and got {list(members)}. {hint}")
    name = "+".join(found)
    if name not in groups:
        groups[name] = Mesh(np.array(list(found.values())), ("devices",), axis_types=(AxisType.Auto,))
    return name


def has_host_device() -> bool:
    return HOST in _local()


def jax_device(name: str) -> Any:
    """JAX's object for a device, or for the first of a group."""
    if name == HOST and not has_host_device():
        raise NoHostDevice(
            "JAX has no CPU device, which XLA needs for work on the host and for ops that call Python. "
            "Add it to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
        )
    return groups[name].devices[0] if name in groups else _local()[name]


def sharding_of(device: str, axis: int | None = None) -> Any:
    """How JAX lays an array out on a device. In a group, it is split along `axis`, or else whole on each member."""
    if device not in groups:
        return jax.sharding.make_single_device_sharding(jax_device(device))
    return NamedSharding(groups[device], PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices"))


class Distant:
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
    if type(data) is Buffer and data.custom is not customs.get(device):
        data = fetch(data)
    if type(data) in (Failure, Buffer):
        return data
    if device in customs:
        return customs[device].copy_on(data)
    if not runtime.usable or (device == HOST and not has_host_device()):
        return fetch(data)
    sharding = sharding_of(device, axis)
    array = data.array if type(data) is Distant else data
    if isinstance(array, jax.Array) and len(array.sharding.device_set) > 1:
        if device in groups and getattr(array.sharding, "mesh", None) == groups[device]:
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
    return array if array.is_fully_addressable or array.is_fully_replicated else Distant(array)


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
    if type(data) is Buffer:
        return data.fetched()
    data = verified(data)
    return np.asarray(data) if isinstance(data, jax.Array) or type(data) is Distant else data


def _finish_programs() -> None:
    """A child can read finished arrays, and would wait forever for unfinished ones."""
    wait()
    for platform in runtime.platforms if runtime.usable else ():
        for array in jax.live_arrays(platform):
            with contextlib.suppress(RuntimeError):  # its program has failed, or another thread has just donated it
                array.block_until_ready()


def _leave_runtime() -> None:
    runtime.usable = not (runtime.started or _jax_has_started())


def _jax_has_started() -> bool:
    """The user's own JAX code may have started the runtime. Setting this option to what it is raises if so."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1 if count > 0 else 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_programs, after_in_child=_leave_runtime)
