"""Loop rerolling: turning a graph's repeated steps back into scans, which XLA compiles in the time of one step.

This comes after differentiation, so a backward pass is a loop like any other. Results that later nodes need are
stacked into a table with a row for each step, and a loop reads what differs between its steps from such tables.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from backends.passes.find_loops import MAX_LAG, Repeat, repeats
from backends.passes.rewriter import Rewriter
from backends.passes.stacks import STACK, row_key
from tape.ir.graph import Graph, Node, extract
from tape.ir.schema import Signature, input_node
from tape.ir.types import HOST, Type, bool_, int64, type_of
from tape.ops.arithmetic import WHERE
from tape.ops.control import SCAN
from tape.ops.indexing import GATHER, INDEX, SLICE
from tape.ops.shapes import CONCAT, RESHAPE, TRANSPOSE
from tape.recorder.tracing import CONSTANT

LARGE_BYTES, LONG_NODES = 1 << 18, 2000  # steps on large arrays gain more from fusing, unless there are very many
SPARE_BYTES = 1 << 18  # a loop may stack this much in vain, and four times as much may be copied for it


def rolled(graph: Graph) -> Graph:
    """An equivalent graph with loops, or the same one if they would not make it much shorter."""
    for _ in range(2):  # inner loops may have to go first
        loops = [_Loop(graph, repeat) for repeat in repeats(graph)]
        shorter = _Roller(graph).roll(loops) if loops else graph
        if len(shorter.body) > 0.8 * len(graph.body):
            break
        graph = shorter
    return graph


def _row(rewriter: Rewriter, table: int, index: int) -> int:
    return rewriter.op(SLICE, table, index, key=row_key(rewriter.type(table).shape))


def _indexed_axis(nodes: Sequence[Node], position: int) -> int | None:
    """The axis along which a node takes one constant index, if that is all that it does."""
    op, *operands = nodes[position]
    if op.schema is not SLICE or len(operands) != 2 or nodes[operands[1]][0].schema is not CONSTANT:
        return None
    key = op.attrs["key"]
    return key.index(INDEX) if INDEX in key and key == row_key(op.inputs[0].shape, key.index(INDEX)) else None


def _touched_bytes(op: Signature) -> int:
    return op.inputs[1].nbytes if op.schema.writes else op.nbytes


class _Loop:
    """A repeat that may become a scan. By offset within a step, `read` has the steps whose result is used later."""

    def __init__(self, graph: Graph, repeat: Repeat) -> None:
        self.repeat, self.ops = repeat, [node[0] for node in graph.nodes[repeat.start : repeat.start + repeat.period]]
        self.read: dict[int, set[int]] = defaultdict(set)

    def stacks(self) -> list[int]:
        return [offset for offset in sorted(self.read) if self.read[offset] != {self.repeat.steps - 1}]

    def is_worthwhile(self, graph: Graph, stacked: Container[int]) -> bool:
        """`stacked` has the positions that earlier loops will compute."""
        ops, (start, period, steps) = self.ops, self.repeat
        types = [type_ for op in ops for type_ in (*op.inputs, *op.outputs)]
        if any(op.effect for op in ops) or any(type_.device != HOST for type_ in types):
            return False
        if any(ops[offset].items is not None for offset in self.read):
            return False
        if all(_indexed_axis(graph.nodes, p) is not None for p in range(start, start + period)):
            return False  # these are rows of a table already
        # A checkpoint keeps one step in many. A few unread rows are the steps that are special.
        if sum(max(steps - len(self.read[p]) - MAX_LAG, 0) * ops[p].nbytes for p in self.stacks()) > SPARE_BYTES:
            return False
        middle = graph.nodes[start + MAX_LAG * period : self.repeat.end - MAX_LAG * period]
        pairs = [pair for a, b in zip(middle, middle[period:]) for pair in zip(a[1:], b[1:])]  # noqa: B905
        loose = {p for p, q in pairs if p != q and p < start and p not in stacked}  # such as each layer's weights
        loose = {p for p in loose if _indexed_axis(graph.nodes, p) is None}
        if sum(graph.nodes[p][0].nbytes for p in loose) > 4 * SPARE_BYTES:
            return False
        return period * steps >= LONG_NODES or all(_touched_bytes(op) <= LARGE_BYTES for op in ops)


class _Roller(Rewriter):
    """Copies a graph. A node that a loop has stacked is known as a row of a table, and sliced out only if need be."""

    __slots__ = ("moved", "old", "rows")

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.nodes[: graph.arity])
        self.old = graph
        self.moved = {position: position for position in range(graph.arity)}
        self.rows: dict[int, tuple[int, int]] = {}

    def roll(self, loops: Sequence[_Loop]) -> Graph:
        nodes = self.old.nodes
        within = {p: loop for loop in loops for p in range(loop.repeat.start, loop.repeat.end)}
        for position, operands in enumerate([*[node[1:] for node in nodes], self.old.outputs]):
            for operand in operands:
                if (loop := within.get(operand)) is not None and position >= loop.repeat.end:
                    step, offset = divmod(operand - loop.repeat.start, loop.repeat.period)
                    loop.read[offset].add(step)
        starts, stacked = {}, set[int]()
        for loop in loops:
            if loop.is_worthwhile(self.old, stacked):
                starts[loop.repeat.start] = loop
                stacked.update(range(loop.repeat.start, loop.repeat.end))
        position = self.old.arity
        while position < len(nodes):
            if position in starts:
                _Body(self, starts[position]).record()
                position = starts[position].repeat.end
            else:
                self.moved[position] = self._copy(*nodes[position])
                self._note_row(position)
                position += 1
        return self.graph(list(map(self.value, self.old.outputs))).pruned()

    def _note_row(self, position: int) -> None:
        """A loop that reads `x[0]`, `x[1]`, ... can use `x` as its table."""
        nodes = self.old.nodes
        if (axis := _indexed_axis(nodes, position)) is not None:
            _, x, index = nodes[position]
            table, others = self.value(x), [a for a in range(nodes[x][0].type.ndim) if a != axis]
            table = self.op(TRANSPOSE, table, axes=(axis, *others)) if axis else table
            self.rows[position] = table, np.frombuffer(nodes[index][0].attrs["data"], nodes[index][0].type.dtype).item()

    def _copy(self, op: Any, *operands: int) -> int:
        if op.schema not in (CONCAT, STACK) or len(set(op.inputs)) > 1 or sum(p in self.rows for p in operands) < 4:
            return self.add((op, *map(self.value, operands)))
        parts = self.read(operands, self, self._gathered)
        if op.schema is STACK:
            return parts
        axes = list(range(1, op.type.ndim + 1))
        axes.insert(op.attrs["axis"], 0)
        return self.op(RESHAPE, self.op(TRANSPOSE, parts, axes=tuple(axes)), shape=op.type.shape)

    def _gathered(self, table: int, rows: list[int]) -> int:
        whole = rows == list(range(self.type(table).shape[0]))
        return table if whole else self.op(GATHER, table, self.integers(rows), axis=0)

    def _stack(self, values: list[int]) -> int:
        ops = [self.nodes[value][0] for value in values]
        if ops[0].schema is not CONSTANT:
            return self.op(STACK, *values)
        type_ = type_of((len(ops), *ops[0].type.shape), ops[0].type.dtype)
        return self.op(CONSTANT, type=type_, data=b"".join([op.attrs["data"] for op in ops]))

    def value(self, position: int) -> int:
        if position not in self.moved:
            table, index = self.rows[position]
            self.moved[position] = _row(self, table, self.integers(index))
        return self.moved[position]

    def read(self, positions: Sequence[int], rewriter: Rewriter, pick: Callable[[int, list[int]], int]) -> int:
        """Read these nodes from tables, into `rewriter`. `pick(table, rows)` is how that selects rows of a table."""
        rows = {p: self.rows[p] for p in positions if p in self.rows}
        kinds = defaultdict(list)  # inputs are stacked before the call, and constants now, so each kind is kept apart
        for p in dict.fromkeys([p for p in positions if p not in rows]):
            kinds[p < self.arity, self.nodes[self.value(p)][0].schema is CONSTANT].append(p)
        for loose in kinds.values():
            stack = self._stack(list(map(self.value, loose)))
            rows |= {p: (stack, index) for index, p in enumerate(loose)}
        places = [rows[p] for p in positions]
        # The largest table is not copied to join the rest, which tend to be the first step's values.
        largest, *others = [table for table, _ in Counter([table for table, _ in places]).most_common()]
        most = pick(largest, [row if table == largest else 0 for table, row in places])
        if not others:
            return most
        firsts = dict(zip(others, accumulate([0, *[self.type(table).shape[0] for table in others]]), strict=False))
        joined = self.op(CONCAT, *others, axis=0) if len(others) > 1 else others[0]
        rest = pick(joined, [0 if table == largest else firsts[table] + row for table, row in places])
        truth = self.op(CONSTANT, type=type_of((2,) + (1,) * (self.type(joined).ndim - 1), bool_), data=b"\0\1")
        return rewriter.op(WHERE, pick(truth, [int(table == largest) for table, _ in places]), most, rest)


class _Body:
    """One loop's step. Its inputs are found as its ops ask for them, and are put in order at the end."""

    def __init__(self, outer: _Roller, loop: _Loop) -> None:
        self.outer, self.loop, self.inner = outer, loop, Rewriter([])
        self.results: list[int] = []  # by the offset within a step
        self.sliced: dict[int, int] = {}  # positions outside, to those of their inputs inside
        self.fixed: dict[int, int] = {}
        # A carry is known by the offset that feeds it and by the values that it has until that does.
        self.carries: dict[tuple[int, tuple[int, ...]], int] = {}

    def record(self) -> None:
        outer, inner, (start, period, steps) = self.outer, self.inner, self.loop.repeat
        for offset, op in enumerate(self.loop.ops):
            columns = zip(*[node[1:] for node in outer.old.nodes[start + offset : self.loop.repeat.end : period]])  # noqa: B905
            self.results.append(inner.add((op, *map(self._operand, columns))))
        stacks, lasts = self.loop.stacks(), {}
        for offset in sorted(self.loop.read.keys() - set(stacks)):
            own = [key for key in self.carries if key[0] == offset and len(key[1]) == 1]
            lasts[offset] = own[0] if own else (offset, (outer.zeros(self.loop.ops[offset].type),))
            self._carry(*lasts[offset])
        following = [self.carries.get((offset, firsts[1:]), self.results[offset]) for offset, firsts in self.carries]
        inputs = [*self.carries.values(), *self.sliced.values(), *self.fixed.values()]
        body = extract(inner.nodes, inputs, [*following, *[self.results[offset] for offset in stacks]])
        operands = [*[firsts[0] for _, firsts in self.carries], *self.sliced, *self.fixed]
        sizes = {"carries": len(self.carries), "sliced": len(self.sliced), "length": steps}
        scan = outer.op(SCAN, *operands, body=body, reverse=False, **sizes)
        items = outer.items(scan)
        for offset, key in lasts.items():
            outer.moved[start + (steps - 1) * period + offset] = items[list(self.carries).index(key)]
        for offset, table in zip(stacks, items[len(self.carries) :], strict=True):
            outer.rows |= {start + step * period + offset: (table, step) for step in self.loop.read[offset]}

    def _operand(self, column: Sequence[int]) -> int:
        """What stands for an operand, given its position at each step."""
        outer, (start, period, _) = self.outer, self.loop.repeat
        if column[MAX_LAG] >= start:
            step, offset = divmod(column[MAX_LAG] - start, period)
            firsts = tuple(map(outer.value, column[: MAX_LAG - step]))
            return self._carry(offset, firsts) if firsts else self.results[offset]
        if len(set(column)) == 1:
            value = outer.value(column[0])
            return self.inner.add(outer.nodes[value]) if _is_literal(outer, value) else self._fixed(value)
        return outer.read(column, self.inner, self._row)

    def _row(self, table: int, rows: list[int]) -> int:
        return _row(self.inner, self._fixed(table), self._input(self.sliced, self.outer.integers(rows), _INDEX))

    def _carry(self, offset: int, firsts: tuple[int, ...]) -> int:
        if len(firsts) > 1:
            self._carry(offset, firsts[1:])
        return self._input(self.carries, (offset, firsts), self.loop.ops[offset].type)

    def _fixed(self, value: int) -> int:
        return self._input(self.fixed, value, self.outer.type(value))

    def _input(self, table: dict[Any, int], key: Any, type_: Type) -> int:
        if key not in table:
            table[key] = len(self.inner.nodes)
            self.inner.nodes.append(input_node(type_))
        return table[key]


_INDEX = type_of((), int64)


def _is_literal(rewriter: Rewriter, position: int) -> bool:
    op = rewriter.nodes[position][0]
    return op.schema is CONSTANT and not op.type.ndim
