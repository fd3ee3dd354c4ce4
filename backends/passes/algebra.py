"""Algebraic simplification. Each rule looks at a node and its operands, and changes results by rounding at most."""

from collections.abc import Callable
from typing import Any

from backends.passes.rewriter import Rewriter
from backends.passes.simplify import Simplifier
from tape.ir.graph import Graph, Node
from tape.ir.schema import TO_DEVICE, Schema
from tape.ir.types import HALVES, type_of
from tape.ops.arithmetic import ADD, CAST, CONJ, MUL, NEG, SUB
from tape.ops.creation import SIZE
from tape.ops.products import MATMUL
from tape.ops.reductions import SUM, count
from tape.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from tape.recorder.tracing import CONSTANT, constant_attrs


def with_simpler_algebra(graph: Graph) -> Graph:
    return _Algebra(graph.nodes[: graph.arity]).rewrite(graph)


class _Algebra(Simplifier):
    """Removes the no-ops that gradient rules leave, and does arithmetic before broadcasting and not after."""

    __slots__ = ()

    def add(self, node: Node) -> Any:
        schema = node[0].schema
        rule = _RULES.get(schema)
        result = rule(self, node) if rule else None
        if result is None and schema.kind == "elementwise":
            result = _before_broadcast(self, node)
        if result is not None and self.type(result) == node[0].type:
            return result
        return super().add(node)


def _before_broadcast(graph: Rewriter, node: Node) -> int | None:
    op, *operands = node
    small = [graph.operand_of(BROADCAST, position) for position in operands]
    if all(position is None for position in small) or op.items or op.schema.user_defined:
        return None
    if op.schema is TO_DEVICE or op.can_fail or not op.nbytes:
        return None
    result = graph.op(op.schema, *[p if q is None else q for p, q in zip(operands, small, strict=True)], **op.attrs)
    return graph.shaped(BROADCAST, result, op.type.shape)


def _multiply(graph: Rewriter, node: Node) -> int | None:
    for factor, other in (node[1:], node[:0:-1]):
        op = graph.nodes[factor][0]
        if (
            op.schema is CONSTANT
            and node[0].type.kind == "f"
            and op.attrs == constant_attrs(1, type_of((), op.type.dtype))
        ):
            return other
    return None


def _add(graph: Rewriter, node: Node) -> int | None:
    for total, term in (node[1:], node[:0:-1]):
        negated = graph.operand_of(NEG, term)
        if negated is not None and graph.type(negated).inexact:
            return graph.op(SUB, total, negated)
    return None


def _sum(graph: Rewriter, node: Node) -> int | None:
    (op, x), axes = node, node[0].attrs["axes"]
    if not op.type.inexact or op.type.dtype in HALVES or not op.inputs[0].size:
        return None
    if (negated := graph.operand_of(NEG, x)) is not None:
        return graph.op(NEG, graph.add((op, negated)))
    if (small := graph.operand_of(BROADCAST, x)) is None or op.type.kind == "c":
        return None
    shape = (1,) * (op.inputs[0].ndim - graph.type(small).ndim) + graph.type(small).shape
    repeats = count(op.inputs[0].shape, axes) // count(shape, axes)
    total = graph.op(SUM, graph.shaped(RESHAPE, small, shape), axes=axes)
    if type(repeats) is int:
        factor = graph.op(CONSTANT, **constant_attrs(repeats, type_of((), op.type.dtype)))
    else:
        factor = graph.op(CAST, graph.op(SIZE, size=repeats), dtype=op.type.dtype)
    return graph.shaped(BROADCAST, graph.op(MUL, total, factor), op.type.shape)


def _reshape(graph: Rewriter, node: Node) -> int | None:
    shape = node[0].type.shape
    if (inner := graph.operand_of(RESHAPE, node[1])) is not None:
        return graph.shaped(RESHAPE, inner, shape)
    if (inner := graph.operand_of(BROADCAST, node[1])) is not None and not graph.type(inner).ndim:
        return graph.shaped(BROADCAST, inner, shape)
    return node[1]


def _broadcast(graph: Rewriter, node: Node) -> int | None:
    inner = graph.operand_of(BROADCAST, node[1])
    return node[1] if inner is None else graph.shaped(BROADCAST, inner, node[0].type.shape)


def _transpose(graph: Rewriter, node: Node) -> int | None:
    axes = node[0].attrs["axes"]
    if (inner := graph.operand_of(TRANSPOSE, node[1])) is not None:
        return graph.op(TRANSPOSE, inner, axes=tuple(graph.nodes[node[1]][0].attrs["axes"][axis] for axis in axes))
    if axes[-2:] == (len(axes) - 1, len(axes) - 2) and (matrix := _repeated_matrix(graph, node[1])) is not None:
        return graph.shaped(BROADCAST, _swapped(graph, matrix), node[0].type.shape)
    return node[1] if axes == tuple(sorted(axes)) else None


def _repeated_matrix(graph: Rewriter, position: int) -> int | None:
    """The one matrix of which a stack is made, if it is a broadcast."""
    inner, shape = graph.operand_of(BROADCAST, position), graph.type(position).shape
    if inner is None or len(shape) < 3 or graph.type(inner).shape[-2:] != shape[-2:]:
        return None
    is_one = all(size == 1 for size in graph.type(inner).shape[:-2])
    return graph.shaped(RESHAPE, inner, shape[-2:]) if is_one else None


def _matmul(graph: Rewriter, node: Node) -> int | None:
    """A weight that is repeated for each example, as when its masks have been left out, takes part in one product."""
    op, a, b = node
    if (matrix := _repeated_matrix(graph, b)) is not None and graph.type(a).ndim > 1:
        return graph.shaped(BROADCAST, graph.op(MATMUL, a, matrix), op.type.shape)
    if (matrix := _repeated_matrix(graph, a)) is None or graph.type(b).ndim < 2:
        return None
    transposed = graph.op(MATMUL, _swapped(graph, b), _swapped(graph, matrix))
    return graph.shaped(BROADCAST, _swapped(graph, transposed), op.type.shape)


def _swapped(graph: Rewriter, position: int) -> int:
    """The transpose of each matrix."""
    *stack, rows, columns = graph.type(position).shape
    if 1 in (rows, columns):
        return graph.shaped(RESHAPE, position, (*stack, columns, rows))
    return graph.op(TRANSPOSE, position, axes=(*range(len(stack)), len(stack) + 1, len(stack)))


# A rule proposes a replacement, which is taken only if it has the node's own type.
_RULES: dict[Schema, Callable[[Rewriter, Node], int | None]] = {
    MUL: _multiply,
    MATMUL: _matmul,
    ADD: _add,
    CONJ: lambda graph, node: None if node[0].type.kind == "c" else node[1],
    SUM: _sum,
    RESHAPE: _reshape,
    BROADCAST: _broadcast,
    TRANSPOSE: _transpose,
}
