"""Scaled dot-product attention, with grouped queries, a cache of earlier keys, and linear memory on long sequences."""

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from autodiff.nn.elementwise import floats
from autodiff.transforms.control_flow import scan
from tape import ops
from tape.ir.types import HALVES, Shape, as_shape, broadcast_shapes, float32, int64
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor
from tape.variable import Variable

LONG = 1 << 20  # with more scores than this for each head, queries are taken a block at a time
KEPT = 1 << 22  # unless all heads together have no more than this
BLOCK_BYTES = 1 << 22  # about the size of a block's scores, over all heads
MIN_BLOCK = 32  # queries. Matrix products are slow on fewer.
TWO_LOOPS = 1 << 13  # up to this many keys, memory can spare the 60 MB that compiling a second causal loop takes
MANY = 1 << 16  # with this many scores, the passes over them take longer than recording more ops does
BANDS = 4  # of queries under a causal mask, each of which leaves out the keys that come after its last


class KeyValueCache:
    """The keys and values that `attention` has seen so far, for decoding a few tokens at a time.

    `shape` is that of the keys when it is full: `[..., capacity, dim]`. Values have the last axis `width`, by default
    `dim`. Its shapes never change, so each step of decoding is the same program.

    Attributes:
        keys, values: Variables of the full shape.
        length: an integer Variable that says how many positions are filled. Assign 0 to start a new sequence.
    """

    def __init__(self, shape: Sequence[int], dtype: Any = float32, *, width: int | None = None) -> None:
        if len(shape := as_shape(shape)) < 2:
            raise ValueError(f"a cache has the shape [..., capacity, dim], not {shape}")
        self.keys = Variable(ops.zeros(shape, dtype), trainable=False)
        self.values = Variable(ops.zeros((*shape[:-1], shape[-1] if width is None else width), dtype), trainable=False)
        self.length = Variable(0, int64, trainable=False)

    def _append(self, k: Tensor, v: Tensor) -> Tensor:
        """Store more keys and values, and return the position of the first."""
        count, capacity = k.shape[-2], self.keys.shape[-2]
        for new, old in ((k, self.keys), (v, self.values)):
            if new.shape != (*old.shape[:-2], count, old.shape[-1]) or new.dtype != old.dtype or count > capacity:
                raise ValueError(f"a cache of {old.type}, which is [..., capacity, dim], cannot take {new.type}")
        what = f"the cache is full: it holds {capacity} keys, and for {count} more the position"
        start = ops.copy(ops.checked_index(self.length, capacity - count + 1, wrap=False, what=what))
        for new, old in ((k, self.keys), (v, self.values)):
            key = (*[(0, size, 1) for size in old.shape[:-2]], count, (0, old.shape[-1], 1))
            old.assign(ops.slice_update(old, new, key, [start]))
        self.length.assign(start + count)
        return start


