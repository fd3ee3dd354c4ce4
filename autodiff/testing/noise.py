"""The noise of a function that solves to a tolerance, such as an ODE solver or a Newton iteration.

Its error is smooth while it takes the same steps, so slopes are measured sharply, and are a little off. But where its
steps change, the error has small jumps and kinks, and their size tells how large it is.
"""

import numpy as np
from numpy.polynomial import chebyshev

from autodiff.testing.evaluation import Evaluator
from autodiff.testing.slopes import HIDDEN_ROUNDING

SPANS = (0.1, 0.5, 0.02)  # as fractions of the inputs
NODES = chebyshev.chebpts1(32)
UNSEEN = 1e-4  # the relative error that is allowed in every slope of a function that is found to be noisy
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(NODES, len(NODES) - 1))


def measured_noise(evaluate: Evaluator, signs: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """For each output, the height of its irregularities on lines through the point, or zero. None is over `largest`.

    A smooth function's Chebyshev coefficients fall geometrically until they meet its rounding. Those of a noisy one
    level off sooner.
    """
    sizes, noise = np.nan_to_num(abs(evaluate.point), posinf=0), np.zeros(evaluate.value.size)
    for reach in [*np.outer(SPANS, sizes), 0.9 * np.maximum(sizes, 1)]:
        series = abs(_TO_SERIES @ evaluate.each(evaluate.point + np.outer(NODES, signs * reach)))
        middle, height = series[16:24].max(axis=0), 10 * series[24:].max(axis=0)
        level = (middle < height) & (height > 1e-12 * series.max(axis=0)) & (height <= largest)
        noise = np.maximum(noise, np.where(level, height, 0))
        if noise.all():
            break
    return noise


def solver_error(evaluate: Evaluator, signs: np.ndarray, size: np.ndarray, known: bool) -> tuple[np.ndarray, float]:
    """How far the slopes of outputs of this size may be off, and the relative noise that was found.

    Most of a solver's error is smooth, and so unseen. Large irregularities are taken for the function's own kinks,
    unless it is `known` to be noisy: then the solver has broken down.
    """
    scale = np.maximum(size, 1)
    noise = measured_noise(evaluate, signs, np.inf * scale if known else HIDDEN_ROUNDING * scale)
    relative = float(np.max(noise / size, where=noise < 1e-3 * size, initial=0))
    error = 1000 * noise if known else np.minimum(1000 * noise, 1e-3 * scale)
    error += UNSEEN * size * (known or relative > 0)
    return np.where(known & ~(size < 1e100), np.inf, np.nan_to_num(error, posinf=np.inf)), relative
