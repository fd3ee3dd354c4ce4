"""`Graph`: a traced or loaded function that can be read, called, differentiated and saved."""

from __future__ import annotations

import functools
from typing import Any

import autodiff
from autodiff.containers.structure import flatten_any
from autodiff.graphs import drawing, nesting, ops_by_name, python_source, reader, storage, writer
from autodiff.graphs.contents import Contents
from autodiff.graphs.fields import GraphFormatError, located
from autodiff.graphs.formulas import requirements
from autodiff.graphs.gradient import gradient
from autodiff.graphs.listing import Listing, Node, Value
from tape import ops
from tape.cache import Cache
from tape.ir.types import PYTHON_SCALARS, Type, can_cast_in_place
from tape.recorder.record import scalar
from tape.recorder.replay import call, call_as_one, call_signature, unobserved
from tape.recorder.tensor import Tensor


class Graph:
    """A function as data. Get one from `ad.trace`, `ad.load` or `tape.graph`.

    Call it as the function, under any transform. Variables that the function used are read on each call.
    """

    def __init__(self, contents: Contents) -> None:
        if not isinstance(contents, Contents):
            raise TypeError("make a Graph with ad.trace(f, *specs) or ad.load(path)")
        self._contents = contents
        self._types = contents.input_types
        self._calls: Cache[Any] = Cache(32)  # by the arguments' types

    @functools.cached_property
    def _listing(self) -> Listing:
        held = self._contents
        return Listing(held.graph, held.names, len(held.constants), held.updated, held.first_backward)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The leaves of the arguments."""
        return self._listing.inputs

    @property
    def constants(self) -> dict[Value, Tensor]:
        """The arrays and Variables that the function used, each under the value that stands for it."""
        tensors = [x if x._is_state else Tensor(x._value) for x in self._contents.constants]
        return dict(zip(self._listing.constants, tensors, strict=True))

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The ops in order, each with its `op`, `inputs`, `outputs` and `attrs`."""
        return self._listing.nodes

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The leaves of the result."""
        return self._listing.outputs

    def consumers(self, value: Value) -> tuple[Node, ...]:
        """The nodes that take this value, in order."""
        return self._listing.consumers(value)

    def producer(self, value: Value) -> Node | None:
        """The node that gives this value, or None for an input or a constant."""
        return self._listing.producer(value)

    def __call__(self, *args: Any) -> Any:
        held = self._contents
        leaves, structure = flatten_any(args)
        if structure != held.arguments:
            try:
                leaves = held.arguments.flatten_up_to(args, loosely=True)
            except ValueError:
                names = held.arguments.unflatten(self.inputs)
                raise TypeError(f"the graph takes the arguments {names}, and got {structure}") from None
        inputs = list(map(_as_input, leaves, self._types))
        types = tuple([x._value.type for x in inputs])
        found = self._calls.get(types) or self._calls.put(types, call_signature(held.at(types)))
        inputs += held.constants
        if unobserved():
            results = list(call_as_one(found, [x._value for x in inputs]))
        else:
            results = list(call(found.attrs["callee"], inputs))
        for index in reversed(held.updated):
            updated = held.constants[index]
            (updated._replace if index in held.replaced else updated._rebind)(results.pop())
        return held.result.unflatten(results)

    def gradient(self) -> Graph:
        """The graph from `(*arguments, *output gradients)` to a tuple of the arguments' gradients.

        A result that is a tuple or list takes one output gradient for each item, and any other takes one, nested as
        it is. An integer argument gets zeros. Variables count as constants, and are not updated.
        """
        return Graph(gradient(self._contents))

    def to_json(self) -> str:
        """The text that `save` writes. Variables become constants, with the values that they have now."""
        with located("the graph cannot be saved"):
            text = writer.write(self._contents)
            reader.read(text)  # so that nothing is saved that would not open
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> Graph:
        """The graph in a file's text. It raises GraphFormatError, a ValueError, if that is not valid."""
        return cls(reader.read(text))

    def save(self, path: storage.Path) -> None:
        """Write the graph as JSON to a path or an fsspec URL. If that fails, an earlier file there stays whole."""
        storage.replace(path, self.to_json().encode())

    def to_python(self) -> str:
        """Source text that defines `f`, which computes this graph's result from its flat inputs with `ad` functions.

        Loops and branches stay as they are. Variables become constants, unless the graph updates them.
        """
        return python_source.source(self._contents)

    @staticmethod
    def apply_op(name: str, /, *inputs: Any, **attrs: Any) -> Any:
        """Any registered op's result, by its name. `to_python` writes this for an op with no function of its own.

        An attr that holds a graph takes one from `ad.trace`, of a function that uses no array but its arguments.
        """
        bodies = {key: value._contents for key, value in attrs.items() if isinstance(value, Graph)}
        if any(body.constants for body in bodies.values()):
            raise ValueError(f"a graph in the attrs of {name} cannot hold arrays. Make them inputs of the op.")
        return ops_by_name.apply_op(name, inputs, attrs | {key: body.graph for key, body in bodies.items()})

    def to_svg(self) -> str:
        """A picture of the graph, with repeats folded."""
        is_gradient = self._contents.first_backward is not None and len(self.outputs) <= len(self.inputs)
        return drawing.svg(self._listing, len(self.outputs) * is_gradient)

    _repr_svg_ = to_svg

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        lines = repr(self).splitlines()  # a notebook stores this text beside the picture
        if len(lines) > 60:
            lines[40:-1] = [f"    ... {len(lines) - 41} more"]
        printer.text("\n".join(lines))

    def __repr__(self) -> str:
        needs = [f"\n    # needs {formula} >= {least}" for formula, least in requirements(self._contents.symbols)]
        return repr(self._listing) + "".join(needs)

    @functools.cached_property
    def _form(self) -> tuple[Any, ...]:
        held = self._contents
        text = repr(Listing(held.graph, None, len(held.constants), held.updated))
        return text, str(nesting.to_json(held.arguments)), str(nesting.to_json(held.result))

    def __eq__(self, other: object) -> bool:
        """Whether the ops, types, nesting and constants are the same. The names of values do not count."""
        if not isinstance(other, Graph):
            return NotImplemented
        pairs = zip(self._contents.constants, other._contents.constants, strict=True)
        return self is other or (
            self._form == other._form and all(a._array().tobytes() == b._array().tobytes() for a, b in pairs)
        )

    def __hash__(self) -> int:
        return hash(self._form)

    def __reduce__(self) -> tuple[Any, ...]:
        nests = [each.unflatten(range(each.num_leaves)) for each in (self._contents.arguments, self._contents.result)]
        return autodiff.restore_graph, (self.to_json(), *nests)


