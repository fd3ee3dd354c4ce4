"""Objects of ours that stand for one of SciPy's, such as a spline, and hand to it whatever needs no gradient."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import arrays
from autodiff.arrays.operands import inexact
from autodiff.dispatch.counterparts import adopted
from autodiff.dispatch.refusals import HoldsTensors, followed, holds_tensors, is_live, on_values, refusal, unlabelled
from tape.errors import TraceError
from tape.recorder.log import thread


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


def in_scipy(theirs: Callable[..., Any], kind: type, wrap: Callable[[Any], Any]) -> Callable[..., Any]:
    """One of SciPy's functions that takes or returns objects of the class `kind`. `wrap` makes ours of one."""

    def unwrapped(x: Any) -> Any:
        if isinstance(x, list | tuple) and any(isinstance(item, StandIn) for item in x):
            return list(map(unwrapped, x))
        return x._scipy() if isinstance(x, StandIn) else x

    def wrapped(x: Any) -> Any:
        return tuple(map(wrapped, x)) if type(x) is tuple else wrap(x) if isinstance(x, kind) else x

    @functools.wraps(theirs, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if followed(*args, *kwargs.values()):
            raise refusal(theirs.__name__, "it is not supported with Tensors.")
        options = {key: unwrapped(x) for key, x in kwargs.items()}
        return wrapped(on_values(theirs, tuple(map(unwrapped, args)), options, theirs.__name__, ""))

    return function


def refuse_traced_draws(random_state: Any) -> None:
    """Guards do not look inside our objects, so they would miss SciPy's draws from the global generator."""
    if random_state is None and thread.log.tracing:
        raise TraceError("a trace would repeat these draws. Pass a generator, or draw outside and pass the results in.")


def on_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method of a StandIn. SciPy's runs in its place, unless a tape or a trace needs ours."""

    @functools.wraps(method)
    def either(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        if is_live(self, *args, *kwargs.values()):
            return method(self, *map(unlabelled, args), **kwargs)
        result = on_values(getattr(self._scipy(), method.__name__), args, kwargs, method.__name__, "")
        return adopted(result) if holds_tensors(*vars(self).values(), *args, *kwargs.values()) else result

    return either
