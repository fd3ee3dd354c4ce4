"""Finding the Variables that an object holds, and naming each by the attributes and keys that lead to it."""

import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import is_setting
from tape.recorder.tensor import Tensor
from tape.variable import Variable

__all__ = ["variables"]

Members = Iterable[tuple[Any, Any]]  # keys and items. A key of None adds nothing to the names.
Path = tuple[Any, Any] | None  # the path of the holder, and a key

_ATOMS = {type(None), bool, int, float, complex, str, bytes, np.float32, np.float64, np.int64, Tensor}
_UNORDERED = object()  # the key of a set's items


@functools.singledispatch
def members(holder: Any) -> Members:
    """What an object holds. A class of the library registers here to name its state, or to hide what is not its own."""
    found = dict(getattr(holder, "__dict__", ()))
    for kind in type(holder).__mro__[-2::-1]:
        for name, item in vars(kind).items():
            if type(item) is MemberDescriptorType:
                with suppress(AttributeError):  # an empty slot
                    found[name] = item.__get__(holder)
            elif issubclass(type(item), Variable):
                found.setdefault(name, getattr(holder, name))
    return found.items()


def _with_attributes(holder: Any, items: Members) -> Members:
    return items if type(holder) in (list, tuple, dict) else [*items, *members.dispatch(object)(holder)]


@members.register(list)
@members.register(tuple)
@members.register(deque)
def _of_sequence(holder: Any) -> Members:
    if _ATOMS.issuperset(map(type, holder)):  # such as a long history of losses
        return _with_attributes(holder, ())
    names = getattr(holder, "_fields", ()) if isinstance(holder, tuple) else ()
    return _with_attributes(holder, zip(names, holder, strict=False) if names else enumerate(holder))


@members.register(Mapping)
def _of_mapping(holder: Any) -> Members:
    if _ATOMS.issuperset(map(type, holder.values())):
        return _with_attributes(holder, ())
    return _with_attributes(holder, [(str(key), item) for key, item in holder.items()])


@members.register(set)
@members.register(frozenset)
def _of_set(holder: Any) -> Members:
    return [(_UNORDERED, item) for item in holder if type(item) not in _ATOMS]


@members.register
def _of_array(holder: np.ndarray) -> Members:
    return enumerate(holder.flat) if holder.dtype == object else ()


@members.register
def _of_method(holder: MethodType) -> Members:
    return [(None, holder.__self__)]


@members.register
def _of_partial(holder: functools.partial) -> Members:
    return [(None, holder.func), *enumerate(holder.args), *holder.keywords.items()]


@members.register
def _of_function(holder: FunctionType) -> Members:
    if "__wrapped__" in vars(holder):  # a transform's own cells hold its caches
        return [(None, vars(holder)["__wrapped__"])]
    found = dict(vars(holder))
    for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found.items()


@members.register(type)
@members.register(ModuleType)
@members.register(logging.Logger)
@members.register(Tensor)
def holds_nothing(holder: Any) -> Members:
    return ()


def _name(path: Path) -> str:
    keys = []
    while path is not None:
        path, key = path
        if key is _UNORDERED:
            where = f"`{_name(path)}`" if path else "the model"
            raise TypeError(f"{where} is a set, whose Variables have no names. Hold them in a list or a dict.")
        keys.append(str(key))
    return ".".join(reversed(keys))


def _reached(root: Any, kinds: Any, seen: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    """Depth first. Functions and sets wait until the end, so that what an attribute also holds is named by that."""
    pending: list[tuple[Path, Any]] = [(None, root)]
    postponed: deque[tuple[Path, Any]] = deque()
    while pending or postponed:
        path, holder = pending.pop() if pending else postponed.popleft()
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if issubclass(type(holder), kinds):
            yield path, holder
            continue
        children: list[tuple[Path, Any]] = []
        for key, item in members.dispatch(type(holder))(holder):
            if type(item) not in _ATOMS:
                waits = key is _UNORDERED or type(item) in (FunctionType, MethodType, functools.partial)
                (postponed if waits else children).append((path if key is None else (path, key), item))
        pending += reversed(children)


def by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A dict in which no item has replaced another."""
    found: dict[str, Any] = {}
    for name, item in pairs:
        if found.setdefault(name, item) is not item:
            raise ValueError(f"two Variables would both be named {name!r}. Rename one of the keys that lead to them.")
    return found


def held(root: Any, kinds: Any = Variable) -> dict[str, Any]:
    """Each instance of these classes that can be reached from `root`, once, by name."""
    return by_name((_name(path), item) for path, item in _reached(root, kinds, {}))


def _is_trainable(x: Any) -> bool:
    return isinstance(x, Variable) and x.trainable and x.type.inexact


def variables(model: Any, trainable_only: bool = True) -> dict[str, Variable]:
    """The Variables that any object holds, by names such as `"blocks.0.weight"`, in the order of its attributes.

    It looks through attributes, slots, lists, tuples, dicts and closures. A Variable that is reached in several ways
    comes once, under the first name. With `trainable_only=False`, running statistics and other state come too.
    """
    return {name: x for name, x in held(model).items() if not trainable_only or _is_trainable(x)}


def _is_model(node: Any, is_wanted: Callable[[Variable], bool]) -> bool:
    """Whether it is a dict or a dataclass of Variables whose gradients cannot be nested as it is.

    That is so if it holds itself, a Variable twice, or a frozen one. A dataclass may also hold other floats or models.
    """
    is_record = dataclasses.is_dataclass(type(node))
    if not (is_record or isinstance(node, dict)) or not (found := variables(node)):
        return False
    try:
        floats = [x for x in flatten_any(node)[0] if not is_setting(x)]
    except ValueError:
        return True
    own = [x for x in floats if isinstance(x, Variable)]
    if len(own) < len(floats) and (is_record or any(isinstance(x, Tensor) and not x._is_state for x in floats)):
        return is_record
    distinct = set(map(id, own))
    if len(distinct) < len(own) or not all(x.trainable or is_wanted(x) for x in own):
        return True
    return is_record and not distinct.issuperset(map(id, found.values()))


def models_by_name(tree: Any, is_wanted: Callable[[Variable], bool] = lambda frozen: False) -> Any:
    """Containers with each model among them replaced by its `variables`. What models share goes to the first.

    `is_wanted` says whether a Variable that is not trainable was put in a dict or a dataclass to get a gradient.
    """
    if type(tree) in (list, tuple) and all([isinstance(x, Tensor) for x in tree]):  # noqa: C419
        return tree
    with suppress(ValueError):  # the usual case, in a tenth of the time
        leaves = flatten_any(tree)[0]
        if all(map(_is_trainable, leaves)) and len(set(map(id, leaves))) == len(leaves):
            return tree
    try:
        leaves, structure = flatten_any(tree, lambda node: _is_model(node, is_wanted))
    except ValueError:  # a list holds itself
        return variables(tree) or tree
    seen: dict[int, Any] = {id(x): x for x in leaves if isinstance(x, Tensor)}
    changed = False
    for index, leaf in enumerate(leaves):
        if type(leaf) not in _ATOMS and not isinstance(leaf, Tensor):
            if found := by_name((_name(p), x) for p, x in _reached(leaf, Variable, seen) if _is_trainable(x)):
                leaves[index], changed = found, True
    return structure.unflatten(leaves) if changed else tree
