"""Ops that hold graphs: loops, branches, and markers that change how a result is differentiated."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tape.ir.graph import Builder, Graph
from tape.ir.schema import Schema, Signature, input_node
from tape.ir.types import Type, bool_, type_of
from tape.ops.shapes import Flags, batch_size, with_batch
from tape.recorder.log import thread
from tape.recorder.record import apply, record
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

T = TypeVar("T")


def _scan_types(*inputs: Type, body: Graph, carries: int, sliced: int, length: int, reverse: bool) -> tuple[Type, ...]:
    return (*inputs[:carries], *[t.with_shape((length, *t.shape)) for t in body.output_types[carries:]])


# Inputs: the carries, the arrays to slice along their first axis, then whatever stays the same.
# `body` maps one step's inputs to the next carries and then the values to stack.
SCAN = Schema("Scan", _scan_types)


def scan(
    body: Graph,
    carries: Sequence[Tensor],
    sliced: Sequence[Tensor],
    fixed: Sequence[Tensor],
    length: int,
    reverse: bool = False,
) -> tuple[Tensor, ...]:
    """The last carries, then the stacked values.

    The op also stacks the carries that each step starts from, because its gradient needs them. The
    planner drops them where nothing does.
    """
    if not body.outputs and not body.has_effect():
        return ()
    history = [index for index in range(len(carries)) if index not in body.outputs[len(carries) :]]
    results = apply(
        SCAN,
        *carries,
        *sliced,
        *fixed,
        body=Graph(body.nodes, body.arity, [*body.outputs, *history]),
        carries=len(carries),
        sliced=len(sliced),
        length=length,
        reverse=reverse,
    )
    if body.has_effect():
        thread.log.flush()  # so that it prints now
    return results[: len(body.outputs)]


def map_op(signature: Signature, inputs: Sequence[Tensor], batched: Flags) -> Any:
    """Apply an op to each example in turn, in one loop: how ops with no batching rule are batched."""
    order = sorted(range(len(inputs)), key=lambda index: not batched[index])

    def step(*arguments: Tensor) -> Sequence[Tensor]:
        result = record(signature, [arguments[order.index(index)] for index in range(len(order))])
        return [result] if signature.items is None else result

    body, count = graph_of(step, [signature.inputs[index] for index in order]), sum(batched)
    ordered = [inputs[index] for index in order]
    results = scan(body, [], ordered[:count], ordered[count:], batch_size(inputs, batched))
    return results[0] if signature.items is None else results


# Inputs: the predicate, then the operands that both branches take.
COND = Schema("If", lambda predicate, *operands, if_true, if_false: if_true.output_types)


def cond(
    predicate: Tensor, branches: Sequence[tuple[Graph, Sequence[Tensor]]], operands: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The results of the first branch or the second. Each takes the operands, then tensors of its own."""
    inputs, graphs = [*operands, *branches[0][1], *branches[1][1]], []
    for (graph, own), start in zip(branches, (len(operands), len(inputs) - len(branches[1][1])), strict=True):
        builder = Builder([input_node(x.type) for x in inputs])
        graphs.append(builder.graph(graph.emit(builder, [*range(len(operands)), *range(start, start + len(own))])))
    return apply(COND, predicate, *inputs, if_true=graphs[0], if_false=graphs[1])


# Inputs: the carries, then whatever stays the same. Both graphs take them all.
WHILE = Schema("While", lambda *inputs, keep_going, body: body.output_types)


def _marked_types(*inputs: Type, count: int, **attrs: Any) -> tuple[Type, ...]:
    return inputs[:count]


# These two return their first `count` inputs, and send the gradient to the later ones in their place:
#
# - `sources` inputs get it from `backward`. That is a graph from the cotangents and the last inputs; or None, if
#   the last input is an opaque Python function; or the text of the error to raise.
# - The next inputs, if `forward` is a graph, get it by running that again on the sources and on them.
CUSTOM_GRADIENT = Schema("CustomGradient", _marked_types)
CHECKPOINT = Schema("Checkpoint", _marked_types)  # it has no sources


def marked_parts(inputs: Sequence[T], attrs: Mapping[str, Any]) -> tuple[Sequence[T], ...]:
    """The results, the sources, the other inputs of `forward`, and those of `backward`."""
    first = attrs["count"]
    second = first + attrs["sources"]
    third = second if attrs["forward"] is None else first + attrs["forward"].arity
    return inputs[:first], inputs[first:second], inputs[second:third], inputs[third:]


def _batch_after(inputs: Sequence[Tensor], batched: Flags) -> Tensor:
    return apply(AFTER, with_batch(inputs[0], batched[0], batch_size(inputs, batched)), *inputs[1:])


# Its first input, but not before the others exist. XLA can neither hoist what uses it nor merge that with a twin.
AFTER = Schema(
    "After",
    lambda x, *others: x,
    kind="movement",
    linear=[(0,)],
    batch=_batch_after,
    sample=lambda draw: ([draw.array(*draw.shape()), draw.indices(2)], {}),
)


PRINT = Schema("Print", lambda *inputs, format: type_of((), bool_), differentiable=False, effect=True)
