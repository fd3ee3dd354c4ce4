"""A graph as SVG, laid out by Graphviz.

Boxes have fills of their own, and everything else is a middle grey, so it reads on light and dark pages alike.
"""

import functools
import html
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from autodiff.graphs.folding import Box, Part, folded
from autodiff.graphs.listing import Listing, Node, Value

FORWARD, BACKWARD, TERMINAL = ("#dbeafe", "#3b82f6"), ("#ffedd5", "#ea580c"), ("#f1f5f9", "#7c8798")  # fill, line
GREY = "#7c8798"
MAX_TEXT = 44
MAX_TERMINALS = 24  # more inputs or outputs than this are merged by type
MAX_BLOCK_EDGES = 3

FONT = 'fontname="Helvetica,Arial,sans-serif", fontsize=11'
STYLE = f"""
graph [bgcolor=transparent, {FONT}, fontcolor="{GREY}", color="{GREY}", style=rounded, labeljust=l, labelloc=t,
       ranksep=0.25, nodesep=0.25, nslimit=4, newrank=true]
node [shape=box, style="filled,rounded", {FONT}, fontcolor="#0f172a", height=0.3, margin="0.12,0.04"]
edge [color="{GREY}", arrowsize=0.6]
"""
LEGEND = f'<font color="{FORWARD[1]}">forward</font>, <font color="{BACKWARD[1]}">backward (dashed)</font>'


def _label(title: str, *details: str) -> str:
    def text(line: str) -> str:
        line = "".join(letter if letter.isprintable() else "?" for letter in line)
        line = line if len(line) <= MAX_TEXT else line[: MAX_TEXT - 1] + "…"
        return html.escape(line).replace("\\", "\\\\") or " "  # Graphviz reads \N and others, even here

    below = "".join(f'<br/><font point-size="9">{text(line)}</font>' for line in details)
    return f"<<b>{text(title)}</b>{below}>"


def _settings(node: Node) -> list[str]:
    """The node's scalar operands and simple attrs."""
    numbers = [str(v.producer.attrs["value"]) for v in node.inputs if v.producer and v.producer.op == "Const"]
    attrs = [
        f"{name}: {len(value.nodes)} ops" if isinstance(value, Listing) else f"{name}={value}"
        for name, value in node.attrs.items()
        if name not in ("shape", "key", "dtype") and value is not None
    ]
    return [*([f"with {', '.join(numbers)}"] if numbers else []), *attrs[:3]]


def _details(nodes: Sequence[Node]) -> list[str]:
    """The settings that all the repeats of a node share, then its types."""
    first, *others = map(_settings, nodes)
    types = [str(value.type) for value in nodes[0].outputs]
    return [*[line for line in first if all(line in each for each in others)], *types[:3], *["…"] * (len(types) > 3)]


