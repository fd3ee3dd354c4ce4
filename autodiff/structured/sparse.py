"""Sparse Jacobians and Hessians: find the pattern, colour it, and read the entries off a few products.

The pattern is that of the derivative's own graph, so it follows each op's rule, whoever wrote it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from autodiff.structured import colouring
from autodiff.structured.dependence import TooDense, at_most, require_room
from autodiff.structured.gathers import after_gathers, entry_order
from autodiff.structured.matrices import Template
from autodiff.structured.patterns import pattern
from autodiff.structured.products import Problem, evaluator
from autodiff.transforms.calls import Argnums, FlatCall, wraps
from autodiff.transforms.jacobians import trace_call
from backends.passes.simplify import simplified
from gradients.derivative import has_pure_rules
from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import GradientError, TraceError
from tape.ir import schema
from tape.ir.graph import Graph
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor, from_numpy
from tape.recorder.tracing import graph_of, trace


def sparse_jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., sparse.csr_array]:
    """A function that returns `f`'s Jacobian in the arguments at `argnums`, as a `scipy.sparse.csr_array`.

    It has a row for each element of the result and a column for each element of the arguments, in `ad.ravel`'s order.
    The pattern is found from the ops that `f` records, and is kept for later calls that record the same ones.
    `ad.jit(ad.sparse_jacobian(f))` skips the recording too.
    """
    return _transform(f, "sparse_jacobian", argnums, 1)


def sparse_hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., sparse.csr_array]:
    """As `sparse_jacobian`, for the second derivatives of a function that returns one real scalar."""
    return _transform(f, "sparse_hessian", argnums, 2)


class _Linear(NamedTuple):
    """A graph from seeds and then operands, with the dependence of a product. The point is at `moving` among them."""

    graph: Graph
    moving: tuple[int, ...]
    transposed: bool
    modes: tuple[str, ...]  # those that may work


class _Plan(NamedTuple):
    template: Template
    entries: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from the arguments of the function's graph


_linears: Cache[_Linear] = shared_cache("sparse linearisations")
_consulted: Cache[list[int]] = shared_cache("values that shape sparsity")
_plans: Cache[_Plan] = shared_cache("sparse colourings", 10_000_000)  # weighed in elements


def _transform(f: Callable[..., Any], name: str, argnums: Argnums, order: int) -> Callable[..., sparse.csr_array]:
    def matrix(*args: Any, **kwargs: Any) -> sparse.csr_array:
        flat = FlatCall(f, args, kwargs, argnums, False)
        graph, arguments = trace_call(flat)[1:]
        columns, rows = flat.structure.sorted_order(), flat.result.sorted_order()
        if columns != sorted(columns) or rows != sorted(rows):
            columns += range(len(columns), graph.arity)
            graph, arguments = graph.pruned(columns, rows), [arguments[index] for index in columns]
        problem = Problem(graph, len(flat.leaves), order)
        if order == 2:
            _check_hessian(problem, flat)
        try:
            plan = _plan(problem, arguments)
        except TooDense as error:
            raise _too_dense(name, *error.args) from None
        entries = plan.entries(arguments)
        del arguments
        return plan.template.filled(entries)

    return wraps(f, name, matrix, argnums)


def _too_dense(name: str, entries: float, op: schema.Signature | None = None) -> MemoryError:
    where = f" at {op}" if op else ""
    return MemoryError(
        f"ad.{name} found a pattern too dense to fit in memory: about {entries:.3g} entries{where}. A product "
        "with a dense matrix, a sum or sort over all unknowns, or an op of unknown structure couples all of its "
        "elements. Write sparse products with slices or index arrays, or use ad.jvp or ad.hvp instead."
    )


def _check_hessian(problem: Problem, flat: FlatCall) -> None:
    types = problem.graph.output_types
    if len(types) != 1 or types[0].shape != () or types[0].kind != "f":
        raise GradientError(
            "sparse_hessian needs a function that returns one real float scalar, and this one returned "
            f"{flat.result.unflatten(types)}. Reduce it with ad.sum, or use ad.sparse_jacobian."
        )
    if any(x.type.kind == "c" for x in flat.leaves):
        raise TypeError("sparse_hessian needs real arguments. Pass the real and imaginary parts separately.")


def _plan(problem: Problem, arguments: Sequence[Tensor]) -> _Plan:
    linear, operands = _linearised(problem, arguments)

    def key(consulted: Sequence[int]) -> tuple:
        values = [operands[index]._array().tobytes() for index in consulted]
        return problem, linear, schema.registry_version, *values, *consulted

    consulted = _consulted.get(linear)
    plan = None if consulted is None else _plans.get(key(consulted))
    if plan is not None:
        return plan
    found, consulted = _pattern(problem, linear, operands)
    solved, compression = problem, _compressed(problem, arguments, found, linear.modes)
    if problem.order == 1 and operands is arguments:
        with suppress(TooDense), at_most(8 * found.nnz):  # it is of use only if it has no more entries in the end
            solved, compression = _by_gathered_values(problem, arguments, found, compression)
    colours = colouring.count(compression.column_colours), colouring.count(compression.row_colours)
    products = colours[0] * found.shape[0] + colours[1] * len(compression.column_colours)
    require_room(products / 4)
    index_type = np.int32 if max(products, found.nnz, *found.shape) < 2**31 else np.int64
    found.indices, found.indptr = found.indices.astype(index_type), found.indptr.astype(index_type)  # for SuperLU
    tensors = [from_numpy(x, index_type) for x in compression]
    fixed = consulted if operands is arguments else None
    plan = _Plan(Template(found), evaluator(solved, arguments, fixed, tensors, colours))
    _consulted.put(linear, consulted, graph_weight(len(linear.graph.nodes)))
    return _plans.put(key(consulted), plan, products + found.nnz + 50 * graph_weight(len(linear.graph.nodes)))


def _pattern(problem: Problem, linear: _Linear, operands: Sequence[Tensor]) -> tuple[sparse.csr_array, list[int]]:
    found, consulted = pattern(linear.graph, operands, linear.moving)
    found = found + found.T if problem.order == 2 else found.T.tocsr() if linear.transposed else found
    found.sort_indices()
    return found, consulted


def _by_gathered_values(
    problem: Problem, arguments: Sequence[Tensor], found: sparse.csr_array, compression: colouring.Compression
) -> tuple[Problem, colouring.Compression]:
    """The problem as `autodiff.structured.gathers` puts it, with its colouring, if that takes fewer products."""
    if compression.cost() > 2 * colouring.REVERSE_COST and (split := after_gathers(problem)):
        gathers, rest = split
        inputs = [*call(gathers, arguments), *arguments]
        linear, operands = _linearised(rest, inputs)
        part = _pattern(rest, linear, operands)[0]
        if (order := entry_order(found, part, gathers, arguments, problem.unknowns)) is not None:
            other = _compressed(rest, inputs, part, linear.modes)
            if other.cost() < compression.cost():
                return rest._replace(gathers=gathers), other._replace(places=other.places[order])
    return problem, compression


def _compressed(
    problem: Problem, arguments: Sequence[Tensor], found: sparse.csr_array, modes: Sequence[str]
) -> colouring.Compression:
    if problem.order == 2:
        columns, rows, places = compression = colouring.compress_symmetric(found)
        return compression if "forward" in modes else colouring.Compression(rows, columns, places)
    if len(modes) == 2:
        reverse = colouring.rows_for_reverse(found)
        if not reverse.any() or _traced(problem, arguments, "reverse"):
            return colouring.compress(found, reverse)
    return colouring.compress(found, np.full(found.shape[0], modes[0] == "reverse"))


def _linearised(problem: Problem, arguments: Sequence[Tensor]) -> tuple[_Linear, Sequence[Tensor]]:
    key = (problem, schema.registry_version)
    if linear := _linears.get(key):
        return linear, arguments
    modes, point = problem.modes(), {x._value for x in arguments[: problem.unknowns]}
    for index, mode in enumerate(modes):
        if traced := _traced(problem, arguments, mode):
            graph, operands = traced
            moving = tuple(place for place, x in enumerate(operands) if x._value in point)
            linear = _Linear(graph, moving, mode == "reverse", tuple(modes[index:]))
            if operands is arguments:  # only built-in rules ran, so the graph will be the same next time
                _linears.put(key, linear, graph_weight(len(graph.nodes)))
            return linear, operands
    # A rule reads its `grad`, so the function's own ops are all that there is to go by.
    if problem.order == 2:
        problem.product(arguments, modes[-1])(*arguments[: problem.unknowns])  # if a rule is missing, this says so
        raise GradientError("sparse_hessian needs gradient functions that do not read `grad` as a value")
    return _Linear(problem.graph, (), False, (modes[-1],)), arguments[problem.unknowns :]


def _traced(problem: Problem, arguments: Sequence[Tensor], mode: str) -> tuple[Graph, Sequence[Tensor]] | None:
    """The graph of a product and its operands, or None if the rules do not allow this mode on placeholders."""
    types = problem.seed_types(mode)
    try:
        if has_pure_rules(problem.graph):
            graph = graph_of(
                lambda *inputs: problem.product(inputs[len(types) :], mode)(*inputs[: len(types)]),
                [*types, *problem.graph.input_types],
            )
        else:
            graph, arguments, _, _ = trace(problem.product(arguments, mode), types, "a sparse derivative")
    except (GradientError, TraceError):
        return None
    return simplified(graph), arguments
