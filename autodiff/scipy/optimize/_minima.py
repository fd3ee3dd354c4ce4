"""Minima of functions of one variable and of several."""

from typing import Any

import numpy as np
import scipy.optimize

from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import holds_tensors
from autodiff.scipy._callbacks import COUNT, FLAG, REAL, Function, as_tuple, doubles, eager_only, values
from autodiff.scipy.optimize._solutions import (
    boxed,
    found_by,
    gradient_of,
    jacobian_of,
    minimum,
    stakes,
    watched,
    with_gradient,
)
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = ["Bounds", "LinearConstraint", "minimize", "minimize_scalar"]

DERIVATIVE_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")
NEEDS_HESSIAN, NEEDS_PRODUCTS = ("dogleg", "trust-exact"), ("newton-cg", "trust-ncg", "trust-krylov")
BY_PRODUCTS = ("jac", "hess", "hess_inv", "final_simplex", "direc", "multipliers", "v", "constr", "lagrangian_grad")


class Bounds(scipy.optimize.Bounds):
    """Bounds on the variables, which may be Tensors."""

    def __init__(self, lb: Any = -np.inf, ub: Any = np.inf, keep_feasible: Any = False) -> None:
        if holds_tensors(lb, ub):
            self.lb, self.ub, self.keep_feasible = doubles(lb), doubles(ub), keep_feasible
        else:
            super().__init__(lb, ub, keep_feasible)


class LinearConstraint(scipy.optimize.LinearConstraint):
    """`lb <= A @ x <= ub`, where each may be a Tensor."""

    def __init__(self, A: Any, lb: Any = -np.inf, ub: Any = np.inf, keep_feasible: Any = False) -> None:
        if holds_tensors(A, lb, ub):
            self.A, self.lb, self.ub, self.keep_feasible = ops.array(A, ndmin=2), lb, ub, keep_feasible
        else:
            super().__init__(A, lb, ub, keep_feasible)


def _box(bounds: Any) -> list[Any]:
    """The lower bounds, and the upper."""
    if bounds is None or isinstance(bounds, scipy.optimize.Bounds):
        return [-np.inf, np.inf] if bounds is None else [bounds.lb, bounds.ub]
    return [
        [sign * np.inf if pair[side] is None else pair[side] for pair in bounds] for side, sign in enumerate([-1, 1])
    ]


class _Constraint:
    """Any of SciPy's three kinds, as `low <= level(x) <= high`."""

    def __init__(self, given: Any) -> None:
        self.given, self.jac = given, None
        if isinstance(given, dict):
            args, self.limits = given.get("args", ()), [0, 0 if given["type"].lower() == "eq" else np.inf]
            self.level: Function = lambda x: given["fun"](x, *args)
            self.jac = given.get("jac") and (lambda x: given["jac"](x, *args))
        elif isinstance(given, scipy.optimize.LinearConstraint):
            matrix = given.A.toarray() if scipy.sparse.issparse(given.A) else given.A
            self.level, self.jac, self.limits = lambda x: matrix @ x, lambda x: matrix, [given.lb, given.ub]
        else:
            self.level, self.jac, self.limits = given.fun, callable(given.jac) and given.jac, [given.lb, given.ub]

    def for_scipy(self, level: Function, jac: Function | None, limits: Any, x0: Any) -> Any:
        given, (low, high) = self.given, limits
        if isinstance(given, dict):
            return {"type": given["type"], "fun": level} | ({"jac": jac} if jac else {})
        if isinstance(given, scipy.optimize.LinearConstraint):
            return scipy.optimize.LinearConstraint(jac(x0), low, high, given.keep_feasible)  # type: ignore[misc]
        return scipy.optimize.NonlinearConstraint(level, low, high, jac or given.jac, given.hess, given.keep_feasible)

    def margins(self) -> list[tuple[Function, Any]]:
        """Each side's function that must not be negative, and where it must be zero."""
        low, high = map(doubles, self.limits)

        def above(x: Tensor) -> Tensor:
            return ops.where(ops.isinf(low), 1, doubles(self.level(x)) - low)

        def below(x: Tensor) -> Tensor:
            return ops.where(ops.isinf(high) | (low == high), 1, high - doubles(self.level(x)))

        return [(above, low == high), *[(below, False)] * (not isinstance(self.given, dict))]


