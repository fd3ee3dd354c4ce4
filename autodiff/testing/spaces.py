"""Where the search looks: inputs that resemble given ones, or fit a description."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice, product
from typing import Any, NamedTuple, Protocol

import numpy as np

from autodiff.testing.packing import Arrays, inexact, widened
from autodiff.testing.values import REGIMES, TAME, Regime, Rng, rounded, values, within
from tape.ir.schema import Bounds
from tape.ir.types import Shape

Shapes = tuple[Shape, ...]
Axes = tuple[tuple[int, int], ...]  # each is the index of an input, and one of its axes

GROWTH_TRIES = 120


class Case(NamedTuple):
    """The arrays of one call, and whatever else describes it: how they are nested, or an op's attrs."""

    arrays: Arrays
    context: Any = None


# From the length of some axes, a regime, and whether the inputs that do not grow are to be like the example.
Growth = Callable[[int, Regime, bool], Case | None]


class Space(Protocol):
    def draw(self, regime: Regime, rng: Rng, index: int) -> Case | None:
        """The search's case number `index`."""

    def simpler(self, case: Case) -> Iterator[Case]:
        """Cases of this space that are simpler than this one, the boldest first."""

    def admits(self, case: Case) -> bool:
        """Whether a drawn case is still of this space after its floats were changed."""

    def growths(self, rng: Rng) -> list[Growth]:
        """For each set of axes that can grow together, the cases in which they do."""


@dataclass(frozen=True)
class Slot:
    """What one input may be. A size of None may change, and starts from the example's."""

    shape: tuple[int | None, ...]
    dtype: np.dtype
    bounds: Bounds = (None, None)
    closed: bool = True
    example: np.ndarray | None = None
    fixed: bool = False  # it stays the example

    @classmethod
    def like(cls, x: np.ndarray, fixed: bool = False) -> Slot:
        return cls(x.shape if fixed else (None,) * x.ndim, x.dtype, example=x, fixed=fixed)

    def fill(self, shape: Shape, regime: Regime, rng: Rng) -> np.ndarray:
        if self.example is None or (inexact(self) and not self.fixed):
            return values(regime, rng, shape, self.dtype, self.bounds, self.closed)
        if self.fixed or regime in TAME or not self.example.size:
            return np.resize(self.example, shape)
        return np.asarray(rng.choice(self.example.ravel(), shape))  # valid indices, with repeats

    def typical(self, shape: Shape, rng: Rng) -> np.ndarray:
        """Values that the function probably accepts, if it accepts this shape."""
        if self.example is None or (not self.example.size and inexact(self)):
            return self.fill(shape, REGIMES[1], rng)
        if _fits(shape, self.example):
            return _window(self.example, shape, 0)
        return np.resize(self.example, shape)


def weight(shapes: Sequence[Shape]) -> tuple[int, int]:
    return sum(map(math.prod, shapes)), sum(map(sum, shapes))


def _resizings(slots: Sequence[Slot], rng: Rng) -> Iterator[Shapes]:
    """Shapes to try. Which sizes must match is unknown, so axes change with their equals, in pairs and alone."""
    axes = [(i, axis) for i, slot in enumerate(slots) for axis, size in enumerate(slot.shape) if size is None]
    start = [3 if (x := slots[i].example) is None else x.shape[axis] for i, axis in axes]
    groups = sorted(set(start))

    def shapes(sizes: Sequence[int]) -> Shapes:
        rest = iter(sizes)
        return tuple(tuple(int(next(rest)) if n is None else n for n in slot.shape) for slot in slots)

    yield shapes(start)
    for size in (1, 2, 3, 4, 5, 7, 0):
        yield shapes([size] * len(axes))
        yield shapes([min(n, size) for n in start])
    small = [n if n <= 5 else 2 + groups.index(n) % 3 for n in start]
    for base in dict.fromkeys([tuple(small), tuple(start)]):
        yield shapes(base)
        for group, size in islice(product(groups, (1, 2, 3, 6, 0)), 30):
            yield shapes([size if old == group else n for old, n in zip(start, base, strict=True)])
    for base in dict.fromkeys([(2,) * len(axes), tuple(small)]):
        subsets = [subset for count in (1, 2) for subset in combinations(range(min(len(axes), 12)), count)]
        for subset, size in islice(product(subsets, (1, 3, 0)), 60):
            yield shapes([size if index in subset else n for index, n in enumerate(base)])
    for _ in range(8):
        yield shapes(rng.integers(1, 5, len(axes)).tolist())


