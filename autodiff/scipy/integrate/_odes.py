"""Initial value problems, differentiable in the start, the times and whatever the functions close over."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import scipy.integrate

from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import HoldsTensors, holds_tensors
from autodiff.scipy._callbacks import (
    COUNT,
    FLAG,
    REAL,
    Callback,
    Function,
    Result,
    as_tuple,
    doubles,
    eager_only,
    graph_function,
    solved,
    values,
)
from autodiff.scipy.integrate._paths import FixedPath, SteppedPath, TracedPath, untraced_path
from autodiff.scipy.integrate._varying import VaryingLength
from autodiff.structured.equations import as_root
from tape import ops
from tape.ops.implicit import NotConverged
from tape.ops.integrals import EXPLICIT, Stepping
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor

__all__ = ["odeint", "solve_ivp"]

Path = FixedPath | SteppedPath | TracedPath
ODEINT_TOLERANCE = 1.49012e-8
FIXED = "and inside jit or vmap shapes are fixed"


def _shaped(fun: Function, vectorized: bool = False) -> Function:
    """A right-hand side as one from a vector to a new vector of the same type."""

    def slope(t: Any, y: Tensor) -> Tensor:
        result = ops.array(fun(t, y[:, None] if vectorized else y))
        return ops.cast(ops.broadcast_to(ops.reshaped(result, (result.size,)), y.shape), y.dtype)

    return slope


def _stepping(method: Any, size: int, rtol: Any = 1e-3, atol: Any = 1e-6, **options: Any) -> Stepping:
    name = next((name for name in EXPLICIT if method in (name, getattr(scipy.integrate, name))), None)
    rtol, atol = (tuple(np.ravel(x).astype(float).tolist()) for x in (rtol, atol))
    steps = float(options.get("max_step", np.inf)), options.get("first_step")
    return Stepping(name or ("Radau" if method == "Radau" else "LSODA"), size, rtol, atol, *steps)


def _traced_path(slope: Function, t0: Tensor, y0: Tensor, stepping: Stepping, name: str) -> TracedPath | None:
    """None if the function needs values. Any real fault in it comes again when SciPy calls it."""
    with suppress(*() if thread.log.tracing else (Exception,)):
        return TracedPath(slope, t0, y0, stepping, f"{name}, inside jit or vmap,")
    return None


def _on_arrays(path: TracedPath, y0: Tensor) -> Function:
    function, operands = graph_function(path.slope, [REAL, y0.type], "an ODE")
    return partial(function, [x._array()[()] for x in operands])


def _with_marks(function: Function, event: Function) -> Function:
    marked: Any = partial(function)
    marked.terminal, marked.direction = getattr(event, "terminal", None), values(getattr(event, "direction", 0))
    return marked


class _Problem:
    """The arguments of `solve_ivp`, with the user's `args` bound."""

    def __init__(self, fun: Function, events: Sequence[Function] | None, method: Any, options: dict[str, Any]) -> None:
        self.fun, self.events, self.method, self.options = fun, events, method, options

    def run(self, fun: Function, events: Sequence[Function], *given: Any, **more: Any) -> Any:
        """SciPy's result for functions on arrays, from `t_span`, `y0` and `t_eval`."""
        marked = None if self.events is None else list(map(_with_marks, events, self.events))
        span, y0, t_eval = given
        if self.method in EXPLICIT and np.ndim(y0) == 1 and span[0] != span[1]:
            start = np.array(y0, np.result_type(np.asarray(y0), float))
            if not np.isfinite(fun(float(span[0]), start[:, None] if more.get("vectorized") else start)).all():
                more["first_step"] = abs(
                    span[1] - span[0]
                )  # SciPy's own choice would be NaN, and it would never return
        return scipy.integrate.solve_ivp(fun, span, y0, self.method, t_eval, events=marked, **self.options | more)

    def crossings(self, path: Any, index: int, times: Tensor, states: Tensor, happened: Any = True) -> list[Tensor]:
        """The times and states at which an event happened, with their derivatives."""
        event = (self.events or ())[index]

        def equations(times: Tensor) -> list[Tensor]:
            pairs = zip(times, path.at(times, states), strict=True)
            levels = [ops.reshaped(ops.asarray(event(t, ops.copy(y))), ()) for t, y in pairs]
            return [ops.where(happened, ops.stack(levels), times)]

        times = as_root(equations, [times])[0] if times.size and not isinstance(path, FixedPath) else times
        return [times, path.at(times, states)]


