"""Unknown dimensions: sizes that are formulas of symbols. `ad.trace` and families of signatures use them.

A size is a polynomial whose factors are symbols, quotients `a // b` and positive parts `max(a, 0)`. Two sizes are
equal if their polynomials are, so an unknown size is never 1 and never broadcasts. Where the library asks `a < b`
and the formulas cannot tell, it gets the answer for large sizes, and the graph will refuse sizes that give the other.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tape import hooks
from tape.errors import TraceError, user_line
from tape.packages import OUR_FOLDERS

MAX_TERMS, MAX_TEXT = 64, 1000  # of a formula
LARGE = 1 << 40


class _Tracing(threading.local):
    active = False
    unequal: tuple[Size, Any] | None = None  # the last two sizes that differed: the likely cause of an error


tracing = _Tracing()


@contextmanager
def unknown_sizes() -> Iterator[None]:
    """The block in which unknown sizes may be used."""
    outer, tracing.active, tracing.unequal = tracing.active, True, None
    try:
        yield
    finally:
        tracing.active = outer


class Symbol:
    """One unknown dimension, and what its trace has assumed. Traces never share one, so no cache hides that.

    A family's symbols have `examples`, their values in its first members. Comparisons then go as they would for those.
    """

    def __init__(self, name: str, least: int = 0, examples: tuple[int, ...] = ()) -> None:
        self.name, self.least, self.examples = name, least, examples
        self.requirements: dict[Size, None] = {}  # other formulas that must not be negative

    @property
    def size(self) -> Size:
        return Size({(self,): 1})

    def __repr__(self) -> str:
        return self.name


class Quotient(NamedTuple):
    dividend: Any
    divisor: Any

    def __repr__(self) -> str:
        return "({}//{})".format(*[text if text.isalnum() else f"({text})" for text in map(str, self)])


class PositivePart(NamedTuple):
    size: Size

    def __repr__(self) -> str:
        return f"max({self.size}, 0)"


Terms = dict[tuple[Any, ...], int]  # from the factors of each product to its coefficient


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else {(): int(size)} if size else {}


def _size(terms: Terms) -> Any:
    terms = {factors: count for factors, count in terms.items() if count}
    if len(terms) > MAX_TERMS:
        raise ValueError(f"the formula of a size has more than {MAX_TERMS} terms")
    return Size(terms) if any(terms) else terms.get((), 0)


def _symbols_in(factor: Any) -> list[Symbol]:
    return [factor] if type(factor) is Symbol else [s for part in factor for s in getattr(part, "symbols", ())]


def _text(terms: Terms) -> str:
    words = []
    for factors, count in terms.items():
        product = factors if factors and abs(count) == 1 else (abs(count), *factors)
        words += ["-" if count < 0 else "+", "*".join(map(str, product))]
    return words[0].strip("+") + " ".join(words[1:])


def _add(a: Any, b: Any) -> Any:
    terms = dict(_terms(a))
    for factors, count in _terms(b).items():
        terms[factors] = terms.get(factors, 0) + count
    return _size(terms)


def _multiply(a: Any, b: Any) -> Any:
    terms: Terms = {}
    for left, first in _terms(a).items():
        for right, second in _terms(b).items():
            factors = tuple(sorted(left + right, key=str))
            terms[factors] = terms.get(factors, 0) + first * second
    return _size(terms)


def _divide(a: Any, b: Any) -> Any:
    if type(b) is not Size:
        if b < 0:
            return _divide(-a, -b)
        whole = _size({factors: count // b for factors, count in _terms(a).items() if count % b == 0 or not factors})
        rest = a - whole * b
        return whole + (Size({(Quotient(rest, b),): 1}) if type(rest) is Size else 0)
    leading, scale = next(iter(b.terms.items()))
    guess: Terms = {}
    for factors, count in _terms(a).items():
        if count % scale == 0 and all(factors.count(factor) >= leading.count(factor) for factor in leading):
            others = list(factors)
            for factor in leading:
                others.remove(factor)
            guess[tuple(others)] = count // scale
    for quotient in (_size(guess), 0, -1):
        rest = a - quotient * b
        if not _terms(rest) or (bounds(rest)[0] >= 0 and bounds(b - rest)[0] > 0):
            return quotient
    return Size({(Quotient(a, b),): 1})


def _operator(exact: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any], flip: bool = False) -> Any:
    """With an integer the result is a size, and with anything else a tensor."""

    def method(self: Size, other: Any) -> Any:
        if exact is None or not isinstance(other, Size | int | np.integer):
            return plain(other, hooks.convert(self)) if flip else plain(hooks.convert(self), other)
        other = other if type(other) is Size else int(other)
        return exact(other, self) if flip else exact(self, other)

    return method


def _both(exact: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(exact, plain), _operator(exact, plain, flip=True)


def _comparison(margin: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | int | np.integer):
            return plain(hooks.convert(self), other)
        return _is_not_negative(margin(self, other), _called_by_user())

    return method


class Size:
    """A size that is not known yet. Arithmetic with integers gives sizes, and with floats, tensors."""

    __slots__ = ("_hash", "symbol", "symbols", "terms", "text")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), str(term[0]))))
        self.symbols = dict.fromkeys(s for factors in self.terms for factor in factors for s in _symbols_in(factor))
        self.symbol = next((s for s in self.symbols if self.terms == {(s,): 1}), None)  # if it is just that
        self.text = _text(self.terms)
        if len(self.text) > MAX_TEXT:
            raise ValueError(f"the formula of a size is limited to {MAX_TEXT} characters")
        self._hash = hash((self.text, *self.symbols))

    __add__, __radd__ = _both(_add, operator.add)
    __sub__, __rsub__ = _both(lambda a, b: _add(a, -b), operator.sub)
    __mul__, __rmul__ = _both(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _both(_divide, operator.floordiv)
    __mod__, __rmod__ = _both(lambda a, b: a - b * _divide(a, b), operator.mod)
    __truediv__, __rtruediv__ = _both(None, operator.truediv)
    __rpow__ = _operator(None, operator.pow, flip=True)
    __ge__ = _comparison(lambda a, b: a - b, operator.ge)
    __gt__ = _comparison(lambda a, b: a - b - 1, operator.gt)
    __le__ = _comparison(lambda a, b: b - a, operator.le)
    __lt__ = _comparison(lambda a, b: b - a - 1, operator.lt)

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __pow__(self, power: Any) -> Any:
        return math.prod([self] * power) if type(power) is int and 0 <= power <= 8 else hooks.convert(self) ** power

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and all(isinstance(x, Size | int | np.integer) for x in inputs):
            exact = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}.get(ufunc.__name__)
            if exact is not None:
                return exact(*[x if type(x) is Size else int(x) for x in inputs])
        return getattr(ufunc, method)(*[hooks.convert(x) if type(x) is Size else x for x in inputs], **options)

    def _equals(self, other: Any, by_user: bool) -> bool:
        if not isinstance(other, Size | int | np.integer):
            return False
        if type(other) is Size and self.terms == other.terms:
            return True
        tracing.unequal = self, other
        if by_user:  # a branch of the user's must not depend on a guess
            gap = self - other
            return _is_not_negative(gap, True) and _is_not_negative(-gap, True)
        examples = _examples(self)
        return (
            bool(examples)
            and examples == _examples(other, len(examples))
            and require(self - other)
            and require(other - self)
        )

    def __eq__(self, other: object) -> bool:
        return self._equals(other, _called_by_user())

    def __ne__(self, other: object) -> bool:
        return not self._equals(other, _called_by_user())

    def __bool__(self) -> bool:
        return not self._equals(0, _called_by_user())

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> int:
        if not tracing.active:
            raise TraceError(f"{user_line()} uses the unknown size {self}, which exists only inside its ad.trace")
        raise TraceError(
            f"{user_line()} needs the unknown size {self} as a Python number. Use x.shape[0] in place of len(x), "
            "ad.scan in place of a loop, and ad.sqrt in place of math.sqrt; or give the size in the TensorSpec."
        )

    def __float__(self) -> float:
        return self.__index__()

    def __repr__(self) -> str:
        return self.text


def _examples(size: Any, count: int = 0) -> tuple[int, ...]:
    """A size's values in the first members of its family, if it has one."""
    if type(size) is not Size:
        return (size,) * count
    if size.symbol is not None:
        return size.symbol.examples
    members = zip(*[symbol.examples for symbol in size.symbols], strict=False)
    return tuple([evaluate(size, dict(zip(size.symbols, values, strict=True))) for values in members])


