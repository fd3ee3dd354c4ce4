"""What all solvers share: handing them derivatives, and giving their answers those of the exact solution."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autodiff.dispatch.refusals import followed, holds_tensors
from autodiff.linalg import pinv
from autodiff.scipy._callbacks import Function, Result, at_stake, doubles, solved, with_slopes
from autodiff.structured.equations import as_root, newton_step
from autodiff.transforms.jacobians import jacobian
from gradients.reverse.tape import record_on_tape
from tape import ops
from tape.errors import GradientError, user_line
from tape.ir.types import Type
from tape.ops.implicit import CONVERGED, LinearSolver
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

Functions = Mapping[str, tuple[Any, ...]]
Equations = Callable[..., Sequence[Tensor]]

FAR = 1e-2  # an answer that a Newton step would move by more than this, relative to `1 + abs(x)`, has no derivative
AT_BOUND = 1e-3  # interior methods stop short of a bound by up to this, relative likewise


def with_gradient(f: Function) -> Callable[[Any], tuple[Tensor, Tensor]]:
    """The value of a function, and the gradient of its sum."""

    def both(x: Any) -> tuple[Tensor, Tensor]:
        (value,), tape, sources = record_on_tape(lambda x: [ops.asarray(f(ops.copy(x)))], [doubles(x)])
        results = value, tape.gradient([value], sources)[0]
        thread.log.flush()  # one program for the two
        return results

    return both


def gradient_of(f: Function) -> Callable[[Any], Tensor]:
    return lambda x: with_gradient(f)(x)[1]


def jacobian_of(f: Function) -> Callable[[Any], Tensor]:
    """The Jacobian of a function of a vector, with a row for each element of its result."""
    flat = jacobian(lambda x: ops.reshape(doubles(f(ops.copy(x))), -1))
    return lambda x: flat(doubles(x))


def watched(f: Function) -> Function:
    """`f`, to be differentiated for a solver. It raises if its first result is not followed, as after `x.tolist()`."""
    calls = itertools.count()

    def function(x: Tensor) -> Any:
        result = f(x)
        if not next(calls) and not at_stake(result):
            raise GradientError("a tape cannot follow the function from its argument to its result")
        return result

    return function


def found_by(
    name: str, solve: Function, inputs: Sequence[Any], fields: Mapping[str, Type], given: Functions, ours: Functions
) -> Any:
    """`solved`, with our derivatives as well as the user's functions. If a tape cannot follow those, without them."""
    if ours and not thread.log.tracing:
        failures: list[Exception] = []

        def noting(function: Function) -> Function:
            def noted(*arguments: Any) -> Any:
                try:
                    return function(*arguments)
                except Exception as error:
                    failures.append(error)
                    raise

            return noted

        try:
            return solved(name, solve, inputs, fields, {**given, **{k: (noting(f[0]),) for k, f in ours.items()}})
        except Exception:  # a fault that is not about Tensors comes again
            if not failures:
                raise
        ours = {}
    return solved(name, solve, inputs, fields, {**given, **ours})


def stakes(functions: Sequence[Function], x: Any, *inputs: Any) -> tuple[bool, bool]:
    """Whether the answer `x` may need a derivative, and whether it should be a Tensor."""
    if thread.log.tracing:
        return True, True
    results = [f(np.array(x)[()]) for f in functions]
    return followed(*results, *inputs), holds_tensors(*results, *inputs)


def boxed(found: Any, *withheld: str) -> Result:
    """A result with Tensors for its float arrays, and without some that have no derivative."""
    result = Result(found)
    for key, x in found.items():
        if isinstance(x, np.ndarray | float) and np.asarray(x).dtype.kind in "fc":
            result[key] = ops.asarray(x)
    result.withhold(*withheld)
    return result


