"""Roots of equations, and linear systems that are known by their products or by a solver."""

from collections.abc import Callable, Sequence
from typing import Any

from tape.ir.attrs import GRAPH, TRUE, Attr
from tape.ir.graph import Graph
from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, type_of
from tape.ir.validation import NonNegative, need, need_alike
from tape.ops.arithmetic import stop_gradient
from tape.ops.hoisting import hoisted
from tape.recorder.record import apply
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of, trace


class NotConverged(RuntimeError):
    """An equation, or the linear system for its derivative, could not be solved."""


def _sample_system(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    size = draw.size(1)
    b, a = draw.array(size), draw.array(size, size, low=-1, high=1)
    types = [type_of(x.shape, x.dtype) for x in (b, a)]
    return [b, draw.indices(2), a], {"operator": graph_of(lambda v, a: [a @ v + 2 * size * v], types)}


def _validate_equation(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    (graph,) = [value for value in attrs.values() if isinstance(value, Graph)]
    need(inputs[0].ndim == 1 and inputs[0].kind == "f", "its first input must be a real vector")
    need(len(inputs) > 1 or "residual" in attrs, "it takes at least two inputs")
    need_alike(graph.input_types, [inputs[0], *inputs[1 + ("operator" in attrs) :]], "the inputs of its graph")
    need([t.shape for t in graph.output_types] == [inputs[0].shape], "its graph must give one vector like the first")


def _validate_message(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    need(not {"{", "}"} & set(attrs["message"].replace("{}", "", 1)), "the message may have only one field, {}")


# The real vector `x` for which `operator(x, *operands) = b`. Inputs: `b`, a tensor that only has to exist first, then
# the operands. With the attr `line` it fails if there is no such `x`; without, it gives NaN.
KRYLOV_SOLVE = Schema(
    "KrylovSolve",
    lambda b, *others, **attrs: b.with_shape(b.shape),
    linear=[(0,)],
    can_fail=True,
    attrs={"operator": GRAPH, "check": TRUE},
    validate=_validate_equation,
    sample=_sample_system,
    complex=False,
)

# Its first input, a real vector, differentiated as the root of `residual(x, *other inputs)`.
ROOT = Schema(
    "Root",
    lambda x, *operands, residual, line: x,
    can_fail=True,
    attrs={"residual": GRAPH},
    validate=_validate_equation,
    complex=False,
)

# Its first input, if its second holds. The third goes into the error's message.
CONVERGED = Schema(
    "Converged",
    lambda x, holds, error, *, message, line: x,
    arity=3,
    differentiable=False,
    can_fail=True,
    attrs={"message": Attr("text")},
    validate=_validate_message,
)

# Runs Python code that returns arrays of the given types, and how they are nested.
HOST_SOLVE = Schema(
    "HostSolve", lambda *inputs, solver, types, line: types, differentiable=False, can_fail=True, portable=False
)

# A `LinearSolver` is `(b, *data, transposed)` on NumPy arrays. With `transposed` it solves the adjoint system.
LinearSolver = Callable[..., Any]

# The `x`, shaped like `b`, for which `operator(x, *operands) = b`, as a LinearSolver finds it. Inputs: `b`, the `count`
# arrays of the solver's data, then the operands. Derivatives come from the operator alone.
HOST_LINEAR_SOLVE = Schema(
    "HostLinearSolve",
    lambda b, *others, operator, solver, count, transposed, line: b.with_shape(b.shape),
    linear=[(0,)],
    can_fail=True,
    portable=False,
)

# As Root, with a LinearSolver for the residual's Jacobian. Its data are the root and the `count` inputs after that.
HOST_ROOT = Schema(
    "HostRoot", lambda x, *others, residual, solver, count, line: x, can_fail=True, portable=False, complex=False
)


def solve_with(
    solver: LinearSolver,
    data: Sequence[Tensor],
    product: Callable[[Tensor], Tensor],
    b: Tensor,
    line: str,
    transposed: bool = False,
) -> Tensor:
    """The `x` for which `product(x) = b`, differentiable in `b` and in whatever `product` closes over."""
    graph, captured, _, _ = trace(lambda x: [product(x)], [b.type], "a linear solve").with_literals()
    inputs = [b, *map(stop_gradient, data), *captured]
    attrs = {"solver": solver, "count": len(data), "transposed": transposed, "line": line}
    return apply(HOST_LINEAR_SOLVE, *inputs, operator=graph.without_effects(), **attrs)


def solve_linear(product: Callable[[Tensor], Tensor], b: Tensor, after: Tensor, line: str | None) -> Tensor:
    """The `x` for which `product(x) = b`. It fails if `after` has failed."""
    graph, captured, _, _ = trace(lambda x: [product(x)], [b.type], "an implicit derivative").with_literals()
    before, operator = hoisted(graph.without_effects(), 1)
    operands = before.emit(REPLAY, captured)
    return apply(KRYLOV_SOLVE, b, stop_gradient(after), *operands, operator=operator, **{"line": line} if line else {})
