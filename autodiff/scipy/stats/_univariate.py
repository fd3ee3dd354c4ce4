"""Distributions of one variable: location, scale, support and invalid parameters, around the standard formulas."""

import functools
from collections.abc import Callable
from math import inf, nan
from typing import Any

import numpy as np
import scipy.stats

from autodiff import boundary
from autodiff.dispatch.counterparts import adopted
from autodiff.dispatch.refusals import HoldsTensors, followed, holds_tensors, is_live, on_values, refusal
from autodiff.guards import declare_constant
from autodiff.scipy._objects import refuse_traced_draws
from autodiff.scipy.stats._formulas import standard_form
from tape import ops
from tape.errors import GradientError, TraceError
from tape.ir.types import float64
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor


def _operand(x: Any) -> Any:
    """In float64, as SciPy computes. A Tensor is copied, since a formula may work in place."""
    if not holds_tensors(x):
        return np.asarray(x, float64)[()]
    return x if isinstance(x, Tensor) and x._is_scalar() and x.dtype == float64 else ops.array(x, float64)


class _Member:
    """One distribution of a family, or an array of them. The methods are SciPy's, on Tensors."""

    def __init__(self, family: Any, *args: Any, **kwds: Any) -> None:
        shapes, loc, scale = family._parse_args(*args, **kwds)
        self.form, self.discrete = standard_form(family), isinstance(family, scipy.stats.rv_discrete)
        self.shapes = tuple(map(_operand, shapes))
        self.loc, scale = (float(x) if isinstance(x, float | int) else _operand(x) for x in (loc, scale))
        valid = scale > 0
        if shapes:
            valid = self.form._argcheck(*self.shapes) if valid is True else valid & self.form._argcheck(*self.shapes)
        # `scale` carries NaN to every result whose parameters are invalid, and has the shape of all of them.
        self.given_scale, self.scale = scale, ops.where(valid, scale, nan)
        if shapes and any(x.ndim for x in self.shapes):
            self.scale = ops.expanded(self.scale, np.broadcast_shapes(*[x.shape for x in (self.scale, *self.shapes)]))

    def _offset(self, x: Any) -> Any:
        x = x if isinstance(x, Tensor) and x.dtype == float64 else _operand(x)
        if type(self.loc) is float and self.loc == 0:
            return x
        return ops.subtract(x, self.loc) if isinstance(self.loc, Tensor) else x - self.loc

    def _is_inside(self, z: Any) -> Any:
        if not self.discrete:
            return self.form._support_mask(z, *self.shapes)
        low, high = self.form._get_support(*self.shapes)
        return (z >= low) & (z <= high) & self.form._nonzero(z, *self.shapes) & (abs(z) < inf)

    def _is_surely_inside(self, offset: Any) -> bool:
        """Whether constants show that every point is in the support. Masking would double a likelihood's time."""
        if isinstance(offset, Tensor) or holds_tensors(bounds := self.form._get_support(*self.shapes)):
            return False
        if not isinstance(self.given_scale, Tensor):
            offset = offset if self.discrete else offset / self.given_scale
        elif not all(
            isinstance(bound, float | int) and abs(bound) in (0, inf) for bound in bounds
        ):  # no scale moves those
            return False
        inside = self._is_inside(offset)
        return not isinstance(inside, Tensor) and bool(inside.all())

    def _density(self, name: str, outside: float, x: Any) -> Tensor:
        offset = self._offset(x)
        z = ops.divide(offset, self.scale)
        value = getattr(self.form, name)(z, *self.shapes)
        if self.form.is_unbounded or self._is_surely_inside(offset):
            return value * self.scale if self.discrete else value
        return ops.where(self._is_inside(z), value, ops.where(ops.isnan(z), nan, outside))

    def _tail(self, name: str, below: float, above: float, x: Any) -> Tensor:
        z, (low, high) = self._offset(x) / self.scale, self.form._get_support(*self.shapes)
        is_below = (z < low) | (z == -inf) if self.discrete else z <= low
        # A formula gets only points of the support: a NaN within one of its sums would reach second derivatives.
        middle = ops.stop_gradient(ops.where(high - low < inf, (low + high) / 2, ops.clip(0.0, low + 1, high - 1)))
        inside = ops.where(is_below | (z >= high), middle, z)
        value = getattr(self.form, name)(ops.floor(inside) if self.discrete else inside, *self.shapes)
        return ops.where(is_below, below, ops.where(z >= high, above, ops.where(ops.isnan(z), nan, value)))

    def _quantile(self, name: str, q: Any) -> Tensor:
        q, (low, high) = _operand(q) + ops.zeros_like(self.scale), self.form._get_support(*self.shapes)
        first, last = (low - self.discrete, high)[:: 1 if name == "_ppf" else -1]
        is_inside = (q > 0) & (q < 1)
        z = ops.where(is_inside, getattr(self.form, name)(ops.where(is_inside, q, 0.5), *self.shapes), nan)
        return self._placed(ops.where(q == 0, first, ops.where(q == 1, last, z)))

    def _placed(self, z: Any) -> Tensor:
        """`z * scale + loc`. An infinite one does not move."""
        return ops.where(ops.isinf(z) & (self.scale > 0), z, z * self.scale) + self.loc

    def pdf(self, x: Any) -> Tensor:
        value = self._density("_pdf", 0.0, x)
        if not self.form.is_unbounded:  # at an end of the support, the formula's slope may be 0 * inf
            value = ops.where(value == 0, 0, value)
        return value / self.scale

    def logpdf(self, x: Any) -> Tensor:
        return self._density("_logpdf", -inf, x) - ops.log(self.scale)

    def pmf(self, k: Any) -> Tensor:
        return self._density("_pmf", 0.0, k)

    def logpmf(self, k: Any) -> Tensor:
        return self._density("_logpmf", -inf, k)

    cdf = functools.partialmethod(_tail, "_cdf", 0.0, 1.0)
    logcdf = functools.partialmethod(_tail, "_logcdf", -inf, 0.0)
    sf = functools.partialmethod(_tail, "_sf", 1.0, 0.0)
    logsf = functools.partialmethod(_tail, "_logsf", 0.0, -inf)
    ppf = functools.partialmethod(_quantile, "_ppf")
    isf = functools.partialmethod(_quantile, "_isf")

    def interval(self, confidence: Any) -> tuple[Tensor, Tensor]:
        level = _operand(confidence)
        level = ops.checked(level, ~ops.logical_or(level < 0, level > 1), "alpha must be between 0 and 1 inclusive")
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def entropy(self) -> Tensor:
        return self.form._entropy(*self.shapes) + ops.log(self.scale) + ops.zeros_like(self.loc)

    def support(self) -> tuple[Tensor, ...]:
        return tuple(map(self._placed, self.form._get_support(*self.shapes)))

    def median(self) -> Tensor:
        return self.ppf(0.5)

    def _moment(self, index: int) -> Any:
        """The mean or the variance of the standard form."""
        wanted = {"moments": "mv"} if self.form._stats_has_moments else {}
        if (found := self.form._stats(*self.shapes, **wanted)[index]) is not None:
            return found
        raw = self.form._munp(index + 1, *self.shapes)
        return ops.where(ops.isinf(mean := self._moment(0)), inf, raw - mean**2) if index else raw

    def mean(self) -> Tensor:
        return self._placed(self._moment(0))

    def var(self) -> Tensor:
        return self._moment(1) * self.scale**2 + ops.zeros_like(self.loc)

    def std(self) -> Tensor:
        return ops.sqrt(self.var())


