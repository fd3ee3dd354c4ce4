"""A failure, written up as a GradientMismatch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.containers.trees import tree_map
from autodiff.testing import markup
from autodiff.testing.blame import Culprit
from autodiff.testing.comparison import Disagreement
from autodiff.testing.evidence import Evidence, evidence
from autodiff.testing.modes import Difference
from autodiff.testing.packing import widened
from autodiff.testing.patterns import factor_in_words
from autodiff.testing.report import GradientMismatch
from autodiff.testing.search import Failure, Search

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


def _pattern(failure: Failure, found: Evidence, culprit: Culprit | None) -> str:
    """The mistake in words. It shows best before shrinking and in the op alone, but must fit what is printed."""
    if isinstance(failure.finding, Disagreement) and failure.finding.bounds:
        return found.pattern
    clearest = (culprit and culprit.failure) or failure.original or failure
    seen = found if clearest is failure else evidence(clearest)
    if isinstance(clearest.finding, Disagreement) and clearest.finding.bounds:
        return ""
    if seen.pattern or seen.factor is None:
        return seen.pattern or (found.pattern if "finite" in found.pattern else "")
    if found.factor is not None and np.isclose(found.factor, seen.factor, rtol=1e-4, atol=0):
        return factor_in_words(found.factor)
    if found.factor is not None:
        return (
            f"Here the rule gives {found.factor:.6g} times the gradient. On other inputs the factor is different, so "
            "it may depend on their sizes."
        )
    return f"Taken alone, and not as below: {factor_in_words(seen.factor)}" if culprit and culprit.failure else ""


def _extent(failure: Failure, search: Search) -> list[str]:
    """Where the rule was right, if the inputs that are shown are unusual."""
    others = search.report.tally(f"order {failure.order}").cases
    if failure is search.when_empty and others:
        return [f"It fails only on empty inputs: it was right on all the {others} others that could be measured."]
    if failure.long and max(max(x.shape, default=0) for x in failure.case.arrays) > 8:
        shapes = ", ".join(str(x.shape) for x in failure.case.arrays)
        return [
            f"It was right on smaller inputs, and fails at the shapes {shapes}. Look at blocks and limits on length."
        ]
    return []


def _remarks(failure: Failure, found: Evidence, name: str, culprit: Culprit | None, search: Search) -> list[str]:
    lines = [*_extent(failure, search), *_pattern(failure, found, culprit).splitlines()]
    if failure.subject.reference is not None and failure.order == 1 and failure.mode == "reverse":
        lines.append("What is expected is the slope of the reference.")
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
    if failure.comparison and failure.comparison.evaluate.adaptive and found.wrong is not None and found.wrong.any():
        if np.allclose(found.actual[found.wrong], found.expected[found.wrong], rtol=0.01, atol=0):  # type: ignore[index]
            lines.append("If the function or its rule solves to a tolerance, state that, as in noise=1e-6.")
    if found.wrong is None and expected is not None and actual is not None:
        lines.append(f"Expected {expected.dtype}{expected.shape}, got {actual.dtype}{actual.shape}.")
    return lines


def mismatch(
    failure: Failure,
    search: Search,
    culprit: Culprit | None,
    arguments: tuple[Any, ...],
    labels: Sequence[str],
    code: str,
) -> GradientMismatch:
    """`labels` name the subject's inputs, and `arguments` are the case's, nested as the user had them."""
    found, name = evidence(failure), search.report.name
    title = _headline(failure, culprit.name if culprit else name)
    lines = _remarks(failure, found, name, culprit, search)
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
