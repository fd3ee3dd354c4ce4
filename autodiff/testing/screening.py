"""A quick look at large inputs, so that slopes are measured with care only where something seems to be wrong."""

import numpy as np

from autodiff.testing.comparison import RELATIVE, Comparison
from autodiff.testing.packing import pack, unpack, weights, widths
from autodiff.testing.subject import Subject

STEP = 3e-6


def seems_right(subject: Subject, rng: np.random.Generator) -> bool:
    """Whether central differences confirm the gradient, in all elements at once and at each end of the largest input.

    The ends are where a blocked or truncated rule goes wrong, and their effect may be too small to show beside others.
    """
    point, sizes = pack(subject.inputs), widths(subject.inputs)
    start = sum(sizes[: np.argmax(sizes)])
    directions = np.zeros((3, point.size))
    directions[0] = rng.uniform(0.3, 1, point.size) * rng.choice([-1, 1], point.size)
    directions[1, start] = directions[2, start + max(sizes) - 1] = 1
    try:
        for index, direction in enumerate(directions):
            steps = np.outer([-STEP, STEP], direction)
            below, above = (pack(subject.at(unpack(x, subject.inputs)).measured.run()) for x in point + steps)
            if not index:
                cotangent = weights(below.size)
                gradient = subject.gradients(cotangent[None])
            gap = cotangent @ (above - below) / (2 * STEP) - Comparison.project(gradient, direction[None]).item()
            rounding = 8 * np.finfo(float).eps * np.linalg.norm(cotangent * above * (above != below)) / STEP
            if not abs(gap) <= RELATIVE * np.linalg.norm(gradient * direction) + rounding:
                return False
    except Exception:
        return False
    return True
