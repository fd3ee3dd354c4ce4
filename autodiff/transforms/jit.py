"""`jit`: record a function once per signature, and from then on skip its Python."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Sequence
from operator import attrgetter
from types import MethodType
from typing import Any

import numpy as np

from autodiff.containers.structure import LEAF, Structure, flatten_any
from autodiff.transforms.calls import call_unchanged, wraps
from autodiff.transforms.jit_arguments import ArgumentCopies, children
from autodiff.transforms.jit_recordings import History, as_input
from tape.cache import Cache
from tape.errors import TraceError
from tape.ops.aliasing import like
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = ["jit"]

_ONLY_TENSORS = {Tensor}
_type, _storage = attrgetter("_value.type"), attrgetter("_storage")


def _as_key(leaf: Any, depth: int = 8) -> Any:
    """Equal for arguments that `f` cannot tell apart. A recording holds its arguments, so their ids last."""
    if isinstance(leaf, tuple | list):
        return type(leaf), *[_as_key(item, depth) for item in leaf]
    if isinstance(leaf, float | complex | np.inexact):
        return type(leaf), repr(leaf)  # 0.0 == -0.0, and nan != nan
    if isinstance(leaf, Tensor) or type(leaf).__hash__ is None or not depth:
        return id(leaf)
    if type(leaf).__eq__ is object.__eq__ or isinstance(leaf, str | int | MethodType):
        return type(leaf), leaf
    # Its own equality may leave out attributes that `f` reads.
    return type(leaf), leaf, *[_as_key(item, depth - 1) for item in children(leaf).values()]


def _static(
    f: Any, argnums: int | Sequence[int], argnames: str | Sequence[str]
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static parameters by position and by name, since a caller may use either."""
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    names = [argnames] if isinstance(argnames, str) else list(argnames)
    if not all(isinstance(place, int) for place in places):
        raise TypeError("static_argnums must be positions of arguments. To call it on x, write ad.jit(f)(x).")
    with contextlib.suppress(TypeError, ValueError):  # some callables have no signature
        for place, parameter in enumerate(inspect.signature(f).parameters.values() if places or names else ()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (place in places or parameter.name in names):
                places, names = [*places, place], [*names, parameter.name]
    return tuple(places), tuple(names)


def _inputs(leaves: Sequence[Any], structure: Structure) -> list[Any]:
    """For each leaf, the input that stands for it, or None. An int in a dataclass is a setting, such as a depth."""
    if int not in map(type, leaves):
        return list(map(as_input, leaves))
    pairs = zip(leaves, structure.within_records(), strict=True)
    return [None if in_record and type(leaf) is int else as_input(leaf) for leaf, in_record in pairs]


def _settings(leaves: Sequence[Any], structure: Structure, inputs: Sequence[Tensor | None]) -> Container[int]:
    """The inputs that become static if `f` needs a value: ints in containers, and any number in a dataclass."""
    arguments = [argument for part in structure.children for argument in part.children]
    nested = [argument is not LEAF for argument in arguments for _ in range(argument.num_leaves)]
    return {
        index
        for index, (leaf, x, in_record) in enumerate(zip(leaves, inputs, structure.within_records(), strict=True))
        if x is not None and nested[index] and (type(leaf) is int or (in_record and type(leaf) in (float, complex)))
    }


def _bind(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fixed: dict[Any, Any],
    leaves: Sequence[Any],
    structure: Structure,
    inputs: Sequence[Tensor | None],
    tensors: Sequence[Tensor],
) -> tuple[Callable[[], Any], ArgumentCopies]:
    """The call of `f` with `tensors` in place of its inputs, and the arguments that it will get."""
    rest = iter(tensors)
    new_args, new_kwargs = structure.unflatten(
        [leaf if x is None else like(x, next(rest)) for x, leaf in zip(inputs, leaves, strict=True)]
    )
    copies: dict[Any, Any] = dict(enumerate(new_args))  # by position or name
    copies |= new_kwargs | fixed
    arguments = ArgumentCopies(dict(enumerate(args)) | kwargs | fixed, copies)
    named = {name: x for name, x in copies.items() if isinstance(name, str)}
    return functools.partial(f, *[copies[place] for place in range(len(args))], **named), arguments


def jit(
    f: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """`f`, recorded once for each set of argument shapes and dtypes and then run as one compiled program.

    Variables and tensors that `f` uses are read again on each call, and its assignments are replayed. It is
    recorded again if a gradient function is registered, or if any Python state that it can reach changes. It runs
    eagerly if it changes such state itself, or if that cannot be compared cheaply; `ad.explain` says why. Python
    numbers among the arguments are inputs, except those named static. With no `f`, it returns a decorator.
    """
    if f is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    places, names = _static(f, static_argnums, static_argnames)
    histories: Cache[History] = Cache(128)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if thread.log.interceptors:  # they need to see each op on its own line
            return call_unchanged(f, args, kwargs)
        fixed: dict[Any, Any] = {}  # by position or name
        if places or names:
            fixed = {place % len(args): args[place] for place in places if -len(args) <= place < len(args)}
            fixed |= {name: kwargs.pop(name) for name in names if name in kwargs}
            args = tuple(None if place in fixed else x for place, x in enumerate(args))
        leaves, structure = flatten_any((args, kwargs))
        is_plain = _ONLY_TENSORS.issuperset(map(type, leaves))  # this case takes a third of the time
        inputs = leaves if is_plain else _inputs(leaves, structure)
        while True:
            if is_plain:
                given = sources = leaves
                kinds: Any = map(_type, leaves)
            else:
                given = [x for x in inputs if x is not None]
                sources = [leaf for x, leaf in zip(inputs, leaves, strict=True) if x is not None]
                kinds = (_as_key(leaf) if x is None else x.type for x, leaf in zip(inputs, leaves, strict=True))
            key = (structure, thread.device, *kinds, *map(_as_key, fixed.items()))
            if any(map(_storage, given)):  # an array with no axes can be updated in place, and a scalar cannot
                key += tuple([index for index, x in enumerate(given) if x._storage and not x.ndim])
            history = histories.get(key) or histories.put(key, History())
            recording = history.recording
            if recording is not None and recording.stands():
                history.recordings = history.eager_calls = 0
                return recording(given, sources)
            settings = () if is_plain else _settings(leaves, structure, inputs)
            if not (settings and history.reads_arguments):
                bind = functools.partial(_bind, f, args, kwargs, fixed, leaves, structure, inputs)
                try:
                    return history.call(f, bind, given, sources)
                except TraceError:
                    if not (settings and history.reads_arguments):
                        raise
            inputs = [None if index in settings else x for index, x in enumerate(inputs)]

    return wraps(f, "jit", compiled)
