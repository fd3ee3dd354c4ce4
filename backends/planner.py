"""The planner, which the log hands each flush to. It chooses how the work is run.

Work that is new borrows the program of the same work at other sizes, or if it is small runs op by op. Anything else
becomes a Program, which is cached under the flush.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any

from backends import costs
from backends.cancellation import check, checked, scopes
from backends.devices import runtime
from backends.devices.threads import wait as wait
from backends.numpy.immediate import run_immediately
from backends.numpy.plan import QUIET, Undo
from backends.program import EMPTY, Program, program_for
from backends.settings import settings, totals
from backends.shared_programs import run_shared
from tape.cache import Cache, SeenCounter, graph_weight, shared_cache
from tape.ir.graph import Node
from tape.ir.schema import INPUTS, input_node, serials
from tape.ir.types import OPAQUE
from tape.recorder import signature_table
from tape.recorder.pending import Flush, Store

SHARED_BYTES = 1 << 30  # a flush that has made this much at one size needs a program of its own, for compiling may pay

programs: Cache[Program] = shared_cache("programs")
_seen = SeenCounter("flushes seen")
_signature, _light, _nbytes = itemgetter(0), attrgetter("light"), attrgetter("nbytes")


def execute(
    flush: Flush, data: list[Any], undo: Undo, store: Store | None = None
) -> tuple[Sequence[int], Sequence[Any]]:
    """Run a flush. Returns the positions of the pending nodes that are held, and their data."""
    program = programs.get(flush)
    if program is None:
        nodes = _nodes_of(flush)
        runs = _seen.count((flush, serials(nodes)), len(nodes)) - 1
        if (found := _run_without_program(nodes, flush.held, data, undo, runs)) is not None:
            return found
        program = program_for(nodes, flush.held, partial(programs.grow, flush), runs)
        programs.put(flush, program, graph_weight(len(nodes) + len(program.graph.nodes)))
    if program.state is EMPTY:
        return (), ()
    if scopes:
        check()
    if settings.observer is not None:
        settings.observer(program.nodes, program)
    computed = program.run(data, undo, store)
    return ((), ()) if computed is None else (program.results, computed)


def _run_without_program(
    nodes: tuple[Node, ...], held: bytes, data: list[Any], undo: Undo, runs: int
) -> tuple[Sequence[int], Sequence[Any]] | None:
    signatures = list(map(_signature, nodes))
    nbytes = sum(map(_nbytes, signatures))
    if runs >= costs.SHARED_RUNS or (runs + 1) * nbytes > SHARED_BYTES or (settings.mode == "xla" and runtime.usable):
        return None
    if (found := run_shared(nodes, held, data, undo, is_new=not runs)) is not None:
        signature_table.drop_recent()
        return found
    signature_table.keep_recent()
    results: list[Any] = []
    is_worth_a_plan = runs >= costs.OPTIMISE_RUNS or nbytes > costs.UNPLANNED_BYTES or not all(map(_light, signatures))
    if is_worth_a_plan or not run_unplanned(nodes, data, results):
        return None
    kept = [p for p in compress(range(len(nodes)), held) if nodes[p][0].schema not in INPUTS]
    return kept, list(map(results.__getitem__, kept))


def _nodes_of(flush: Flush) -> tuple[Node, ...]:
    """A flush's nodes, with an input in place of each op that has run already."""
    nodes = tuple(chain.from_iterable(flush.parts))
    if flush.pending is None:
        return nodes
    return tuple(
        [
            node if waits or len(node) == 1 else input_node(node[0].type if node[0].items is None else OPAQUE)
            for node, waits in zip(nodes, flush.pending, strict=True)
        ]
    )


def run_unplanned(nodes: Sequence[Node], data: Iterable[Any], results: list[Any]) -> bool:
    """Run light nodes with no plan. False if one fails, since only a plan can go on with the rest."""
    if settings.mode == "xla" and runtime.usable:
        return False
    try:
        QUIET.copy().run(run_immediately, checked(nodes) if scopes else nodes, data, results)
    except Exception:
        return False
    totals.numpy_runs += 1
    if settings.observer is not None:
        settings.observer(tuple(nodes), None)
    return True
