"""Measuring slopes, with error bars, from the function's values alone.

Each side of each direction gets a ladder of steps, from a few ulps up to the size of the input. Fine steps drown in
rounding and coarse ones meet curvature or a kink, so the ladder is climbed until its rungs stop agreeing.
Arrays here have the axes (level, side, direction, output).
"""

from typing import NamedTuple

import numpy as np

from autodiff.testing.evaluation import Evaluator
from autodiff.testing.packing import limits

SAFETY = 3
FINE, COARSE = 36, 18  # levels
# A kernel may round more than its result shows, as `(1e8 + x) - 1e8` does. Jumps up to this size count as
# such rounding. Larger ones are the function's own, or undecided if they are under this fraction of its value.
HIDDEN_ROUNDING = 2e-4


class Slopes(NamedTuple):
    """Each has the axes (direction, output), except `finest`."""

    value: np.ndarray
    error: np.ndarray
    noise: np.ndarray  # over a step `t`, a slope is known to about `noise / t`
    rough: np.ndarray  # at a kink, a jump, or the edge of the domain
    resting: np.ndarray  # on a stair, so that zero is as right as the slope of the staircase
    reach: np.ndarray  # how far the output moves over the longest step
    finest: np.ndarray  # the shortest step in each direction
    left: np.ndarray  # the one-sided slopes, which differ at a kink
    right: np.ndarray
    one_sided_error: np.ndarray  # infinite unless both exist


