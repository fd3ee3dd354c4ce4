"""Leaving the masks out of a program's derivatives, on the bet that nothing in it is infinite or NaN.

Masks and the other repairs in `tape.ops.masks` only ever replace a value that is not finite. Without them such a value
goes on through the linear ops of the derivative, so one check where those end shows whether the bet was lost. A program
that loses it is run again with its masks, and keeps them. All the others pay for that check alone.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from backends.passes.rewriter import Rewriter
from backends.passes.simplify import Simplifier
from backends.registry import calls_back
from tape.ir.graph import Graph, Node, extract
from tape.ir.schema import ITEM, TO_DEVICE, Schema, Signature, signature
from tape.ir.types import HOST
from tape.ops.control import CHECKPOINT, COND, CUSTOM_GRADIENT, SCAN, WHILE
from tape.ops.masks import MASK, MASKED_PRODUCT, REPLACE, REQUIRE_FINITE
from tape.ops.products import MATMUL
from tape.ops.shapes import BROADCAST
from tape.recorder.record import IDENTITY

_UNREPAIRED = Schema("Unrepaired", lambda x: x, listed=False)  # stands for a repair between the two halves of the pass
_REPAIRS = (MASK, REPLACE, MASKED_PRODUCT)
_CONTROL = (SCAN, COND, WHILE)
LARGE_PRODUCT = 1 << 14  # elements. Two checks of its factors cost more than one of a smaller product.


class SpeculatingSimplifier(Simplifier):
    """A Simplifier into which a backward pass writes itself with no masks in the first place."""

    __slots__ = ()

    speculates = True


def is_on_host(nodes: Sequence[Node]) -> bool:
    """A program on a device does not speculate: the host would have to wait for each check."""
    return all(type_.device == HOST for op in {node[0] for node in nodes} for type_ in op.outputs)


class Speculation(NamedTuple):
    graph: Graph | None  # None if there is nothing to leave out, or if the program must not run twice
    must_redo: bool = False  # it must not, but a backward pass in it or a product has been written for speculating


def without_repairs(graph: Graph) -> Speculation:
    """The graph with checks in place of its repairs."""
    ops = set(graph.signatures())
    schemas = {op.schema for op in ops}
    has_repairs, has_checks = not schemas.isdisjoint(_REPAIRS), REQUIRE_FINITE in schemas
    if not (has_repairs or has_checks):
        return Speculation(None)
    for op in ops:
        leaves_host = op.schema is TO_DEVICE or any(type_.device != HOST for type_ in op.outputs)
        if op.effect or (op.schema.user_defined and calls_back(op)) or leaves_host:
            return Speculation(None, has_checks or MASKED_PRODUCT in schemas)
    if not has_repairs:
        return Speculation(graph)
    lean = _stripped(graph)
    return Speculation(_checked(lean, [False] * lean.arity, check_outputs=True)[0])


# First, the repairs go, with all that only they used.


def _count(op: Signature) -> int:
    """The number of a loop's carries."""
    return op.attrs["carries"] if op.schema is SCAN else len(op.outputs)


def _narrowed(op: Signature, results: set[int]) -> tuple[Signature, list[int], list[int]]:
    """A loop or branch, stripped, with at least these results: the op, and the inputs and results it keeps."""
    graphs = {name: _stripped(value) for name, value in op.attrs.items() if isinstance(value, Graph)}
    if op.schema is COND:
        kept = sorted(results)
        used = sorted({i for graph in graphs.values() for i in graph.pruned(outputs=kept).used_inputs()})
        attrs: dict[str, Any] = {name: graph.pruned(used, kept) for name, graph in graphs.items()}
        inputs = [0, *[index + 1 for index in used]]
    else:
        body, count, tested = (
            graphs["body"],
            _count(op),
            graphs["keep_going"].used_inputs() if op.schema is WHILE else [],
        )
        while True:
            inputs = sorted(
                {*body.pruned(outputs=sorted(results)).used_inputs(), *tested, *[i for i in results if i < count]}
            )
            if results.issuperset(carries := [index for index in inputs if index < count]):
                break
            results = results.union(carries)
        kept = sorted(results)
        attrs = op.attrs | {
            name: graph.pruned(inputs, kept if name == "body" else None) for name, graph in graphs.items()
        }
        if op.schema is SCAN:
            attrs |= {"carries": len(carries), "sliced": sum(count <= i < count + op.attrs["sliced"] for i in inputs)}
    return signature(op.schema, tuple(op.inputs[index] for index in inputs), **attrs), inputs, kept


