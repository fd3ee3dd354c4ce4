"""The usual mistakes in a gradient function, recognised from what it returns."""

import numpy as np

from autodiff.testing.comparison import Comparison, Disagreement
from autodiff.testing.packing import Arrays


def by_inspection(expected: np.ndarray, actual: np.ndarray, others: Arrays) -> str:
    """How the two differ, if it is plain and is not by a factor."""
    known = np.isfinite(expected)

    def matches(candidate: np.ndarray) -> bool:
        return candidate.shape == expected.shape and np.allclose(candidate[known], expected[known], 1e-5, 0)

    if not np.isfinite(actual[known]).all():
        return f"The rule gives {'NaN' if np.isnan(actual[known]).any() else 'infinity'} where the slope is finite."
    if not known.any() or matches(actual):
        return ""
    if not actual[known].any() or matches(-actual):
        return ""
    if matches(actual.conj()):
        return "The rule gives the complex conjugate of the gradient."
    if actual.ndim > 1 and matches(actual.swapaxes(-1, -2)):
        return "The rule gives the transpose of the gradient."
    if any(map(matches, others)):
        return "The rule gives this gradient to another input: are two swapped?"
    if matches(np.flip(actual)):
        return "The rule gives the elements in reverse order."
    return ""


def common_factor(expected: np.ndarray, actual: np.ndarray, curve: np.ndarray | None) -> float | None:
    """The number by which the gradient is multiplied in the rule, if there is one and it is not chance."""
    known = np.isfinite(expected)
    if not known.any() or not np.isfinite(actual[known]).all():
        return None
    largest = np.argmax(np.where(known, abs(expected), 0))
    factor = actual.flat[largest] / expected.flat[largest]
    if not (3e-4 < abs(factor - 1) < np.inf and abs(factor.imag) < 1e-9):
        return None
    steady = known.sum() > 1 or (curve is not None and np.allclose(curve[:, 2], factor * curve[:, 1], 1e-4, 0))
    telling = steady or factor == 0 or abs(factor + 1) < 1e-5
    return float(factor.real) if telling and np.allclose(actual[known], factor * expected[known], 1e-5, 0) else None


def factor_in_words(factor: float) -> str:
    if factor == 0:
        return "The rule gives zero: is part of it held constant, or computed outside `ad`?"
    if abs(factor + 1) < 1e-5:
        return "The sign is wrong."
    return f"The rule is off by a constant factor: it gives {factor:.6g} times the gradient."


def by_experiment(comparison: Comparison, finding: Disagreement, expected: np.ndarray, own: np.ndarray) -> str:
    """What running the rule on altered values gives away. `own` are the coordinates of the wrong input."""
    subject, cotangent, known = comparison.subject, finding.cotangent, np.isfinite(expected)
    once, twice, none = subject.gradients(cotangent * [[1], [2], [0]])[:, own]
    if not (np.isfinite(once).all() and once.any() and known.any()):
        return ""
    if np.array_equal(once, none):
        return "The rule ignores `grad`."
    if not np.allclose(2 * once, twice, rtol=0.01, atol=0):
        return "The rule is not linear in `grad`."
    for index, x in enumerate(subject.inputs):
        changes = {"conjugate": x.conj()} if x.dtype.kind == "c" else {}
        changes |= {"transpose": x.swapaxes(-1, -2)} if x.ndim > 1 and x.shape[-1] == x.shape[-2] else {}
        for name, changed in changes.items():
            altered = subject.at([*subject.inputs[:index], changed, *subject.inputs[index + 1 :]])
            if np.allclose(altered.gradients(cotangent[None])[0, known], expected[known], 1e-5, 0):
                return f"A {name} is missing or extra: the rule gives the right answer for the {name} of input {index}."
    return ""
