"""A quick look at large inputs, so that slopes are measured with care only where something seems to be wrong."""

import numpy as np

from autodiff.testing.comparison import RELATIVE, Comparison
from autodiff.testing.packing import pack, unpack, weights, widths
from autodiff.testing.subject import Subject

STEP = 3e-6
LONG_STEP = 0.04  # where the rule gives zero, curvature is no concern, and the faintest effect should show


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
        cotangent = weights(values(point).size)
        gradient = subject.gradients(cotangent[None])
        for direction in directions:
            slope, terms = Comparison.project(gradient, direction[None]).item(), np.linalg.norm(gradient * direction)
            step = STEP if terms else LONG_STEP
            below, above = values(point - step * direction), values(point + step * direction)
            rounding = 8 * np.finfo(float).eps * np.linalg.norm(cotangent * above * (above != below))
            if not abs(cotangent @ (above - below) / 2 - step * slope) <= RELATIVE * step * terms + rounding:
                return False
    except Exception:
        return False
    return True
