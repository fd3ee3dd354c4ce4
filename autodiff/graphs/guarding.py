"""What a file's graph cannot be trusted with until it is called: its sizes then, and its indices as it runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.graphs.rewriting import Rewriter, with_graphs
from autodiff.graphs.validation import check_inputs, check_outputs
from tape.ir.graph import Graph
from tape.ir.schema import Schema
from tape.ir.symbolic_sizes import bounds, require
from tape.ir.types import Type, broadcast_shapes, int64
from tape.ops.arithmetic import CAST
from tape.ops.indexing import CHECK_INDEX, INDEX


def _indexed(name: str, inputs: Sequence[Type], attrs: dict[str, Any]) -> dict[int, Any]:
    """For each input that holds indices, the number that they must stay below."""
    first = 1 + ("add" in attrs)
    if name in ("Gather", "Scatter"):
        empty = 0 in broadcast_shapes(*[t.shape for t in inputs[first:]])
        return {} if empty else dict(zip(range(first, len(inputs)), inputs[0].shape[attrs["axis"] :], strict=False))
    if name in ("Slice", "SliceUpdate"):
        axes = zip([entry for entry in attrs["key"] if entry is not None], inputs[0].shape, strict=True)
        return dict(enumerate([n if e == INDEX else n - e + 1 for e, n in axes if type(e) is not tuple], first))
    return {1: inputs[0].shape[-1]} if name == "SparseSoftmaxCrossEntropy" else {}


class _Guard(Rewriter):
    def op(self, schema: Schema, operands: Sequence[int], attrs: dict[str, Any]) -> int:
        operands = list(operands[:2] if schema.name == "Solve" else operands)  # LAPACK would trust a file's pivots
        inputs = list(map(self.type, operands))
        check_inputs(schema, inputs, attrs, require)
        for index, size in _indexed(schema.name, inputs, attrs).items():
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
        while self.nodes[position][0].schema.name in ("Reshape", "Transpose", "BroadcastTo", "Slice", "Identity"):
            position = self.nodes[position][1]
        made = self.nodes[position][0]
        if made.schema.name == "Const":
            index = np.frombuffer(made.attrs["data"], made.type.dtype).item()
            return index >= 0 and bounds(size - 1 - index)[0] >= 0
        if made.schema.name == "ArgSort":
            return made.type.shape[made.attrs["axis"]] == size
        return made.schema.name in ("Iota", "CheckIndex") and made.attrs["size"] == size


def guarded(graph: Graph) -> Graph:
    """A file's graph, checked again at the sizes that it now has, and made to check its indices as it runs."""
    return _Guard(graph.input_types).rewritten(graph)
