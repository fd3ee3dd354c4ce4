"""Arrays in JSON, bit for bit: small ones as numbers, and the rest as little-endian bytes in base64."""

import base64
import math
from typing import Any

import numpy as np

from autodiff.graphs.fields import GraphFormatError, expect, shown
from tape.ir.types import KINDS, Shape

MAX_LISTED = 64  # elements
_SAFE_INTEGER = 1 << 53  # JavaScript's numbers hold no larger one exactly
_WORDS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "-0": -0.0}


def _real(number: Any) -> Any:
    value = float(number)
    if not math.isfinite(value):
        return str(value)
    short = float(str(number))  # float32's 0.1, in place of 0.10000000149011612
    return short if type(number)(short) == number else value


def to_json(array: np.ndarray) -> Any:
    """Nested lists. A complex number is a pair, and what a JSON number cannot hold is a string."""
    if array.ndim:
        return [to_json(array[index, ...]) for index in range(len(array))]
    number, kind = array[()], KINDS[array.dtype]
    if kind in "fc":
        return _real(number) if kind == "f" else [_real(number.real), _real(number.imag)]
    return number.item() if abs(number.item()) <= _SAFE_INTEGER else str(number)


def _number(value: Any, dtype: np.dtype) -> Any:
    kind = KINDS[dtype]
    if kind == "b":
        return expect(value, bool, "a bool value")
    if kind in "fc" and (type(value) in (int, float) or (type(value) is str and value in _WORDS)):
        return float(_WORDS.get(value, value))
    if kind in "iu" and (type(value) in (int, str) or (type(value) is float and value.is_integer())):
        if not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
            raise GraphFormatError(f"{shown(value)} does not fit {dtype}")
        return int(value)
    raise GraphFormatError(f"{shown(value)} is not a {dtype} value")


def from_json(values: Any, dtype: np.dtype, rank: int) -> np.ndarray:
    """The array that `to_json` wrote. Axes after an empty one have size zero."""
    shape, level = [], [values]
    for _ in range(rank):
        lengths = {len(expect(row, list, f"each level of values with {rank} axes")) for row in level}
        if len(lengths) > 1:
            raise GraphFormatError(f"the rows of an array have different lengths: {shown(sorted(lengths))}")
        shape.append(max(lengths, default=0))
        level = [item for row in level for item in row]
    if KINDS[dtype] == "c":
        pairs = [item if type(item) is list and len(item) == 2 else (item, 0) for item in level]
        numbers = [complex(_number(real, dtype), _number(imag, dtype)) for real, imag in pairs]
    else:
        numbers = [_number(item, dtype) for item in level]
    with np.errstate(over="ignore"):
        return np.array(numbers, dtype).reshape(shape)


def encoded(array: np.ndarray) -> dict[str, Any]:
    """The member "value" if that is short and exact, and otherwise "base64"."""
    if 0 < array.size <= MAX_LISTED:
        value = to_json(array)
        if from_json(value, array.dtype, array.ndim).tobytes() == array.tobytes():
            return {"value": value}
    little = array.byteswap() if not np.little_endian else array
    return {"base64": base64.b64encode(little.tobytes()).decode()}


def decoded(member: dict[str, Any], dtype: np.dtype, shape: Shape) -> np.ndarray:
    """The array in an object's "value" or "base64". It is never larger than the text that holds it."""
    if ("value" in member) == ("base64" in member):
        raise GraphFormatError('it needs either "value" or "base64"')
    size = math.prod(shape)
    if "value" in member:
        array = from_json(member["value"], dtype, len(shape))
        if array.shape != shape and (size or array.size):
            raise GraphFormatError(f"its value has shape {list(array.shape)}, not {list(shape)}")
        return array.reshape(shape)
    data = base64.b64decode(expect(member["base64"], str, "base64"), validate=True)
    if len(data) != size * dtype.itemsize:
        raise GraphFormatError(f"it has {len(data)} bytes, and its shape and dtype need {size * dtype.itemsize}")
    if KINDS[dtype] == "b" and data.strip(b"\0\1"):
        raise GraphFormatError("each byte of a bool array must be 0 or 1")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if np.little_endian else array.byteswap()
