"""The edge of the library: which names are public, and tracebacks that end on the user's line."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from tape import hooks
from tape.errors import hide_our_frames
from tape.packages import OUR_FOLDERS
from tape.recorder.tensor import Tensor


def boundary(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with the library's frames left out of its errors."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hooks.advise(error)
            hide_our_frames(error)
            raise

    return public


def _needs_boundary(item: Any) -> bool:
    """Operators hide their frames themselves, which spares the hot path a call."""
    return (
        isinstance(item, FunctionType)
        and item.__code__.co_filename.startswith(OUR_FOLDERS)
        and hide_our_frames.__name__ not in item.__code__.co_names
    )


def publish(package: str, submodules: Sequence[str]) -> list[str]:
    """Put a boundary on each public function and method, and return the package's public names."""
    module = sys.modules[package]
    for submodule in (getattr(module, name) for name in submodules):
        submodule.__all__ = getattr(submodule, "__all__", None) or _public_names(submodule)
        publish_names(submodule, submodule.__all__)
    publish_names(module, _public_names(module))
    return sorted([*_public_names(module), *submodules])


def _public_names(module: ModuleType) -> list[str]:
    return [name for name, item in vars(module).items() if name[0] != "_" and not isinstance(item, ModuleType)]


def publish_names(module: ModuleType, names: Iterable[str]) -> None:
    for name in names:
        item = getattr(module, name)
        if isinstance(item, FunctionType):
            setattr(module, name, public := boundary(item) if _needs_boundary(item) else item)
            public.__module__, public.__qualname__ = module.__name__, name  # where pickle will find it
        elif isinstance(item, type) and not issubclass(item, tuple | Exception):
            # Entering and leaving a tape must stay one step each, for Ctrl-C; and only we make Tensors.
            spared = ("__enter__", "__exit__", "__init__") if item is Tensor else ("__enter__", "__exit__")
            for attribute, method in list(vars(item).items()):
                public_name = attribute[0] != "_" or attribute.endswith("__")
                if public_name and attribute not in spared and _needs_boundary(method):
                    setattr(item, attribute, boundary(method))
