"""What a check hands back: a report, or an error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autodiff.testing import markup


@dataclass
class Tally:
    """How one order or mode fared."""

    cases: int = 0  # in which something was confirmed
    comparisons: int = 0  # that could have failed
    precisions: list[float] = field(default_factory=list)
    skipped: str = ""  # why it does not apply

    def add(self, comparisons: int, precision: float = 0.0) -> None:
        self.cases += comparisons > 0
        self.comparisons += comparisons
        self.precisions += [precision] * (precision > 0)

    def __str__(self) -> str:
        if not self.cases:
            return f"skipped: {self.skipped}" if self.skipped else "not confirmed: no slope could be measured"
        text = f"right in {self.cases} case{'s' * (self.cases != 1)}"
        if self.precisions:
            text += f" ({self.comparisons} slopes, typically to {np.median(self.precisions):.0e})"
        return text


@dataclass(repr=False)
class Report:
    """What a passed check confirmed.

    Attributes:
        cases: how many sets of inputs were examined.
        checks: a tally under each of "order 1", "order 2", ..., "forward" and "batching".
        noise: the largest relative noise, beyond rounding, that was measured in the function and allowed for.
    """

    name: str
    seed: int
    cases: int = 0
    checks: dict[str, Tally] = field(default_factory=dict)
    noise: float = 0.0

    def tally(self, check: str) -> Tally:
        return self.checks.setdefault(check, Tally())

    def _parts(self) -> tuple[str, list[tuple[str, str]]]:
        title = f"{self.name} passed, on {self.cases} set{'s' * (self.cases != 1)} of inputs (seed {self.seed})"
        names = sorted(
            self.checks, key=lambda name: (not name.startswith(("order", "value")), name == "batching", name)
        )
        noise = [("noise", f"about {self.noise:.0e} of the values, as from a solver's tolerance, was allowed for")]
        return title, [(name, str(self.checks[name])) for name in names] + noise * (self.noise > 0)

    def __repr__(self) -> str:
        title, rows = self._parts()
        return "\n".join([title, *[f"  {name:9} {text}" for name, text in rows]])

    def _repr_html_(self) -> str:
        title, rows = self._parts()
        return markup.card(True, title, markup.table(("check", "result"), rows))


class Inconclusive(AssertionError):
    """No slope could be measured well enough for the check to have failed, so it does not pass."""


class _Displayed(AssertionError):
    """An error that a notebook can show as a card."""

    _html: str | None = None

    def _repr_html_(self) -> str | None:
        return self._html


class Unstable(_Displayed):
    """A value or gradient breaks down in low precision, where the true one is in range and well conditioned.

    Attributes:
        op: the name of the first op to go wrong, or None if none could be singled out.
        inputs: the arguments at which it does, as NumPy arrays in that precision, nested as they were given.
        part: "value" or "gradient".
        expected, actual: the array that is wrong, as computed in float64 and in low precision.
    """

    op: str | None = None
    inputs: tuple[Any, ...] = ()
    part: str = "value"
    expected: Any = None
    actual: Any = None


class GradientMismatch(_Displayed):
    """A gradient is wrong.

    Attributes:
        op: the name of the op or `custom_gradient` function at fault, or None if no single one is.
        inputs: the smallest arguments found that fail, as NumPy arrays, nested as they were given.
        expected, actual: the measured gradient of one input (NaN where it was not measured) and the rule's.
            Both are None if the rule raised.
        cotangents: what the gradient function was given, for each float result.
        order: the lowest order that is wrong.
        mode: "reverse", "forward" or "batching".
        code: a call that fails in the same way.
    """

    op: str | None = None
    inputs: tuple[Any, ...] = ()
    expected: Any = None
    actual: Any = None
    cotangents: Sequence[np.ndarray] = ()
    order: int = 1
    mode: str = "reverse"
    code: str = ""
