"""The ops behind `fixed_point` and `implicit`: roots of equations, and linear systems known only by their products."""

from collections.abc import Callable
from typing import Any

from tape.ir.schema import Draw, Schema
from tape.ir.types import type_of
from tape.ops.arithmetic import stop_gradient
from tape.recorder.record import apply
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of, trace
from tape.transforms.hoisting import hoisted


class NotConverged(RuntimeError):
    """An equation, or the linear system for its derivative, could not be solved."""


def _sample_system(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    size = draw.size(1)
    b, a = draw.array(size), draw.array(size, size, low=-1, high=1)
    types = [type_of(x.shape, x.dtype) for x in (b, a)]
    return [b, draw.indices(2), a], {"operator": graph_of(lambda v, a: [a @ v + 2 * size * v], types)}


# The real vector `x` for which `operator(x, *operands) = b`. Inputs: `b`, a tensor that only has to exist first, then
# the operands. With the attr `line` it fails if there is no such `x`; without, it gives NaN.
KRYLOV_SOLVE = Schema(
    "KrylovSolve",
    lambda b, *others, **attrs: b.with_shape(b.shape),
    linear=[(0,)],
    sample=_sample_system,
    complex=False,
)

# Its first input, a real vector, differentiated as the root of `residual(x, *other inputs)`.
ROOT = Schema("Root", lambda x, *operands, residual, line: x, complex=False)

# Its first input, if its second holds. The third goes into the error's message.
CONVERGED = Schema("Converged", lambda x, holds, error, *, message, line: x, arity=3, differentiable=False)

# Runs Python code that returns arrays of the given types, and how they are nested.
HOST_SOLVE = Schema("HostSolve", lambda *inputs, solver, types, line: types, differentiable=False)


def solve_linear(product: Callable[[Tensor], Tensor], b: Tensor, after: Tensor, line: str | None) -> Tensor:
    """The `x` for which `product(x) = b`. It fails if `after` has failed."""
    graph, captured, _, _ = trace(lambda x: [product(x)], [b.type], "an implicit derivative").with_literals()
    before, operator = hoisted(graph.without_effects(), 1)
    operands = before.emit(REPLAY, captured)
    return apply(KRYLOV_SOLVE, b, stop_gradient(after), *operands, operator=operator, **{"line": line} if line else {})
