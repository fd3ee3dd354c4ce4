"""`check_stability`: a search for inputs at which low precision gives NaN or garbage, and double precision does not."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from autodiff.testing import markup
from autodiff.testing.arguments import Call, case_of, name_of, without_torch
from autodiff.testing.checks import require_repeatable
from autodiff.testing.diagnosis import literal
from autodiff.testing.instability import first_wrong_op, lost_digits
from autodiff.testing.meter import Meter
from autodiff.testing.op_inputs import parsed_domain
from autodiff.testing.packing import Arrays, floats, inexact, limits, weights, widened, widths
from autodiff.testing.report import Inconclusive, Report, Unstable
from autodiff.testing.search import isolated
from autodiff.testing.subject import Subject
from autodiff.testing.values import REGIMES, values, within
from tape.ir.schema import Bounds
from tape.ir.types import HALVES, KINDS, as_dtype, complex64, float32

# Powers of ten by which inputs are scaled or shifted. Training soon meets the first kind, and seldom the second.
MODERATE = [0, 0.5, -0.5, 1, -1, 1.25, 1.5, -1.5, 1.75, 2, -2, 2.25, 2.5, -2.5, 3, -3, 3.5, -3.5, 4, -4, 5, -5, -6, -7]
EXTREME = [6, -8, 8, -10, 10, -13, 13, 16, -16, 18, 20, -20, 22, -23, 25, -26, 30, -30]
WORK = 600_000  # in ops of about 5 µs
PERTURBATIONS = 6
MARGIN = 16  # an error must be this many times what rounding the inputs explains


class _Finding(NamedTuple):
    subject: Subject
    part: str  # "value" or "gradient"
    position: int  # among the float results, or the float inputs
    actual: np.ndarray
    expected: np.ndarray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.actual).all())

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        """NaN and infinity matter most, a wrong value explains a wrong gradient, and a gross error shows best."""
        return self.is_finite, self.part == "gradient", _size(self.actual - self.expected) < _size(self.expected) / 2


class _Run(NamedTuple):
    value: list[np.ndarray]
    gradient: list[np.ndarray]


def _gradient_of(subject: Subject, outputs: Arrays) -> Subject:
    return subject.derivative(weights(sum(widths(outputs))), outputs)


def _run(subject: Subject) -> _Run:
    outputs = subject.run()
    gradient = _gradient_of(subject, outputs)
    return _Run(*[list(map(widened, floats(arrays))) for arrays in (outputs, gradient.run())])


def _size(x: np.ndarray) -> float:
    return float(np.max(abs(x), initial=0))


class _Judge:
    """Compares a run in low precision with one in double precision. Each array is judged by its largest element."""

    def __init__(self, example: Subject, ordinary: Subject, report: Report) -> None:
        self.report, self.rng = report, np.random.default_rng(report.seed)
        self.eps, self.tiny, largest = limits(*example.inputs)
        self.largest = min(largest**0.9, largest / 64)  # with room for the terms of a sum
        with Meter() as meter:
            runs = [_run(example.in_double())]
        self.work = 2 * meter.count + sum(widths(example.inputs)) * meter.count // 500 + 100
        self.op_limit = 50 * meter.count + 2000
        with suppress(Exception), Meter(self.op_limit):
            runs.append(_run(ordinary.in_double()))
        # A gradient that is lost in the rounding of its usual size, as that of a saturated softmax is, does no harm.
        self.usual = [
            max(_size(np.nan_to_num(g, posinf=0, neginf=0)) for g in each)
            for each in zip(*[run.gradient for run in runs], strict=True)
        ]

    def finding(self, subject: Subject) -> _Finding | None:
        wide = subject.at(list(map(widened, subject.inputs)))
        try:
            with Meter(self.op_limit):
                exact = _run(wide)
        except Exception:
            return None
        if not all(_size(y) <= self.largest for y in exact.value):
            return None
        try:
            with Meter(self.op_limit):
                rough = _run(subject)
        except Exception:  # such as a matrix that is singular in low precision
            return None
        self.report.cases += 1
        for part, expected, actual in zip(_Run._fields, exact, rough, strict=True):
            if not all(_size(x) <= self.largest for x in expected):
                break
            for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
                floor = self.tiny
                if part == "gradient":
                    floor = max(floor, MARGIN * self.eps * self.usual[index])
                error = _size(np.nan_to_num(a - b, nan=np.inf, posinf=np.inf, neginf=np.inf))
                if error > floor and lost_digits(a, b, self.eps):
                    if self._is_well_conditioned(wide, part, index, b, error):
                        return _Finding(subject, part, index, a, b)
                    return None
            self.report.tally(part).add(1)
        return None

    def _is_well_conditioned(self, wide: Subject, part: str, index: int, expected: np.ndarray, error: float) -> bool:
        """Whether rounding the inputs would move the true answer by much less than the error, and than its size."""
        allowed = min(error / MARGIN, _size(expected) / 10 + self.tiny)
        if math.isinf(error) and part == "gradient":
            allowed = max(allowed, MARGIN * self.eps * self.usual[index])
        for _ in range(PERTURBATIONS):
            moved = [
                x * (1 + self.eps / 2 * self.rng.uniform(-1, 1, x.shape)) if inexact(x) else x for x in wide.inputs
            ]
            try:
                with Meter(self.op_limit):
                    other = getattr(_run(wide.at(list(map(np.asarray, moved)))), part)[index]
            except Exception:
                return False
            if not _size(other - expected) <= allowed:
                return False
        return True


class _Change(NamedTuple):
    """Some inputs become `shift + scale * x`, where `x` is the example, ordinary numbers, or their magnitudes."""

    inputs: Sequence[int]
    shift: float
    scale: float
    source: str

    def of(self, example: Arrays, ordinary: Arrays) -> list[np.ndarray]:
        changed = list(example)
        for index in self.inputs:
            x = widened(example[index]) if self.source == "example" else ordinary[index]
            changed[index] = np.asarray(
                self.shift + self.scale * (abs(x) + 0 * x if self.source == "magnitudes" else x)
            )
        return changed


def _changes(varied: Sequence[int], exponents: Sequence[float]) -> Iterator[_Change]:
    """Scalings and shifts of the inputs, all together and one by one, nearest first."""
    groups = [varied, *[[index] for index in varied[:6]] * (len(varied) > 1)]
    for size, group in product((10.0**exponent for exponent in exponents), groups):
        yield _Change(group, 0, size, "example")
        for signed in (size, -size):
            yield _Change(group, 0, signed, "magnitudes")
            if size < 1:  # close to 1, as a probability or a cosine may be
                yield _Change(group, 1, signed, "magnitudes")
            elif size <= 1e5:
                yield _Change(group, signed, 1, "ordinary")
    yield _Change(varied, 0, 0, "ordinary")


def _narrowed(arrays: Arrays, dtype: np.dtype) -> list[np.ndarray]:
    return [x.astype({"f": dtype, "c": complex64}.get(KINDS[x.dtype], x.dtype)) for x in arrays]


def _precision(arrays: Arrays, dtype: Any) -> np.dtype:
    if dtype is None:
        return next((x.dtype for x in arrays if x.dtype in HALVES), float32)
    if as_dtype(dtype) not in (float32, *HALVES):
        raise ValueError(f"dtype is the precision to try: float32, float16 or bfloat16, not {as_dtype(dtype)}")
    return as_dtype(dtype)


def check_stability(
    f: Callable[..., Any],
    *args: Any,
    dtype: Any = None,
    domain: Bounds | Sequence[Bounds] | None = None,
    seed: int = 0,
) -> Report:
    """Search near and far from `args` for inputs at which `f` or its gradient breaks down in low precision.

    It has broken down if it is not finite or has lost most of its digits, although the answer in float64 is in range,
    and rounding the inputs would change it little. The inputs keep their shapes, and Variables their values.

    Args:
        dtype: the precision to try. By default it is that of the arguments if they are in half precision, or float32.
        domain: open bounds `(low, high)` on the float arguments, with None for no bound; or one such pair for each.

    Raises:
        Unstable: it names the first op to go wrong, and a stable function to use if there is one.
        Inconclusive: `f` has no finite value at any of the inputs, or is not deterministic.
    """
    __tracebackhide__ = True
    if not callable(f):
        raise TypeError(f"check_stability takes a function and its arguments, not a {type(f).__name__}")
    report, call, rng = Report(name_of(f), seed), Call(f), np.random.default_rng(seed)
    with isolated():
        case = case_of(without_torch(args))
        with call.preserving(case):
            call.discover(case)
            given = call.subject(case)
            if not floats(given.inputs):
                raise TypeError(f"{report.name} has no float argument or Variable. Pass floats, such as 1.0.")
            require_repeatable(given, report.name)
            dtype = _precision(given.inputs, dtype)
            varied = [i for i, x in enumerate(case.arrays if floats(case.arrays) else given.inputs) if inexact(x)]
            bounds = dict(zip(varied, parsed_domain(domain or (None, None), len(varied)), strict=False))
            ordinary = [
                np.round(values(REGIMES[0], rng, x.shape, widened(x).dtype), 2) if index in varied else x
                for index, x in enumerate(given.inputs)
            ]
            example = given.at(_narrowed(given.inputs, dtype))
            try:
                _run(example.at(list(map(widened, example.inputs))))
            except Exception as error:
                error.add_note(
                    "check_stability runs the function and its gradient in float64 too, for the true answer."
                )
                raise
            _run(example)
            judge = _Judge(example, given.at(list(map(np.asarray, ordinary))), report)
            for exponents in (MODERATE, EXTREME):
                changes = list(_changes(varied, exponents))
                # A large model gets a selection of them.
                chosen = np.sort(rng.permutation(len(changes))[: max(24, WORK // 2 // judge.work)])
                variants = (_narrowed(changes[index].of(given.inputs, ordinary), dtype) for index in chosen)
                valid = (x for x in variants if all(_fits(x[index], bounds.get(index)) for index in varied))
                if found := _worst(judge, example, valid):
                    raise _unstable(
                        found, report.name, case.context.arguments(found.subject.inputs[: len(case.arrays)])
                    )
    if not report.cases:
        raise Inconclusive(f"{report.name} has no value in the range of {dtype} at any of the inputs that were tried")
    return report


def _fits(x: np.ndarray, bounds: Bounds | None) -> bool:
    return bool(within(x, bounds or (None, None), closed=False).all())


def _worst(judge: _Judge, example: Subject, variants: Iterator[Arrays]) -> _Finding | None:
    """The finding of the gravest kind, and of those the nearest."""
    worst = None
    for inputs in variants:
        found = judge.finding(example.at(inputs))
        if found and (worst is None or found.rank < worst.rank):
            worst = found
            if not any(worst.rank):
                break
    return worst


def _unstable(found: _Finding, name: str, arguments: tuple[Any, ...]) -> Unstable:
    subject, dtype = found.subject, min(floats(found.subject.inputs), key=lambda x: x.itemsize).dtype
    wide = subject.at(list(map(widened, subject.inputs)))
    rough, exact = [s if found.part == "value" else _gradient_of(s, s.run()) for s in (subject, wide)]
    op, lines = first_wrong_op(rough, exact, found.position)
    place = np.unravel_index(np.nan_to_num(abs(found.actual - found.expected), nan=np.inf).argmax(), found.actual.shape)
    what = "loses most of its digits" if found.is_finite else "is not finite"
    title = f"the {found.part} of {name} {what} in {dtype}"
    shown = ", ".join(map(literal, arguments or subject.inputs))
    facts = [
        f"inputs:     {shown if len(shown) < 400 else shown[:400] + ' ...'}",
        f"{dtype.name + ':':11} {found.actual[place]:.7g}" + f"  at {list(map(int, place))}" * bool(place),
        f"float64:    {found.expected[place]:.7g}",
    ]
    error = Unstable("\n".join([title, *lines, "", *facts]))
    error.op, error.inputs, error.part = op, arguments, found.part
    error.expected, error.actual = found.expected, found.actual
    error._html = markup.card(False, title, *map(markup.paragraph, lines), markup.code("\n".join(facts)))
    return error
