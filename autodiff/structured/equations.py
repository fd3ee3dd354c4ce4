"""Solutions of equations, differentiated by the implicit function theorem and not through the solver's steps."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import scipy  # it imports `optimize`, which is slow, on first use

from autodiff.containers.structure import Structure, flatten_any
from autodiff.containers.trees import flatten, ravel, tree_map
from autodiff.transforms.calls import FlatCall, wraps
from autodiff.transforms.control_flow import cond, while_loop
from gradients.concrete_trace import trace_concrete
from gradients.forward.jvp import push_forward
from gradients.jacobians import of_first
from gradients.reverse.tape import Function
from tape import ops
from tape.errors import TraceError, user_line
from tape.ir.types import Type, real_dtype, type_of
from tape.ops.implicit import (
    CONVERGED,
    HOST_ROOT,
    HOST_SOLVE,
    ROOT,
    LinearSolver,
    NotConverged,
    solve_linear,
    solve_with,
)
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.replay import REPLAY, unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

Arrays = Sequence[np.ndarray]


def fixed_point(f: Callable[[Any, Any], Any], x0: Any, params: Any, tol: float = 1e-10, max_steps: int = 1000) -> Any:
    """The `x` for which `x = f(x, params)`, found by iterating from `x0`. Both may be nested containers.

    It is differentiable in `params` and in whatever `f` closes over, in memory that does not grow with the steps.

    Args:
        tol: stop once a step changes no element by more than this, or by more than rounding does.

    Raises:
        NotConverged: if that takes over `max_steps` steps, or a derivative's linear system cannot be solved.
    """
    _check_tolerance(tol)
    if not isinstance(max_steps, Tensor) and operator.index(max_steps) < 1:
        raise ValueError(f"max_steps must be at least 1, and is {max_steps}")
    params = _as_tensors(params)
    call = FlatCall(lambda x: f(x, _as_tensors(params)), [_as_floats(x0)], {}, 0, False)
    structure = call.structure

    def step(*x: Tensor) -> list[Tensor]:
        results = call(*map(ops.copy, x))
        results, nesting = flatten(call.result.unflatten(results), like=structure)
        if nesting != structure:
            raise TypeError(f"fixed_point's function must return x nested as {structure}, not as {call.result}")
        return results

    with paused(*thread.log.listeners):
        x, excess = _iterate(step, call.leaves, tol, max_steps)
    advice = "Raise max_steps or tol, or start closer. If f is not a contraction, use ad.implicit with another solver."
    x = _checked(x, excess <= tol, excess, f"ad.fixed_point did not converge: its last step moved x by {{}}. {advice}")
    if not unobserved():
        x = as_root(lambda *x: [new - old for new, old in zip(step(*x), x, strict=True)], x)
    return structure.unflatten(x)


def _iterate(step: Function, start: Sequence[Tensor], tol: Any, max_steps: Any) -> tuple[Sequence[Tensor], Tensor]:
    """The last iterate, and by how much more than rounding the last step moved it."""
    first = [ops.stop_gradient(ops.cast(x, x.dtype)) for x in step(*start)]  # it settles the shapes and dtypes
    if thread.log.tracing:  # a tape that later follows the trace must not follow the loop
        graph, captured, _, _ = trace(step, [x.type for x in first], "ad.fixed_point", intercepted=True)
        fixed = list(map(ops.stop_gradient, captured))
        step = lambda *x: graph.emit(REPLAY, [*x, *fixed])[: len(first)]  # noqa: E731

    def advance(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        old, _, steps = state
        new = step(*old)
        if [x.shape for x in new] != [x.shape for x in old]:
            shapes = [", ".join(str(x.type) for x in each) for each in (old, new)]
            raise TypeError("fixed_point's function must keep x's shapes, but it turned {} into {}".format(*shapes))
        return new, _excess(old, new), steps + 1

    state = (first, ops.stop_gradient(_excess(start, first)), 1)
    return while_loop(lambda state: (state[1] > tol) & (state[2] < max_steps), advance, state)[:2]


def _excess(old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
    """NaN once an element is not finite, which ends the loop."""
    moves = [
        ops.cast(ops.max(abs(b - a) - 8 * _epsilon(b) * _largest(b)), np.dtype(float))
        for a, b in zip(old, new, strict=True)
        if b.size
    ]
    return moves[0] if len(moves) == 1 else ops.max(ops.stack([*moves, 0.0]))


def implicit(
    residual: Callable[[Any, Any], Any],
    solver: Callable[[Any], Any],
    tol: float = 1e-5,
    linear_solver: Callable[[Any, Any, Any, bool], Any] | None = None,
) -> Callable[..., Any]:
    """A function from `params` to the `x` for which `residual(x, params) = 0`, differentiable whatever finds it.

    Args:
        residual: written with `ad` functions. It returns as many elements as `x` has.
        solver: any Python code from `params`, as NumPy arrays, to `x` or a SciPy `OptimizeResult`. Inside `jit` and
            `vmap` it is also called once on made-up values, to learn the shape of `x`.
        tol: how far the solver's `x` may be from a root, relative to `1 + max(abs(x))`.
        linear_solver: `(x, params, vector, transposed)`, on NumPy arrays, to the `u` for which `J @ u = vector`, or
            with `transposed` `J.conj().T @ u = vector`. `J` is the residual's Jacobian in `x`, and `vector` and `u` are
            nested and shaped as `x` is. By default, a Krylov method finds `u` from products with `J`.

    Raises:
        NotConverged: if `x` is further than that, or a derivative's linear system cannot be solved.
    """
    if callable(tol) and linear_solver is None:  # it may come third
        tol, linear_solver = 1e-5, tol  # type: ignore[assignment]
    _check_tolerance(tol)
    if not (linear_solver is None or callable(linear_solver)):
        raise TypeError(f"linear_solver must be a function, not a {type(linear_solver).__name__}")
    if not callable(solver):
        raise TypeError(f"ad.implicit takes a residual and a solver, both functions, not a {type(solver).__name__}")

    def solve(params: Any) -> Any:
        inputs, nesting = flatten(params, "params")
        with paused(*thread.log.listeners):
            x, structure = _solved(_Solver(solver, nesting), inputs)

        def equations(*x: Tensor) -> list[Tensor]:
            given = _as_tensors(nesting.unflatten(inputs))
            return flatten(residual(structure.unflatten(map(ops.copy, x)), given), "the residual")[0]

        hook = linear_solver and _UserLinearSolver(linear_solver, structure, nesting)
        return structure.unflatten(as_root(equations, x, tol, hook, inputs))

    wrapper = wraps(residual, "implicit", solve)
    del wrapper.__wrapped__  # type: ignore[attr-defined]  # its signature is not the residual's
    return wrapper


@dataclass(frozen=True, eq=False)
class _Solver:
    """A user's solver, from a flat list of arrays to another and how that was nested."""

    function: Callable[[Any], Any]
    nesting: Structure

    def __call__(self, *arrays: np.ndarray) -> tuple[list[np.ndarray], Structure]:
        try:
            result = self.function(self.nesting.unflatten([np.array(x)[()] for x in arrays]))
        except (scipy.optimize.NoConvergence, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "converge" not in str(error).lower():
                raise
            raise NotConverged(f"the solver given to ad.implicit did not converge: {error!r}") from error
        if result is None:
            raise TypeError("the solver given to ad.implicit returned None. It must return the solution.")
        leaves, structure = flatten_any(result.x if isinstance(result, scipy.optimize.OptimizeResult) else result)
        return [np.array(x, float if np.asarray(x).dtype.kind in "biu" else None) for x in leaves], structure


@dataclass(frozen=True)
class _UserLinearSolver:
    """A user's linear solver, on flat lists of arrays."""

    function: Callable[[Any, Any, Any, bool], Any]
    structure: Structure
    nesting: Structure

    def __call__(self, vector: Arrays, x: Arrays, params: Arrays, transposed: bool) -> Arrays:
        pairs = (self.structure, x), (self.nesting, params), (self.structure, vector)
        given = [structure.unflatten([np.array(a)[()] for a in arrays]) for structure, arrays in pairs]
        result = self.function(*given, transposed)  # type: ignore[call-arg]
        leaves = list(map(np.asarray, flatten_any(result, like=self.structure)[0]))
        if [u.size for u in leaves] != [a.size for a in x]:
            raise ValueError(
                f"linear_solver must return arrays shaped as x, {[a.shape for a in x]}, not {[u.shape for u in leaves]}"
            )
        return leaves


@dataclass(frozen=True)
class _PackedSolver:
    """A linear solver on lists of arrays of these types, as one on the real vectors that `packed` makes of them."""

    solver: LinearSolver
    types: tuple[Type, ...]

    def __call__(self, vector: np.ndarray, x: np.ndarray, *data: np.ndarray, transposed: bool) -> np.ndarray:
        solved = zip(self.solver(self._parts(vector), self._parts(x), data, transposed), self.types, strict=True)
        return np.concatenate([np.ravel([np.real(u), np.imag(u)] if t.kind == "c" else u) for u, t in solved])

    def _parts(self, vector: np.ndarray) -> Arrays:
        ends = np.cumsum([t.size * (1 + (t.kind == "c")) for t in self.types])
        pairs = zip(np.split(vector, ends[:-1]), self.types, strict=True)
        return [(v[: t.size] + 1j * v[t.size :] if t.kind == "c" else v).reshape(t.shape) for v, t in pairs]


def _solved(solver: _Solver, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Structure]:
    if not thread.log.tracing:
        arrays, structure = solver(*[x._array() for x in inputs])
        return flatten(arrays, "the solver's result")[0], structure
    random = np.random.default_rng(0)
    try:
        with np.errstate(all="ignore"):
            arrays, structure = thread.log._outside(  # type: ignore[attr-defined]
                lambda: solver(*[np.asarray(random.uniform(1, 2, x.shape), x.dtype) for x in inputs])
            )
    except Exception as error:
        raise TraceError(
            "inside jit or vmap, ad.implicit learns the solution's shape by calling the solver on made-up values "
            f"between 1 and 2, and it raised {error!r}. Have it return NaNs when it fails, or call it outside."
        ) from error
    types = tuple(type_of(x.shape, x.dtype) for x in arrays)
    return apply(HOST_SOLVE, *inputs, solver=solver, types=types, line=user_line()), structure


def as_root(
    equations: Function,
    x: Sequence[Tensor],
    tol: float | None = None,
    solver: LinearSolver | None = None,
    data: Sequence[Tensor] = (),
) -> list[Tensor]:
    """`x`, marked as the root of the equations. With `tol`, it is checked first.

    `solver`, which must be hashable, is `(vector, x, data, transposed)` on lists of arrays, and solves the linear
    systems of the derivatives in place of a Krylov method.
    """
    root = _Root(equations, x, solver, data)
    if tol is not None and root.vector.size:
        with paused(*thread.log.listeners):
            root.verify(tol)
    return root.marked()


def newton_step(
    equations: Function, x: Sequence[Tensor], solver: LinearSolver | None = None, data: Sequence[Tensor] = ()
) -> list[Tensor]:
    """What Newton's method would subtract from `x`, which no tape follows. It is NaN if there is no such step."""
    with paused(*thread.log.listeners):
        root = _Root(equations, x, solver, data)
        return root.unpack(ops.stop_gradient(root.step()))


class _Root:
    """Equations in one real vector, written down as a graph."""

    def __init__(
        self, equations: Function, x: Sequence[Tensor], solver: LinearSolver | None, data: Sequence[Tensor]
    ) -> None:
        vector, self.unpack = packed(x)

        def residual(vector: Tensor) -> list[Tensor]:
            result = packed(equations(*self.unpack(vector)))[0]
            if result.size != vector.size:
                raise ValueError(
                    f"the residual has {result.size} real elements and the solution {vector.size}, but there must be "
                    "one equation per unknown. For a minimum or a least-squares fit, the residual is the loss's "
                    "gradient."
                )
            return [ops.cast(result, vector.dtype)]

        self.graph, self.arguments = trace_concrete(residual, [vector])[1:]
        self.vector = ops.stop_gradient(vector)
        self.solver = solver and _PackedSolver(solver, tuple(part.type for part in x))
        self.data = list(map(ops.stop_gradient, data)) if solver else []

    def marked(self) -> list[Tensor]:
        schema, more = (HOST_ROOT, {"solver": self.solver, "count": len(self.data)}) if self.solver else (ROOT, {})
        inputs = [self.vector, *self.data, *self.arguments[1:]]
        return self.unpack(apply(schema, *inputs, residual=self.graph, line=user_line(), **more))

    def residual(self, x: Tensor) -> Sequence[Tensor]:
        return of_first(self.graph, list(map(ops.stop_gradient, self.arguments)), 1)(x)

    def step(self) -> Tensor:
        x, (left,) = self.vector, self.residual(self.vector)
        if self.solver is None:
            return solve_linear(lambda v: push_forward(self.residual, [x], [v])[1][0], left, x, line=None)
        return solve_with(self.solver, [x, *self.data], ops.copy, left, user_line())  # never differentiated

    def verify(self, tol: float) -> None:
        """A small residual is enough. Otherwise the equations may only be badly scaled, as a Newton step will show."""
        x, tol = self.vector, max(tol, 100 * _epsilon(self.vector))
        (left,), allowed = self.residual(x), tol * (1 + _largest(x))
        size, nudged = _largest(left), _largest(self.residual(x + allowed)[0] - left)
        small = (size == 0) | ((size <= tol) & (size <= nudged))
        close = cond(small, lambda: True, lambda: _largest(self.step()) <= allowed)
        text = "the solver given to ad.implicit did not reach a root: the residual at its answer is {}."
        advice = "Tighten the solver, or pass a larger tol."
        (self.vector,) = _checked([x], close & (allowed < math.inf), size, f"{text} {advice}")


def _checked(x: Sequence[Tensor], holds: Tensor, error: Tensor, message: str) -> list[Tensor]:
    """`x`, unless the solve failed. That is raised now if values are at hand, and otherwise when `x` is read."""
    if thread.log.tracing:
        return [apply(CONVERGED, each, holds, error, message=message, line=user_line()) for each in x]
    if not holds:
        raise NotConverged(message.format(f"{error.item():.3g}"))
    return list(x)


def packed(parts: Sequence[Tensor]) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """Tensors as one real vector, and the way back."""
    vector, unravel = ravel([(ops.real(x), ops.imag(x)) if x.type.kind == "c" else (x,) for x in parts])
    return vector, lambda v: [ops.complex_(*pair) if pair[1:] else pair[0] for pair in unravel(v)]


def _as_tensors(tree: Any) -> Any:
    """Arrays as tensors of their own, which may be updated in place. Other leaves stay as they are."""
    return tree_map(lambda x: ops.array(x) if isinstance(x, np.ndarray | Tensor) else x, tree)


def _as_floats(tree: Any) -> Any:
    return tree_map(lambda x: ops.astype(x, float) if getattr(x, "dtype", np.dtype(float)).kind in "iu" else x, tree)


def _largest(x: Tensor) -> Tensor:
    return ops.max(abs(x))


def _epsilon(x: Tensor) -> float:
    return float(ml_dtypes.finfo(real_dtype(x.dtype)).eps) if x.type.inexact else 0.0


def _check_tolerance(tol: Any) -> None:
    if not isinstance(tol, Tensor) and not tol >= 0:
        raise ValueError(f"tol must be a number that is not negative, and is {tol}")
