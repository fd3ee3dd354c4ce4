"""Ops' attrs as users and files see them: their names, their defaults, and how they differ from the internal ones."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.graphs.rewriting import untraced
from tape.ir.graph import Graph
from tape.ir.schema import Schema, Signature
from tape.ir.types import Type
from tape.ops.indexing import INDEX

REQUIRED: Any = inspect.Parameter.empty


class Derived:
    """A default that depends on the op's inputs and its earlier attrs."""

    def __init__(self, text: str, value: Callable[[Sequence[Type], dict[str, Any]], Any]) -> None:
        self.text, self.value = text, value


_ALL_AXES = Derived("all axes", lambda inputs, _: tuple(range(inputs[0].ndim)))
_LAST_AXIS = Derived("the last axis", lambda inputs, _: inputs[0].ndim - 1)
_LAST_AXES = Derived("the last axis", lambda inputs, _: (inputs[0].ndim - 1,))
_FOURIER = {"axes": _LAST_AXES, "norm": "backward"}
_ONES = Derived("ones", lambda inputs, _: (1,) * (inputs[0].ndim - 2))
_GEOMETRY = {
    **dict.fromkeys(["stride", "dilation", "spread"], _ONES),
    "padding": Derived("zeros", lambda inputs, _: ((0, 0),) * (inputs[0].ndim - 2)),
    "groups": 1,
}
_MARKED = {"count": REQUIRED, "sources": 0, "forward": None, "backward": None, "name": ""}

# The attrs that have defaults or that an op's `infer` does not name. Files depend on these: add, but never change.
# "check" stands for the internal `line`, whose presence makes an op fail on bad values.
_DECLARED: dict[str, dict[str, Any]] = {
    **{op: {"axes": _LAST_AXES} for op in ("Softmax", "LogSoftmax")},
    **{op: {"axis": 0, "reverse": False} for op in ("Cumsum", "Cumprod", "LinearRecurrence")},
    **{op: {"order": 0} for op in ("Sinc", "Erfcx", "Polygamma", "PolygammaStep")},
    **{op: {"check": True} for op in ("MatrixInverse", "Cholesky")},
    "Assert": {"problem": "a check failed", "error": "ValueError"},
    "ArgSort": {"axis": _LAST_AXIS},
    "BiasAdd": {"channel_axis": _LAST_AXIS},
    "CheckIndex": {"wrap": True, "what": "index"},
    "Checkpoint": _MARKED,
    "Concat": {"axis": 0},
    "Conv": _GEOMETRY,
    "ConvBackpropFilter": _GEOMETRY,
    "CustomGradient": _MARKED,
    "Eig": {"vectors": True},
    "Eigh": {"lower": True, "vectors": True},
    "Fft": _FOURIER | {"inverse": False},
    "Gather": {"axis": 0},
    "Guard": {"order": REQUIRED},
    "IntegerPow": {"exponent": REQUIRED},
    "Irfft": _FOURIER,
    "KrylovSolve": {"operator": REQUIRED, "check": True},
    "Norm": {"p": 2.0},
    "Opaque": {"lenient": False},
    "Pow": {"check": Derived("for integers", lambda inputs, _: not inputs[0].inexact and inputs[1].kind == "i")},
    "Qr": {"complete": False},
    "Rfft": _FOURIER,
    "Scan": {"length": Derived("the first sliced input's", lambda i, a: i[a["carries"]].shape[0]), "reverse": False},
    "Scatter": {"axis": 0, "add": False},
    "SearchSorted": {"side": "left"},
    "SliceUpdate": {"add": False},
    "Solve": {"adjoint": False, "check": True},
    "Svd": {"vectors": True},
    "Transpose": {"axes": Derived("reversed", lambda inputs, _: tuple(range(inputs[0].ndim))[::-1])},
    "TriangularSolve": {"lower": True, "unit_diagonal": False, "check": False},
}


@functools.lru_cache(512)
def declared(schema: Schema) -> dict[str, Any]:
    """The attrs that a built-in op has in a file, with their defaults."""
    if schema.name == "Const":
        return {"dtype": "float64", "value": REQUIRED, "weak": False}
    parameters = inspect.signature(schema.infer).parameters.values()
    named = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "line"}
    return named | ({"axes": _ALL_AXES} if schema.kind == "reduction" else {}) | _DECLARED.get(schema.name, {})


@functools.lru_cache(512)
def _always_checks(schema: Schema) -> bool:
    return schema.name == "Assert" or "line" in inspect.signature(schema.infer).parameters


def _public_entry(entry: Any, size: Any) -> Any:
    if type(entry) is not tuple:
        return "new" if entry is None else "index" if entry == INDEX else {"length": entry}
    return "all" if entry == (0, size, 1) else dict(zip(("start", "length", "step"), entry, strict=True))


def public(signature: Signature) -> dict[str, Any]:
    """An op's attrs as Python values, with no paths and no internal encodings."""
    attrs, name = dict(signature.attrs), signature.schema.name
    checks = attrs.pop("line", None) is not None
    if name == "Const":
        dtype, weak = signature.type.dtype, {"weak": True} if signature.type.weak else {}
        return {"dtype": dtype, "value": np.frombuffer(attrs["data"], dtype)[0]} | weak
    if "check" in _DECLARED.get(name, ()) and (checks or name != "Pow" or not signature.type.inexact):
        attrs["check"] = checks
    if name in ("Slice", "SliceUpdate"):
        sizes = iter(signature.inputs[0].shape)
        attrs["key"] = tuple(_public_entry(entry, entry is None or next(sizes)) for entry in attrs["key"])
    if name in ("CustomGradient", "Checkpoint") and not isinstance(attrs["backward"], Graph):
        attrs["backward"] = None
    if name == "Print":
        attrs["format"] = attrs["format"].text
    return dict(sorted(attrs.items()))


def internal(schema: Schema, given: dict[str, Any], inputs: Sequence[Type], place: str) -> dict[str, Any]:
    """The attrs that a schema takes, from a file's. `place` is what an error in the op's values will name."""
    attrs = dict(given)
    if schema.user_defined:
        runs_python = any(kernel.host for kernel in schema.kernels.values())
        return attrs | {"line": place} if runs_python else attrs
    for name, default in declared(schema).items():
        if name not in attrs:
            attrs[name] = default.value(inputs, attrs) if isinstance(default, Derived) else default
    if attrs.pop("check", False) or _always_checks(schema):
        attrs["line"] = place
    if "axes" in attrs and (schema.kind == "reduction" or "Softmax" in schema.name):
        attrs["axes"] = tuple(sorted(attrs["axes"]))
    if "sources" in attrs and attrs["backward"] is None and (attrs["sources"] or schema.name == "CustomGradient"):
        attrs["backward"] = untraced(attrs["name"])
    if schema.name == "Scan":  # its gradient needs the carries of every step, which a file need not ask for
        body, count = attrs["body"], min(attrs["carries"], attrs["body"].arity)
        history = sorted(set(range(count)) - set(body.outputs[count:]))
        attrs["body"] = Graph(body.nodes, body.arity, [*body.outputs, *history])
    return attrs
