"""Activity analysis of a graph: which of its inputs, nodes and outputs a derivative can connect.

A value is *varied* if it depends on an input that is differentiated, *useful* if a differentiated output depends on
it, and *active* if it is both. Loops use this to leave alone the carries that do not matter, such as a clock.
"""

from collections.abc import Callable, Sequence
from itertools import compress

from gradients.derivative import derivative_of
from tape.ir.graph import Graph
from tape.ir.schema import ITEM
from tape.ops.control import CHECKPOINT, CUSTOM_GRADIENT
from tape.sweep import Equation, useful, varied


def _equations(graph: Graph) -> list[Equation]:
    """The nodes that a derivative can pass through. A variable's name is its position."""
    equations: list[Equation] = []
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        if op.differentiable or (op.schema is ITEM and op.type.inexact):
            replaced = op.attrs["count"] if op.schema in (CHECKPOINT, CUSTOM_GRADIENT) else 0
            equations.append((derivative_of(op), operands[replaced:], (position,)))
    return equations


def _varied_positions(equations: Sequence[Equation], inputs: Sequence[bool]) -> set[int]:
    sources = list(compress(range(len(inputs)), inputs))
    return {*sources, *[outputs[0] for (_, _, outputs), _ in varied(equations, sources)]}


def varied_outputs(graph: Graph, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs depend on the flagged inputs."""
    return list(map(_varied_positions(_equations(graph), inputs).__contains__, graph.outputs))


def useful_inputs(graph: Graph, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs the flagged outputs depend on."""
    found = useful(_equations(graph), compress(graph.outputs, outputs))
    return [position in found and type_.inexact for position, type_ in enumerate(graph.input_types)]


def active_nodes(graph: Graph, inputs: Sequence[bool]) -> set[int]:
    """The positions of the nodes through which a derivative passes from the flagged inputs to the outputs."""
    equations = _equations(graph)
    return _varied_positions(equations, inputs) & useful(equations, graph.outputs)


def over_steps(analysis: Callable[..., list[bool]], body: Graph, flags: Sequence[bool], carries: int) -> list[bool]:
    """The fixed point of `varied_outputs` or `useful_inputs` over a loop: the flags, with more carries' set."""
    while True:
        wider = [old or new for old, new in zip(flags[:carries], analysis(body, flags), strict=False)]
        if wider == list(flags[:carries]):
            return list(flags)
        flags = [*wider, *flags[carries:]]
