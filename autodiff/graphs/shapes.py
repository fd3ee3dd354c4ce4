"""The types at which `ad.trace` runs a function, which it revises when an op needs two unknown sizes to be equal."""

import itertools
from collections.abc import Sequence
from typing import Any

from autodiff.graphs.formulas import (
    assume_positive,
    check_solvable,
    parse_size,
    requirements,
    symbols_of,
)
from autodiff.graphs.specs import TensorSpec
from tape import ops
from tape.ir.symbolic_sizes import Size, Symbol, evaluate, require
from tape.ir.types import PYTHON_SCALARS, Type, type_of
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor


class Shapes:
    """The arguments' types, and what failed attempts have shown about their unknown sizes."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.named: dict[str, Symbol] = {}
        self.anonymous: list[Symbol] = []
        for leaf in leaves:  # first, so that no anonymous size takes a name of the user's
            for size in leaf.shape if isinstance(leaf, TensorSpec) else ():
                if isinstance(size, str):
                    self._size(size)
        self.types = list(map(self._type, leaves))
        check_solvable(self.types, self.symbols)

    @property
    def symbols(self) -> list[Symbol]:
        own = {*self.named.values(), *self.anonymous}  # an example may have the sizes of an enclosing trace
        return [symbol for symbol in symbols_of(self.types) if symbol in own]

    def _size(self, size: int | str | None) -> Any:
        if isinstance(size, str):
            return parse_size(size, lambda name: self.named.setdefault(name, Symbol(name)))
        if size is not None:
            return size
        taken = {*self.named, *[symbol.name for symbol in self.anonymous]}
        self.anonymous.append(Symbol(next(name for name in map("n{}".format, itertools.count()) if name not in taken)))
        return self.anonymous[-1].size

    def _type(self, leaf: Any) -> Type:
        if isinstance(leaf, TensorSpec):
            return type_of(tuple(map(self._size, leaf.shape)), leaf.dtype, thread.device)
        if type(leaf) in PYTHON_SCALARS:
            return type_of((), PYTHON_SCALARS[type(leaf)], weak=True)
        try:
            return (leaf if isinstance(leaf, Tensor) else ops.asarray(leaf)).type
        except TypeError:
            raise TypeError(
                f"ad.trace takes TensorSpecs, arrays and numbers, and got a {type(leaf).__name__}. "
                "Pass a fixed argument by keyword, or close over it."
            ) from None

    def assumed(self) -> list[int]:
        return [symbol.least for symbol in self.symbols]

    def learn(self, unequal: tuple[Size, Any] | None, error: Exception) -> bool:
        """Make the two sizes that differed equal, if the specs allow it. Whether another attempt is worthwhile."""
        gap = unequal[0] - unequal[1] if unequal else 0
        terms, before = gap.terms if type(gap) is Size else {}, self.assumed()
        for factor in itertools.chain.from_iterable(terms):
            assume_positive(factor)  # x[:2] has two rows, if x has enough
        if self.assumed() != before:
            return True
        for symbol in reversed(self.anonymous):
            if terms.get((symbol,)) in (1, -1):
                rest = symbol.size - gap * terms[symbol,]
                if type(rest) is Size and symbol not in rest.symbols and self._merge(symbol, rest):
                    return True
        # vmap and scan compare sets of lengths, which asks no two sizes whether they are equal.
        firsts: list[Any] = [t.shape[0] for t in self.types if t.ndim and type(t.shape[0]) is Size]
        named = [size for size in dict.fromkeys(firsts) if f"[{size}" in str(error)]
        mergeable = [s for s in self.anonymous for size in named[1:] if size.terms == s.size.terms]
        return not terms and bool(mergeable) and self._merge(mergeable[0], named[0])

    def _merge(self, symbol: Symbol, size: Size) -> bool:
        if symbol not in self.symbols:
            return False
        self.types = [
            type_of(tuple(evaluate(n, {symbol: size}) for n in t.shape), t.dtype, t.device, t.weak) for t in self.types
        ]
        for other in (symbol, *self.symbols):
            assumed = [formula - least for formula, least in requirements([other])]
            other.requirements = {}
            for formula in assumed:
                require(evaluate(formula, {symbol: size}))
        return True
