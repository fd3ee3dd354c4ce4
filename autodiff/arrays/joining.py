"""Joining tensors, splitting them, and adding or removing parts."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from autodiff.arrays.creation import arange, linspace
from autodiff.arrays.operands import along, concrete
from autodiff.arrays.shapes import atleast_1d, atleast_2d, atleast_3d
from tape import ops
from tape.ir.types import promote
from tape.ops import concat
from tape.ops.arithmetic import promoted
from tape.ops.sorting import lines
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "append", "array_split", "block", "c_", "column_stack", "concat", "concatenate", "delete", "dsplit", "dstack",
    "hsplit", "hstack", "insert", "r_", "split", "stack", "trim_zeros", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _in_dtype(arrays: Sequence[Any], dtype: Any) -> Sequence[Any]:
    return arrays if dtype is None else [ops.asarray(x, dtype) for x in arrays]


def concatenate(arrays: Sequence[Any], /, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    return concat(_in_dtype(arrays, dtype), axis)


def stack(arrays: Sequence[Any], /, axis: int = 0, *, dtype: Any = None) -> Tensor:
    """Arrays of one shape, joined along a new axis."""
    return ops.stack(_in_dtype(arrays, dtype), axis)


def vstack(arrays: Sequence[Any], /, *, dtype: Any = None) -> Tensor:
    """The arrays one below another. Vectors are rows."""
    return concatenate([atleast_2d(x) for x in arrays], 0, dtype=dtype)


def hstack(arrays: Sequence[Any], /, *, dtype: Any = None) -> Tensor:
    """The arrays side by side: along the second axis, or the first for vectors."""
    parts = [atleast_1d(x) for x in arrays]
    return concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0, dtype=dtype)


def dstack(arrays: Sequence[Any], /) -> Tensor:
    """The arrays joined along the third axis."""
    return concat([atleast_3d(x) for x in arrays], 2)


def _columns(x: Tensor) -> Tensor:
    return x if x.ndim > 1 else ops.reshaped(x, (x.size, 1))


def column_stack(arrays: Sequence[Any], /) -> Tensor:
    """The arrays side by side. Vectors are columns."""
    return concat([_columns(as_tensor(x)) for x in arrays], 1)


def block(arrays: Any, /) -> Tensor:
    """One tensor from nested lists of blocks. The innermost lists are joined along the last axis."""
    parts, depth = _block(arrays)
    return parts if depth else ops.copy(parts)


def _block(arrays: Any) -> tuple[Tensor, int]:
    if isinstance(arrays, tuple):
        raise TypeError("block takes nested lists, not tuples")
    if not isinstance(arrays, list):
        return as_tensor(arrays), 0
    found = [_block(item) for item in arrays]
    if len({depth for _, depth in found}) != 1:
        raise ValueError("the lists of blocks must not be empty, and must all be nested equally deep")
    depth = found[0][1] + 1
    ndim = max(depth, *[x.ndim for x, _ in found])
    return concat([ops.array(x, copy=None, ndmin=ndim) for x, _ in found], -depth), depth


class _Joiner:
    """`r_[x, 0, 1:4]` joins along the first axis, and `c_[x, y]` side by side. A slice is a range."""

    def __init__(self, shaped: Callable[[Tensor], Tensor], axis: int) -> None:
        self.shaped, self.axis = shaped, axis

    def __getitem__(self, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, str) for item in items):
            raise TypeError("r_ and c_ take no string directives. Use ad.concat with an axis.")
        parts = promoted(promote, *[_range(item) if isinstance(item, slice) else item for item in items])
        return concat([self.shaped(x) for x in parts], self.axis)


def _range(item: slice) -> Tensor:
    start = 0 if item.start is None else item.start
    if isinstance(item.step, complex):
        return linspace(start, item.stop, int(abs(item.step)))
    return arange(start, item.stop, item.step)


r_, c_ = _Joiner(atleast_1d, 0), _Joiner(_columns, -1)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis, without that axis."""
    x, axis = lines(x, axis)
    return tuple(x[along(axis, index)] for index in range(x.shape[axis]))


def array_split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`x` cut along an axis at the given positions, or into so many parts of nearly equal length."""
    x, axis = lines(x, axis)
    length, cuts = x.shape[axis], concrete(indices_or_sections).tolist()
    if not isinstance(cuts, list):
        if cuts <= 0:
            raise ValueError(f"the number of sections must be positive, and is {cuts}")
        size, longer = divmod(length, int(cuts))
        cuts = list(accumulate(size + (index < longer) for index in range(int(cuts) - 1)))
    spans = [range(length)[start:stop] for start, stop in pairwise([0, *cuts, length])]
    return [x[along(axis, slice(span.start, span.stop) if span else slice(0))] for span in spans]


def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`x` cut along an axis at the given positions, or into so many equal parts."""
    parts = array_split(x, indices_or_sections, axis)
    if parts[0].shape != parts[-1].shape and concrete(indices_or_sections).ndim == 0:
        raise ValueError(f"axis {axis} of {as_tensor(x).type} has no {len(parts)} equal parts. Use ad.array_split.")
    return parts


def vsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the first of two or more axes."""
    normalize_axis_index(1, as_tensor(x).ndim, "vsplit")
    return split(x, indices_or_sections, 0)


def hsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the second axis, or the first of a vector."""
    return split(x, indices_or_sections, 1 if as_tensor(x).ndim > 1 else 0)


def dsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the third axis."""
    return split(x, indices_or_sections, 2)


def append(x: Any, /, values: Any, axis: int | None = None) -> Tensor:
    """`x` and then `values`, along an axis or both flattened."""
    return concat([x, values], axis)


def _positions(obj: Any) -> Any:
    return obj if isinstance(obj, slice | list | tuple) else concrete(obj)


def delete(x: Any, /, obj: Any, axis: int | None = None) -> Tensor:
    """`x` without the positions along an axis that a slice, indices or a mask name."""
    x, axis = lines(x, axis)
    return x[along(axis, np.delete(np.arange(x.shape[axis]), _positions(obj)))]


def insert(x: Any, /, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """`x` with `values` put in before the given positions along an axis."""
    x, axis = lines(x, axis)
    length, values, obj = x.shape[axis], ops.asarray(values, x.dtype), _positions(obj)
    places = np.arange(length)[obj] if isinstance(obj, slice) else np.asarray(obj)
    places = np.flatnonzero(places) if places.dtype == bool else places
    count = places.size
    if count == 1:  # then there may be any number of values
        values = ops.array(values, copy=None, ndmin=x.ndim)
        values = values if places.ndim else ops.moveaxis(values, 0, axis)
        count, places = values.shape[axis], places.reshape(())
    values = ops.broadcast_to(values, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    order = np.insert(np.arange(length), places if count else [], np.arange(length, length + count))
    return concat([x, values], axis)[along(axis, order)]


def trim_zeros(x: Any, /, trim: str = "fb") -> Tensor:
    """`x` without the slices of zeros at the front ("f") and back ("b") of each axis."""
    x = as_tensor(x)
    if set(trim.lower()) - set("fb"):
        raise ValueError(f'trim must be "f", "b" or "fb", not {trim!r}')
    front, back = "f" in trim.lower(), "b" in trim.lower()
    found = np.nonzero(x._array())
    return x[
        tuple(slice(i.min() if front else 0, i.max() + 1 if back else None) if i.size else slice(0) for i in found)
    ]
