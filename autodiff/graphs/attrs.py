"""Converting an op's attrs between the form in a signature and the one that users and files see."""

from collections.abc import Sequence
from typing import Any

from tape.ir.attrs import Derived
from tape.ir.schema import Schema, Signature
from tape.ir.types import Type


def public(signature: Signature) -> dict[str, Any]:
    """An op's attrs as Python values, with no paths and no internal encodings."""
    schema, attrs = signature.schema, dict(signature.attrs)
    attrs.pop("line", None)
    if "check" in schema.attrs:
        attrs["check"] = signature.can_fail
    return dict(sorted((attrs if schema.to_file is None else schema.to_file(signature, attrs)).items()))


def internal(schema: Schema, given: dict[str, Any], inputs: Sequence[Type], place: str) -> dict[str, Any]:
    """The attrs that a schema takes, from a file's. `place` is what an error in the op's values will name."""
    attrs = dict(given)
    if schema.user_defined:
        runs_python = any(kernel.host for kernel in schema.kernels.values())
        return attrs | {"line": place} if runs_python else attrs
    for name, attr in schema.file_attrs.items():
        if name not in attrs:
            attrs[name] = attr.default.value(inputs, attrs) if isinstance(attr.default, Derived) else attr.default
        if attr.unordered:
            attrs[name] = tuple(sorted(attrs[name]))
    if schema.can_fail and attrs.pop("check", True):
        attrs["line"] = place
    return attrs if schema.from_file is None else schema.from_file(attrs)
