"""One program on NumPy for all the flushes that differ only in their sizes.

It serves code whose shapes change at every call, which would otherwise trace, optimise and plan each time.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from backends.devices import fetch
from backends.numpy.any_size import AnySizePlan
from backends.numpy.plan import QUIET, Undo
from backends.settings import settings, totals
from backends.work import Work, optimised_work, speculative_work, work_of
from tape import collector
from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import Failure
from tape.ir.graph import Node
from tape.ir.outlines import Outline, outlines
from tape.ir.polymorphism import Family, Symbols
from tape.ir.types import HOST

MAX_MEMBERS = 8  # that a family waits for, before it gets a program

_signature = itemgetter(0)


class SharedProgram:
    """With `careful`, its derivatives have their masks. Otherwise it fails where they would matter."""

    def __init__(self, outline: Outline, held: bytes, careful: bool, symbols: Symbols) -> None:
        with collector.paused():
            nodes = outline.resized(symbols.sizes)
            work, self.speculates = (work_of(nodes, held), False) if careful else speculative_work(nodes, held)
            _refuse_others(work)
            self.work = optimised_work(work)
            self.graph, self.plan = self.work.graph, AnySizePlan(self.work.graph, symbols)


def _refuse_others(work: Work) -> None:
    for op in set(work.graph.signatures()).union([node[0] for node in work.graph.nodes]):
        if work.jitted or any(type_.device != HOST for type_ in op.outputs):
            raise ValueError("the work is meant for XLA")
        if op.effect or op.schema.user_defined:
            raise ValueError("the work must not run twice")


class _Flushes:
    """The flushes with one outline. Once one has needed its masks, they all get them."""

    __slots__ = ("careful", "family")

    def __init__(self, outline: Outline, careful: bool = False) -> None:
        # Ops that repeat share their rules and kernels even without a program, which then takes longer to pay.
        repeats = len(outline.nodes) / len(set(outlines(outline.ops)))
        self.careful, self.family = careful, Family[SharedProgram](min(max(2, int(2 * repeats)), MAX_MEMBERS))


_flushes: Cache[_Flushes] = shared_cache("families of flushes")
_has_program: Cache[bool] = shared_cache("outlines seen", 4000)  # by the hash of the ops' outlines


def run_shared(
    nodes: tuple[Node, ...], held: bytes, data: list[Any], undo: Undo, is_new: bool
) -> tuple[Sequence[int], Sequence[Any]] | None:
    """The positions and data of a flush's results, if its family has a program for these sizes."""
    # This takes a fifth of the time of an Outline. Code whose structure is new, or whose sizes stay, gets no further.
    fingerprint = hash(outlines(list(map(_signature, nodes))))
    if (has_program := _has_program.get(fingerprint)) is None:
        _has_program.put(fingerprint, False)
    if has_program is None or not (is_new or has_program):
        return None
    outline = Outline(nodes)
    key, weight = (outline.key, held), graph_weight(3 * len(outline.ops))
    flushes = _flushes.get(key) or _flushes.put(key, _Flushes(outline), weight)
    found = flushes.family.admit(outline.sizes, partial(SharedProgram, outline, held, flushes.careful))
    if found is None:
        return None
    if not has_program:
        _has_program.put(fingerprint, True)
    program, values = found
    work = program.work
    inputs, donated = [fetch(data[p]) for p in work.sources], {id(data[p]) for p in work.dead}
    results = QUIET.copy().run(program.plan.run, values, inputs, donated, undo)
    if Failure in map(type, results):  # the flush's own program will find out why
        while undo:
            undo.pop()()
        if program.speculates:
            _flushes.put(key, _Flushes(outline, careful=True), weight)
        return None
    totals.numpy_runs += 1
    if settings.observer is not None:
        settings.observer(nodes, program)
    return work.results, results
