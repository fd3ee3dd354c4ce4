"""Devices by name. JAX's runtime starts only when one of its devices is needed.

A name stands for one of JAX's devices ("gpu:1"), for a group of them ("gpu:0+gpu:1"), or for a custom device.
"""

import functools
import importlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from backends.devices.custom import CustomDevice
from tape.ir.types import HOST


class _Runtime:
    started = False
    usable = True  # false in a child that was forked after the start: XLA would hang there
    platforms: tuple[str, ...] = ()  # those that have been asked for their devices


class NoHostDevice(RuntimeError):
    """JAX was started without its CPU platform, so XLA cannot work on the host."""


runtime = _Runtime()
customs: dict[str, CustomDevice] = {}
groups: dict[str, Mesh] = {}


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
