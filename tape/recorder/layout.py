"""Which Values NumPy might hold in an order other than row-major.

NumPy lays a result out like its operands, so `a.T * 2` is column-major, and reshaping that copies where reshaping `a`
would give a view. Tensors have no layout. This notes just enough to refuse a write whose effect would depend on one.
It costs nothing until a transpose is taken.
"""

from __future__ import annotations

from functools import partial
from itertools import compress
from weakref import ref

from tape.cpython import held_flags
from tape.ir.types import Type
from tape.recorder.buffer import NodeBuffer
from tape.recorder.value import Value

permuted: dict[int, ref[Value]] = {}  # by id, among the Values whose nodes are gone


def may_be_permuted(value: Value, log: NodeBuffer) -> bool:
    if value.type.ndim - value.type.shape.count(1) < 2 or value.epoch is not log.epoch:
        return id(value) in permuted
    if not _has_sources(log):
        return False
    known, pending = log.layouts, [value.position]
    while pending:
        position = pending[-1]
        op, *operands = log.nodes[position]
        if position not in known:
            inherits = op.items is None and op.schema.keeps_layout
            sources = [p for p in operands if inherits and log.nodes[p][0].outputs[0].ndim > 1]
            if not sources:
                known[position] = not operands and id(log.values[position]) in permuted
            elif any(known.get(p) is False and log.nodes[p][0].type.shape == op.type.shape for p in sources):
                known[position] = False  # where the operands disagree, row-major wins
            elif waiting := [p for p in sources if p not in known]:
                pending.append(min(waiting))
                continue
            else:
                known[position] = any(known[p] for p in sources)
        pending.pop()
    return known[value.position]


def _has_sources(log: NodeBuffer) -> bool:
    return bool(log.layouts) or len(log.entered) > 64 or not permuted.keys().isdisjoint(map(id, log.entered))


def mark(value: Value, log: NodeBuffer, is_permuted: bool = True) -> None:
    """Set the layout of a Value that has just been recorded."""
    if value.type.ndim - value.type.shape.count(1) < 2:
        return
    if value.epoch is log.epoch:
        if is_permuted or _has_sources(log):
            log.layouts[value.position] = is_permuted
    elif is_permuted:
        _remember(value)


def inherit(value: Value, source: Value, log: NodeBuffer) -> None:
    """Give a Value that has just been recorded the layout of another."""
    if log.layouts or permuted:
        mark(value, log, may_be_permuted(source, log))


def _remember(value: Value) -> None:
    permuted[id(value)] = ref(value, partial(permuted.pop, id(value)))


def carry_over(log: NodeBuffer) -> None:
    """Keep the answers for the Values that will outlive the log's nodes."""
    if _has_sources(log):
        for value in compress(log.values, held_flags(log.values)):
            if value.epoch is log.epoch and type(value.type) is Type and may_be_permuted(value, log):
                _remember(value)
