"""Mirrors: modules of ours that stand for one of NumPy's or SciPy's, so that a script changes only its imports.

A name that a mirror does not define is the library's own object. Such a function cannot lose a gradient unnoticed,
because a tensor that a tape is following refuses to become an array.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from inspect import Parameter
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from autodiff import boundary
from autodiff.dispatch.refusals import followed, holds_tensors, on_values, refusal, unlabelled

Function = Callable[..., Any]

PREFIX = "autodiff."  # a mirror's name is this, then the name of the library's module
DEFINED: dict[str, frozenset[str]] = {}  # for each of the library's modules whose mirror is loaded, the names of ours


def mirror(name: str, names: Iterable[str] | None = None) -> None:
    """Make the module `name` stand for the library's. Call it last. `names`, by default `__all__`, are ours."""
    module, library = sys.modules[name], importlib.import_module(name.removeprefix(PREFIX))
    table = vars(module)
    ours = DEFINED[library.__name__] = frozenset(table.get("__all__", ()) if names is None else names)
    for key in ours:
        if isinstance(item := table[key], FunctionType):
            table[key] = public = boundary.boundary(item)
            public.__module__, public.__name__, public.__qualname__ = name, key, key  # where pickle will find it
        elif isinstance(item, type):
            boundary.publish_names(module, [key])

    def theirs(key: str) -> Any:
        if key.startswith("__") and key != "__version__":
            raise AttributeError(f"module {name!r} has no attribute {key!r}")
        has_submodule = PathFinder.find_spec(f"{name}.{key}", table["__path__"]) is not None
        table[key] = importlib.import_module(f"{name}.{key}") if has_submodule else getattr(library, key)
        return table[key]

    offered = sorted({*ours, *getattr(library, "__all__", ())})
    for key in offered:  # now, since jit would take a name that appears later for a change
        if key in vars(library) and not isinstance(vars(library)[key], ModuleType):
            table.setdefault(key, vars(library)[key])
    table.setdefault("__path__", [])  # a single file may stand for a package
    table.update(__getattr__=boundary.boundary(theirs), __all__=offered, __dir__=lambda: offered)
    if _LibrarySubmodules not in sys.meta_path:
        sys.meta_path.insert(0, _LibrarySubmodules)


class _LibrarySubmodules:
    """Finds and loads a mirror's submodule that we have no file for, such as `autodiff.numpy.random`."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        theirs = name.removeprefix(PREFIX)
        if theirs == name or theirs.partition(".")[0] not in DEFINED:
            return None
        parent = name.rpartition(".")[0]
        if parent == PREFIX[:-1] or (sys.modules[parent].__name__ == parent and PathFinder.find_spec(name, path)):
            return None
        return ModuleSpec(name, cls) if theirs in sys.modules or find_spec(theirs) else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix(PREFIX))


def defines(module: str, name: str) -> bool:
    """Whether the mirror of one of the library's modules has its own version of a name."""
    try:
        importlib.import_module(PREFIX + module)
    except ImportError:
        return False
    return name in DEFINED.get(module, ())


def stands_for(theirs: Function, *, always: bool = False) -> Callable[[Function], Function]:
    """Give a function the signature of the library's, which serves the calls that have no Tensor.

    Ours lists, under the library's names, only the parameters that it supports. If a call sets another, it is refused
    by name while a gradient is at stake, and is otherwise the library's. With `always`, ours runs with no Tensor in
    sight too, as it must if an argument is a function, which may close over one.
    """

    def decorate(ours: Function) -> Function:
        signature, supported = inspect.signature(theirs), inspect.signature(ours).parameters
        parameters = signature.parameters
        places = [key for key, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        shared = next(
            (i for i, pair in enumerate(zip(places, [*supported, ""], strict=False)) if len(set(pair)) > 1), None
        )
        takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in supported.values())

        @functools.wraps(ours)
        def function(*args: Any, **kwargs: Any) -> Any:
            if not (always or holds_tensors(*args, *kwargs.values())):
                return theirs(*args, **kwargs)
            args, kwargs = tuple(map(unlabelled, args)), {key: unlabelled(x) for key, x in kwargs.items()}
            if not kwargs and (shared is None or len(args) <= shared):
                return ours(*args)
            signature.bind(*args, **kwargs)  # a wrong call raises TypeError
            leading = args[:shared]
            named = dict(zip(places[len(leading) :], args[len(leading) :], strict=False)) | kwargs
            for key in [key for key in named if key not in supported and not takes_any]:
                if not is_default(named.pop(key), parameters[key].default if key in parameters else Parameter.empty):
                    return unsupported(theirs, args, kwargs, f"its argument `{key}`")
            return ours(*leading, **named)

        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate


def reimported(module: ModuleType, **replacements: Any) -> SimpleNamespace:
    """A copy of one of the library's Python modules, as if its imports had been changed to our mirrors."""
    table = dict(vars(module))
    for key, item in vars(module).items():
        if isinstance(item, ModuleType) and item.__name__ in ("numpy", "numpy.linalg", "scipy.special"):
            table[key] = importlib.import_module(PREFIX + item.__name__)
        elif inspect.isroutine(item):
            code = item if isinstance(item, FunctionType) else inspect.unwrap(item)  # past NumPy's dispatch
            if isinstance(code, FunctionType) and code.__globals__ is vars(module):
                table[key] = with_globals(code, table)
    table.update(replacements)
    return SimpleNamespace(**table, __globals__=table)


def with_globals(function: FunctionType, table: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, table, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str | int | float | tuple) and value == default)


def unsupported(theirs: Function, args: tuple[Any, ...], kwargs: dict[str, Any], what: str) -> Any:
    """The library's result for a call that we cannot differentiate because of `what`, unless a gradient is at stake."""
    why = f"{what} is not supported with Tensors."
    if followed(*args, *kwargs.values()):
        raise refusal(theirs.__name__, why)
    return on_values(theirs, args, kwargs, theirs.__name__, why)
