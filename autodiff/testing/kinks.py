"""What a rule must give where the function has a kink, as `max` has at a tie.

Where the function is convex or concave, the rule must lie between the one-sided slopes along every direction. That
allows any way of sharing a gradient among ties, as long as the shares add up. At other kinks nothing is asked.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from autodiff.testing.comparison import Comparison, Disagreement
from autodiff.testing.packing import unpack, weights
from autodiff.testing.slopes import measure

SLACK = 0.01  # the rule's rounding is not measured here, since jitter would break the ties
SHARP = 1e-4
PROBES = 18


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
        cotangent = cotangents[row]
        while (used := np.flatnonzero(cotangent)).size > 1:  # a sum is out of bounds only if one of its terms is
            halves = np.array([cotangent * np.isin(range(cotangent.size), part) for part in np.array_split(used, 2)])
            cotangent = halves[excess(halves, comparison.wide.gradients(halves))[:, column].argmax()]
        if excess(cotangent[None], comparison.wide.gradients(cotangent[None]))[0, column] > 0:
            if _is_convex_or_concave(comparison, cotangent, directions[column], size[used[0]]):
                low, high = sides.bounds(cotangent)
                return Disagreement(cotangent, directions[column], bounds=(low[column], high[column]))
    low, high = sides.bounds(cotangents)
    confirmed = ~outside & np.isfinite(comparison.project(gradients, directions))
    comparison.decisive += int((confirmed & (high - low < SLACK * abs(high))).sum())
    return None


def _is_convex_or_concave(comparison: Comparison, cotangent: np.ndarray, direction: np.ndarray, size: float) -> bool:
    """Whether one output's one-sided slopes along a line bound its slopes on parallel lines close by.

    The median of three equal numbers fails this: it has no slope in any one of them until the other two move apart.
    The lines are along `direction`, and along the gradient at points close by, where a failure is likeliest.
    """
    wide, scales, output = comparison.wide, comparison.scales, np.flatnonzero(cotangent)[0]
    offsets = scales * comparison.rng.uniform(-1, 1, (PROBES, scales.size))
    lines = np.tile(direction, (PROBES, 1))
    for index, offset in enumerate(offsets[: PROBES // 2]):
        with suppress(Exception):
            beside = wide.at(unpack(comparison.evaluate.point + 1e-5 * offset, wide.inputs))
            gradient = np.nan_to_num(beside.gradients(cotangent[None])[0])
            lines[index] = scales * np.sign(gradient) * (abs(gradient) >= abs(gradient).max() / 100)
    steps = np.resize([0.05, 0.5, 3], PROBES)
    probes = np.concatenate([lines, offsets, offsets + steps[:, None] * lines]) / 4
    slopes = measure(comparison.evaluate, probes, comparison.rng)
    along, start, end = 4 * np.stack([slopes.left, slopes.right])[..., output].reshape(2, 3, PROBES).swapaxes(0, 1)
    parallel, margin = (end - start) / steps, SLACK * size / 4
    bounded = (along.min(axis=0) - margin <= parallel) & (parallel <= along.max(axis=0) + margin)
    return bool(bounded.all() and (slopes.one_sided_error[:, output] <= margin).all())
