"""Max pooling and its gradient without the array of all windows, for XLA on a CPU.

XLA would write out that array, and the mask of the elements that win. Here each of the three steps reads the image.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from backends.constants import is_zeros
from backends.passes.rewriter import Rewriter
from backends.registry import Array, apart, kernel
from tape.ir.graph import Graph, Node
from tape.ir.schema import Schema
from tape.ir.types import Type
from tape.ops.arithmetic import CAST, EQUAL, NOT_EQUAL, OR, WHERE
from tape.ops.control import AFTER
from tape.ops.reductions import MAX, SUM, kept_shape
from tape.ops.shapes import RESHAPE
from tape.ops.windows import FRAME, OVERLAP_ADD

MIN_SIZE, MAX_TAPS = 1 << 13, 64  # elements of the image, and of one window


class Window(NamedTuple):
    """The windows along one axis of an image."""

    axis: int
    size: int
    stride: int
    number: int


Windows = tuple[Window, ...]


def _pooled_type(x: Type, *others: Type, windows: Windows) -> Type:
    numbers = {window.axis: window.number for window in windows}
    return x.with_shape(tuple(numbers.get(axis, size) for axis, size in enumerate(x.shape)))


POOL = Schema("MaxPool", _pooled_type, listed=False)
TIES = Schema("MaxPoolTies", _pooled_type, listed=False)  # from the image and the maxima
# From those two and a share for each window: for each element, the sum of the shares of the windows that it wins.
UNPOOL = Schema("MaxUnpool", lambda x, top, shares, windows: x, listed=False)


def _cut(x: Array, parts: dict[int, slice]) -> Array:
    return x[tuple(parts.get(axis, slice(None)) for axis in range(x.ndim))]


def _taps(x: Array, windows: Windows) -> Iterator[Array]:
    """For each place within a window, the element that every window has there."""
    for place in np.ndindex(*[window.size for window in windows]):
        pairs = zip(windows, place, strict=True)
        yield _cut(x, {w.axis: slice(i, i + (w.number - 1) * w.stride + 1, w.stride) for w, i in pairs})


def _wins(x: Array, top: Array) -> Array:
    return (x == top) | (x != x)


@kernel(POOL)
def _pool(xp: Any, x: Array, *, windows: Windows) -> Array:
    return apart(xp, functools.reduce(xp.maximum, _taps(x, windows)))


@kernel(TIES)
def _ties(xp: Any, x: Array, top: Array, *, windows: Windows) -> Array:
    one, zero = x.dtype.type(1), x.dtype.type(0)
    return apart(xp, sum(xp.where(_wins(tap, top), one, zero) for tap in _taps(x, windows)))


@kernel(UNPOOL)
def _unpool(xp: Any, x: Array, top: Array, shares: Array, *, windows: Windows) -> Array:
    """The image is cut into blocks of one stride. The windows that reach a block start in it or a few before it."""
    blocks = {w.axis: -(-x.shape[w.axis] // w.stride) for w in windows}
    reaches = {w.axis: -(-w.size // w.stride) for w in windows}

    def padded(array: Array, margins: dict[int, tuple[int, int]]) -> Array:
        widths = [margins.get(axis, (0, 0)) for axis in range(x.ndim)]
        return apart(xp, xp.pad(array, widths)) if any(map(any, widths)) else array

    def in_blocks(array: Array, inner: list[int]) -> Array:
        sizes = {w.axis: (array.shape[w.axis] // size, size) for w, size in zip(windows, inner, strict=True)}
        return array.reshape(*itertools.chain(*[sizes.get(axis, (size,)) for axis, size in enumerate(array.shape)]))

    whole = padded(x, {w.axis: (0, blocks[w.axis] * w.stride - x.shape[w.axis]) for w in windows})
    margins = {w.axis: (reaches[w.axis] - 1, blocks[w.axis] - w.number) for w in windows}
    top, shares, total = padded(top, margins), padded(apart(xp, shares), margins), 0
    for steps in np.ndindex(*reaches.values()):
        starts = {w.axis: reaches[w.axis] - 1 - step for w, step in zip(windows, steps, strict=True)}
        parts = {axis: slice(start, start + blocks[axis]) for axis, start in starts.items()}
        its_top, its_share = (in_blocks(_cut(array, parts), [1] * len(windows)) for array in (top, shares))
        wins = _wins(in_blocks(whole, [w.stride for w in windows]), its_top)
        for index, (w, step) in enumerate(zip(windows, steps, strict=True)):
            if (inside := w.size - step * w.stride) < w.stride:  # the window ends within the block
                wins &= (np.arange(w.stride) < inside).reshape(-1, *[1] * (wins.ndim - w.axis - index - 2))
        total = total + xp.where(wins, its_share, 0)
    return _cut(apart(xp, total).reshape(whole.shape), {w.axis: slice(x.shape[w.axis]) for w in windows})


def with_direct_pooling(graph: Graph) -> Graph:
    if not any(node[0].schema is MAX and graph.nodes[node[1]][0].schema is FRAME for node in graph.body):
        return graph
    return _Pooler(graph.nodes[: graph.arity]).rewrite(graph)


def _inner_axes(windows: Windows) -> tuple[int, ...]:
    """In the array of all windows, the axes that run within one."""
    return tuple(window.axis + index + 1 for index, window in enumerate(windows))


class _Pooler(Rewriter):
    """It knows the ops of a maximum over frames, and those that the rules of the two record."""

    __slots__ = ()

    def add(self, node: Node) -> int:
        rule = {MAX: self._maximum, SUM: self._count, OVERLAP_ADD: self._gradient}.get(node[0].schema)
        result = rule(node) if rule else None
        return result if result is not None and self.type(result) is node[0].type else super().add(node)

    def _maximum(self, node: Node) -> int | None:
        found = self._framed(node[1], node[0].attrs["axes"])
        return found and self.op(POOL, found[0], windows=found[1])

    def _count(self, node: Node) -> int | None:
        found = self._winners(self.operand_of(CAST, node[1]), node[0].attrs["axes"])
        return found and self.op(TIES, *found[:2], windows=found[2])

    def _gradient(self, node: Node) -> int | None:
        strides, axes = [], []
        while node[0].schema is OVERLAP_ADD:
            strides.append(node[0].attrs["stride"])
            axes.append(node[0].attrs["axis"] + 1)
            node = self.nodes[node[1]]
        if node[0].schema is not WHERE or not (found := self._winners(node[1], tuple(axes))):
            return None
        (op, winners, shares, otherwise), (x, top, windows) = node, found
        is_per_window = self.type(shares) is op.type.with_shape(kept_shape(self.type(winners).shape, tuple(axes)))
        if not is_per_window or op.inputs[2].ndim or not is_zeros(self.nodes, otherwise):
            return None
        if [window.stride for window in windows] != strides or op.type.dtype != self.type(x).dtype:
            return None
        return self.op(UNPOOL, x, top, self.shaped(RESHAPE, shares, self.type(top).shape), windows=windows)

    def _framed(self, position: int, axes: tuple[int, ...]) -> tuple[int, Windows] | None:
        """The image and its windows, if this is the array of all of those and `axes` run within one."""
        windows: Windows = ()
        for index in reversed(range(len(axes))):
            op = self.nodes[position][0]
            if op.schema is not FRAME:
                return None
            axis, position = op.attrs["axis"], self.nodes[position][1]
            windows = (Window(axis - index, op.attrs["size"], op.attrs["stride"], op.type.shape[axis]), *windows)
        x = self.type(position)
        is_suitable = x.dtype.char in "fd" and x.size >= MIN_SIZE and math.prod(w.size for w in windows) <= MAX_TAPS
        is_ordered = all(a.axis < b.axis for a, b in itertools.pairwise(windows))
        if not (axes and is_suitable and is_ordered and _inner_axes(windows) == axes):
            return None
        # After is a barrier. Without it, what makes an element would be computed for each window that has it.
        return self.op(AFTER, position) if any(w.size > w.stride for w in windows) else position, windows

    def _winners(self, position: int | None, axes: tuple[int, ...]) -> tuple[int, int, Windows] | None:
        """The image, the maxima and the windows, if this is `(frames == maxima) | (frames != frames)`."""
        if position is None or self.nodes[position][0].schema is not OR:
            return None
        equal, unequal = (self.nodes[operand] for operand in self.nodes[position][1:])
        if equal[0].schema is not EQUAL or unequal[0].schema is not NOT_EQUAL or unequal[1:] != (equal[1], equal[1]):
            return None
        frames, top = equal[0].inputs
        if top is not frames.with_shape(kept_shape(frames.shape, axes)) or not (found := self._framed(equal[1], axes)):
            return None
        x, windows = found
        return x, self.shaped(RESHAPE, equal[2], _pooled_type(self.type(x), windows=windows).shape), windows
