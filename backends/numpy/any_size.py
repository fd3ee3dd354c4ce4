"""A plan for a graph whose sizes are symbols, which runs at any values of them."""

import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from backends.numpy.plan import Plan, Undo, Write, bound_kernel, tuned
from backends.registry import NUMPY, Bound, with_casts
from tape.ir.graph import Graph
from tape.ir.polymorphism import Symbols, Values
from tape.ir.schema import ITEM, Signature, input_node
from tape.ir.symbolic_sizes import holds_unknown
from tape.ir.types import OPAQUE


class AnySizePlan:
    """Most kernels take any size as they are. The others are bound at the start of each run, and become inputs."""

    __slots__ = ("binders", "plan")

    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        ops = {op: _with_kernel(op, symbols) for op in dict.fromkeys([node[0] for node in graph.body])}
        binders = {op: binder for op, (_, binder) in ops.items() if binder is not None}
        places = {op: place for place, op in enumerate(binders)}
        nodes, shift = [*[input_node(OPAQUE)] * len(binders), *graph.nodes[: graph.arity]], len(binders)
        for op, *operands in graph.body:
            operands = [operand + shift for operand in operands]
            if op in places:
                operands.insert(len(operands) if op.schema.writes else 0, places[op])
            nodes.append((ops[op][0], *operands))
        self.binders = list(binders.values())
        self.plan = Plan(Graph(nodes, shift + graph.arity, [output + shift for output in graph.outputs]))

    def run(
        self, values: Values, inputs: list[Any], donated: Collection[int] = (), undo: Undo | None = None
    ) -> list[Any]:
        """As `Plan.run`."""
        inputs[:0] = [binder(*values) for binder in self.binders]
        return self.plan.run(inputs, donated, undo)


def _with_kernel(op: Signature, symbols: Symbols) -> tuple[Signature, Callable[..., Any] | None]:
    """A stand-in for the op that has a kernel, and if that takes the op's own as an operand, what binds it."""
    attrs = {name: value for name, value in op.attrs.items() if name != "line"}
    sized_attrs = holds_unknown(tuple(attrs.values()))
    if op.schema is ITEM or not (sized_attrs or holds_unknown(tuple([x.shape for x in op.inputs]))):
        return op, None
    parts = op.inputs, op.attrs, op.type
    example, stand_in = Signature(op.schema, *symbols.at_example(parts)), Signature(op.schema, *parts)
    stand_in.nbytes, kernel = example.nbytes, bound_kernel(example)
    any_size = op.schema.kernels[NUMPY].any_size or (type(kernel) is np.ufunc and op.schema.kind == "elementwise")
    if type(kernel) is Write and callable(any_size):
        stand_in.kernel = Write(lambda *operands: operands[-1](*operands[:-1]), kernel.write)
        return stand_in, partial(_with_attrs, any_size, symbols.function(attrs))
    if any_size and not sized_attrs:
        if any_size is not True:
            kernel = tuned(with_casts(partial(any_size, np, **attrs), example, NUMPY), example)
        stand_in.kernel = kernel
        return stand_in, None
    stand_in.kernel = operator.call
    if callable(any_size) and with_casts(any_size, example, NUMPY) is any_size:
        return stand_in, partial(_with_attrs, any_size, symbols.function(attrs))
    at = symbols.function(parts)
    return stand_in, lambda *values: bound_kernel(Signature(op.schema, *at(*values)))


def _with_attrs(function: Bound, attrs: Callable[..., dict[str, Any]], *values: int) -> Bound:
    return partial(function, np, **attrs(*values))
