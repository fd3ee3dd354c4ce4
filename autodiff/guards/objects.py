"""The state of classes, objects and containers, added to a search."""

from __future__ import annotations

import contextvars
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from autodiff.guards import declarations as declared
from autodiff.guards.layouts import Layout, is_compiled, layout_of
from autodiff.guards.snapshot import MISSING, Contents, equal, unchanged_array
from tape.recorder.tensor import Tensor
from tape.variable import Variable

if TYPE_CHECKING:
    from autodiff.guards.search import Search

_BYTES_UNKNOWN = 4 << 20  # taken as the size of an object that cannot be looked into


@dataclass
class _Items:
    """A container's items as its built-in base class holds them, whatever a subclass says."""

    iterate: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()


def _is_users(kind: type) -> bool:
    return not is_compiled(kind) and not declared.is_library_class(kind)


def add_class(search: Search, kind: type, name: str) -> None:
    for part in filter(_is_users, kind.__mro__):
        if search.is_new(("class", id(part)), part):
            table = vars(part)
            if add_contents(search, table, (table.keys(), table.values()), part.__name__):
                for key, value in list(table.items()):
                    if key not in declared.CLASS_METADATA:
                        search.follow([value], f"{part.__name__}.{key}", not key.startswith("__"))
            add_class(search, type(part), name)


def add_instance(search: Search, item: Any, name: str) -> None:
    kind = type(item)
    layout = search.layouts.get(kind) or search.layouts.setdefault(kind, layout_of(kind))
    base = layout.base
    if base is None:
        search.size += _BYTES_UNKNOWN
        search.refuse(f"can reach `{name}`, a {kind.__module__}.{kind.__qualname__}, whose state cannot be compared")
        return
    if issubclass(kind, Tensor):
        _tensor(search, item, name)
    elif issubclass(kind, jax.Array) and is_compiled(kind):
        search.size += item.nbytes
    if _is_users(kind):
        search.bind((id(item), "__class__"), partial(type, item), name)
        add_class(search, kind, name)
    for member in layout.slots:
        label = f"{name}.{member.__name__}"
        search.follow([search.bind((id(item), member.__name__), partial(member.__get__, item), label)], label)
        search.data.add(None)
    _built_in_state(search, item, base, name)
    if layout.has_dict:
        _attributes(search, item, layout, name)


def _tensor(search: Search, x: Tensor, name: str) -> None:
    search.data.add(None)
    search.size += x.type.nbytes if type(x.size) is int else 0
    if search.scope.tensor_values:
        _slot(search, x, "_value", name)
    if isinstance(x, Variable):
        search.when_named("name", _slot, x, name)


def _slot(search: Search, x: Tensor, attribute: str, name: str) -> None:
    search.bind((id(x), attribute), partial(getattr, x, attribute), f"{name}.{attribute}")


def _attributes(search: Search, item: Any, layout: Layout, name: str) -> None:
    base: Any = layout.base
    owner = base if is_compiled(base) else object
    table = search.bind((id(item), "__dict__"), partial(owner.__getattribute__, item, "__dict__"), name)
    if not issubclass(type(table), dict):
        search.refuse(f"can reach `{name}`, whose attributes cannot be listed")
    elif layout.caches or (search.scope.named_attributes and not declared.is_trusted(type(item).__module__)):
        add_contents(search, table, (dict.keys(table),), name)
        for attribute in [key for key in table if key not in layout.caches]:
            if layout.caches:
                add_attribute(search, table, attribute, name)
            else:
                search.when_named(attribute, add_attribute, table, name)
    elif search.is_new(id(table), table):
        add_mapping(search, table, dict, name, ".", is_data=base not in declared.HOLDERS)


def add_attribute(search: Search, table: dict[str, Any], attribute: str, name: str) -> None:
    search.follow([search.entry(table, attribute, f"{name}.{attribute}")], f"{name}.{attribute}")


def _built_in_state(search: Search, item: Any, base: Any, name: str) -> None:
    if base in declared.MAPPINGS:
        add_mapping(search, item, OrderedDict if base is OrderedDict else dict, name, "[")
    elif base in declared.SEQUENCES:
        _sequence(search, item, item if type(item) is base else _Items(partial(base.__iter__, item)), name)
    elif base in (tuple, frozenset):
        search.follow(base.__iter__(item), f"{name}[...]")
    elif base is np.ufunc:
        search.follow(filter(callable, gc.get_referents(item)), name)  # the function given to `frompyfunc`
    elif base in declared.HOLDERS:
        search.follow([held for held in gc.get_referents(item) if held is not type(item)], name)
    elif base is np.ndarray:
        _array(search, item, name)
    elif base in declared.STATES:
        nbytes = memoryview(item).nbytes if base in declared.BUFFERS else 0
        if search.has_room(name, nbytes=nbytes):
            search.parts.append(equal(name, partial(declared.STATES[base], item), nbytes))
            search.data.add(None)
    elif base is contextvars.ContextVar:
        search.follow([search.bind((id(item), "get"), partial(item.get, MISSING), name)], name)
        search.follow(gc.get_referents(item), name)  # its default
        search.data.add(None)


def _array(search: Search, array: np.ndarray, name: str) -> None:
    """Read-only arrays too: a view made earlier can write to one, and its flag can be set again."""
    search.data.add(None)
    search.arrays.append(array)
    if array.dtype == object:
        search.parts.append(equal(name, partial(getattr, array, "shape")))
        _sequence(search, array, _Items(partial(np.ndarray.flat.__get__, array)), name)  # type: ignore[attr-defined]
    elif array.dtype.hasobject:
        search.refuse(f"can reach `{name}`, an array of {array.dtype}, which cannot be compared")
    elif search.has_room(name, nbytes=array.nbytes):
        search.parts.append(unchanged_array(name, array))


def add_contents(
    search: Search, container: Any, views: tuple[Iterable[Any], ...], name: str, is_data: bool = True
) -> bool:
    """Guard what a container holds, if there is room."""
    if is_data:
        search.data.add(None)
    size = container.size if type(container) is np.ndarray else _length(container)
    if not search.has_room(name, items=size * len(views)):
        return False
    search.parts.append(Contents(name, container, views, tuple(chain.from_iterable(views))))
    return True


def _sequence(search: Search, container: Any, view: Iterable[Any], name: str) -> None:
    if (appended := search.logs.pop(id(container), None)) is not None:
        search.parts.append(appended)  # its length before the code appended to it
    if add_contents(search, container, (view,), name):
        search.follow(view, f"{name}[...]")


def add_mapping(search: Search, table: Any, base: Any, name: str, style: str, is_data: bool = True) -> None:
    if add_contents(search, table, (base.keys(table), base.values(table)), name, is_data):
        search.follow(base.keys(table), f"{name}[...]", numbers=False)
        for key, value in list(base.items(table)):
            label = key if type(key) is str else "..."
            search.follow([value], f"{name}.{label}" if style == "." else f"{name}[{label!r}]")


def _length(container: Any) -> int:
    return next(part for part in type(container).__mro__ if is_compiled(part)).__len__(container)  # type: ignore[attr-defined]