def implicit_solution(
    name: str,
    equations: Equations,
    x: Sequence[Tensor],
    solver: LinearSolver | None = None,
    data: Callable[..., Sequence[Tensor]] = lambda *x: (),
    objective: Function | None = None,
) -> list[Tensor]:
    """`x`, with the derivatives of the root of the equations that is near it. If none is, asking for those raises.

    Solvers stop early by default, so the derivatives are taken one Newton step further on.
    """
    steps = newton_step(equations, x, solver, data(*x))
    distance = ops.max(ops.concat([ops.zeros(1), ops.reshape(abs(steps[0]) / (1 + abs(x[0])), -1)]))
    message = (
        f"the answer of {name} has no derivative: a Newton step would move it by {{}} of its size. The solver has not "
        "converged, or the function is not smooth there, or the solution is not unique"
    )

    def checked(*x: Tensor) -> list[Tensor]:  # only derivatives run this
        one = apply(CONVERGED, ops.ones(()), distance <= FAR, distance, message=message, line=user_line())
        # At a kink the objective's gradient may not depend on the parameters at all, and the check must still be met.
        zero = 0 if objective is None else (one - 1) * ops.sum(objective(ops.copy(x[0])))
        return [one * left + zero for left in equations(*x)]

    closer = [ops.where(distance <= FAR, part - step, part) for part, step in zip(x, steps, strict=True)]
    roots = as_root(checked, closer, None, solver, data(*closer))
    return list(map(with_slopes, x, roots))


def _divided(vector: Any, x: Any, slopes: Any, transposed: bool) -> list[np.ndarray]:
    return [vector[0] / (np.conj(slopes[0]) if transposed else slopes[0])]


def elementwise_root(name: str, f: Function, x: Tensor) -> Tensor:
    """`implicit_solution` for equations that are separate."""

    def slopes(x: Tensor) -> list[Tensor]:
        return [ops.conj(gradient_of(lambda x: ops.real(f(x)))(x))]

    return implicit_solution(name, lambda x: [ops.asarray(f(ops.copy(x)))], [x], _divided, slopes)[0]


def minimum(
    name: str, f: Function, x: Tensor, low: Any, high: Any, constraints: Sequence[tuple[Function, Any]] = ()
) -> Tensor:
    """`x`, with the derivatives of the minimum of `f` in a box, while the same bounds and constraints stay active.

    Each constraint is a function and where it must equal zero. Otherwise it must not be negative.
    """
    low, high = (ops.broadcast_to(doubles(bound), x.shape) for bound in (low, high))
    reach = AT_BOUND * (1 + abs(x))
    near_low, near_high = (x - low <= reach) & (x - low <= high - x), (high - x <= reach) & (high - x < x - low)

    def levels(x: Tensor) -> list[Tensor]:
        return [ops.reshape(doubles(c(ops.copy(x))), -1) for c, _ in constraints]

    def slope(x: Tensor, multipliers: Tensor | None = None) -> Tensor:
        if multipliers is None:
            return gradient_of(f)(x)
        return gradient_of(lambda x: ops.sum(f(ops.copy(x))) - ops.sum(multipliers * ops.concat(levels(x))))(x)

    more: list[Tensor] = []
    if constraints:
        equal = ops.concat([ops.full(c.shape, kind) for c, (_, kind) in zip(levels(x), constraints, strict=True)])
        normals = ops.stop_gradient(jacobian_of(lambda x: ops.concat(levels(x)))(x))
        near = equal | (ops.concat(levels(x)) <= abs(normals) @ reach)
        free = ops.where(near[:, None] & ~(near_low | near_high), normals, 0)
        inverse = pinv(free)
        onto = ops.stop_gradient(x - inverse @ ops.where(near, ops.concat(levels(x)), 0))
        pulls, pushes = (ops.stop_gradient(slope(point)) @ inverse for point in (x, onto))
        active = equal | (near & (pulls > 0) & (pushes > 0))  # a minimum just inside pushes back from the boundary
        more = [ops.where(active, pulls, 0)]
    here = slope(x, *more)
    at_low, at_high = near_low & (here > 0), near_high & (here < 0)
    if thread.log.tracing or ops.any(at_low | at_high):  # likewise
        there = slope(ops.stop_gradient(ops.where(at_low, low, ops.where(at_high, high, x))), *more)
        at_low, at_high = at_low & (there > 0), at_high & (there < 0)
    at_low = at_low | (low == high)

    def conditions(x: Tensor, *multipliers: Tensor) -> list[Tensor]:
        stationary = ops.where(at_low, x - low, ops.where(at_high, x - high, slope(x, *multipliers)))
        return [stationary, *[ops.where(active, ops.concat(levels(x)), each) for each in multipliers]]

    return implicit_solution(name, conditions, [x, *more], objective=f)[0]
