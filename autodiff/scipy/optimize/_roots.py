"""Roots of one equation and of systems."""

from typing import Any

import numpy as np
import scipy.optimize

from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import holds_tensors
from autodiff.scipy._callbacks import COUNT, FLAG, REAL, Function, as_tuple, doubles, eager_only, values
from autodiff.scipy.optimize._solutions import (
    boxed,
    elementwise_root,
    found_by,
    implicit_solution,
    jacobian_of,
    minimum,
    stakes,
    watched,
)
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = ["bisect", "brenth", "brentq", "fixed_point", "fsolve", "newton", "ridder", "root", "root_scalar", "toms748"]


def _bound(function: Function, args: Any) -> Function:
    return lambda x: function(x, *as_tuple(args))


def _separate_roots(name: str, run: Function, functions: dict[str, Function], starts: list[Any], full: Any) -> Any:
    """`run(*starts, **functions)` gives a root of `functions["f"]`, or with `full` a tuple that begins with one."""
    eager_only(name, full_output=full)
    type_ = doubles(starts[0]).type

    def solve(*starts: Any, **functions: Function) -> dict[str, Any]:
        found = run(*starts, **functions)
        return {"x": found[0] if full else found, "all": found}

    found = found_by(name, solve, starts, {"x": type_}, {key: (f, type_) for key, f in functions.items()}, {})
    live, is_tensor = stakes([functions["f"]], found["x"])
    if not (is_tensor or holds_tensors(*starts)):
        return found["all"]
    x = elementwise_root(name, functions["f"], doubles(found["x"])) if live else doubles(found["x"])
    if not full:
        return x
    if x.ndim:
        return found["all"]._replace(root=x)
    found["all"][1].root = x
    return x, found["all"][1]


def _bracketing(theirs: Function) -> Function:
    @stands_for(theirs, always=True)
    def solver(f: Function, a: Any, b: Any, args: Any = (), **options: Any) -> Any:
        """SciPy's root between `a` and `b`, differentiable in `args` and in whatever `f` closes over."""

        def run(a: Any, b: Any, f: Function) -> Any:
            return theirs(f, a, b, **values(options))

        return _separate_roots(theirs.__name__, run, {"f": _bound(f, args)}, [a, b], options.get("full_output"))

    return solver


bisect, brenth, brentq, ridder, toms748 = (
    _bracketing(getattr(scipy.optimize, name)) for name in ("bisect", "brenth", "brentq", "ridder", "toms748")
)


@stands_for(scipy.optimize.newton, always=True)
def newton(func: Function, x0: Any, fprime: Any = None, args: Any = (), **options: Any) -> Any:
    """SciPy's root near `x0`, for each element of that. Without `fprime` this is the secant method, as in SciPy."""
    given = {"f": func, "fprime": fprime, "fprime2": options.pop("fprime2", None)}
    functions = {key: _bound(f, tuple(args)) for key, f in given.items() if f is not None}
    second = [] if (x1 := options.pop("x1", None)) is None else [x1]

    def run(x0: Any, x1: Any = None, *, f: Function, **slopes: Function) -> Any:
        return scipy.optimize.newton(f, x0, x1=x1, **slopes, **values(options))

    return _separate_roots("newton", run, functions, [x0, *second], options.get("full_output"))


@stands_for(scipy.optimize.root_scalar, always=True)
def root_scalar(f: Function, args: Any = (), **options: Any) -> Any:
    """SciPy's result, whose `root` is differentiable."""
    functions = {key: _bound(g, args) for key, g in {"f": f, **options}.items() if callable(g)}
    starts = {key: x for key in ("bracket", "x0", "x1") if (x := options.get(key)) is not None}
    paired = any(options.get(key) is True for key in ("fprime", "fprime2"))
    level = (lambda x: functions["f"](x)[0]) if paired else functions["f"]
    rest = {key: x for key, x in options.items() if key not in functions and key not in starts}

    def solve(*given: Any, **functions: Function) -> Any:
        return scipy.optimize.root_scalar(**functions, **dict(zip(starts, given, strict=True)), **values(rest))

    fields = {"root": REAL, "converged": FLAG, "iterations": COUNT, "function_calls": COUNT}
    found = found_by("root_scalar", solve, [*starts.values()], fields, {k: (g, REAL) for k, g in functions.items()}, {})
    live, is_tensor = stakes([level], found["root"])
    if live:
        return boxed({**found, "root": elementwise_root("root_scalar", level, doubles(found["root"]))})
    return boxed(found) if is_tensor else found


