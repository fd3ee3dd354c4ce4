"""CustomDevice devices: a user's three functions, with their results checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from backends.constants import constant_bytes
from tape.cache import GRAPH_CAPACITY, Cache, graph_weight
from tape.errors import Failure
from tape.ir.graph import Graph
from tape.ir.types import HOST
from tape.recorder.log import separate_log


@runtime_checkable
class Asynchronous(Protocol):
    """A backend's buffer that may still be being computed."""

    def block_until_ready(self) -> object: ...


@dataclass(eq=False, slots=True)
class CustomBuffer:
    """A Value's data on a custom device. `contents` is whatever the backend gave."""

    custom: "CustomDevice"
    contents: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with separate_log():
            array = np.array(self.custom.backend.copy_off(self.contents))
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"the device {self.custom.name!r} gave {array.dtype}{list(array.shape)} for a tensor that is "
                f"{self.dtype}{list(self.shape)}. Check what `run` and `copy_off` return."
            )
        return np.asarray(array, dtype)

    def fetched(self) -> np.ndarray | Failure:
        try:
            return np.asarray(self)
        except Exception as error:
            return Failure(error, f"in copy_off of the backend {self.custom.name!r}")

    def block_until_ready(self) -> None:
        if isinstance(self.contents, Asynchronous):
            self.contents.block_until_ready()

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the host, through which its values are exported


class CustomDevice:
    """A registered backend. An error in it is raised when one of the tensors that it was to make is read.

    Args:
        present: from a stage's graph to the public graph that the backend gets, and where each of the stage's outputs
            is found in a list of that graph's inputs followed by its results.
        put: data and a device's name to the data on that device.
    """

    def __init__(
        self,
        name: str,
        backend: Any,
        present: Callable[[Graph], tuple[Any, Sequence[int]]],
        put: Callable[[Any, str], Any],
    ) -> None:
        self.name, self.backend, self.present, self.put = name, backend, present, put
        self.presented: Cache[tuple[Any, Sequence[int]]] = Cache(GRAPH_CAPACITY)

    def copy_on(self, data: Any) -> CustomBuffer | Failure:
        array = np.array(data, order="C")  # the backend may keep it, or write to it
        try:
            with separate_log():
                return CustomBuffer(self, self.backend.copy_on(array), array.shape, array.dtype)
        except Exception as error:
            return Failure(error, f"in copy_on of the backend {self.name!r}")

    def run(self, graph: Graph, inputs: list[Any]) -> list[Any]:
        """The outputs of a stage, each on the device that its type names."""
        try:
            return self._run(graph, inputs)
        except Exception as error:
            return [Failure(error, f"on the device {self.name!r}")] * len(graph.outputs)

    def _run(self, graph: Graph, inputs: list[Any]) -> list[Any]:
        found = self.presented.get(graph)
        if found is None:
            weight = graph_weight(len(graph.nodes), constant_bytes(graph))
            found = self.presented.put(graph, self.present(graph), weight)
        shown, slots = found
        contents = []
        for x, type_ in zip(inputs, graph.input_types, strict=True):
            buffer = self.put(np.asarray(x, type_.dtype) if type_.device == HOST else x, self.name)
            if type(buffer) is Failure:
                return [buffer] * len(graph.outputs)
            contents.append(buffer.contents)
        if shown.outputs:
            with separate_log():
                results = self.backend.run(shown, list(contents))
            if not isinstance(results, list | tuple) or len(results) != len(shown.outputs):
                got = f"{len(results)}" if isinstance(results, list | tuple) else f"a {type(results).__name__}"
                raise TypeError(f"`run` must return a list of {len(shown.outputs)} buffers, one per output, not {got}")
            contents += results
        outputs = []
        for slot, type_ in zip(slots, graph.output_types, strict=True):
            buffer = CustomBuffer(self, contents[slot], type_.shape, type_.dtype)
            outputs.append(buffer.fetched() if type_.device == HOST else self.put(buffer, type_.device))
        return outputs
