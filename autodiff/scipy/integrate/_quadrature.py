"""Integrals of functions, differentiable in the limits and in whatever the function closes over."""

from contextlib import suppress
from typing import Any

import numpy as np
import scipy.integrate

from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import followed, holds_tensors, refusal
from autodiff.scipy._callbacks import (
    REAL,
    Callback,
    Function,
    as_tuple,
    doubles,
    eager_only,
    graph_function,
    setting,
    solved,
    values,
    with_slopes,
)
from autodiff.scipy.integrate._paths import refuse_moving_jumps
from autodiff.structured.equations import packed
from backends.kernels.integrals import sampled_points
from tape import ops
from tape.errors import user_line
from tape.ops.integrals import INTEGRAL, Subdivision, with_operands
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace

__all__ = ["dblquad", "fixed_quad", "quad", "quad_vec", "tplquad"]

NODES = 21  # for each interval, where the function has to be run again on the tape


def _integral(name: str, run: Function, f: Function, limits: Any, subdivision: Subdivision, scalar: bool) -> Any:
    """`run(f, a, b)`, which is SciPy's function, with the derivatives of its first result."""
    callback, graph, likes = Callback(f), None, []

    def integrand(x: Tensor) -> list[Tensor]:
        y = doubles(f(ops.copy(x)))
        likes.append(ops.reshaped(y, ()) if scalar else y)
        return [packed(likes[-1:])[0]]

    if watched := not unobserved():
        a, b = (ops.reshaped(doubles(x), ()) for x in limits)
        with suppress(*() if thread.log.tracing else (Exception,)):  # a real fault comes again when SciPy calls it
            graph, operands = with_operands(trace(integrand, [REAL], f"{name}, inside jit or vmap,", intercepted=True))
    if graph is None:
        with paused(*thread.log.listeners):
            value, *rest = run(callback, *values(limits))
            points = sampled_points(callback, a.item(), b.item(), subdivision) if watched else []
        if points:
            refuse_moving_jumps(f, points)
        if not (callback.gave_tensors or holds_tensors(*limits)):
            return value, *rest
        if not (followed(*limits) or any(followed(f(x)) for x in points)):
            return doubles(value), *rest
        if subdivision.weight is not None:
            raise refusal(name, "with `weight`, the function must not branch on its argument or convert it.")
        resampled = ops.reshape(_resampled(f, a, b, subdivision), np.shape(value))
        return with_slopes(doubles(value), resampled), *rest

    type_ = likes[0].type
    unpack = packed([ops.zeros(type_.shape, type_.dtype)])[1]
    again = lambda x: unpack(replay(graph)(x, *operands)[0])[0]  # noqa: E731
    if thread.log.tracing:
        fields = {"value": type_, "error": type_ if scalar else REAL}

        def solve(a: Any, b: Any, f: Function) -> dict[str, Any]:
            return dict(zip(fields, run(f, a, b), strict=True))

        value, *rest = solved(name, solve, [a, b], fields, {"f": (again, REAL)}).values()
    else:
        function, fixed = graph_function(again, [REAL], name)
        arrays = values(list(fixed))
        value, *rest = run(lambda x: function(arrays, x), *values(limits))
    known = packed([ops.cast(ops.asarray(value), type_.dtype)])[0]
    attrs = {"integrand": graph, "subdivision": subdivision, "line": user_line()}
    return unpack(apply(INTEGRAL, known, a, b, *operands, **attrs))[0], *rest


def _resampled(f: Function, a: Tensor, b: Tensor, subdivision: Subdivision) -> Tensor:
    """The integral of a function that needs values: Gauss's rule on the tape, on the intervals that SciPy chooses."""
    low, high = (x if followed(x) and np.isfinite(x.item()) else x.item() for x in (a, b))

    def weighted(u: float, low: Any, high: Any) -> Any:
        """On [0, 1]. The substitution flattens singularities at the ends."""
        finite, (s, slope) = np.isfinite(values([low, high])), (u * u * (3 - 2 * u), 6 * u * (1 - u))
        if not 0 < s < 1:
            return 0 * weighted(0.5, low, high)
        if finite.all():
            return f(low + (high - low) * s) * ((high - low) * slope)
        if finite.any():
            start, sign = (low, np.sign(high)) if finite[0] else (high, np.sign(low))
            return f(start + sign * s / (1 - s)) * (sign * (1 if finite[0] else -1) * slope / (1 - s) ** 2)
        return f(1 / (1 - s) - 1 / s) * ((np.sign(high) - np.sign(low)) / 2 * slope * (1 / (1 - s) ** 2 + 1 / s**2))

    ends = values([low, high])
    inside = [(x - ends[0]) / (ends[1] - ends[0]) for x in subdivision.points or () if min(ends) < x < max(ends)]
    points = [0.5 - np.sin(np.arcsin(1 - 2 * s) / 3) for s in inside] if np.isfinite(ends).all() else []
    with paused(*thread.log.listeners):
        options = {"epsrel": subdivision.epsrel, "limit": 4 * subdivision.limit, "points": [0.5, *points]}
        info = scipy.integrate.quad_vec(Callback(lambda u: weighted(u, *ends)), 0, 1, full_output=True, **options)[2]
    rules = [fixed_quad(lambda us: _each(weighted, us, low, high), *piece, n=NODES)[0] for piece in info.intervals]
    return ops.sum(ops.stack(rules), 0)


