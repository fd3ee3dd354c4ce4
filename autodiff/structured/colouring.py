"""Colouring a sparsity pattern, so that one product with a seed vector gives many of its entries at once.

Both colourings are greedy, and keep sets of colours as the bits of an integer, which makes them linear in the entries.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

REVERSE_COST = 1.5


class Compression(NamedTuple):
    """Seed `c` is one where the colour is `c`. The products with the forward seeds, then those with the reverse
    seeds, laid end to end, hold the pattern's entries at `places`."""

    column_colours: np.ndarray  # -1 is in no seed
    row_colours: np.ndarray
    places: np.ndarray

    def cost(self) -> float:
        """In forward products."""
        return count(self.column_colours) + REVERSE_COST * count(self.row_colours)


def count(colours: np.ndarray) -> int:
    return int(colours.max(initial=-1)) + 1


def _rows(pattern: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))


def _in_turn(degrees: np.ndarray) -> list[int]:
    """Hubs first. The rest stay in their own order, which suits a grid. What has no entries needs no colour."""
    used = np.flatnonzero(degrees)
    usual = 2 * np.median(degrees[used]) if used.size else 0
    return used[np.argsort(-np.maximum(degrees[used], usual), kind="stable")].tolist()


def colour_columns(pattern: sparse.csr_array) -> np.ndarray:
    """Colours such that no row has two entries of one colour."""
    by_column = pattern.tocsc()
    degrees, colours = np.diff(by_column.indptr), np.full(pattern.shape[1], -1)
    order = _in_turn(degrees)
    if 2 * np.diff(pattern.indptr).max(initial=0) > len(order) > 64:  # too dense to repay the search
        colours[order] = range(len(order))
        return colours
    starts, members = by_column.indptr.tolist(), by_column.indices.data
    in_row, chosen = [0] * pattern.shape[0], []
    for column in order:
        rows, taken = members[starts[column] : starts[column + 1]].tolist(), 0
        for row in rows:
            taken |= in_row[row]
        bit = ~taken & (taken + 1)
        for row in rows:
            in_row[row] |= bit
        chosen.append(bit.bit_length() - 1)
    colours[order] = chosen
    return colours


def colour_stars(pattern: sparse.csr_array) -> np.ndarray:
    """A star colouring of a symmetric pattern: two neighbours of a vertex share a colour only if its own is lower.

    So of the two ends of an edge, the one with the lower colour is the other's only neighbour of that colour.
    """
    size, degrees = pattern.shape[0], np.diff(pattern.indptr)
    colours, order = np.full(size, -1), _in_turn(degrees)
    if 2 * pattern.nnz > len(order) ** 2 > 64**2:
        colours[order] = range(len(order))
        return colours
    starts, members = pattern.indptr.tolist(), pattern.indices.data
    own, around = [0] * size, [0] * size
    for vertex in order:
        neighbours, taken = members[starts[vertex] : starts[vertex + 1]].tolist(), 0
        for other in neighbours:
            taken |= own[other] | (around[other] & (own[other] - 1))  # with no colour yet, that is all around it
        bit = own[vertex] = ~taken & (taken + 1)
        for other in neighbours:
            around[other] |= bit
    colours[order] = [own[vertex].bit_length() - 1 for vertex in order]
    return colours


def compress_symmetric(pattern: sparse.csr_array) -> Compression:
    colours, rows, columns = colour_stars(pattern), _rows(pattern), pattern.indices
    lower = np.minimum(colours[rows], colours[columns])
    places = lower * pattern.shape[0] + np.where(colours[columns] == lower, rows, columns)
    return Compression(colours, np.full(pattern.shape[0], -1), places)


def rows_for_reverse(pattern: sparse.csr_array) -> np.ndarray:
    """Which rows are cheaper in reverse mode: none, all, or a few long ones that would need many colours."""
    lengths = np.diff(pattern.indptr)
    longest = np.append(np.sort(lengths)[::-1], 0)
    costs = longest + 2 * np.arange(len(longest)) + 8 * (longest < longest[0])  # a second mode has its own overhead
    best = int(np.argmin(costs))
    if REVERSE_COST * np.bincount(pattern.indices).max(initial=0) < costs[best]:
        return np.ones(len(lengths), bool)
    return lengths > longest[best]


def compress(pattern: sparse.csr_array, reverse: np.ndarray) -> Compression:
    """Take the flagged rows from reverse mode, and the others from forward mode."""
    (height, width), rows, columns = pattern.shape, _rows(pattern), pattern.indices
    column_colours, row_colours = colour_columns(pattern[~reverse]), np.full(height, -1)
    row_colours[reverse] = colour_columns(pattern[reverse].T.tocsr())
    behind = count(column_colours) * height + row_colours[rows] * width + columns
    return Compression(
        column_colours, row_colours, np.where(reverse[rows], behind, column_colours[columns] * height + rows)
    )
