"""Which of a graph's inputs and outputs a derivative can connect.

Loops use it to leave alone the carries that do not matter, such as a clock or a diagnostic: a zero sent through
their infinite slope would spoil the rest.
"""

from collections.abc import Callable, Sequence
from itertools import compress

from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM


def _carries_derivative(node: Node) -> bool:
    return node[0].differentiable or (node[0].schema is ITEM and node[0].type.inexact)


def affected(graph: Graph, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs depend on the flagged inputs."""
    flags = list(inputs)
    for node in graph.body:
        flags.append(_carries_derivative(node) and any(flags[operand] for operand in node[1:]))
    return [flags[position] for position in graph.outputs]


def affecting(graph: Graph, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the flagged outputs depend on."""
    found = set(compress(graph.outputs, outputs))
    for position in range(len(graph.nodes) - 1, graph.arity - 1, -1):
        if position in found and _carries_derivative(graph.nodes[position]):
            found.update(graph.nodes[position][1:])
    return [position in found and type_.inexact for position, type_ in enumerate(graph.input_types)]


def over_steps(spread: Callable[..., list[bool]], body: Graph, flags: Sequence[bool], carries: int) -> list[bool]:
    """The flags, with each carry's also set if `affected` or `affecting` sets it after any number of steps."""
    while True:
        wider = [old or new for old, new in zip(flags[:carries], spread(body, flags), strict=False)]
        if wider == list(flags[:carries]):
            return list(flags)
        flags = [*wider, *flags[carries:]]
