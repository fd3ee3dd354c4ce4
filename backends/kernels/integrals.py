"""SciPy's integrators, on functions that are given as graphs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy  # it imports `integrate`, which is slow, on first use

from backends.kernels.evaluator import evaluator
from backends.registry import NUMPY, Array, kernel
from tape.errors import GradientError
from tape.ir.graph import Graph
from tape.ops.implicit import NotConverged
from tape.ops.integrals import (
    ADJOINT_FLOW,
    EXPLICIT,
    FLOW,
    INTEGRAL,
    NO_JUMPS,
    QUADRATURE,
    RUNGE_KUTTA,
    STIFF_SOLVE,
    Stepping,
    Subdivision,
)

DENSE = 400  # a stiff system up to this size goes to LSODA, whose steps are compiled code but whose matrix is dense
SEPARATE = 8  # up to this many integrals go to `quad` one by one: unlike `quad_vec`, it extrapolates at singularities
JUMP = 1e-6  # of a function's largest value. A smaller change across a switch is taken for a kink.


@kernel(FLOW, INTEGRAL)
def given(xp: Any, value: Array, *others: Array, **attrs: Any) -> Array:
    return value


def _output(graph: Graph, index: int, operands: Sequence[Array]) -> Callable[..., Array]:
    function = evaluator(graph, (index,))
    return lambda *changing: function(*changing, *operands)[0]


def tolerances(stepping: Stepping, size: int) -> dict[str, Any]:
    """`rtol` and `atol` for a state of this size."""
    return {"rtol": np.resize(stepping.rtol, size), "atol": np.resize(stepping.atol, size)}


def _solve(
    slope: Any, jacobian: Any, span: Any, y0: Array, stepping: Stepping, tangled: int = 0, **options: Any
) -> Any:
    """`jacobian` gives one block of the diagonal. The last `tangled` elements are integrals, and have none."""
    if not np.isfinite(slope(span[0], y0)).all():  # SciPy would never return
        raise NotConverged(f"the ODE, or that of its derivative, is not finite at t = {span[0]}")
    method, limits = stepping.method, tolerances(stepping, y0.size)
    limits["rtol"] = limits["rtol"] if method in EXPLICIT else limits["rtol"].min()
    if method not in EXPLICIT:
        copies, rest = (y0.size - tangled) // len(jacobian(span[0], y0)), [scipy.sparse.csc_array((tangled, tangled))]
        if y0.size <= DENSE:
            method, blocks = "LSODA", np.eye(copies)
            options["jac"] = lambda t, y: np.pad(np.kron(blocks, jacobian(t, y)), (0, tangled))
        else:
            method = "BDF" if method == "LSODA" else method
            options["jac"] = lambda t, y: scipy.sparse.block_diag(
                [scipy.sparse.csc_array(jacobian(t, y))] * copies + rest, "csc"
            )
    options |= {"max_step": stepping.max_step, "first_step": stepping.first_step, **limits}
    result = scipy.integrate.solve_ivp(slope, span, y0, method, **options)
    if not result.success or not np.isfinite(result.y).all():
        raise NotConverged(f"the ODE, or that of its derivative, could not be integrated. {result.message}")
    return result


def _in_order(t0: Array, end: Array, times: Array) -> tuple[Array, Array]:
    """The distinct times from `t0` on, and the place of each time among those."""
    if not np.all((min(t0, end) <= times) & (times <= max(t0, end))):
        raise ValueError("Values in `t_eval` are not within `t_span`.")
    sign = 1 if end >= t0 else -1
    distinct, places = np.unique(sign * times, return_inverse=True)
    return sign * distinct, places


@kernel(RUNGE_KUTTA, backend=NUMPY, passes=1000)
@kernel(STIFF_SOLVE, host=True)
def states(
    xp: Any, y0: Array, t0: Array, end: Array, times: Array, *operands: Array, field: Graph, stepping: Stepping
) -> tuple[Array, Array]:
    distinct, places = _in_order(t0, end, times)
    if t0 == end:
        return np.tile(y0, (len(times), 1)), np.array(1)
    jacobian = None if stepping.method in EXPLICIT else _output(field, 1, operands)
    result = _solve(_output(field, 0, operands), jacobian, (t0, end), y0, stepping, t_eval=distinct)
    return result.y.T[places], np.array(result.nfev, np.int64)


@kernel(ADJOINT_FLOW, host=True)
def adjoint_flow(
    xp: Any, grad: Array, y0: Array, t0: Array, times: Array, *operands: Array, stepping: Stepping, **graphs: Any
) -> Array:
    field, pullback, size = graphs["field"], graphs["pullback"], y0.size
    end, scale = times[np.argmax(abs(times - t0))], np.abs(grad).max()
    adjoint = np.zeros(pullback.output_types[0].size)
    if not 0 < scale < np.inf:
        return adjoint * scale
    distinct, places = _in_order(t0, end, times)
    jumps = np.zeros((len(distinct), size))
    np.add.at(jumps, places, grad / scale)  # so that `atol` means the same whatever the loss's units
    pulled = _output(pullback, 0, operands)
    block = pulled if stepping.method in EXPLICIT else _output(pullback, 1, operands)
    if t0 != end:
        slope = _output(field, 0, operands[: field.arity - 2])
        path = _solve(slope, lambda t, y: block(t, y, y), (t0, end), y0, stepping, dense_output=True).sol
    backward = lambda t, z: -pulled(t, path(t), z[:size])  # noqa: E731
    jacobian = lambda t, z: -block(t, path(t), z[:size]).T  # noqa: E731
    # The solution's tolerances are in its own units, which are not the adjoint's.
    stepping = stepping._replace(rtol=(min(stepping.rtol),), atol=(min(stepping.rtol) * 1e-4,))
    for start, stop, jump in reversed(list(zip(distinct, [t0, *distinct[:-1]], jumps, strict=True))):
        adjoint[:size] += jump
        if start != stop and adjoint[:size].any():
            span = start, stop
            adjoint = _solve(backward, jacobian, span, adjoint, stepping, adjoint.size - size, t_eval=[stop]).y[:, 0]
    return adjoint * scale


@kernel(QUADRATURE, host=True)
def quadrature(xp: Any, a: Array, b: Array, *operands: Array, integrand: Graph, subdivision: Subdivision) -> Array:
    (type_,), function, options = integrand.output_types, _output(integrand, 0, operands), subdivision._asdict()
    sizes: list[float] = []

    def sampled(x: float) -> Array:
        sizes.append(np.abs(value := function(x)).max(initial=0))
        return value

    if type_.size > SEPARATE and subdivision.weight is None:
        limits = {"epsrel": subdivision.epsrel, "limit": 10 * subdivision.limit, "points": subdivision.points}
        value, error = scipy.integrate.quad_vec(sampled, a, b, norm="max", **limits)
    else:
        shared = functools.cache(sampled)
        # The tolerance is relative, since the cotangent's scale is arbitrary. Only a Fourier integral cannot have that.
        options |= {"epsabs": 1e-10 if subdivision.weight and np.isinf([a, b]).any() else 0, "full_output": 1}
        pairs = [scipy.integrate.quad(lambda x, k=k: shared(x)[k], a, b, **options)[:2] for k in range(type_.size)]
        value, error = np.reshape(pairs, (-1, 2)).T
    typical = np.median(sizes or 0) * (abs(b - a) if np.isfinite(b - a) else 1)
    if np.max(error, initial=0) > max(1e-4, 10 * subdivision.epsrel) * np.abs(value).max(initial=typical):
        raise NotConverged(f"the integral of the integrand's derivative did not converge: its error is {np.max(error)}")
    return np.asarray(value, type_.dtype)


def sampled_points(f: Callable[[float], Array], a: float, b: float, subdivision: Subdivision) -> list[float]:
    """Where an adaptive rule looks at a function. The points crowd at its jumps."""
    points: list[float] = []
    scipy.integrate.quad_vec(lambda x: points.append(x) or f(x), a, b, limit=30, points=subdivision.points)  # type: ignore[func-returns-value]
    return sorted(points)


def refuse_jumps(probe: Callable[[float], Sequence[Array]], mesh: Sequence[float]) -> None:
    """Raise if `probe(t)`, a value and its switches, has a jump in the first where the second change."""
    margin = 1e-9 * (mesh[min(1, len(mesh) - 1)] - mesh[0]), 1e-9 * (mesh[max(-2, -len(mesh))] - mesh[-1])
    mesh = [mesh[0] + margin[0], *mesh[1:-1], mesh[-1] + margin[1]]  # a jump at a limit changes nothing
    samples = [(t, *probe(t)) for t in map(float, mesh)]
    least = JUMP * np.nan_to_num(np.abs([value for _, value, _ in samples]), posinf=0).max(0)
    for low, high in itertools.pairwise(samples):
        while not np.array_equal(low[2], high[2], equal_nan=True) and np.any(abs(high[1] - low[1]) > least):
            if (t := (low[0] + high[0]) / 2) in (low[0], high[0]):
                raise GradientError(
                    f"the function that is integrated, or a derivative of it, jumps at {t:.6g}, and that place moves "
                    "with what is being differentiated. Integrate up to it and on from it in two calls (for an ODE, a "
                    "terminal event finds it), or smooth the jump"
                )
            middle = (t, *probe(t))
            low, high = (middle, high) if np.array_equal(low[2], middle[2], equal_nan=True) else (low, middle)


@kernel(NO_JUMPS, host=True)
def no_jumps(xp: Any, a: Array, b: Array, *others: Array, function: Graph, how: Stepping | Subdivision) -> Array:
    both = evaluator(function, (0, 1))
    if a != b and isinstance(how, Subdivision):
        refuse_jumps(lambda x: both(x, *others), sampled_points(_output(function, 0, others), a, b, how))
    elif a != b and isinstance(how, Stepping):
        y0, *operands = others
        jacobian = None if how.method in EXPLICIT else _output(function, 2, operands)
        path = _solve(_output(function, 0, operands), jacobian, (a, b), y0, how, dense_output=True).sol
        refuse_jumps(lambda t: both(t, path(t), *operands), path.ts)
    return np.array(1.0)
