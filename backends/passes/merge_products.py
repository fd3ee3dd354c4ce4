"""Turning a loop's `sum(a_t.T @ g_t)` into `concat(a).T @ concat(g)`, and its `sum(g_t.sum(0))` into one sum.

These are the gradients of a weight and a bias that every step uses. A term is called thin if its operands are small
beside its result, so that keeping them until the sum ends is cheap.
"""

import functools
import operator
from collections import Counter
from typing import Any

from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph, Node
from tape.ops.arithmetic import ADD
from tape.ops.products import MATMUL
from tape.ops.reductions import SUM
from tape.ops.shapes import CONCAT, RESHAPE, TRANSPOSE

THIN_BYTES, MERGED_BYTES = 1 << 18, 8 << 20  # how much one term of a merged sum, and all, may keep waiting


def with_merged_products(graph: Graph) -> Graph:
    nodes = graph.nodes
    uses = Counter([*graph.outputs, *[operand for node in nodes for operand in node[1:]]])
    rewriter = Rewriter(nodes[: graph.arity])
    moved: dict[int, int] = {position: position for position in range(graph.arity)}
    waiting: dict[int, tuple[list[int], list[Node], int]] = {}  # an unfinished sum: plain terms, thin ones, their bytes

    def finished(position: int) -> int:
        if position in waiting:
            plain, thin, _ = waiting.pop(position)
            moved[position] = functools.reduce(functools.partial(rewriter.op, ADD), plain + _merged(rewriter, thin))
        return moved[position]

    addends = {p for node in nodes if _is_plain_sum(node) for p in node[1:] if uses[p] == 1}
    for position, node in enumerate(graph.body, graph.arity):
        if _is_plain_sum(node) and any(p in waiting for p in node[1:]):
            parts = [waiting.pop(p) if p in waiting else ([moved[p]], [], 0) for p in node[1:]]
            plain, thin, size = map(operator.iadd, *parts)
            waiting[position] = plain if len(plain) < 2 else [rewriter.op(ADD, *plain)], thin, size
            if size > MERGED_BYTES:
                waiting[position] = [finished(position)], [], 0
            if position not in addends:
                finished(position)
        elif position in addends and _is_thin(node[0]):
            waiting[position] = [], [(node[0], *map(finished, node[1:]))], sum(t.nbytes for t in node[0].inputs)
        else:
            moved[position] = rewriter.add((node[0], *map(finished, node[1:])))
    return rewriter.graph(list(map(finished, graph.outputs))).pruned()


def _is_plain_sum(node: Node) -> bool:
    return node[0].schema is ADD and node[0].inputs == (node[0].type, node[0].type) and node[0].type.inexact


def _is_thin(op: Any) -> bool:
    if op.schema is SUM:
        return op.attrs["axes"] == (0,) and op.inputs[0].ndim == 2 and op.inputs[0].nbytes <= THIN_BYTES // 8
    if op.schema is not MATMUL or any(t.ndim != 2 or t.dtype != op.type.dtype for t in op.inputs):
        return False
    return sum(t.nbytes for t in op.inputs) <= min(2 * op.nbytes + 4096, THIN_BYTES)


def _merged(rewriter: Rewriter, terms: list[Node]) -> list[int]:
    results: list[int] = []
    for op in dict.fromkeys([term[0] for term in terms]):
        alike = [term for term in terms if term[0] is op]
        if len(alike) < 4:
            results += map(rewriter.add, alike)
        elif op.schema is SUM:
            results.append(rewriter.op(SUM, _rows(rewriter, [term[1] for term in alike], False), axes=(0,)))
        else:
            left = rewriter.op(TRANSPOSE, _rows(rewriter, [term[1] for term in alike], True), axes=(1, 0))
            results.append(rewriter.op(MATMUL, left, _rows(rewriter, [term[2] for term in alike], False)))
    return results


def _rows(rewriter: Rewriter, matrices: list[int], transposed: bool) -> int:
    """The matrices, or their transposes, one below the other."""
    width = rewriter.type(matrices[0]).shape[not transposed]
    vectors = [rewriter.operand_of(RESHAPE, position) for position in matrices]
    if all(v is not None and rewriter.type(v).shape == (width,) for v in vectors):
        return rewriter.op(RESHAPE, rewriter.op(CONCAT, *vectors, axis=0), shape=(len(vectors), width))  # type: ignore[arg-type]
    if transposed:
        inner = [rewriter.operand_of(TRANSPOSE, position) for position in matrices]
        matrices = [
            rewriter.op(TRANSPOSE, m, axes=(1, 0)) if x is None else x for m, x in zip(matrices, inner, strict=True)
        ]
    return rewriter.op(CONCAT, *matrices, axis=0)
