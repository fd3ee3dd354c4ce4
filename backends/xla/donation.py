"""Buffer donation: a program on a device writes its results over the inputs that nothing will read again."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from backends.devices.unchecked import Unchecked
from backends.passes.stages import Stage
from tape.cpython import attribute_holders, item_holders
from tape.ir.graph import Graph
from tape.ir.schema import INPUT
from tape.ir.types import HOST

DONATED_BYTES = 1 << 20  # a run that donates goes to another thread, out of reach of Ctrl-C. Less is not worth that.


def with_donations(graph: Graph, stages: Sequence[Stage], dead: Collection[int]) -> list[Stage]:
    """The stages, with each input among `dead` donated to the last one that reads it, if that has an output like it."""
    last_stage = {position: stage for stage in stages for position in stage.inputs}
    arrays = [p for p in dead if graph.nodes[p][0].schema is INPUT and graph.nodes[p][0].nbytes]
    spare = set(arrays) - set(graph.outputs)
    result = []
    for stage in stages:
        own = [(index, p) for index, p in enumerate(stage.inputs) if p in spare and last_stage[p] is stage]
        donors = [index for index, p in own if graph.nodes[p][0].type.device == stage.device != HOST]
        result.append(_donating(stage, _output_aliases(stage.graph, donors)))
    size = sum(stage.graph.nodes[index][0].nbytes for stage in result for index in stage.donated)
    return result if size >= DONATED_BYTES else list(stages)


def _output_aliases(graph: Graph, donors: Sequence[int]) -> dict[int, int]:
    """For as many of these inputs as can have one, the output that takes its memory.

    Where it can be, that is the one that updates it, as `x - change` does `x`. XLA then needs no copy.
    """
    types = [node[0].type for node in graph.nodes]
    origins = list(range(graph.arity))  # the end of the chain of first operands that have a node's own type
    for position, (_, *operands) in enumerate(graph.body, graph.arity):
        origins.append(next((origins[p] for p in operands if types[p] is types[position]), position))
    aliases, unclaimed, others = {}, dict.fromkeys(donors), defaultdict(list)
    for output in dict.fromkeys(graph.outputs):
        if origins[output] in unclaimed:
            aliases[origins[output]] = output
            del unclaimed[origins[output]]
        elif output >= graph.arity:
            others[types[output]].append(output)
    return aliases | {donor: others[types[donor]].pop() for donor in unclaimed if others[types[donor]]}


def _donating(stage: Stage, aliases: dict[int, int]) -> Stage:
    """JAX pairs donated inputs with outputs of their type in order, so the aliased outputs go first, in order."""
    if not aliases:
        return stage
    graph, donated = stage.graph, sorted(aliases)
    outputs = list(dict.fromkeys([*map(aliases.__getitem__, donated), *graph.outputs]))
    positions = list(map(dict(zip(graph.outputs, stage.outputs, strict=True)).__getitem__, outputs))
    return Stage(Graph(graph.nodes, graph.arity, outputs), stage.device, stage.inputs, positions, tuple(donated))


def is_shared(data: list[Any], position: int) -> bool:
    """Whether anything holds an input's array besides its Value and the log's list of data, as a tensor's copy does."""
    if item_holders(data, position) > 1:
        return True
    return type(data[position]) is Unchecked and attribute_holders(data[position], "array") > 0
