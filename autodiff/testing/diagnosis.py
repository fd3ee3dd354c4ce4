"""A failure, written up as a GradientMismatch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.containers.trees import tree_map
from autodiff.testing import markup
from autodiff.testing.blame import Culprit
from autodiff.testing.evidence import Evidence, evidence
from autodiff.testing.modes import Difference
from autodiff.testing.packing import widened
from autodiff.testing.report import GradientMismatch
from autodiff.testing.search import Failure

ROWS = 8


class _Literal:
    """An array whose repr is code that makes it exactly."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = x

    def __repr__(self) -> str:
        x = self.x
        name = repr(x.dtype.name)
        if not x.size:
            return f"np.zeros({x.shape}, {name})"
        shortest = x.astype(str).astype(widened(x).dtype) if x.dtype == np.float32 else widened(x)
        text = repr(shortest.tolist()).replace("nan", "np.nan").replace("inf", "np.inf")
        return f"np.array({text}{'' if x.dtype in (np.float64, np.complex128) else f', {name}'})"


def literal(tree: Any) -> str:
    return repr(tree_map(lambda x: _Literal(x) if isinstance(x, np.ndarray) else x, tree))


def _number(x: Any) -> str:
    return format(widened(np.asarray(x)).item(), ".9g")


def _rows(found: Evidence, x: np.ndarray | None) -> list[tuple[str, ...]]:
    """Expected beside actual, wrong elements first if there are many."""
    if found.expected is None or found.actual is None or found.wrong is None:
        return []
    measured = np.flatnonzero(~np.isnan(found.expected) | found.wrong)
    shown = np.sort(measured[np.argsort(~found.wrong.ravel()[measured], kind="stable")[:ROWS]])
    rows = [("element", *["value"] * (x is not None), "expected", "actual", "")]
    for flat in shown:
        place = np.unravel_index(flat, found.expected.shape)
        numbers = [_number(array[place]) for array in (x, found.expected, found.actual) if array is not None]
        rows.append((str(list(map(int, place))), *numbers, "<- wrong" if found.wrong[place] else ""))
    return rows


def _headline(failure: Failure, name: str) -> str:
    error = failure.finding.error
    if isinstance(failure.finding, Difference):
        other = "reverse mode" if failure.mode == "forward" else "a loop over the examples"
        what = f"raised {type(error).__name__}: {error}" if error else f"disagrees with {other}"
        return f"{failure.finding.call} of {name} {what}"
    if error:
        what = "the gradient" if failure.order == 1 else f"the derivative of order {failure.order}"
        return f"{what} of {name} raised {type(error).__name__} on inputs that its forward accepts: {error}"
    return f"the gradient of {name} is wrong" + (f" at order {failure.order}" if failure.order > 1 else "")


def _remarks(failure: Failure, found: Evidence, name: str, culprit: Culprit | None) -> list[str]:
    pattern = evidence((culprit and culprit.failure) or failure.original or failure).pattern
    lines = [pattern] if pattern else [found.pattern] if "finite" in found.pattern else []
    if culprit and culprit.name != name:
        lines.append(f"{name} uses it at {culprit.line}.")
    if failure.order > 1:
        lines.append(
            f"Order {failure.order - 1} is right here. Below, the gradient is differentiated in turn; "
            f"if you never need that, pass order={failure.order - 1}."
        )
    if failure.mode == "batching" and not failure.finding.error:
        lines.append("If an op is declared elementwise, each element of its result may depend on that element only.")
    expected, actual = found.expected, found.actual
    if found.wrong is None and expected is not None and actual is not None:
        lines.append(f"Expected {expected.dtype}{expected.shape}, got {actual.dtype}{actual.shape}.")
    return lines


def mismatch(
    failure: Failure, name: str, culprit: Culprit | None, arguments: tuple[Any, ...], labels: Sequence[str], code: str
) -> GradientMismatch:
    """`labels` name the subject's inputs, and `arguments` are the case's, nested as the user had them."""
    found = evidence(failure)
    title = _headline(failure, culprit.name if culprit else name)
    lines = _remarks(failure, found, name, culprit)
    described = [f"inputs:     {', '.join(map(literal, arguments))}"]
    if found.cotangents:
        described.append(f"cotangent:  {', '.join(map(literal, found.cotangents))}")
    described = [line if len(line) < 400 else f"{line[:400]} ..." for line in described]
    caption, x = "", None
    if found.input is not None and failure.comparison:
        x = failure.comparison.subject.inputs[found.input]
        caption = f"With respect to {labels[found.input] if found.input < len(labels) else 'the incoming `grad`'}:"
    rows = _rows(found, x)
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    grid = ["  " + "  ".join(map(str.ljust, row, sizes)).rstrip() for row in rows]
    shown = code if len(code) < 4000 else "see the `code` attribute of this error"

    parts = [[title, *lines], described, [caption] * bool(caption) + grid, ["To reproduce:", f"  {shown}"]]
    error = GradientMismatch("\n\n".join("\n".join(part) for part in parts if part))
    error.op, error.inputs, error.code = culprit.name if culprit else None, arguments, code
    error.expected, error.actual, error.cotangents = found.expected, found.actual, found.cotangents
    error.order, error.mode, error.__cause__ = failure.order, failure.mode, failure.finding.error
    error._html = markup.card(
        False,
        title,
        *map(markup.paragraph, lines),
        markup.code("\n".join(described)),
        markup.paragraph(caption),
        markup.table(rows[0], rows[1:]) if rows else "",
        "" if found.curve is None else markup.plot(found.curve, found.at),
        markup.code(shown),
    )
    return error
