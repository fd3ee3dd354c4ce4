"""The ops behind indexing. `tape.ops.keys` turns NumPy's keys into them.

Slice and SliceUpdate do basic indexing. Their attr `key` has an entry for each axis, old or new:

    None                   a new axis of size one
    INDEX                  one position, and the axis goes
    a length               that many positions in a row
    (start, length, step)  fixed positions

The position of an INDEX and the start of a length are inputs, so that changing them compiles nothing.

Gather and the scatters index the axes from `axis` on, with one integer array each, already checked. Scatter writes or
adds, and so is linear. ScatterExtremum keeps the larger or the smaller, and shares all but those traits with it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tape.errors import user_line
from tape.ir.attrs import (
    FALSE,
    SIZE,
    TRUE,
    Attr,
)
from tape.ir.dependence import ALL, Reads
from tape.ir.schema import Draw, Schema, Signature
from tape.ir.types import HALVES, Shape, Type, bool_, broadcast_shapes, float32, int64, type_of
from tape.ir.validation import NonNegative, need, need_integers
from tape.ops.arithmetic import cast
from tape.ops.creation import iota
from tape.ops.shapes import Flags, align_batch, batch_size, moveaxis, reshaped, with_batch
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor, from_numpy, on_host

__all__ = [
    "checked_index",
    "gather",
    "last_writes",
    "scatter",
    "scatter_extremum",
    "slice_",
    "slice_along",
    "slice_update",
]

INDEX = "index"
Key = tuple[Any, ...]


def _slice_type(x: Type, *starts: Type, key: Key) -> Type:
    return x.with_shape(tuple(1 if k is None else k[1] if isinstance(k, tuple) else k for k in key if k != INDEX))


def _written_type(x: Type, values: Type, part: Type) -> Type:
    if (values.shape, values.dtype) != (part.shape, x.dtype):
        raise ValueError(f"cannot write {values} into the {part} part of {x}")
    return x


def _batch_slice(inputs: Sequence[Tensor], batched: Flags, key: Key) -> Tensor:
    x, *starts = inputs
    if not any(batched[1:]):
        return slice_(x, ((0, x.shape[0], 1), *key), starts)
    # One gather, over the axes up to the last that moves. The axes after it are sliced first.
    size, entries = batch_size(inputs, batched), [entry for entry in key if entry is not None]
    count = 1 + max(axis for axis, entry in enumerate(entries) if type(entry) is not tuple)
    part = slice_(x, (*[(0, n, 1) for n in x.shape[: count + batched[0]]], *entries[count:]))
    indices, given = [reshaped(iota(size), (size, *[1] * count))] * batched[0], iter(starts)
    for axis, entry in enumerate(entries[:count]):
        start, length, step = entry if type(entry) is tuple else (next(given), 1 if entry == INDEX else entry, 1)
        if isinstance(start, Tensor):
            start = reshaped(cast(start, int64), (*start.shape, *[1] * count))
        indices.append(start + step * reshaped(iota(length), (length, *[1] * (count - 1 - axis))))
    return reshaped(gather(part, indices), (size, *_slice_type(x.type, key=key).shape))


def _batch_slice_update(inputs: Sequence[Tensor], batched: Flags, key: Key, add: bool) -> Tensor:
    if any(batched[2:]):
        return NotImplemented
    size = batch_size(inputs, batched)
    x, values = with_batch(inputs[0], batched[0], size), with_batch(inputs[1], batched[1], size)
    return slice_update(x, values, ((0, size, 1), *key), inputs[2:], add)


def _sample_slice(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    rows, columns = draw.size(1), draw.size()
    key = (INDEX, None, (columns, (columns + 2) // 2, -2), 2)
    return [draw.array(rows, columns + 1, 3), draw.indices(rows), draw.indices(2)], {"key": key}


def _sample_slice_update(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    (x, *starts), attrs = _sample_slice(draw)
    return [x, draw.array(1, attrs["key"][2][1], 2), *starts], attrs | {"add": draw.choice([False, True])}


def _validate_slice(first: int, inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    entries = [entry for entry in attrs["key"] if entry is not None]
    starts = inputs[first:]
    need(len(entries) == inputs[0].ndim, f"the key has {len(entries)} axes, and the input is {inputs[0]}")
    need(sum(type(e) is not tuple for e in entries) == len(starts), "the key and the inputs that give starts differ")
    need(all(t.ndim == 0 for t in starts), "a start must be a scalar")
    need_integers(starts)
    for entry, size in zip(entries, inputs[0].shape, strict=True):
        start, length, step = entry if type(entry) is tuple else (0, 1 if entry == INDEX else entry, 1)
        ends = (start, start + (length - 1) * step)
        inside = all(non_negative(length * end) and non_negative(length * (size - 1 - end)) for end in ends)
        need(step != 0 and non_negative(length) and inside, f"the slice {entry} does not lie in an axis of size {size}")


def _slice_bounds(first: int, inputs: Sequence[Type], attrs: dict[str, Any]) -> dict[int, Any]:
    axes = zip([entry for entry in attrs["key"] if entry is not None], inputs[0].shape, strict=True)
    return dict(enumerate([n if e == INDEX else n - e + 1 for e, n in axes if type(e) is not tuple], first))


def _key_to_file(op: Signature, attrs: dict[str, Any]) -> dict[str, Any]:
    def named(entry: Any, size: Any) -> Any:
        if type(entry) is not tuple:
            return "new" if entry is None else "index" if entry == INDEX else {"length": entry}
        return "all" if entry == (0, size, 1) else dict(zip(("start", "length", "step"), entry, strict=True))

    sizes = iter(op.inputs[0].shape)
    return attrs | {"key": tuple(named(entry, entry is None or next(sizes)) for entry in attrs["key"])}


def _is_overwrite(op: Signature) -> bool:
    return not op.attrs["add"]


SLICE = Schema(
    "Slice",
    _slice_type,
    kind="movement",
    linear=[(0,)],
    selects=True,
    keeps_layout=True,
    batch=_batch_slice,
    reads_part=True,
    attrs={"key": Attr("slice key")},
    validate=partial(_validate_slice, 1),
    index_bounds=partial(_slice_bounds, 1),
    to_file=_key_to_file,
    sample=_sample_slice,
)
SLICE_UPDATE = Schema(
    "SliceUpdate",
    lambda x, values, *starts, key, add: _written_type(x, values, _slice_type(x, key=key)),
    kind="movement",
    linear=[(0, 1)],
    selects=True,
    writes=True,
    batch=_batch_slice_update,
    attrs={"key": Attr("slice key"), "add": FALSE},
    validate=partial(_validate_slice, 2),
    index_bounds=partial(_slice_bounds, 2),
    to_file=_key_to_file,
    exact=_is_overwrite,
    sample=_sample_slice_update,
)


def slice_(x: Tensor, key: Key, starts: Sequence[Any] = ()) -> Tensor:
    return apply(SLICE, x, *starts, key=key)


def slice_along(x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """A slice of one axis at fixed positions."""
    return slice_(x, tuple((start, length, step) if a == axis else (0, size, 1) for a, size in enumerate(x.shape)))


def slice_update(x: Tensor, values: Tensor, key: Key, starts: Sequence[Any] = (), add: bool = False) -> Tensor:
    """`x` with `values` written, or added, at `key`."""
    return apply(SLICE_UPDATE, x, values, *starts, key=key, add=add)


def gathered_shape(shape: Shape, indices: Sequence[Any], axis: int) -> Shape:
    try:
        picked = broadcast_shapes(*[index.shape for index in indices])
    except ValueError as error:
        raise IndexError(f"the index arrays' {error}") from None
    return (*shape[:axis], *picked, *shape[axis + len(indices) :])


def _gather_type(x: Type, *indices: Type, axis: int) -> Type:
    return x.with_shape(gathered_shape(x.shape, indices, axis))


def _by_example(x: Tensor, indices: Sequence[Tensor], batched: Flags, axis: int) -> tuple[Tensor, list[Tensor]]:
    """Make the batch one more indexed axis, so that each example's indices pick from its own data."""
    return moveaxis(x, 0, axis), align_batch([iota(x.shape[0]), *indices], [True, *batched])


