"""Outlines: what is left of an op, or of a list of nodes, when its sizes are taken out.

Sizes of 0 and 1 stay in, since they change what an op means. A program whose shapes change at every call makes new
signatures all the time, but their outlines repeat, and so can the work that is done for them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, count, islice
from operator import attrgetter, itemgetter
from typing import Any

from tape.cache import Cache, shared_cache
from tape.ir.graph import Node
from tape.ir.schema import CALL, Signature
from tape.ir.types import Type, type_of

Sizes = tuple[Any, ...]

_numbers: Cache[int] = shared_cache("outlines", 4000)
_new_number = count(1).__next__
_HOLDS_SIZES, _KEPT = ("size", "slice key"), {0: 0, 1: 1}
_shape, _without_shape = attrgetter("shape"), attrgetter("dtype", "ndim", "weak", "device")
_outline, _sizes, _signature, _operands = (
    attrgetter("outline"),
    attrgetter("sizes"),
    itemgetter(0),
    itemgetter(slice(1, None)),
)


class Resizable(ABC):
    """The callee of a Call op that can be made again at other sizes."""

    __slots__ = ()

    @abstractmethod
    def parts(self) -> tuple[Hashable, list[Signature]]:
        """What it is apart from its signatures, and those."""

    @abstractmethod
    def with_signatures(self, ops: Iterator[Signature]) -> Any:
        """A copy, which takes its signatures from `ops`."""


def _mapped(function: Callable[[int], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_mapped(function, item) for item in value])
    return function(value) if type(value) is int and value > 1 else value


def _attrs_with(op: Signature, size: Callable[[int], Any], type_: Type | None) -> dict[str, Any]:
    """An op's attrs, with a function applied to each size. An attr that is a type is that of the result."""
    declared, attrs = op.schema.attrs, {}
    for name, value in op.attrs.items():
        holds_sizes = name in declared and declared[name].holds in _HOLDS_SIZES
        attrs[name] = _mapped(size, value) if holds_sizes else type_ if value is op.type else value
    return attrs


def _is_resizable(op: Signature) -> bool:
    """The graphs that an op holds, and a user's code, are for one size."""
    if op.schema is CALL:
        return isinstance(op.attrs["callee"], Resizable)
    return not (op.graphs or op.schema.user_defined)


def outline(op: Signature) -> int:
    """A number that the signatures with this outline share. It also sets `op.sizes`."""
    if op.outline is None:
        types = op.inputs + op.outputs
        sizes = list(sum(map(_shape, types), ()))
        key: Any = (op.schema, *map(_without_shape, types), *map(_KEPT.get, sizes))
        is_resizable = _is_resizable(op)
        if op.attrs and is_resizable and op.schema is not CALL:
            key += tuple(_attrs_with(op, lambda size: sizes.append(size) or ..., None).items())  # type: ignore[func-returns-value]
        op.sizes = tuple(sizes)
        op.outline = (_numbers.get(key) or _numbers.put(key, _new_number())) if is_resizable else _new_number()
    return op.outline


def resized(op: Signature, sizes: Sizes) -> Signature:
    """The signature with this one's outline, and these sizes in place of `op.sizes`. Its type rule is not run."""
    rest, arity = iter(sizes), len(op.inputs)
    types = tuple([type_of(tuple(islice(rest, t.ndim)), t.dtype, t.device, t.weak) for t in op.inputs + op.outputs])
    result: Any = types[arity] if op.items is None else types[arity:]
    attrs = op.attrs if op.schema is CALL else _attrs_with(op, lambda _: next(rest), result)
    return Signature(op.schema, types[:arity], attrs, result)


def outlines(ops: Sequence[Signature]) -> tuple[int, ...]:
    found = tuple(map(_outline, ops))
    return tuple(map(outline, ops)) if None in found else found


class Outline:
    """The outline of some nodes, with that of their callees.

    Attributes:
        key: equal for nodes that differ only in their sizes.
        sizes: those of all the signatures, one after another.
    """

    __slots__ = ("calls", "key", "nodes", "ops", "sizes")

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.ops = nodes, list(map(_signature, nodes))
        self.calls = [p for p, op in enumerate(self.ops) if op.schema is CALL and _is_resizable(op)]
        key: list[Any] = [tuple(map(_operands, nodes))]
        for position in self.calls:
            wiring, ops = self.ops[position].attrs["callee"].parts()
            key.append(wiring)
            self.ops += ops
        self.key = (*key, outlines(self.ops))
        self.sizes = tuple(chain.from_iterable(map(_sizes, self.ops)))

    def resized(self, sizes: Sizes) -> tuple[Node, ...]:
        """The nodes with these sizes in place of their own. Ops that come out equal share a signature."""
        rest, made, ops = iter(sizes), dict[Any, Signature](), []
        for op in self.ops:
            own = tuple(islice(rest, len(op.sizes)))
            if any(type(size) is not int or size != old for size, old in zip(own, op.sizes, strict=True)):
                op = made.get(key := (op.outline, own)) or made.setdefault(key, resized(op, own))
            ops.append(op)
        inner = iter(ops[len(self.nodes) :])
        for position in self.calls:
            call = self.ops[position]
            attrs = call.attrs | {"callee": call.attrs["callee"].with_signatures(inner)}
            ops[position] = Signature(CALL, (), attrs, ops[position].type)
        return tuple([(op, *node[1:]) for op, node in zip(ops, self.nodes, strict=False)])
