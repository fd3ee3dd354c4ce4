"""Schemas for the two regular kinds of op, which get their shape and batching rules from their kind."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from tape.ir.schema import Schema
from tape.ir.types import HOST, KINDS, Type, bool_, broadcast_shapes, float64, inexact_dtype, promote, type_of

F = TypeVar("F", bound=Callable[..., Any])
DtypeRule = Callable[..., np.dtype]
_shape, _weak = attrgetter("shape"), attrgetter("weak")


def floating(*types: Type) -> np.dtype:
    """The dtype in which NumPy computes `sin` or `arctan2` of these types."""
    dtype = promote(*types)
    if KINDS[dtype] in "fc" or any(type_.weak for type_ in types):
        return inexact_dtype(dtype)
    return np.result_type(*[inexact_dtype(type_.dtype) for type_ in types if not type_.weak])


def dividing(*types: Type) -> np.dtype:
    """The dtype in which NumPy computes `/` or `mean` of these types."""
    dtype = promote(*types)
    return dtype if KINDS[dtype] in "fc" else float64


def boolean(dtype: np.dtype) -> np.dtype:
    return bool_


def elementwise(
    name: str,
    arity: int | None,
    compute: DtypeRule = promote,
    result: Callable[[np.dtype], np.dtype] | None = None,
    accepts: str = "buifc",
    **traits: Any,
) -> Schema:
    """An op whose inputs broadcast and are cast to the dtype `compute(*types)`, of a kind in `accepts`."""

    is_operator = traits.get("operator", False)

    def infer(*types: Type, **attrs: Any) -> Type:
        dtype = compute(*types)
        if KINDS[dtype] not in accepts:
            raise TypeError(f"{name} does not take {' and '.join(type_.dtype.name for type_ in types)}")
        first, dtype = types[0], result(dtype) if result else dtype
        shape = first.shape if types.count(first) == len(types) else broadcast_shapes(*map(_shape, types))
        if shape is first.shape and dtype is first.dtype and not first.weak and first.device == HOST:
            return first
        return type_of(shape, dtype, weak=is_operator and all(map(_weak, types)))

    traits.setdefault("operands", lambda *types: [compute(*types)] * len(types))
    traits.setdefault("complex", "c" in accepts)
    return Schema(name, infer, kind="elementwise", arity=arity, **traits)


def reduction(name: str, compute: DtypeRule = promote, needs_element: bool = False, **traits: Any) -> Schema:
    """An op that removes the axes in its attr `axes`, computing in the dtype `compute(type)`."""

    def infer(x: Type, *, axes: tuple[int, ...], **attrs: Any) -> Type:
        if needs_element and any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"{name} over an empty axis has no value: the input is {x} and the axes are {axes}")
        return type_of(tuple(size for axis, size in enumerate(x.shape) if axis not in axes), compute(x))

    return Schema(name, infer, kind="reduction", arity=1, operands=lambda x: [compute(x)], **traits)


def named(function: F, name: str, doc: str) -> F:
    """Give a generated function its public name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


PUBLIC: dict[str, Callable[..., Any]] = {}


def public(function: F) -> F:
    """Make an op's function `ad.<its name>`, and what NumPy's function of that name does to a Tensor."""
    PUBLIC[function.__name__] = function
    return function
