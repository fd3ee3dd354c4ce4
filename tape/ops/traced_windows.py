"""Slices such as `x[i : i + 2]` whose bounds are placeholders. The length must follow from how they were computed."""

import operator
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from tape.errors import TraceError
from tape.ir.schema import INPUTS
from tape.ir.types import PYTHON_SCALARS, int64
from tape.ops.arithmetic import ADD, CAST, MUL, NEG, SUB, cast, where
from tape.ops.indexing import checked_index
from tape.recorder.log import Log, thread
from tape.recorder.record import IDENTITY, identity, position_of
from tape.recorder.tensor import Tensor

_COEFFICIENTS = {ADD: (1, 1), SUB: (1, -1), NEG: (-1,), IDENTITY: (1,), CAST: (1,)}
_DEPTH = 6  # how far back two computations are compared


def traced_window(item: slice, size: Any) -> tuple[Tensor, int] | None:
    """The start and the length of a slice, or None if its bounds do not differ by a constant.

    Python would shorten a window that overhangs the axis. That shape cannot be known, so it is an IndexError.
    """
    start, stop = (bound._as_index() if isinstance(bound, Tensor) else None for bound in (item.start, item.stop))
    if not (isinstance(start, Tensor) and isinstance(stop, Tensor)):
        return None
    if item.step is not None and operator.index(item.step) != 1:
        return None
    length = _difference(thread.log, stop, start)
    if length is None or length < 0:
        return None
    if type(size) is int and length > size:
        raise IndexError(f"a window of length {length} does not fit in an axis of size {size}")
    start = cast(start, int64)
    what = f"a window of {length} has {size - length + 1} places among {size} elements, so its start"
    return checked_index(where(stop < 0, start + size, start), size - length + 1, wrap=False, what=what), length


def _constant(log: Log, position: int) -> int | None:
    """A recorded integer, unless it depends on a placeholder or a Variable."""
    with suppress(TraceError):
        return operator.index(identity(Tensor(log.values[position])))
    return None


def _expanded(log: Log, position: int) -> list[tuple[int, int]] | None:
    """A node as a sum of multiples of its operands, if it is one."""
    op, *operands = log.nodes[position]
    if any(type_.kind not in "iu" for type_ in op.inputs):
        return None
    if op.schema is CAST and op.type.dtype != int64:
        return None
    if op.schema is MUL:
        for factor, other in (operands, operands[::-1]):
            if (constant := _constant(log, factor)) is not None:
                return [(other, constant)]
    return list(zip(operands, _COEFFICIENTS[op.schema], strict=True)) if op.schema in _COEFFICIENTS else None


def _formula(log: Log, position: int, depth: int = _DEPTH) -> Hashable:
    """Equal for nodes that were computed alike, such as the two reads in `x[starts[0] : starts[0] + 2]`."""
    (op, *operands), data = log.nodes[position], log.values[position].data
    if op.schema in INPUTS:
        is_literal = type(data) in PYTHON_SCALARS and log.values[position].id > log.first_id  # type: ignore[attr-defined]
        return (op, repr(data)) if is_literal else position
    if not depth or op.effect or len(operands) > 4:
        return position
    return op.schema, op.inputs, *op.attrs.items(), *[_formula(log, operand, depth - 1) for operand in operands]


def _difference(log: Log, stop: Tensor, start: Tensor) -> int | None:
    """`stop - start`, if it is a constant. The latest term is expanded first, so shared history cancels unread."""
    if any(x.ndim or x.type.kind not in "iu" for x in (start, stop)):
        return None
    terms = Counter({position_of(log, stop): 1})
    terms[position_of(log, start)] -= 1
    atoms: dict[Hashable, tuple[int, int]] = {}  # by formula: a position, and its coefficient
    while terms:
        position = max(terms)
        if not (coefficient := terms.pop(position)):
            continue
        if (parts := _expanded(log, position)) is None:
            formula = _formula(log, position)
            atoms[formula] = position, atoms.get(formula, (0, 0))[1] + coefficient
        for operand, factor in parts or ():
            terms[operand] += coefficient * factor
    total = 0
    for position, coefficient in atoms.values():
        if coefficient:
            if (constant := _constant(log, position)) is None:
                return None
            total += coefficient * constant
    return total