def _unpickled(text: str, arguments: Any, result: Any) -> Graph:
    """What pickles of the first release call, with JAX's descriptions of the containers."""
    return autodiff.restore_graph(text, *[each.unflatten(range(each.num_leaves)) for each in (arguments, result)])


def _as_input(leaf: Any, type_: Type) -> Tensor:
    """Python numbers and lists take the input's dtype, unless that would change their kind."""
    if isinstance(leaf, Tensor):
        if not leaf._value.type.weak:
            return leaf
        x = leaf
    elif type(leaf) in PYTHON_SCALARS and PYTHON_SCALARS[type(leaf)].kind == type_.kind:
        return scalar(leaf, type_.with_shape(()))
    else:
        x = ops.asarray(leaf)
        if type(leaf) not in (*PYTHON_SCALARS, list, tuple):
            return x
    fits = can_cast_in_place(x.dtype, type_.dtype) or x.size == 0 or (x.type.kind, type_.kind) == ("i", "u")
    return ops.asarray(leaf, type_.dtype) if fits else x


def load(path: storage.Path) -> Graph:
    """The graph in a file that `Graph.save`, or any other program, wrote. `path` may be an fsspec URL.

    No code in the file is run. It raises GraphFormatError, a ValueError, if the file is not a valid graph.
    """
    try:
        return Graph.from_json(storage.read_bytes(path, reader.MAX_BYTES))
    except GraphFormatError as error:
        raise GraphFormatError(f"{path}: {error}") from None
