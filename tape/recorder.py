"""Recording an op: look up its signature, and append a node to the thread's log. This is the hot path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from tape import crossings, cuts
from tape.cuts import Cut
from tape.errors import hide_our_frames
from tape.graph import Graph, Node
from tape.listeners import stretch_of
from tape.log import SIGNATURES, Interceptor, Log, thread
from tape.schema import CALL, ITEM, NUMBER, Schema, Signature, signature
from tape.tensor import Tensor, from_numpy
from tape.types import PYTHON_SCALARS, Type, type_of
from tape.values import Value, entry_node

MAX_SIGNATURES = 20_000

_new, _data = object.__new__, attrgetter("data")

# Turns what is neither a Tensor nor a Python number into a Tensor. `tape.ops.creation` widens it to
# nested lists that hold Tensors, which takes ops to build.
convert: Callable[[Any], Tensor] = from_numpy


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else convert(x)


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
    if position > log.limit:
        log.at_limit(node[0])
    return tensor


def _append_several(log: Log, node: Node) -> tuple[Tensor, ...]:
    epoch = log.epoch
    position = first = len(log.nodes)
    values, nodes, results = [], [node], []
    for op in (node[0], *node[0].items):
        values.append(value := _new(Value))
        value.type, value.data, value.owner = op.type, log, None
        value.epoch, value.position = epoch, position
        if position > first:
            nodes.append((op, first))
            results.append(tensor := _new(Tensor))
            tensor._value, tensor._origin = value, 0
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
        if not all(isinstance(x, Tensor) or type(x) in PYTHON_SCALARS for x in operands):
            return apply(schema, *[x if type(x) in PYTHON_SCALARS else as_tensor(x) for x in operands], **attrs)
        found = SIGNATURES.get(key) or _learn(key, schema, operands, attrs)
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
    return append(log, tuple(node)) if found[0].items is None else _append_several(log, tuple(node))


def _learn(key: tuple, schema: Schema, operands: Sequence[Any], attrs: dict[str, Any]) -> tuple:
    """The signature of a call, then for each Python number its node and its converter."""
    types = [x.type if isinstance(x, Tensor) else type_of((), PYTHON_SCALARS[type(x)], weak=True) for x in operands]
    dtypes = schema.operands(*types) if schema.operands else [type_.dtype for type_ in types]
    stays_weak = any(isinstance(x, Tensor) for x in operands) and all(type_.weak for type_ in types)
    numbers: list[Any] = [None] * len(types)
    for index, x in enumerate(operands):
        if not isinstance(x, Tensor):
            types[index] = type_of((), dtypes[index], weak=stays_weak)
            number = signature(NUMBER, (), type=types[index], beside_array=any(type_.ndim for type_ in types))
            numbers[index] = (number,), converter(dtypes[index])
    return store(key, (signature(schema, tuple(types), **attrs), *numbers))


def store(key: tuple, found: tuple) -> tuple:
    if len(SIGNATURES) > MAX_SIGNATURES:
        SIGNATURES.clear()
    SIGNATURES[key] = found
    return found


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


def binary(schema: Schema, reflected: bool = False, **attrs: Any) -> Callable[[Any, Any], Tensor]:
    """`apply` for an op of two inputs and fixed attrs, at under half the cost."""
    op = (schema, *attrs.items()) if attrs else schema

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
                    return function(convert(y), x) if reflected else function(x, convert(y))
            elif isinstance(y, Tensor):
                b = y._value
                found = log.signatures.get((op, type(x), b.type))
                if found is not None:
                    i = log.enter_number(x, found[1])
                    return append(log, (found[0], i, b.position if b.epoch is log.epoch else log.enter(b, y)))
            return apply(schema, x, y, **attrs)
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
    node = (signature_, *[position_of(log, x) for x in inputs])
    return append(log, node) if signature_.items is None else _append_several(log, node)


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


class Replay:
    """The emitter that records nodes again, on Tensors."""

    def add(self, node: Node) -> Any:
        if node[0].schema is ITEM:
            return node[1][node[0].attrs["index"]]
        return record(node[0], node[1:])

    def call(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        return graph.emit(self, arguments)

    def type(self, x: Tensor) -> Type:
        return x._value.type


REPLAY = Replay()


class Callee(Protocol):
    """A Graph, or something that can write one out when asked."""

    @property
    def output_types(self) -> tuple[Type, ...]: ...

    def emit(self, emitter: Any, arguments: Sequence[Any]) -> list[Any]: ...


def unobserved() -> bool:
    """Whether ops go to the backends without any tape, trace or interceptor looking at them."""
    log = thread.log
    return not (log.listeners or log.tracing or log.interceptors)


def call(callee: Callee, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    """Record a whole graph: as one node, unless something needs to see its ops."""
    if unobserved():
        results = call_as_one(call_signature(callee), [x._value for x in arguments])
    else:
        results = distinct(callee.emit(REPLAY, arguments), arguments)
    if isinstance(callee, Graph) and callee.has_effect():
        thread.log.cut()  # so that it prints now
    return results


def call_signature(callee: Callee, compile: bool = False) -> Signature:
    return signature(CALL, (), callee=callee, compile=compile)


def call_as_one(signature_: Signature, arguments: Sequence[Value]) -> Sequence[Tensor]:
    log = thread.log
    epoch, enter = log.epoch, log.enter
    return _append_several(log, (signature_, *[a.position if a.epoch is epoch else enter(a) for a in arguments]))


class Compiled:
    """A graph that goes straight to the executor, to be compiled at once. For `jit`, when nothing is listening."""

    def __init__(self, graph: Graph) -> None:
        self.call = call_signature(graph, compile=True)
        self.cuts: dict[tuple[type, ...], Cut] = {}  # by the classes of the data

    def __call__(self, arguments: list[Value]) -> list[Tensor]:
        data = list(map(_data, arguments))
        cut = self.cuts.get(tuple(map(type, data)))
        if cut is None:
            for value in arguments:
                if isinstance(value.data, Log):
                    value.data.compute(value)
            data = list(map(_data, arguments))
            cut = self.cuts.get(tuple(map(type, data))) or self._cut(arguments)
            self.cuts[tuple(map(type, data))] = cut
        results = []
        for value in map(Value, self.call.type, cuts.executor.execute(cut, data, [])[1]):
            results.append(tensor := _new(Tensor))
            tensor._value, tensor._origin = value, 0
        return results

    def _cut(self, arguments: list[Value]) -> Cut:
        count = len(arguments)
        nodes = (*map(entry_node, arguments), (self.call, *range(count)), *[(i, count) for i in self.call.items or ()])
        return Cut((stretch_of(0, nodes),), bytes([True] * len(nodes)), None)


def distinct(results: Sequence[Tensor], others: Sequence[Tensor] = ()) -> list[Tensor]:
    """The results, with a copy in place of any that shares its Value with another tensor."""
    taken = {x._value for x in others}
    fresh = []
    for x in results:
        fresh.append(identity(x) if x._value in taken else x)
        taken.add(x._value)
    return fresh


def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each tensor. If nothing needs to see it made, one that is computed records no op."""
    shares, copies = unobserved() and not crossings.several, []
    for x in tensors:
        value = x._value
        if shares and not isinstance(value.data, Log):
            copies.append(copy := _new(Tensor))
            copy._value, copy._origin = Value(value.type, value.data), 0
        else:
            copies.append(identity(x))
    return copies


IDENTITY = Schema("Identity", lambda x: x, kind="elementwise", arity=1, linear=True)
identity = unary(IDENTITY)
