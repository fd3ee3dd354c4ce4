"""Valid inputs for an op, from what its schema says, or else by trying."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations, count, islice, product
from typing import Any, TypeVar

import numpy as np

from autodiff.extend.define_op import DEFINITIONS
from autodiff.testing.packing import inexact
from autodiff.testing.spaces import Case, Family, Growth, Shapes, Slot, Space, weight
from autodiff.testing.subject import Subject
from autodiff.testing.values import REGIMES, Regime, Rng, values, within
from gradients.registry import RULES, is_built_in
from tape.ir.schema import Bounds, Draw, Schema
from tape.ir.types import Shape, as_dtype, as_shape, int64
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

T = TypeVar("T")


def op_subject(schema: Schema, case: Case) -> Subject:
    """One op, with the case's context as its attrs."""

    def function(*inputs: Tensor) -> Sequence[Tensor]:
        if schema.user_defined:  # its own function fills in the defaults of its attrs
            result = DEFINITIONS[schema.name](*inputs, **{k: v for k, v in case.context.items() if k != "line"})
        else:
            result = apply(schema, *inputs, **case.context)
        return result if isinstance(result, tuple) else [result]

    return Subject(function, case.arrays)


class _Draw:
    """The choices that a schema's `sample` asks for. `long` fixes some sizes, by the order in which they are drawn."""

    def __init__(self, regime: Regime, rng: Rng, dtype: np.dtype, sizes: Sequence[int], long: dict[int, int]) -> None:
        self.regime, self.rng, self.dtype, self.sizes, self.long = regime, rng, dtype, sizes, long
        self.drawn = count()

    def size(self, minimum: int = 0) -> int:
        return self.long.get(next(self.drawn)) or max(minimum, self.choice(self.sizes))

    def shape(self, min_rank: int = 0, min_size: int = 0) -> Shape:
        rank = self.choice([1, 1, 2] if min(self.sizes) > 1 else [0, 1, 2, 3])
        return tuple(self.size(min_size) for _ in range(max(min_rank, rank)))

    def choice(self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def array(self, *shape: int, low: float | None = None, high: float | None = None) -> np.ndarray:
        return values(self.regime, self.rng, shape, self.dtype, (low, high))

    def indices(self, size: int, *shape: int) -> np.ndarray:
        return np.asarray(self.rng.integers(size, size=shape))


class _Samples:
    """Inputs from a schema's `sample`. It may build in conditions, so failures shrink only by drawing again."""

    def __init__(self, schema: Schema, dtype: np.dtype, attrs: dict[str, Any], domain: Sequence[Bounds]) -> None:
        self.schema, self.dtype, self.attrs, self.domain = schema, dtype, attrs, domain

    def _sample(
        self, regime: Regime, rng: Rng, sizes: Sequence[int], long: dict[int, int] | None = None
    ) -> Case | None:
        inputs, attrs = (self.schema.sample or _sample_reduction)(_Draw(regime, rng, self.dtype, sizes, long or {}))
        arrays = [np.asarray(x) for x in inputs]
        for index, (x, bounds) in enumerate(zip(arrays, self.domain, strict=False)):
            if inexact(x) and not (inside := within(x, bounds, closed=False)).all():
                arrays[index] = np.where(inside, x, values(regime, rng, x.shape, x.dtype, bounds))
        return Case(arrays, attrs | self.attrs)

    def draw(self, regime: Regime, rng: Rng, index: int) -> Case | None:
        if index < len(REGIMES):
            return self._sample(regime, rng, [2, 3])
        return self._sample(REGIMES[index % 2], rng, [0, 1, 1, 2, 2, 3, 4])

    def simpler(self, case: Case) -> Iterator[Case]:
        rng, now = np.random.default_rng(0), weight([x.shape for x in case.arrays])
        for sizes, regime in product([[1], [1, 2], [2]], REGIMES[::2]):
            drawn = self._sample(regime, rng, sizes)
            if drawn and weight([x.shape for x in drawn.arrays]) < now:
                yield drawn

    def admits(self, case: Case) -> bool:
        return False

    def growths(self, rng: Rng) -> list[Growth]:
        def case(which: int, size: int, regime: Regime, typical: bool) -> Case | None:
            return self._sample(regime, rng, [2, 3], {which: size})

        return [partial(case, which) for which in range(3)]


def _sample_reduction(draw: Draw) -> tuple[list[np.ndarray], dict[str, Any]]:
    shape = draw.shape(1)
    subsets = [axes for rank in range(1, len(shape) + 1) for axes in combinations(range(len(shape)), rank)]
    return [draw.array(*shape)], {"axes": draw.choice(subsets)}


def _broadcasting(arity: int) -> list[Shapes]:
    same = [(shape,) * arity for shape in [(6,), (2, 3), (1,), (2,), (), (0,), (2, 0)]]
    pairs = [((2, 3), (3,)), ((3,), ()), ((2, 1), (1, 3)), ((1,), (2, 2)), ((0, 2), (2,))]
    return same + [
        tuple(big if i == at else small for i in range(arity)) for at in range(arity) for big, small in pairs
    ]


def _guesses(arity: int) -> Iterator[list[Shapes]]:
    """Groups of shapes for an op that says nothing of them, the likeliest first."""
    usual: list[Shape] = [(3,), (2, 3), (3, 2), (3, 3), (2,), (2, 2), (4,), (1,)]
    alike = [(shape,) * arity for shape in [*usual, (6,), (1, 1), (0,)]]
    yield alike + list(islice(product(usual[:5], repeat=arity), 125))
    yield list(islice(product([*usual, ()], repeat=arity), 800))
    rare: list[Shape] = [(2, 3, 4), (2, 3, 3), (2, 2, 2), (2, 4, 4, 2), (8,), (4, 4), (5,), (16,)]
    yield [(shape,) * arity for shape in rare] + list(islice(product([*rare, *usual], repeat=arity), 300))


def _family(
    schema: Schema,
    dtype: np.dtype,
    attrs: dict[str, Any],
    domain: Sequence[Bounds],
    shapes: Shapes | None,
    accepts: Callable[[Case], bool],
    rng: Rng,
) -> Family:
    """Inputs for an op with no `sample`. All are floats unless the op refuses that, and then some are integers."""
    arity = len(shapes) if shapes else schema.arity or 2
    bounds = [*domain, *[(None, None)] * arity]
    guesses = [[shapes]] if shapes else [_broadcasting(arity)] if schema.kind == "elementwise" else _guesses(arity)
    integers = sorted(product([False, True], repeat=min(arity, 4)), key=sum)
    for candidates, flags in product(guesses, integers):
        slots = [
            Slot((), int64, example=np.array([0, 1, 1, 0, 0])) if flag else Slot((), dtype, bounds[index], closed=False)
            for index, flag in enumerate([*flags, *[False] * (arity - 4)])
        ]
        found = Family(slots, attrs, accepts, rng, candidates)
        if found.shapes:
            break
    return found


def parsed_domain(domain: Any, arity: int) -> Sequence[Bounds]:
    each = isinstance(domain, Sequence) and all(isinstance(entry, Sequence) for entry in domain)
    bounds = list(domain) if each else [domain] * arity
    for pair in bounds:
        if not isinstance(pair, Sequence) or len(pair) != 2 or (None not in pair and pair[0] >= pair[1]):
            raise ValueError(f"domain is (low, high), with None for no bound, or one such pair per input; got {domain}")
    return [tuple(None if bound is None or np.isinf(bound) else bound for bound in pair) for pair in bounds]  # type: ignore[misc]


def op_spaces(
    schema: Schema,
    accepts: Callable[[Case], bool],
    attrs: dict[str, Any] | None = None,
    domain: Any = None,
    shapes: Sequence[Any] | None = None,
    dtypes: Sequence[Any] | None = None,
    seed: int = 0,
) -> Iterator[Space]:
    """The inputs on which `check_op` tries an op, for each dtype."""
    if dtypes is None:
        # A user who writes a rule for real numbers has not promised anything about complex ones.
        complex_too = schema.complex and schema.name in RULES and is_built_in(RULES[schema.name])
        dtypes = ["float64", "float32", *["complex128"] * complex_too]
    given = None if domain is None else parsed_domain(domain, schema.arity or 8)
    attrs, rng = dict(attrs or {}), np.random.default_rng(seed)
    for dtype in map(as_dtype, dtypes):
        if shapes is None and (schema.sample is not None or schema.kind == "reduction"):
            yield _Samples(schema, dtype, attrs, given or ())
        else:
            fixed = None if shapes is None else tuple(map(as_shape, shapes))
            yield _family(schema, dtype, attrs, given or schema.domain, fixed, accepts, rng)
