"""Outlines: what is left of an op, or of a list of nodes, when its sizes are taken out.

Sizes of 0 and 1 stay in, since they change what an op means. A program whose shapes change at every call makes new
signatures all the time, but their outlines repeat, and so can the work that is done for them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, compress, count, islice
from operator import attrgetter, itemgetter, not_
from typing import Any

from tape.cache import Cache, shared_cache
from tape.ir.graph import Graph, Node
from tape.ir.schema import CALL, Signature
from tape.ir.types import Type, type_of

Sizes = tuple[Any, ...]

_numbers: Cache[int] = shared_cache("outlines", 4000)
_new_number = count(1).__next__
_HOLDS_SIZES, _KEPT = ("size", "slice key"), {0: 0, 1: 1}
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
    """A loop's or branch's graphs, a function under `jit` and a user's code are for one size."""
    if op.schema is CALL:
        return isinstance(op.attrs["callee"], Resizable | Graph) and not op.attrs["compile"]
    return not (op.graphs or op.schema.user_defined)


def _number(key: Hashable) -> int:
    return _numbers.get(key) or _numbers.put(key, _new_number())


def _outline_of_type(type_: Type) -> int:
    type_.outline = _number((type_.dtype, type_.weak, type_.device, *map(_KEPT.get, type_.shape)))
    return type_.outline


def outline(op: Signature) -> int:
    """A number that the signatures with this outline share. It also sets `op.sizes`."""
    if op.outline is None:
        key: Any = (op.schema,)
        sizes: Sizes = ()
        for type_ in op.inputs + op.outputs:
            key += (type_.outline or _outline_of_type(type_),)
            sizes += type_.shape
        is_resizable = _is_resizable(op)
        if op.attrs and is_resizable and op.schema is not CALL:
            found: list[int] = []
            key += tuple(_attrs_with(op, lambda size: found.append(size) or ..., None).items())  # type: ignore[func-returns-value]
            sizes += tuple(found)
        op.sizes, op.outline = sizes, _number(key) if is_resizable else _new_number()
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
    if None not in found:
        return found
    for op in compress(ops, map(not_, found)):
        outline(op)
    return tuple(map(_outline, ops))


def wiring(nodes: Sequence[Node]) -> Hashable:
    """All that there is to some nodes besides their signatures."""
    return tuple(map(_operands, nodes))


def _calls(nodes: Sequence[Node]) -> dict[int, Any]:
    """The callees that can be resized, by position."""
    ops = enumerate(map(_signature, nodes))
    return {position: op.attrs["callee"] for position, op in ops if op.schema is CALL and _is_resizable(op)}


def _parts(nodes: Sequence[Node]) -> tuple[Hashable, list[Signature]]:
    """As `Resizable.parts`. The callees' signatures come after the nodes' own."""
    wirings = [wiring(nodes)]
    ops = list(map(_signature, nodes))
    for callee in _calls(nodes).values():
        inner, inner_ops = _parts(callee.nodes) if isinstance(callee, Graph) else callee.parts()
        wirings.append((inner, callee.arity, callee.outputs) if isinstance(callee, Graph) else inner)
        ops += inner_ops
    return tuple(wirings), ops


def _with_signatures(nodes: Sequence[Node], given: Iterator[Signature]) -> tuple[Node, ...]:
    ops = list(islice(given, len(nodes)))
    for position, callee in _calls(nodes).items():
        if isinstance(callee, Graph):
            callee = Graph(_with_signatures(callee.nodes, given), callee.arity, callee.outputs)
        else:
            callee = callee.with_signatures(given)
        ops[position] = Signature(CALL, (), {"callee": callee, "compile": False}, ops[position].type)
    return tuple([(op, *node[1:]) for op, node in zip(ops, nodes, strict=True)])


class Outline:
    """The outline of some nodes, with that of their callees.

    Attributes:
        key: equal for nodes that differ only in their sizes.
        sizes: those of all the signatures, one after another.
    """

    __slots__ = ("key", "nodes", "ops", "sizes")

    def __init__(self, nodes: Sequence[Node]) -> None:
        wirings, self.ops = _parts(nodes)
        self.nodes, self.key = nodes, (wirings, outlines(self.ops))
        self.sizes = tuple(chain.from_iterable(map(_sizes, self.ops)))

    def resized(self, sizes: Sizes) -> tuple[Node, ...]:
        """The nodes with symbols in place of some of their sizes. Ops that come out equal share a signature."""
        rest, made, ops = iter(sizes), dict[Any, Signature](), []
        for op in self.ops:
            own = tuple(islice(rest, len(op.sizes)))
            if any(type(size) is not int for size in own):
                op = made.get(key := (op.outline, own)) or made.setdefault(key, resized(op, own))
            ops.append(op)
        return _with_signatures(self.nodes, iter(ops))