def _batch_gather(inputs: Sequence[Tensor], batched: Flags, axis: int) -> Tensor:
    x, *indices = inputs
    if not any(batched[1:]):
        return gather(x, indices, axis + 1)
    x, indices = _by_example(x, indices, batched[1:], axis) if batched[0] else (x, align_batch(indices, batched[1:]))
    return moveaxis(gather(x, indices, axis), axis, 0)


def _batch_scatter(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], batched: Flags, axis: int, **how: bool
) -> Tensor:
    size = batch_size(inputs, batched)
    x, values = with_batch(inputs[0], batched[0], size), with_batch(inputs[1], batched[1], size)
    if not any(batched[2:]):
        return function(x, values, inputs[2:], axis + 1, **how)
    x, indices = _by_example(x, inputs[2:], batched[2:], axis)
    return moveaxis(function(x, moveaxis(values, 0, axis), indices, axis, **how), axis, 0)


def _sample_gather(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    x = draw.array(draw.size(), draw.size(1), draw.size(1))
    indices = [draw.indices(x.shape[1], draw.size(), 1), draw.indices(x.shape[2], draw.size())]
    return [x, *indices[: draw.choice([1, 2])]], {"axis": 1}


def _sample_scatter(flag: str, draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    (x, *indices), attrs = _sample_gather(draw)
    return [x, draw.array(*gathered_shape(x.shape, indices, 1)), *indices], attrs | {flag: draw.choice([False, True])}


def _validate_gather(first: int, inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    indices = inputs[first:]
    need(0 < len(indices) <= inputs[0].ndim - attrs["axis"], f"{inputs[0]} cannot take {len(indices)} index arrays")
    need_integers(indices)


def _gather_bounds(first: int, inputs: Sequence[Type], attrs: dict[str, Any]) -> dict[int, Any]:
    if 0 in broadcast_shapes(*[t.shape for t in inputs[first:]]):
        return {}
    return dict(zip(range(first, len(inputs)), inputs[0].shape[attrs["axis"] :], strict=False))


GATHER = Schema(
    "Gather",
    _gather_type,
    kind="movement",
    linear=[(0,)],
    selects=True,
    batch=_batch_gather,
    reads_part=True,
    attrs={"axis": Attr("axis", 0)},
    validate=partial(_validate_gather, 1),
    index_bounds=partial(_gather_bounds, 1),
    sample=_sample_gather,
)


def _scatter_schema(name: str, flag: str, default: Attr, function: Callable[..., Tensor], **traits: Any) -> Schema:
    def infer(x: Type, values: Type, *indices: Type, axis: int, **how: bool) -> Type:
        if x.kind == "c" and not traits.get("complex", True):
            raise TypeError(f"complex numbers have no maximum or minimum, and this is {x}")
        return _written_type(x, values, _gather_type(x, *indices, axis=axis))

    return Schema(
        name,
        infer,
        selects=True,
        writes=True,
        batch=partial(_batch_scatter, function),
        attrs={"axis": Attr("axis", 0), flag: default},
        validate=partial(_validate_gather, 2),
        index_bounds=partial(_gather_bounds, 2),
        sample=partial(_sample_scatter, flag),
        **traits,
    )


def _extremum_depends(op: Signature) -> list[Reads]:
    """An element depends on itself, and on any of the values that agree with it on the axes that are not indexed."""
    (x, values, *indices), axis = op.inputs, op.attrs["axis"]
    after = range(axis + len(indices), x.ndim)
    by_values = (*range(axis), *[ALL] * (values.ndim - axis - len(after)), *after)
    return [tuple(range(x.ndim)), by_values, *[(ALL,) * index.ndim for index in indices]]


def gather(x: Tensor, indices: Sequence[Tensor], axis: int = 0) -> Tensor:
    return apply(GATHER, x, *indices, axis=axis)


def scatter(x: Tensor, values: Tensor, indices: Sequence[Tensor], axis: int = 0, add: bool = False) -> Tensor:
    """`x` with `values` added at the indices, or written there with the last write winning."""
    if add and x.dtype in HALVES and any(index.ndim for index in indices):  # float16 cannot count past 2,048
        return cast(scatter(cast(x, float32), cast(values, float32), indices, axis, add), x.dtype)
    return apply(SCATTER, x, values, *indices, axis=axis, add=add)


def scatter_extremum(
    x: Tensor, values: Tensor, indices: Sequence[Tensor], axis: int = 0, largest: bool = True
) -> Tensor:
    """`x` with each element replaced by the largest, or smallest, of itself and the values sent to it. NaN wins."""
    return apply(SCATTER_EXTREMUM, x, values, *indices, axis=axis, largest=largest)


SCATTER = _scatter_schema("Scatter", "add", FALSE, scatter, kind="movement", linear=[(0, 1)], exact=_is_overwrite)
SCATTER_EXTREMUM = _scatter_schema(
    "ScatterExtremum", "largest", TRUE, scatter_extremum, depends=_extremum_depends, complex=False
)


LAST_WRITES = Schema(
    "LastWrites",
    lambda places: type_of(places.shape, bool_),
    arity=1,
    differentiable=False,
    batch=lambda inputs, batched: last_writes(inputs[0]),
    validate=lambda inputs, *_: need(inputs[0].ndim and inputs[0].kind in "iu", "it takes integer vectors"),
)


def last_writes(places: Tensor) -> Tensor:
    """Which entries do not come again later along the last axis."""
    return apply(LAST_WRITES, places)


CHECK_INDEX = Schema(
    "CheckIndex",
    lambda index, *, size, wrap, what, line: type_of(index.shape, int64),
    kind="elementwise",
    arity=1,
    differentiable=False,
    can_fail=True,
    attrs={"size": SIZE, "wrap": TRUE, "what": Attr("text", "index")},
    validate=lambda inputs, *_: need_integers(inputs),
)


def out_of_range(index: int, size: int, what: str) -> IndexError:
    return IndexError(f"{what} {index} is out of bounds for an axis of size {size}")


def checked_index(index: Any, size: int, wrap: bool = True, what: str = "index") -> Tensor:
    """Integers in `range(size)`; with `wrap`, negative ones count from the end.

    Others raise IndexError: now if the values are on the host, and otherwise when a result is read.
    """
    fresh = isinstance(index, np.ndarray) and type(size) is int
    x = as_tensor(index)
    if x.type.kind not in "iu":
        raise IndexError(f"{what} arrays must hold integers, not {x.dtype}")
    values = x._value.data if fresh else on_host(x) if type(size) is int else None
    if values is None:
        return apply(CHECK_INDEX, x, size=size, wrap=wrap, what=what, line=user_line())
    if values.dtype == int64 and values.size and (unsigned := values.view(np.uint64)).item(unsigned.argmax()) < size:
        return x  # read as unsigned, a negative index is huge, so one pass checks both ends
    low, high = (int(values.min()), int(values.max())) if values.size else (0, -1)
    if high >= size or low < (-size if wrap else 0):
        raise out_of_range(high if high >= size else low, size, what)
    return from_numpy(values.astype(int64) % size) if low < 0 else cast(x, int64)


def flat_places(indices: Sequence[Tensor], sizes: Shape) -> Tensor:
    """The row-major position that each combination of indices names, as a vector."""
    places = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=False):
        places = places * size + index
    return reshaped(places, (places.size,))
