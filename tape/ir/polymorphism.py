"""Shape polymorphism: doing some work once, with symbols for the sizes, for a family of things with one outline.

The symbols are learnt from the first few members. A size that was the same in all of them stays a number, and sizes
that were always equal share a symbol. Each later member is checked against that, and against whatever else the work
assumed by comparing sizes.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, Generic, TypeVar

from tape.ir.outlines import Sizes
from tape.ir.symbolic_sizes import Size, Symbol, evaluate, holds_unknown, unknown_sizes
from tape.ir.types import Type, type_of

T = TypeVar("T")
Values = Sequence[int]  # one for each symbol

MAX_ATTEMPTS = 6  # to generalise one family. Each is made for a member that the last did not suit.


@lru_cache(512)
def _code(text: str) -> CodeType:
    return compile(text, __file__, "eval")


class Symbols:
    """The symbols that some examples call for.

    Attributes:
        sizes: a member's sizes, with symbols for those that vary.
    """

    def __init__(self, examples: Sequence[Sizes]) -> None:
        columns = list(zip(*examples, strict=True))
        self._places = {column: place for place, column in enumerate(columns) if len(set(column)) > 1}
        self._symbols = [Symbol(f"n{index}", 2, column) for index, column in enumerate(self._places)]
        symbolic = {symbol.examples: symbol.size for symbol in self._symbols}
        self.sizes = tuple([symbolic.get(column, column[0]) for column in columns])
        self._example = dict(zip(self._symbols, max(zip(*self._places, strict=True), key=sum), strict=True))

    def at_example(self, value: Any) -> Any:
        """A size, a type, or a tuple or dict of them, for the largest example: one by which to choose kernels."""
        if type(value) is tuple:
            return tuple(map(self.at_example, value))
        if type(value) is dict:
            return dict(zip(value, map(self.at_example, value.values()), strict=True))
        if type(value) is Type:
            return type_of(self.at_example(value.shape), value.dtype, value.device, value.weak)
        return evaluate(value, self._example) if type(value) is Size else value

    def function(self, value: Any) -> Callable[..., Any]:
        """As `at_example`, from any values of the symbols. It takes longer to make, and runs far faster."""
        table: dict[str, Any] = {"type_of": type_of}

        def text(x: Any) -> str:
            if type(x) is tuple:
                return f"({''.join([text(item) + ', ' for item in x])})"
            if type(x) is dict:
                return f"{{{', '.join([f'{text(key)}: {text(item)}' for key, item in x.items()])}}}"
            if type(x) is Type and holds_unknown(x.shape):
                return f"type_of{text((x.shape, x.dtype, x.device, x.weak))}"
            if type(x) in (int, Size):
                return str(x)
            table[name := f"k{len(table)}"] = x
            return name

        return eval(_code(f"lambda {', '.join(map(str, self._symbols))}: {text(value)}"), table)

    def matcher(self) -> Callable[[Sizes], Values | None]:
        """From a member's sizes to the symbols' values, if all that has been assumed of them so far holds."""
        margins = [m for symbol in self._symbols for m in (symbol.size - symbol.least, *symbol.requirements)]
        places, expected = list(self._places.values()), self.function((self.sizes, tuple(margins)))

        def match(sizes: Sizes) -> Values | None:
            values = [sizes[place] for place in places]
            found, margins = expected(*values)
            return values if found == sizes and min(margins) >= 0 else None

        return match


class Family(Generic[T]):
    """Things with one outline, and what was built to serve them all.

    Args:
        members: how many different ones it waits for. For fixed shapes, building would be wasted work.
    """

    __slots__ = ("_attempts", "_examples", "_members", "_served")

    def __init__(self, members: int) -> None:
        self._members, self._attempts = members, 0
        self._examples: list[Sizes] = []
        self._served: tuple[Any, Callable[[Sizes], Values | None]] = None, lambda sizes: None

    def admit(self, sizes: Sizes, build: Callable[[Symbols], T]) -> tuple[T, Values] | None:
        """What serves a member, and the values of its symbols. `build` may raise, if the work needs to know a size."""
        built, match = self._served
        if (values := match(sizes)) is not None:
            return built, values
        if self._attempts >= MAX_ATTEMPTS or sizes in self._examples:
            return None
        examples = [*self._examples, sizes]
        if len(examples) < self._members:
            self._examples = examples
            return None
        self._attempts += 1
        try:
            with unknown_sizes():
                built = build(symbols := Symbols(examples))
                self._served, self._examples = (built, symbols.matcher()), examples
        except Exception:  # a real fault will come up again, when the work is done for the member's own sizes
            self._attempts += MAX_ATTEMPTS // 2
            return None
        return self.admit(sizes, build)
