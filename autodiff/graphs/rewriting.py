"""Building a graph again op by op, with every type inferred afresh."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, TO_DEVICE, Schema, input_node, signature
from tape.ir.symbolic_sizes import Size, Symbol, evaluate, larger
from tape.ir.types import Type, bool_, type_of
from tape.ops.control import CUSTOM_GRADIENT, PRINT, untraced
from tape.ops.creation import SIZE
from tape.ops.sharding import SHARD
from tape.recorder.record import IDENTITY
from tape.recorder.tracing import CONSTANT, constant_attrs


class Rewriter:
    """An emitter that keeps the order of ops, and repeats. Subclasses change `op`."""

    def __init__(self, inputs: Sequence[Type]) -> None:
        self.nodes: list[Node] = [input_node(type_) for type_ in inputs]
        self.arity = len(self.nodes)

    def add(self, node: Node) -> int:
        if node[0].schema is ITEM:
            return node[1] + 1 + node[0].attrs["index"]
        return self.op(node[0].schema, node[1:], node[0].attrs)

    def op(self, schema: Schema, operands: Sequence[int], attrs: dict[str, Any]) -> int:
        """Append an op, followed by its results if it has several."""
        made, position = signature(schema, tuple(map(self.type, operands)), **attrs), len(self.nodes)
        self.nodes += [(made, *operands), *[(item, position) for item in made.items or ()]]
        return position

    def type(self, position: int) -> Type:
        return self.nodes[position][0].type

    def rewritten(self, graph: Graph) -> Graph:
        outputs = graph.emit(self, range(self.arity))
        return Graph(self.nodes, self.arity, outputs)


def with_graphs(attrs: dict[str, Any], rewrite: Callable[[Graph], Graph]) -> dict[str, Any]:
    return {name: rewrite(value) if isinstance(value, Graph) else value for name, value in attrs.items()}


class _Specialiser(Rewriter):
    def __init__(self, inputs: Sequence[Type], values: Mapping[Symbol, Any], maximum: Callable[..., Any]) -> None:
        self.values, self.maximum = values, maximum
        super().__init__([self._bound(type_) for type_ in inputs])

    def _bound(self, value: Any) -> Any:
        if type(value) is Size:
            return evaluate(value, self.values, self.maximum)
        if type(value) is tuple:
            return tuple(map(self._bound, value))
        if isinstance(value, Type):
            return type_of(self._bound(value.shape), value.dtype, value.device, value.weak)
        return specialised(value, self.values, maximum=self.maximum) if isinstance(value, Graph) else value

    def op(self, schema: Schema, operands: Sequence[int], attrs: dict[str, Any]) -> int:
        attrs = {name: self._bound(value) for name, value in attrs.items()}
        if schema is SIZE and type(attrs["size"]) is int:
            schema, attrs = CONSTANT, constant_attrs(attrs["size"], SIZE.infer(**attrs))
        return super().op(schema, operands, attrs)


def specialised(
    graph: Graph, values: Mapping[Symbol, Any], inputs: Sequence[Type] = (), maximum: Callable[..., Any] = larger
) -> Graph:
    """The graph with these values for its symbols, and its first inputs on the devices of `inputs`."""
    types = list(graph.input_types)
    for index, given in enumerate(inputs):
        types[index] = type_of(types[index].shape, given.dtype, given.device, given.weak)
    return _Specialiser(types, values, maximum).rewritten(graph)


class _Tidier(Rewriter):
    def op(self, schema: Schema, operands: Sequence[int], attrs: dict[str, Any]) -> int:
        return operands[0] if schema is IDENTITY else super().op(schema, operands, with_graphs(attrs, tidied))


def tidied(graph: Graph) -> Graph:
    """The graph without the copies that give tensors an identity of their own."""
    return _Tidier(graph.input_types).rewritten(graph)


class _Traveller(Rewriter):
    def op(self, schema: Schema, operands: Sequence[int], attrs: dict[str, Any]) -> int:
        if schema in (TO_DEVICE, SHARD):
            schema, attrs = IDENTITY, {}
        elif schema is PRINT:
            schema, operands, attrs = CONSTANT, (), constant_attrs(True, type_of((), bool_))
        elif schema is CUSTOM_GRADIENT and isinstance(attrs["backward"], str):  # the text names a file and a line
            attrs = attrs | {"backward": untraced(attrs["name"])}
        return super().op(schema, operands, with_graphs(attrs, portable))


def portable(graph: Graph) -> Graph:
    """The graph without what belongs to this process: devices and prints. Each op keeps its place."""
    return _Traveller([type_of(t.shape, t.dtype, weak=t.weak) for t in graph.input_types]).rewritten(graph)