def _called_by_user() -> bool:
    return tracing.active and not sys._getframe(2).f_code.co_filename.startswith(OUR_FOLDERS)


def as_size(size: Any) -> Any:
    """An integer, or inside `ad.trace` perhaps an unknown size."""
    return size if type(size) is Size and tracing.active else operator.index(size)


def holds_unknown(value: Any) -> bool:
    """Whether this is an unknown size, or a nest of tuples with one."""
    return type(value) is Size or (type(value) is tuple and any(map(holds_unknown, value)))


def larger(a: Any, b: Any) -> Any:
    """`max(a, b)`, which assumes nothing about unknown sizes."""
    gap = a - b
    low, high = bounds(gap)
    if low >= 0 or high <= 0:
        return a if low >= 0 else b
    return b + Size({(PositivePart(gap),): 1}) if next(iter(gap.terms.values())) > 0 else larger(b, a)


def smaller(a: Any, b: Any) -> Any:
    """`min(a, b)`, which assumes nothing about unknown sizes."""
    return a + b - larger(a, b)


def bounds(size: Any, floor: int = 0) -> tuple[float, float]:
    """Numbers between which a size lies, if every symbol is at least `floor`."""
    low = _lowest(size, floor)
    grows = type(size) is Size and min(size.terms.values()) > 0  # the usual case, and no limit is a valid one
    return low, math.inf if grows else -_lowest(-size, floor)


