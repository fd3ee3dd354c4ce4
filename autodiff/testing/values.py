"""The kinds of values at which gradient functions go wrong."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from autodiff.testing.packing import widened
from tape.ir.schema import Bounds
from tape.ir.types import KINDS, Shape

Rng = np.random.Generator
Regime = Callable[[Rng, int], np.ndarray]  # it draws a vector of a given size


def _signs(rng: Rng, size: int) -> np.ndarray:
    """Of both kinds, if there is room."""
    return rng.permutation(np.resize([1.0, -1.0], size + 1))[:size]


def _between(low: float, high: float, sign: int = 0) -> Regime:
    """Magnitudes that cover the range evenly on a log scale, one in each part of it."""

    def draw(rng: Rng, size: int) -> np.ndarray:
        fractions = (rng.permutation(size) + rng.random(size)) / max(size, 1)
        return low * (high / low) ** fractions * (sign or _signs(rng, size))

    return draw


def _with(special: list[float], share: float, sign: int = 0) -> Regime:
    """Ordinary numbers, of which one, and about `share` of the rest, are special."""

    def draw(rng: Rng, size: int) -> np.ndarray:
        chosen = (rng.random(size) < share) | (rng.permutation(size) == 0)
        return np.where(chosen, rng.choice(special, size), _between(0.3, 2.5, sign)(rng, size))

    return draw


def _tied_at_the_top(rng: Rng, size: int) -> np.ndarray:
    return np.where(rng.permutation(size) < 2, 1.5, _between(0.3, 1.4)(rng, size))


REGIMES: list[Regime] = [
    _between(0.2, 2),
    _between(0.2, 2, 1),
    _between(0.2, 2, -1),
    _between(0.05, 0.95, 1),
    _between(1, 4),
    _between(3, 12),
    _with([0], 0),
    _with([0], 0.5),
    _with([0], 1),
    _with([0], 0, 1),
    _with([1.5], 0.6),
    _with([0.5], 1),
    _tied_at_the_top,
    _with([-2, -1, 0, 1, 2, 3], 1),
    _with([1], 0.3, 1),
    _with([-1, 1], 0.3),
    _between(10, 60, 1),
    _between(10, 60, -1),
    _between(90, 110, 1),
    _between(60, 300, -1),
    _between(750, 760, 1),
    _between(750, 760, -1),
    _between(30, 3000),
    _between(1e3, 1e7),
    _between(1e7, 1e12),
    _between(1e11, 1e12, 1),
    _between(0.01, 0.3),
    _between(1e-4, 1e-2),
    _between(1e-7, 1e-4),
    _between(1e-10, 1e-7, 1),
    _between(1e-13, 1e-11),
    _between(1e-15, 1e-13, 1),
    _between(1e-15, 1e12),
    _between(1e-3, 1e3, 1),
    lambda rng, size: 1 - _between(1e-9, 1e-2, 1)(rng, size),
    lambda rng, size: 1 + _between(1e-9, 1e-2, 1)(rng, size),
    lambda rng, size: rng.uniform(-8, 8, size),
    _between(0.3, 8),
]
TAME = [*REGIMES[:5], REGIMES[-1]]  # with no zeros, ties or extreme sizes


def within(x: np.ndarray, bounds: Bounds, closed: bool) -> np.ndarray:
    """Which elements lie in the bounds. A complex number does if its real part does."""
    low, high = -np.inf if bounds[0] is None else bounds[0], np.inf if bounds[1] is None else bounds[1]
    x = np.real(x).astype(float)
    return (low <= x) & (x <= high) if closed else (low < x) & (x < high)


def rounded(x: np.ndarray, digits: int) -> np.ndarray:
    """To a number of significant digits."""
    parts = np.ascontiguousarray(widened(x).ravel()).view(float)
    short = np.array([float(f"{part:.{digits}g}") for part in parts])
    return short.view(widened(x).dtype).astype(x.dtype).reshape(x.shape)


def _confined(x: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Numbers outside the bounds folded into them, tiny and huge ones next to the edges."""
    low, high = bounds
    if low is not None and high is not None:
        near = (high - low) * abs(x) / (1 + abs(x))
        folded = np.where(x < 0, high - near, low + near)
    else:
        folded = low + abs(x) if low is not None else high - abs(x) if high is not None else x
    return np.where(within(x, bounds, closed=False), x, folded)


def values(
    regime: Regime, rng: Rng, shape: Shape, dtype: np.dtype, bounds: Bounds = (None, None), closed: bool = False
) -> np.ndarray:
    """An array of floats from the regime, within the bounds."""
    size = int(np.prod(shape))
    largest = float(ml_dtypes.finfo(dtype).max) ** 0.5
    x = _confined(np.clip(regime(rng, size), -largest, largest), bounds).astype(dtype)
    if not (inside := within(x, bounds, closed)).all():  # they were at an edge, or have been rounded onto it
        x = np.where(inside, x, _confined(np.ones(size) * 0.75, bounds).astype(dtype))
    if KINDS[dtype] == "c":
        # Zeros stay zeros, and the rest keep away from the axes, where branch cuts lie.
        turns = _between(0.3, 0.9)(rng, size)[np.unique(x, return_inverse=True)[1]]
        x = (x + 1j * x.real * turns).astype(dtype)
    return x.reshape(shape)
