"""Reductions over the rows that share an id, as in a graph network's messages or a batch of ragged sequences."""

import operator
from typing import Any

import numpy as np

from tape import ops
from tape.ir.symbolic_sizes import as_size
from tape.ir.types import HALVES, float32, int64, type_of
from tape.ops.kinds import dividing
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["segment_max", "segment_mean", "segment_min", "segment_sum"]


def _prepared(values: Any, segment_ids: Any, num_segments: Any) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """The values, their checked ids, and the shape of the result."""
    values, ids = as_tensor(values), as_tensor(segment_ids)
    if ids.shape != values.shape[: ids.ndim]:
        raise ValueError(f"expected one segment id for each row of the {values.type} values, and got {ids.type}")
    if num_segments is None:
        num_segments = operator.index(ops.max(ids)) + 1 if ids.size else 0
    if type(count := as_size(num_segments)) is int and count < 0:
        raise ValueError(f"num_segments cannot be negative, and is {count}")
    ids = ops.checked_index(ops.cast(ids, int64) if ids.size == 0 else ids, count, wrap=False, what="segment id")
    return values, ids, (count, *values.shape[ids.ndim :])


@cached_composite
def _summed(values: Tensor, ids: Tensor, shape: tuple[int, ...]) -> Tensor:
    return ops.scatter(ops.filled(0, values.type.with_shape(shape)), values, [ids], add=True)


def segment_sum(values: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """Row `s` of the result is the sum of the rows of `values` whose id is `s`, or 0 if there are none.

    The ids need not be sorted. One outside `range(num_segments)` raises IndexError. `num_segments` defaults to one
    more than the largest id, and must be given under `jit`.
    """
    values, ids, shape = _prepared(values, segment_ids, num_segments)
    return _summed(ops.cast(values, int64) if values.type.kind == "b" else values, ids, shape)


def segment_mean(values: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, for the mean. An empty segment gives 0."""
    return _averaged(*_prepared(values, segment_ids, num_segments))


@cached_composite
def _averaged(values: Tensor, ids: Tensor, shape: tuple[int, ...]) -> Tensor:
    dtype = dividing(values.type)
    totals = _summed(ops.cast(values, float32 if dtype in HALVES else dtype), ids, shape)
    counts = _summed(ops.filled(1, type_of(ids.shape, int64, ids.device)), ids, shape[:1])
    counts = ops.reshaped(ops.cast(ops.maximum(counts, 1), totals.dtype), shape[:1] + (1,) * (len(shape) - 1))
    return ops.cast(totals / counts, dtype)


@cached_composite
def _extremum(values: Tensor, ids: Tensor, shape: tuple[int, ...], largest: bool) -> Tensor:
    limits: Any = (False, True) if values.type.kind == "b" else (-np.inf, np.inf)
    if values.type.kind in "iu":
        limits = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    empty = ops.expanded(ops.move(ops.constant(limits[not largest], values.dtype), values.device), shape)
    return ops.scatter_extremum(empty, values, [ids], largest=largest)


def segment_max(values: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, for the maximum. An empty segment gives `-inf`, or the least integer. Ties share evenly."""
    return _extremum(*_prepared(values, segment_ids, num_segments), largest=True)


def segment_min(values: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, for the minimum. An empty segment gives `inf`, or the greatest integer. Ties share evenly."""
    return _extremum(*_prepared(values, segment_ids, num_segments), largest=False)
