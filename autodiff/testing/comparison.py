"""Comparing reverse mode with the measured slopes, at one point and one order."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from autodiff.testing.evaluation import Evaluator, Refused
from autodiff.testing.jitter import jittering
from autodiff.testing.noise import UNSEEN, solver_error
from autodiff.testing.packing import floats, limits, pack, unpack, weights, widths
from autodiff.testing.slopes import Slopes, measure
from autodiff.testing.subject import Subject

RELATIVE = 1e-7  # lets a rule spell a constant to eight digits
DECISIVE = 0.25  # a comparison counts if it would have seen an error of this fraction
STATIONARY = 1e-4
JITTERS = 8
GIVEN_EFFORT, SEARCH_EFFORT = 40_000, 6000  # about how many elements to compute for each step of the ladder


@dataclass
class Disagreement:
    """The rule is wrong along `direction` for `cotangent`, or raised `error`. At a kink, it is outside `bounds`."""

    cotangent: np.ndarray
    direction: np.ndarray | None = None
    error: Exception | None = None
    bounds: tuple[float, float] | None = None


class Comparison:
    """Measures a subject's slopes on creation. `disagreement` then holds its gradient against them.

    Args:
        given: the user chose this point. Then a kink spoils only its own direction, and not the whole output.
        noise: the relative error of the function's values, beyond rounding, as the caller stated it.
        most_work: raise Refused if measuring would cost more than this.
        patient: if a coarse ladder measures nothing, try a fine one, which may fit between rounding and curvature.

    Attributes:
        wide: the subject in double precision.
        decisive: how many comparisons could have failed, and did not.
        smooth: no kink, jump or edge of the domain was seen.
    """

    def __init__(
        self,
        subject: Subject,
        given: bool,
        rng: np.random.Generator,
        noise: float = 0.0,
        most_work: float = np.inf,
        patient: bool = False,
    ) -> None:
        self.subject, self.given, self.rng, self.noise = subject, given, rng, noise
        self.wide = subject.in_double()
        self.evaluate = Evaluator(self.wide.measured)
        if self.evaluate.work > most_work:
            raise Refused
        self.narrow = any(a.dtype != b.dtype for a, b in zip(subject.inputs, self.wide.inputs, strict=True))
        self.outputs = subject.run() if self.narrow or subject.reference else self.evaluate.outputs
        self.value = pack(subject.measured.run() if subject.reference else self.outputs)
        self.measured_noise = 0.0
        self.decisive, self.precision = 0, 0.0
        self.scales = np.maximum(abs(self.evaluate.point), 1)
        self.scales[~np.isfinite(self.scales)] = 0
        self.empty = not (self.scales.any() and self.value.size)
        self.smooth = self.calm = bool(np.isfinite(self.value).all())
        if not self.empty:
            effort = GIVEN_EFFORT if given else SEARCH_EFFORT
            affordable = effort // self.evaluate.size if self.evaluate.batched else effort // 3000
            self.directions = self._directions(min(max(affordable, 3), 96))
            self.slopes = measure(self.evaluate, self.directions, rng)
            blurred = not (self.slopes.error < DECISIVE * abs(self.slopes.value)).any()
            if patient and blurred and not self.evaluate.cheap and self.evaluate.work < 1000:
                self.slopes = measure(self.evaluate, self.directions, rng, fine=True)
            self.unusable = self._unusable()
            self.smooth = not self.unusable.any()
            scale = abs(self.slopes.value) + self.slopes.reach
            self.sharp = self.slopes.error <= 1e-3 * scale
            self.calm = self.smooth and bool((self.slopes.error <= 1e-3 * scale.max(axis=0) + 1e-13).all())

    def along(self, *groups: np.ndarray) -> np.ndarray:
        """For each group of coordinates, a direction that moves just those."""
        directions = np.zeros((len(groups), self.scales.size))
        for direction, group in zip(directions, groups, strict=True):
            direction[group] = self.scales[group] * (1 if group.size == 1 else weights(group.size, 1) / 2)
        return directions

    def _directions(self, count: int) -> np.ndarray:
        """Coordinates, each large input as a whole, then two dense directions and their mean."""
        free = np.flatnonzero(self.scales)
        self.complete = free.size <= count
        groups = list(free[:, None])
        if not self.complete:
            ends = np.cumsum([0, *widths(self.subject.inputs)])
            inputs = [group for a, b in pairwise(ends) if (group := free[(a <= free) & (free < b)]).size]
            edges = [group[end] for group in sorted(inputs, key=len, reverse=True) for end in (0, -1)]
            edges[2:] = self.rng.permutation(edges[2:])
            special = self.rng.permutation(np.flatnonzero(self.evaluate.point == 0))[: count // 3]
            chosen = dict.fromkeys([*special, *edges[: count - count // 3], *self.rng.permutation(free)[:count]])
            groups = [*np.sort(list(chosen)[:count])[:, None], *(inputs if len(inputs) > 1 else [])]
        dense = self.scales * self.rng.uniform(0.3, 1, (2, self.scales.size))
        dense *= self.rng.choice([-1, 1], dense.shape)
        return np.concatenate([self.along(*groups), dense, *([] if self.complete else [dense.mean(0, keepdims=True)])])

    def _unusable(self) -> np.ndarray:
        """Which outputs have no derivative along which directions."""
        value, error, rough = self.slopes.value, self.slopes.error, self.slopes.rough
        # The median of three equal numbers has a slope in every direction, but those do not add up.
        if self.complete:
            mix = self.directions[-2:, self.scales > 0] / self.scales[self.scales > 0]
            mix = np.concatenate([mix, -np.eye(2)], axis=1)
        else:
            mix = np.r_[np.zeros(len(value) - 3), 0.5, 0.5, -1][None]
        uneven = (abs(mix @ value) > abs(mix) @ (error + 1e-6 * abs(value))).any(axis=0)
        broken = ~np.isfinite(self.value) | rough.any(axis=0) | uneven
        if self.given:
            dense = 2 if self.complete else 3
            return np.where(rough[:-dense].any(axis=0) & np.isfinite(self.value), rough, broken)
        return np.broadcast_to(broken, rough.shape)

    def _cotangents(self) -> np.ndarray:
        """Dense ones of several sizes, and one for each output whose slope the others would drown."""
        size = self.value.size
        dense = weights(size)
        usable = ~self.unusable.any(axis=0)
        rows = [dense, *([] if self.smooth else [dense * usable]), -256 * weights(size, 1) * usable]
        own = abs(dense) * (self.slopes.error + RELATIVE * abs(self.slopes.value)) * usable
        signal, together = abs(dense * self.slopes.value), own.sum(axis=1, keepdims=True)
        drowned = usable & (own < DECISIVE * signal) & (together > np.maximum(1e-5 * signal, 10 * own))
        drowned = drowned[: -2 if self.complete else -3]
        singles = np.sort(self.rng.permutation(np.flatnonzero(drowned.any(axis=0)))[: 12 if self.given else 3])
        if not self.complete and drowned.any():  # the faintest effect is the first that a rule would cut off
            singles = np.union1d(singles, np.where(drowned, signal[: len(drowned)], np.inf).argmin() % size)
        rows += [dense * (np.arange(size) == output) for output in singles] + [dense * usable / 1024] * self.given
        return pack(unpack(np.array(rows), floats(self.outputs)), (len(rows),))

    def disagreement(self, noisy: bool = False) -> Disagreement | None:
        """`noisy` says that a solver's noise has been measured in the function at other inputs."""
        cotangents = weights(self.value.size)[None] if self.empty else self._cotangents()
        try:
            gradients = self.subject.gradients(cotangents)
        except Exception as error:
            return Disagreement(cotangents[0], error=error) if self.calm or self.given else None
        if self.empty:
            stray = gradients[0].any() and not self.value.size and np.isfinite(gradients).all()
            return Disagreement(cotangents[0], gradients[0]) if stray else None

        # From here on, arrays have the axes (cotangent, direction).
        expected, tolerance = self.expectation(cotangents, self.slopes, self.directions, gradients)
        actual = self.project(gradients, self.directions)
        touches = cotangents != 0
        valid = ~(touches @ self.unusable.T) & np.isfinite(expected) & np.isfinite(tolerance)
        # Single precision may overflow or cancel where double does not. Then they are different functions.
        wide = self.evaluate.value
        alike = ~(touches @ ~(abs(self.value - wide) <= 0.01 * (abs(wide) + 1e-4 * self.slopes.reach.max(axis=0))))
        finite = np.isfinite(actual)
        for row, column in np.argwhere(valid & ~finite & alike[:, None] & self._must_be_finite(cotangents))[:1]:
            return Disagreement(cotangents[row], self.directions[column])

        valid &= finite & ~((actual == 0) & (expected != 0) & ~(touches @ ~self.slopes.resting.T))
        gap = np.where(valid, abs(actual - expected), 0)
        self._allow_for_rounding(tolerance, gap, cotangents, gradients)
        if self.evaluate.adaptive:
            self._allow_for_solvers(tolerance, gap * alike[:, None], cotangents, noisy)
        for row, column in np.argwhere((gap > tolerance) & alike[:, None])[:4]:
            excess = gap[row, column] - tolerance[row, column]
            if self._is_confirmed(cotangents[row], gradients[row], column) and self._is_steady(
                cotangents[row], column, excess
            ):
                return Disagreement(cotangents[row], self.directions[column])

        agree = valid & (gap <= tolerance)
        sharp = agree & (tolerance < DECISIVE * abs(expected))
        flat = agree[0] & (expected[0] == 0) & (actual[0] == 0) & (tolerance[0] < 1e-6)
        # At a stationary point, an error counts if it is a small part of how far the function moves further off.
        flat |= agree[0] & ~sharp[0] & (tolerance[0] < STATIONARY * (self.slopes.reach @ abs(cotangents[0])))
        self.decisive = int(sharp.sum() + flat.sum())
        self.precision = float(np.median((tolerance / abs(expected))[sharp])) if sharp.any() else 0.0
        return None

    def _must_be_finite(self, cotangents: np.ndarray) -> np.ndarray:
        """Where a NaN or infinity is the rule's fault: the slopes are sharp, and far from overflowing."""
        largest = limits(*self.subject.inputs, *self.outputs).largest
        in_range = abs(cotangents) @ (abs(self.slopes.value).max(axis=0) + abs(self.evaluate.value)) < largest**0.8
        moves = self.slopes.reach > 0
        return self.calm & in_range[:, None] & (self.sharp | ~moves).all(axis=1) & moves.any(axis=1)

    def _allow_for_rounding(
        self, tolerance: np.ndarray, gap: np.ndarray, cotangents: np.ndarray, gradients: np.ndarray
    ) -> None:
        """Add the rule's own rounding to `tolerance`. Measuring it is slow, so stop once that covers the gap."""
        if self.narrow and (gap > tolerance).any():
            tolerance += self.project(self._narrowing(cotangents, gradients), abs(self.directions))
        for _ in range(JITTERS):
            rows = np.flatnonzero((gap > tolerance).any(axis=1))
            if not rows.size:
                break
            shift = abs(self._jittered(cotangents[rows]) - gradients[rows])
            tolerance[rows] += self.project(np.nan_to_num(shift, nan=np.inf, posinf=np.inf), abs(self.directions))

    def _allow_for_solvers(self, tolerance: np.ndarray, gap: np.ndarray, cotangents: np.ndarray, noisy: bool) -> None:
        """Add what a solver's tolerance may do to the slopes. Its noise is measured only if the gap needs that."""
        size = np.nan_to_num(np.maximum(abs(self.evaluate.value), abs(self.slopes.value).max(axis=0)))
        tolerance += noisy * UNSEEN * (abs(cotangents) @ size)[:, None]
        if (gap > tolerance).any():
            error, self.measured_noise = solver_error(self.evaluate, np.sign(self.directions[-1]), size, noisy)
            tolerance += np.where(cotangents != 0, abs(cotangents) * error, 0).sum(axis=1, keepdims=True)

    def expectation(
        self, cotangents: np.ndarray, slopes: Slopes, directions: np.ndarray, gradients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The measured slope for each cotangent and direction, and how far from it a right rule may be."""
        eps, tiny, _ = limits(*self.subject.inputs, *self.outputs)
        underflow = min(tiny**0.75, tiny * 2**64) * np.maximum(abs(cotangents).max(axis=1, initial=0), 1)[:, None]
        error = slopes.error + (RELATIVE + 8 * eps) * abs(slopes.value)
        if self.noise:
            error += 100 * self.noise * np.nan_to_num(abs(self.evaluate.value) + abs(slopes.value), posinf=0)
        tolerance = abs(cotangents) @ error.T
        tolerance += 4 * eps * self.project(abs(gradients), abs(directions)) + underflow * abs(directions).sum(axis=1)
        return cotangents @ slopes.value.T, np.nan_to_num(tolerance, nan=0.0, posinf=np.inf)

    @staticmethod
    def project(gradients: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """`gradients @ directions.T`, in which a NaN spoils only the directions that move its coordinate."""
        finite = np.isfinite(gradients)
        return np.where(~finite @ (directions != 0).T, np.nan, np.where(finite, gradients, 0) @ directions.T)

    def _narrowing(self, cotangents: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """What the rule loses by running in less than double precision, as far as rounding can explain it."""
        eps = limits(*self.subject.inputs).eps
        with suppress(Exception):
            lost = abs(self.wide.gradients(cotangents) - gradients)
            return np.nan_to_num(np.minimum(lost, 64 * eps * abs(gradients).max(axis=1, keepdims=True)))
        return np.zeros_like(gradients)

    def _jittered(self, cotangents: np.ndarray) -> np.ndarray:
        try:
            with jittering(self.rng):
                return self.subject.gradients(cotangents)
        except Exception:
            return np.full((len(cotangents), self.scales.size), np.nan)

    def _is_confirmed(self, cotangent: np.ndarray, gradient: np.ndarray, column: int) -> bool:
        """Whether a fine ladder sees the gap too. A coarse one can underrate its own error."""
        if self.evaluate.cheap:
            return True
        direction = self.directions[column, None]
        slopes = measure(self.evaluate, direction, self.rng, fine=True)
        expected, tolerance = self.expectation(cotangent[None], slopes, direction, gradient[None])
        gap = abs(self.project(gradient[None], direction) - expected)
        return bool(gap > tolerance) and not slopes.rough[0, cotangent != 0].any()

    def _is_steady(self, cotangent: np.ndarray, column: int, excess: float) -> bool:
        """Whether the rule stays put over the steps that it takes to see the gap.

        A difference is a mean slope. If the rule swings over that distance, it may be describing
        a wiggle or a kink that is too small for the function's values to show.
        """
        direction, finest, wide = self.directions[column], self.slopes.finest[column], self.wide
        needed = 8 * (abs(cotangent) @ self.slopes.noise[column]) / excess
        longest = np.clip(needed, 4 * finest, 0.7)
        steps = [finest, *longest * np.array([1, 0.71, 0.43, 0.29, 0.17, 0.03]), (finest * longest) ** 0.5]
        # The mean of the two sides cancels the rule's steady drift.
        sides = self.evaluate.point + np.multiply.outer(np.multiply.outer(steps, [-1, 1]), direction)
        means = []
        for pair in sides:
            with suppress(Exception):
                pulled = [wide.at(unpack(x, wide.inputs)).gradients(cotangent[None]) for x in pair]
                if np.isfinite(mean := self.project(np.concatenate(pulled), direction[None]).mean()):
                    means.append(mean)
            if means and 4 * np.ptp(means) >= excess:
                return False
        return True