def _lowest(size: Any, floor: int) -> float:
    return _lowest_given(size, floor, *[s.least for s in size.symbols]) if type(size) is Size else size


@functools.lru_cache(4096)
def _lowest_given(size: Size, floor: int, *leasts: int) -> float:
    low: float = 0
    for factors, count in size.terms.items():
        lows = [_lowest_factor(factor, floor) for factor in factors]
        low += count * math.prod(lows) if not factors or min(count, *lows) >= 0 else -math.inf
    # That misses what cancels, as in n - n//2, so also try a straight line in place of one factor.
    for factors, count in size.terms.items():
        if len(factors) == 1 and type(factor := factors[0]) is not Symbol:
            rest, inner = size - Size({factors: count}), factor[0]
            if type(factor) is Quotient and type(step := factor.divisor) is int:
                scaled = _lowest(rest * step + count * (inner - (step - 1) * (count > 0)), floor)
                return low if scaled == -math.inf else max(low, -(-scaled // step))
            if type(factor) is PositivePart and (shift := 0 if count > 0 else _lowest(inner, floor)) > -math.inf:
                return max(low, _lowest(rest + count * (inner - min(int(shift), 0)), floor))
    return low


def _lowest_factor(factor: Any, floor: int) -> float:
    if type(factor) is Symbol:
        return max(factor.least, floor)
    low = _lowest(factor[0], floor)
    if type(factor) is PositivePart:
        return max(low, 0)
    return 0 if min(low, _lowest(factor.divisor, floor)) >= 0 else -math.inf


def evaluate(size: Any, values: Mapping[Symbol, Any], maximum: Callable[[Any, Any], Any] = larger) -> Any:
    """A size with values for some of its symbols. They may be integers, other sizes or another library's."""
    if type(size) is not Size:
        return size

    def value(factor: Any) -> Any:
        if type(factor) is Symbol:
            return values[factor] if factor in values else factor.size  # noqa: SIM401
        parts = [evaluate(part, values, maximum) for part in factor]
        if type(factor) is PositivePart:
            return maximum(parts[0], 0)
        return 0 if type(parts[1]) is int and parts[1] == 0 else parts[0] // parts[1]

    return sum(count * math.prod(map(value, factors)) for factors, count in size.terms.items())


def require(size: Any) -> bool:
    """Note that the graph holds only if `size` is not negative. False if it surely is."""
    low, high = bounds(size)
    if low < 0 <= high:
        symbol = next(iter(size.symbols))
        slope = size.terms.get((symbol,), 0)
        if slope > 0 and type(rest := size - slope * symbol.size) is int:
            symbol.least = -(rest // slope)
        else:
            symbol.requirements[size] = None
    return high >= 0


def _is_not_negative(size: Any, by_user: bool) -> bool:
    low, high = bounds(size, floor=1 if by_user else 0)  # a user's test may assume that nothing is empty
    if low >= 0 or high < 0:
        answers = {low >= 0}
    elif by_user:
        answers = set()
    elif examples := _examples(size):
        answers = {value >= 0 for value in examples}
    else:
        samples = [{s: LARGE ** (1 + (s is top)) + k for s in size.symbols} for top in size.symbols for k in (0, 1)]
        answers = {evaluate(size, sample) >= 0 for sample in samples}
    if len(answers) != 1:
        raise TraceError(
            f"{user_line()} compares unknown sizes: whether {size} >= 0 depends on the input. Use ad.where or "
            "ad.cond on ad.asarray(x.shape[0]), or give the size in the TensorSpec."
        )
    answer = answers.pop()
    require(size if answer else -size - 1)
    return answer


def slice_range(item: slice, size: Any) -> tuple[Any, Any, int]:
    """The start, length and step of a slice, where the axis or the slice's ends may be unknown."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    start, stop = (None if end is None else as_size(end) for end in (item.start, item.stop))
    if step < 0:  # the same slice of the reversed axis
        first, last = (None if end is None else -1 - end for end in (start, stop))
        start, length, _ = slice_range(slice(first, last, -step), size)
        return size - 1 - start, length, step
    if step == 1 and (start, stop) in ((None, 1), (0, 1), (-1, None)):
        require(size - 1)  # x[:1] and x[-1:] are meant to broadcast, so their length must be exactly one
    start = 0 if start is None else start if start >= 0 else larger(size + start, 0)
    stop = size if stop is None else smaller(stop, size) if stop >= 0 else size + stop
    return start, (larger(stop - start, 0) + step - 1) // step, step
