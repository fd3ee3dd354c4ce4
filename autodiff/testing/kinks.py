"""What a rule must give where the function has a kink, as `max` has at a tie.

Where the function is convex or concave, the rule must lie between the one-sided slopes along every direction. That
allows any way of sharing a gradient among ties, as long as the shares add up. At other kinks nothing is asked.
"""

from typing import NamedTuple

import numpy as np

from autodiff.testing.comparison import Comparison, Disagreement
from autodiff.testing.packing import weights
from autodiff.testing.slopes import measure

SLACK = 0.01  # the rule's rounding is not measured here, since jitter would break the ties
SHARP = 1e-4
PROBES = 12


class _Sides(NamedTuple):
    """The smaller and the larger one-sided slope, with the axes (direction, output)."""

    low: np.ndarray
    high: np.ndarray

    def bounds(self, cotangents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for weighted sums of the outputs, with the axes (cotangent, direction)."""
        middle, half = cotangents @ (self.high + self.low).T / 2, abs(cotangents) @ (self.high - self.low).T / 2
        return middle - half, middle + half


def kink_disagreement(comparison: Comparison) -> Disagreement | None:
    """Hold the rule between the one-sided slopes. It adds what it confirms to `comparison.decisive`."""
    slopes, rng = comparison.slopes, comparison.rng
    kinked = comparison.unusable.any(axis=0) & np.isfinite(slopes.one_sided_error).all(axis=0)
    kinked &= np.isfinite(comparison.value)
    if not kinked.any():
        return None
    dense = weights(kinked.size) * kinked
    singles = rng.permutation(np.flatnonzero(kinked))[: 3 * (kinked.sum() > 1)]
    cotangents = np.array([dense, *[dense * (np.arange(dense.size) == output) for output in singles]])
    try:
        gradients = comparison.wide.gradients(cotangents)
    except Exception:
        return None

    # These keep ties tied, so that both one-sided slopes are the same, and the shares must add up to that.
    signs = [np.ones(gradients.shape[1]), np.sign(comparison.evaluate.point), np.sign(np.nan_to_num(gradients[0]))]
    together = np.array(list({sign.tobytes(): sign for sign in signs if sign.any()}.values())) * comparison.scales
    extra = measure(comparison.evaluate, together, rng)
    directions = np.concatenate([together, comparison.directions])
    left, right = np.concatenate([extra.left, slopes.left]), np.concatenate([extra.right, slopes.right])
    sides = _Sides(np.minimum(left, right), np.maximum(left, right))
    size = np.maximum(abs(left), abs(right)).max(axis=0)
    sharp = (np.concatenate([extra.one_sided_error, slopes.one_sided_error]) <= SHARP * size).all(axis=0) & (size > 0)

    def excess(cotangents: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        (low, high), actual = sides.bounds(cotangents), comparison.project(gradients, directions)
        return np.nan_to_num(np.maximum(low - actual, actual - high)) - SLACK * (abs(cotangents) @ size)[:, None]

    if not sharp[kinked].all():
        cotangents *= sharp
        gradients = comparison.wide.gradients(cotangents)
    outside = excess(cotangents, gradients) > 0
    for row, column in np.argwhere(outside)[:3]:
        cotangent = cotangents[row] * _is_bounded(comparison, directions[column], sides, column, size)
        if excess(cotangent[None], comparison.wide.gradients(cotangent[None]))[0, column] > 0:
            low, high = sides.bounds(cotangent)
            return Disagreement(cotangent, directions[column], bounds=(low[column], high[column]))
    low, high = sides.bounds(cotangents)
    confirmed = ~outside & np.isfinite(comparison.project(gradients, directions))
    comparison.decisive += int((confirmed & (high - low < SLACK * abs(high))).sum())
    return None


def _is_bounded(
    comparison: Comparison, direction: np.ndarray, sides: _Sides, column: int, size: np.ndarray
) -> np.ndarray:
    """For each output, whether its one-sided slopes along `direction` bound those on parallel lines close by.

    They do if it is convex or concave. The median of three equal numbers is neither: it has no slope in any one of
    them, until the other two have moved apart.
    """
    spans = np.resize([0.3, 1, 4], PROBES)[:, None]
    offsets = spans * comparison.scales * comparison.rng.uniform(-1, 1, (PROBES, direction.size))
    near = measure(comparison.evaluate, np.concatenate([offsets, offsets + direction]) / 5, comparison.rng)
    steps = 5 * np.concatenate([side[PROBES:] - side[:PROBES] for side in (near.left, near.right)])
    margin = SLACK * size / 4
    inside = (sides.low[column] - margin <= steps) & (steps <= sides.high[column] + margin)
    return inside.all(axis=0) & (10 * near.one_sided_error <= margin).all(axis=0)
