"""The search: examining case after case in every mode and order, and shrinking the first that fails."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from autodiff.interop.jax_functions import interpreted
from autodiff.interop.torch_functions import NoSuchDerivative
from autodiff.runtime.execution import device, execution
from autodiff.testing.comparison import Comparison, Disagreement
from autodiff.testing.evaluation import Refused
from autodiff.testing.kinks import kink_disagreement
from autodiff.testing.meter import MAX_OPS, CallMeter, Meter
from autodiff.testing.modes import Difference, NotApplicable, batching_difference, forward_difference
from autodiff.testing.packing import Arrays, floats, inexact, pack, read, weights, widths
from autodiff.testing.report import Report
from autodiff.testing.screening import seems_right
from autodiff.testing.spaces import Case, Space
from autodiff.testing.subject import Subject
from autodiff.testing.thresholds import aims
from autodiff.testing.values import REGIMES
from tape.ir.schema import Signature
from tape.ir.types import HOST
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.record import intercepting
from tape.recorder.tensor import Tensor

CASES = len(REGIMES) + 18
WITH_MODES = range(len(REGIMES), CASES - 6, 3)  # tame values in odd shapes
AIMED = 200  # further cases, at thresholds and on long axes
# A little past the usual block sizes, a whole number of blocks, and past a large block.
LENGTHS = (11, 19, 35, 67, 131, 259, 256, 515)
MAX_ELEMENTS = 80_000
SHRINKS = 80
WORK = 60_000  # in ops at 50 µs or so: a large model gets fewer cases. The clock would make results vary.


@dataclass
class Failure:
    """At `order` 2 and above, the comparison's subject is a gradient. Forward mode and batching have no comparison."""

    case: Case
    subject: Subject
    order: int
    mode: str
    finding: Disagreement | Difference
    comparison: Comparison | None = None
    original: "Failure | None" = None  # before shrinking, where a pattern is less likely to be chance
    long: bool = False  # it was found by lengthening axes, after the same function was right on short ones

    @property
    def modes(self) -> list[str]:
        """What a search must look at, besides reverse mode, to find it again."""
        return [] if self.mode == "reverse" else [self.mode]

    def is_like(self, other: "Failure") -> bool:
        return self.mode == other.mode and type(self.finding.error) is type(other.finding.error)


@contextmanager
def isolated() -> Iterator[None]:
    """Run on NumPy, which starts at once, unseen by the caller's tapes and in silence about overflow."""
    quiet = warnings.catch_warnings(action="ignore")
    with (
        paused(*thread.log.listeners),
        execution("numpy"),
        interpreted(),
        device(HOST),
        np.errstate(all="ignore"),
        quiet,
    ):
        yield


