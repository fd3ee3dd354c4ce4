"""Masks for Taylor mode and the Laplacian, which carry derivatives of several orders and no masks beside them.

An element that depends on nothing selected is constant, at every order. So its mask is worked out once, by forward
mode, and a `Frozen` op after each op with a slope says where all its derivatives are zero.
"""

from collections.abc import Sequence
from typing import Any

from gradients.derivative import derivative_of, has_pure_rules
from gradients.forward.jvp import masked_push_forward
from gradients.masks import Masked
from tape import ops
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Schema
from tape.recorder.record import apply, record
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

# `(x, mask)`: it is `x`. Only those two modes know it, and they never record it.
FROZEN = Schema("Frozen", lambda x, mask: x, kind="elementwise", arity=2, listed=False)


class _Freezer:
    """An emitter whose results are pairs: a value, and a tangent that is there for its mask alone."""

    def add(self, node: Node) -> Any:
        op, *operands = node
        if op.schema is ITEM:
            return operands[0][op.attrs["index"]]

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            return [record(op, inputs)] if op.items is None else record(op, inputs)

        inputs = [x for x, _ in operands]
        tangents = masked_push_forward(run, inputs, [t for _, t in operands])[1]
        results = [
            (apply(FROZEN, y, t.mask) if t and t.mask is not None and derivative_of(op).needs_mask else y, t)
            for y, t in zip(run(*inputs), tangents, strict=True)
        ]
        return results[0] if op.items is None else results


def frozen(graph: Graph, count: int) -> Graph:
    """The graph with its `Frozen` ops, for derivatives by the first `count` inputs."""
    if not has_pure_rules(graph) or not any(op.schema.selects for op in graph.signatures()):
        return graph

    def function(*inputs: Tensor) -> list[Tensor]:
        pairs = [(x, Masked(ops.ones_like(x)) if index < count else None) for index, x in enumerate(inputs)]
        return [y for y, _ in graph.emit(_Freezer(), pairs)]

    return graph_of(function, graph.input_types)
