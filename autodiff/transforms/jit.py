"""`jit`: record a function once per signature, and from then on skip its Python."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Sequence
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from autodiff.containers.structure import LEAF, Structure, flatten_any
from autodiff.guards import declare_caches
from autodiff.transforms.calls import call_unchanged, wraps
from autodiff.transforms.jit_arguments import ArgumentCopies, children
from autodiff.transforms.jit_recordings import Histories, History, as_input
from tape.errors import TraceError
from tape.ops.aliasing import like
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = ["jit"]

_new, _ONLY_TENSORS = tuple.__new__, {Tensor}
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


def _given(inputs: Sequence[Tensor | None], leaves: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """The program's inputs, and the leaves that they were made from."""
    sources = [leaf for x, leaf in zip(inputs, leaves, strict=True) if x is not None]
    return [x for x in inputs if x is not None], sources


class _Arguments(NamedTuple):
    """Those of one call. `leaves` and `structure` are of `(args, kwargs)`, which lack the static ones."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: dict[Any, Any]  # by position or name
    leaves: list[Any]
    structure: Structure

    def bind(
        self, f: Callable[..., Any], inputs: Sequence[Tensor | None], tensors: Sequence[Tensor]
    ) -> tuple[Callable[[], Any], ArgumentCopies]:
        """The call of `f` with `tensors` in place of its inputs, and the arguments that it will get."""
        rest = iter(tensors)
        args, kwargs = self.structure.unflatten(
            [leaf if x is None else like(x, next(rest)) for x, leaf in zip(inputs, self.leaves, strict=True)]
        )
        copies: dict[Any, Any] = dict(enumerate(args))  # by position or name
        copies |= kwargs | self.static
        arguments = ArgumentCopies(dict(enumerate(self.args)) | self.kwargs | self.static, copies)
        named = {name: x for name, x in copies.items() if isinstance(name, str)}
        return functools.partial(f, *[copies[place] for place in range(len(args))], **named), arguments


class _Jitted:
    """A function under `jit`, with a History for each kind of arguments that it has had."""

    def __init__(self, f: Callable[..., Any], places: tuple[int, ...], names: tuple[str, ...]) -> None:
        self.f, self.places, self.names = f, places, names
        self.histories = Histories()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if thread.log.interceptors:  # they need to see each op on its own line
            return call_unchanged(self.f, args, kwargs)
        static: dict[Any, Any] = {}
        if self.places or self.names:
            static = {place % len(args): args[place] for place in self.places if -len(args) <= place < len(args)}
            static |= {name: kwargs.pop(name) for name in self.names if name in kwargs}
            args = tuple(None if place in static else x for place, x in enumerate(args))
        leaves, structure = flatten_any((args, kwargs))
        inputs = leaves if _ONLY_TENSORS.issuperset(map(type, leaves)) else _inputs(leaves, structure)
        return self._call_on(inputs, _new(_Arguments, (args, kwargs, static, leaves, structure)))

    def _call_on(self, inputs: list[Any], arguments: _Arguments) -> Any:
        """`inputs` has a Tensor for each leaf that is an input of the program, and None for the rest."""
        _, _, static, leaves, structure = arguments
        if inputs is leaves:  # this case takes a third of the time
            given = sources = leaves
            key = (structure, thread.device, *map(_type, leaves))
        else:
            given, sources = _given(inputs, leaves)
            kinds = [_as_key(leaf) if x is None else x.type for x, leaf in zip(inputs, leaves, strict=True)]
            key = (structure, thread.device, *kinds)
        if static:
            key += tuple(map(_as_key, static.items()))
        if any(map(_storage, given)):  # an array with no axes can be updated in place, and a scalar cannot
            key += tuple([index for index, x in enumerate(given) if x._storage and not x.ndim])
        history = self.histories.get(key) or self.histories.begin(key)
        if (recording := history.recording) is not None and recording.stands():
            history.recordings = history.eager_calls = 0
            return recording(given, sources)
        settings = () if inputs is leaves else _settings(leaves, structure, inputs)
        fewer = [None if index in settings else x for index, x in enumerate(inputs)]  # with the settings static
        if history.eager_calls and not history.is_tried:  # nothing has shown that the function can do with tensors
            return self._call_through(history, fewer, arguments)
        if not (settings and history.reads_arguments):
            try:
                return self._call_through(history, inputs, arguments)
            except TraceError:
                if not (settings and history.reads_arguments):
                    raise
        return self._call_on(fewer, arguments)

    def _call_through(self, history: History, inputs: list[Any], arguments: _Arguments) -> Any:
        bind = functools.partial(arguments.bind, self.f, inputs)
        return history.call(self.f, bind, *_given(inputs, arguments.leaves))


declare_caches(_Jitted, "histories")


def jit(
    f: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """`f`, recorded once for each set of argument shapes and dtypes and then run as one compiled program.

    Variables and tensors that `f` uses are read again on each call, and its assignments are replayed. It is
    recorded again if a gradient function is registered, or if any Python state that it can reach changes. It runs
    eagerly if it changes such state itself, or if that cannot be compared cheaply; `ad.explain` says why. So do
    the first calls at each new shape, if shapes keep changing. Python numbers among the arguments are inputs, except
    those named static. With no `f`, it returns a decorator.
    """
    if f is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    jitted = _Jitted(f, *_static(f, static_argnums, static_argnames))

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return jitted.call(args, kwargs)

    return wraps(f, "jit", compiled)
