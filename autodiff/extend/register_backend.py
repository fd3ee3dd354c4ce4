"""`register_backend`: a device of the user's own."""

from typing import Any

from autodiff.containers.structure import flatten_any
from autodiff.graphs.contents import Contents
from autodiff.graphs.graph import Graph
from autodiff.graphs.rewriting import portable, tidied
from backends.devices import customs, put
from backends.devices.custom import CustomDevice
from backends.settings import MODES
from tape.ir import graph as graphs
from tape.recorder.log import thread

__all__ = ["register_backend"]

METHODS = {
    "copy_on": "copy_on(array) -> buffer",
    "copy_off": "copy_off(buffer) -> array",
    "run": "run(graph, buffers) -> list of buffers",
}
RESERVED = ("cpu", "gpu", "cuda", "rocm", "tpu", *MODES)


def register_backend(name: str, backend: Any) -> None:
    """Add the device `name`, or replace its backend. Ops on tensors that are there go to the backend, as graphs.

    Args:
        backend: an object, or a class to make one from, with three methods. A buffer is any object that it likes.
            `copy_on(array)` gives a buffer with the values of a NumPy array, and `copy_off(buffer)` the reverse.
            `run(graph, buffers)` takes an `ad.Graph` and a buffer for each of its inputs, which it must not change,
            and gives a list with a buffer for each output. Work that comes back brings the same graph.
    """
    if not isinstance(name, str) or not name.isidentifier() or name in RESERVED:
        raise ValueError(f"a backend's name is one word, such as 'fpga', and none of {RESERVED}; got {name!r}")
    missing = [form for method, form in METHODS.items() if not callable(getattr(backend, method, None))]
    if missing:
        raise TypeError(f"the backend {name!r} needs three methods, and {backend!r} lacks {'; '.join(missing)}")
    thread.log.flush()
    customs[name] = CustomDevice(name, backend() if isinstance(backend, type) else backend, _presented, put)


def _presented(stage: graphs.Graph) -> tuple[Graph, list[int]]:
    """A stage without its copies, as a public Graph. An output that is only an input is left out of it."""
    graph = tidied(portable(stage))
    computed = [position for position in dict.fromkeys(graph.outputs) if position >= graph.arity]
    slots = {position: slot for slot, position in enumerate([*range(graph.arity), *computed])}
    names = tuple(f"x{index}" for index in range(graph.arity))
    contents = Contents(
        graphs.Graph(graph.nodes, graph.arity, computed), flatten_any(names)[1], flatten_any(computed)[1], names
    )
    return Graph(contents), [slots[position] for position in graph.outputs]
