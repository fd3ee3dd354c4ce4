"""Passing many small inputs to XLA as a few arrays.

Python numbers travel in one vector per dtype: 200 cost 12 microseconds so, and 320 one by one. Arrays that the graph
only joins are joined by NumPy, since each argument also adds about 7 ms to compiling.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from backends.costs import MIN_JOINED
from backends.passes.stacks import STACK
from backends.registry import Array
from tape.ir.graph import Graph, extract, needed
from tape.ir.schema import INPUT, input_node
from tape.ir.types import HOST, Type, type_of
from tape.ops.shapes import CONCAT
from tape.recorder.listeners import picker


class PackedInputs:
    """How a graph's inputs become the arguments of its executable: first `arrays`, then what `pack` gives.

    Attributes:
        arrays: the indices of the inputs that are passed as they are.
        types: those of the arrays that `pack` gives.
        graph: computes the wanted outputs from `arrays`, followed by what `unpack` gives.
    """

    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        nodes = list(graph.nodes)
        numbers = {index: [index] for index in range(graph.arity) if nodes[index][0].schema is not INPUT}
        joins = {}
        for position, (op, *operands) in enumerate(graph.body, graph.arity):
            if op.schema in (STACK, CONCAT) and max(operands) < graph.arity and op.type.device == HOST:
                if op.schema is STACK and all(p in numbers for p in operands):
                    numbers[position], nodes[position] = operands, input_node(op.type)
                elif len(operands) >= MIN_JOINED:
                    join = np.array if op.schema is STACK else partial(np.concatenate, **op.attrs)
                    joins[position], nodes[position] = (join, operands), input_node(op.type)
        used = needed(nodes, outputs)
        self.arrays = [index for index in range(graph.arity) if index in used and index not in numbers]
        joined, scalars = sorted(used & joins.keys()), sorted(used & numbers.keys())
        self.graph = extract(nodes, [*self.arrays, *joined, *scalars], outputs)
        self.types = [nodes[position][0].type for position in joined]
        self._packers = [_packer(*joins[p], type_.dtype) for p, type_ in zip(joined, self.types, strict=True)]
        vectors: dict[np.dtype, list[int]] = {}
        self._places: list[tuple[Type, int, int]] = []  # for each of `scalars`, its vector and where it starts there
        for position in scalars:
            type_ = nodes[position][0].type
            indices = vectors.setdefault(type_.dtype, [])
            self._places.append((type_, len(joined) + list(vectors).index(type_.dtype), len(indices)))
            indices += numbers[position]
        self._joined = len(joined)
        self.types += [type_of((len(indices),), dtype) for dtype, indices in vectors.items()]
        self._packers += [_packer(np.array, indices, dtype) for dtype, indices in vectors.items()]

    def pack(self, inputs: list[Any]) -> list[np.ndarray]:
        return [join(pick(inputs), dtype=dtype) for join, pick, dtype in self._packers]

    def unpack(self, packed: Sequence[Array]) -> list[Array]:
        scalars = [lax.slice(packed[i], (start,), (start + t.size,)).reshape(t.shape) for t, i, start in self._places]
        return [*packed[: self._joined], *scalars]


def _packer(join: Callable[..., np.ndarray], indices: Sequence[int], dtype: np.dtype) -> tuple[Any, Any, np.dtype]:
    return join, picker(indices), dtype
