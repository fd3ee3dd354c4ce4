"""`__array_function__`: NumPy's functions other than ufuncs."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import numpy as np

import autodiff
from autodiff.arrays.writing import write_result
from autodiff.dispatch.advice import remedy
from autodiff.dispatch.refusals import INTO_NDARRAY, followed, on_values, refusal, write_on_values
from tape import ops
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

Function = Callable[..., Any]

_READ_ONLY_TYPES = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}  # no need to compute
_WRITE_TO_FIRST = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
# These reach us only through `like=`, which asks for a Tensor.
_LIKE = {
    np.arange, np.array, np.asanyarray, np.asarray, np.ascontiguousarray, np.asfortranarray, np.empty, np.eye,
    np.frombuffer, np.fromfile, np.fromfunction, np.fromiter, np.fromstring, np.full, np.genfromtxt, np.identity,
    np.loadtxt, np.ones, np.require, np.tri, np.zeros,
}  # fmt: skip
_ORDER_IS_LAYOUT = {*_LIKE, np.copy, np.einsum, np.empty_like, np.full_like, np.ones_like, np.zeros_like}
_HINTS = {"overwrite_input", "subok", "writeable", "kind"}  # these only allow NumPy something, or pick an algorithm
_SYNONYMS = {"a_min": "min", "a_max": "max", "newshape": "shape"}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def _parameters(function: Function | None) -> dict[str, Parameter]:
    try:
        return dict(inspect.signature(function).parameters) if function else {}
    except ValueError:  # before NumPy 2.4, functions written in C have no signature
        return {}


class _Route:
    """One of NumPy's functions, ours of the same name if there is one, and how their parameters correspond."""

    def __init__(self, function: Function) -> None:
        module, name = function.__module__, function.__name__
        self.name = f"{module}.{name}"
        namespaces = {
            "numpy": (autodiff.arrays, autodiff.arrays.contraction, autodiff.special),
            "numpy.lib.stride_tricks": (autodiff.arrays,),
            "numpy.linalg": (autodiff.linalg,),
            "numpy.fft": (autodiff.fft,),
        }.get(module, ())
        self.ours: Any = next((getattr(space, name) for space in namespaces if hasattr(space, name)), None)
        self.our_name = f"ad.{module[6:]}.{name}" if module in ("numpy.linalg", "numpy.fft") else f"ad.{name}"
        self.theirs, mine = _parameters(function), _parameters(self.ours)
        self.places = [key for key, parameter in self.theirs.items() if parameter.kind in _POSITIONAL]
        self.keywords = {key for key, p in mine.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.any_keyword = any(p.kind is p.VAR_KEYWORD for p in mine.values())
        self.ignored = _HINTS | {"order"} if function in _ORDER_IS_LAYOUT else _HINTS
        # The leading parameters that mean the same by position, whatever their names.
        self.shared = 0
        for key, own in zip(self.places, [p for p in mine.values() if p.kind in _POSITIONAL], strict=False):
            renamed = own.kind is own.POSITIONAL_ONLY or (own.default is own.empty and own.name not in self.theirs)
            if key == "out" or not (renamed or own.name == _SYNONYMS.get(key, key)):
                break
            self.shared += 1

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments that both functions take by position, and the others by NumPy's names."""
        if not self.theirs or len(args) > len(self.places):
            return list(args), dict(kwargs)
        leading = list(args[: self.shared])
        named = dict(zip(self.places[self.shared :], args[self.shared :], strict=False)) | kwargs
        while len(leading) < self.shared and self.places[len(leading)] in named:
            leading.append(named.pop(self.places[len(leading)]))
        return leading, named

    def translated(self, named: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """The keywords for our function, and the reason, if there is one, why it cannot take the call."""
        if self.ours is None:
            return {}, remedy(*self.name.rsplit(".", 1))
        keywords = {}
        for key, value in named.items():
            default = self.theirs[key].default if key in self.theirs else Parameter.empty
            if value is default or (isinstance(value, str) and value == default):
                continue
            if (own := _SYNONYMS.get(key, key)) in self.keywords or self.any_keyword:
                keywords[own] = value
            elif key not in self.ignored:
                return {}, f"{self.our_name} takes no argument `{key}`."
        return keywords, ""


_route = functools.cache(_Route)


def array_function(self: Tensor, function: Function, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Our function while a tape or trace follows the arguments, and otherwise NumPy's on their values."""
    if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
        return NotImplemented
    result = call(function, args, kwargs)
    return ops.asarray(result, device=self.device) if function in _LIKE else result


def has_counterpart(function: Function) -> bool:
    return _route(function).ours is not None


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], always: bool = False) -> Any:
    """One of NumPy's functions on Tensors. With `always`, ours runs even if nothing follows them."""
    route = _route(function)
    if (
        always
        and route.ours
        and not kwargs
        and 0 < len(args) <= route.shared
        and not _writes_to_first(function, args, kwargs)
    ):
        return route.ours(*args)
    leading, named = route.named(args, kwargs)
    out = named.pop("out", None)
    named.pop("like", None)
    target = leading[0] if _writes_to_first(function, args, kwargs) else out
    if isinstance(target, np.ndarray) and target.dtype.kind not in "biu" and followed(*args, *kwargs.values()):
        raise refusal(route.name, INTO_NDARRAY)

    if target is not None:
        wanted = isinstance(target, Tensor)
    else:
        wanted = always or thread.log.tracing or function in _LIKE or function in _READ_ONLY_TYPES
        wanted = wanted or followed(*args, *kwargs.values())
    if not wanted:
        return on_values(function, args, kwargs, route.name, INTO_NDARRAY)

    keywords, obstacle = route.translated(named)
    if not obstacle:
        result = route.ours(*leading, **keywords)
    elif target is None:
        result = on_values(function, args, kwargs, route.name, obstacle)
    else:
        write_on_values(target, function, args, kwargs, route.name, obstacle)
        return out
    return result if out is None else write_result(out, result)


def writes(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call writes into one of its arguments."""
    return _writes_to_first(function, args, kwargs) or _route(function).named(args, kwargs)[1].get("out") is not None


def _writes_to_first(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if function is np.nan_to_num:
        return not (args[1] if len(args) > 1 else kwargs.get("copy", True))
    return function in _WRITE_TO_FIRST
