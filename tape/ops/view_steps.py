"""The steps that lead from a tensor to a view of it.

Each step can take the view's elements from its source (`get`), give the source with those elements replaced (`put`),
and say which strides NumPy's view would have, in elements. Strides decide whether a later reshape is a view or a copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple, Protocol

from tape.ir.types import Shape
from tape.ops.arithmetic import imag, real
from tape.ops.creation import iota
from tape.ops.elementwise import complex_
from tape.ops.indexing import INDEX, Key, scatter, slice_, slice_update
from tape.ops.keys import Selection, select
from tape.ops.shapes import permute_dims, reshaped
from tape.recorder.tensor import Tensor

Strides = tuple[Any, ...]


class Step(Protocol):
    @property
    def shape(self) -> Shape:
        """That of the view."""

    def get(self, source: Tensor) -> Tensor: ...

    def put(self, source: Tensor, view: Tensor) -> Tensor: ...

    def strides(self, source: Strides) -> Strides | None:
        """None if NumPy would have to copy."""


def row_major_strides(shape: Shape) -> Strides:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1][: len(shape)]


def is_row_major(shape: Shape, strides: Strides) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, row_major_strides(shape), strict=True))


class Window(NamedTuple):
    """Any mix of basic indexing, transposing, and adding or dropping axes of size one. Two in a row make one."""

    source: Shape
    starts: tuple[Any, ...]  # the first position on each axis of the source: an integer, or a Tensor of one
    axes: tuple[tuple[int | None, int, int], ...]  # for each axis of the view: the source's axis, a length and a step
    moving: frozenset[int] = frozenset()  # the source's axes whose start may change while the shape stays

    @property
    def shape(self) -> Shape:
        return tuple([length for _, length, _ in self.axes])

    def _slice(self) -> tuple[Key, list[Any], list[int]]:
        """The key and starts of a Slice op, and which axis of the source each axis of its result comes from."""
        kept = {axis: (length, step) for axis, length, step in self.axes if axis is not None}
        key: list[Any] = []
        starts = []
        for axis, start in enumerate(self.starts):
            length, step = kept.get(axis, (INDEX, 1))
            slides = axis in self.moving and type(start) is type(length) is int and step == 1
            moves = length is INDEX or isinstance(start, Tensor) or (slides and length != self.source[axis])
            key.append(length if moves else (start, length, step))
            starts += [start] * moves
        return tuple(key), starts, sorted(kept)

    def get(self, source: Tensor) -> Tensor:
        key, starts, kept = self._slice()
        order = [kept.index(axis) for axis, _, _ in self.axes if axis is not None]
        part = source if key == _whole_key(self.source) else slice_(source, key, starts)
        return reshaped(part if order == sorted(order) else permute_dims(part, order), self.shape)

    def put(self, source: Tensor, view: Tensor, add: bool = False) -> Tensor:
        key, starts, kept = self._slice()
        lengths = {axis: length for axis, length, _ in self.axes if axis is not None}
        order = [list(lengths).index(axis) for axis in kept]
        part = reshaped(view, tuple(lengths.values()))
        part = part if order == sorted(order) else permute_dims(part, order)
        return part if key == _whole_key(self.source) and not add else slice_update(source, part, key, starts, add)

    def strides(self, source: Strides) -> Strides:
        return tuple([0 if axis is None else source[axis] * step for axis, _, step in self.axes])

    def permutes(self) -> bool:
        order = [axis for axis, length, _ in self.axes if axis is not None and length != 1]
        return order != sorted(order)

    def then(self, other: Window) -> Window:
        starts = list(self.starts)
        for (axis, _, step), start in zip(self.axes, other.starts, strict=True):
            if axis is not None:
                starts[axis] = starts[axis] + start * step
        outer = [(None, 1, 1) if axis is None else self.axes[axis] for axis, _, _ in other.axes]
        axes = [(axis, length, a * b) for (axis, _, a), (_, length, b) in zip(outer, other.axes, strict=True)]
        moving = {axis for place in other.moving if (axis := self.axes[place][0]) is not None}
        return Window(self.source, tuple(starts), tuple(axes), self.moving | moving)


def _whole_key(shape: Shape) -> Key:
    return tuple([(0, size, 1) for size in shape])


def selected(source: Shape, selection: Selection) -> Window:
    """The step for a key whose index arrays, if it has any, are scalars."""
    given = iter(selection.starts)
    starts: list[Any] = []
    axes: list[Any] = []
    moving = set()
    for entry in selection.key:
        if entry is None:
            axes.append((None, 1, 1))
        elif entry is INDEX:
            starts.append(next(given))
        else:
            start, length, step = entry if type(entry) is tuple else (next(given), entry, 1)
            axes.append((len(starts), length, step))
            if type(entry) is not tuple:
                moving.add(len(starts))
            starts.append(start)
    for place, index in zip(selection.axes[::-1], selection.indices[::-1], strict=True):
        starts[axes.pop(place)[0]] = Tensor(index._value)
    return Window(source, tuple(starts), tuple(axes), frozenset(moving))


def indexed(source: Shape, key: Any) -> Window:
    return selected(source, select(source, key))


def permuted(source: Shape, order: Sequence[int]) -> Window:
    return Window(source, (0,) * len(source), tuple([(axis % len(source), source[axis], 1) for axis in order]))


class Reshape(NamedTuple):
    """A reshape that splits or merges axes, or with `ravels` NumPy's `ravel`, which copies any gaps away."""

    source: Shape
    shape: Shape
    ravels: bool = False

    def get(self, source: Tensor) -> Tensor:
        return reshaped(source, self.shape)

    def put(self, source: Tensor, view: Tensor) -> Tensor:
        return reshaped(view, self.source)

    def strides(self, source: Strides) -> Strides | None:
        if self.ravels and not is_row_major(self.source, source):
            return None
        # From the last axis back, the source's axes fall into runs that are evenly spaced. No new axis may span two.
        old = [(size, stride) for size, stride in zip(self.source, source, strict=True) if size != 1]
        strides, run, used, spacing = [], 1, 1, 1
        for size in reversed(self.shape):
            if used == run and size != 1:
                if not old:
                    return None
                (run, spacing), used = old.pop(), 1
                while old and old[-1][1] == spacing * run:
                    run *= old.pop()[0]
            strides.append(spacing * used)
            used *= size
        return tuple(strides[::-1]) if used == run and not old else None

    def depends_on_layout(self) -> bool:
        """Whether it would be a copy for a source in another order. One that only splits axes never is."""
        if self.ravels:
            return sum(size != 1 for size in self.source) > 1
        return not set(accumulate(self.source, mul)) <= {1, *accumulate(self.shape, mul)}


