"""`jit`: record a function once per signature, and from then on skip its Python."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from autodiff.calls import call_unchanged, wraps
from autodiff.guards import Guards
from autodiff.trees import Structure, flatten_any
from gradients.registry import RULES, is_built_in
from tape import ops, schema
from tape.cache import Cache
from tape.calling import Compiled, call, unobserved
from tape.errors import TraceError
from tape.graph import Graph
from tape.log import thread
from tape.recorder import as_tensor, scalar
from tape.tensor import Tensor
from tape.tracing import Traced, trace
from tape.types import PYTHON_SCALARS, type_of

__all__ = ["jit"]

_WEAK = {kind: type_of((), PYTHON_SCALARS[kind], weak=True) for kind in (int, float, complex)}
_ONLY_TENSORS = {Tensor}
_value, _type = attrgetter("_value"), attrgetter("_value.type")


def _as_input(leaf: Any) -> Tensor | None:
    """A leaf as an input of the program, or None for one that `f` gets as it is, such as a Variable or a string."""
    if type(leaf) in _WEAK:
        return scalar(leaf, _WEAK[type(leaf)])
    if isinstance(leaf, Tensor):
        return leaf if type(leaf) is Tensor else None
    return as_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) or hasattr(leaf, "__dlpack__") else None


def _as_key(leaf: Any) -> Any:
    """Equal for arguments that `f` cannot tell apart. A recording holds its arguments, so their ids last."""
    if isinstance(leaf, tuple | list):
        return type(leaf), *map(_as_key, leaf)
    if isinstance(leaf, Tensor) or type(leaf).__hash__ is None:
        return id(leaf)
    return type(leaf), leaf


class _Recording:
    """One run of the function on placeholders, and the conditions under which it still stands for a call."""

    graph: Graph

    def __init__(
        self, function: Callable[..., Any], inputs: list[Tensor], roots: list[Any], previous: "_Recording | None"
    ) -> None:
        self.roots, self.version = roots, schema.registry_version
        self.guards = Guards([*roots, *[rule for rule in RULES.values() if not is_built_in(rule)]])
        self.others: list[tuple[int, Any]] = []  # results that are not arrays, by their place among the leaves
        self.structure: Structure = None
        traced = trace(lambda *given: self._flatten(function(*given)), [x.type for x in inputs], "ad.jit")
        self.guards.forget_changed()
        _refuse_new_variables(traced)

        # Constants compile to faster code, but a number that may change must not cause a compilation.
        numbers = self.guards.numbers
        floats_vary = any(isinstance(number, float | complex | np.inexact) for number in numbers)
        known = set(numbers)
        baked = traced.with_literals(lambda number: number not in known and (type(number) is int or not floats_vary))
        self.literals: bool = previous is None or (previous.literals and previous.graph == baked.graph)
        self.graph, self.captured, self.assigned, log = baked if self.literals else traced
        self.inspected = log.inspected
        self.program = Compiled(self.graph)

    def _flatten(self, result: Any) -> list[Tensor]:
        leaves, self.structure = flatten_any(result)
        arrays = [x if isinstance(x, Tensor) else _as_input(x) for x in leaves]
        self.others = [(index, leaves[index]) for index, x in enumerate(arrays) if x is None]
        return [ops.cast(x, x.dtype) for x in arrays if x is not None]

    def stands(self) -> bool:
        if self.version != schema.registry_version or not self.guards.hold():
            return False
        return not self.inspected or all(
            x._value is value and not thread.log.follows(value) for x, value in self.inspected
        )

    def __call__(self, inputs: list[Tensor]) -> Any:
        inputs = inputs + self.captured
        results: list[Any] = self.program(list(map(_value, inputs))) if unobserved() else list(call(self.graph, inputs))
        for handle in reversed(self.assigned):
            handle._rebind(results.pop())
        for index, leaf in self.others:
            results.insert(index, leaf)
        return self.structure.unflatten(results)


def _refuse_new_variables(traced: Traced) -> None:
    if any(variable() is not None for variable in traced.log.variables):
        gc.collect()
        if any(variable() is not None for variable in traced.log.variables):
            raise TraceError(
                "a Variable, optimiser or random generator was made inside ad.jit and kept. Later calls skip the "
                "function's Python, so make it before the first call."
            )


def _static(f: Any, argnums: int | Sequence[int], argnames: str | Sequence[str]) -> tuple[list[int], list[str]]:
    """The static parameters by position and by name, since a caller may use either."""
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    names = [argnames] if isinstance(argnames, str) else list(argnames)
    if not all(isinstance(place, int) for place in places):
        raise TypeError("static_argnums must be positions of arguments. To call it on x, write ad.jit(f)(x).")
    with contextlib.suppress(TypeError, ValueError):  # some callables have no signature
        for place, parameter in enumerate(inspect.signature(f).parameters.values() if places or names else ()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (place in places or parameter.name in names):
                places, names = [*places, place], [*names, parameter.name]
    return places, names


def jit(
    f: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """`f`, recorded once for each set of argument shapes and dtypes and then run as one compiled program.

    Variables and tensors that `f` uses are read again on each call, and its assignments are replayed. It is
    recorded again if a gradient function is registered, or if a global, closure cell or attribute that it names
    changes. Python numbers among the arguments are inputs, except those named static. With no `f`, it returns a
    decorator.
    """
    if f is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    places, names = _static(f, static_argnums, static_argnames)
    recordings: Cache[_Recording] = Cache(128)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if thread.log.interceptors:  # they need to see each op on its own line
            return call_unchanged(f, args, kwargs)
        fixed: dict[Any, Any] = {}  # by position or name
        if places or names:
            fixed = {place % len(args): args[place] for place in places if -len(args) <= place < len(args)}
            fixed |= {name: kwargs.pop(name) for name in names if name in kwargs}
            args = tuple(None if place in fixed else x for place, x in enumerate(args))
        leaves, structure = flatten_any((args, kwargs))
        if _ONLY_TENSORS.issuperset(map(type, leaves)):  # the same as below, in a third of the time
            inputs = given = leaves
            kinds: Any = map(_type, leaves)
        else:
            inputs = list(map(_as_input, leaves))
            given = [x for x in inputs if x is not None]
            kinds = (_as_key(leaf) if x is None else x.type for x, leaf in zip(inputs, leaves, strict=True))
        key = (structure, thread.device, *kinds, *map(_as_key, fixed.items()))
        recording = recordings.get(key)
        if recording is None or not recording.stands():

            def on_placeholders(*placeholders: Tensor) -> Any:
                rest, named = iter(placeholders), {name: fixed[name] for name in names if name in fixed}
                args, kwargs = structure.unflatten(
                    [leaf if x is None else next(rest) for x, leaf in zip(inputs, leaves, strict=True)]
                )
                return f(*[fixed.get(place, x) for place, x in enumerate(args)], **kwargs, **named)

            roots = [f, *[leaf for x, leaf in zip(inputs, leaves, strict=True) if x is None], *fixed.values()]
            recording = recordings.put(key, _Recording(on_placeholders, given, roots, recording))
        return recording(given)

    return wraps(f, "jit", compiled)
