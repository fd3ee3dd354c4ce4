"""Masks, which say what was selected, and how they pass through an op by the dependence that its schema declares.

A mask has the type of the cotangent or tangent that it goes with. It is zero where that is zero by the structure of the
program, whatever the values are: on the other side of a `where`, outside a slice, off a Jacobian's unit vector. A slope
there may be infinite or NaN, so each op that multiplies by a slope zeroes its result by the mask. None means that
everything is selected.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import inf, nan
from typing import NamedTuple

from tape import ops
from tape.ir.dependence import Groups, Prefix, Reads, Window
from tape.ir.schema import Signature
from tape.ir.types import Shape, Type
from tape.ops.masks import ANY_EXAMPLE, MASK, MASKED_PRODUCT
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

Product = Callable[[Tensor, Tensor], Tensor]  # a function that is linear in each of its two arguments

LOPSIDED = 4  # a factor that is this many times the size of the rest of its product is not copied for each example


class Masked(NamedTuple):
    """A cotangent or a tangent, with its mask."""

    value: Tensor
    mask: Tensor | None = None

    @staticmethod
    def each(tensors: Iterable[Tensor], present: Sequence[bool], has_mask: Sequence[bool]) -> "list[Masked | None]":
        """The reverse of `carried`. It takes as many of the tensors as it needs."""
        rest = iter(tensors)
        pairs = zip(present, has_mask, strict=False)
        return [Masked(next(rest), next(rest) if both else None) if flag else None for flag, both in pairs]


def carried(items: Sequence[Masked | None], has_mask: Sequence[bool]) -> list[Tensor]:
    """Plain tensors for a loop or a branch to carry: each value that is present, then its mask if flagged."""
    tensors = []
    for x, flag in zip(items, has_mask, strict=False):
        if x is not None:
            tensors += [x.value, ops.filled(1, x.value.type) if x.mask is None else x.mask] if flag else [x.value]
    return tensors


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x`, with zeros where the mask is zero. `x` must be a product that has a zero factor there."""
    return x if mask is None else apply(MASK, x, mask)


def finite_outside(x: Tensor, mask: Tensor | None) -> Tensor:
    """Any `x`, with zeros for the infinities and NaNs that it has where the mask is zero."""
    return (
        x
        if mask is None or not x.type.inexact
        else apply(MASK, x, (mask if mask.type.kind == "b" else mask != 0) | ops.isfinite(x))
    )


def is_bilinear(op: Signature) -> bool:
    return op.schema.kind == "other" and op.schema.linear == [(0,), (1,)]


def selected_product(
    op: Signature, product: Product, x: Tensor, selected: Tensor, factor: Tensor, met: Tensor
) -> Tensor:
    """`product(x, factor)`, with the factor made finite except where it has `met` what is selected in `x`.

    Under `vmap` that would copy a shared factor for each example, and its gradient too. That matters if the factor is
    large, or if `op` is a convolution, which is slow with a kernel for each example. The usual form then keeps what
    any example meets, and is wrong only if that is not finite. `MASKED_PRODUCT` pairs it with an exact one.
    """
    zeroed = product(x, finite_outside(factor, met))
    sizes = factor.size, x.size, zeroed.size
    is_large = all(type(size) is int for size in sizes) and sizes[0] > LOPSIDED * sum(sizes[1:])
    if not factor.type.inexact or not (is_large or has_windows(op)):
        return zeroed
    usual = product(x, finite_outside(factor, apply(ANY_EXAMPLE, met, factor)))
    x, factor = ops.stop_gradient(x), ops.stop_gradient(factor)
    exact = _by_counting(product, x, selected != 0, factor) if is_large else product(x, finite_outside(factor, met))
    return apply(MASKED_PRODUCT, usual, exact, met, factor, shared=False)


def _by_counting(product: Product, x: Tensor, selected: Tensor, factor: Tensor) -> Tensor:
    """All that is not finite is taken out of the factor, and each result counts what it would have met of that."""
    finite = ops.isfinite(factor)
    met = ops.abs(product(as_mask(selected, x.type), as_mask(~finite, factor.type)))
    if "c" in (x.type.kind, factor.type.kind):
        return ops.where(met > 0.5, nan, product(x, ops.where(finite, factor, 0)))
    # Infinite terms give an infinite sum if they all have one sign.
    signs = ops.where(ops.isinf(factor), ops.sign(factor), 0)
    balance = product(ops.sign(x), signs)
    rest = ops.where(met > 0.5, ops.where(ops.abs(balance) + 0.5 >= met, balance * inf, nan), 0)
    return product(x, ops.where(finite, factor, signs)) + rest


def as_mask(flags: Tensor, type_: Type) -> Tensor:
    """Booleans that broadcast to a type, as a mask of that type."""
    return ops.expanded(ops.move(ops.cast(flags, type_.dtype), type_.device), type_.shape)


def settled(x: Tensor, selected: Tensor) -> Masked:
    """The result of a function that need not be linear. What it made of an element that was not selected may count."""
    x = finite_outside(x, selected)
    return Masked(x, as_mask(selected | (x != 0), x.type))


def union(masks: Sequence[Tensor]) -> Tensor:
    return reduce(ops.add, masks)


def has_windows(op: Signature) -> bool:
    """Such a dependence is easier to follow by applying the op, which is bilinear, to a mask and ones."""
    return any(isinstance(entry, Window | Groups) for reads in op.schema.depends(op) for entry in reads)


def _followed_axes(reads: Reads, shape: Shape) -> dict[int, int]:
    """From each axis of an input that is neither mixed nor broadcast to its axis in the result."""
    axes = {axis: entry.axis if isinstance(entry, Prefix) else entry for axis, entry in enumerate(reads)}
    return {axis: to for axis, to in axes.items() if isinstance(to, int) and shape[axis] != 1}


def _relocated(flags: Tensor, axes: dict[int, int], ndim: int) -> Tensor:
    """Flags with `ndim` axes. Each axis in `axes` comes from the given axis of `flags`, and the rest have size one."""
    shape = tuple(flags.shape[axes[axis]] if axis in axes else 1 for axis in range(ndim))
    kept = sorted(axes.values())
    if len(kept) < flags.ndim:
        flags = ops.any(flags, tuple(axis for axis in range(flags.ndim) if axis not in kept))
    order = [kept.index(axes[axis]) for axis in sorted(axes)]
    return ops.reshaped(flags if order == sorted(order) else ops.permute_dims(flags, order), shape)


def _running_any(flags: Tensor, reads: Reads, backwards: bool) -> Tensor:
    for entry in reads:
        if isinstance(entry, Prefix):
            flags = ops.cumsum(ops.astype(flags, "int32"), entry.axis, reverse=entry.reverse != backwards) != 0
    return flags


def read_by(masks: Sequence[Tensor], reads: Reads, shape: Shape) -> Tensor:
    """Which elements of an input the selected elements of an op's results depend on, as booleans that broadcast.

    `shape` may have more axes in front than the input, as its gradient has before broadcasting is undone.
    """
    reads = (*range(len(shape) - len(reads)), *reads)
    axes = _followed_axes(reads, shape)
    return reduce(ops.bitwise_or, [_relocated(_running_any(m != 0, reads, True), axes, len(shape)) for m in masks])


def reached_by(mask: Tensor, reads: Reads, result: Type) -> Tensor:
    """Which elements of a result depend on the selected elements of an input, as booleans that broadcast."""
    axes = {to: axis for axis, to in _followed_axes(reads, mask.shape).items()}
    return _running_any(_relocated(mask != 0, axes, result.ndim), reads, False)