class _Picture:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.lines: list[str] = []
        self.boxes: list[Box] = []
        self.places: dict[Value, int] = {}  # the number of the box that shows it
        self.count = 0

    def shape(self, label: str, colours: tuple[str, str], form: str = "") -> int:
        self.lines.append(f'{self.count} [label={label}, fillcolor="{colours[0]}", color="{colours[1]}"{form}]')
        self.count += 1
        return self.count - 1

    def ops(self, parts: Sequence[Part]) -> None:
        for part in parts:
            if not isinstance(part, Box):
                self.lines.append(f'subgraph cluster{len(self.lines)} {{ label="repeated {part.times:,} times"')
                self.ops(part.parts)
                self.lines.append("}")
                continue
            first = part.nodes[0]
            if part.block:
                common = Counter(node.op for node in part.nodes).most_common(3)
                summary = ", ".join(f"{count} {op}" for op, count in common)
                label = _label(f"{len(part.nodes):,} ops", summary, f"ends in {part.nodes[-1].outputs[0].type}")
            else:
                label = _label(first.op, *_details(part.nodes))
            form = ', style="filled,rounded,dashed", class=backward' if first.backward else ", class=forward"
            number = self.shape(label, BACKWARD if first.backward else FORWARD, form)
            self.boxes.append(part)
            self.places.update((value, number) for node in part.nodes for value in node.outputs)

    def terminals(self, groups: dict[Any, list[tuple[str, Value]]], noun: str) -> dict[Any, int]:
        """One shape for each group of inputs or outputs. Past a limit, the rest share one."""
        numbers = {}
        for index, (key, group) in enumerate(groups.items()):
            if index < MAX_TERMINALS:
                title = group[0][0] + (f" and {len(group) - 1:,} more" if len(group) > 1 else "")
                number = self.shape(_label(title, str(group[0][1].type)), TERMINAL, ", style=filled")
            elif index == MAX_TERMINALS:
                rest = sum(map(len, list(groups.values())[index:]))
                number = self.shape(_label(f"{rest:,} more {noun}"), TERMINAL, ", style=filled")
            numbers[key] = number
        return numbers

    def inputs(self) -> None:
        """Those that the repeats of one box take in turn, such as each layer's weights, are drawn as one."""
        groups: dict[Any, list[tuple[str, Value]]] = {}
        for value in (*self.listing.inputs, *self.listing.constants):
            key: Any = value
            if user := next((node for node in self.listing.consumers(value) if node.outputs), None):
                box = self.boxes[number := self.places[user.outputs[0]]]
                if len(box.nodes) > 1:
                    key = number if box.block else (number, value.type, user.inputs.index(value))
            groups.setdefault(key, []).append((value.name, value))
        for key, number in self.terminals(groups, "inputs").items():
            self.places.update((value, number) for _, value in groups[key])

    def edges(self) -> None:
        for number, box in enumerate(self.boxes):
            sources = Counter(self.places[v] for node in box.nodes for v in node.inputs if v in self.places)
            if box.block:
                sources.pop(number, None)
            for source, _ in sources.most_common(MAX_BLOCK_EDGES if box.block else 8):
                is_op = source < len(self.boxes)
                if is_op and source >= number:  # from one repeat to the next
                    style = " [constraint=false, style=dashed]"
                elif box.nodes[0].backward and is_op and self.boxes[source].nodes[0].backward:
                    style = f' [color="{BACKWARD[1]}", weight=4]'
                else:
                    style = " [style=dotted]" if box.nodes[0].backward and is_op else " [weight=4]"
                self.lines.append(f"{source} -> {number}{style}")

    def dot(self, gradients: int) -> str:
        listing = self.listing
        titles = [f"output {index}" for index in range(len(listing.outputs) - gradients)]
        titles += [f"gradient of {value.name}" for value in listing.inputs[:gradients]]
        results = list(zip(titles, listing.outputs, strict=True))
        results += [(f"new {constant.name}", value) for constant, value in listing.updates.items()]
        returned = {value for _, value in results}
        self.ops(folded([node for node in listing.nodes if node.op != "Const" or node.outputs[0] in returned]))
        self.inputs()
        self.edges()
        outputs: dict[Any, list[tuple[str, Value]]] = {}
        for name, value in results:
            outputs.setdefault(self.places[value], []).append((name, value))
        self.lines += [f"{source} -> {number}" for source, number in self.terminals(outputs, "outputs").items()]

        caption = f"{len(listing.nodes):,} ops"
        if any(node.backward for node in listing.nodes):
            caption += f": {LEGEND}"
        return "\n".join(['digraph "graph" {', STYLE, *self.lines, f"label=<{caption}>", "}"])


@functools.cache
def _graphviz() -> Any:
    """Loaded late, since only pictures need it. Its old Fontconfig warns once about newer systems' settings."""
    try:
        import pygraphviz  # noqa: PLC0415
    except ImportError as error:
        raise ImportError(
            'drawing a graph needs pygraphviz. Run `pip install pygraphviz`, or install the "notebook" extra. '
            "print(graph) lists the ops without it."
        ) from error

    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as errors:
        try:
            os.dup2(nowhere.fileno(), 2)
            pygraphviz.AGraph(string="graph { a }").draw(format="svg", prog="dot")
        finally:
            os.dup2(errors.fileno(), 2)
    return pygraphviz


def svg(listing: Listing, gradients: int = 0) -> str:
    """The last outputs, so many, are labelled as the gradients of the first inputs."""
    text = _graphviz().AGraph(string=_Picture(listing).dot(gradients)).draw(format="svg", prog="dot").decode()
    return text[text.index("<svg") :]
