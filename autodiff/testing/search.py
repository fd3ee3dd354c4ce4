"""The search: examining case after case in every mode and order, and shrinking the first that fails."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autodiff.runtime.execution import device, execution
from autodiff.testing.comparison import Comparison, Disagreement
from autodiff.testing.evaluation import Refused
from autodiff.testing.meter import MAX_OPS, Meter
from autodiff.testing.modes import Difference, NotApplicable, batching_difference, forward_difference
from autodiff.testing.packing import floats, inexact, pack, read, weights
from autodiff.testing.report import Report
from autodiff.testing.spaces import Case, Space
from autodiff.testing.subject import Subject
from autodiff.testing.values import REGIMES
from tape.ir.schema import Signature
from tape.ir.types import HOST
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.record import intercepting
from tape.recorder.tensor import Tensor

CASES = len(REGIMES) + 18
WITH_MODES = range(len(REGIMES), CASES - 6, 3)  # tame values in odd shapes
GIVEN_EFFORT, SEARCH_EFFORT = 40_000, 6000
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
    with paused(*thread.log.listeners), execution("numpy"), device(HOST), np.errstate(all="ignore"), quiet:
        yield


class Search:
    """Examines cases, and keeps the tally in `report`."""

    def __init__(self, subject_of: Callable[[Case], Subject], report: Report, order: int, modes: list[str]) -> None:
        self.subject_of, self.report, self.order, self.modes = subject_of, report, order, modes
        self.refusal: Exception | None = None  # why the function last refused a case
        self.op_limit = MAX_OPS
        self.work = 0

    def accepts(self, case: Case) -> bool:
        try:
            with Meter(self.op_limit):
                self.subject_of(case).run()
        except Exception as error:
            self.refusal = error
            return False
        return True

    def examine(self, case: Case, given: bool = False, modes: bool = False) -> Failure | None:
        """The first thing that is wrong in this case. With `modes`, forward mode and batching are looked at too."""
        if not self.accepts(case):
            return None
        self.report.cases += 1
        subject = self.subject_of(case)
        # Slopes are measured in batches, so batching comes first.
        if modes and (failure := self._mode("batching", case, subject)):
            return failure
        current = subject
        for order in range(1, self.order + 1):
            rng = np.random.default_rng(self.report.seed)
            try:
                comparison = Comparison(current, GIVEN_EFFORT if given else SEARCH_EFFORT, given, rng)
            except Refused:
                break
            evaluate = comparison.evaluate
            self.work += (evaluate.ops + evaluate.size // 20) * (4 if evaluate.batched else 40)
            disagreement = comparison.disagreement()
            if disagreement and (order == 1 or given or not _overflows(current)):
                failure = None if modes or not evaluate.batched else self._mode("batching", case, subject)
                return failure or Failure(case, subject, order, "reverse", disagreement, comparison)
            self.report.tally(f"order {order}").add(comparison.decisive, comparison.precision)
            if comparison.empty or not comparison.smooth:
                break
            if order == 1 and modes and (failure := self._mode("forward", case, subject)):
                return failure
            if order < self.order:
                current = evaluate.subject.derivative(weights(evaluate.value.size, order), evaluate.outputs)
        return None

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

    def sweep(self, space: Space, count: int = CASES, offset: int = 0) -> Failure | None:
        """Visit each regime and then odd shapes, or as even a selection of `count` as there is time for."""
        rng = np.random.default_rng([self.report.seed, offset])
        start = self.work
        for index in _visits(count, offset):
            regime = REGIMES[index] if index < len(REGIMES) else REGIMES[rng.integers(len(REGIMES))]
            if self.work - start > WORK:
                break
            case = space.draw(regime, rng, index)
            if case and (failure := self.examine(case, modes=index == 0 or index in WITH_MODES)):
                return failure
        return None

    def shrunk(self, failure: Failure, space: Space) -> Failure:
        """A failure of the same kind, in a case that has no simpler neighbour that fails."""
        search = Search(self.subject_of, Report("", self.report.seed), failure.order, failure.modes)
        search.op_limit = self.op_limit
        tried: set[tuple] = set()
        original, improved = failure, True
        while improved:
            improved = False
            for case in space.simpler(failure.case):
                key = (repr(case.context), *[(x.shape, x.tobytes()) for x in case.arrays])
                if len(tried) >= SHRINKS or search.work > WORK // 2:
                    return failure
                found = None if key in tried else search.examine(case, modes=bool(failure.modes))
                tried.add(key)
                if found and found.is_like(failure):
                    failure, improved = replace(found, original=original), True
                    break
        return failure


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
