"""Python numbers travel to XLA in one vector per dtype: 200 cost 12 microseconds so, and 320 one by one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from backends.passes.reroll_loops import STACK
from backends.registry import Array
from tape.ir.graph import Graph, extract, needed
from tape.ir.schema import INPUT, input_node
from tape.recorder.listeners import picker


class PackedScalars:
    """How a graph's scalar inputs are packed into vectors. A Stack of such inputs is read as one slice.

    Attributes:
        arrays: the indices of the inputs that are passed as they are.
        graph: computes the wanted outputs from those inputs, followed by what `unpack` gives.
    """

    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        nodes = list(graph.nodes)
        self.arrays = [index for index in range(graph.arity) if nodes[index][0].schema is INPUT]
        parts = {index: (index,) for index in range(graph.arity) if nodes[index][0].schema is not INPUT}
        numbers = set(parts)
        for position, (op, *operands) in enumerate(graph.body, graph.arity):
            if op.schema is STACK and numbers.issuperset(operands):
                parts[position], nodes[position] = tuple(operands), input_node(op.type)
        used = sorted(needed(nodes, outputs) & parts.keys())
        self.graph = extract(nodes, [*self.arrays, *used], outputs)
        self.contents: dict[np.dtype, list[int]] = {}
        self.places = []
        for position in used:
            type_ = nodes[position][0].type
            self.places.append((type_, len(self.contents.setdefault(type_.dtype, []))))
            self.contents[type_.dtype] += parts[position]
        self.pickers = [(picker(indices), dtype) for dtype, indices in self.contents.items()]

    def pack(self, inputs: list[Any]) -> list[np.ndarray]:
        return [np.array(pick(inputs), dtype) for pick, dtype in self.pickers]

    def unpack(self, vectors: Sequence[Array]) -> list[Array]:
        by_dtype = dict(zip(self.contents, vectors, strict=True))
        return [
            lax.slice(by_dtype[type_.dtype], (start,), (start + type_.size,)).reshape(type_.shape)
            for type_, start in self.places
        ]
