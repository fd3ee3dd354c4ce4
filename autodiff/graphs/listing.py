"""A graph for reading: named values, and one node for each op however many results it has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.graphs import attrs
from autodiff.graphs.specs import TensorSpec
from tape.ir.graph import Graph
from tape.ir.schema import ITEM, Signature
from tape.ir.symbolic_sizes import Size
from tape.ir.types import Type
from tape.recorder.tensor import Tensor


class Value:
    """An input, a constant or a node's result. Its `producer` is that node, or None."""

    __slots__ = ("name", "producer", "type")

    def __init__(self, name: str, type_: Type, producer: Node | None = None) -> None:
        self.name, self.type, self.producer = name, type_, producer

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None for each unknown size. `spec.shape` has their formulas."""
        return tuple(None if type(size) is Size else size for size in self.type.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.type.shape, self.type.dtype)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


class Node:
    """One op. It is `backward` if it belongs to the backward pass of a gradient graph."""

    __slots__ = ("backward", "index", "inputs", "outputs", "signature")

    def __init__(self, signature: Signature, inputs: Iterable[Value], index: int, backward: bool) -> None:
        self.signature, self.inputs, self.index, self.backward = signature, tuple(inputs), index, backward
        several = signature.items is not None
        self.outputs = tuple(
            Value(f"v{index}_{i}" if several else f"v{index}", type_, self) for i, type_ in enumerate(signature.outputs)
        )

    @property
    def op(self) -> str:
        return self.signature.schema.name

    @property
    def attrs(self) -> dict[str, Any]:
        """An unknown size is its formula, and the body of a loop or branch is a Listing."""
        return {name: _readable(value) for name, value in attrs.public(self.signature).items()}

    def __repr__(self) -> str:
        arguments = [value.name for value in self.inputs]
        for name, value in self.attrs.items():
            text = repr(value) if isinstance(value, str) else str(value)
            arguments += [f"{name}={text}".replace("\n", "\n    ")] * (self.op != "Const" or name != "dtype")
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({', '.join(arguments)})"


def _readable(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_readable, value))
    if type(value) is dict:
        return {name: _readable(item) for name, item in value.items()}
    return Listing(value) if isinstance(value, Graph) else str(value) if type(value) is Size else value


class Listing:
    """The `inputs`, `constants`, `nodes` and `outputs` of a graph, and the `updates` that it makes to constants."""

    def __init__(
        self,
        graph: Graph,
        names: Sequence[str] | None = None,
        constants: int = 0,
        updated: Sequence[int] = (),
        first_backward: int | None = None,
    ) -> None:
        names = [f"x{index}" for index in range(graph.arity)] if names is None else names
        values: list[Any] = [Value(name, type_) for name, type_ in zip(names, graph.input_types, strict=True)]
        self.inputs, self.constants = tuple(values[: graph.arity - constants]), tuple(values[graph.arity - constants :])
        nodes: list[Node] = []
        self._consumers: dict[Value, list[Node]] = {}
        for signature, *operands in graph.nodes[graph.arity :]:
            if signature.schema is ITEM:
                values.append(values[operands[0]][signature.attrs["index"]])
                continue
            backward = first_backward is not None and len(nodes) >= first_backward
            nodes.append(node := Node(signature, [values[operand] for operand in operands], len(nodes), backward))
            values.append(node.outputs[0] if signature.items is None else node.outputs)
            for value in dict.fromkeys(node.inputs):
                self._consumers.setdefault(value, []).append(node)
        results = [values[position] for position in graph.outputs]
        self.nodes, self.outputs = tuple(nodes), tuple(results[: len(results) - len(updated)])
        self.updates = dict(zip([self.constants[i] for i in updated], results[len(self.outputs) :], strict=True))

    def consumers(self, value: Value) -> tuple[Node, ...]:
        """The nodes that take this value, in order."""
        return tuple(self._consumers.get(self._own(value), ()))

    def producer(self, value: Value) -> Node | None:
        """The node that gives this value, or None for an input or a constant."""
        return self._own(value).producer

    def _own(self, value: Value) -> Value:
        if not isinstance(value, Value):
            raise TypeError(f"expected a value, such as graph.inputs[0] or node.outputs[0], not {type(value).__name__}")
        node = value.producer
        own = node in self.nodes[node.index : node.index + 1] if node else value in self.inputs + self.constants
        if not own:
            raise ValueError(f"{value} belongs to another graph")
        return value

    def __repr__(self) -> str:
        lines = [f"graph({', '.join(map(repr, self.inputs))}):", *[f"{value} = constant" for value in self.constants]]
        first_backward = next((node for node in self.nodes if node.backward), None)
        for node in self.nodes:
            lines += ["# backward", repr(node)] if node is first_backward else [repr(node)]
        lines += [f"{constant.name} <- {value.name}" for constant, value in self.updates.items()]
        lines.append(f"return {', '.join(value.name for value in self.outputs)}")
        return "\n".join(lines).replace("\n", "\n    ")


def distinct_names(names: Iterable[str]) -> list[str]:
    """The names, changed where they would clash with each other or with those of nodes' results."""
    taken: dict[str, int] = {}
    for name in names:
        base = name = f"{name}_" if re.fullmatch(r"v\d+(_\d+)?", name) else name
        while name in taken:
            taken[base] += 1
            name = f"{base}.{taken[base]}"
        taken[name] = 0
    return list(taken)


def constant_name(x: Tensor) -> str:
    return str(getattr(x, "name", None) or "constant")
