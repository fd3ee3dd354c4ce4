"""Rewrites that every graph gets on its way to a backend. Each looks at one node, so they cost almost nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from backends.constants import is_zeros
from backends.passes.rewriter import Rewriter
from tape.ir.graph import Graph, Node, needed
from tape.ir.schema import CALL, ITEM, Schema, signature
from tape.ir.types import HALVES, HOST
from tape.ops.arithmetic import ADD, CAST, STOP_GRADIENT
from tape.ops.control import CHECKPOINT, CUSTOM_GRADIENT, SCAN
from tape.ops.indexing import SCATTER, SLICE_UPDATE
from tape.ops.masks import MASKED_PRODUCT
from tape.ops.shapes import BROADCAST
from tape.ops.singularities import KINK, STATIONARY
from tape.recorder.record import IDENTITY
from tape.recorder.tracing import CONSTANT, constant_attrs


class Simplifier(Rewriter):
    """Inlines calls, merges equal nodes, and drops the ops that only mattered to differentiation."""

    __slots__ = ("jitted", "scans")

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs)
        self.jitted = False  # it has inlined a call of a function under `jit`
        self.scans = False  # it has met a Scan

    def add(self, node: Node) -> Any:
        rewrite = _REWRITES.get(node[0].schema)
        if rewrite is not None and (result := rewrite(self, node)) is not None:
            return result
        end = len(self.nodes)  # `Builder.add`, written out: the call would add 15% to a graph seen once
        position = end if node[0].effect else self.known.setdefault(node, end)
        if position == end:
            self.nodes.append(node)
        return position

    def graph(self, outputs: Sequence[int]) -> Graph:
        graph = super().graph(outputs)
        return _without_unused_stacks(graph) if self.scans else graph


def simplified(graph: Graph) -> Graph:
    return Simplifier(graph.nodes[: graph.arity]).rewrite(graph)


def _call(simplifier: Simplifier, node: Node) -> list[int]:
    simplifier.jitted |= node[0].attrs["compile"]
    return node[0].attrs["callee"].emit(simplifier, node[1:])


def _item(simplifier: Simplifier, node: Node) -> int | None:
    return None if type(node[1]) is int else node[1][node[0].attrs["index"]]


def _add(simplifier: Simplifier, node: Node) -> int | None:
    """`total + (zeros with v added at i)` is `total with v added at i`, so n reads of `x[i]` cost O(n) backward."""
    nodes = simplifier.nodes
    for total, term in ((node[1], nodes[node[2]]), (node[2], nodes[node[1]])):
        update = term[0]
        if (update.schema is SLICE_UPDATE or update.schema is SCATTER) and update.attrs["add"]:
            if nodes[total][0].type is update.inputs[0] is node[0].type and is_zeros(nodes, term[1]):
                return simplifier.add((update, total, *term[2:]))  # type: ignore[arg-type]
    return None


def _cast(simplifier: Simplifier, node: Node) -> int | None:
    """A cast of `zeros with v added at i` is that of `v`, so that `_add` also applies to sums in higher precision."""
    update, *operands = simplifier.nodes[node[1]]
    if update.schema is not SLICE_UPDATE or not update.attrs["add"] or not is_zeros(simplifier.nodes, operands[0]):
        return None
    if update.type.dtype not in HALVES or update.type.device != HOST:
        return None
    zero = simplifier.op(CONSTANT, **constant_attrs(0, node[0].type.with_shape(())))
    zeros, values = (
        simplifier.shaped(BROADCAST, zero, update.type.shape),
        simplifier.op(CAST, operands[1], **node[0].attrs),
    )
    return simplifier.op(SLICE_UPDATE, zeros, values, *operands[2:], **update.attrs)


def _unmarked(simplifier: Simplifier, node: Node) -> int:
    return simplifier.shaped(BROADCAST, node[1], node[0].type.shape)


def _masked_product(simplifier: Simplifier, node: Node) -> int | None:
    """A program that speculates chooses later."""
    return node[1] if not node[0].attrs["shared"] else None if simplifier.speculates else node[2]


def _scan(simplifier: Simplifier, node: Node) -> None:
    simplifier.scans = True


_REWRITES: dict[Schema, Callable[[Simplifier, Node], Any]] = {
    IDENTITY: lambda simplifier, node: node[1],
    KINK: _unmarked,
    STATIONARY: _unmarked,
    MASKED_PRODUCT: _masked_product,
    CAST: _cast,
    STOP_GRADIENT: lambda simplifier, node: node[1],
    CHECKPOINT: lambda simplifier, node: node[1:],
    CUSTOM_GRADIENT: lambda simplifier, node: node[1:],
    CALL: _call,
    ITEM: _item,
    ADD: _add,
    SCAN: _scan,
}


def _without_unused_stacks(graph: Graph) -> Graph:
    """Stop loops from stacking what nothing reads, such as the history that only a gradient needs."""
    nodes, used = list(graph.nodes), needed(graph.nodes, graph.outputs)
    readers: dict[int, list[int]] = {position: [] for position in used if nodes[position][0].schema is SCAN}
    for position in sorted(used):
        if nodes[position][0].schema is ITEM and nodes[position][1] in readers:
            readers[nodes[position][1]].append(position)
    for position, items in readers.items():
        loop = nodes[position][0]
        kept = sorted({*range(loop.attrs["carries"]), *[nodes[item][0].attrs["index"] for item in items]})
        leaner = signature(SCAN, loop.inputs, **loop.attrs | {"body": loop.attrs["body"].pruned(outputs=kept)})
        nodes[position] = (leaner, *nodes[position][1:])
        for item in items:
            nodes[item] = (leaner.items[kept.index(nodes[item][0].attrs["index"])], position)  # type: ignore[index]
    return Graph(nodes, graph.arity, graph.outputs)
