"""Which unknowns each element of an array depends on, and the unions from which such sets are built."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf, prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tape.ir.types import Shape

BYTES_PER_ENTRY = 64  # about what an entry takes at the peak, through detection, colouring and evaluation
MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 << 30
_allowed: ContextVar[float] = ContextVar("entries that a pattern may have", default=inf)


class TooDense(MemoryError):
    """Its argument is the number of entries."""


def require_room(entries: float) -> None:
    if entries * BYTES_PER_ENTRY > MEMORY or entries > _allowed.get():
        raise TooDense(entries)


@contextmanager
def at_most(entries: float) -> Iterator[None]:
    """In this block, a pattern with more entries counts as too dense."""
    token = _allowed.set(entries)
    try:
        yield
    finally:
        _allowed.reset(token)


class Table(NamedTuple):
    """Sets of unknowns, stored as the rows of a CSR matrix. Row 0 is the empty set."""

    starts: np.ndarray
    members: np.ndarray
    unknowns: int

    @property
    def rows(self) -> int:
        return len(self.starts) - 1

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return self.starts[ids + 1].astype(np.int64) - self.starts[ids]

    def matrix(self) -> sparse.csr_array:
        return _ones(self.members, self.starts, (self.rows, self.unknowns))


class Sets(NamedTuple):
    """For each element of an array, a row of a table. Moving or broadcasting the array only moves the ids."""

    ids: np.ndarray
    table: Table

    def with_ids(self, ids: np.ndarray) -> "Sets":
        return Sets(np.asarray(ids), self.table)

    def reshaped(self, shape: Shape) -> "Sets":
        return Sets(self.ids.reshape(shape), self.table)

    def broadcast(self, shape: Shape) -> "Sets":
        return self if self.ids.shape == shape else Sets(np.broadcast_to(self.ids, shape), self.table)

    def entries(self) -> int:
        return int(self.table.lengths(self.ids).sum())


def _ones(indices: np.ndarray, starts: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(indices), bool), indices, starts), shape)


def numbered(shape: Shape, first: int = 0) -> np.ndarray:
    return np.arange(first, first + prod(shape)).reshape(shape)


def singletons(shapes: Sequence[Shape]) -> list[Sets]:
    """Arrays whose elements are the unknowns themselves, in order."""
    firsts = np.cumsum([0, *map(prod, shapes)])
    total = int(firsts[-1])
    table = Table(np.arange(-1, total + 1).clip(0), np.arange(total), total)
    return [Sets(numbered(shape, first + 1), table) for shape, first in zip(shapes, firsts, strict=False)]


def _compacted(sets: Sets) -> Sets:
    """Without the rest of a table of which few rows are used."""
    ids, table = sets
    if 2 * ids.size + 2 >= table.rows:
        return sets
    used, places = np.unique(np.append(0, ids), return_inverse=True)
    lengths = table.lengths(used)
    starts = np.append(0, np.cumsum(lengths))
    members = table.members[np.repeat(table.starts[used] - starts[:-1], lengths) + np.arange(starts[-1])]
    return Sets(places[1:].reshape(ids.shape), Table(starts, members, table.unknowns))


def on_one_table(parts: Sequence[Sets]) -> list[Sets]:
    """The same sets, with ids that all name rows of one table."""
    if all(part.table is parts[0].table for part in parts):
        return list(parts)
    parts = list(map(_compacted, parts))
    offsets, starts, members, rows, entries = {}, [np.zeros(1, np.int64)], [], 0, 0
    for key, table in {id(part.table): part.table for part in parts}.items():
        offsets[key] = rows
        starts.append(table.starts[1:].astype(np.int64) + entries)
        members.append(table.members)
        rows, entries = rows + table.rows, entries + len(table.members)
    joined = Table(np.concatenate(starts), np.concatenate(members), parts[0].table.unknowns)
    return [Sets(np.where(ids > 0, ids + offsets[id(table)], 0), joined) for ids, table in parts]


def collected(links: sparse.csr_array, table: Table, shape: Shape) -> Sets:
    """Element `i` of the result is the union of the table's rows that row `i` of `links` names."""
    require_room(np.minimum(links @ np.diff(table.starts).astype(np.int64), table.unknowns).sum())
    product = links @ table.matrix()
    return Sets(numbered(shape, 1), Table(np.insert(product.indptr, 0, 0), product.indices, table.unknowns))


def scattered(sets: Sets, places: np.ndarray, shape: Shape) -> Sets:
    """Each set joins the element at its flat place in the result."""
    entries = np.ones(places.size, bool), (places.ravel(), sets.ids.ravel())
    return collected(sparse.csr_array(entries, (prod(shape), sets.table.rows)), sets.table, shape)


def merged(sets: Sets, axes: Iterable[int]) -> Sets:
    """The union along some axes, which are kept with size one."""
    ids, axes = sets.ids, sorted(axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(ids.shape))
    if not ids.size:
        return sets.with_ids(np.zeros(shape, np.int64))
    ids = ids[tuple(slice(1) if a in axes and not step else slice(None) for a, step in enumerate(ids.strides))]
    if ids.shape == shape:
        return sets.with_ids(ids)
    ids, table = _compacted(sets.with_ids(ids))
    lines = np.moveaxis(ids, axes, range(-len(axes), 0)).flatten()
    links = _ones(lines, np.arange(0, ids.size + 1, ids.size // prod(shape)), (prod(shape), table.rows))
    links.sum_duplicates()
    return collected(links, table, shape)


def union(parts: Iterable[Sets | None], shape: Shape) -> Sets | None:
    """The union element by element, broadcast to `shape`. None stands for no dependence at all."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    if all(part.table is given[0].table and np.array_equal(part.ids, given[0].ids) for part in given[1:]):
        return given[0].broadcast(shape)
    given = on_one_table(given)
    ids, table = merged(given[0].with_ids(np.stack(np.broadcast_arrays(*[part.ids for part in given]))), [0])
    return Sets(np.asarray(ids[0]), table).broadcast(shape)


def linked(sets: Sets, axis: int, links: sparse.csr_array) -> Sets:
    """Along one axis, position `i` of the result is the union of the positions that row `i` of `links` names."""
    ids = np.moveaxis(sets.ids, axis, -1)
    count = prod(ids.shape[:-1])
    require_room(count * links.nnz)
    starts = np.append(0, np.cumsum(np.tile(np.diff(links.indptr), count)))
    each = _ones(ids[..., links.indices].ravel(), starts, (count * links.shape[0], sets.table.rows))
    result = collected(each, sets.table, (*ids.shape[:-1], links.shape[0]))
    return result.with_ids(np.moveaxis(result.ids, -1, axis))


def as_matrix(parts: Sequence[Sets]) -> sparse.csr_array:
    """A boolean matrix with a row for each element of each array."""
    require_room(sum(part.entries() for part in parts))
    matrix = sparse.vstack([part.table.matrix()[part.ids.ravel()] for part in parts], "csr")
    matrix.sort_indices()
    return matrix
