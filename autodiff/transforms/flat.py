"""Transforms from one function of a flat list of Tensors to another."""

from collections.abc import Sequence

from autodiff.transforms.vmap import vmap
from gradients.flags import spread
from gradients.forward.jvp import push_forward
from gradients.reverse.tape import Function


def pushed(function: Function, present: Sequence[bool]) -> Function:
    """From the inputs and then the tangents that are present, to a tangent for every result."""
    return lambda *given: push_forward(function, given[: len(present)], spread(given[len(present) :], present))[1]


def mapped(function: Function, axes: Sequence[int | None]) -> Function:
    """The function for a batch, which is the first axis of each result."""
    return vmap(lambda *given: list(function(*given)), tuple(axes))