@stands_for(scipy.optimize.minimize, always=True)
def minimize(
    fun: Function,
    x0: Any,
    args: Any = (),
    method: Any = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    **options: Any,
) -> Any:
    """SciPy's result. `x`, `fun` and `jac` are differentiable in whatever the functions and the bounds depend on."""
    eager_only("minimize", callback=options.get("callback"))
    extra, start, box = as_tuple(args), ops.array(doubles(x0), ndmin=1), _box(bounds)
    listed = constraints if isinstance(constraints, list | tuple) else [] if constraints is None else [constraints]
    rules, name, vector = list(map(_Constraint, listed)), method.lower() if isinstance(method, str) else "", start.type

    def bound(function: Function) -> Function:
        return lambda *given: function(*given, *extra)

    def f(x: Any) -> Any:
        return fun(x, *extra)[0] if jac is True else fun(x, *extra)

    users = {"fun": fun, "jac": jac, "hess": hess, "hessp": hessp}
    given = {key: (bound(g), *[vector] * (1 + (key == "hessp"))) for key, g in users.items() if callable(g)}
    ours: dict[str, tuple[Any, ...]] = {}
    smooth = name not in DERIVATIVE_FREE and not callable(method)
    if smooth and not jac:
        ours["both"] = with_gradient(watched(f)), vector
    if hess is None and name in NEEDS_HESSIAN:
        ours["hess"] = jacobian_of(gradient_of(watched(f))), vector
    elif hess is None and hessp is None and name in NEEDS_PRODUCTS:
        slope = gradient_of(watched(f))
        ours["hessp"] = lambda x, p: gradient_of(lambda x: ops.sum(slope(x) * p))(x), vector, vector
    for i, rule in enumerate(rules):
        given[f"level{i}"] = rule.level, vector
        if rule.jac or smooth:
            (given if rule.jac else ours)[f"slope{i}"] = rule.jac or jacobian_of(watched(rule.level)), vector

    def solve(x0: Any, low: Any, high: Any, *limits: Any, **functions: Any) -> Any:
        theirs = [
            rule.for_scipy(functions.pop(f"level{i}"), functions.pop(f"slope{i}", None), limits[2 * i :][:2], x0)
            for i, rule in enumerate(rules)
        ]
        if "both" in functions:
            functions |= {"fun": functions.pop("both"), "jac": True}
        within = None if bounds is None else scipy.optimize.Bounds(low, high, getattr(bounds, "keep_feasible", False))
        settings = {"x0": x0, "method": method, "bounds": within, "constraints": theirs}
        return scipy.optimize.minimize(**users | functions, **settings, **values(options))

    limits = [limit for rule in rules for limit in rule.limits]
    fields = {"x": vector, "success": FLAG} | dict.fromkeys(["status", "nfev", *["nit"] * (name != "cobyla")], COUNT)
    found = found_by("minimize", solve, [start, *box, *limits], fields, given, ours)
    live, is_tensor = stakes([f, *[rule.level for rule in rules]], found["x"], *box, *limits)
    if not live:
        return boxed(found) if is_tensor or holds_tensors(x0) else found
    result = boxed(found, *BY_PRODUCTS)
    result.x = minimum("minimize", f, result.x, box[0], box[1], [pair for rule in rules for pair in rule.margins()])
    result.fun = ops.reshape(ops.asarray(f(ops.copy(result.x))), ())
    if smooth:
        result["grad" if name == "trust-constr" else "jac"] = gradient_of(f)(result.x)
    return result


@stands_for(scipy.optimize.minimize_scalar, always=True)
def minimize_scalar(fun: Function, bracket: Any = None, bounds: Any = None, args: Any = (), **options: Any) -> Any:
    """SciPy's result, whose `x` and `fun` are differentiable."""
    starts = {key: x for key, x in {"bracket": bracket, "bounds": bounds}.items() if x is not None}

    def f(x: Any) -> Any:
        return fun(x, *as_tuple(args))

    def solve(*given: Any, f: Function) -> Any:
        return scipy.optimize.minimize_scalar(f, **dict(zip(starts, given, strict=True)), **values(options))

    fields = {"x": REAL, "success": FLAG, "nit": COUNT, "nfev": COUNT}
    found = found_by("minimize_scalar", solve, [*starts.values()], fields, {"f": (f, REAL)}, {})
    live, is_tensor = stakes([f], found["x"], bounds)
    if not live:
        return boxed(found) if is_tensor else found
    result = boxed(found)
    result.x = minimum("minimize_scalar", f, result.x, *((-np.inf, np.inf) if bounds is None else bounds))
    result.fun = ops.asarray(f(ops.copy(result.x)))
    return result
