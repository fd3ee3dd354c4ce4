"""The builder that every pass uses.

A pass subclasses it, overrides `add` to replace the nodes that it knows, and calls `rewrite`.
"""

from typing import Any

import numpy as np

from tape.ir.graph import Builder, Graph
from tape.ir.schema import Schema, signature
from tape.ir.types import Shape, Type, int64, type_of
from tape.ops.shapes import BROADCAST
from tape.recorder.tracing import CONSTANT, constant_attrs


class Rewriter(Builder):
    """A Builder that can also make nodes from schemas, and look at the nodes that it has."""

    __slots__ = ()

    def rewrite(self, graph: Graph) -> Graph:
        """Pass each op of a graph with this builder's inputs through `add`, and drop what is then unused."""
        return self.graph(graph.emit(self, range(graph.arity))).pruned()

    def op(self, schema: Schema, *operands: int, **attrs: Any) -> int:
        return self.add((signature(schema, tuple(map(self.type, operands)), **attrs), *operands))

    def shaped(self, schema: Schema, position: int, shape: Shape) -> int:
        """A reshape or broadcast to this shape, unless the node has it already."""
        return position if self.type(position).shape == shape else self.op(schema, position, shape=shape)

    def integers(self, values: Any) -> int:
        """A constant from an integer, or a list of them."""
        array = np.array(values, int64)
        return self.op(CONSTANT, type=type_of(array.shape, int64), data=array.tobytes())

    def zeros(self, type_: Type) -> int:
        return self.shaped(BROADCAST, self.op(CONSTANT, **constant_attrs(0, type_.with_shape(()))), type_.shape)

    def items(self, position: int) -> list[int]:
        """A node for each result of an op that has several."""
        return [self.add((item, position)) for item in self.nodes[position][0].items or ()]

    def operand_of(self, schema: Schema, position: int) -> int | None:
        """The first operand of the node at `position`, if that is this op and does not also fix a weak type."""
        node = self.nodes[position]
        return node[1] if node[0].schema is schema and not self.type(node[1]).weak else None