# The methods that we differentiate, and the name of the argument, if any, that each takes before the parameters.
METHODS = {
    **dict.fromkeys(["pdf", "logpdf", "cdf", "logcdf", "sf", "logsf"], "x"),
    **{"pmf": "k", "logpmf": "k", "ppf": "q", "isf": "q", "interval": "confidence"},
    **dict.fromkeys(["entropy", "mean", "median", "std", "support", "var"], ""),
}
_OPAQUE = "SciPy computes it in a way that a tape cannot follow."


def _method(family: Any, name: str) -> Callable[..., Any]:
    theirs, label = getattr(family, name), f"scipy.stats.{family.name}.{name}"
    discrete = isinstance(family, scipy.stats.rv_discrete)
    first = "k" if discrete and METHODS[name] == "x" else METHODS[name]
    is_generic = theirs.__func__ is getattr(scipy.stats.rv_discrete if discrete else scipy.stats.rv_continuous, name)

    def ours(*args: Any, **kwds: Any) -> Any:
        if not is_generic:
            raise NotImplementedError
        leading, rest = ([kwds.pop(first)], args) if first in kwds else (args[: bool(first)], args[bool(first) :])
        with np.errstate(all="ignore"):  # a formula runs outside its support too
            return getattr(_Member(family, *rest, **kwds), name)(*leading)

    @functools.wraps(theirs)
    def method(*args: Any, **kwds: Any) -> Any:
        if not holds_tensors(*args, *kwds.values()):
            return theirs(*args, **kwds)
        if thread.log.tracing or thread.log.listeners:
            try:
                return ours(*args, **kwds)
            except (GradientError, NotImplementedError):
                if followed(*args, *kwds.values()):
                    raise refusal(label, _OPAQUE) from None
            except (TraceError, TypeError, ValueError, LookupError, AttributeError):
                pass  # SciPy raises its own error for bad arguments; if it has none, the formula is at fault
        return adopted(on_values(theirs, args, kwds, label, _OPAQUE))

    return boundary.boundary(method)


