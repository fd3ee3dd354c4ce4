"""`x ** y`. A power of a length, such as `norm(x) ** 2`, is smooth at the origin, although the length is not.

No rule of a single op can know that. So where a second derivative may be asked for, the power looks at what made its
base, and at the origin takes its derivatives from a formula with no root in it.
"""

import math
from typing import Any

from tape.errors import user_line
from tape.ir.graph import Graph, Node
from tape.ir.schema import Schema
from tape.ops.arithmetic import ABS, CAST, DIV, INTEGER_POW, MUL, POW, SQRT, imag, real, where
from tape.ops.elementwise import HYPOT
from tape.ops.linalg_factors import NORM
from tape.ops.reductions import sum as sum_
from tape.ops.shapes import RESHAPE
from tape.ops.singularities import remainder_of_order
from tape.recorder.listeners import Listener
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor, unary
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

__all__ = ["pow"]

LENGTHS = (ABS, HYPOT, NORM)
MAX_DEPTH = 4  # how many scalings, casts and reshapes may lie between a length and its power

_WHOLE_POWERS = {exponent: unary(INTEGER_POW, exponent=exponent) for exponent in range(-4, 5)}


def _raised(x: Any, y: Any) -> Tensor:
    if isinstance(x, Tensor) and type(y) in (int, float) and y in _WHOLE_POWERS:
        if x._value.type.inexact or (type(y) is int and y >= 0 and x.type.kind != "b"):
            return _WHOLE_POWERS[y](x)
    if type(y) is float and y == 0.5 and isinstance(x, Tensor) and x.type.kind == "f" and not x.type.weak:
        return apply(SQRT, x)  # as NumPy does
    x, y = (v if isinstance(v, int | float | complex) else as_tensor(v) for v in (x, y))
    if all(isinstance(v, int) or (isinstance(v, Tensor) and not v.type.inexact) for v in (x, y)):
        if isinstance(y, int) and y < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        if isinstance(y, Tensor) and y.type.kind == "i":
            return apply(POW, x, y, line=user_line())
    return apply(POW, x, y)


class GraphListener(Listener):
    """A listener that makes a graph of what it hears, which may then be differentiated any number of times."""


def pow(x: Any, y: Any, /) -> Tensor:
    """`x ** y`, element by element. A whole exponent from -4 to 4 becomes multiplications."""
    log = thread.log
    listeners = log.listeners
    if len(listeners) > 1 or log.tracing or (listeners and isinstance(listeners[0], GraphListener)):
        if isinstance(x, Tensor) and type(y) in (int, float) and 2 <= y < 64 and x.type.kind == "f":
            is_even = y % 2 == 0
            if (smooth := _without_root(x, 2 if is_even else 1, MAX_DEPTH)) is not None:
                at_origin = (
                    smooth
                    if y == 2
                    else _raised(smooth, y / 2)
                    if is_even
                    else remainder_of_order(math.ceil(y), smooth, even=True)
                )
                return where(x == 0, at_origin, _raised(x, y))
    return _raised(x, y)


def _without_root(x: Tensor, power: int, depth: int) -> Tensor | None:
    """If `x` is a multiple of a Euclidean length: the same with the sum of the components' powers for the length."""
    log, value = thread.log, x._value
    if value.epoch is not log.epoch or not depth:
        return None
    op, *positions = log.nodes[value.position]
    schema: Schema = op.schema
    if schema not in (*LENGTHS, CAST, RESHAPE, MUL, DIV) or op.attrs.get("p", 2) != 2:
        return None
    operands = [Tensor(log.values[position]) for position in positions]
    if not any(y.type.inexact for y in operands):
        return None
    if schema in LENGTHS:
        parts = [real(operands[0]), imag(operands[0])] if operands[0].type.kind == "c" else operands
        first, *others = [part * part if power == 2 else part for part in parts]
        return sum_(first, op.attrs["axes"]) if schema is NORM else first + others[0] if others else first
    for index, operand in enumerate(operands[: 1 + (schema is MUL)]):
        if (inner := _without_root(operand, power, depth - 1)) is not None:
            scale = operands[1 - index : 2 - index]
            for _ in range(power if scale else 1):
                inner = apply(schema, inner, *scale, **op.attrs)
            return inner
    return None


class _Squarer:
    """An emitter that records each square with `pow`."""

    def add(self, node: Node) -> Any:
        op, *operands = node
        is_square = op.attrs["exponent"] == 2 if op.schema is INTEGER_POW else op.schema is MUL and node[1] is node[2]
        return pow(operands[0], 2) if is_square and op.type.kind == "f" else REPLAY.add(node)


def with_smooth_squares(graph: Graph) -> Graph:
    """A graph in which `r * r` is treated as `r ** 2` is, and so is a square whose length had been computed already."""
    schemas = {node[0].schema for node in graph.body}
    if schemas.isdisjoint(LENGTHS) or schemas.isdisjoint((MUL, INTEGER_POW)):
        return graph
    return graph_of(lambda *inputs: graph.emit(_Squarer(), inputs), graph.input_types)
