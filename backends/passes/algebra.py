"""Rewrites for graphs that come back, on either backend. They change results by rounding at most."""

import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from backends.passes.constant_folding import folded
from backends.passes.simplify import Simplifier, Writer
from tape.ir.graph import Graph, Node
from tape.ir.schema import TO_DEVICE, Schema, signature
from tape.ir.types import HALVES, type_of
from tape.ops.arithmetic import ADD, MUL, NEG, SUB
from tape.ops.linalg import FACTORED_SLOGDET, LU, SLOGDET
from tape.ops.products import MATMUL
from tape.ops.reductions import SUM, count
from tape.ops.shapes import BROADCAST, CONCAT, RESHAPE, TRANSPOSE
from tape.recorder.tracing import CONSTANT, constant_attrs

THIN_BYTES, MERGED_BYTES = 1 << 18, 8 << 20  # how much one term of a merged sum, and all, may keep waiting


def optimised(graph: Graph) -> Graph:
    """An equivalent graph with the same inputs, and less work."""
    graph = folded(graph)
    algebra = _Algebra(graph.nodes[: graph.arity])
    return _with_merged_sums(algebra.graph(graph.emit(algebra, range(graph.arity))).pruned()).pruned()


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


def _before_broadcast(graph: Writer, node: Node) -> int | None:
    op, *operands = node
    small = [graph.operand_of(BROADCAST, position) for position in operands]
    if all(position is None for position in small) or op.items or op.schema.user_defined:
        return None
    if op.schema is TO_DEVICE or op.can_fail or not op.nbytes:
        return None
    result = graph.op(op.schema, *[p if q is None else q for p, q in zip(operands, small, strict=True)], **op.attrs)
    return graph.shaped(BROADCAST, result, op.type.shape)


def _multiply(graph: Writer, node: Node) -> int | None:
    for factor, other in (node[1:], node[:0:-1]):
        op = graph.nodes[factor][0]
        if (
            op.schema is CONSTANT
            and node[0].type.kind == "f"
            and op.attrs == constant_attrs(1, type_of((), op.type.dtype))
        ):
            return other
    return None


def _add(graph: Writer, node: Node) -> int | None:
    for total, term in (node[1:], node[:0:-1]):
        negated = graph.operand_of(NEG, term)
        if negated is not None and graph.type(negated).inexact:
            return graph.op(SUB, total, negated)
    return None


def _sum(graph: Writer, node: Node) -> int | None:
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
    factor = graph.op(CONSTANT, **constant_attrs(repeats, type_of((), op.type.dtype)))
    return graph.shaped(BROADCAST, graph.op(MUL, total, factor), op.type.shape)


def _reshape(graph: Writer, node: Node) -> int | None:
    shape = node[0].type.shape
    if (inner := graph.operand_of(RESHAPE, node[1])) is not None:
        return graph.shaped(RESHAPE, inner, shape)
    if (inner := graph.operand_of(BROADCAST, node[1])) is not None and not graph.type(inner).ndim:
        return graph.shaped(BROADCAST, inner, shape)
    return node[1]


def _broadcast(graph: Writer, node: Node) -> int | None:
    inner = graph.operand_of(BROADCAST, node[1])
    return node[1] if inner is None else graph.shaped(BROADCAST, inner, node[0].type.shape)


def _transpose(graph: Writer, node: Node) -> int | None:
    axes = node[0].attrs["axes"]
    if (inner := graph.operand_of(TRANSPOSE, node[1])) is not None:
        return graph.op(TRANSPOSE, inner, axes=tuple(graph.nodes[node[1]][0].attrs["axes"][axis] for axis in axes))
    return node[1] if axes == tuple(sorted(axes)) else None


def _slogdet(graph: Writer, node: Node) -> int | None:
    (a,) = node[0].inputs
    factors = graph.known.get((lu := signature(LU, (a,)), node[1])) if a.ndim == 2 and a.inexact else None
    return None if factors is None else graph.op(FACTORED_SLOGDET, *[graph.add((i, factors)) for i in lu.items or ()])