def _system(name: str, f: Function, x: Any) -> Tensor:
    return implicit_solution(name, lambda x: [ops.asarray(f(ops.copy(x)))], [doubles(x)])[0]


@stands_for(scipy.optimize.root, always=True)
def root(fun: Function, x0: Any, args: Any = (), method: str = "hybr", jac: Any = None, **options: Any) -> Any:
    """SciPy's result for a system of equations. Its `x` and `fun` are differentiable."""
    eager_only("root", callback=options.get("callback"))
    whole, flat = _bound(fun, args), method.lower() in ("hybr", "lm")
    f = whole if callable(jac) or not jac else lambda x: whole(x)[0]
    start = ops.reshape(doubles(x0), -1) if flat else doubles(x0)
    given = {"fun": (whole, start.type)} | ({"jac": (_bound(jac, args), start.type)} if callable(jac) else {})
    inner = options.get("options") or {}
    wants = flat and not jac and not inner.get("col_deriv") and inner.get("band") is None

    def solve(x0: Any, fun: Function, jac: Any = jac) -> Any:
        return scipy.optimize.root(fun, x0, method=method, jac=jac, **values(options))

    fields = {"x": start.type, "success": FLAG} | dict.fromkeys(["status", "nfev"] if flat else [], COUNT)
    found = found_by(
        "root", solve, [start], fields, given, {"jac": (jacobian_of(watched(f)), start.type)} if wants else {}
    )
    live, is_tensor = stakes([f], found["x"])
    if not live:
        return boxed(found) if is_tensor or holds_tensors(x0) else found
    result = boxed(found, "fjac", "r", "qtf", "cov_x")
    if ops.asarray(f(ops.copy(result.x))).size == result.x.size:
        result.x = _system("root", f, result.x)
    else:  # "lm" fits more equations than unknowns
        result.x = minimum("root", lambda x: ops.sum(ops.asarray(f(x)) ** 2), result.x, -np.inf, np.inf)
    result.fun = ops.asarray(f(ops.copy(result.x)))
    return result


@stands_for(scipy.optimize.fsolve, always=True)
def fsolve(func: Function, x0: Any, args: Any = (), fprime: Any = None, full_output: Any = 0, **options: Any) -> Any:
    """SciPy's root of a system of equations."""
    f, start = _bound(func, args), ops.reshape(doubles(x0), -1)
    given = {"func": (f, start.type)} | ({"fprime": (_bound(fprime, args), start.type)} if fprime else {})
    wants = not fprime and not options.get("col_deriv") and options.get("band") is None

    def solve(x0: Any, **functions: Function) -> dict[str, Any]:
        found = scipy.optimize.fsolve(x0=x0, full_output=full_output, **functions, **values(options))
        return {"x": found[0] if full_output else found, "all": found}

    eager_only("fsolve", full_output=full_output)
    ours = {"fprime": (jacobian_of(watched(f)), start.type)} if wants else {}
    found = found_by("fsolve", solve, [start], {"x": start.type}, given, ours)
    live, is_tensor = stakes([f], found["x"])
    if not (is_tensor or holds_tensors(x0)):
        return found["all"]
    x = _system("fsolve", f, found["x"]) if live else doubles(found["x"])
    if not full_output:
        return x
    _, info, *rest = found["all"]
    return x, boxed({**info, "fvec": ops.asarray(f(ops.copy(x)))}, *["fjac", "r", "qtf"] * live), *rest


@stands_for(scipy.optimize.fixed_point, always=True)
def fixed_point(func: Function, x0: Any, args: Any = (), **options: Any) -> Any:
    """SciPy's `x` for which `func(x) == x`."""
    f, type_ = _bound(func, tuple(args)), doubles(x0).type

    def solve(x0: Any, f: Function) -> dict[str, Any]:
        return {"x": scipy.optimize.fixed_point(f, x0, **values(options))}

    x = found_by("fixed_point", solve, [x0], {"x": type_}, {"f": (f, type_)}, {})["x"]
    live, is_tensor = stakes([f], x)
    return (
        _system("fixed_point", lambda x: ops.asarray(f(ops.copy(x))) - x, x) if live else doubles(x) if is_tensor else x
    )
