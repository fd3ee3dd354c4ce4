"""Histograms. Counts are constant between their steps; weights, and edges taken from the data, have gradients."""

import math
from typing import Any

import numpy as np

from autodiff import arrays
from autodiff.arrays.operands import concrete, inexact
from autodiff.dispatch.counterparts import numpy_function
from tape import ops
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def _is_count(bins: Any) -> bool:
    return not isinstance(bins, list | tuple) and np.ndim(bins) == 0


def _edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    if isinstance(bins, str):  # NumPy's rules choose only the number of bins
        given: list[Any] = [None if x is None else concrete(x) for x in (range, weights)]
        bins = len(np.histogram_bin_edges(concrete(a), bins, *given)) - 1
    if not _is_count(bins):
        edges = as_tensor(bins)
        if edges.ndim != 1:
            raise ValueError("`bins` must be 1d, when an array")
        return ops.checked(edges, ops.all(edges[:-1] <= edges[1:]), "`bins` must increase monotonically, when an array")
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    a = inexact(a)
    low, high = map(inexact, range if range is not None else (ops.min(a), ops.max(a)) if a.size else (0, 1))
    margin = ops.cast(low == high, a.dtype) / 2
    edges = arrays.linspace(low - margin, high + margin, bins + 1)
    return ops.checked(edges, (low <= high) & ops.isfinite(high - low), "the range must be finite, and in order")


def _binned(columns: list[Tensor], edges: list[Tensor], density: bool | None, weights: Any) -> Tensor:
    """Each axis has one more bin on either side, for what is out of range."""
    shape, place = [len(e) + 1 for e in edges], as_tensor(0)
    for x, e, size in zip(columns, edges, shape, strict=True):
        place = place * size + ops.searchsorted(e, x, "right") - ops.cast(x == e[-1], np.dtype(int))
    totals = arrays.bincount(place, weights, length=math.prod(shape)).reshape(shape)[(slice(1, -1),) * len(shape)]
    if not density:
        return totals.copy() if weights is None else totals.astype(as_tensor(weights).dtype)
    return totals / ops.sum(totals) / math.prod(arrays.meshgrid(*map(arrays.diff, edges), indexing="ij", sparse=True))


def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Any, Any]:
    a, edges = as_tensor(a), _edges(a, bins, range, weights)
    if weights is not None and as_tensor(weights).shape != a.shape:
        raise ValueError("weights should have the same shape as a.")
    return _binned([a.ravel()], [edges], density, None if weights is None else as_tensor(weights).ravel()), edges


def _histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    columns = list(arrays.atleast_2d(as_tensor(sample) if isinstance(sample, list | tuple) else as_tensor(sample).T))
    each_bins = [bins] * len(columns) if _is_count(bins) else bins
    each_range = [None] * len(columns) if range is None else range
    edges = [_edges(*axis) for axis in zip(columns, each_bins, each_range, strict=True)]
    return inexact(_binned(columns, edges, density, weights)), edges


def _histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    shared = not _is_count(bins) and len(bins) != 2
    totals, edges = _histogramdd([x, y], [bins, bins] if shared else bins, range, density, weights)
    return totals, *edges


histogram = numpy_function(np.histogram, _histogram)
histogram2d = numpy_function(np.histogram2d, _histogram2d)
histogramdd = numpy_function(np.histogramdd, _histogramdd)
histogram_bin_edges = numpy_function(np.histogram_bin_edges, _edges)