class Family:
    """Inputs that fit some slots, in the shapes that the function turns out to accept."""

    def __init__(
        self,
        slots: Sequence[Slot],
        context: Any,
        accepts: Callable[[Case], bool],
        rng: Rng,
        candidates: Sequence[Shapes] | None = None,
    ) -> None:
        self.slots, self.context, self.accepts, self.candidates = slots, context, accepts, candidates
        self.growing: list[Axes] = []
        tried = list(dict.fromkeys(_resizings(slots, rng) if candidates is None else candidates))
        self.shapes = [shapes for shapes in tried if self._takes(shapes, rng)]
        # Most cases share a few roomy shapes, which reuses their graphs. Every third has an odd one.
        sized = [s for s in self.shapes if all(map(math.prod, s))] or self.shapes
        self.roomy = sorted(sized, key=_distance_from_roomy)[:2]
        affordable = 100 + 2 * min((weight(s)[0] for s in self.roomy), default=0)
        rest = [self.shapes[i] for i in rng.permutation(len(self.shapes)) if weight(self.shapes[i])[0] <= affordable]
        lopsided = [s for s in rest if s in sized and len({n for shape in s for n in shape}) > 1]
        self.odd = [
            *[s for s in lopsided if not any(1 in shape for shape in s)][:3],
            *[s for s in lopsided if any(1 in shape for shape in s)][:4],
            *[s for s in rest if s not in sized][:2],
            *sorted(sized, key=weight)[:2],
        ]
        self.odd = list(dict.fromkeys(self.odd + rest))[:12]
        self.shapes.sort(key=weight)

    def _takes(self, shapes: Shapes, rng: Rng) -> bool:
        arrays = [slot.typical(shape, rng) for slot, shape in zip(self.slots, shapes, strict=True)]
        return self.accepts(Case(arrays, self.context))

    def draw(self, regime: Regime, rng: Rng, index: int) -> Case | None:
        if not self.shapes:
            return None
        shapes, regimes = self.roomy[0], [regime] * len(self.slots)
        if index < len(REGIMES):
            shapes = self.roomy[-1] if index % 5 == 4 else shapes
        elif index - len(REGIMES) < len(self.odd):
            shapes, regimes = self.odd[index - len(REGIMES)], [REGIMES[index % 2]] * len(self.slots)
        else:  # one input from the regime, and the others ordinary
            chosen = rng.integers(len(self.slots))
            regimes = [regime if i == chosen else REGIMES[rng.integers(2)] for i in range(len(self.slots))]
        return Case(
            [slot.fill(s, r, rng) for slot, s, r in zip(self.slots, shapes, regimes, strict=True)], self.context
        )

    def simpler(self, case: Case) -> Iterator[Case]:
        arrays = case.arrays
        now = weight([x.shape for x in arrays])
        grown = self._less_grown(tuple(x.shape for x in arrays))
        for shapes in grown:
            yield case._replace(arrays=[_window(x, s, 0) for x, s in zip(arrays, shapes, strict=True)])
        if grown:  # every small shape has passed
            return
        for shapes in self.shapes:
            if weight(shapes) >= now:
                break
            # An empty input would be smaller still, but would show nothing.
            if all(min(x.size, 1) <= math.prod(s) <= x.size for x, s in zip(arrays, shapes, strict=True)):
                windows = max((x.size - math.prod(s) for x, s in zip(arrays, shapes, strict=True)), default=0)
                for start in dict.fromkeys([0, -1, *range(min(windows, 12))]):
                    yield case._replace(arrays=[_window(x, s, start) for x, s in zip(arrays, shapes, strict=True)])
        for index, (slot, x) in enumerate(zip(self.slots, arrays, strict=True)):
            if inexact(x) and not slot.fixed:
                for plainer in _plainer(x):
                    if within(plainer, slot.bounds, slot.closed).all():
                        yield case._replace(arrays=[*arrays[:index], plainer, *arrays[index + 1 :]])

    def admits(self, case: Case) -> bool:
        return all(
            np.array_equal(x, slot.example) if slot.fixed else within(x, slot.bounds, slot.closed).all()  # type: ignore[arg-type]
            for slot, x in zip(self.slots, case.arrays, strict=True)
        )

    def growths(self, rng: Rng) -> list[Growth]:
        def case(axes: Axes, size: int, regime: Regime, typical: bool) -> Case:
            arrays = [
                slot.typical(shape, rng) if typical and index not in dict(axes) else slot.fill(shape, regime, rng)
                for index, (slot, shape) in enumerate(zip(self.slots, self._grown(axes, size), strict=True))
            ]
            return Case(arrays, self.context)

        self.growing = []
        for axes in islice(self._axis_sets(), GROWTH_TRIES) if self.shapes else ():
            if not set(axes) <= set().union(*self.growing) and self._takes(self._grown(axes, 11), rng):
                self.growing.append(axes)
        return [partial(case, axes) for axes in self.growing]

    def _axis_sets(self) -> Iterator[Axes]:
        """Which axes must grow together is unknown. Try each alone, then those that have equal lengths, then pairs."""
        base = self.roomy[0]
        axes = [(i, axis) for i, shape in enumerate(base) for axis in range(len(shape))]
        if self.candidates is None:
            axes = [(i, axis) for i, axis in axes if self.slots[i].shape[axis] is None]
        elif len(self.candidates) == 1:
            return
        examples = tuple(shape if s.example is None or s.example.ndim != len(shape) else s.example.shape
                         for s, shape in zip(self.slots, base, strict=True))  # fmt: skip
        groups = [
            tuple((i, axis) for i, axis in axes if shapes[i][axis] == size)
            for shapes in (examples, base)
            for size in sorted({shapes[i][axis] for i, axis in axes})
        ]
        pairs = [pair for group in groups for pair in combinations(group[:6], 2)]
        triples = [triple for group in groups for triple in combinations(group[:6], 3)]
        yield from dict.fromkeys([*combinations(axes, 1), *pairs, *groups, *triples, *combinations(axes[:12], 2)])

    def _grown(self, axes: Axes, size: int) -> Shapes:
        """The longest of the axes gets this size, and the others keep their distance from it."""
        base = self.roomy[0]
        extra = size - max(base[i][axis] for i, axis in axes)
        return tuple(tuple(n + extra * ((i, a) in axes) for a, n in enumerate(s)) for i, s in enumerate(base))

    def _less_grown(self, shapes: Shapes) -> list[Shapes]:
        """If these are grown shapes, shorter ones: just past each round size, and then one less."""
        for axes in self.growing:
            size = max(shapes[i][axis] for i, axis in axes)
            if size > 8 and shapes == self._grown(axes, size) and shapes not in self.shapes:
                sizes = [n + 1 for n in (4, 8, 10, 16, 20, 32, 50, 64, 100, 128, 200, 256, 512) if n + 1 < size]
                return [self._grown(axes, n) for n in dict.fromkeys([*sizes, size - 1])]
        return []


