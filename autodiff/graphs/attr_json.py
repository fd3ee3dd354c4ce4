"""Ops' attrs in JSON. A declared attr is written plainly, and any other is tagged with its kind."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from autodiff.graphs import numbers
from autodiff.graphs.attrs import internal, public
from autodiff.graphs.fields import GraphFormatError, dtype_named, expect, members, shown
from tape.ir.attrs import REQUIRED, Attr
from tape.ir.graph import Graph
from tape.ir.schema import Schema, Signature
from tape.ir.symbolic_sizes import Size
from tape.ir.types import Type
from tape.ops.indexing import INDEX
from tape.recorder.tracing import CONSTANT

_UNDECLARED = Attr("any")


def to_json(signature: Signature, graph: Callable[[Graph], Any]) -> dict[str, Any]:
    attrs = public(signature)
    if signature.schema is CONSTANT:
        value = numbers.encoded(np.asarray(attrs.pop("value")))
        return attrs | {"dtype": attrs["dtype"].name} | value

    def plain(value: Any, tagged: bool) -> Any:
        if isinstance(value, Graph):
            return graph(value)
        if isinstance(value, tuple):
            return [plain(item, tagged) for item in value]
        if type(value) is dict:
            return {name: plain(item, tagged) for name, item in value.items()}
        if isinstance(value, Size | np.dtype):
            return {"size" if type(value) is Size else "dtype": str(value)} if tagged else str(value)
        if isinstance(value, np.generic | complex) and np.asarray(value).dtype.kind not in "SUO":
            return {"dtype": np.asarray(value).dtype.name} | numbers.encoded(np.asarray(value))
        if type(value) is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise GraphFormatError(
            f"{signature.schema.name} has an attr that is a {type(value).__name__}. Only numbers, strings, dtypes "
            "and tuples of them can be saved."
        )

    return {name: plain(x, signature.schema.attrs.get(name, _UNDECLARED).holds == "any") for name, x in attrs.items()}


class Reader(Protocol):
    def size(self, value: Any) -> Any: ...
    def body(self, value: Any) -> Graph: ...


def _axis(value: Any, inputs: Sequence[Type]) -> int:
    axis = expect(value, int, "an axis")
    if not inputs or not -inputs[0].ndim <= axis < inputs[0].ndim:
        raise GraphFormatError(f"{inputs[0] if inputs else 'its input'} has no axis {axis}")
    return axis % inputs[0].ndim


def _pair(value: Any, reader: Reader) -> tuple[Any, ...]:
    if len(expect(value, list, "each entry")) != 2:
        raise GraphFormatError(f"each entry must be [before, after], not {shown(value)}")
    return tuple(map(reader.size, value))


def _key(value: Any, reader: Reader, inputs: Sequence[Type]) -> tuple[Any, ...]:
    sizes, key = list(inputs[0].shape), list[Any]()
    for entry in expect(value, list, "it"):
        if entry == "new":
            key.append(None)
            continue
        if not sizes:
            raise GraphFormatError(f"it has more axes than {inputs[0]}")
        size = sizes.pop(0)
        if entry in ("all", "index"):
            key.append(INDEX if entry == "index" else (0, size, 1))
            continue
        entry = members(entry, 'an entry other than "all", "index" or "new"', ["length"], ["start", "step"])
        start, length, step = map(reader.size, (entry.get("start", 0), entry["length"], entry.get("step", 1)))
        key.append(length if len(entry) == 1 else (start, length, step))
    return (*key, *[(0, size, 1) for size in sizes])


def _anything(value: Any, reader: Reader, inputs: Sequence[Type], depth: int = 0) -> Any:
    if type(value) is list and depth < 8:
        return tuple(_anything(item, reader, inputs, depth + 1) for item in value)
    if type(value) not in (list, dict):
        return value
    member = members(value, "it", [], ["size", "float", "dtype", "value", "base64"])
    if "size" in member:
        return reader.size(member["size"])
    if "float" in member:
        return numbers.from_json(member["float"], np.dtype(float), 0).item()
    dtype = dtype_named(member.get("dtype"))
    return dtype if len(member) == 1 else numbers.decoded(member, dtype, ())[()]


def _decoded(attr: Attr, value: Any, reader: Reader, inputs: Sequence[Type]) -> Any:
    if attr.many:
        return tuple(_decoded(attr._replace(many=False), item, reader, inputs) for item in expect(value, list, "it"))
    match attr.holds:
        case "bool" | "text":
            return expect(value, bool if attr.holds == "bool" else str, "it")
        case "integer":
            if not attr.low <= expect(value, int, "it") <= attr.high:
                raise GraphFormatError(f"it must be from {attr.low} to {attr.high}, not {value}")
            return int(value)
        case "nonzero":
            if type(value) not in (int, float) or not 0 < abs(value) < math.inf:
                raise GraphFormatError(f"it must be a finite number other than zero, not {shown(value)}")
            return float(value)
        case "choice":
            if value not in attr.options:
                raise GraphFormatError(f"it must be one of {', '.join(attr.options)}, not {shown(value)}")
            return value
        case "graph":
            return None if value is None and attr.default is None else reader.body(value)
        case "axis":
            return _axis(value, inputs)
        case "size":
            return reader.size(value)
        case "padding":
            return _pair(value, reader)
        case "dtype":
            return dtype_named(value)
        case "slice key":
            return _key(value, reader, inputs)
    return _anything(value, reader, inputs)


def from_json(schema: Schema, given: Any, inputs: Sequence[Type], reader: Reader, place: str) -> dict[str, Any]:
    """The internal attrs of an op in a file. `place` is what an error in its values will name."""
    if schema is CONSTANT:
        given = members(given, "attrs", [], ["dtype", "value", "base64", "weak"])
        dtype, weak = dtype_named(given.get("dtype", "float64")), expect(given.get("weak", False), bool, "weak")
        return internal(schema, {"dtype": dtype, "value": numbers.decoded(given, dtype, ()), "weak": weak}, (), place)
    known = dict.fromkeys(expect(given, dict, "attrs"), _UNDECLARED) if schema.user_defined else schema.file_attrs
    required = [name for name, attr in known.items() if attr.default is REQUIRED]
    members(given, "attrs", required, [name for name in known if name not in required])
    attrs = {}
    for name, value in given.items():
        try:
            attrs[name] = _decoded(known[name], value, reader, inputs)
        except GraphFormatError as error:
            raise GraphFormatError(f"attr {name}: {error}") from None
    return internal(schema, attrs, inputs, place)
