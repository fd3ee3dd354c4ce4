"""Graphs as plain data.

A node is a tuple `(signature, *operands)`, and an operand is the position of an earlier node. Every
node has one result. An op with several has a tuple for its result, and `Item` nodes take it apart.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal, Protocol

if TYPE_CHECKING:
    from tape.ir.schema import Signature
    from tape.ir.types import Type

# In a graph the operands are ints. An emitter gets its own earlier results in their place. It is a plain tuple,
# which is several times quicker to make than a named one, since each op makes one.
Node = tuple["Signature", *tuple[Any, ...]]


class Emitter(Protocol):
    """Gives nodes a meaning: it copies them, records them, batches them or lowers them to XLA."""

    def add(self, node: Node) -> Any:
        """Take a node whose operands are earlier results of `add`, and return its result."""


class SymbolicEmitter(Emitter, Protocol):
    """An emitter whose results stand for values that do not exist yet: positions in a graph, or lazy Tensors."""

    @property
    def concrete(self) -> Literal[False]: ...

    @property
    def speculates(self) -> bool:
        """It takes a derivative with no masks, checked to be finite, and asks again if that check fails."""

    def call(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        """`graph.emit(self, arguments)`."""

    def type(self, result: Any, /) -> Type: ...


class ConcreteEmitter(Emitter, Protocol):
    """An emitter whose results are arrays. It always speculates."""

    @property
    def concrete(self) -> Literal[True]: ...

    def call(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        """Run a graph. A result that is cheaper to compute together with others may come as a list of terms."""

    def call_polymorphic(self, symbols: Any, values: Sequence[int], graph: Graph, arguments: list[Any]) -> list[Any]:
        """Run a graph whose sizes are symbols, given the value of each."""

    def plus(self, a: Any, b: Any) -> Any:
        """The sum of two arrays or lists of terms, as either."""

    def total(self, terms: list[Any]) -> Any:
        """A list of terms as one array."""


CallEmitter = SymbolicEmitter | ConcreteEmitter  # what the callee of a Call op can be emitted into


class Graph:
    """A function: its first `arity` nodes are its inputs, and `outputs` are positions of nodes."""

    __slots__ = ("_effect", "_hash", "arity", "body", "function", "nodes", "outputs")

    def __init__(self, nodes: Sequence[Node], arity: int, outputs: Sequence[int]) -> None:
        self.nodes = tuple(nodes)
        self.arity = arity
        self.body = self.nodes[arity:]
        self.outputs = tuple(outputs)
        self._hash: int | None = None
        self._effect: bool | None = None
        self.function: Any = None  # kept here by the backend that runs it once per node of a tape

    @property
    def input_types(self) -> tuple[Type, ...]:
        return tuple(node[0].type for node in self.nodes[: self.arity])

    @property
    def output_types(self) -> tuple[Type, ...]:
        return tuple(self.nodes[position][0].type for position in self.outputs)

    def emit(self, emitter: Emitter, arguments: Sequence[Any]) -> list[Any]:
        """Hand each node in turn to `emitter`, and return its results for the outputs."""
        add, results = emitter.add, list(arguments)
        for node in self.body:
            # Spelling out the usual arities halves the time of this loop.
            if len(node) == 3:
                results.append(add((node[0], results[node[1]], results[node[2]])))
            elif len(node) == 2:
                results.append(add((node[0], results[node[1]])))
            else:
                results.append(add((node[0], *map(results.__getitem__, node[1:]))))
        return list(map(results.__getitem__, self.outputs))

    def signatures(self) -> Iterator[Signature]:
        """The signature of every op, including those in the bodies of loops and branches."""
        graphs = [self]
        while graphs:
            graph = graphs.pop()
            for node in graph.body:
                yield node[0]
                graphs += node[0].graphs

    def used_inputs(self) -> list[int]:
        used = needed(self.nodes, self.outputs)
        return [position for position in range(self.arity) if position in used]

    def pruned(self, inputs: Sequence[int] | None = None, outputs: Sequence[int] | None = None) -> Graph:
        """This graph without dead nodes, and with only the inputs and outputs of the given indices."""
        kept = self.outputs if outputs is None else [self.outputs[index] for index in outputs]
        return extract(self.nodes, range(self.arity) if inputs is None else inputs, kept)

    def has_effect(self) -> bool:
        if self._effect is None:
            self._effect = any(node[0].effect for node in self.body)
        return self._effect

    def without_effects(self) -> Graph:
        """This graph for running a second time, when it should not print again."""
        return extract(self.nodes, range(self.arity), self.outputs, effects=False)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.nodes, self.arity, self.outputs))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return (self.arity, self.outputs, self.nodes) == (other.arity, other.outputs, other.nodes)

    def __repr__(self) -> str:
        lines = [f"graph({', '.join(f'%{i}: {type_}' for i, type_ in enumerate(self.input_types))}):"]
        for position, (signature, *operands) in enumerate(self.body, self.arity):
            arguments = [f"%{operand}" for operand in operands]
            arguments += [f"{name}={value!r}".replace("\n", "\n  ") for name, value in signature.attrs.items()]
            lines.append(f"  %{position}: {signature.type} = {signature.schema.name}({', '.join(arguments)})")
        return "\n".join([*lines, f"  return {', '.join(f'%{output}' for output in self.outputs)}"])


def needed(nodes: Sequence[Node], outputs: Sequence[int], effects: bool = True) -> set[int]:
    """The positions of the nodes that the outputs, or nodes with effects, depend on."""
    used = set(outputs)
    for position in range(len(nodes) - 1, -1, -1):
        node = nodes[position]
        if position in used or (effects and node[0].effect):
            used.add(position)
            used.update(node[1:])
    return used


def ancestors(nodes: Sequence[Node], outputs: Sequence[int], leaves: Container[int] = ()) -> set[int]:
    """The positions that the outputs depend on, in time proportional to their number. It stops at `leaves`."""
    found, pending = set(), list(outputs)
    while pending:
        if (position := pending.pop()) not in found:
            found.add(position)
            pending += () if position in leaves else nodes[position][1:]
    return found


def extract(nodes: Sequence[Node], inputs: Sequence[int], outputs: Sequence[int], effects: bool = True) -> Graph:
    """The graph that computes `outputs` from `inputs`, which are positions among `nodes`."""
    moved = {position: index for index, position in enumerate(inputs)}
    kept = [nodes[position] for position in inputs]
    for position in sorted(needed(nodes, outputs, effects) - moved.keys()):
        signature, *operands = nodes[position]
        moved[position] = len(kept)
        kept.append((signature, *map(moved.__getitem__, operands)))
    return Graph(kept, len(inputs), [moved[position] for position in outputs])


class Builder:
    """An emitter that builds a graph, in which equal nodes are stored once."""

    __slots__ = ("arity", "known", "nodes")

    concrete: Final = False
    speculates = False

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.nodes = list(inputs)
        self.arity = len(self.nodes)
        self.known: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        end = len(self.nodes)
        position = end if node[0].effect else self.known.setdefault(node, end)
        if position == end:
            self.nodes.append(node)
        return position

    def call(self, graph: Graph, arguments: Sequence[int]) -> list[int]:
        return graph.emit(self, arguments)

    def type(self, position: int) -> Type:
        return self.nodes[position][0].type

    def graph(self, outputs: Sequence[int]) -> Graph:
        return Graph(self.nodes, self.arity, outputs)
