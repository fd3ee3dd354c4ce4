"""Splitting a graph into stages that run one by one: at a change of device, and when it is long."""

import zlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from backends.devices import customs, groups
from backends.registry import NUMPY, calls_back, can_fail
from tape.ir.graph import Builder, Graph, needed
from tape.ir.schema import ITEM, Signature, input_node
from tape.ir.types import HOST
from tape.ops.arithmetic import ADD
from tape.recorder.tracing import CONSTANT

MAX_STAGE = 4096  # nodes
WINDOW = 32


class Stage(NamedTuple):
    """A part of a graph that is compiled or run as one."""

    graph: Graph
    device: str
    inputs: list[int]  # positions in the whole graph
    outputs: list[int]
    donated: tuple[int, ...] = ()  # indices among `inputs`

    @property
    def key(self) -> tuple[Graph, str, tuple[int, ...]]:
        """Stages with equal keys share an executable."""
        return self.graph, self.device, self.donated


def stages(graph: Graph, start: int) -> list[Stage]:
    """The programs that XLA compiles for a graph: usually one, and several if it is long or spans devices.

    The ops before position `start` stay on the host.
    """
    runs = [(graph.arity, start, HOST)] * (start > graph.arity) + _by_device(graph, start)
    parts = [(range(*bounds), device) for first, end, device in runs for bounds in _by_length(graph, first, end)]
    if len(parts) == 1:
        return [Stage(graph, parts[0][1], list(range(graph.arity)), list(graph.outputs))]
    return _extract_stages(graph, parts)


def host_first(graph: Graph) -> tuple[Graph, int]:
    """Move the ops that must stay on the host to the front of a device's graph. Also returns where they end.

    Most host ops are compiled into the device's program. But the host should not have to wait for the device to get a
    result that depends on host data alone, such as an optimiser's count of steps, or the outcome of a check on it.
    """
    nodes = graph.nodes
    if graph.has_effect():  # effects keep their order
        return graph, graph.arity
    local: set[int] = set()
    for position, (op, *operands) in enumerate(nodes):
        if local.issuperset(operands) and all(type_.device == HOST for type_ in op.outputs):
            local.add(position)
    staying = needed(nodes, [p for p in local if can_fail(nodes[p][0])] + list(local.intersection(graph.outputs)))
    staying.update(p for p in local if nodes[p][0].schema is ITEM and nodes[p][1] in staying)
    staying.update(range(graph.arity))
    order = sorted(range(len(nodes)), key=lambda position: position not in staying)
    moved = {position: index for index, position in enumerate(order)}
    nodes = tuple((nodes[p][0], *map(moved.__getitem__, nodes[p][1:])) for p in order)
    return Graph(nodes, graph.arity, [moved[position] for position in graph.outputs]), len(staying)


def _extract_stages(graph: Graph, parts: Sequence[tuple[Sequence[int], str]]) -> list[Stage]:
    """A stage for the ops at each set of positions. Each has its own copies of the constants."""
    nodes, wanted, result = graph.nodes, set(graph.outputs), []
    for positions, device in reversed(parts):
        own = set(positions)
        earlier = list(dict.fromkeys(operand for p in positions for operand in nodes[p][1:] if operand not in own))
        constants = [p for p in earlier if nodes[p][0].schema is CONSTANT]
        inputs = [p for p in earlier if nodes[p][0].schema is not CONSTANT]
        builder = Builder([nodes[p] if p < graph.arity else input_node(nodes[p][0].type) for p in inputs])
        moved = {p: index for index, p in enumerate(inputs)}
        for p in [*constants, *positions]:
            moved[p] = builder.add((nodes[p][0], *map(moved.__getitem__, nodes[p][1:])))
        outputs = [p for p in positions if p in wanted]
        result.append(Stage(builder.graph([moved[p] for p in outputs]), device, inputs, outputs))
        wanted.update(inputs)
    return result[::-1]


def is_isolated(device: str) -> bool:
    """Whether host ops must be kept out of this device's programs.

    A custom device may know few ops. In a group, processes must agree on the program whatever each does on its host.
    """
    return device in customs or device in groups


def has_isolated_device(graph: Graph) -> bool:
    return bool(customs or groups) and any(is_isolated(t.device) for node in graph.nodes for t in node[0].outputs)


def isolated_stages(graph: Graph) -> list[Stage]:
    """As few stages as can be, each for one place: an isolated device, Python code (NUMPY), or all the rest (HOST).

    An op joins the first stage of its place that comes no earlier than its operands.
    """
    parts: list[tuple[list[int], str]] = [([], HOST)]
    indices, stage_of, last_effect = {HOST: [0]}, [0] * graph.arity, 0
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        index = max([stage_of[p] for p in operands] + [last_effect * op.effect])
        if op.schema is not ITEM:
            place = _place(op)
            if op.schema is ADD and op.type.device == HOST and len({stage_of[p] for p in operands}) == 1:
                # The gradients from each use of a host Variable are summed before they leave, and copied once.
                place = parts[index][1] if is_isolated(parts[index][1]) else place
            known = indices.setdefault(place, [])
            if not known or known[-1] < index:
                known.append(len(parts))
                parts.append(([], place))
            index = known[bisect_left(known, index)]
        last_effect = index if op.effect else last_effect
        stage_of.append(index)
        parts[index][0].append(position)
    return [
        stage for stage in _extract_stages(graph, parts) if stage.outputs or any(n[0].effect for n in stage.graph.body)
    ]


def _place(op: Signature) -> str:
    """A copy between devices belongs to the one that it leaves."""
    place = next((t.device for t in (*op.inputs, *op.outputs) if is_isolated(t.device)), HOST)
    return NUMPY if (op.effect or calls_back(op)) and place != HOST else place


def last_device(graph: Graph) -> str:
    """The device of a graph's last stage, which is the host only if it has no other."""
    return _by_device(graph, graph.arity)[-1][2]


def _by_device(graph: Graph, start: int) -> list[tuple[int, int, str]]:
    """Ranges of positions, with the device of each. Host ops and copies to a custom device join their neighbours."""
    starts, devices = [start], [HOST]
    for position, node in enumerate(graph.nodes[start:], start):
        device = node[0].outputs[0].device if node[0].outputs else HOST
        if device not in (HOST, devices[-1]) and device not in customs:
            if devices[-1] == HOST:
                devices[-1] = device
            else:
                starts.append(position)
                devices.append(device)
    return list(zip(starts, [*starts[1:], len(graph.nodes)], devices, strict=True))


def _by_length(graph: Graph, start: int, end: int) -> list[tuple[int, int]]:
    """Content-defined chunking: split where the last few ops have the least checksum.

    In an unrolled loop that is the same point of every iteration, so the stages are equal and share one executable.
    """
    nodes, bounds = graph.nodes, []
    while end - start > MAX_STAGE:
        first = start + MAX_STAGE // 2
        marks = [
            f"{nodes[p][0].schema.name}{[min(p - q, WINDOW) for q in nodes[p][1:]]}"
            for p in range(first - WINDOW, start + MAX_STAGE)
        ]
        allowed = [p for p in range(first, start + MAX_STAGE) if nodes[p][0].schema is not ITEM]
        if not allowed:
            break
        split = min(
            reversed(allowed), key=lambda p: zlib.crc32("".join(marks[p - first : p - first + WINDOW]).encode())
        )
        bounds.append((start, split))
        start = split
    return [*bounds, (start, end)]
