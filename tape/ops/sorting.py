"""Sorting and searching. Both give indices, so gradients flow through the gather that follows."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tape.ir.attrs import LAST_AXIS, SIZE, Attr
from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, int64, promote, type_of
from tape.ir.validation import NonNegative, need
from tape.ops.kinds import public
from tape.ops.regions import flip, picked
from tape.ops.shapes import Flags, batch_size, moveaxis, reshaped, with_batch
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["argsort", "searchsorted", "sort", "top_k"]

KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")

ARG_SORT: Schema = Schema(
    "ArgSort",
    lambda x, *, axis: type_of(x.shape, int64),
    arity=1,
    differentiable=False,
    batch=lambda inputs, batched, axis: apply(ARG_SORT, inputs[0], axis=axis + 1),
    attrs={"axis": Attr("axis", LAST_AXIS)},
    sample=lambda draw: ([draw.array(draw.size(), draw.size())], {"axis": draw.choice([0, 1])}),
)


def lines(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and a non-negative axis. If `axis` is None, the tensor is flattened."""
    x = as_tensor(x)
    if axis is None:
        return reshaped(x, (x.size,)), 0
    return x, normalize_axis_index(axis, x.ndim)


def argsort(
    x: Any, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool | None = True
) -> Tensor:
    """The indices that sort `x` along an axis. Every kind of sort is stable, and NaN counts as largest."""
    if kind not in KINDS:
        raise ValueError(f"the kind of sort must be one of {KINDS}, not {kind!r}")
    x, axis = lines(x, axis)
    if descending:
        return x.shape[axis] - 1 - flip(apply(ARG_SORT, flip(x, axis), axis=axis), axis)
    return apply(ARG_SORT, x, axis=axis)


def sort(
    x: Any, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool | None = True
) -> Tensor:
    """`x` sorted along an axis. Equal elements keep their order, and each gets the gradient of its place."""
    x, axis = lines(x, axis)
    return picked(x, argsort(x, axis, kind, descending=descending), axis)


def _top_type(x: Type, *, k: int) -> Type:
    if x.kind == "c":
        raise TypeError(f"complex numbers have no largest, and this is {x}")
    if not x.ndim or k < 0 or (type(x.shape[-1]) is int and k > x.shape[-1]):
        raise ValueError(f"k must be from 0 to the length of the axis, and is {k} for lines of shape {x.shape[-1:]}")
    return type_of((*x.shape[:-1], k), int64)


def _sample_top(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    k = draw.size()
    return [draw.array(draw.size(), k + draw.size())], {"k": k}


ARG_TOP_K: Schema = Schema(
    "ArgTopK",
    _top_type,
    arity=1,
    differentiable=False,
    batch=lambda inputs, batched, k: apply(ARG_TOP_K, inputs[0], k=k),
    attrs={"k": SIZE},
    sample=_sample_top,
    complex=False,
)


@public
def top_k(x: Any, /, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along an axis, largest first, and their indices.

    Of equal elements the earlier comes first, and NaN counts as largest.
    """
    x, axis = lines(x, operator.index(axis))
    if axis == x.ndim - 1:
        indices = apply(ARG_TOP_K, x, k=operator.index(k))
    else:
        indices = moveaxis(apply(ARG_TOP_K, moveaxis(x, axis, -1), k=operator.index(k)), -1, axis)
    return picked(x, indices, axis), indices


def _search_type(table: Type, values: Type, *, side: str) -> Type:
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    return type_of(values.shape, int64)


def _batch_search(inputs: Sequence[Tensor], batched: Flags, side: str) -> Tensor:
    table, values = inputs
    if not batched[0] and table.ndim == 1:
        return apply(SEARCH_SORTED, table, values, side=side)
    size = batch_size(inputs, batched)
    return apply(SEARCH_SORTED, with_batch(table, batched[0], size), with_batch(values, batched[1], size), side=side)


def _validate_search(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    table, values = inputs
    need(table.ndim and table.shape[:-1] == values.shape[: table.ndim - 1], f"cannot search {table} for {values}")


# The table's leading axes, which only batching adds, are the leading axes of the values too.
SEARCH_SORTED = Schema(
    "SearchSorted",
    _search_type,
    arity=2,
    operands=lambda table, values: [promote(table, values)] * 2,
    differentiable=False,
    batch=_batch_search,
    attrs={"side": Attr("text", "left")},
    validate=_validate_search,
    sample=lambda draw: (
        [np.sort(draw.array(draw.size())), draw.array(*draw.shape())],
        {"side": draw.choice(["left", "right"])},
    ),
)


def searchsorted(table: Any, values: Any, /, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each value would go in a sorted vector, or in one that the indices `sorter` sort."""
    table = as_tensor(table)
    if table.ndim != 1:
        raise ValueError(f"searchsorted needs a vector to search, and got {table.type}")
    return apply(SEARCH_SORTED, table if sorter is None else table[sorter], as_tensor(values), side=side)