# A rule proposes a replacement, which is taken only if it has the node's own type.
_RULES: dict[Schema, Callable[[Writer, Node], int | None]] = {
    MUL: _multiply,
    ADD: _add,
    SLOGDET: _slogdet,
    SUM: _sum,
    RESHAPE: _reshape,
    BROADCAST: _broadcast,
    TRANSPOSE: _transpose,
}


def _with_merged_sums(graph: Graph) -> Graph:
    """Turn a loop's `sum(a_t.T @ g_t)` into `concat(a).T @ concat(g)`, and its `sum(g_t.sum(0))` into one sum.

    These are the gradients of a weight and a bias that every step uses.
    """
    nodes = graph.nodes
    uses = Counter([*graph.outputs, *[operand for node in nodes for operand in node[1:]]])
    writer = Writer(nodes[: graph.arity])
    moved: dict[int, int] = {position: position for position in range(graph.arity)}
    waiting: dict[int, tuple[list[int], list[Node], int]] = {}  # an unfinished sum: plain terms, thin ones, their bytes

    def finished(position: int) -> int:
        if position in waiting:
            plain, thin, _ = waiting.pop(position)
            moved[position] = functools.reduce(functools.partial(writer.op, ADD), plain + _merged(writer, thin))
        return moved[position]

    addends = {p for node in nodes if _is_plain_sum(node) for p in node[1:] if uses[p] == 1}
    for position, node in enumerate(graph.body, graph.arity):
        if _is_plain_sum(node) and any(p in waiting for p in node[1:]):
            parts = [waiting.pop(p) if p in waiting else ([moved[p]], [], 0) for p in node[1:]]
            plain, thin, size = map(operator.iadd, *parts)
            waiting[position] = plain if len(plain) < 2 else [writer.op(ADD, *plain)], thin, size
            if size > MERGED_BYTES:
                waiting[position] = [finished(position)], [], 0
            if position not in addends:
                finished(position)
        elif position in addends and _is_thin(node[0]):
            waiting[position] = [], [(node[0], *map(finished, node[1:]))], sum(t.nbytes for t in node[0].inputs)
        else:
            moved[position] = writer.add((node[0], *map(finished, node[1:])))
    return writer.graph(list(map(finished, graph.outputs)))


def _is_plain_sum(node: Node) -> bool:
    return node[0].schema is ADD and node[0].inputs == (node[0].type, node[0].type) and node[0].type.inexact


def _is_thin(op: Any) -> bool:
    if op.schema is SUM:
        return op.attrs["axes"] == (0,) and op.inputs[0].ndim == 2 and op.inputs[0].nbytes <= THIN_BYTES // 8
    if op.schema is not MATMUL or any(t.ndim != 2 or t.dtype != op.type.dtype for t in op.inputs):
        return False
    return sum(t.nbytes for t in op.inputs) <= min(2 * op.nbytes + 4096, THIN_BYTES)


def _merged(writer: Writer, terms: list[Node]) -> list[int]:
    results: list[int] = []
    for op in dict.fromkeys([term[0] for term in terms]):
        alike = [term for term in terms if term[0] is op]
        if len(alike) < 4:
            results += map(writer.add, alike)
        elif op.schema is SUM:
            results.append(writer.op(SUM, _rows(writer, [term[1] for term in alike], False), axes=(0,)))
        else:
            left = writer.op(TRANSPOSE, _rows(writer, [term[1] for term in alike], True), axes=(1, 0))
            results.append(writer.op(MATMUL, left, _rows(writer, [term[2] for term in alike], False)))
    return results


def _rows(writer: Writer, matrices: list[int], transposed: bool) -> int:
    """The matrices, or their transposes, one below the other."""
    width = writer.type(matrices[0]).shape[not transposed]
    vectors = [writer.operand_of(RESHAPE, position) for position in matrices]
    if all(v is not None and writer.type(v).shape == (width,) for v in vectors):
        return writer.op(RESHAPE, writer.op(CONCAT, *vectors, axis=0), shape=(len(vectors), width))  # type: ignore[arg-type]
    if transposed:
        inner = [writer.operand_of(TRANSPOSE, position) for position in matrices]
        matrices = [
            writer.op(TRANSPOSE, m, axes=(1, 0)) if x is None else x for m, x in zip(matrices, inner, strict=True)
        ]
    return writer.op(CONCAT, *matrices, axis=0)