def _each(function: Function, points: np.ndarray, *args: Any) -> Tensor:
    return ops.stack([ops.asarray(function(x, *args)) for x in points.tolist()], -1)


def _points(points: Any) -> tuple[float, ...] | None:
    return None if points is None else tuple(np.ravel(values(points)).tolist())


@stands_for(scipy.integrate.quad, always=True)
def quad(func: Any, a: Any, b: Any, args: Any = (), **options: Any) -> Any:
    """SciPy's integral and its error. The first has the derivatives of the exact integral."""
    extra, weight = as_tuple(args), options.get("weight")
    wvar, options = setting(options.get("wvar"), "quad", "wvar"), values(options)
    if isinstance(func, scipy.LowLevelCallable):
        return scipy.integrate.quad(func, *setting((a, b, extra), "quad of a LowLevelCallable", "args"), **options)
    if weight is not None:  # the weight moves with the limits, or is singular there
        a, b = setting(a, "quad with a weight", "a"), setting(b, "quad with a weight", "b")
    eager_only("quad", full_output=options.get("full_output"))
    tolerance = min(max(options.get("epsrel", 1.49e-8), 1e-13), 1e-6)
    wvar = tuple(np.ravel(wvar).tolist()) if np.ndim(wvar) else wvar
    subdivision = Subdivision(tolerance, options.get("limit", 50), _points(options.get("points")), weight, wvar)

    def run(f: Function, a: Any, b: Any) -> Any:
        return scipy.integrate.quad(f, a, b, **options)

    return _integral("quad", run, lambda x: func(x, *extra), (a, b), subdivision, scalar=True)


@stands_for(scipy.integrate.quad_vec, always=True)
def quad_vec(f: Function, a: Any, b: Any, args: Any = (), **options: Any) -> Any:
    """`quad` for a function that returns an array."""
    extra, options = as_tuple(args), values(options)
    if unobserved() and options.get("workers", 1) != 1:  # other processes need the function itself
        return scipy.integrate.quad_vec(f, *values((a, b)), args=values(extra), **options)
    eager_only("quad_vec", full_output=options.get("full_output"))
    tolerance = min(max(options.get("epsrel", 1e-8), 1e-13), 1e-6)
    subdivision = Subdivision(tolerance, min(options.get("limit", 200), 1000), _points(options.get("points")))

    def run(f: Function, a: Any, b: Any) -> Any:
        return scipy.integrate.quad_vec(f, a, b, **options | {"workers": 1})

    return _integral("quad_vec", run, lambda x: f(x, *extra), (a, b), subdivision, scalar=False)


def _nested(func: Function, limits: Any, args: Any, options: dict[str, Any], *outer: Any) -> Any:
    """The integral over the outermost variable left. The function takes the innermost first, and limits the last."""
    a, b = (limit(*outer) if callable(limit) else limit for limit in limits[0])
    if len(limits) == 1:
        return quad(func, a, b, (*outer[::-1], *args), **options)
    return quad(lambda x: _nested(func, limits[1:], args, options, *outer, x)[0], a, b, **options)


@stands_for(scipy.integrate.dblquad, always=True)
def dblquad(func: Function, a: Any, b: Any, gfun: Any, hfun: Any, args: Any = (), **options: Any) -> Any:
    """A double integral of `func(y, x)`. The error is that of the outer integral."""
    return _nested(func, [(a, b), (gfun, hfun)], args, options)


@stands_for(scipy.integrate.tplquad, always=True)
def tplquad(
    func: Function, a: Any, b: Any, gfun: Any, hfun: Any, qfun: Any, rfun: Any, args: Any = (), **options: Any
) -> Any:
    """A triple integral of `func(z, y, x)`. The error is that of the outer integral."""
    return _nested(func, [(a, b), (gfun, hfun), (qfun, rfun)], args, options)


@stands_for(scipy.integrate.fixed_quad, always=True)
def fixed_quad(func: Function, a: Any, b: Any, args: Any = (), n: int = 5) -> tuple[Any, None]:
    """Gauss's rule with `n` nodes, at all of which the function is called at once."""
    nodes, weights = scipy.special.roots_legendre(n)
    if any(not (isinstance(x, Tensor) and thread.log.tracing) and np.isinf(values(x)) for x in (a, b)):
        raise ValueError("Gaussian quadrature is only available for finite limits.")
    return (b - a) / 2 * (weights * func(a + (b - a) * (nodes + 1) / 2, *args)).sum(-1), None