def _stripped(graph: Graph) -> Graph:
    if not any(op.schema in _REPAIRS or op.graphs for op in {node[0] for node in graph.body}):
        return graph
    nodes, used = list(graph.nodes), set(graph.outputs)
    items: dict[int, list[int]] = {}  # of each op with several results, the Item nodes that are used
    for position in range(len(nodes) - 1, graph.arity - 1, -1):
        if position not in used:
            continue
        op, *operands = nodes[position]
        if op.schema is ITEM and nodes[operands[0]][0].schema in (CHECKPOINT, CUSTOM_GRADIENT):
            nodes[position] = signature(IDENTITY, (op.type,)), nodes[operands[0]][1 + op.attrs["index"]]
        elif op.schema is ITEM:
            items.setdefault(operands[0], []).append(position)
        elif op.schema in _REPAIRS:
            nodes[position] = signature(_UNREPAIRED, (op.type,)), operands[0]
        elif op.schema in _CONTROL:
            indices = {item: nodes[item][0].attrs["index"] for item in items[position]}
            narrow, inputs, kept = _narrowed(op, set(indices.values()))
            nodes[position] = narrow, *map(operands.__getitem__, inputs)
            for item, index in indices.items():
                nodes[item] = narrow.items[kept.index(index)], position  # type: ignore[index]
        used.update(nodes[position][1:])
    return extract(nodes, range(graph.arity), graph.outputs)


# Then each value that a repair might have changed is followed through linear ops, and checked before any other.


def _is_widening(op: Signature) -> bool:
    if op.schema is not MATMUL or any(t.dtype != op.type.dtype for t in op.inputs) or op.type.dtype.char not in "fd":
        return False
    return op.type.size >= max(LARGE_PRODUCT, 4 * sum(type_.size for type_ in op.inputs))


class _Checker(Rewriter):
    __slots__ = ("suspects",)

    def __init__(self, graph: Graph, suspects: Sequence[bool]) -> None:
        super().__init__(graph.nodes[: graph.arity])
        self.suspects: set[Any] = set(compress(range(graph.arity), suspects))  # a position, or an op's and an index

    def checked(self, position: int) -> int:
        return self.op(REQUIRE_FINITE, position, line="") if position in self.suspects else position

    def checked_outputs(self, outputs: Sequence[int]) -> list[int]:
        """A large product of small factors, such as a gradient for each example, is checked by those.

        No element of it exceeds the product of their norms. Checking it whole would double the time that it takes.
        """
        used, results = {operand for node in self.nodes for operand in node[1:]}, []
        for position in outputs:
            op, *operands = self.nodes[position]
            if position in self.suspects and position not in used and _is_widening(op):
                factors = [self.op(REQUIRE_FINITE, p, line="", squares=True) for p in operands]
                position = super().add((op, *factors))
            results.append(self.checked(position))
        return results

    def add(self, node: Node) -> int:
        op, *operands = node
        if op.schema is _UNREPAIRED:
            position = self.shaped(BROADCAST, operands[0], op.type.shape)
            self.suspects.add(position)
            return position
        if op.schema in _CONTROL:
            return self._control(op, operands)
        if op.schema is ITEM:
            position, is_suspect = super().add(node), (operands[0], op.attrs["index"]) in self.suspects
        elif self.suspects.isdisjoint(operands) or op.schema is REQUIRE_FINITE:
            return super().add(node)
        else:
            linear = op.schema.linear if op.differentiable and not op.items and not op.schema.user_defined else False
            passed = range(len(operands)) if linear is True else {index for group in linear or () for index in group}
            operands = [p if index in passed else self.checked(p) for index, p in enumerate(operands)]
            position, is_suspect = super().add((op, *operands)), not self.suspects.isdisjoint(operands)
        if is_suspect:
            self.suspects.add(position)
        return position

    def _control(self, op: Signature, operands: list[int]) -> int:
        flags, attrs = [position in self.suspects for position in operands], dict(op.attrs)
        if op.schema is COND:
            attrs["if_true"], first = _checked(attrs["if_true"], flags[1:])
            attrs["if_false"], second = _checked(attrs["if_false"], flags[1:])
            results = [a or b for a, b in zip(first, second, strict=True)]
        else:
            count = _count(op)
            while True:
                attrs["body"], results = _checked(op.attrs["body"], flags)
                results[:count] = [a or b for a, b in zip(flags[:count], results, strict=False)]
                if results[:count] == flags[:count]:
                    break
                flags[:count] = results[:count]
            if op.schema is WHILE:
                attrs["keep_going"] = _checked(attrs["keep_going"], flags)[0]
        position = super().add((signature(op.schema, op.inputs, **attrs), *operands))
        self.suspects.update((position, index) for index, flag in enumerate(results) if flag)
        return position


def _checked(graph: Graph, suspects: Sequence[bool], check_outputs: bool = False) -> tuple[Graph, list[bool]]:
    """The graph with its checks, given which inputs are suspect, and which outputs then are."""
    checker = _Checker(graph, suspects)
    outputs = graph.emit(checker, range(graph.arity))
    outputs = checker.checked_outputs(outputs) if check_outputs else outputs
    return checker.graph(outputs), [position in checker.suspects for position in outputs]
