"""Einstein summation, composed of transposes, reshapes, matrix products and sums."""

import math
import operator
import string
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from tape import ops
from tape.ir.graph import Graph
from tape.ir.types import Type, as_dtype, promote
from tape.recorder.record import as_tensor
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

__all__ = ["einsum"]

LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of the interleaved form's numbers
TYPICAL_SIZE = 32  # what planning takes an unknown size to be


class Term(NamedTuple):
    """An operand, with one character for each of its axes."""

    x: Tensor
    labels: str


def einsum(*operands: Any, dtype: Any = None, optimize: Any = True) -> Tensor:
    """The sum of products that the subscripts describe, in NumPy's syntax.

    Call it as `einsum("ij,jk->ik", a, b)` or as `einsum(a, [0, 1], b, [1, 2], [0, 2])`. The order of the
    contractions is always planned, so `optimize` has no effect.
    """
    if len(operands) < 2:
        raise ValueError('einsum takes subscripts and at least one operand, as in einsum("ij->j", a)')
    subscripts, *arrays = operands if isinstance(operands[0], str) else _from_interleaved(operands)
    tensors = list(map(as_tensor, arrays))
    types = tuple([x._value.type for x in tensors])
    return call(_planned(subscripts, types, None if dtype is None else as_dtype(dtype)), tensors)[0]


def _from_interleaved(operands: Sequence[Any]) -> list[Any]:
    def letter(label: Any) -> str:
        if label is not ... and not 0 <= operator.index(label) < len(LETTERS):
            raise ValueError(f"an einsum subscript is `...` or a number from 0 to {len(LETTERS) - 1}, not {label}")
        return "..." if label is ... else LETTERS[label]

    subscripts = ",".join("".join(map(letter, labels)) for labels in operands[1::2])
    if len(operands) % 2:
        subscripts += "->" + "".join(map(letter, operands[-1]))
    return [subscripts, *operands[:-1:2]]


@lru_cache(1024)
def _planned(subscripts: str, types: tuple[Type, ...], dtype: np.dtype | None) -> Graph:
    inputs, output = _parsed(subscripts, types)
    sizes = _sizes(inputs, types)
    return graph_of(partial(_contract, inputs, output, sizes, promote(*types) if dtype is None else dtype), types)


def _parsed(subscripts: str, types: Sequence[Type]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with a label of its own for each axis of an ellipsis."""

    def mistake(what: str) -> ValueError:
        return ValueError(f"einsum({subscripts!r}) {what}")

    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    for term in (*inputs, output):
        if not set(term.replace("...", "", 1)) <= set(LETTERS):
            raise mistake(f"has the term {term!r}, which is not letters with at most one '...'")
    if len(inputs) != len(types):
        raise mistake(f"has subscripts for {len(inputs)} operands, but got {len(types)}")
    spare = [type_.ndim - len(term.replace("...", "")) for term, type_ in zip(inputs, types, strict=True)]
    for term, type_, count in zip(inputs, types, spare, strict=True):
        if count < 0 or (count and "..." not in term):
            raise mistake(f"has the term {term!r} for a {type_} operand. Give one letter for each axis, or use '...'.")
    uses = Counter(left)
    if not arrow:
        output = "..." + "".join(letter for letter in LETTERS if uses[letter] == 1)
    for letter, count in Counter(output.replace("...", "")).items():
        if count > 1 or not uses[letter]:
            raise mistake(f"has {letter!r} in its output " + ("twice" if count > 1 else "but in no operand"))
    if any(spare) and "..." not in output:
        raise mistake("has axes under '...' in an operand, so its output needs '...' too")
    dots = "".join(opt_einsum.get_symbol(len(LETTERS) + axis) for axis in range(max(spare)))
    inputs = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(inputs, spare, strict=True)]
    return inputs, output.replace("...", dots)


def _sizes(inputs: Sequence[str], types: Sequence[Type]) -> dict[str, int]:
    """Each label's size. A size of one stretches to match another operand, but not another axis of its own."""
    sizes: dict[str, int] = {}
    for labels, type_ in zip(inputs, types, strict=True):
        for label, size in zip(labels, type_.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != type_.shape[labels.index(label)]:
                name = repr(label) if label in LETTERS else "an axis under '...'"
                raise ValueError(f"einsum got different sizes for {name} in {', '.join(map(str, types))}")
    return sizes


def _contract(inputs: list[str], output: str, sizes: dict[str, int], dtype: np.dtype, *arrays: Tensor) -> list[Tensor]:
    terms = [_plain(Term(ops.cast(x, dtype), labels), sizes) for x, labels in zip(arrays, inputs, strict=True)]
    equation = ",".join(term.labels for term in terms) + "->" + output
    shapes = [[max(size, 1) if type(size) is int else TYPICAL_SIZE for size in term.x.shape] for term in terms]
    path = opt_einsum.contract_path(equation, *shapes, shapes=True)[0] if len(terms) > 2 else [range(len(terms))]
    for step in path:
        first, *rest = [terms.pop(index) for index in sorted(step, reverse=True)][::-1]
        while rest:
            second = rest.pop()
            first = _product(first, second, set(output).union(*[term.labels for term in terms + rest]), sizes)
        terms.append(first)
    return [_arranged(_summed(terms[0], output), list(output), sizes)]


def _plain(term: Term, sizes: dict[str, int]) -> Term:
    """Without repeated labels, and without the axes that would have to stretch."""
    x, labels = term
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            x = ops.diagonal(x, axis1=labels.index(label), axis2=labels.rindex(label))
            before, _, after = labels.replace(label, "", 1).rpartition(label)
            labels = before + after + label
    labels = "".join(label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label])
    return Term(ops.reshaped(x, tuple(sizes[label] for label in labels)), labels)


def _summed(term: Term, kept: Collection[str]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    labels = "".join(label for label in term.labels if label in kept)
    return Term(ops.sum(term.x, axes, term.x.dtype), labels) if axes else term


def _arranged(term: Term, groups: Sequence[str], sizes: dict[str, int]) -> Tensor:
    """The operand with one axis for each group of labels. Labels that it lacks count as size one."""
    order = [term.labels.index(label) for label in "".join(groups) if label in term.labels]
    x = term.x if order == sorted(order) else ops.permute_dims(term.x, order)
    return ops.reshaped(x, tuple(math.prod(sizes[a] for a in group if a in term.labels) for group in groups))


def _product(a: Term, b: Term, kept: set[str], sizes: dict[str, int]) -> Term:
    a, b = _summed(a, kept.union(b.labels)), _summed(b, kept.union(a.labels))
    inner = "".join(label for label in a.labels if label not in kept)
    stack = "".join(label for label in a.labels if label in b.labels and label in kept)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    if not (inner and (rows or columns or not stack)):  # no matrix to multiply
        labels = a.labels + columns
        return _summed(Term(_arranged(a, labels, sizes) * _arranged(b, labels, sizes), labels), kept)
    product = _arranged(a, [*stack, rows, inner], sizes) @ _arranged(b, [*stack, inner, columns], sizes)
    labels = stack + rows + columns
    return Term(ops.reshaped(product, tuple(sizes[label] for label in labels)), labels)