def reshaping(source: Shape, shape: Shape) -> Window | Reshape:
    long = [axis for axis, size in enumerate(source) if size != 1]
    if [source[axis] for axis in long] != [size for size in shape if size != 1]:
        return Reshape(source, shape)
    rest = iter(long)
    return Window(source, (0,) * len(source), tuple([(None if n == 1 else next(rest), n, 1) for n in shape]))


def raveling(source: Shape, shape: Shape) -> Reshape:
    return Reshape(source, shape, ravels=True)


class Part(NamedTuple):
    """The real or imaginary part of complex numbers."""

    shape: Shape
    imaginary: bool

    def get(self, source: Tensor) -> Tensor:
        return imag(source) if self.imaginary else real(source)

    def put(self, source: Tensor, view: Tensor) -> Tensor:
        return complex_(real(source), view) if self.imaginary else complex_(view, imag(source))

    def strides(self, source: Strides) -> Strides:
        return tuple([2 * stride for stride in source])


class ReadOnly(NamedTuple):
    """A view that NumPy lets nobody write through, such as a broadcast or a diagonal."""

    source: Shape
    view: tuple[Shape, Callable[[Tensor], Tensor]]  # its shape, and the function that moves the source's elements

    @property
    def shape(self) -> Shape:
        return self.view[0]

    def get(self, source: Tensor) -> Tensor:
        return self.view[1](source)

    def put(self, source: Tensor, view: Tensor) -> Tensor:
        size = math.prod(self.source)
        places = self.get(reshaped(iota(size), self.source))
        return reshaped(scatter(reshaped(source, (size,)), view, [places]), self.source)

    def strides(self, source: Strides) -> Strides:
        return tuple([2 * stride for stride in row_major_strides(tuple([size + 1 for size in self.shape]))])  # gaps


def followed_by(steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """Steps with one more, merged where they can be, so that a write through them touches only what it changes."""
    last = steps[-1] if steps else None
    if isinstance(last, Window) and isinstance(step, Window):
        if not any(isinstance(start, Tensor) for start in (*last.starts, *step.starts)):
            steps, step = steps[:-1], last.then(step)
    elif isinstance(last, Reshape) and isinstance(step, Reshape):
        steps, step = steps[:-1], Reshape(last.source, step.shape)
    if isinstance(step, Window) and step.shape == step.source:
        if all(entry == (axis, step.source[axis], 1) for axis, entry in enumerate(step.axes)):
            return steps
    return (*steps, step)