def _distance_from_roomy(shapes: Shapes) -> float:
    """About six elements in each input, and no axis of one, is enough to show most mistakes."""
    return sum(abs(math.log(max(math.prod(shape), 1) / 6.1)) + shape.count(1) for shape in shapes if shape)


def _fits(shape: Shape, x: np.ndarray) -> bool:
    return x.ndim == len(shape) and all(a <= b for a, b in zip(shape, x.shape, strict=True))


def _window(x: np.ndarray, shape: Shape, start: int) -> np.ndarray:
    """Part of an array: a corner if `start` is 0 or -1, and otherwise a run of its elements."""
    if start <= 0 and _fits(shape, x):
        corner = tuple(slice(b - a, b) if start else slice(a) for a, b in zip(shape, x.shape, strict=True))
        return np.asarray(x[corner])
    size = math.prod(shape)
    start = x.size - size if start < 0 else min(start, x.size - size)
    return x.ravel()[start : start + size].reshape(shape)


def _complexity(x: np.ndarray) -> float:
    """Few digits are simple, and then sizes near one."""
    digits = sum((rounded(x, count) != x).sum() for count in (1, 2, 4))
    return 100 * digits + np.abs(np.log10(abs(widened(x)), where=x != 0, out=np.full(x.shape, 0.2))).sum()


def _plainer(x: np.ndarray) -> Iterator[np.ndarray]:
    if x.size > 256:
        return
    counting = np.arange(1, x.size + 1).reshape(x.shape) * (1 + 0.5j if x.dtype.kind == "c" else 1)
    tries = [counting, -counting, *[rounded(x, digits) for digits in (1, 2, 4)]]
    if x.size <= 4:
        tries += [rounded(widened(x) * factor, 1) for factor in (1e-3, 1e3, 0.1, 10, 0.5, 2)]
        tries += [np.where(np.arange(x.size).reshape(x.shape) == index, 1, x) for index in range(x.size)]
    limit = _complexity(x) - 1e-6
    yield from (y for y in (np.asarray(y).astype(x.dtype) for y in tries) if _complexity(y) < limit)
