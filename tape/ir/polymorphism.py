"""Shape polymorphism: one signature, with symbols for its sizes, that stands for an op at many sizes.

Two signatures are in one family if they differ only in their sizes, and the same sizes are 0, are 1, or equal each
other. Work that is done for the family, such as tracing a gradient rule, then serves sizes that were never seen.
"""

from collections.abc import Mapping
from typing import Any

from tape.cache import Cache, shared_cache
from tape.errors import TraceError
from tape.ir.schema import Signature, signature
from tape.ir.symbolic_sizes import Size, Symbol, evaluate, unknown_sizes
from tape.ir.types import Type, type_of

Sizes = Mapping[Symbol, int]

MEMBERS = 4  # a family gets its signature when this many have been seen: for fixed shapes, it would be wasted work

_families: Cache["Family"] = shared_cache("families of signatures", 2000)
_HOLDS_SIZES = ("size", "slice key")


class Family:
    """`signature` is None while the family is small, and for an op that needs its sizes, as most reshapes do."""

    __slots__ = ("members", "signature", "symbols")

    def __init__(self) -> None:
        self.members = 0
        self.signature: Signature | None = None
        self.symbols: list[Symbol] = []

    def holds_for(self, sizes: Sizes) -> bool:
        """Whether all that has been assumed of the symbols, by comparing them, is true of these sizes."""
        for symbol, size in sizes.items():  # noqa: SIM110  # twice as fast as `all`
            if size < symbol.least or symbol.requirements:
                return False
        return True


def family_of(op: Signature) -> tuple[Family, list[int]]:
    """Count a new signature into its family. The list has its size for each of the family's symbols."""
    numbers: dict[Any, Any] = {0: 0, 1: 1}  # from each size to its number, in the order of their first use
    number = numbers.setdefault
    key: list[Any] = [op.schema]
    for x in op.inputs:
        key.append((x.dtype, x.weak, *[number(size, len(numbers)) for size in x.shape]))
    if op.attrs:
        key += _with_sizes(op, {size: (None, index) for size, index in numbers.items()}).items()
    family = _families.get(tuple(key)) or _families.put(tuple(key), Family())
    family.members += 1
    sizes = list(numbers)[2:]
    if family.members == MEMBERS:
        family.symbols = [Symbol(f"n{index}", least=2) for index in range(len(sizes))]
        family.signature = _generalised(op, {n: symbol.size for n, symbol in zip(sizes, family.symbols, strict=True)})
    return family, sizes


def _replaced(value: Any, sizes: Mapping[int, Any]) -> Any:
    if type(value) is tuple:
        return tuple([_replaced(item, sizes) for item in value])
    return sizes.get(value, value) if type(value) is int and value > 1 else value


def _with_sizes(op: Signature, sizes: Mapping[int, Any]) -> dict[str, Any]:
    """The op's attrs, with the sizes in them replaced."""
    declared = op.schema.attrs
    return {
        name: _replaced(value, sizes) if name in declared and declared[name].holds in _HOLDS_SIZES else value
        for name, value in op.attrs.items()
    }


def _generalised(op: Signature, symbols: Mapping[int, Size]) -> Signature | None:
    inputs = tuple([type_of(_replaced(x.shape, symbols), x.dtype, x.device, x.weak) for x in op.inputs])
    try:
        with unknown_sizes():
            return signature(op.schema, inputs, **_with_sizes(op, symbols))
    except (TraceError, ValueError, IndexError):  # the type rule needs two sizes to be related
        return None


def specialised(value: Any, sizes: Sizes) -> Any:
    """A size, a type or a tuple of them, with these values for the symbols."""
    if type(value) is Size:
        return evaluate(value, sizes) if value.symbol is None else sizes[value.symbol]
    if type(value) is tuple:
        return tuple([item if type(item) is int else specialised(item, sizes) for item in value])
    if type(value) is Type:
        return type_of(specialised(value.shape, sizes), value.dtype, value.device, value.weak)
    return value


def member(op: Signature, sizes: Sizes) -> Signature:
    """A polymorphic signature at these sizes."""
    attrs = {name: specialised(value, sizes) for name, value in op.attrs.items()}
    return signature(op.schema, specialised(op.inputs, sizes), **attrs)
