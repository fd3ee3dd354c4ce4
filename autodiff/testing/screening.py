"""A quick look at large inputs, so that slopes are measured with care only where something seems to be wrong."""

import numpy as np

from autodiff.testing.comparison import RELATIVE, Comparison
from autodiff.testing.packing import pack, unpack, weights, widths
from autodiff.testing.subject import Subject

ROUNDING = 8 * np.finfo(float).eps
STEP = 3e-6
LONG_STEP = 0.04  # over which even a faint effect shows


def seems_right(subject: Subject, rng: np.random.Generator) -> bool:
    """Whether central differences confirm the gradient, in all elements at once and at each end of the largest input.

    The ends are where a blocked or truncated rule goes wrong, and their effect may be too small to show beside others.
    """
    point, sizes = pack(subject.inputs), widths(subject.inputs)
    start = sum(sizes[: np.argmax(sizes)])
    directions = np.zeros((3, point.size))
    directions[0] = rng.uniform(0.3, 1, point.size) * rng.choice([-1, 1], point.size)
    directions[1, start] = directions[2, start + max(sizes) - 1] = 1

    def values(at: np.ndarray) -> np.ndarray:
        return pack(subject.at(unpack(at, subject.inputs)).measured.run())

    try:
        value = values(point)
        cotangents, ends = [weights(value.size)], []
        for end in (1, 2):  # the rule must not give zero for the first or the last result that an end reaches
            moved = np.flatnonzero(abs(values(point + LONG_STEP * directions[end]) - value) > ROUNDING * abs(value))
            for output in {*moved[:1], *moved[-1:]}:
                cotangents.append(1.0 * (np.arange(value.size) == output))
                ends.append(end)
        gradients = subject.gradients(np.array(cotangents))
        slopes = Comparison.project(gradients, directions)
        if any(row[end] == 0 for row, end in zip(slopes[1:], ends, strict=True)):
            return False
        for direction, slope in zip(directions, slopes[0], strict=True):
            below, above = values(point - STEP * direction), values(point + STEP * direction)
            tolerance = RELATIVE * STEP * np.linalg.norm(gradients[0] * direction)
            tolerance += ROUNDING * np.linalg.norm(cotangents[0] * above * (above != below))
            if not abs(cotangents[0] @ (above - below) / 2 - STEP * slope) <= tolerance:
                return False
    except Exception:
        return False
    return True
