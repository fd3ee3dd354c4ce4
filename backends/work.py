"""What a flush has to compute, as a graph."""

from itertools import compress
from typing import Any, NamedTuple

from backends.passes.optimise import optimised
from backends.passes.simplify import Simplifier
from backends.passes.speculation import SpeculatingSimplifier, is_on_host, without_repairs
from tape.ir.graph import Graph, Node, needed
from tape.ir.schema import INPUTS
from tape.ir.types import HOST
from tape.ops.indexing import SCATTER, SLICE_UPDATE


class Work(NamedTuple):
    """What a flush has to compute. Positions are those of the log."""

    nodes: tuple[Node, ...]  # as they were recorded
    graph: Graph
    sources: list[int]  # the positions of the graph's inputs
    results: list[int]  # and of its outputs
    dead: list[int]  # the inputs that nothing holds any more
    jitted: bool  # it calls a function under `jit`, whose user wants no wait before compiling


def work_of(nodes: tuple[Node, ...], held: bytes, kind: type[Simplifier] = Simplifier) -> Work:
    sources = [position for position, node in enumerate(nodes) if len(node) == 1 and node[0].schema in INPUTS]
    simplifier = kind([nodes[position] for position in sources])
    moved: list[Any] = [None] * len(nodes)
    for index, position in enumerate(sources):
        moved[position] = index
    results = [p for p in compress(range(len(nodes)), held) if moved[p] is None and nodes[p][0].items is None]
    # Dead nodes go first. An equal node would otherwise be merged into one, and be computed long before its use.
    for position in sorted(needed(nodes, results)):
        if moved[position] is None:
            moved[position] = simplifier.add((nodes[position][0], *map(moved.__getitem__, nodes[position][1:])))
    graph = simplifier.graph([moved[position] for position in results])
    return Work(nodes, graph, sources, results, [p for p in sources if not held[p]], simplifier.jitted)


def speculative_work(nodes: tuple[Node, ...], held: bytes) -> tuple[Work, bool]:
    """The work with checks in place of its derivatives' masks where that is allowed, and whether it has such checks."""
    work = work_of(nodes, held, SpeculatingSimplifier if is_on_host(nodes) else Simplifier)
    if (speculation := without_repairs(work.graph)).graph is not None:
        return work._replace(graph=speculation.graph), True
    return work_of(nodes, held) if speculation.must_redo else work, False


def optimised_work(work: Work) -> Work:
    """The work after the passes, with no unused inputs. Only the dead inputs that are worth reusing stay listed."""
    graph = optimised(work.graph.pruned())
    used = graph.used_inputs()
    graph, sources = graph.pruned(used), [work.sources[index] for index in used]
    written = {node[1] for node in graph.body if node[0].schema in (SLICE_UPDATE, SCATTER)}
    reusable = [p for i, p in enumerate(sources) if i in written or graph.nodes[i][0].type.device != HOST]
    return work._replace(graph=graph, sources=sources, dead=list(set(work.dead).intersection(reusable)))
