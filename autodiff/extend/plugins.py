"""Plug-ins: installed packages that add backends, ops and gradients through an entry point."""

import importlib.util
import sys
import warnings
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from typing import Any

from autodiff.extend.register_backend import METHODS, register_backend

GROUP = "autodiff.plugins"


def load_plugins() -> None:
    """Load each entry point: a module to import, a function to call, or a backend to register under its name."""
    try:
        entries = sorted(entry_points(group=GROUP), key=attrgetter("name"))
    except Exception as error:  # any installed package can have metadata that does not parse
        warnings.warn(f"autodiff could not list its plug-ins: {error!r}", RuntimeWarning, stacklevel=2)
        return
    for entry in entries:
        try:
            plugin = _loaded(entry)
            if entry.attr and any(hasattr(plugin, method) for method in METHODS):
                register_backend(entry.name, plugin)
            elif entry.attr:
                plugin()
        except (Exception, SystemExit) as error:
            source = f"{entry.value}, from the package {entry.dist.name}" if entry.dist else entry.value
            message = f"the autodiff plug-in {entry.name!r} ({source}) failed to load: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _loaded(entry: EntryPoint) -> Any:
    spec = getattr(sys.modules.get(entry.module), "__spec__", None)
    try:
        return entry.load()
    except AttributeError:
        if spec is None or not entry.attr:
            raise
    # The user imported the plug-in first, and it is waiting at its `import autodiff`. A second copy can finish.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return attrgetter(entry.attr)(module)
