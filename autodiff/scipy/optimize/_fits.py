"""Least squares."""

import inspect
from typing import Any

import numpy as np
import scipy.optimize

from autodiff import linalg
from autodiff.dispatch.mirrors import stands_for
from autodiff.dispatch.refusals import holds_tensors, refusal
from autodiff.scipy._callbacks import COUNT, FLAG, REAL, Function, doubles, eager_only, setting, solved, values
from autodiff.scipy.optimize._solutions import boxed, found_by, gradient_of, jacobian_of, minimum, stakes, watched
from tape import ops
from tape.recorder.tensor import Tensor

__all__ = ["curve_fit", "least_squares", "nnls"]

LOSSES: dict[str, Function] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (ops.sqrt(1 + z) - 1),
    "huber": lambda z: ops.where(z <= 1, z, 2 * ops.sqrt(z) - 1),
    "cauchy": ops.log1p,
    "arctan": ops.atan,
}


def _box(bounds: Any) -> list[Any]:
    return [bounds.lb, bounds.ub] if isinstance(bounds, scipy.optimize.Bounds) else list(bounds)


def _cost(residuals: Function, loss: Any, scale: Any) -> Function:
    if callable(loss):
        raise refusal("least_squares", "a function for `loss` is not supported with Tensors. Use minimize.")
    return lambda x: ops.sum(LOSSES[loss]((doubles(residuals(x)) / scale) ** 2)) * scale**2 / 2


@stands_for(scipy.optimize.least_squares, always=True)
def least_squares(
    fun: Function, x0: Any, jac: Any = "2-point", bounds: Any = (-np.inf, np.inf), f_scale: Any = 1.0, **options: Any
) -> Any:
    """SciPy's result. Its `x`, `cost`, `fun`, `grad`, and with the linear loss `jac`, are differentiable."""
    eager_only("least_squares", callback=options.get("callback"))
    args, kwargs, loss = options.pop("args", ()), options.pop("kwargs", None) or {}, options.get("loss", "linear")
    start, box = ops.array(doubles(x0), ndmin=1), _box(bounds)

    def f(x: Any) -> Any:
        return fun(x, *args, **kwargs)

    def solve(x0: Any, low: Any, high: Any, scale: Any, fun: Function, jac: Any = jac) -> Any:
        return scipy.optimize.least_squares(fun, x0, jac, (low, high), f_scale=scale, **values(options))

    given, ours = {"fun": (f, start.type)}, {}
    if callable(jac):
        given["jac"] = lambda x: jac(x, *args, **kwargs), start.type
    elif jac == "2-point" and options.get("jac_sparsity") is None:
        ours["jac"] = jacobian_of(watched(f)), start.type
    fields = {"x": start.type, "success": FLAG, "status": COUNT, "nfev": COUNT}
    found = found_by("least_squares", solve, [start, *box, f_scale], fields, given, ours)
    live, is_tensor = stakes([f], found["x"], *box, f_scale)
    if not live:
        return boxed(found) if is_tensor or holds_tensors(x0) else found
    result, cost = boxed(found, "jac"), _cost(f, loss, f_scale)
    result.x = x = minimum("least_squares", cost, result.x, *box)
    result.update(cost=cost(ops.copy(x)), fun=ops.array(f(ops.copy(x)), ndmin=1), grad=gradient_of(cost)(x))
    if loss == "linear" and options.get("jac_sparsity") is None:
        result.jac = jacobian_of(f)(x)
    return result


