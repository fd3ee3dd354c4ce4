"""NumPy's functions and SciPy's ufuncs as the mirrors offer them: ours given a Tensor, and otherwise the library's."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from autodiff import boundary
from autodiff.dispatch import functions
from autodiff.dispatch.refusals import followed, holds_tensors, on_values, unlabelled
from tape import ops
from tape.ir.types import KINDS
from tape.ops.aliasing import as_array
from tape.recorder.tensor import Tensor

Function = Callable[..., Any]


def adopted(result: Any, arguments: tuple[Any, ...] = ()) -> Any:
    """NumPy's result, with its new arrays of floats as Tensors, so that a Tensor can be written into them.

    Scalars and arrays of integers never hold a gradient. A view of an argument stays a view.
    """
    if type(result) is np.ndarray:
        if KINDS.get(result.dtype, "O") not in "fc":
            return result
        is_view = any(isinstance(x, np.ndarray) and np.may_share_memory(x, result) for x in arguments)
        return result if is_view else as_array(ops.asarray(result))
    if isinstance(result, tuple | list) and any(type(x) is np.ndarray for x in result):
        return getattr(result, "_make", type(result))([adopted(x, arguments) for x in result])
    return result


def _flat_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    out = kwargs.get("out")
    return (*args, *kwargs.values(), *(out if isinstance(out, tuple) else ()))


def numpy_function(theirs: Function, ours: Function | None = None, *, always: bool = False) -> Function:
    """NumPy's function, extended to Tensors and to lists of them. By default, `ours` is what NumPy dispatches to."""

    @functools.wraps(theirs, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if not (always or holds_tensors(*args, *kwargs.values())):
            return adopted(theirs(*args, **kwargs), _flat_arguments(args, kwargs))
        args, kwargs = tuple(map(unlabelled, args)), {key: unlabelled(x) for key, x in kwargs.items()}
        try:
            return ours(*args, **kwargs) if ours else functions.call(theirs, args, kwargs, always=True)
        except TypeError:  # as for text or dates, which no Tensor holds
            if followed(*args, *kwargs.values()) or functions.writes(theirs, args, kwargs):
                raise
        return adopted(on_values(theirs, args, kwargs, theirs.__name__, ""), _flat_arguments(args, kwargs))

    return function


def numpy_functions(module: ModuleType) -> dict[str, Any]:
    """By name, the extension of each ufunc in one of NumPy's modules, and of each function that `ad` has too."""
    table: dict[str, Any] = {}
    for name in module.__all__:
        item = vars(module).get(name)  # `getattr` would load every submodule
        if isinstance(item, np.ufunc):
            table[name] = Ufunc(item, adopts=True)
        elif inspect.isroutine(item) and functions.has_counterpart(item):
            table[name] = numpy_function(item)
    return table


class Ufunc:
    """A ufunc that also takes lists of Tensors, such as `exp([a, b])`, as do its methods."""

    def __init__(self, ufunc: np.ufunc, adopts: bool) -> None:
        self.__wrapped__, self._adopts = ufunc, adopts
        self.__name__, self.__doc__ = ufunc.__name__, ufunc.__doc__
        for method in ("reduce", "accumulate", "reduceat", "outer", "at"):
            setattr(self, method, functools.partial(self._run, getattr(ufunc, method)))

    @boundary.boundary
    def _run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [ops.asarray(x) if type(x) in (list, tuple) and holds_tensors(x) else x for x in args]
        if function.__name__ == "at":
            inputs[1] = args[1]  # a tuple here is a key
        result = function(*inputs, **kwargs)
        return adopted(result, _flat_arguments(args, kwargs)) if self._adopts and type(result) is not Tensor else result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ufunc, (self.__wrapped__, self._adopts)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