@dataclass
class Search:
    """Examines cases, and keeps the tally in `report`.

    Attributes:
        noise: the relative error of the function's values, as the caller stated it.
        is_at_fault: whether a rule is to blame for a gradient that is out of bounds at a kink.
        when_empty: a failure on an empty input, which is set aside in case there is one on other inputs too.
    """

    subject_of: Callable[[Case], Subject]
    report: Report
    order: int
    modes: list[str]
    noise: float = 0.0
    is_at_fault: Callable[[Failure], bool] = lambda failure: True
    refusal: Exception | None = None  # why the function last refused a case
    op_limit: int = MAX_OPS
    call_limit: float | None = None
    work: int = 0
    when_empty: Failure | None = None

    def accepts(self, case: Case, longer: int = 1) -> bool:
        """`longer` is how many times longer than usual the function may run."""
        ops, calls = min(self.op_limit * longer, max(self.op_limit, MAX_OPS)), (self.call_limit or math.inf) * longer
        try:
            with Meter(ops) as meter, CallMeter(calls):
                self.subject_of(case).validate()
        except Exception as error:
            self.refusal = error
            return False
        self.work += meter.count // 8
        return True

    def attempt(self, case: Case, given: bool = False, modes: bool = False) -> Failure | None:
        """As `examine`, but it sets aside a failure on an empty input."""
        failure = self.examine(case, given, modes)
        if failure is None or all(x.size for x in case.arrays):
            return failure
        self.when_empty = self.when_empty or failure
        return None

    def examine(
        self, case: Case, given: bool = False, modes: bool = False, order: int | None = None, long: bool = False
    ) -> Failure | None:
        """The first thing that is wrong in this case. With `modes`, forward mode and batching are looked at too.

        A case that is `long` is compared with care only if a quick look does not confirm it.
        """
        subject, highest = self.subject_of(case), self.order if order is None else min(order, self.order)
        if not self.accepts(case, longer=1 + max(x.size for x in case.arrays) // 8 if long else 1):
            return None
        self.report.cases += 1
        # Slopes are measured in batches, so batching comes first.
        if modes and (failure := self._mode("batching", case, subject)):
            return failure
        current = subject
        for order in range(1, highest + 1):
            rng, tally = np.random.default_rng(self.report.seed), self.report.tally(f"order {order}")
            if long and self._seems_right(wide := current.in_double(), rng):
                tally.add(1)
                current = _derivative(wide, order) if order < highest else wide
                continue
            most_work = 2 * WORK if long else math.inf
            try:
                comparison = Comparison(
                    current, given, rng, self.noise, most_work, patient=order == 1 and not tally.cases
                )
            except Refused:
                break
            evaluate = comparison.evaluate
            self.work += evaluate.work
            self.call_limit = self.call_limit or evaluate.call_limit
            disagreement = comparison.disagreement(noisy=self.report.noise > 0)
            if disagreement and order > 1 and isinstance(disagreement.error, NoSuchDerivative):
                tally.skipped, self.order = str(disagreement.error), order - 1
                break
            self.report.noise = max(self.report.noise, comparison.measured_noise)
            if disagreement and (order == 1 or given or not _overflows(current)):
                failure = None if modes or evaluate.graph is None else self._mode("batching", case, subject)
                return failure or Failure(case, subject, order, "reverse", disagreement, comparison, long=long)
            if order == 1 and not (comparison.empty or comparison.smooth) and (kink := kink_disagreement(comparison)):
                if self.is_at_fault(failure := Failure(case, subject, 1, "reverse", kink, comparison, long=long)):
                    return failure
            tally.add(comparison.decisive, comparison.precision)
            if comparison.empty or not comparison.smooth:
                break
            if order == 1 and modes and (failure := self._mode("forward", case, subject)):
                return failure
            if order < highest:
                current = _derivative(comparison.wide, order, None if subject.reference else evaluate.outputs)
        return None

    def _seems_right(self, subject: Subject, rng: np.random.Generator) -> bool:
        with Meter() as meter:
            right = seems_right(subject, rng)
        self.work += 30 + meter.count // 4 + sum(widths(subject.inputs)) // 100
        return right

    def _mode(self, mode: str, case: Case, subject: Subject) -> Failure | None:
        if mode not in self.modes:
            return None
        tally, rng = self.report.tally(mode), np.random.default_rng(self.report.seed)
        try:
            difference = (forward_difference if mode == "forward" else batching_difference)(subject, rng)
        except NotApplicable as reason:
            tally.skipped = str(reason)
            return None
        tally.add(1)
        return None if difference is None else Failure(case, subject, 1, mode, difference)

    def sweep(self, space: Space, count: int, offset: int = 0) -> Failure | None:
        """Visit each regime and then odd shapes, or as even a selection of `count` as there is time for.

        What is left of `count` after those goes to thresholds and long axes.
        """
        rng = np.random.default_rng([self.report.seed, offset])
        start = self.work
        for index in _visits(count, offset):
            regime = REGIMES[index] if index < len(REGIMES) else REGIMES[rng.integers(len(REGIMES))]
            if self.work - start > WORK:
                break
            case = space.draw(regime, rng, index)
            if case and (failure := self.attempt(case, modes=index == 0 or index in WITH_MODES)):
                return failure
        outcomes = chain(islice(self._at_thresholds(space, rng), AIMED // 2), self._on_long_axes(space, rng))
        return next(filter(None, islice(outcomes, max(count - CASES, 0))), None) if self.order else None

    def _at_thresholds(self, space: Space, rng: np.random.Generator) -> Iterator[Failure | None]:
        """The outcome of each case that lies at, beside or between the thresholds of comparisons."""
        start = self.work
        for regime in REGIMES[1:3]:  # with two inputs, the sign of one may decide whether the other is compared
            case = space.draw(regime, rng, 0)
            if not (case and space.admits(case) and self.accepts(case)):
                continue
            count = len(case.arrays)
            for inputs, between in aims(self.subject_of(case), count, WORK // 8):
                if self.work - start > WORK // 2:
                    return
                if space.admits(aimed := case._replace(arrays=inputs[:count])):
                    yield self.examine(aimed, order=None if between else 1)
            if len(floats(case.arrays)) == 1:
                return

    def _on_long_axes(self, space: Space, rng: np.random.Generator) -> Iterator[Failure | None]:
        """The outcome of each case in which some axes are longer than a block."""
        growths, start = space.growths(rng), self.work
        for length in LENGTHS:
            for growth in growths:
                # The second suits a function of positive numbers, or a recurrence that is stable at its example.
                for regime, typical in ((REGIMES[0], False), (REGIMES[3], True)):
                    if self.work - start > (WORK if length <= 259 else WORK // 4):
                        return
                    case, tally = growth(length, regime, typical), self.report.tally("order 1")
                    if not case or not length <= sum(x.size for x in case.arrays) <= MAX_ELEMENTS:
                        break
                    confirmed = tally.cases
                    yield self.examine(case, order=None if length in (35, 131) and not typical else 1, long=True)
                    if tally.cases > confirmed and len(case.arrays) == 1:
                        break

    def shrunk(self, failure: Failure, space: Space) -> Failure:
        """A failure of the same kind, in a case that has no simpler neighbour that fails."""
        search = replace(
            self,
            report=Report("", self.report.seed, noise=self.report.noise),
            order=failure.order,
            modes=failure.modes,
            work=0,
        )
        tried: set[tuple] = set()
        original, improved = failure, True
        while improved:
            improved = False
            for case in space.simpler(failure.case):
                key = (repr(case.context), *[(x.shape, x.tobytes()) for x in case.arrays])
                if len(tried) >= SHRINKS or search.work > WORK // 2:
                    return failure
                found = None if key in tried else search.examine(case, modes=bool(failure.modes), long=failure.long)
                tried.add(key)
                if found and found.is_like(failure):
                    failure, improved = replace(found, original=original), True
                    break
        return failure


def _derivative(subject: Subject, order: int, outputs: Arrays | None = None) -> Subject:
    """The subject whose check is that of the next order."""
    outputs = subject.run() if outputs is None else outputs
    return subject.derivative(weights(sum(widths(outputs)), order), outputs)


def _visits(count: int, offset: int) -> list[int]:
    """Case numbers in an order of which any beginning is a fair sample."""
    rest = [1 + (offset + 17 * step) % (CASES - 1) for step in range(CASES - 1)]
    return [0, *rest][:count]


def _overflows(subject: Subject) -> bool:
    """Whether some op overflows on the way to the result, as in `1 / (1 + exp(1000))`.

    A gradient that is right despite that is not also asked for a derivative there.
    """
    seen = []

    def watch(signature: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        result = record(signature, inputs)
        if signature.items is None and inexact(result):
            seen.append((floats(inputs), result))
        return result

    with intercepting(watch):
        subject.run()
    return any(
        (abs(pack(read([result]))) > 1e150).any() and all(pack(read([x])).all() for x in inputs)
        for inputs, result in seen
    )