def _stopper(found: Any, t0: float) -> int:
    """Which event ended the integration, or -1."""
    if found.status != 1:
        return -1
    return int(np.argmax([abs(t[-1] - t0) if t.size else -1 for t in found.t_events]))


class OdeSolution(HoldsTensors):
    """The solution as a function of time."""

    def __init__(self, at: Callable[[Tensor], Tensor], ends: Tensor) -> None:
        self.at, self.ends, self.t_min, self.t_max = at, ends, ops.min(ends), ops.max(ends)

    def __call__(self, t: Any) -> Tensor:
        t = doubles(t)
        states = self.at(ops.reshaped(t, (t.size,)))
        return states.T if t.ndim else states[0]


@stands_for(scipy.integrate.solve_ivp, always=True)
def solve_ivp(
    fun: Function,
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Any:
    """SciPy's solution of an initial value problem, with the derivatives of the exact solution."""
    if args is not None and not np.iterable(args):
        raise TypeError(f"Supplied 'args' cannot be unpacked. Please supply `args` as a tuple, such as ({args},)")
    given, extra = (t_span, y0, t_eval), () if args is None else tuple(args)

    def bound(function: Function) -> Function:
        return lambda t, y: function(t, y, *extra)

    if events is not None:
        events = [_with_marks(bound(event), event) for event in ([events] if callable(events) else events)]
    options = values(options)
    if callable(options.get("jac")):
        options["jac"] = Callback(bound(options["jac"]))
    problem = _Problem(bound(fun), events, method, options)
    callbacks = list(map(Callback, [problem.fun, *(events or ())]))
    path: Any = None
    if not unobserved():
        span, start = doubles(t_span), doubles(y0)
        if start.ndim != 1:
            raise ValueError("`y0` must be 1-dimensional.")
        slope, times = _shaped(problem.fun, vectorized), None if t_eval is None else doubles(t_eval)
        path = _traced_path(slope, span[0], start, _stepping(method, start.size, **options), "solve_ivp")
        if thread.log.tracing:
            return _deferred(problem, path, span, start, times, dense_output)

    own = callbacks[0] if path is None else _on_arrays(path, start)
    more = {"dense_output": dense_output or not (path or unobserved()), "vectorized": vectorized and not path}
    with paused(*thread.log.listeners):
        found = problem.run(own, callbacks[1:], *map(values, given), **more)
    if path is None and not unobserved():
        levels = [event(values(span[0]), values(start)) for event in events or ()]
        plain = (lambda t, y: problem.fun(t, y[:, None])) if vectorized else problem.fun
        path = untraced_path(plain, slope, span[0], start, found.sol, span, times, levels)
    if isinstance(path, FixedPath | None):
        if not (holds_tensors(*given, extra) or any(f.gave_tensors for f in callbacks)):
            return found if dense_output else Result(found, sol=None)
        return _finished(problem, FixedPath(found.sol), found, doubles(t_span), None, dense_output)
    return _finished(problem, path, found, span, times, dense_output)


def _finished(problem: _Problem, path: Path, found: Any, span: Tensor, t_eval: Tensor | None, dense: bool) -> Result:
    """SciPy's result, in Tensors."""
    result, times, ends = Result(found, sol=None), doubles(found.t), ops.copy(span)
    if problem.events is not None:
        pairs = [(doubles(t), doubles(y)) for t, y in zip(found.t_events, found.y_events, strict=True)]
        pairs = [problem.crossings(path, index, *pair) for index, pair in enumerate(pairs)]  # type: ignore[misc]
        result.t_events, result.y_events = [t for t, _ in pairs], [y for _, y in pairs]
        if found.status == 1:
            ends[1] = result.t_events[_stopper(found, values(span[0]))][-1]
    if t_eval is not None:
        times = t_eval[: times.size]
    elif not isinstance(path, FixedPath):  # of the solver's own times, only the ends mean anything
        times = ops.concat([ends[:1], times[1:-1], ends[1:]] if found.success else [ends[:1], times[1:]])
    result.t, result.y = times, path.at(times, doubles(np.transpose(found.y))).T
    if dense:
        result.sol = OdeSolution(lambda t: path.at(t, doubles(found.sol(t.numpy()).T)), ends)
    return result


def _deferred(problem: _Problem, path: TracedPath, span: Tensor, y0: Tensor, t_eval: Any, dense: bool) -> Result:
    """The result inside a trace, where shapes are fixed. If the solver fails, reading it raises."""
    events, wanted = problem.events or (), span if t_eval is None else t_eval
    if wanted.ndim != 1:
        raise ValueError("`t_eval` must be 1-dimensional.")
    plain = problem.options.keys() <= {"rtol", "atol", "max_step", "first_step"} and not path.is_complex
    if problem.method in EXPLICIT and plain and not events and wanted.size:
        states, count = path.integrate(span[1], wanted)
        found: Any = {"y": states, "nfev": count, "njev": 0, "nlu": 0, "status": 0 * count}
        steps = (wanted[1:] - wanted[:-1]) * (span[1] - span[0])
        complete, fault = ops.all(steps > 0), "Values in `t_eval` are not properly sorted"
    else:
        found = _on_host(problem, path, span, y0, t_eval)
        complete, fault = found["count"] == len(wanted), f"an event ended solve_ivp before the last of t_eval, {FIXED}"
    result, end = Result(sol=None, t_events=None, y_events=None, success=found["status"] >= 0), span[1]
    result.update({key: found[key] for key in ("nfev", "njev", "nlu", "status")})
    if problem.events is not None:
        result.t_events, result.y_events = [], []
    for i, event in enumerate(events):
        happened, once = found[f"happened{i}"], event.terminal == 1  # type: ignore[attr-defined]
        crossings = problem.crossings(path, i, found[f"t{i}"][: 2 - once], found[f"y{i}"][: 2 - once], happened)
        end = ops.where(found["stopper"] == i, crossings[0][-1], end) if event.terminal else end  # type: ignore[attr-defined]
        for kept, x in zip((result.t_events, result.y_events), crossings, strict=True):
            x = ops.checked(x, happened, f"event {i} of solve_ivp did not happen, {FIXED}")
            kept.append(x if once else VaryingLength(x, 0))
    ends = ops.stack([span[0], end])
    if t_eval is None:
        result.t, result.y = VaryingLength(ends, 0), VaryingLength(path.at(ends, found["y"]).T, 1)
    else:
        result.t, result.y = (ops.checked(x, complete, fault) for x in (t_eval, path.at(t_eval, found["y"]).T))
    if dense:
        result.sol = OdeSolution(lambda t: path.at(t, _on_host(problem, path, span, y0, t, dense=True)["y"]), ends)
    return result


def _on_host(problem: _Problem, path: TracedPath, span: Tensor, y0: Tensor, times: Any, dense: bool = False) -> Any:
    """SciPy's result in arrays of known shapes: the states at the times or else at the ends, and each event's ends."""
    events, count, size, ends_only = problem.events or (), len(span if times is None else times), y0.size, times is None

    def solve(span: Any, y0: Any, times: Any, fun: Function, **others: Function) -> dict[str, Any]:
        more = {"jac": others.pop("jac")} if "jac" in others else {}
        t_eval = None if ends_only or dense else times
        found = problem.run(fun, list(others.values()), span, y0, t_eval, dense_output=dense, **more)
        if not found.success:
            raise NotConverged(f"solve_ivp failed. {found.message}")
        states = np.transpose(found.sol(times) if dense else found.y[:, [0, -1]] if ends_only else found.y)
        fields = {"y": np.resize(states, (count, size)), "count": len(states), "stopper": _stopper(found, span[0])}
        for i, (t, y) in enumerate(zip(found.t_events or (), found.y_events or (), strict=True)):
            ends = (t[[0, -1]], y[[0, -1]]) if t.size else (span[[0, 0]], [y0, y0])
            fields |= {f"t{i}": ends[0], f"y{i}": ends[1], f"happened{i}": t.size > 0}
        return found | fields

    functions = {"fun": path.slope} | {f"event{i}": event for i, event in enumerate(events)}
    if callable(jac := problem.options.get("jac")):
        functions["jac"] = jac.function
    fields = dict.fromkeys(["count", "stopper", "nfev", "njev", "nlu", "status"], COUNT)
    fields["y"] = y0.type.with_shape((count, size))
    for i in range(len(events)):
        fields |= {f"t{i}": span.type, f"y{i}": y0.type.with_shape((2, size)), f"happened{i}": FLAG}
    typed = {key: (function, REAL, y0.type) for key, function in functions.items()}
    return solved("solve_ivp", solve, [span, y0, span if ends_only else times], fields, typed)


@stands_for(scipy.integrate.odeint, always=True)
def odeint(
    func: Function, y0: Any, t: Any, args: Any = (), Dfun: Any = None, tfirst: bool = False, **options: Any
) -> Any:
    """SciPy's solution of an initial value problem at the times `t`, with the derivatives of the exact solution."""
    options, extra = values(options), as_tuple(args)

    def ordered(function: Function) -> Function:
        return lambda t, y: function(t, y, *extra) if tfirst else function(y, t, *extra)

    def run(y0: Any, t: Any, fun: Function, jac: Function | None = None) -> Any:
        return scipy.integrate.odeint(fun, y0, t, Dfun=jac, tfirst=True, **options)

    own, jac = Callback(ordered(func)), Dfun and Callback(ordered(Dfun))
    path: Any = None
    if not unobserved():
        start, times, slope = ops.reshape(doubles(y0), -1), doubles(t), _shaped(ordered(func))
        limits = {key: ODEINT_TOLERANCE if options.get(key) is None else options[key] for key in ("rtol", "atol")}
        limits["max_step"] = options.get("hmax") or np.inf
        path = _traced_path(slope, times[0], start, _stepping("LSODA", start.size, **limits), "odeint")
    if path and thread.log.tracing:
        eager_only("odeint", full_output=options.get("full_output"))
        functions = {"fun": (path.slope, REAL, start.type)} | ({"jac": (jac.function, REAL, start.type)} if jac else {})
        fields = {"y": start.type.with_shape((len(times), start.size))}
        found = solved("odeint", lambda *given, **fs: {"y": run(*given, **fs)}, [start, times], fields, functions)
        return path.at(times, found["y"])

    function = own if path is None else _on_arrays(path, start)
    with paused(*thread.log.listeners):
        found = run(values(y0), values(t), function, jac)
    if path is None and not unobserved():
        with paused(*thread.log.listeners):
            span = values(times[0]), values(times[-1])
            dense = scipy.integrate.solve_ivp(own, span, values(start), "LSODA", dense_output=True, **limits).sol
        path = untraced_path(ordered(func), slope, times[0], start, dense, times)
    if isinstance(path, FixedPath | None) and not (holds_tensors(y0, t, extra) or own.gave_tensors):
        return found
    states, *info = found if options.get("full_output") else [found]
    states = doubles(states) if path is None else path.at(times, doubles(states))
    return (states, *info) if info else states
