"""Ops' attrs in JSON. What a built-in attr may hold goes by its name, and anything else is tagged with its kind."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from autodiff.graphs import numbers
from autodiff.graphs.attrs import REQUIRED, declared, internal, public
from autodiff.graphs.fields import GraphFormatError, dtype_named, expect, members, shown
from tape.ir.graph import Graph
from tape.ir.schema import Schema, Signature
from tape.ir.symbolic_sizes import Size
from tape.ir.types import Type, type_of
from tape.ops.indexing import INDEX

MAX_ORDER = 64  # of a derivative or a power: kernels take that many steps


def to_json(signature: Signature, graph: Callable[[Graph], Any]) -> dict[str, Any]:
    attrs = public(signature)
    if signature.schema.name == "Const":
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

    return {name: plain(value, signature.schema.user_defined or name not in _KINDS) for name, value in attrs.items()}


class Reader(Protocol):
    def size(self, value: Any) -> Any: ...
    def body(self, value: Any) -> Graph: ...


Decoder = Callable[[Any, Reader, Sequence[Type]], Any]


def _plain(kind: type) -> Decoder:
    return lambda value, *context: expect(value, kind, "it")


def _integer(low: int, high: float = math.inf) -> Decoder:
    def decode(value: Any, *context: Any) -> int:
        if not low <= expect(value, int, "it") <= high:
            raise GraphFormatError(f"it must be from {low} to {high}, not {value}")
        return int(value)

    return decode


def _each(decode: Decoder) -> Decoder:
    return lambda value, *context: tuple(decode(item, *context) for item in expect(value, list, "it"))


def _size(value: Any, reader: Reader, inputs: Sequence[Type]) -> Any:
    return reader.size(value)


def _axis(value: Any, reader: Reader, inputs: Sequence[Type]) -> int:
    axis = expect(value, int, "an axis")
    if not inputs or not -inputs[0].ndim <= axis < inputs[0].ndim:
        raise GraphFormatError(f"{inputs[0] if inputs else 'its input'} has no axis {axis}")
    return axis % inputs[0].ndim


def _pair(value: Any, *context: Any) -> tuple[Any, ...]:
    if len(expect(value, list, "each entry")) != 2:
        raise GraphFormatError(f"each entry must be [before, after], not {shown(value)}")
    return _each(_size)(value, *context)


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


def _one_of(*options: str) -> Decoder:
    def decode(value: Any, *context: Any) -> str:
        if value not in options:
            raise GraphFormatError(f"it must be one of {', '.join(options)}, not {shown(value)}")
        return value

    return decode


def _stride(value: Any, *context: Any) -> Any:
    return (_each(_integer(1)) if type(value) is list else _integer(1))(value, *context)


def _body(value: Any, reader: Reader, inputs: Sequence[Type]) -> Graph:
    return reader.body(value)


def _power(value: Any, *context: Any) -> float:
    if type(value) not in (int, float) or not 0 < abs(value) < math.inf:
        raise GraphFormatError(f"it must be a finite number other than zero, not {shown(value)}")
    return float(value)


_KINDS: dict[str, Decoder] = {
    **dict.fromkeys(["add", "adjoint", "check", "lower", "reverse", "unit_diagonal", "wrap"], _plain(bool)),
    **dict.fromkeys(["complete", "inverse", "lenient", "vectors"], _plain(bool)),
    **dict.fromkeys(["message", "name", "problem", "side", "what"], _plain(str)),
    **dict.fromkeys(["carries", "count", "sliced", "sources"], _integer(0)),
    **dict.fromkeys(["groups", "length", "size"], _size),
    **dict.fromkeys(["shape", "window"], _each(_size)),
    **dict.fromkeys(["dilation", "spread"], _each(_integer(1))),
    **dict.fromkeys(["axis", "channel_axis"], _axis),
    **dict.fromkeys(["body", "if_false", "if_true", "keep_going", "operator", "residual"], _body),
    **dict.fromkeys(["backward", "forward"], lambda value, reader, _: None if value is None else reader.body(value)),
    "axes": _each(_axis),
    "dtype": lambda value, *_: dtype_named(value),
    "error": _one_of("ValueError", "ZeroDivisionError"),
    "norm": _one_of("backward", "ortho", "forward"),
    "p": _power,
    "exponent": _integer(-MAX_ORDER, MAX_ORDER),
    "key": _key,
    "order": _integer(0, MAX_ORDER),
    "padding": _each(_pair),
    "stride": _stride,
}


def from_json(schema: Schema, given: Any, inputs: Sequence[Type], reader: Reader, place: str) -> dict[str, Any]:
    """The internal attrs of an op in a file. `place` is what an error in its values will name."""
    if schema.name == "Const":
        given = members(given, "attrs", [], ["dtype", "value", "base64", "weak"])
        dtype, weak = dtype_named(given.get("dtype", "float64")), expect(given.get("weak", False), bool, "weak")
        return {"type": type_of((), dtype, weak=weak), "data": numbers.decoded(given, dtype, ()).tobytes()}
    defaults = dict.fromkeys(expect(given, dict, "attrs")) if schema.user_defined else declared(schema)
    required = [name for name, default in defaults.items() if default is REQUIRED]
    members(given, "attrs", required, [name for name in defaults if name not in required])
    attrs = {}
    for name, value in given.items():
        try:
            attrs[name] = (_anything if schema.user_defined else _KINDS.get(name, _anything))(value, reader, inputs)
        except GraphFormatError as error:
            raise GraphFormatError(f"attr {name}: {error}") from None
    return internal(schema, attrs, inputs, place)
