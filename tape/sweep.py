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


class Differentiable(Protocol):
    """All that the sweep asks of an op."""

    needs_mask: bool  # its rule multiplies by a slope. Other rules only move or add, and pass a mask on.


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


def sweep(
    equations: Iterable[Equation], seeds: Iterable[tuple[Name, Any]], sources: Sequence[Name], algebra: Algebra
) -> list[Any]:
    """The gradient of the targets by each source, or None for zero. A seed is a target's name and its cotangent."""
    cotangents = [(name, (seed, None)) for name, seed in seeds]
    found = backpropagate(varied(equations, sources), cotangents, sources, algebra)
    return [cotangent and cotangent[0] for cotangent in found]


def varied(equations: Iterable[Equation], sources: Iterable[Name], level: int = PLAIN) -> list[tuple[Equation, Wanted]]:
    """Activity analysis, forwards: the equations that depend on a source, each with what its inputs want."""
    wants = dict.fromkeys(sources, level)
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
    return MASKED if op.needs_mask or MASKED in wanted else PLAIN


def backpropagate(
    active: Sequence[tuple[Equation, Wanted]],
    seeds: Iterable[tuple[Name, Cotangent]],
    sources: Sequence[Name],
    algebra: Algebra,
) -> list[Cotangent | None]:
    """The cotangent of each source, or None if none arrives, through the equations that `varied` has found."""
    cotangents: dict[Name, Cotangent] = {}
    vjp, add, keep = algebra.vjp, algebra.add, set(sources)

    def summed(old: Cotangent, new: Cotangent) -> Cotangent:
        return add(old[0], new[0]), None if old[1] is None or new[1] is None else add(old[1], new[1])

    for name, seed in seeds:
        cotangents[name] = summed(cotangents[name], seed) if name in cotangents else seed
    for equation, wanted in reversed(active):
        _, inputs, outputs = equation
        arrived = []
        for name in outputs:
            arrived.append(cotangents.get(name) if name in keep else cotangents.pop(name, None))
        if any(arrived):
            for index, new in vjp(equation, wanted, arrived):
                old = cotangents.get(inputs[index])
                cotangents[inputs[index]] = new if old is None else summed(old, new)
    return list(map(cotangents.get, sources))


def backpropagate_in_parts(
    active: Sequence[tuple[Equation, Wanted]],
    seeds: Iterable[tuple[Name, Cotangent]],
    sources: Sequence[Name],
    algebra: Algebra,
    length: int,
) -> list[Cotangent | None]:
    """`backpropagate`, with a sum of its own for each `length` equations, so that a long running sum does not drift."""
    waiting: dict[Name, list[Cotangent]] = {}
    for name, seed in seeds:
        waiting.setdefault(name, []).append(seed)
    for end in range(len(active), 0, -length):
        part = active[max(end - length, 0) : end]
        made = dict.fromkeys([name for (_, _, outputs), _ in part for name in outputs])
        used = dict.fromkeys([name for (_, inputs, _), _ in part for name in inputs])
        arrived = [(name, term) for name in made for term in waiting.pop(name, ())]
        names = [name for name in used if name not in made] + [name for name in sources if name in made]
        for name, term in dict(zip(names, backpropagate(part, arrived, names, algebra), strict=True)).items():
            if term is not None:
                waiting.setdefault(name, []).append(term)
    terms = [(name, term) for name in dict.fromkeys(sources) for term in waiting.get(name, ())]
    return backpropagate((), terms, sources, algebra)
