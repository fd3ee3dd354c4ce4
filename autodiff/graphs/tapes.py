"""What a tape has recorded, as a Graph."""

from contextlib import suppress

from autodiff.containers.structure import flatten_any
from autodiff.graphs.contents import Contents
from autodiff.graphs.drawing import svg
from autodiff.graphs.gradient import gradient
from autodiff.graphs.graph import Graph
from autodiff.graphs.listing import distinct_names
from autodiff.graphs.rewriting import tidied, untraced
from gradients.reverse.watched_tape import WatchingTape
from tape.errors import GradientError, TraceError
from tape.ir import graph as graphs
from tape.ir.graph import Node
from tape.ir.schema import INPUT, INPUTS, ITEM, NUMBER, input_node, signature
from tape.ir.types import OPAQUE
from tape.recorder.tracing import CONSTANT, constant_attrs


def _nodes(tape: WatchingTape) -> tuple[list[Node], dict[int, int]]:
    """The tape's ops, and the position among them of each Value's id."""
    tape.log.sync()
    nodes: list[Node] = []
    places: dict[int, int] = {}
    numbers = iter(tape.numbers)
    for index, (stretch, *_) in enumerate(tape.seen):
        id_at = tape.ids_in(index)
        for position, (op, *operands) in enumerate(stretch.nodes, stretch.start):
            if op.schema is NUMBER:
                node: Node = (signature(CONSTANT, (), **constant_attrs(next(numbers), op.type)),)
            elif op.schema in INPUTS:
                continue
            else:
                for operand, type_ in zip(operands, op.inputs, strict=False):
                    if id_at[operand] not in places and type_ is not OPAQUE:
                        places[id_at[operand]] = len(nodes)
                        nodes.append(input_node(type_))
                if op.inputs[-1:] == (OPAQUE,):  # a custom gradient that is still a Python function
                    op = signature(op.schema, op.inputs[:-1], **op.attrs | {"backward": untraced(op.attrs["name"])})
                    operands.pop()
                node = (op, *[places[id_at[operand]] for operand in operands])
            places[id_at[position]] = len(nodes)
            nodes.append(node)
    return nodes, places


def recorded(tape: WatchingTape) -> tuple[Contents, int]:
    """The tape's ops, and how many of their inputs it watched: those come first.

    A tape does not keep the arrays that it met, so each is an input. The outputs are what no op used.
    """
    nodes, places = _nodes(tape)
    entered = [position for position, node in enumerate(nodes) if node[0].schema is INPUT]
    watched = [places[id_] for id_ in tape.watched if id_ in places and nodes[places[id_]][0].schema is INPUT]
    inputs = list(dict.fromkeys([*watched, *entered]))
    used = {operand for node in nodes for operand in node[1:]}
    partly_used = {nodes[position][1] for position in used if nodes[position][0].schema is ITEM}
    outputs = [
        position
        for position, (op, *operands) in enumerate(nodes)
        if position not in used and operands and not (op.schema is ITEM and operands[0] in partly_used)
    ]
    named = {places.get(id_): str(name) for id_, name in tape.watched.items() if name}
    contents = Contents(
        tidied(graphs.extract(nodes, inputs, outputs)),
        flatten_any(tuple(inputs))[1],
        flatten_any(outputs[0] if len(outputs) == 1 else tuple(outputs))[1],
        distinct_names(named.get(position, f"x{index}") for index, position in enumerate(inputs)),
    )
    return contents, len(watched)


def picture(tape: WatchingTape) -> str:
    """The tape's ops as SVG, with their backward pass if that can be traced."""
    contents, watched = recorded(tape)
    if watched:
        with suppress(GradientError, TraceError):
            return svg(Graph(gradient(contents, watched))._listing, watched)
    return Graph(contents).to_svg()
