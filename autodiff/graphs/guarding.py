"""What a file's graph cannot be trusted with until it is called: its sizes then, and its indices as it runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.graphs.rewriting import Rewriter, with_graphs
from autodiff.graphs.validation import check_inputs, check_outputs
from tape.ir.graph import Graph
from tape.ir.schema import Schema
from tape.ir.symbolic_sizes import bounds, require
from tape.ir.types import int64
from tape.ops.arithmetic import CAST
from tape.ops.creation import IOTA
from tape.ops.indexing import CHECK_INDEX, SLICE
from tape.ops.linalg import SOLVE
from tape.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from tape.ops.sorting import ARG_SORT
from tape.recorder.record import IDENTITY
from tape.recorder.tracing import CONSTANT

_KEEP_VALUES = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, IDENTITY)  # each result element is one of the first input's


class _Guard(Rewriter):
    def op(self, schema: Schema, operands: Sequence[int], attrs: dict[str, Any]) -> int:
        operands = list(operands[:2] if schema is SOLVE else operands)  # LAPACK would trust a file's pivots
        inputs = list(map(self.type, operands))
        check_inputs(schema, inputs, attrs, require)
        for index, size in schema.index_bounds(inputs, attrs).items() if schema.index_bounds else ():
            if not self._is_below(operands[index], size):
                checking = {"size": size, "wrap": False, "what": "index", "line": f"a loaded graph's {schema.name}"}
                operands[index] = super().op(CHECK_INDEX, [operands[index]], checking)
            elif inputs[index].dtype != int64:
                operands[index] = super().op(CAST, [operands[index]], {"dtype": int64})
        position = super().op(schema, operands, with_graphs(attrs, guarded))
        check_outputs(self.nodes[position][0], require)
        return position

    def _is_below(self, position: int, size: Any) -> bool:
        """Whether the indices are in range by the way that they were made."""
        while self.nodes[position][0].schema in _KEEP_VALUES:
            position = self.nodes[position][1]
        made = self.nodes[position][0]
        if made.schema is CONSTANT:
            index = np.frombuffer(made.attrs["data"], made.type.dtype).item()
            return index >= 0 and bounds(size - 1 - index)[0] >= 0
        if made.schema is ARG_SORT:
            return made.type.shape[made.attrs["axis"]] == size
        return made.schema in (IOTA, CHECK_INDEX) and made.attrs["size"] == size


def guarded(graph: Graph) -> Graph:
    """A file's graph, checked again at the sizes that it now has, and made to check its indices as it runs."""
    return _Guard(graph.input_types).rewritten(graph)
