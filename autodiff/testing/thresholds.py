"""Aiming inputs at both sides of each comparison that a function and its rule make.

A comparison's margin is the difference of its two sides. Along a few lines through an ordinary case, the search finds
where each margin is zero.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from autodiff import numpy as our_numpy
from autodiff.extend.define_op import DEFINITIONS
from autodiff.testing.evaluation import Evaluator
from autodiff.testing.foreign import FOREIGN, op_by_op
from autodiff.testing.packing import Arrays, inexact, limits, unpack, weights, widths
from autodiff.testing.subject import Subject
from autodiff.testing.values import rounded
from backends.registry import NUMPY
from tape import ops
from tape.ir.schema import Signature
from tape.ir.types import float64
from tape.ops.control import COND, SCAN, WHILE
from tape.recorder.log import thread
from tape.recorder.record import intercepting
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor

ELEMENTS = 32  # that are followed of each margin
MARGINS = 48
ROOTS = 12  # on one line
ROUNDS = 14
CLOSE = 1e-7
_SIZES = np.r_[np.logspace(-14, -3, 6), np.logspace(-2, 2, 21), np.logspace(3, 12, 5)] * 1.0371  # on no round number
GRID = np.r_[-_SIZES[::-1], 0, _SIZES]

# Where each op changes from one formula to another: the zeros of these functions of its inputs.
_MARGINS: dict[str, Callable[..., Sequence[Tensor]]] = {
    **dict.fromkeys(["Equal", "Less", "LessEqual", "Maximum", "Minimum", "NotEqual"], lambda x, y: [x - y]),
    **dict.fromkeys(["Abs", "Relu", "Sign", "SignBit"], lambda x: [x]),
    **dict.fromkeys(["Ceil", "Floor", "Round", "Trunc"], lambda x: [ops.sin(2 * np.pi * ops.clip(x, -2.2, 2.2))]),
    "ClipByValue": lambda x, low, high: [x - low, x - high],
    "SearchSorted": lambda table, x: [ops.reshape(x, (-1, 1)) - ops.reshape(table, (-1,))],
}


class Aim(NamedTuple):
    inputs: Arrays
    between: bool  # it lies between two thresholds, and not at or beside one


class _Watcher:
    """An interceptor that collects the margins of the comparisons that it sees, those inside ops included."""

    def __init__(self) -> None:
        self.margins: list[Tensor] = []
        self.log = thread.log

    def __call__(self, signature: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        if thread.log is self.log and len(self.margins) < MARGINS:  # and not in the trace of a loop's body
            self._note(signature, inputs)
        return record(signature, inputs)

    def _note(self, signature: Signature, inputs: Sequence[Tensor]) -> None:
        schema, attrs = signature.schema, signature.attrs
        if schema.name in _MARGINS:
            self._compare(schema.name, *inputs)
        elif schema in FOREIGN:
            op_by_op(signature, list(map(ops.stop_gradient, inputs)), intercepting(self), compared=self._compare)
        elif schema.user_defined and not schema.kernels[NUMPY].host:
            given = {name: value for name, value in attrs.items() if name != "line"}
            with suppress(Exception), intercepting(self):  # as `xp`, our NumPy records the kernel's ops
                DEFINITIONS[schema.name].kernel.function(our_numpy, *map(ops.stop_gradient, inputs), **given)
        elif schema in (COND, WHILE) or (schema is SCAN and attrs["length"]):
            arguments = list(map(ops.stop_gradient, inputs[schema is COND :]))
            for index in range(attrs["carries"], attrs["carries"] + attrs["sliced"]) if schema is SCAN else ():
                arguments[index] = arguments[index][0]
            with intercepting(self):
                for graph in signature.graphs:
                    graph.without_effects().emit(REPLAY, arguments)

    def _compare(self, name: str, *operands: Any) -> None:
        tensors = [ops.stop_gradient(x) for x in operands]
        if any(map(inexact, tensors)) and all(x.type.kind != "c" for x in tensors):
            margins = _MARGINS[name](*[ops.cast(x, float64) for x in tensors])
            self.margins += [ops.reshape(x, (-1,))[:ELEMENTS] for x in margins if x.size]


def _margins_of(subject: Subject) -> tuple[Subject, np.ndarray]:
    """A subject whose one output is all the margins, and for each element of that, which margin it is part of."""
    outputs = subject.run()
    gradient = subject.derivative(weights(sum(widths(outputs))), outputs)

    def margins(*inputs: Tensor) -> list[Tensor]:
        with intercepting(watcher := _Watcher()):
            gradient.function(*inputs)
            if subject.reference is not None:
                subject.reference(*inputs[: len(subject.inputs)])
        return watcher.margins

    sizes = [x.size for x in margins(*gradient.tensors())]

    def joined(*inputs: Tensor) -> list[Tensor]:
        # A function that branches on values may compare more or less at other inputs.
        return [ops.concat([*margins(*inputs), ops.full(sum(sizes), np.nan)])[: sum(sizes)]]

    return Subject(joined, gradient.inputs), np.repeat(range(len(sizes)), sizes)


def aims(subject: Subject, arguments: int, work: int) -> Iterator[Aim]:
    """Inputs like the subject's that lie at, beside and between thresholds. Only the first `arguments` are changed.

    `work` is about how much to spend on finding them, in the units of `Evaluator.work`.
    """
    try:
        margins, owners = _margins_of(subject.in_double())
        if not owners.size:
            return
        evaluate = Evaluator(margins)
    except Exception:  # the search reports a rule that raises
        return
    eps = limits(*subject.inputs).eps
    ends = np.cumsum([0, *widths(subject.inputs[:arguments])])
    spans = [(start, end) for start, end in pairwise(ends) if end > start]
    index, found = np.arange(evaluate.point.size), np.zeros(owners.max() + 1, bool)
    # A line moves one element, or scales one input or all of them. Its parameter is the value of its first element.
    lines = [index == start for start, _ in spans] + [(start <= index) & (index < end) for start, end in spans]
    lines = list({line.tobytes(): line for line in [*lines, index < ends[-1]] if line.any()}.values())
    for line in lines[: max(2, work // evaluate.work)]:
        origin = np.where(line, 0, evaluate.point)
        direction = np.where(line, evaluate.point / (evaluate.point[line][0] or 1), 0)
        direction[line.argmax()] = 1
        along = _Line(evaluate, origin, direction)
        changes = along.crossings().sum(axis=0) + along.dips().sum(axis=0)
        if line.sum() > 1:  # its elements cross one after another: follow one, of each margin that is not done yet
            followed = [np.where(owners == owner, changes, -1).argmax() for owner in np.flatnonzero(~found)]
            changes *= np.isin(np.arange(changes.size), followed)
        found[owners[changes > 0]] = True
        for t, between in _around(along.roots(np.flatnonzero(changes)), eps):
            yield Aim(unpack(origin + t * direction, subject.inputs), between)


def _around(roots: Sequence[float], eps: float) -> Iterator[tuple[float, bool]]:
    """Values between, beside and at the roots. Zero and its surroundings are among the usual regimes."""
    step = max(1e-6, min(256 * eps, 0.02))  # past where a rule's and a function's threshold may differ by rounding
    for low, high in pairwise(roots):
        if high - low > 4 * step * abs(high):
            yield 0.47 * low + 0.53 * high, True
    for root in filter(None, roots):
        yield root * (1 - step), False
        yield root * (1 + step), False
        if eps < 1e-10 or float(np.float16(root)) == root:  # or the rule and double precision would see different sides
            yield root, False


class _Line:
    """The margins at `origin + t * direction`, on a grid that is refined where they are near zero."""

    def __init__(self, evaluate: Evaluator, origin: np.ndarray, direction: np.ndarray) -> None:
        self.evaluate, self.origin, self.direction = evaluate, origin, direction
        self.t, self.margins = GRID, self._at(GRID)

    def _at(self, t: np.ndarray) -> np.ndarray:
        return self.evaluate.each(self.origin + np.outer(t, self.direction))

    def crossings(self) -> np.ndarray:
        """For each interval and margin, whether the sign changes."""
        return np.sign(self.margins[:-1]) * np.sign(self.margins[1:]) < 0

    def dips(self) -> np.ndarray:
        """For each inner point and margin, whether the margin turns back there and might reach zero close by."""
        before, here, after = (self.margins[start:][: len(self.t) - 2] for start in range(3))
        turns = (before / here > 1) & (after / here > 1)
        return turns & (np.maximum(before / here, after / here) > 1.5) & np.isfinite(before / here + after / here)

    def roots(self, columns: np.ndarray) -> list[float]:
        """Where these margins are zero, in order; those nearest to 1 in size, if there are many."""
        for _ in range(ROUNDS):
            estimates, low, high = self._estimates(columns)
            unsettled = high - low > CLOSE * abs(estimates)
            dips = np.flatnonzero(self.dips()[:, columns].any(axis=1))
            dips = dips[self.t[dips + 2] - self.t[dips] > 1e-4 * np.maximum(abs(self.t[dips + 1]), 1e-3)][:ROOTS]
            halves = (self.t[:-1] + self.t[1:]) / 2
            close = np.outer(estimates[unsettled], [1 - CLOSE / 3, 1, 1 + CLOSE / 3]).ravel()
            new = np.setdiff1d(np.r_[close, (low + high)[unsettled] / 2, halves[dips], halves[dips + 1]], self.t)
            if not new.size:
                break
            # Batches of a few sizes share their graphs.
            padded = np.resize(new, -(-new.size // 16) * 16 if self.evaluate.batched else new.size)
            order = np.argsort(np.r_[self.t, new])
            self.t = np.r_[self.t, new][order]
            self.margins = np.concatenate([self.margins, self._at(padded)[: new.size]])[order]
        return self._estimates(columns)[0].tolist()

    def _estimates(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each root by the secant method, and the interval that holds it."""
        margins = self.margins[:, columns]
        rows, which = np.nonzero(self.crossings()[:, columns])
        low, high, first, last = self.t[rows], self.t[rows + 1], margins[rows, which], margins[rows + 1, which]
        secant = low + (high - low) * np.nan_to_num(first / (first - last), nan=0.5)
        zero = margins == 0
        exact = self.t[1:-1][(zero[1:-1] & ~(zero[:-2] | zero[2:])).any(axis=1)]
        estimates = np.r_[exact, rounded(secant, 13)]
        kept = np.unique(rounded(estimates, 6), return_index=True)[1]
        kept = kept[np.sort(np.argsort(abs(np.log(abs(estimates[kept]) + 1e-3)))[:ROOTS])]
        return estimates[kept], np.r_[exact, low][kept], np.r_[exact, high][kept]
