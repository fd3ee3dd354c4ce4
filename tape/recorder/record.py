"""Recording an op: look up its signature, and append a node to the thread's log. This is the hot path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tape import hooks
from tape.errors import hide_our_frames
from tape.ir.graph import Node
from tape.ir.schema import NUMBER, Schema, Signature, signature
from tape.ir.types import PYTHON_SCALARS, Type, type_of
from tape.recorder.interceptors import Interceptor
from tape.recorder.log import Log, thread
from tape.recorder.signature_table import SIGNATURES, store
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

_new = object.__new__
_WEAK = {kind: type_of((), dtype, weak=True) for kind, dtype in PYTHON_SCALARS.items()}


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else hooks.convert(x)


def append(log: Log, node: Node) -> Tensor:
    # `Value(...)` and `Tensor(...)`, written out: the two calls would add 40% to an op.
    value = _new(Value)
    value.type = node[0].type
    value.data = log
    value.epoch = log.epoch
    value.position = position = len(log.nodes)
    value.owner = None
    log.values += (value,)
    log.nodes += (node,)
    tensor = _new(Tensor)
    tensor._value = value
    tensor._origin = 0
    tensor._storage = None
    if position > log.limit:
        log.at_limit(node[0])
    return tensor


def append_several(log: Log, node: Node) -> tuple[Tensor, ...]:
    epoch = log.epoch
    position = first = len(log.nodes)
    values, nodes, results = [], [node], []
    for op in (node[0], *(node[0].items or ())):
        values.append(value := _new(Value))
        value.type, value.data, value.owner = op.type, log, None
        value.epoch, value.position = epoch, position
        if position > first:
            nodes.append((op, first))
            results.append(tensor := _new(Tensor))
            tensor._value, tensor._origin, tensor._storage = value, 0, None
        position += 1
    log.values += values
    log.nodes += nodes
    if position > log.limit:
        log.at_limit(node[0])
    return tuple(results)


def position_of(log: Log, x: Tensor) -> int:
    """Where a tensor is in the log. The hot paths below write this line out."""
    value = x._value
    return value.position if value.epoch is log.epoch else log.enter(value, x)


def apply(schema: Schema, /, *operands: Any, **attrs: Any) -> Any:
    """Record an op on Tensors, arrays or Python numbers. Attrs must be hashable."""
    log = thread.log
    parts: list[Any] = [(schema, *attrs.items()) if attrs else schema]
    for x in operands:
        parts.append(x._value.type if isinstance(x, Tensor) else type(x))
    key = tuple(parts)
    found = log.signatures.get(key)
    if found is None:
        for x in operands:
            if not (isinstance(x, Tensor) or type(x) in PYTHON_SCALARS):
                return apply(schema, *[x if type(x) in PYTHON_SCALARS else as_tensor(x) for x in operands], **attrs)
        found = (log.interceptors and SIGNATURES.get(key)) or store(key, _learnt(schema, key[1:], attrs))
        if log.interceptors:
            pairs = zip(operands, found[1:], strict=True)
            return record(found[0], [scalar(x, how[0][0].type) if how else x for x, how in pairs])
    node = [found[0]]
    for x in operands:
        how = found[len(node)]
        if how is not None:
            node.append(log.enter_number(x, how))
        else:
            a = x._value
            node.append(a.position if a.epoch is log.epoch else log.enter(a, x))
    return append(log, tuple(node)) if found[0].items is None else append_several(log, tuple(node))


def _learnt(schema: Schema, given: tuple[Any, ...], attrs: dict[str, Any]) -> tuple:
    """The signature of a call on Types and classes of Python numbers, then for each number its node and converter."""
    numbers: list[Any] = [None] * len(given)
    if not PYTHON_SCALARS.keys().isdisjoint(given):
        types = [_WEAK.get(x, x) for x in given]
        dtypes = schema.operands(*types) if schema.operands else [type_.dtype for type_ in types]
        stays_weak = Type in map(type, given) and all([type_.weak for type_ in types])  # noqa: C419
        beside_array = any([type_.ndim for type_ in types])  # noqa: C419
        for index, x in enumerate(given):
            if x in PYTHON_SCALARS:
                types[index], numbers[index] = _number(dtypes[index], stays_weak, beside_array)
        given = tuple(types)
    return signature(schema, given, **attrs), *numbers


@functools.cache
def _number(dtype: np.dtype, weak: bool, beside_array: bool) -> tuple[Type, tuple[Node, Callable[[Any], Any]]]:
    type_ = type_of((), dtype, weak=weak)
    return type_, ((signature(NUMBER, (), type=type_, beside_array=beside_array),), converter(dtype))


@functools.cache
def converter(dtype: np.dtype) -> Callable[[Any], Any]:
    """Makes a Python number fit for this dtype, or raises now what NumPy would raise later."""
    if dtype.kind not in "iu":
        return {"b": bool, "c": complex}.get(dtype.kind, float)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def checked(number: Any) -> int:
        if not low <= number <= high:
            raise OverflowError(f"Python integer {number} is out of bounds for {dtype}")
        return int(number)

    return checked


def scalar(number: Any, type_: Type) -> Tensor:
    """A Python number as an input, which may change without causing a compilation."""
    return Tensor(Value(type_, converter(type_.dtype)(number)))


def unary(schema: Schema, **attrs: Any) -> Callable[[Any], Tensor]:
    """`apply` for an op of one input and fixed attrs, at under half the cost."""
    op = (schema, *attrs.items()) if attrs else schema

    def function(x: Any, /) -> Tensor:
        try:
            if isinstance(x, Tensor):
                log, a = thread.log, x._value
                found = log.signatures.get((op, a.type))
                if found is not None:
                    return append(log, (found[0], a.position if a.epoch is log.epoch else log.enter(a, x)))
            return apply(schema, x, **attrs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return function


def binary(
    schema: Schema, reflected: bool = False, otherwise: Callable[[Any, Any], Any] | None = None, **attrs: Any
) -> Callable[[Any, Any], Tensor]:
    """`apply` for an op of two inputs and fixed attrs, at under half the cost. `otherwise` replaces the slow path."""
    op = (schema, *attrs.items()) if attrs else schema
    otherwise = otherwise or functools.partial(apply, schema, **attrs)

    def function(x: Any, y: Any, /) -> Tensor:
        try:
            if reflected:
                x, y = y, x
            log = thread.log
            if isinstance(x, Tensor):
                a = x._value
                if isinstance(y, Tensor):
                    b = y._value
                    found = log.signatures.get((op, a.type, b.type))
                    if found is not None:
                        i = a.position if a.epoch is log.epoch else log.enter(a, x)
                        return append(log, (found[0], i, b.position if b.epoch is log.epoch else log.enter(b, y)))
                elif (found := log.signatures.get((op, a.type, type(y)))) is not None:
                    i = a.position if a.epoch is log.epoch else log.enter(a, x)
                    return append(log, (found[0], i, log.enter_number(y, found[2])))
                elif type(y) is np.ndarray:
                    return function(hooks.convert(y), x) if reflected else function(x, hooks.convert(y))
            elif isinstance(y, Tensor):
                b = y._value
                found = log.signatures.get((op, type(x), b.type))
                if found is not None:
                    i = log.enter_number(x, found[1])
                    return append(log, (found[0], i, b.position if b.epoch is log.epoch else log.enter(b, y)))
            return otherwise(x, y)
        except Exception as error:
            hide_our_frames(error)
            raise

    return function


def record(signature_: Signature, inputs: Sequence[Tensor]) -> Any:
    """Record an op whose signature is known."""
    log = thread.log
    interceptors = log.interceptors
    if interceptors:
        log.intercept(interceptors[:-1])
        try:
            return interceptors[-1](signature_, inputs, record)
        finally:
            log.intercept(interceptors)
    node: Any = (signature_, *[position_of(log, x) for x in inputs])
    return append(log, node) if signature_.items is None else append_several(log, node)


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Route each op recorded in the block through `interceptor(signature, inputs, record)`."""
    log = thread.log
    outer = log.interceptors
    log.intercept((*outer, interceptor))
    try:
        yield
    finally:
        log.intercept(outer)


IDENTITY = Schema("Identity", lambda x: x, kind="elementwise", arity=1, linear=True, exact=True)
identity = unary(IDENTITY)
