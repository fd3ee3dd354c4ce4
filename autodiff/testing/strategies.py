"""Hypothesis: the `tensors` strategy, and searching over any strategy."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from autodiff.testing.packing import inexact
from autodiff.testing.spaces import Slot
from autodiff.testing.values import REGIMES, rounded, values, within
from tape.ir.types import as_dtype
from tape.recorder.tensor import Tensor, from_numpy

T = TypeVar("T")

MAX_SIZE = 5
SHRINKS = 100

# What each `tensors` strategy stands for. Knowing that, the checker can visit every regime, where chance would not.
SLOTS: WeakKeyDictionary[st.SearchStrategy, Slot] = WeakKeyDictionary()


def tensors(
    shape: int | Sequence[int | None] | None = (None,),
    dtype: Any = "float64",
    *,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[Tensor]:
    """A Hypothesis strategy for finite Tensors, with zeros, ties and sizes from 1e-15 to 1e12.

    Args:
        shape: None in place of a size is any small size, including 0. None for the whole shape is any rank up to 3.
        min_value, max_value: inclusive bounds; for complex numbers, on the real part.
    """
    dtype, bounds = as_dtype(dtype), (min_value, max_value)
    if min_value is not None and max_value is not None and min_value > max_value:
        raise ValueError(f"min_value ({min_value}) is above max_value ({max_value})")
    pattern = None if shape is None else tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if any(n is not None and (not isinstance(n, int | np.integer) or n < 0) for n in pattern or ()):
        raise ValueError(f"a shape holds sizes, or None for any size, and this one is {shape}")
    slot = Slot(pattern or (), dtype, bounds)
    sizes = st.sampled_from([*range(1, MAX_SIZE + 1), 0])

    @st.composite
    def strategy(draw: st.DrawFn) -> Tensor:
        wanted = [None] * draw(st.integers(0, 3)) if pattern is None else pattern
        drawn = tuple(draw(sizes) if n is None else n for n in wanted)
        if not inexact(slot):
            low = (0 if dtype.kind in "bu" else -9) if min_value is None else int(np.ceil(min_value))
            high = max(low, 0) + 9 if max_value is None else int(np.floor(max_value))
            elements = st.booleans() if dtype.kind == "b" else st.integers(min(low, high), high)
            return from_numpy(draw(arrays.arrays(dtype, drawn, elements=elements)))
        regime = draw(st.sampled_from([None] * 6 + REGIMES))
        rng = np.random.default_rng(draw(st.integers(0, 255)))
        full = values(regime or REGIMES[0], rng, drawn, dtype, bounds, closed=True)
        if regime is None:  # eighths, which Hypothesis can shrink one by one
            x = np.asarray(draw(arrays.arrays(np.int16, drawn, elements=st.integers(-800, 800))) / 8)
            x = np.asarray(np.clip(x, min_value, max_value)).astype(dtype)
        else:
            x = rounded(full, draw(st.sampled_from([1, 3, 17, 17])))
        return from_numpy(np.where(within(x, bounds, closed=True), x, full))

    result = strategy()
    if pattern is not None and inexact(slot):
        SLOTS[result] = slot
    return result


class _Found(Exception):
    pass


def smallest(
    strategy: st.SearchStrategy[Any], examine: Callable[[Any], T | None], examples: int, seed: int
) -> T | None:
    """What `examine` returns for the simplest example that Hypothesis can find for which it returns anything."""
    found: list[T] = []
    failing: dict[str, T] = {}
    calls_left = SHRINKS

    def test(example: Any) -> None:
        nonlocal calls_left
        with np.printoptions(precision=17, threshold=10**6):
            key = repr(example)
        if key not in failing and calls_left > 0:
            calls_left -= bool(found)
            if (result := examine(example)) is not None:
                failing[key] = result
        if key in failing:
            found.append(failing[key])
            raise _Found

    # `given` refuses to be called while another `@given` test is running in the same thread.
    with ThreadPoolExecutor(1) as pool:
        given = pool.submit(hypothesis.given, strategy).result()
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        report_multiple_bugs=False,
    )
    with suppress(_Found, hypothesis.errors.Flaky):
        hypothesis.seed(seed)(settings(given(test)))()
    return found[-1] if found else None
