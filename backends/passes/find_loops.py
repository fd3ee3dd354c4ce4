"""Finding the loops that Python has unrolled into a graph."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tape.ir.graph import Graph
from tape.ir.schema import ITEM

MIN_STEPS, MIN_NODES = 8, 64
MAX_PERIOD, MAX_LAG = 2000, 3  # the nodes in a step, and how many steps back one may look
PREFIX, CANDIDATES = 8, 12  # the periods tried are the distances to the next 12 occurrences of the next 8 ops


class Repeat(NamedTuple):
    """Steps of `period` nodes from `start` on, with the same ops.

    Each operand either comes from before the first step, or moves on by one period with each step.
    """

    start: int
    period: int
    steps: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.steps


class _Search:
    """The graph as a string with a character for each signature, so that `str.find` does the searching."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = nodes = graph.nodes
        letters: dict[object, str] = {}
        self.text = "".join([letters.setdefault(node[0], chr(len(letters))) for node in nodes])
        self.operands = np.array([operand for node in nodes for operand in node[1:]], np.int64)
        self.offsets = [0, *accumulate([len(node) - 1 for node in nodes])]

    def periods(self, start: int) -> list[int]:
        """Those with which the ops repeat from `start`, whatever their operands."""
        text, found, place = self.text, [], start
        for _ in range(CANDIDATES):
            place = text.find(text[start : start + PREFIX], place + 1, start + MAX_PERIOD)
            if place < 0:
                break
            if text.startswith(text[start:place] * MIN_STEPS, start):
                found.append(place - start)
        return found

    def longest(self, start: int, period: int) -> Repeat:
        """The steps are compared in batches that double, so that a misfit is found at little cost."""
        step, steps = self.text[start : start + period], MIN_STEPS
        while True:
            wanted, limit = steps, 2 * steps
            while wanted < limit and self.text.startswith(step, start + wanted * period):
                wanted += 1
            steps = self._fitting(start, period, wanted)
            if steps < limit:
                break
        end = start + steps * period
        splits_results = end < len(self.nodes) and self.nodes[end][0].schema is ITEM
        return Repeat(start, period, steps - splits_results)

    def _fitting(self, start: int, period: int, steps: int) -> int:
        operands = self.operands[self.offsets[start] : self.offsets[start + steps * period]].reshape(steps, -1)
        moving = operands[MAX_LAG] + period * (np.arange(steps)[:, None] - MAX_LAG)
        inside = (operands[MAX_LAG] >= start) & (moving >= start)
        fits = np.where(inside, operands == moving, operands < start).all(axis=1)
        return steps if fits.all() else int(fits.argmin())


def repeats(graph: Graph) -> list[Repeat]:
    """Repeats that do not overlap, in order."""
    search, found, start = _Search(graph), [], graph.arity
    while start + MIN_NODES <= len(graph.nodes):
        periods = [] if graph.nodes[start][0].schema is ITEM else search.periods(start)
        best = Repeat(start, 1, 0)
        for period in periods:
            if best.steps < MIN_STEPS or period % best.period:
                best = max(best, search.longest(start, period), key=_nodes_saved)
        if _nodes_saved(best) >= MIN_NODES:
            found.append(best)
            start = best.end
        else:
            start += 1 + (periods[0] // 4 if periods else 0)
    return found


def _nodes_saved(repeat: Repeat) -> int:
    return (repeat.steps - 1) * repeat.period if repeat.steps >= MIN_STEPS else 0