@cached_composite
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    *,
    scale: Any = None,
    offset: Any = 0,
    cache: KeyValueCache | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, for inputs of shape `[..., seq, dim]`. `scale` defaults to `dim ** -0.5`.

    If the axis before `seq` holds fewer heads in `k` and `v` than in `q`, each serves a run of the query heads.
    Memory grows linearly with the length of a long sequence, in the backward pass too.

    Args:
        mask: broadcasts against `[..., queries, keys]`. A boolean one is True where a query may see a key, and a
            float one is added to the scores. A key that a query may not see has no effect on it, even if it is NaN.
            A query that sees no key gives zeros.
        causal: query `i` sees the keys up to `offset + i`.
        offset: how many keys come before the first query, if `k` and `v` start with those of earlier tokens.
        cache: `k` and `v` are added to it, and the queries see all that it holds. It supplies the offset, and the
            last axis of a mask is its capacity.
    """
    q, k, v = floats(q), floats(k), floats(v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention takes q [..., queries, dim], k [..., keys, dim] and v [..., keys, width], "
            f"and got {q.type}, {k.type} and {v.type}"
        )
    offset = offset if isinstance(offset, Tensor) else operator.index(offset)
    if isinstance(offset, Tensor) and (offset.ndim or offset.type.kind not in "iu"):
        raise TypeError(f"offset must be one integer, not {offset.type}")
    if (isinstance(offset, Tensor) or offset) and (cache is not None or not causal):
        raise ValueError("offset places the causal mask, so it needs causal=True and no cache")
    queries, keys = q.shape[-2], (k if cache is None else cache.keys).shape[-2]
    heads = _shared_heads(q, k, v)
    if mask is not None:
        mask = as_tensor(mask)
        if broadcast_shapes(mask.shape, (*q.shape[:-2], queries, keys))[-2:] != (queries, keys):
            raise ValueError(f"a {mask.type} mask does not fit {queries} queries and {keys} keys")
        mask = ops.reshaped(mask, (1,) * (2 - mask.ndim) + mask.shape)
    if cache is not None:
        offset = cache._append(k, v)
        k, v = cache.keys, cache.values
    last = None  # for each query, the last key that it may see
    if causal:
        last = ops.reshaped(ops.iota(queries), (queries, 1))
        last = last + offset if isinstance(offset, Tensor) or offset else last
    elif cache is not None:
        last = ops.reshaped(cache.length - 1, (1, 1))
    q = q * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    known_offset = offset if causal and type(offset) is int else None
    if heads is None:
        return _attended(q, k, v, mask, last, known_offset)
    mask = None if mask is None else _grouped(mask, heads)
    y = _attended(_grouped(q, heads), _grouped(k, heads), _grouped(v, heads), mask, last, known_offset)
    return ops.reshaped(y, (*y.shape[:-4], q.shape[-3], *y.shape[-2:]))


def _shared_heads(q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """How many heads the keys and values have, if each serves several of the queries' and they do not broadcast."""
    own, *others = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    heads = broadcast_shapes(*[(count,) for count in others])[0]
    if own == 1 or heads in (1, own):
        return None
    if heads == 0 or own % heads:
        raise ValueError(
            f"attention takes [..., heads, seq, dim], and the {heads} heads of the keys {k.type} must divide the {own} "
            f"of the queries {q.type}"
        )
    return heads


