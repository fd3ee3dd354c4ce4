"""Conditions on values, which fail when a result that depends on them is read."""

from tape.errors import user_line
from tape.ir.attrs import Attr
from tape.ops.arithmetic import where
from tape.ops.kinds import elementwise
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = ["checked"]

ASSERT = elementwise(
    "Assert",
    1,
    accepts="b",
    differentiable=False,
    can_fail=True,
    attrs={
        "problem": Attr("text", "a check failed"),
        "error": Attr("choice", "ValueError", options=("ValueError", "ZeroDivisionError")),
    },
    sample=lambda draw: ([draw.indices(1, *draw.shape()) == 0], {"problem": "", "error": "ValueError", "line": ""}),
)


def checked(x: Tensor, holds: Tensor, problem: str, error: type[Exception] = ValueError) -> Tensor:
    """`x`, unless an element of `holds` is false: then reading it raises ValueError or ZeroDivisionError."""
    return where(apply(ASSERT, holds, problem=problem, error=error.__name__, line=user_line()), x, False)
