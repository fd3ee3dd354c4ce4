"""The formulas of unknown sizes: their text, what is assumed of them, and their values in a call."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from tape.ir.symbolic_sizes import MAX_TEXT, PositivePart, Size, Symbol, evaluate, larger, require, smaller
from tape.ir.types import Type

MAX_BRACKETS = 12

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"max": larger, "min": smaller}


def parse_size(text: str, symbol: Callable[[str], Symbol]) -> Any:
    """A size from a formula of names and integers, with +, -, *, //, %, max and min. Nothing is executed."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.Name(id=name):
                return symbol(name).size
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.Call(func=ast.Name(id="max" | "min" as name), args=[first, second], keywords=[]):
                return _FUNCTIONS[name](value(first), value(second))
        raise SyntaxError

    if len(text) > MAX_TEXT:
        raise ValueError(f"the formula of a size is limited to {MAX_TEXT} characters")
    if max(accumulate((letter == "(") - (letter == ")") for letter in text), default=0) > MAX_BRACKETS:
        raise ValueError(f"the formula of a size is limited to {MAX_BRACKETS} levels of brackets")
    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError, RecursionError, MemoryError):
        raise ValueError(
            f'{text!r} is not a size. Write a name, or a formula with +, -, *, //, %, max and min, such as "2*n + 1".'
        ) from None


def symbols_of(types: Iterable[Type]) -> list[Symbol]:
    """The symbols in these shapes, in order."""
    return list({symbol: None for t in types for size in t.shape for symbol in getattr(size, "symbols", ())})


def requirements(symbols: Iterable[Symbol]) -> list[tuple[Size, int]]:
    """What a trace assumed, as pairs for `formula >= number`."""
    found = []
    for symbol in symbols:
        found += [(symbol.size, symbol.least)] * (symbol.least > 0) + [(size, 0) for size in symbol.requirements]
    return found


def renewed(symbols: Sequence[Symbol], least: Mapping[Symbol, int] | None = None) -> dict[Symbol, Symbol]:
    """A twin for each symbol, with the same requirements. What is later assumed of it leaves the original alone."""
    twins = {symbol: Symbol(symbol.name, least[symbol] if least else 0) for symbol in symbols}
    for formula, bound in requirements(symbols):
        require(evaluate(formula, sizes_of(twins)) - bound)
    return twins


def sizes_of(twins: Mapping[Symbol, Symbol]) -> dict[Symbol, Size]:
    return {symbol: twin.size for symbol, twin in twins.items()}


def assume_positive(factor: Any, margin: int = 0) -> None:
    """Require the sizes from which each `max(n - k, 0)` in a factor is `n - k`, and it and `n // k` reach `margin`."""
    for part in () if type(factor) is Symbol else factor:
        inner = [each for factors in getattr(part, "terms", ()) for each in factors]
        if len(inner) == 1 and type(inner[0]) is Symbol and part is factor[0]:
            require(part - margin * (1 if type(factor) is PositivePart else factor.divisor))
        for each in inner:
            assume_positive(each, margin)


def solve(pairs: Sequence[tuple[Any, Any]], symbols: Sequence[Symbol]) -> dict[Symbol, Any]:
    """Values for the symbols that make each formula equal its partner, as far as linear formulas tell."""
    values: dict[Symbol, Any] = {}
    formulas = sorted((pair for pair in pairs if type(pair[0]) is Size), key=lambda pair: len(pair[0].terms))
    known = -1
    while known < len(values) < len(symbols):
        known = len(values)
        for formula, actual in formulas:
            missing = [symbol for symbol in formula.symbols if symbol in symbols and symbol not in values]
            if len(missing) == 1 and (slope := formula.terms.get((missing[0],))):
                rest = formula - slope * missing[0].size
                if missing[0] not in getattr(rest, "symbols", ()):
                    values[missing[0]] = (actual - evaluate(rest, values)) // slope
    return values


def check_solvable(types: Sequence[Type], symbols: Sequence[Symbol]) -> None:
    """Raise unless a call's shapes would give every symbol its value."""
    values = solve([(size, 0) for type_ in types for size in type_.shape], symbols)
    for symbol in symbols:
        if symbol not in values:
            raise ValueError(f'the inputs\' shapes do not tell the size {symbol}. Make some axis "{symbol}" alone.')
