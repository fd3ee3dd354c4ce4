"""Forward mode and batching, held against reverse mode and a loop, which the slopes have confirmed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from autodiff.testing.jitter import jittering
from autodiff.testing.packing import Arrays, floats, inexact, limits, pack, read, unpack, weights, widened, widths
from autodiff.testing.subject import Subject
from autodiff.transforms.flat import mapped
from autodiff.transforms.jacobians import jvp
from tape.errors import GradientError, TraceError
from tape.recorder.tensor import from_numpy

EXAMPLES = 3


class NotApplicable(Exception):
    """The function or its rule does something that this mode cannot follow, such as reading values."""


@dataclass
class Difference:
    """A mode's result was `actual`, or it raised `error`."""

    call: str
    expected: np.ndarray | None = None
    actual: np.ndarray | None = None
    error: Exception | None = None


def _first_unlike(reference: Callable[[], Arrays], actual: Arrays, rng: np.random.Generator) -> int | None:
    """Which array differs from the reference by more than the reference's own rounding."""
    expected = reference()
    for index, (a, b) in enumerate(zip(expected, actual, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype) or not (inexact(a) or np.array_equal(a, b)):
            return index
        if inexact(a):
            eps, tiny, _ = limits(a)
            a, b = widened(a), widened(b)
            finite = np.isfinite(a)
            gap = np.where(finite, np.nan_to_num(abs(a - b), nan=np.finfo(float).max), 0)
            tolerance = np.full(a.shape, eps**0.5 * np.max(abs(a), where=finite, initial=0) + tiny)
            with suppress(Exception), jittering(rng):
                for _ in range(8):
                    if (gap > tolerance).any():
                        tolerance += 4 * np.nan_to_num(abs(widened(reference()[index]) - a), nan=np.inf, posinf=np.inf)
                if (gap > tolerance).any():
                    return index
    return None


def forward_difference(subject: Subject, rng: np.random.Generator) -> Difference | None:
    """Compare each output's tangent from `jvp`, or weighted sums of them, with what reverse mode implies."""
    (function, primals), outputs = subject.of_floats(), subject.run()
    tangents = unpack(weights(sum(widths(subject.inputs)), 2), floats(subject.inputs))
    size = sum(widths(outputs))
    cotangents = np.eye(size) if size <= 6 else np.array([weights(size, seed) for seed in range(4)])
    try:
        _, pushed = jvp(lambda *xs: floats(function(*xs)), primals, tangents)
        actual = cotangents @ pack(read(pushed))
    except (GradientError, TraceError) as error:
        raise NotApplicable(str(error)) from error
    except Exception as error:
        return Difference("ad.jvp", error=error)
    eps = limits(*subject.inputs, *outputs).eps
    if eps > 1e-5:
        raise NotApplicable("half precision is too coarse to compare the two modes")
    dtype = np.float32 if eps > 1e-10 else np.float64

    def reference() -> Arrays:
        return [(subject.gradients(cotangents) @ pack(tangents)).astype(dtype)]

    if not size or not np.isfinite(reference()[0]).all():
        raise NotApplicable("reverse mode gives no finite number to compare it with")
    if _first_unlike(reference, [actual.astype(dtype)], rng) is None:
        return None
    return Difference("ad.jvp", reference()[0], actual)


def _examples(x: np.ndarray) -> np.ndarray:
    """Several values that are probably as valid as `x`."""
    if inexact(x):
        return np.stack([(widened(x) * (1 - index / 16)).astype(x.dtype) for index in range(EXAMPLES)])
    return np.stack([np.roll(x, index) if x.ndim else x for index in range(EXAMPLES)])


def _choices(subject: Subject, rng: np.random.Generator) -> list[list[bool]]:
    """Which inputs get a batch axis: the floats, as when slopes are measured, and then any."""
    usual = [inexact(x) for x in subject.inputs]
    some = (rng.random(len(usual)) < 0.4).tolist()
    some[rng.integers(len(some))] = True
    return [usual, some] if any(usual) and usual != some else [some]


def _looped(subject: Subject, stacked: Arrays, flags: list[bool]) -> Arrays:
    pairs = list(zip(stacked, flags, strict=True))
    results = [subject.at([x[index, ...] if flag else x for x, flag in pairs]).run() for index in range(EXAMPLES)]
    return list(map(np.stack, zip(*results, strict=True)))


def batching_difference(subject: Subject, rng: np.random.Generator) -> Difference | None:
    """Compare `vmap` with a loop over examples."""
    compared = False
    for flags in _choices(subject, rng):
        stacked = [_examples(x) if flag else x for x, flag in zip(subject.inputs, flags, strict=True)]
        loop = partial(_looped, subject, stacked, flags)
        try:
            expected = loop()
        except Exception:
            continue
        compared = True
        axes = tuple(0 if flag else None for flag in flags)
        call = f"ad.vmap with in_axes={axes}"
        try:
            actual = read(mapped(subject.function, axes)(*map(from_numpy, stacked)))
        except (GradientError, TraceError) as error:
            raise NotApplicable(str(error)) from error
        except Exception as error:
            return Difference(call, error=error)
        if (index := _first_unlike(loop, actual, rng)) is not None:
            return Difference(call, expected[index], actual[index])
    if not compared:
        raise NotApplicable("the function refused the other examples of a batch")
    return None
