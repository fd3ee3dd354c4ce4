"""The planner: the log's executor. It runs a light cut op by op at first, and makes a program of any other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any

from backends import costs
from backends.cancellation import check, checked, scopes
from backends.devices import runtime
from backends.immediate import run_immediately
from backends.numpy import QUIET, Undo
from backends.programs import Program
from backends.settings import settings, totals
from backends.threads import wait as wait
from tape.cache import Cache, Sights, graph_cache, graph_weight
from tape.cuts import Cut, Store
from tape.graph import Node
from tape.schema import INPUTS, input_node
from tape.types import OPAQUE

programs: Cache[Program] = graph_cache()
_sights = Sights()
_signature, _light, _nbytes = itemgetter(0), attrgetter("light"), attrgetter("nbytes")


def execute(cut: Cut, data: list[Any], undo: Undo, store: Store | None = None) -> tuple[Sequence[int], Sequence[Any]]:
    """Run a cut: the positions of the pending nodes that are held, and their data."""
    program = programs.get(cut)
    if program is None:
        nodes = _nodes_of(cut)
        results: list[Any] = []
        runs = _sights.count(cut, len(nodes)) - 1 if _is_light(nodes) else None
        if runs is not None and runs < costs.TIDY_RUNS and hurry(nodes, data, results):
            kept = [p for p in compress(range(len(nodes)), cut.held) if nodes[p][0].schema not in INPUTS]
            return kept, list(map(results.__getitem__, kept))
        program = Program(nodes, cut.held, partial(programs.grow, cut), runs or 0)
        programs.put(cut, program, graph_weight(len(nodes) + len(program.graph.nodes)))
    if program.idle:
        return (), ()
    if scopes:
        check()
    if settings.witness is not None:
        settings.witness(program.nodes, program)
    computed = program.run(data, undo, store)
    return ((), ()) if computed is None else (program.results, computed)


def _nodes_of(cut: Cut) -> tuple[Node, ...]:
    """A cut's nodes, with an input in place of each op that has run already."""
    nodes = tuple(chain.from_iterable(cut.parts))
    if cut.pending is None:
        return nodes
    return tuple(
        [
            node if waits or len(node) == 1 else input_node(node[0].type if node[0].items is None else OPAQUE)
            for node, waits in zip(nodes, cut.pending, strict=True)
        ]
    )


def _is_light(nodes: tuple[Node, ...]) -> bool:
    signatures = list(map(_signature, nodes))
    return all(map(_light, signatures)) and sum(map(_nbytes, signatures)) <= costs.UNPLANNED_BYTES


def hurry(nodes: Sequence[Node], data: Iterable[Any], results: list[Any]) -> bool:
    """Run light nodes with no plan. It declines if one fails: a plan knows how to spoil only what depends on it."""
    if settings.mode == "xla" and runtime.usable:
        return False
    try:
        QUIET.copy().run(run_immediately, checked(nodes) if scopes else nodes, data, results)
    except Exception:
        return False
    totals.numpy_runs += 1
    if settings.witness is not None:
        settings.witness(tuple(nodes), None)
    return True
