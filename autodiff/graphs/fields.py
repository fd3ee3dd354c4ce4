"""Taking values out of parsed JSON, with errors that say where and what."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from reprlib import repr as shown
from typing import Any

import numpy as np

from tape.errors import TraceError
from tape.ir.types import KINDS

DTYPES = {dtype.name: np.dtype(dtype.name) for dtype in KINDS}

_NOUNS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


class GraphFormatError(ValueError):
    """A file is not a valid graph, or a graph cannot be written as one."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Turn what a bad file makes a schema raise into an error that names the place."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, TraceError) as error:
        raise GraphFormatError(f"{place}: {error}") from None


def expect(value: Any, kind: type, what: str) -> Any:
    if kind is int and type(value) is float and value.is_integer():  # JSON has one kind of number
        value = int(value)
    if type(value) is not kind:
        raise GraphFormatError(f"{what} must be {_NOUNS[kind]}, not {shown(value)}")
    if type(value) is int and abs(value) >= 1 << 62:
        raise GraphFormatError(f"{what} is too large: {shown(value)}")
    return value


def members(value: Any, what: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    """An object with these keys and no others, so that a misspelt one is not passed over."""
    for key in expect(value, dict, what):
        if key not in required and key not in optional:
            known = ", ".join([*required, *optional]) or "none"
            raise GraphFormatError(f"{what} cannot have {shown(key)}; its keys are: {known}")
    for key in required:
        if key not in value:
            raise GraphFormatError(f"{what} needs {key!r}")
    return value


def dtype_named(name: Any) -> np.dtype:
    if expect(name, str, "a dtype") not in DTYPES:
        raise GraphFormatError(f"{shown(name)} is not a dtype; they are {', '.join(DTYPES)}")
    return DTYPES[name]
