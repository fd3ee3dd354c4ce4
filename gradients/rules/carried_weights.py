"""Carries that a loop hands on unchanged, such as weights, differentiated as inputs that stay the same.

A carry's cotangent has the carry's dtype, and gets one more term at each step. In bfloat16 it would stop growing at
256. The terms of an input that stays the same are added in a wider dtype.
"""

from collections.abc import Sequence
from copy import copy

from gradients.masks import Masked
from gradients.registry import Op
from gradients.reverse.loops import FEW_STEPS
from tape.ir.graph import Builder, Graph
from tape.ir.schema import ITEM, input_node
from tape.ir.types import HALVES, complex64, float32
from tape.ops.arithmetic import WHERE
from tape.ops.control import COND, SCAN, WHILE
from tape.recorder.record import IDENTITY


def _source(graph: Graph, position: int) -> int | None:
    """The input that a node is equal to, if its structure shows one."""
    if position < graph.arity:
        return position
    op, *operands = graph.nodes[position]
    if op.schema is ITEM:
        index, (op, *operands) = op.attrs["index"], graph.nodes[operands[0]]
        if op.schema is COND:
            places = [_source(branch, branch.outputs[index]) for branch in op.graphs]
            if places[0] is not None and places[0] == places[1]:
                return _source(graph, operands[1 + places[0]])
        elif op.schema is WHILE or (op.schema is SCAN and index < op.attrs["carries"]):
            if _source(op.attrs["body"], op.attrs["body"].outputs[index]) == index:
                return _source(graph, operands[index])
    elif op.schema is IDENTITY:
        return _source(graph, operands[0])
    elif op.schema is WHERE and op.inputs[1] is op.inputs[2] is op.type:  # as in a batched while_loop
        first = _source(graph, operands[1])
        return first if first is not None and first == _source(graph, operands[2]) else None
    return None


def hoisted(op: Op, body: Graph, count: int) -> tuple[Op, Graph, list[int]]:
    """The loop and its body with one more last input for each such carry that could drift, and those carries."""
    steps = op.attrs.get("length")
    narrow = HALVES if type(steps) is int and steps <= FEW_STEPS else (*HALVES, float32, complex64)
    kept = [
        i for i in range(count) if op.needs[i] and op.inputs[i].dtype in narrow and _source(body, body.outputs[i]) == i
    ]
    if not kept:
        return op, body, kept
    builder = Builder([input_node(body.input_types[i]) for i in (*range(body.arity), *kept)])
    added = {carry: body.arity + place for place, carry in enumerate(kept)}
    results = body.emit(builder, [added.get(i, i) for i in range(body.arity)])
    op = copy(op)
    op.inputs += tuple([op.inputs[i] for i in kept])
    op.needs += (True,) * len(kept)
    op.needs_masks = [*op.needs_masks, *[op.needs_masks[i] for i in kept]]
    return op, builder.graph([i if i in added else y for i, y in enumerate(results)]), kept


def merged(gradients: Sequence[Masked | None], kept: Sequence[int]) -> list[Masked | None]:
    """The gradients of the loop as it was, from those of the hoisted one."""
    count = len(gradients) - len(kept)
    results = list(gradients[:count])
    for index, total in zip(kept, gradients[count:], strict=True):
        if (last := results[index]) is not None and total is not None:
            mask = None if last.mask is None or total.mask is None else last.mask + total.mask
            total = Masked(last.value + total.value, mask)
        results[index] = total
    return results
