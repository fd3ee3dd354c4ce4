"""The noise of a function that solves to a tolerance, such as an ODE solver or a Newton iteration.

Its error is smooth while it takes the same steps, so slopes are measured sharply, and are a little off. But where its
steps change, the error has small jumps and kinks, and their size tells how large it is.
"""

import numpy as np
from numpy.polynomial import chebyshev

from autodiff.testing.evaluation import Evaluator
from autodiff.testing.slopes import HIDDEN_ROUNDING

SPANS = (0.9, 0.2)  # as fractions of the inputs' sizes
NODES = chebyshev.chebpts1(40)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(NODES, len(NODES) - 1))


def measured_noise(evaluate: Evaluator, direction: np.ndarray, size: np.ndarray) -> np.ndarray:
    """For each output, the height of its small irregularities along a line; zero if it has none, or large ones.

    A smooth function's Chebyshev coefficients fall geometrically until they meet its rounding. Those of a noisy one
    level off sooner.
    """
    noise = np.zeros(evaluate.value.size)
    for span in SPANS:
        points = evaluate.point + span * np.outer(NODES, direction)
        series = abs(_TO_SERIES @ evaluate.each(points))
        middle, last = series[20:30].max(axis=0), series[30:].max(axis=0)
        level = (middle < 10 * last) & (last > 1e-13 * series.max(axis=0)) & (10 * last < HIDDEN_ROUNDING * size)
        noise = np.maximum(noise, np.where(level, 10 * last, 0))
    return noise


def allowance(noise: np.ndarray, size: np.ndarray) -> np.ndarray:
    """How far the slopes of outputs of this size may be off. Most of a solver's error is smooth, and so unseen."""
    return np.where(noise > 0, np.clip(1000 * noise, 1e-4 * size, 1e-3 * np.maximum(size, 1)), 0)
