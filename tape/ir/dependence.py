"""Which elements of each input an element of an op's result depends on.

A schema's `depends` gives, for each input, one entry per axis of that input. The entry says which positions along
the axis are read for the result element at index `i`:

    an int k            position `i[k]`; or position 0, if the axis has size one and is broadcast
    ALL                 every position
    Prefix(k, ...)      the positions up to `i[k]`
    Window(k, ...)      the window that starts at `i[k] * stride`
    Groups(k, ...)      the block that has the same number as the block that `i[k]` lies in

A matrix product is `[(0, ALL), (ALL, 1)]`. If an op has several results, the entries hold for each of them.
Data movement needs no such description, since running the op on position numbers gives an exact one.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tape.ir.schema import Signature

ALL = None


class Prefix(NamedTuple):
    axis: int
    reverse: bool  # the positions from `i[axis]` on


class Window(NamedTuple):
    """In the input with its elements `spread` apart and `before` zeros in front: `size` positions, `dilation` apart.

    A negative `before` drops elements, so `Window(k, 1, before=-1)` reads position `i[k] + 1`.
    """

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    spread: int = 1


class Groups(NamedTuple):
    axis: int
    blocks: int


Reads = tuple[int | Prefix | Window | Groups | None, ...]
Depends = Callable[["Signature"], Sequence[Reads]]


def broadcast(ndim: int, result_ndim: int) -> tuple[int, ...]:
    """The entries for axes that line up with the last of `result_ndim` axes."""
    return tuple(range(result_ndim - ndim, result_ndim))


def mixing(ndim: int, axes: Container[int]) -> Reads:
    """The entries for an input whose axes all stay, with these ones mixed."""
    return tuple(ALL if axis in axes else axis for axis in range(ndim))


def dense(op: Signature) -> list[Reads]:
    """Everything depends on everything. This is right for any op, and is the default."""
    return [(ALL,) * x.ndim for x in op.inputs]


def elementwise(op: Signature) -> list[Reads]:
    return [broadcast(x.ndim, op.outputs[0].ndim) for x in op.inputs]


def reduction(op: Signature) -> list[Reads]:
    kept = iter(range(op.outputs[0].ndim))
    return [tuple(ALL if axis in op.attrs["axes"] else next(kept) for axis in range(op.inputs[0].ndim))]


def along_axes(op: Signature) -> list[Reads]:
    """For an op that mixes the axes in its attr `axes`, and keeps the others apart."""
    return [mixing(x.ndim, op.attrs["axes"]) for x in op.inputs]


def stacks(*core_ndims: int) -> Depends:
    """For an op that mixes the last few axes of each input, as a generalised ufunc does, and broadcasts the others.

    The last count holds for all further inputs.
    """

    def depends(op: Signature) -> list[Reads]:
        cores = [*core_ndims, *core_ndims[-1:] * len(op.inputs)]
        pairs = list(zip(op.inputs, cores, strict=False))
        leading = max(x.ndim - core for x, core in pairs)
        return [(*broadcast(x.ndim - core, leading), *[ALL] * core) for x, core in pairs]

    return depends
