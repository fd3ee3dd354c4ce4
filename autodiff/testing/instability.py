"""Where a run in low precision first goes wrong, and the stable function to use there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from autodiff.testing.foreign import FOREIGN, op_by_op
from autodiff.testing.packing import floats, inexact, limits, widened
from autodiff.testing.subject import Subject
from tape.errors import user_line
from tape.ir.schema import Signature
from tape.ops.foreign import FROM_JAX
from tape.recorder.interceptors import Inspector
from tape.recorder.log import thread
from tape.recorder.record import intercepting
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

# A formula is an op's name followed by formulas for its first operands, or a number, or None for anything.
Formula = Any
_EXP: Formula = ("Exp",)
_ONE_PLUS_EXP: Formula = ("Add", 1, _EXP)
_LOGISTIC = [("Sigmoid",), ("Div", 1, _ONE_PLUS_EXP), ("Div", _EXP, _ONE_PLUS_EXP)]
_SOFTMAX = ("Div", _EXP, ("Sum", _EXP))

# The first entry that fits is used, so a formula comes before its parts.
STABLE: list[tuple[str, list[Formula]]] = [
    ("ad.nn.log_sigmoid(x)", [("Log", formula) for formula in _LOGISTIC]),
    ("ad.nn.log_sigmoid(-x)", [("Log", ("Sub", 1, formula)) for formula in _LOGISTIC]),
    ("ad.nn.log_softmax(x)", [("Log", ("Softmax",)), ("Log", _SOFTMAX)]),
    ("ad.nn.softplus(x), or ad.logaddexp(0, x)", [("Log", _ONE_PLUS_EXP), ("Log1p", _EXP)]),
    ("ad.logaddexp(x, y)", [("Log", ("Add", _EXP, _EXP))]),
    ("ad.special.logsumexp(x)", [("Log", ("Sum", _EXP)), ("Log", ("Mean", _EXP))]),
    ("ad.nn.softmax(x)", [_SOFTMAX]),
    ("ad.nn.sigmoid(x)", _LOGISTIC[1:]),
    ("ad.tanh(x)", [("Div", ("Sub", _EXP, None), ("Add", _EXP, None)), ("Div", ("Sinh",), ("Cosh",))]),
    ("ad.hypot(x, y)", [("Sqrt", ("Add", ("Square",), ("Square",)))]),
    ("ad.linalg.norm(x)", [("Sqrt", ("Sum", ("Square",)))]),
    ("ad.var(x), which subtracts the mean first", [("Sub", ("Mean", ("Square",)), ("Square", ("Mean",)))]),
    ("2 * ad.sin(x / 2) ** 2", [("Sub", 1, ("Cos",))]),
    ("ad.expm1(x)", [("Sub", _EXP, 1), ("Sub", 1, _EXP)]),
    ("ad.log1p(x)", [("Log", ("Add", 1, None)), ("Log", ("Sub", 1, None))]),
    ("ad.special.erfc(x)", [("Sub", 1, ("Erf",)), ("Add", 1, ("Erf",))]),
    ("ad.special.log_ndtr(x)", [("Log", ("Ndtr",))]),
    ("ad.special.gammaln(x)", [("Log", ("Gamma",))]),
    ("ad.linalg.slogdet(a)", [("Log", ("MatrixDeterminant",))]),
    ("ad.sum(ad.log(x))", [("Log", ("Prod",))]),
]
_TRANSPARENT = {"BroadcastTo", "Cast", "CustomGradient", "Gather", "Identity", "Reshape", "Slice", "Transpose"}


def lost_digits(actual: np.ndarray, expected: np.ndarray, eps: float) -> bool:
    """Whether two thirds of the digits of the largest element are wrong, in some element."""
    return not np.max(abs(actual - expected), initial=0) <= eps ** (1 / 3) * np.max(abs(expected), initial=0)


@dataclass(eq=False)
class _Step:
    """One result of an op, or a value from outside the run, which has no name."""

    tensor: Tensor
    name: str = ""
    line: str = ""
    operands: list["_Step"] = field(default_factory=list)
    exact: np.ndarray | None = None  # the same result in the double-precision run

    def fault(self) -> str:
        if self.exact is None or not inexact(self.tensor) or not np.isfinite(self.exact).any():
            return ""
        known, (eps, tiny, largest) = np.isfinite(self.exact), limits(self.tensor)
        actual, exact = widened(self.tensor._array())[known], self.exact[known]
        if not (finite := np.isfinite(actual)).all():
            return "overflows" if (abs(exact[~finite]) > largest).any() else "is not finite"
        if ((abs(exact) < tiny) & (abs(actual - exact) > eps * abs(exact))).any():
            return "underflows"
        return "loses its digits to cancellation" if lost_digits(actual, exact, eps) else ""

    def fits(self, formula: Formula) -> list["_Step"] | None:
        """The steps that make up the formula, if this is its result."""
        if formula is None:
            return []
        if self.name in _TRANSPARENT:
            return self.operands[0].fits(formula)
        if not isinstance(formula, tuple):
            return [] if not self.operands and (self.tensor._array() == formula).all() else None
        if self.name != formula[0] and not (formula[0] == "Square" and self._is_square()):
            return None
        for operands in (self.operands, self.operands[::-1])[: 1 + (self.name == "Add")]:
            parts = [operand.fits(part) for operand, part in zip(operands, formula[1:], strict=False)]
            if None not in parts:
                return [self, *[step for part in parts for step in part or ()]]
        return None

    def _is_square(self) -> bool:
        return self.name == "IntegerPow" or (self.name == "Mul" and self.operands[0] is self.operands[1])


class _Recorder(Inspector):
    """An interceptor that keeps every op's results. For an inspector, loops and maps run as plain Python."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.by_value: dict[Value, _Step] = {}
        self.log = thread.log

    def __call__(self, signature: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        if signature.schema is FROM_JAX and (inner := op_by_op(signature, inputs, intercepting(self))):
            return inner
        result = record(signature, inputs)
        if thread.log is self.log:
            foreign = signature.schema in FOREIGN
            name, operands = signature.attrs["function"].name if foreign else signature.schema.name, self.of(inputs)
            for x in result if signature.items is not None else [result]:
                self.steps.append(step := _Step(Tensor(x._value), name, user_line(), operands))
                self.by_value[x._value] = step
        return result

    def result(self, x: Any) -> None:
        pass

    def of(self, tensors: Sequence[Tensor]) -> list[_Step]:
        return [self.by_value.setdefault(x._value, _Step(Tensor(x._value))) for x in tensors]


def _recorded(subject: Subject) -> tuple[list[_Step], list[_Step]]:
    """The steps of a run, and its float results."""
    with intercepting(recorder := _Recorder()):
        results = subject.function(*subject.tensors())
    return recorder.steps, recorder.of(floats(results))


def _pairs(rough: Sequence[_Step], exact: Sequence[_Step]) -> Iterator[tuple[_Step, _Step]]:
    """The same steps of two runs, which may differ by casts or by branches."""
    first, second = ([(step.name, step.line, step.tensor.shape) for step in steps] for steps in (rough, exact))
    blocks = [(0, 0, len(first))] if first == second else SequenceMatcher(None, first, second).get_matching_blocks()
    for i, j, size in blocks:
        yield from zip(rough[i : i + size], exact[j : j + size], strict=True)


def first_wrong_op(rough: Subject, exact: Subject, index: int) -> tuple[str | None, list[str]]:
    """The op that spoils a float result, and what to say of it. The walk goes back while an operand is wrong too."""
    steps, results = _recorded(rough)
    for step, twin in _pairs(steps, _recorded(exact)[0]):
        step.exact = widened(twin.tensor._array())
    path = [results[index]]
    while True:
        operands = [x for x in path[-1].operands if x.fault() or (x.exact is None and x.name in _TRANSPARENT)]
        if not operands:
            break
        path.append(min(operands, key=lambda x: bool(np.isfinite(widened(x.tensor._array())).all())))
    culprit = next((step for step in reversed(path) if step.fault()), None)
    if culprit is None:
        return None, []
    lines = [f"The first op to go wrong is {culprit.name}, which {culprit.fault()}, at {culprit.line}."]
    suspects = [culprit, *culprit.operands]
    for stable, formulas in STABLE:
        if any(part in suspects for step in steps for formula in formulas for part in step.fits(formula) or ()):
            return culprit.name, [*lines, f"Use {stable}."]
    return culprit.name, lines
