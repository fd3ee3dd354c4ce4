"""Jacobians of graphs: one mode of differentiation, batched over a basis."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, cycle

from gradients.forward.jvp import push_forward
from gradients.masks import Masked, as_mask
from gradients.reverse.tape import Function, record_on_tape, with_others_fixed
from tape import ops
from tape.errors import TraceError
from tape.ir.graph import Graph
from tape.ir.types import Type
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay
from tape.transforms.mapping import map_flat


def of_first(graph: Graph, arguments: Sequence[Tensor], count: int) -> Function:
    """A graph as a function of its first `count` arguments."""
    return with_others_fixed(replay(graph), arguments, [index < count for index in range(len(arguments))])


def best_mode(inputs: Sequence[Type], outputs: Sequence[Type], mode: str) -> str:
    """A complex result needs forward mode, and a real result of a complex input needs reverse."""
    if any(type_.kind == "c" for type_ in outputs):
        return "forward"
    if any(type_.kind == "c" for type_ in inputs):
        return "reverse"
    if mode == "auto":
        return "forward" if sum(t.size for t in inputs) < sum(t.size for t in outputs) else "reverse"
    return mode


def over_basis(linear: Function, types: Sequence[Type], chunk_size: int | None, careful: bool) -> list[list[Tensor]]:
    """A linear function at each unit vector. For each argument and result, the stack over that argument's elements.

    A unit vector selects one element, so if `careful` it is its own mask: an infinite slope spoils no other entry.
    """
    ends = list(accumulate(type_.size for type_ in types))
    total = ends[-1] if ends else 0

    def at(index: Tensor) -> Sequence[Tensor]:
        units = [(ops.iota(t.size) + (end - t.size) == index, t) for t, end in zip(types, ends, strict=True)]
        vectors = [as_mask(ops.reshaped(unit, t.shape), t) for unit, t in units]
        return linear(*[Masked(x, x if careful else None) for x in vectors])

    if total == 1:
        stacks = [ops.expand_dims(x, 0) for x in linear(*[ops.filled(1, type_) for type_ in types])]
    else:
        try:
            stacks = list(map_flat(at, [ops.iota(total)], chunk_size, "ad.jacobian"))
        except TraceError:  # a user's rule reads its `grad`
            stacks = [ops.stack(rows) for rows in zip(*map(at, ops.iota(total)), strict=True)]
    return [
        [x if len(types) == 1 else ops.slice_along(x, 0, end - t.size, t.size) for x in stacks]
        for t, end in zip(types, ends, strict=True)
    ]


def reverse_blocks(
    pullback: Function, outputs: Sequence[Type], chunk_size: int | None, careful: bool = True
) -> list[Tensor]:
    """The block for each output and each source, in that order, from a function of the outputs' cotangents."""
    rows = over_basis(pullback, outputs, chunk_size, careful)
    return [ops.reshaped(x, type_.shape + x.shape[1:]) for type_, row in zip(outputs, rows, strict=True) for x in row]


def blocks(
    function: Function, primals: Sequence[Tensor], mode: str, chunk_size: int | None, careful: bool
) -> list[Tensor]:
    """The Jacobian of each result with respect to each primal, in that order."""
    if mode == "reverse":
        results, tape, sources = record_on_tape(function, primals)
        types = [x.type for x in results]
        return reverse_blocks(
            lambda *units: tape.gradient(results, sources, units, release=False), types, chunk_size, careful
        )
    columns = over_basis(
        lambda *units: push_forward(function, primals, units)[1], [x.type for x in primals], chunk_size, careful
    )
    return [
        ops.reshaped(ops.moveaxis(x, 0, -1), x.shape[1:] + primal.shape)
        for row in zip(*columns, strict=True)
        for x, primal in zip(row, primals, strict=True)
    ]


def jacobian(
    graph: Graph, arguments: Sequence[Tensor], count: int, chunk_size: int | None, mode: str, careful: bool = True
) -> list[Tensor]:
    mode = best_mode(graph.input_types[:count], graph.output_types, mode)
    return blocks(of_first(graph, arguments, count), arguments[:count], mode, chunk_size, careful)


def _first_derivatives(graph: Graph, arguments: Sequence[Tensor], count: int) -> Function:
    mode = best_mode(graph.input_types[:count], graph.output_types, "reverse")
    return lambda *primals: blocks(of_first(graph, arguments, count), primals, mode, None, True)


def hessian(
    graph: Graph, arguments: Sequence[Tensor], count: int, chunk_size: int | None, mode: str, careful: bool = True
) -> list[Tensor]:
    """`mode` is that of the second derivative. The first is taken in reverse."""
    return blocks(_first_derivatives(graph, arguments, count), arguments[:count], mode, chunk_size, careful)


def hessian_product(graph: Graph, arguments: Sequence[Tensor], count: int, mode: str) -> list[Tensor]:
    """The last `count` arguments are the vector."""
    inputs, vector = arguments[: graph.arity], arguments[graph.arity :]
    first = _first_derivatives(graph, inputs, count)
    if mode == "forward":
        return push_forward(first, inputs[:count], vector)[1]

    def slopes(*primals: Tensor) -> list[Tensor]:
        """Each result's slope along the vector. The Hessian is symmetric, so the product is the gradient of that."""
        pairs = zip(first(*primals), cycle(vector))
        terms = [ops.sum(ops.real(x * ops.conj(v)), tuple(range(x.ndim - v.ndim, x.ndim))) for x, v in pairs]
        return [reduce(ops.add, terms[start : start + count]) for start in range(0, len(terms), count)]

    return blocks(slopes, inputs[:count], mode, None, True)