def _grouped(x: Tensor, heads: int) -> Tensor:
    """`x` with its axis of heads split in two: which key head, and which of the query heads that share it."""
    if x.ndim < 3:
        return x
    return ops.reshaped(
        x, (*x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else (heads, x.shape[-3] // heads)), *x.shape[-2:])
    )


def _attended(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, last: Tensor | None, offset: int | None) -> Tensor:
    """`offset` is that of a causal mask, if it is known while recording."""
    spoilt = None
    if mask is not None or last is not None:  # a product would spread `0 * nan` to the queries that may not see it
        finite = _finite_rows(k, v)
        k, v, spoilt = ops.where(finite, k, 0), ops.where(finite, v, 0), ops.cast(~finite, float32)
    queries, keys = q.shape[-2], k.shape[-2]
    batch = math.prod(broadcast_shapes(*[x.shape[:-2] for x in (q, k, v, mask) if x is not None]))
    if type(scores := batch * queries * keys) is not int or queries < 2 * MIN_BLOCK:
        return _at_once(q, mask, last, k, v, spoilt)
    block, edges = queries, [0, queries]
    if scores > max(batch * LONG, KEPT):
        block = min(max(MIN_BLOCK, BLOCK_BYTES // (batch * keys * q.dtype.itemsize)), queries // 2)
        halves = offset is not None and keys <= TWO_LOOPS
        edges = sorted({0, queries // block // 2 * block * halves, queries - queries % block, queries})
    elif offset is not None and offset < queries and scores >= BANDS * BANDS * MANY:
        count = min(BANDS, queries // MIN_BLOCK)
        edges = [queries * band // count for band in range(count + 1)]
    parts = []
    for start, stop in pairwise(edges):
        seen = keys if offset is None else min(max(stop + offset, 1), keys)
        by_query = _cut(q, -2, start, stop), _cut(_cut(mask, -1, 0, seen), -2, start, stop), _cut(last, -2, start, stop)
        by_key = _cut(k, -2, 0, seen), _cut(v, -2, 0, seen), _cut(spoilt, -2, 0, seen)
        parts.append(_in_blocks(by_query, by_key, block) if stop - start > block else _at_once(*by_query, *by_key))
    return ops.concat(parts, -2) if len(parts) > 1 else parts[0]


def _finite_rows(k: Tensor, v: Tensor) -> Tensor:
    if k.type is v.type:  # fewer ops
        return ops.all(ops.isfinite(k) & ops.isfinite(v), -1, keepdims=True)
    return ops.all(ops.isfinite(k), -1, keepdims=True) & ops.all(ops.isfinite(v), -1, keepdims=True)


def _cut(x: Tensor | None, axis: int, start: int, stop: int) -> Any:
    """Part of an axis, unless one element stands for all."""
    if x is None or x.shape[axis] in (1, stop - start):
        return x
    return ops.slice_along(x, x.ndim + axis, start, stop - start)


def _in_blocks(by_query: Sequence[Any], by_key: tuple[Any, Any, Any], block: int) -> Tensor:
    """A loop over blocks of queries. Its gradient computes each block's scores again, and so keeps none."""
    queries = by_query[0].shape[-2]

    def split(x: Tensor | None) -> Tensor | None:
        if x is None or x.shape[-2] != queries:
            return None
        shape: Shape = (*x.shape[:-2], queries // block, block, x.shape[-1])
        return ops.moveaxis(ops.reshaped(x, shape), -3, 0)

    def step(carry: None, blocks: Sequence[Any]) -> tuple[None, Tensor]:
        q, mask, last = (x if part is None else part for x, part in zip(by_query, blocks, strict=True))
        return None, _at_once(q, mask, last, *by_key, _by_softmax)  # its gradient needs one product fewer

    y = ops.moveaxis(scan(step, None, list(map(split, by_query)))[1], 0, -3)
    return ops.reshaped(y, (*y.shape[:-3], queries, y.shape[-1]))


def _by_softmax(scores: Tensor, v: Tensor) -> Tensor:
    return ops.softmax(scores) @ v


def _averaged(scores: Tensor, v: Tensor) -> Tensor:
    """`softmax(scores) @ v`. Many scores are normalised after the product, which halves the passes over them."""
    if type(scores.size) is not int or scores.size < MANY or scores.dtype in HALVES:
        return _by_softmax(scores, v)
    top = ops.maximum(ops.max(ops.stop_gradient(scores), -1, keepdims=True), float(np.finfo(scores.dtype).min))
    ones = ops.ones_like(v, shape=(*v.shape[:-1], 1))  # so that the product gives the totals too
    both, width = ops.exp(scores - top) @ ops.concat([v, ones], -1), v.shape[-1]
    sums, totals = (ops.slice_along(both, both.ndim - 1, *part) for part in ((0, width), (width, 1)))
    return sums / ops.where(totals == 0, 1, totals)


def _at_once(q: Tensor, mask: Any, last: Any, k: Tensor, v: Tensor, spoilt: Any, average: Any = _averaged) -> Tensor:
    """`spoilt` is 1 for each key that, or whose value, was not finite and has been replaced by zeros."""
    scores, visible = q @ k.mT, mask
    if mask is not None and mask.type.kind == "f":
        scores, visible = scores + ops.cast(mask, scores.dtype), mask != -np.inf
    if last is not None:
        earlier = ops.iota(k.shape[-2]) <= last
        visible = earlier if visible is None else ops.logical_and(visible, earlier)
    if visible is None:
        return average(scores, v)
    y = average(ops.where(visible, scores, -np.inf), v)
    sees = ops.cast(ops.expanded(visible, (*visible.shape[:-1], k.shape[-2])), float32) @ spoilt
    return y * ops.where(sees != 0, ops.constant(np.nan, y.dtype), 1)