class Distribution:
    """One of SciPy's families of distributions. Calling it fixes the parameters. What is not listed is SciPy's."""

    def __init__(self, family: Any) -> None:
        self._family, self.__doc__ = family, family.__doc__
        vars(self).update({name: _method(family, name) for name in METHODS if hasattr(family, name)})

    def __call__(self, *args: Any, **kwds: Any) -> "Frozen":
        self._family._parse_args(*args, **kwds)  # a wrong call raises TypeError
        return Frozen(self, args, kwds)

    freeze = __call__

    def nnlf(self, theta: Any, x: Any) -> Any:
        """The negative log-likelihood of the parameters `theta`, which is infinite where they are invalid."""
        if not holds_tensors(theta, x):
            return self._family.nnlf(theta, x)
        discrete = isinstance(self._family, scipy.stats.rv_discrete)
        total = -ops.sum((self.logpmf if discrete else self.logpdf)(x, *theta), 0)
        return ops.where(ops.isnan(total), inf, total)

    def rvs(self, *args: Any, **kwds: Any) -> Any:
        """SciPy's draws. They have derivatives by the location and the scale."""
        refuse_traced_draws(kwds.get("random_state"))
        if isinstance(self._family, scipy.stats.rv_discrete) or not is_live(*args, *kwds.values()):
            return self._family.rvs(*args, **kwds)
        state, size = kwds.pop("random_state", None), kwds.pop("size", None)
        count = self._family.numargs + 2
        member, size = _Member(self._family, *args[:count], **kwds), args[count] if len(args) > count else size
        if type(self._family).rvs is not scipy.stats.rv_continuous.rvs or followed(member.shapes):
            raise refusal(f"scipy.stats.{self._family.name}.rvs", "use ad.random, or ppf of uniform draws.")
        size = np.broadcast_shapes(np.shape(member.loc), member.scale.shape) if size is None else size
        scale = ops.checked(member.scale, member.scale > 0, "Domain error in arguments")
        return self._family.rvs(*member.shapes, size=size, random_state=state) * scale + member.loc

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_family"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._family.name,)


class Frozen(HoldsTensors):
    """A distribution whose parameters are fixed."""

    def __init__(self, dist: Distribution, args: tuple[Any, ...], kwds: dict[str, Any]) -> None:
        self.dist, self.args, self.kwds = dist, args, kwds

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        state = vars(self).get("random_state") if random_state is None else random_state
        return self.dist.rvs(*self.args, **self.kwds, size=size, random_state=state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in METHODS:
            return getattr(self.dist._family(*self.args, **self.kwds), name)
        method, count = getattr(self.dist, name), int(bool(METHODS[name]))

        def bound(*args: Any, **kwds: Any) -> Any:
            if len(args) + len(kwds) != count:
                raise TypeError(f"{name}() of a frozen distribution takes {count} argument{'s' * (count != 1)}")
            return method(*args, *kwds.values(), *self.args, **self.kwds)

        return bound


declare_constant(Distribution)
DISTRIBUTIONS = {
    name: Distribution(family)
    for name, family in vars(scipy.stats).items()
    if isinstance(family, scipy.stats.rv_continuous | scipy.stats.rv_discrete)
}


def _named(name: str) -> Distribution:
    return DISTRIBUTIONS[name]
