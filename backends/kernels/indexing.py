import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem, itemgetter
from typing import Any

import numpy as np
from jax import lax

from backends.kernels.products import LONG
from backends.kernels.shapes import SHARED, shared
from backends.numpy.plan import Write
from backends.registry import NUMPY, XLA, Array, Bound, binder, by_platform, kernel, require
from tape.ir.schema import Signature
from tape.ops.indexing import INDEX, Key, out_of_range

try:  # the loop behind `csc_array @ array`, whose public form takes longer to set up than to run, and makes a copy
    from scipy.sparse._sparsetools import csc_matvecs
except ImportError:
    csc_matvecs = None

CROWD, SAMPLING = 1 << 12, 16  # a long scatter that has more terms for one place adds in double precision


def _fixed(entry: tuple[int, int, int]) -> slice:
    start, length, step = entry
    stop = start + length * step
    return slice(start, None if step < 0 and stop < 0 and length else stop, step)


def _locator(key: Key) -> Callable[..., tuple]:
    """A function from a slice's starts to NumPy's key. The `...` makes even one element come as an array."""
    template: list[Any] = [*[_fixed(entry) if isinstance(entry, tuple) else None for entry in key], ...]
    moving = [(place, entry) for place, entry in enumerate(key) if entry is not None and not isinstance(entry, tuple)]

    if not moving:
        fixed = tuple(template)
        return lambda: fixed
    if key[0] == INDEX and len(moving) == 1:
        rest = tuple(template[1:])
        return lambda start: (int(start), *rest)

    def locate(*starts: Array) -> tuple:
        entries = template.copy()
        for (place, entry), start in zip(moving, map(int, starts), strict=True):
            entries[place] = start if entry == INDEX else slice(start, start + entry)
        return tuple(entries)

    return locate


def _place(xp: Any, *starts: Array, key: Key, add: bool = False) -> tuple:
    return _locator(key)(*starts)


def _slice_of_any_size(xp: Any, x: Array, *starts: Array, key: Key) -> Array:
    part = x[_locator(key)(*starts)]
    return part if _may_be_view(part, x) else part.copy()


def _may_be_view(part: Any, x: Any) -> bool:
    """A small view would keep all of `x` alive, and stop later writes from being done in place."""
    return 4 * part.nbytes > x.nbytes


@binder("Slice", backend=NUMPY, any_size=_slice_of_any_size)
def slice_on_numpy(xp: Any, signature: Signature) -> Bound:
    key, (x, *starts) = signature.attrs["key"], signature.inputs
    locate = _locator(key)
    read: Bound = lambda x, *starts: x[locate(*starts)]  # noqa: E731
    if not starts:
        read = itemgetter(locate())
    elif key == (INDEX, *[(0, size, 1) for size in x.shape[1:]]):
        read = getitem
        if x.ndim == 1:  # one of NumPy's scalars
            return read
    return read if _may_be_view(signature, x) else lambda *operands: read(*operands).copy()


def _add_into(x: np.ndarray, place: Any, values: Array) -> None:
    part = x[place]
    np.add(part, values, out=part)


@binder("SliceUpdate", backend=NUMPY, passes=3, any_size=_place)
def slice_update_on_numpy(xp: Any, signature: Signature) -> Any:
    write: Any = _add_into if signature.attrs["add"] else np.ndarray.__setitem__
    return Write(_locator(signature.attrs["key"]), write)


def _box(key: Key, starts: Sequence[Array]) -> tuple[list[Any], list[int], list[int]]:
    """Per axis of the sliced array: the first position that a slice touches, its length, and its step."""
    given = iter(starts)
    entries = [
        entry if isinstance(entry, tuple) else (next(given), 1 if entry == INDEX else entry, 1)
        for entry in key
        if entry is not None
    ]
    corner = [start + (length - 1) * step if step < 0 else start for start, length, step in entries]
    return corner, [length for _, length, _ in entries], [step for _, _, step in entries]


def _stride(step: int) -> int:
    return -step if step < 0 else step  # an unknown size has no `abs`


def _spans(lengths: list[int], steps: list[int]) -> list[int]:
    return [(length - 1) * _stride(step) + 1 for length, step in zip(lengths, steps, strict=True)]


def _corner(corner: list[Any]) -> list[Array]:
    return [np.int64(start) if isinstance(start, int) else start for start in corner]


@binder("Slice", backend=XLA)
def slice_on_xla(xp: Any, signature: Signature) -> Bound:
    def read(x: Array, *starts: Array) -> Array:
        if signature.type.size == 0:
            return xp.zeros(signature.type.shape, x.dtype)
        corner, lengths, steps = _box(signature.attrs["key"], starts)
        spans = _spans(lengths, steps)
        if starts:
            x, corner = lax.dynamic_slice(x, _corner(corner), spans, allow_negative_indices=False), [0] * x.ndim
        x = lax.slice(x, corner, [c + span for c, span in zip(corner, spans, strict=True)], list(map(_stride, steps)))
        return lax.rev(x, [axis for axis, step in enumerate(steps) if step < 0]).reshape(signature.type.shape)

    return read


