"""Backpropagation over a list of equations. It knows nothing of arrays: an `Algebra` does all the arithmetic.

A cotangent is a pair `(value, mask)`. The mask is None, or a second value that is zero wherever the element was never
selected (by a `where` or an index, say), so that a `0 * inf` there can be replaced by 0. Masks are counts: adding two
of them ORs them, and whatever moves a value moves its mask in the same way.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

Name = Any  # of a variable: anything hashable
Cotangent = tuple[Any, Any]

# What a variable wants from the equations that use it: no cotangent, a cotangent, or one with its mask.
NOTHING, PLAIN, MASKED = 0, 1, 2
Wanted = tuple[int, ...]  # one of those for each input of an equation

# What an op does with a mask on its result's cotangent.
DROPS, MOVES, APPLIES = "drops", "moves", "applies"


class Differentiable(Protocol):
    """All that the sweep asks of an op."""

    masking: str


# One application of an op, as in a jaxpr: a Differentiable, the names of its inputs, and those of its outputs.
# It is a plain tuple because one is made for every recorded op.
Equation = tuple[Any, Sequence[Name], Sequence[Name]]


class Algebra(Protocol):
    """The arithmetic of one kind of number."""

    def vjp(
        self, equation: Equation, wanted: Wanted, cotangents: list[Cotangent | None]
    ) -> Iterable[tuple[int, Cotangent]]:
        """Apply the op's gradient rule: from its outputs' cotangents to `(input index, cotangent)` pairs."""

    def add(self, a: Any, b: Any) -> Any: ...

    def zeros(self, source: int) -> Any:
        """The gradient of the source of this index, which no target depends on."""


def sweep(
    equations: Iterable[Equation], seeds: Iterable[tuple[Name, Any]], sources: Sequence[Name], algebra: Algebra
) -> list[Any]:
    """The gradient of the targets with respect to each source. A seed is a target's name and its cotangent."""
    return backpropagate(varied(equations, sources), seeds, sources, algebra)


def varied(equations: Iterable[Equation], sources: Iterable[Name]) -> list[tuple[Equation, Wanted]]:
    """Activity analysis, forwards: the equations that depend on a source, each with what its inputs want."""
    wants = dict.fromkeys(sources, PLAIN)
    active = []
    for equation in equations:
        op, inputs, outputs = equation
        wanted = tuple([wants.get(name, NOTHING) for name in inputs])
        if any(wanted):
            active.append((equation, wanted))
            wants.update(dict.fromkeys(outputs, result_wants(op, wanted)))
    return active


def useful(equations: Sequence[Equation], targets: Iterable[Name]) -> set[Name]:
    """Activity analysis, backwards: the targets, and the names of all that they depend on."""
    found = set(targets)
    for _, inputs, outputs in reversed(equations):
        if not found.isdisjoint(outputs):
            found.update(inputs)
    return found


def result_wants(op: Differentiable, wanted: Wanted) -> int:
    """A result wants a mask only if this op, or one before it, would use that."""
    return MASKED if op.masking is APPLIES or (op.masking is MOVES and MASKED in wanted) else PLAIN


def backpropagate(
    active: Sequence[tuple[Equation, Wanted]],
    seeds: Iterable[tuple[Name, Any]],
    sources: Sequence[Name],
    algebra: Algebra,
) -> list[Any]:
    """`sweep`, over the equations that `varied` has found."""
    cotangents: dict[Name, Cotangent] = {}
    vjp, add, keep = algebra.vjp, algebra.add, set(sources)
    for name, seed in seeds:
        cotangents[name] = add(cotangents[name][0], seed) if name in cotangents else seed, None
    for equation, wanted in reversed(active):
        _, inputs, outputs = equation
        arrived = []
        for name in outputs:
            arrived.append(cotangents.get(name) if name in keep else cotangents.pop(name, None))
        if any(arrived):
            for index, new in vjp(equation, wanted, arrived):
                old = cotangents.get(inputs[index])
                if old is not None:
                    new = add(old[0], new[0]), None if old[1] is None or new[1] is None else add(old[1], new[1])
                cotangents[inputs[index]] = new
    return [cotangents[name][0] if name in cotangents else algebra.zeros(i) for i, name in enumerate(sources)]
