"""Running light ops one by one, with no plan: for a few ops before a read, and for code that is new.

An op is light if it is pure and its arrays are small. Planning costs about a microsecond per node, which is more than
such an op takes.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from backends.constants import is_zeros
from backends.numpy.any_size import AnySizePlan
from backends.numpy.codegen import generate_function
from backends.numpy.plan import Write, bound_kernel, converter
from backends.registry import Bound
from tape.errors import Failure
from tape.ir.graph import Graph, Node, needed
from tape.ir.polymorphism import Symbols, Values
from tape.ir.schema import CALL, INPUTS, ITEM, Signature
from tape.ir.types import HALVES
from tape.ops.indexing import SCATTER, SLICE_UPDATE
from tape.ops.products import MATMUL


def run_immediately(nodes: Iterable[Node], data: Any, results: list[Any]) -> list[Any]:
    """Append each node's result to `results`, where operands are found too. `data` has an entry per node."""
    append = results.append
    for node, given in zip(nodes, data):  # noqa: B905
        kernel = node[0].immediate or _kernel(node[0])
        if len(node) == 3:
            append(kernel(results[node[1]], results[node[2]]))
        elif len(node) == 2:
            append(kernel(results[node[1]]))
        elif len(node) == 1:
            append(kernel(given))
        else:
            append(kernel(*map(results.__getitem__, node[1:])))
    return results


class _Immediate:
    """The emitter whose results are arrays.

    The gradient of a weight that many steps use is a sum of thin products, and that of a table is a sum of rows
    placed among zeros. Computing such a term is deferred: a list of tuples stands for their sum, until `total` forms
    it with one product or one array of zeros.
    """

    concrete = True

    def add(self, node: Node) -> Any:
        return (node[0].immediate or _kernel(node[0]))(*node[1:] or (None,))

    def call(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        if graph.function is None:
            graph.function = _with_terms(graph)
        return graph.function(*arguments)

    def call_polymorphic(self, symbols: Symbols, values: Values, graph: Graph, arguments: list[Any]) -> list[Any]:
        if graph.function is None:
            graph.function = AnySizePlan(graph, symbols)
        results = graph.function.run(values, arguments)
        return list(map(_entered, results)) if Failure in map(type, results) else results

    @staticmethod
    def plus(a: Any, b: Any) -> Any:
        if type(a) is not list:
            return [(a,), *b] if type(b) is list else a + b
        if type(b) is list:
            a += b
        elif len(a[0]) == 1:
            a[0] = (a[0][0] + b,)
        else:
            a.insert(0, (b,))
        return a

    def total(self, terms: list[tuple]) -> np.ndarray:
        """A term is an array, the two factors of a product, or a write and its operands."""
        parts = [term[0] for term in terms if len(term) == 1]
        if products := [term for term in terms if len(term) == 2]:
            left, right = zip(*products, strict=True)
            parts.append(np.concatenate(left, 1) @ np.concatenate(right) if len(left) > 1 else left[0].dot(right[0]))
        if writes := [term for term in terms if len(term) > 2]:
            parts.append(np.zeros(writes[0][1].shape, writes[0][1].dtype))
            for kernel, _, *operands in writes:
                kernel.in_place(parts[-1], *operands)
        return sum(parts[1:], parts[0])


_IMMEDIATE = _Immediate()


def _with_terms(graph: Graph) -> Bound:
    """A rule's graph as a function, which defers those of its results that `total` can sum faster."""
    nodes, kernels = list(graph.nodes), {}
    operands = {operand for node in nodes for operand in node[1:]}
    for position in graph.outputs:
        op, *inputs = nodes[position]
        if position in operands or graph.outputs.count(position) > 1 or op.type.dtype in HALVES:
            continue
        if op.schema is MATMUL and all(t.ndim == 2 and t.dtype == op.type.dtype for t in op.inputs):
            if op.inputs[0].shape[1] < min(op.type.shape):
                kernels[position] = lambda *factors: [factors]
        elif op.schema in (SLICE_UPDATE, SCATTER) and op.attrs["add"] and is_zeros(nodes, inputs[0]):
            nodes[position] = (op, *inputs[1:])
            kernels[position] = partial(lambda *term: [term], bound_kernel(op), op.type)
    used = sorted(needed(nodes, graph.outputs).union(range(graph.arity)))
    lean = Graph(nodes, graph.arity, graph.outputs).pruned()
    return generate_function(lean, {used.index(position): kernel for position, kernel in kernels.items()})


def _kernel(signature: Signature) -> Bound:
    if signature.schema is CALL:  # not stored, which would make a cycle
        return lambda *arguments: signature.attrs["callee"].emit(_IMMEDIATE, arguments)
    if signature.schema in INPUTS:
        signature.immediate = converter(signature) or _entered
        return signature.immediate
    kernel = bound_kernel(signature)
    if type(kernel) is Write:
        signature.immediate = kernel.on_copy
    else:
        signature.immediate = kernel if signature.inputs or signature.schema is ITEM else lambda given: kernel()
    return signature.immediate


def _entered(data: Any) -> Any:
    if type(data) is Failure:
        raise data.error
    return np.asarray(data)
