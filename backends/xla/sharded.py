"""A graph on a group of devices: one program, which XLA partitions to suit the layout of its inputs."""

from collections.abc import Callable
from typing import Any

import jax

from backends.devices import MultiProcessArray, groups, launching, put, sharding_of, wrapped
from backends.devices.unchecked import Unchecked
from backends.xla.executable import Executable
from tape.ir.graph import Graph
from tape.ir.schema import INPUT, TO_DEVICE
from tape.ops.sharding import SHARD


def split_axis(graph: Graph, position: int) -> int | None:
    """The axis along which a node asks to be split, if its group can store it so. Parts must be equal."""
    op = graph.nodes[position][0]
    if op.schema is not SHARD or op.attrs["axis"] is None or op.type.device not in groups:
        return None
    return None if op.type.shape[op.attrs["axis"]] % groups[op.type.device].size else op.attrs["axis"] + op.type.ndim


def unwrapped(data: Any) -> Any:
    while type(data) in (MultiProcessArray, Unchecked):
        data = data.array
    return data


def layout(array: Any) -> int | None:
    """The axis along which an array is split, or None if each device has all of it."""
    if not isinstance(array, jax.Array):
        return None
    sizes = zip(array.sharding.shard_shape(array.shape), array.shape, strict=True)
    return next((axis for axis, (part, whole) in enumerate(sizes) if part != whole), None)


class Partitioned:
    """Calling it starts every device, and waits for none unless the graph has a flag. It is compiled per layout."""

    def __init__(self, graph: Graph, device: str, compile: Callable[..., Executable]) -> None:
        self.graph, self.device, self.compile = graph, device, compile
        self.arrays = [index for index in range(graph.arity) if graph.nodes[index][0].schema is INPUT]
        self.resident = [index for index in self.arrays if graph.nodes[index][0].type.device == device]
        self.staying = [slot for slot, type_ in enumerate(graph.output_types) if type_.device == device]
        self.executables: dict[tuple[int | None, ...], Executable] = {}
        # An array that comes only to be split is sent in parts.
        self.arriving: dict[int, int | None] = {}
        for position, (op, *operands) in enumerate(graph.body, graph.arity):
            if op.schema is SHARD and graph.nodes[operands[0]][0].schema is TO_DEVICE:
                self.arriving[graph.nodes[operands[0]][1]] = split_axis(graph, position)

    def __call__(self, inputs: list[Any]) -> list[Any] | None:
        arguments, axes = list(inputs), list(map(self.arriving.get, range(len(inputs))))
        for index in self.resident:
            axes[index] = layout(unwrapped(inputs[index]))
        with launching:
            for index in self.arrays:
                arguments[index] = unwrapped(put(inputs[index], self.device, axes[index]))
            executable = self.executables.get(tuple(axes))
            if executable is None:
                layouts = [sharding_of(self.device, axis) for axis in axes]
                executable = self.executables[tuple(axes)] = self.compile(self.graph, self.device, layouts)
            results = executable(arguments)
            if results is None:
                return None
            for slot in self.staying:
                alone = len(results[slot].sharding.device_set) == 1  # nothing told XLA of the group
                results[slot] = put(results[slot], self.device) if alone else wrapped(results[slot])
        return results
