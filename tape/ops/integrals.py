"""Integrals, and solutions of ordinary differential equations.

Each comes as two ops. One finds the values, and has no derivative. The other returns values that it is given, and is
differentiated as the exact integral or solution: its derivative is another such problem, with its own error control.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tape.ir.graph import Graph
from tape.ir.schema import Schema, Signature
from tape.ir.types import Type, float64, int64, type_of
from tape.ops.arithmetic import cast, floor_divide
from tape.ops.elementwise import signbit
from tape.ops.hoisting import hoisted
from tape.ops.shapes import reshaped
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import Traced

EXPLICIT = ("RK23", "RK45", "DOP853")


class Stepping(NamedTuple):
    """How to integrate, under the names of `solve_ivp`.

    The state is `size` numbers, and then for derivatives any number of tangents of those.
    """

    method: str
    size: int
    rtol: tuple[float, ...]  # one for all, or `size` of them
    atol: tuple[float, ...]
    max_step: float
    first_step: float | None = None


class Subdivision(NamedTuple):
    """How to find an integral, under the names of `quad`."""

    epsrel: float
    limit: int
    points: tuple[float, ...] | None = None
    weight: str | None = None
    wvar: Any = None


def _schema(name: str, infer: Callable[..., Any], **traits: Any) -> Schema:
    return Schema(name, infer, can_fail=True, portable=False, complex=False, **traits)


def _states(y0: Type, t0: Type, end: Type, times: Type, *operands: Type, **attrs: Any) -> tuple[Type, Type]:
    return y0.with_shape((*times.shape, *y0.shape)), type_of((), int64)


# Inputs: a real vector `y0`, `t0`, where to stop, the times between those in any order, then the operands of
# `field(t, y, *operands)`. Results: a row for each time, and how often the field was evaluated.
RUNGE_KUTTA = _schema("RungeKuttaSteps", _states, differentiable=False)
# The same for stiff equations. `field` also gives its Jacobian, or one block that repeats on the diagonal of that.
STIFF_SOLVE = _schema("StiffSolve", _states, differentiable=False)

# Its first input, differentiated as the states at given times. The other inputs: `y0`, `t0`, the times, the operands.
FLOW = _schema("OdeFlow", lambda states, *others, field, stepping, line: states)

# The gradient of a Flow by the adjoint equation. Inputs: the cotangent, then Flow's other inputs, then any more that
# `pullback(t, y, cotangent, *all operands)` takes. That and the result are one real vector: the gradient of `y`, then
# those of the `wanted` operands. For stiff equations `pullback` also gives the Jacobian.
ADJOINT_FLOW = _schema(
    "OdeAdjointFlow",
    lambda *inputs, pullback, **attrs: pullback.output_types[0].with_shape(pullback.output_types[0].shape),
)

# Inputs: the two limits, then the operands of `integrand(x, *operands)`, which gives a real vector.
QUADRATURE = _schema(
    "HostQuadrature", lambda *inputs, integrand, **attrs: integrand.output_types[0], differentiable=False
)

# Its first input, differentiated as the Quadrature of the others.
INTEGRAL = _schema("IntegralMarker", lambda value, *others, integrand, subdivision, line: value)

# One, unless a function jumps at a place that moves with what is differentiated. The derivative then has a term from
# that place, which no derivative of the function shows. `function(t, *state, *operands)` gives its value, then its
# switches, then for a stiff ODE its Jacobian. `how` is a Stepping or a Subdivision. Inputs: the two limits, for an ODE
# `y0`, then the operands.
NO_JUMPS = _schema("NoJumps", lambda a, *others, function, how, line: a.with_shape(()), differentiable=False)

_STEPS = {"Less", "LessEqual", "Sign", "SignBit", "Floor", "Ceil", "Round", "Trunc", "FloorDiv"}
_STEPS |= {"SearchSorted", "ArgMax", "ArgMin"}


def switch(signature: Signature, inputs: Sequence[Tensor], result: Any) -> Tensor | None:
    """For an op whose result can jump, a vector that is constant between the jumps."""
    name, kinds = signature.schema.name, {x.type.kind for x in inputs}
    if "f" not in kinds:
        return None
    if name in ("FloorMod", "TruncateMod"):
        result = floor_divide(*inputs)
    elif name == "CopySign":
        result = signbit(inputs[1])
    elif name not in _STEPS and not (name == "Cast" and result.type.kind in "iu"):
        return None
    return cast(reshaped(result, (result.size,)), float64)


def with_operands(traced: Traced) -> tuple[Graph, Sequence[Tensor]]:
    """A traced function that will run many times: its graph, and the operands that are computed once for all runs."""
    graph, captured, assigned, _ = traced
    graph = graph.pruned(outputs=range(len(graph.outputs) - len(assigned))).without_effects()
    before, rest = hoisted(graph, graph.arity - len(captured))
    return rest, before.emit(REPLAY, captured)
