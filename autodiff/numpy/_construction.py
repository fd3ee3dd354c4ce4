"""Ways of making arrays that NumPy does not dispatch, or whose Tensors may be hidden in a function or an iterator."""

import functools
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from autodiff import arrays
from autodiff.dispatch.counterparts import adopted, numpy_function
from autodiff.dispatch.refusals import followed, holds_tensors, on_values
from tape.ops import checked
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = [
    "apply_along_axis", "array", "asarray_chkfinite", "asfortranarray", "c_", "diag_indices_from", "empty", "fromiter",
    "full", "mgrid", "ndarray", "ogrid", "ones", "piecewise", "r_", "tril_indices_from", "triu_indices_from",
    "vectorize", "zeros",
]  # fmt: skip

array, _broadcast_to, _moveaxis = numpy_function(np.array), numpy_function(np.broadcast_to), numpy_function(np.moveaxis)


def _allocator(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """In a trace, an array of integers is a Tensor too, since a placeholder may be written into it."""
    plain, traced = numpy_function(theirs), numpy_function(theirs, always=True)
    return functools.wraps(plain)(lambda *args, **kwargs: (traced if thread.log.tracing else plain)(*args, **kwargs))


empty, full, ones, zeros = _allocator(np.empty), _allocator(np.full), _allocator(np.ones), _allocator(np.zeros)


def _chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Tensor:
    a = arrays.asarray(a, dtype)
    return checked(a, arrays.isfinite(a), "array must not contain infs or NaNs")


asarray_chkfinite = numpy_function(np.asarray_chkfinite, _chkfinite)
asfortranarray = numpy_function(np.asfortranarray, lambda a, dtype=None: arrays.ascontiguousarray(array(a, dtype).T).T)


def _by_shape(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that needs only the shape of its first argument, which may then be a placeholder."""
    return numpy_function(theirs, lambda arr, *args, **kwargs: theirs(np.broadcast_to(0, arr.shape), *args, **kwargs))


diag_indices_from = _by_shape(np.diag_indices_from)
tril_indices_from, triu_indices_from = _by_shape(np.tril_indices_from), _by_shape(np.triu_indices_from)


class _ArrayType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is not ndarray:
            return super().__instancecheck__(instance)
        return isinstance(instance, np.ndarray) or (isinstance(instance, Tensor) and not instance._is_scalar())


class ndarray(np.ndarray, metaclass=_ArrayType):
    """NumPy's array type, of which a Tensor that is not a scalar counts as an instance."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return adopted(np.ndarray(*args, **kwargs), args) if cls is ndarray else super().__new__(cls, *args, **kwargs)


class _Indexer:
    """`r_` and the like, which make an array from a key."""

    def __init__(self, theirs: Any, ours: Any) -> None:
        self._theirs, self._ours = theirs, ours

    def __getitem__(self, key: Any) -> Any:
        entries = key if isinstance(key, tuple) else (key,)
        parts = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in entries]
        return self._ours[key] if holds_tensors(parts) else adopted(self._theirs[key])


class _Grid:
    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return arrays.r_[key]
        grids = arrays.meshgrid(*[arrays.r_[part] for part in key], sparse=self._sparse, indexing="ij")
        return grids if self._sparse else arrays.stack(grids)


r_, c_ = _Indexer(np.r_, arrays.r_), _Indexer(np.c_, arrays.c_)
mgrid, ogrid = _Indexer(np.mgrid, _Grid(sparse=False)), _Indexer(np.ogrid, _Grid(sparse=True))


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    """An array of what an iterable yields."""
    items = list(iter if count < 0 else islice(iter, count))
    if holds_tensors(items) and len(items) >= count:
        return array(items, np.dtype(dtype).base)
    return adopted(np.fromiter(items, dtype, count))


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """`func1d` of each line along an axis, in a Python loop."""
    lines = _moveaxis(array(arr, copy=None, subok=True), axis, -1)
    outer, axis = lines.shape[:-1], axis % lines.ndim
    if 0 in outer:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results = _collected([func1d(lines[index], *args, **kwargs) for index in np.ndindex(outer)], outer)
    inner = results.ndim - len(outer)
    return _moveaxis(results, range(len(outer), results.ndim), range(axis, axis + inner))


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    """For each element, the function or number whose condition is the last to hold. One more is the default."""
    if thread.log.tracing or thread.log.listeners:  # a function may close over a Tensor
        return arrays.piecewise(x, condlist, funclist, *args, **kw)
    return adopted(on_values(np.piecewise, (x, condlist, funclist, *args), kw, "piecewise", ""))


def _collected(items: list[Any], shape: tuple[int, ...], dtype: Any = None) -> Any:
    """A function's results at each index of a shape, in one array. As in NumPy, the first one sets the dtype."""
    first = array(items[0], dtype)
    return array(items, None if first.dtype.kind in "SU" else first.dtype).reshape(shape + first.shape)


def _element(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


class vectorize(np.vectorize):
    """A function of scalars as a function of arrays, in a Python loop. `ad.vmap` is faster, but allows no `if`."""

    def _vectorize_call(self, func: Callable[..., Any], args: list[Any]) -> Any:
        operands = [x if isinstance(x, Tensor | np.ndarray) else array(x) for x in args]
        if not thread.log.tracing:
            operands = [x.numpy() if isinstance(x, Tensor) and not followed(x) else x for x in operands]
        cores = re.findall(r"\(([^)]*)\)", self.signature.partition("->")[0]) if self.signature else [""] * len(args)
        splits = [x.ndim - len(re.findall(r"\w+", core)) for x, core in zip(operands, cores, strict=True)]
        if min(splits, default=0) < 0:
            raise ValueError(f"an argument has too few axes for the signature {self.signature!r}")
        shape = np.broadcast_shapes(*[x.shape[:split] for x, split in zip(operands, splits, strict=True)])
        if 0 in shape or not args:
            return super()._vectorize_call(func, args)  # type: ignore[misc]
        operands = [
            x if x.shape[:split] == shape else _broadcast_to(x, shape + x.shape[split:])
            for x, split in zip(operands, splits, strict=True)
        ]
        results = [func(*[_element(x[index]) for x in operands]) for index in np.ndindex(shape)]
        several = isinstance(results[0], tuple)
        columns = list(map(list, zip(*results, strict=True))) if several else [results]
        dtypes = self.otypes or [None] * len(columns)
        outputs = tuple(_collected(column, shape, dtype) for column, dtype in zip(columns, dtypes, strict=True))
        return outputs if several else outputs[0]
