"""Transforms from one function of a flat list of Tensors to another."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from autodiff.vectorising import vmap
from gradients.forward import push_forward
from gradients.jacobians import Function
from gradients.reverse import pull_back
from tape.tensor import Tensor


def spread(items: Iterable[Any], flags: Sequence[bool], others: Sequence[Any] | None = None) -> list[Any]:
    """The items in the flagged places. The other places have None, or what `others` has there."""
    rest = iter(items)
    return [next(rest) if flag else other for flag, other in zip(flags, others or [None] * len(flags), strict=True)]


def pulled(function: Function, needs: Sequence[bool], arrived: Sequence[bool]) -> Function:
    """From the inputs and then the cotangents that arrived, to the gradients that are needed."""

    def backward(*given: Tensor) -> list[Any]:
        gradients = pull_back(function, given[: len(needs)], needs, spread(given[len(needs) :], arrived))
        return list(compress(gradients, needs))

    return backward


def pushed(function: Function, present: Sequence[bool]) -> Function:
    """From the inputs and then the tangents that are present, to a tangent for every result."""
    return lambda *given: push_forward(function, given[: len(present)], spread(given[len(present) :], present))[1]


def mapped(function: Function, axes: Sequence[int | None]) -> Function:
    """The function for a batch, which is the first axis of each result."""
    return vmap(lambda *given: list(function(*given)), tuple(axes))
