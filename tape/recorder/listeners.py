"""Listeners, such as tapes, and the spans of a log that they are shown."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from tape.cache import Cache, SeenCounter, graph_weight, shared_cache
from tape.ir.graph import Node
from tape.ir.schema import INPUT, NUMBER, SCALAR, serials
from tape.recorder.buffer import NodeBuffer
from tape.recorder.value import Handle, Value

_light = attrgetter("light")
_signature = itemgetter(0)


def picker(positions: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """A function that gives the items at these positions, three times faster than a comprehension."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Span:
    """The structure of a run of nodes that starts at position `start` of a log. Equal ones are shared."""

    __slots__ = ("end", "inputs", "nodes", "numbers", "pick_inputs", "recurring", "start")

    def __init__(self, start: int, nodes: tuple[Node, ...], recurring: bool) -> None:
        self.start, self.end, self.nodes = start, start + len(nodes), nodes
        self.recurring = recurring  # if not, nothing that is worked out about it is worth keeping
        earlier: list[Any] = (
            sorted(set(range(start)).intersection(chain.from_iterable(nodes)))
            if start < 64
            else sorted({operand for node in nodes for operand in node[1:] if operand < start})
        )
        leaves = [(position, node[0].schema) for position, node in enumerate(nodes, start) if len(node) == 1]
        # The values that it takes from outside: tensors, and then bare numbers, which nothing can follow.
        self.inputs = (*earlier, *[position for position, schema in leaves if schema is INPUT or schema is SCALAR])
        self.numbers = tuple([position for position, schema in leaves if schema is NUMBER])
        self.pick_inputs = picker(self.inputs)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)


_spans: Cache[Span] = shared_cache("spans")
_seen = SeenCounter("spans seen")


def span_of(start: int, nodes: tuple[Node, ...]) -> Span:
    key = hash((start, nodes))  # worked out once, where a miss would hash the nodes four times
    found = _spans.get(key)
    if found is not None and found.nodes == nodes and found.start == start:
        return found
    if (
        len(nodes) > 4
        and all(map(_light, map(_signature, nodes)))
        and _seen.count((key, serials(nodes)), len(nodes)) == 1
    ):
        return Span(start, nodes, recurring=False)
    return _spans.put(key, Span(start, nodes, recurring=True), graph_weight(len(nodes)))


class Listener:
    """Something that wants to see ops. It is handed them a span at a time."""

    max_span: float = math.inf  # the longest span that it will wait for
    recording = False  # it has been opened and not closed, though it may be paused
    damaged = False  # an exception, such as Ctrl-C, kept a span from it

    def absorb(self, span: Span, values: list[Value], epoch: int) -> None:
        """`values` are the log's, by position, and `epoch` is that of the ones that it made."""
        raise NotImplementedError

    def follows(self, value: Value) -> bool:
        """Whether a derivative would be lost if this value left the library."""
        raise NotImplementedError

    def is_source(self, value: Value) -> bool:
        """Whether it follows this value because it was told to, and not through an op."""
        return False

    def rebinding(self, handle: Handle) -> None:
        """Told before a handle is given a new Value."""

    def may_follow(self, value: Value) -> bool:
        """As `follows`, for another thread to ask. It may say yes in error."""
        return self.follows(value)

    def step_begins(self) -> Any:
        """Told before an optimiser's step. The answer is handed to `step_ends`."""

    def step_ends(self, begun: Any, variables: Sequence[Handle]) -> None:
        """Told once an optimiser has given these Variables new Values."""

    def excuses(self, value: Value) -> bool:
        """Whether this, the innermost listener, will supply the gradient that reading a followed value would lose."""
        return False

    def before_flush(self, log: NodeBuffer) -> None:
        """A last chance to let go of Values, so that they are not computed."""
