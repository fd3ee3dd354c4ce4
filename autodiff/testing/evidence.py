"""What a failure looks like up close: the two gradients of one input, their pattern, and a curve through the point."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from autodiff.testing.comparison import Comparison, Disagreement
from autodiff.testing.modes import Difference
from autodiff.testing.packing import Arrays, floats, inexact, unpack, widened, widths
from autodiff.testing.patterns import by_experiment, by_inspection, common_factor
from autodiff.testing.search import Failure
from autodiff.testing.slopes import measure

EFFORT = 60_000  # about how many elements to compute for each step of the ladder


@dataclass
class Evidence:
    """`expected` is NaN where no slope was measured, and `wrong` flags the elements that differ."""

    input: int | None = None
    expected: np.ndarray | None = None
    actual: np.ndarray | None = None
    wrong: np.ndarray | None = None
    cotangents: Arrays = ()
    pattern: str = ""
    factor: float | None = None  # if the rule is a multiple of the gradient
    curve: np.ndarray | None = None  # rows of (value of one element, measured slope, the rule's)
    at: float = 0.0  # that element's value in the failing case


def evidence(failure: Failure) -> Evidence:
    """Of a larger input, only the elements around the wrong one get an expected value."""
    finding, comparison = failure.finding, failure.comparison
    if isinstance(finding, Difference):
        if finding.expected is None or finding.actual is None or finding.expected.shape != finding.actual.shape:
            return Evidence(None, finding.expected, finding.actual)
        wrong = ~np.isclose(finding.expected, finding.actual, rtol=1e-6, atol=0, equal_nan=True)
        return Evidence(None, finding.expected, finding.actual, wrong)
    assert comparison is not None
    cotangents = unpack(finding.cotangent, floats(comparison.outputs))
    if finding.direction is None:
        return Evidence(cotangents=cotangents)

    inputs = comparison.subject.inputs
    gradient = comparison.subject.gradients(finding.cotangent[None])[0]
    if finding.bounds is not None:
        return _at_kink(comparison, finding, finding.bounds, cotangents)
    coordinate = _wrong_coordinate(comparison, finding, gradient)
    ends = list(accumulate(widths(inputs)))
    index = int(np.searchsorted(ends, coordinate, side="right"))
    own = np.arange(ends[index] - widths(inputs)[index], ends[index])
    near = own[np.argsort(abs(own - coordinate), kind="stable")[: max(8, min(256, EFFORT // comparison.evaluate.size))]]
    near = near[comparison.scales[near] > 0]
    expected, wrong = np.full(gradient.size, np.nan), np.zeros(gradient.size)
    if comparison.empty:
        expected[:], wrong = 0, (gradient != 0).astype(float)
    else:
        slopes, excess = _measured(comparison, finding, gradient, list(near[:, None]))
        expected[near], wrong[near] = slopes / comparison.scales[near], excess > 1
    wide = [widened(x) for x in inputs]
    measured, actual, flags = (unpack(v, wide)[index] for v in (expected, gradient, wrong))
    found = Evidence(index, measured, actual, np.asarray(flags != 0), cotangents)
    others = [unpack(gradient, wide)[i] for i, x in enumerate(inputs) if i != index and inexact(x)]
    with suppress(Exception):
        found.curve, found.at = _curve(comparison, finding, coordinate), comparison.evaluate.point[coordinate]
    found.pattern, found.factor = by_inspection(measured, actual, others), common_factor(measured, actual, found.curve)
    with suppress(Exception):
        found.pattern = by_experiment(comparison, finding, expected, own) or found.pattern
    return found


def _at_kink(
    comparison: Comparison, finding: Disagreement, bounds: tuple[float, float], cotangents: Arrays
) -> Evidence:
    """No element has a slope of its own there, so the evidence is one number: the slope along a direction."""
    assert finding.direction is not None
    length = abs(finding.direction).max()
    direction, (low, high) = finding.direction / length, np.array(bounds) / length
    actual = comparison.project(comparison.wide.gradients(finding.cotangent[None]), direction[None])[0, 0]
    along = ", ".join(
        np.array2string(x, precision=3, threshold=20) for x in floats(unpack(direction, comparison.wide.inputs))
    )
    slope = f"{low:.6g}" if high - low <= 1e-6 * abs(high) else f"{low:.6g} on one side and {high:.6g} on the other"
    pattern = (
        f"The function has a kink here. Along {along} its slope is {slope}, and the rule gives {actual:.6g}.\n"
        "A rule must lie between the one-sided slopes. At a tie, share the gradient or give all of it to one element."
    )
    return Evidence(None, np.array(np.clip(actual, low, high)), np.array(actual), np.array(True), cotangents, pattern)


def _measured(
    comparison: Comparison, finding: Disagreement, gradient: np.ndarray, groups: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The slope along each group of coordinates, and the rule's distance from it in tolerances."""
    directions = comparison.along(*groups)
    slopes = measure(comparison.evaluate, directions, comparison.rng)
    (expected,), (tolerance,) = comparison.expectation(finding.cotangent[None], slopes, directions, gradient[None])
    (actual,) = comparison.project(gradient[None], directions)
    rough = slopes.rough @ (finding.cotangent != 0)
    excess = np.nan_to_num(abs(actual - expected) / tolerance, nan=np.inf, posinf=np.inf)
    return np.where(rough, np.nan, expected), np.where(rough, 0, excess)


def _wrong_coordinate(comparison: Comparison, finding: Disagreement, gradient: np.ndarray) -> int:
    """Narrow a direction down to one of its coordinates."""
    assert finding.direction is not None
    group = np.flatnonzero(finding.direction)
    while group.size > 1 and not comparison.empty:
        parts = np.array_split(group, min(group.size, 4))
        group = parts[_measured(comparison, finding, gradient, parts)[1].argmax()]
    return int(group[0])


def _curve(comparison: Comparison, finding: Disagreement, coordinate: int) -> np.ndarray:
    """The rule and a plain central difference, as one element moves to either side. It is only for show."""
    evaluate, subject = comparison.evaluate, comparison.subject
    span = abs(evaluate.point[coordinate]) / 2 or 1.0
    offsets = span * np.linspace(-1, 1, 25)
    points = evaluate.point + np.outer(offsets, np.arange(evaluate.point.size) == coordinate)
    step = 1e-5 * span * (np.arange(evaluate.point.size) == coordinate)
    ((below, above),) = evaluate(np.array([[points - step, points + step]]))
    used = finding.cotangent != 0
    measured = (above - below)[:, used] @ finding.cotangent[used] / (2e-5 * span)
    rule = np.full(len(points), np.nan)
    for index, point in enumerate(points):
        with suppress(Exception):
            nearby = subject.at(unpack(point, subject.inputs))
            rule[index] = nearby.gradients(finding.cotangent[None])[0, coordinate]
    return np.stack([points[:, coordinate], measured, rule], axis=1)