@stands_for(scipy.optimize.curve_fit, always=True)
def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = (-np.inf, np.inf),
    jac: Any = None,
    **options: Any,
) -> Any:
    """SciPy's parameters and their covariance, differentiable in the data, `sigma` and whatever `f` closes over."""
    eager_only("curve_fit", full_output=options.get("full_output"))
    if isinstance(xdata, list | tuple | np.ndarray):
        xdata = doubles(xdata) if holds_tensors(xdata) else np.asarray(xdata, float)
    box, given = _box(bounds), [] if sigma is None else [sigma]
    count = _parameter_count(f) if p0 is None else doubles(p0).size
    vector = REAL.with_shape((count,))
    model = lambda p: f(xdata, *p)  # noqa: E731

    def solve(y: Any, low: Any, high: Any, *rest: Any, model: Function, jac: Any = jac) -> dict[str, Any]:
        start = np.broadcast_to(_inside(low, high), count) if p0 is None else rest[-1]
        slopes = (lambda _, *p: jac(np.array(p))) if callable(jac) else jac
        noise, fitted = rest[0] if given else None, lambda _, *p: model(np.array(p))
        settings = {"bounds": (low, high), "jac": slopes, **values(options)}
        found = scipy.optimize.curve_fit(fitted, np.zeros(np.shape(y)), y, start, noise, absolute_sigma, **settings)
        return {"x": found[0], "all": found}

    if options.get("nan_policy") == "omit":  # SciPy has to see the data to leave some out
        arguments = setting((xdata, ydata, p0, sigma, absolute_sigma), "curve_fit with nan_policy='omit'", "ydata")
        return scipy.optimize.curve_fit(f, *arguments, bounds=values(box), jac=jac, **values(options))
    users = {"model": (model, vector)} | ({"jac": (lambda p: jac(xdata, *p), vector)} if callable(jac) else {})
    inputs, ours = (
        [ydata, *box, *given, *[p0] * (p0 is not None)],
        {} if jac else {"jac": (jacobian_of(watched(model)), vector)},
    )
    found = found_by("curve_fit", solve, inputs, {"x": vector}, users, ours)
    live, is_tensor = stakes([model], found["x"], ydata, sigma, *box)
    if not live:
        return (*map(doubles, found["all"][:2]), *found["all"][2:]) if is_tensor else found["all"]
    for key, default in (("full_output", False), ("loss", "linear")):
        if options.get(key, default) != default:
            raise refusal("curve_fit", f"its argument `{key}` is not supported with Tensors. Use least_squares.")
    noise = doubles(1.0 if sigma is None else sigma)
    factor = linalg.cholesky(noise) if noise.ndim == 2 else None

    def residuals(p: Tensor) -> Tensor:
        misfit = model(p) - doubles(ydata)
        return misfit / noise if factor is None else linalg.solve_triangular(factor, misfit, lower=True)

    cost = _cost(residuals, "linear", 1.0)
    best = minimum("curve_fit", cost, doubles(found["x"]), *box)
    inverse = linalg.pinv(jacobian_of(residuals)(best))
    spare = inverse.shape[1] - count
    variance = 1 if absolute_sigma else 2 * cost(best) / spare if spare > 0 else np.inf
    return best, inverse @ inverse.T * variance


def _parameter_count(f: Function) -> int:
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in inspect.signature(f).parameters.values()) - 1
    if count < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    return count


def _inside(low: Any, high: Any) -> np.ndarray:
    """SciPy's first guess: the middle of two bounds, one away from a single bound, and otherwise one."""
    finite = np.isfinite(low), np.isfinite(high)
    low, high = np.where(finite[0], low, 0), np.where(finite[1], high, 0)
    return np.select([finite[0] & finite[1], *finite], [(low + high) / 2, low + 1, high - 1], 1.0)


@stands_for(scipy.optimize.nnls)
def nnls(A: Any, b: Any, maxiter: int | None = None) -> tuple[Tensor, Tensor]:
    """The `x >= 0` that minimises `norm(A @ x - b)`, and that norm."""
    A, b = doubles(A), ops.reshape(doubles(b), -1)

    def solve(A: Any, b: Any) -> dict[str, Any]:
        return {"x": scipy.optimize.nnls(A, b, maxiter=maxiter)[0]}

    positive = ops.asarray(solved("nnls", solve, [A, b], {"x": b.type.with_shape(A.shape[1:])})["x"]) > 0
    x = ops.where(positive, linalg.pinv(ops.where(positive, A, 0)) @ b, 0)
    return x, linalg.norm(A @ x - b)