@binder("SliceUpdate", backend=XLA)
def slice_update_on_xla(xp: Any, signature: Signature) -> Bound:
    add = signature.attrs["add"]

    def write(x: Array, values: Array, *starts: Array) -> Array:
        if values.size == 0:
            return x
        corner, lengths, steps = _box(signature.attrs["key"], starts)
        spans, zero = _spans(lengths, steps), np.zeros((), x.dtype)
        values = lax.rev(values.reshape(lengths), [axis for axis, step in enumerate(steps) if step < 0])
        gaps = [(0, 0, _stride(step) - 1) for step in steps]
        if add and not starts and (type(x.size) is not int or 2 * values.size > x.size):  # a pad fuses with others
            margins = zip(corner, spans, x.shape, gaps, strict=True)
            return x + lax.pad(values, zero, [(c, size - c - span, gap[2]) for c, span, size, gap in margins])
        new = lax.pad(values, zero, gaps) if spans != lengths else values
        if add or spans != lengths:
            old = lax.dynamic_slice(x, _corner(corner), spans, allow_negative_indices=False)
            new = old + new if add else xp.where(lax.pad(xp.ones(lengths, bool), False, gaps), new, old)
        return lax.dynamic_update_slice(x, new, _corner(corner), allow_negative_indices=False)

    return write


def _merged(x: Array, indices: Sequence[Array], axis: int) -> tuple[Array, Array]:
    """`x` with its indexed axes as one, and one index into that. Both libraries are several times faster so."""
    if len(indices) == 1:
        return x, indices[0]
    sizes, place = x.shape[axis : axis + len(indices)], indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        place = place * size + index
    return x.reshape(*x.shape[:axis], math.prod(sizes), *x.shape[axis + len(indices) :]), place


@kernel("Gather", backend=NUMPY, passes=2, library=True)
def gather_on_numpy(xp: Any, x: Array, *indices: Array, axis: int) -> Array:
    if x.flags.c_contiguous:
        x, place = _merged(x, indices, axis)
        return x.take(place, axis)
    return np.array(x[(slice(None),) * axis + indices], copy=None if any(i.ndim for i in indices) else True)


def _by_elements(xp: Any, x: Array, place: Array, axis: int) -> tuple[Array, Array, int]:
    """An index into the last axis, as one into the flattened array. XLA would transpose, and go column by column."""
    if not 0 < axis == x.ndim - 1 or type(x.size) is not int or not x.size:
        return x, place, axis
    starts = xp.arange(0, x.size, x.shape[axis]).reshape(*x.shape[:axis], *[1] * place.ndim)
    return x.reshape(-1), starts + place, 0