def measure(evaluate: Evaluator, directions: np.ndarray, rng: np.random.Generator, fine: bool = False) -> Slopes:
    """The slope of every output along each direction. The ladder is fine if that is asked for, or is cheap."""
    levels = FINE if fine or evaluate.cheap else COARSE
    count = max(1, 1_000_000 // (levels * max(evaluate.point.size, evaluate.value.size)))
    parts = [_measure(evaluate, directions[i : i + count], levels, rng) for i in range(0, len(directions), count)]
    return Slopes(*map(np.concatenate, zip(*parts, strict=True)))


def _measure(evaluate: Evaluator, directions: np.ndarray, levels: int, rng: np.random.Generator) -> Slopes:
    point, value = evaluate.point, evaluate.value
    eps = limits(*evaluate.subject.inputs).eps
    sizes = np.where(point == 0, 1e-6 * np.min(abs(point), where=abs(point) > 0, initial=1.0), abs(point))
    finest = np.maximum(8 * eps * np.min(sizes / abs(directions), axis=1, where=directions != 0, initial=1.0), 1e-300)
    ratio = np.minimum((0.7 / finest) ** (1 / (levels - 1)), 8.1 if levels == FINE else 61.0)
    steps = (finest * ratio ** np.arange(levels)[:, None])[:, None, :, None] * np.array([-1.0, 1.0])[:, None, None]
    points = point + steps * directions
    values = evaluate(points)

    shaken = points * (1 + (directions != 0) * rng.uniform(-2 * eps, 2 * eps, points.shape))
    probed = levels if levels == FINE else 2
    moved = np.zeros_like(values)
    moved[:probed] = np.nan_to_num(abs(evaluate(shaken[:probed], rng) - values[:probed]), nan=0.0, posinf=np.inf)
    rises = values - value
    noise = np.maximum(_with_neighbours(moved), moved[:4].max(axis=(0, 1)))
    noise += eps * (abs(values) + abs(value)) + 1e-320
    if probed < levels:
        extent = np.max(abs(point) / abs(directions), 1, where=directions != 0, initial=0)  # in steps
        noise += eps * abs(rises / steps) * extent[:, None]

    ratio = ratio[:, None]
    secants = rises / steps
    slopes = (ratio * secants[:-1] - secants[1:]) / (ratio - 1)  # free of the first-order error of a one-sided step
    changes = np.nan_to_num(abs(np.diff(slopes, axis=0)), nan=np.inf, posinf=np.inf)
    gain = SAFETY * (ratio + 1) / (ratio - 1)
    lengths = abs(steps)
    stop = _last_agreeing(changes, gain * noise / lengths)
    hidden = _hidden_rounding(changes * lengths[:-2], stop, rises, noise, ratio, value, eps)
    usual = noise[:4].max(axis=(0, 1))
    # With so little room above the noise, any wave levels off as a stair does, as in `1e12 + sin(x)`.
    hidden[(hidden > HIDDEN_ROUNDING) & (usual > 1e-5 * hidden) & (usual < 1e-2 * hidden)] = 0
    stepped = hidden > 10 * usual
    noise += hidden
    bars = gain * noise / lengths
    errors = np.nan_to_num(bars[:-2] + SAFETY * changes, nan=np.inf, posinf=np.inf)
    errors[np.arange(levels - 2)[:, None, None, None] > _last_agreeing(changes, bars)] = np.inf
    best = errors.argmin(axis=0)
    (left, right), error = _at(slopes, best), _at(errors, best)

    diverges = (abs(secants[0]) > 1.5 * abs(secants[2])) & (abs(secants[0]) > 3 * bars[0])
    broken = ~np.isfinite(error).all(axis=0) | diverges.any(axis=0) | (stepped & (hidden > HIDDEN_ROUNDING))
    rough = broken | ~(abs(left - right) <= error.sum(axis=0))
    low, high = np.minimum(left - error[0], right - error[1]), np.maximum(left + error[0], right + error[1])
    reach = np.nan_to_num(abs(_at(rises, np.isfinite(rises).cumsum(axis=0).argmax(axis=0))), posinf=0).min(axis=0)
    still = (rises[:2] == 0).all(axis=0)
    middle = np.where(error[0] < error[1], left, right)
    return Slopes(
        np.where(rough, 0, middle),
        np.where(rough, 0, np.maximum(high - middle, middle - low)),
        np.where(rough, 0, (gain * _at(noise, best)).max(axis=0)),
        rough,
        (still.any(axis=0) & stepped) | (still.all(axis=0) & (reach == 0)),
        reach,
        finest,
        np.where(broken, 0, left),
        np.where(broken, 0, right),
        np.where(broken, np.inf, error.max(axis=0)),
    )


def _at(ladder: np.ndarray, level: np.ndarray) -> np.ndarray:
    return np.take_along_axis(ladder, np.minimum(level, len(ladder) - 1)[None], axis=0)[0]


def _with_neighbours(ladder: np.ndarray) -> np.ndarray:
    """The largest of each rung and the two below it: one sample of noise may be small by chance."""
    result = ladder.copy()
    for shift in (1, 2):
        np.maximum(result[shift:], ladder[:-shift], out=result[shift:])
    return result


def _last_agreeing(changes: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """The first level whose slope differs from the next by more than rounding explains."""
    differs = ~(changes <= bars[:-2] + bars[1:-1])
    differs[-1] = True
    return differs.argmax(axis=0)


def _hidden_rounding(
    misfits: np.ndarray,
    stop: np.ndarray,
    rises: np.ndarray,
    noise: np.ndarray,
    ratio: np.ndarray,
    value: np.ndarray,
    eps: float,
) -> np.ndarray:
    """Rounding inside a kernel, which jitter cannot reach. It shows as a staircase."""
    # Where curvature stops the climb, the misfit keeps growing as the step cubed. At a stair it leaps and levels off.
    first = _at(misfits, stop)
    early = np.maximum.reduce([_at(misfits, stop + shift) for shift in (0, 1, 2)])
    late = np.maximum.reduce([_at(misfits, stop + shift) for shift in (3, 4, 5)])
    levels_off = (stop + 5 < len(misfits)) & (late <= ratio**3 * early)
    abrupt = levels_off | (first > 100 * ratio**4 * _at(noise, stop))
    height = np.where(levels_off, early, ratio**2 * first)
    largest = HIDDEN_ROUNDING * np.maximum(1, abs(value))
    # A kink looks like that too, but on one side only.
    stairs = abrupt & (height <= largest) & (abrupt.all(axis=0) | (first <= 32 * eps))
    hidden = np.where(stairs, height, 0).max(axis=0)

    # An output that stands still may be resting on a stair, as `log(1 + exp(x))` does at -40.
    first_move = abs(_at(rises, (rises != 0).argmax(axis=0)))
    stair = np.where((first_move > 0) & (first_move <= largest), first_move, 0).max(axis=0)
    still = (rises[:2] == 0).all(axis=(0, 1))
    return np.maximum(hidden, np.where(still, np.maximum(stair, eps * (stair == 0)), 0))
