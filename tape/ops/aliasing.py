"""Writing to tensors as NumPy does, and asking what they share. `tape.ops.storage` tracks bases and views."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import numpy as np

from tape.ops import keys
from tape.ops.storage import Storage, as_array, make_current, overlap, stored, taken
from tape.ops.view_steps import ReadOnly, followed_by, indexed, is_row_major
from tape.recorder import layout
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor


def is_contiguous(x: Tensor) -> bool:
    """Whether NumPy would surely hold a tensor in row-major order, with no gaps."""
    if x._storage is None:
        return not layout.may_be_permuted(x._value, thread.log)
    x._storage.live_views()
    return x._storage.row_major and (x._link is None or is_row_major(x.shape, x._link.place.strides))


def share_memory(a: Any, b: Any) -> bool:
    """Whether a write to one of two tensors, or NumPy arrays, could change the other."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
    if a is b or a._storage is None or a._storage is not b._storage:
        return a is b and not a._is_scalar()
    storage = a._storage
    places = [storage.place_of(x._link) for x in (a, b)]
    return places[0].storage is places[1].storage and overlap(places)


def written_base(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """For a view whose memory has been written: its base, and the function that takes the view from a tensor."""
    base = x._storage.base() if x._origin and x._storage is not None and x._link is not None else None
    return None if base is None else (base, functools.partial(taken, steps=x._link.place.steps))


def like(x: Tensor, copy: Tensor) -> Tensor:
    """Make a copy of `x` an array, unless `x` is a scalar."""
    return copy if copy._value.type.ndim or x._is_scalar() else as_array(copy)


def prepare(x: Tensor) -> Tensor:
    """Get ready to write to a tensor that has a storage, before its new values are computed. It gives the base."""
    base: Any = x
    if x._link is not None:
        x._storage.live_views()  # a reshape that is a copy moves to a storage of its own
        storage, place = x._storage, x._link.place
        if ReadOnly in map(type, place.steps):
            raise ValueError(
                "this tensor is a read-only view, as a broadcast, a diagonal and sliding windows are in NumPy. Write "
                "to a copy, made with .copy(), or to the tensor that it came from."
            )
        base = storage.base()
        if len(storage.settle()) == 1 and base is None and not storage.rivals():
            # Nothing else can see the write, so it becomes a base.
            Storage(x).row_major = storage.row_major and is_row_major(x.shape, place.strides)
            return x
        if base is None:
            base = storage.rebuilt_base()
    if x._storage.watched:
        x._storage.join_watched(base)
    return base


def replace(x: Tensor, base: Tensor, result: Tensor) -> None:
    """`x[...] = result` for a new result of the same type, given the base from `prepare`."""
    if x is base:
        return x._rebind(result)
    base._rebind(stored(base, x._link.place.steps, result))
    make_current(x, result)


def write(x: Tensor, key: Any, values: Any, add: bool = False) -> None:
    """`x[key] = values`, or with `add` `np.add.at(x, key, values)`."""
    if x._storage is None:
        if x._is_scalar():
            raise TypeError(
                f"a {x.type} scalar cannot be written to: elements, full reductions and results of ops on scalars are "
                "immutable, as in NumPy. Write to the array that it came from, or make an array with ad.array(x)."
            )
        return x._rebind(keys.written(x, key, values, add))
    if isinstance(values, Tensor) and values._storage is x._storage and (link := values._link) and not add:
        if link.argument is key and link.parent is x._link and link.make is indexed:
            return None  # `x[key] += v` has already written through the view that it now stores
    base = prepare(x)
    step = indexed(x.shape, key) if x is not base and keys.is_basic(key) else None
    if step is None or math.prod(step.shape) in (0, x.size):
        return replace(x, base, keys.written(x, key, values, add))
    values = keys.fitted(values, x, step.shape)
    base._rebind(stored(base, followed_by(x._link.place.steps, step), values, add))


class isolated:
    """A block in which tensors share nothing with their bases and views, and after which their updates are undone.

    It gives a dict, which ends up with a tensor that has the updated Value for the id of each one that was updated.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.states: list[tuple[Any, ...]] = []
        self.tensors = tensors
        self.updated: dict[int, Tensor] = {}

    def __enter__(self) -> dict[int, Tensor]:
        for x in self.tensors:
            value, storage = x._value, x._storage
            if storage is None or not (x._link or storage.has_views()):
                self.states.append((x, value, x._origin, None, None, None))
                continue
            self.states.append((x, value, x._origin, storage, x._link, storage.views))
            storage.lent += 1
            x._storage = None
            as_array(x)
        return self.updated

    def __exit__(self, *exception: object) -> None:
        for x, value, origin, storage, link, views in reversed(self.states):
            inner, changed = x._storage, x._value is not value
            if changed:
                twin = self.updated[id(x)] = Tensor(x._value)
            if inner is not None and (changed or storage is not None):  # the views taken in the block stay behind
                inner.detach()
                x._storage = None
                if changed:
                    twin._storage, twin._link, inner.base = inner, None, ref(twin)
            if storage is not None:
                storage.lent -= 1
                x._storage, x._link = storage, link
                if link is not None and storage.views is not views:
                    storage.views.append(ref(x))
            x._value, x._origin = value, origin
            if inner is not None and not value.type.ndim:
                as_array(x)