@kernel("Gather", backend=XLA)
def gather_on_xla(xp: Any, x: Array, *indices: Array, axis: int) -> Array:
    x, place = _merged(x, indices, axis)
    if x.shape[axis] == 0:  # then there are no indices, or a check has failed
        x = xp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)

    def read(x: Array, place: Array, axis: int = axis) -> Array:
        return x.at[(*[slice(None)] * axis, place)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return by_platform(read, cpu=lambda x, place: read(*_by_elements(xp, x, place, axis)))(x, place)


def _may_drift(ufunc: np.ufunc | None, x: Array, place: Array) -> bool:
    """Whether there are enough terms for a running sum in single precision to be off: three million are, by 3%."""
    return type(place.size) is int and place.size > LONG and ufunc is np.add and x.dtype.char in "fF"


def _is_crowded(xp: Any, place: Array) -> Array:
    """Whether some place gets many terms, judged by a sample. Its steps are irregular, as the places may repeat."""
    block = xp.arange(place.size // SAMPLING, dtype=np.int64)
    bins = 1 << (len(block) // 32).bit_length()
    sample = place.reshape(-1)[SAMPLING * block + (block * 0x9E3779B1 >> 28 & SAMPLING - 1)] & bins - 1
    return (np.bincount(sample) if xp is np else xp.bincount(sample, length=bins)).max() > CROWD // SAMPLING


def _widened(x: Array) -> Array:
    return x.astype(np.promote_types(x.dtype, np.float64))


def _add_rows(lines: np.ndarray, place: np.ndarray, values: np.ndarray) -> None:
    """A product with a sparse matrix adds whole rows, ten times faster than `np.add.at`, but checks nothing."""
    count, width = len(place), lines.shape[1]
    unsigned = place.view(np.uint64)
    if unsigned.item(unsigned.argmax()) >= len(lines) or values.size != count * width:
        raise IndexError("a scatter's indices do not fit its arrays")
    ones = shared(1, lines.dtype, count) if count <= SHARED else np.ones(count, lines.dtype)
    csc_matvecs(len(lines), count, width, np.arange(count + 1), place, ones, values.ravel(), lines.reshape(-1))


def _as_rows(x: np.ndarray, key: tuple) -> tuple[np.ndarray, np.ndarray]:
    """A contiguous array as a matrix, and the rows of that which the key names."""
    if len(key) == 1:
        return x.reshape(len(x), -1), key[0].ravel()
    axis = sum(type(entry) is slice for entry in key)
    merged, place = _merged(x, key[axis:], axis)
    starts = merged.shape[axis] * np.arange(math.prod(x.shape[:axis]))[:, None] if axis else 0
    return x.reshape(-1, math.prod(merged.shape[axis + 1 :])), (starts + place.ravel()).ravel()


def _combine_at(ufunc: np.ufunc, x: np.ndarray, key: tuple, values: Array) -> None:
    """`ufunc.at(x, key, values)`, which is itself ten times faster along one axis than along several."""
    if not x.flags.c_contiguous or values.size < 32 or (x.ndim == 1 and values.ndim == 1 and values.size <= LONG):
        ufunc.at(x, key, values)
        return
    lines, place = _as_rows(x, key)
    if _may_drift(ufunc, x, place) and _is_crowded(np, place):
        _combine_at(ufunc, wide := _widened(x), key, _widened(values))
        x[...] = wide
    elif (width := lines.shape[1]) == 1:
        ufunc.at(x.reshape(-1), place, values.ravel())
    elif ufunc is np.add and x.dtype.char in "fd" and csc_matvecs is not None:
        _add_rows(lines, place.astype(np.int64, copy=False), values)
    else:
        ufunc.at(x.reshape(-1), (place[:, None] * width + np.arange(width)).ravel(), values.ravel())


def _overwrite(x: np.ndarray, place: tuple, values: Array) -> None:
    x[place] = np.asarray(values, order="C")


def _combiner(attrs: Mapping[str, Any]) -> np.ufunc | None:
    """How a scatter's values meet what is there. With None, they replace it."""
    if "largest" in attrs:
        return np.maximum if attrs["largest"] else np.minimum
    return np.add if attrs["add"] else None


@binder("Scatter", "ScatterExtremum", backend=NUMPY, passes=4, library=True, halves=True, any_size=True)
def scatter_on_numpy(xp: Any, signature: Signature) -> Any:
    before, ufunc = (slice(None),) * signature.attrs["axis"], _combiner(signature.attrs)

    def locate(*indices: Array) -> tuple:
        # NumPy writes in memory order, so "last" means row-major only for contiguous indices.
        return (*before, *[np.asarray(index, order="C") for index in indices])

    return Write(locate, _overwrite if ufunc is None else partial(_combine_at, ufunc))


@kernel("Scatter", "ScatterExtremum", backend=XLA, halves=True)
def scatter_on_xla(xp: Any, x: Array, values: Array, *indices: Array, axis: int, **how: bool) -> Array:
    if values.size == 0 or x.size == 0:
        return x
    (merged, place), ufunc = _merged(x, indices, axis), _combiner(how)
    may_drift = _may_drift(ufunc, x, place)
    crowded = may_drift and _is_crowded(xp, place)
    if ufunc is None and place.ndim:  # XLA lets any write win, so send the others out of bounds
        place = xp.where(last_writes(xp, place.reshape(-1)).reshape(place.shape), place, merged.shape[axis])
    if ufunc is not None:
        merged, place, axis = _by_elements(xp, merged, place, axis)

    def write(old: Array, new: Array) -> Array:
        at = old.at[(*[slice(None)] * axis, place)]
        method = at.set if ufunc is None else at.min if ufunc is np.minimum else at.max
        method = at.add if ufunc is np.add and x.dtype != bool else method
        return method(new, mode="drop" if ufunc is None else "promise_in_bounds", wrap_negative_indices=False)

    def write_widely(old: Array, new: Array) -> Array:
        return write(_widened(old), _widened(new)).astype(x.dtype)

    if not may_drift:
        return write(merged, values).reshape(x.shape)
    careful = partial(lax.cond, crowded, write_widely, write)
    return by_platform(careful, tpu=write)(merged, values).reshape(x.shape)  # a TPU has no double precision


@kernel("LastWrites", passes=20)
def last_writes(xp: Any, places: Array) -> Array:
    order = xp.argsort(places, axis=-1, stable=True)
    ordered = xp.take_along_axis(places, order, -1)
    ends = xp.concatenate([ordered[..., 1:] != ordered[..., :-1], xp.ones_like(ordered[..., :1], bool)], -1)
    return xp.take_along_axis(ends, xp.argsort(order, axis=-1), -1)


@kernel("CheckIndex", passes=8, range_check=True)
def check_index(xp: Any, index: Array, *, size: int, wrap: bool, what: str) -> Array:
    wide = index.astype(np.int64)
    if xp is np and wide.ndim and wide.size and (unsigned := wide.view(np.uint64)).item(unsigned.argmax()) < size:
        return wide  # read as unsigned, a negative index is huge, so one pass checks both ends
    valid = (wide < size) & (wide >= (-size if wrap and index.dtype.kind == "i" else 0))
    require(xp, valid, lambda: out_of_range(np.asarray(index)[~valid][0], size, what))
    return xp.where(valid, xp.where(wide < 0, wide + size, wide), 0)
