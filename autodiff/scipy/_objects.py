"""Objects of ours that stand for one of SciPy's, such as a spline, and hand to it whatever needs no gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import arrays
from autodiff.arrays.operands import inexact
from autodiff.dispatch.counterparts import adopted
from autodiff.dispatch.refusals import HoldsTensors, followed, holds_tensors, is_live, on_values, refusal, unlabelled


def kept(x: Any, ndmin: int = 0) -> Any:
    """A copy of an argument, in floating point, for an object to keep. It is a Tensor only if it has to be."""
    if is_live(x):
        return arrays.array(inexact(x), ndmin=ndmin)
    x = np.array(x, ndmin=ndmin)
    return x if x.dtype.kind in "fc" else x.astype(float)


class StandIn(HoldsTensors):
    """The attributes that a subclass lacks are those of SciPy's object with the same values."""

    def _scipy(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not vars(self):
            raise AttributeError(name)
        if followed(self):
            raise refusal(f"{type(self).__name__}.{name}", "it is not supported with Tensors.")
        return getattr(self._scipy(), name)


def on_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method of a StandIn. SciPy's runs in its place, unless a tape or a trace needs ours."""

    @functools.wraps(method)
    def either(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        if is_live(self, *args, *kwargs.values()):
            return method(self, *map(unlabelled, args), **kwargs)
        result = on_values(getattr(self._scipy(), method.__name__), args, kwargs, method.__name__, "")
        return adopted(result) if holds_tensors(*vars(self).values(), *args, *kwargs.values()) else result

    return either
