"""Ops that hold graphs: loops, branches, and markers that change how a result is differentiated."""

from collections.abc import Mapping, Sequence
from math import isqrt
from typing import Any, TypeVar

from tape.ir.attrs import FALSE, GRAPH, Attr, Derived
from tape.ir.graph import Builder, Graph
from tape.ir.schema import Schema, Signature, input_node
from tape.ir.types import Type, bool_, type_of
from tape.ir.validation import NonNegative, need, need_alike
from tape.ops.indexing import slice_along
from tape.ops.shapes import Flags, batch_size, concat, reshaped, with_batch
from tape.recorder.log import thread
from tape.recorder.record import apply, record
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

T = TypeVar("T")


def _scan_types(*inputs: Type, body: Graph, carries: int, sliced: int, length: int, reverse: bool) -> tuple[Type, ...]:
    return (*inputs[:carries], *[t.with_shape((length, *t.shape)) for t in body.output_types[carries:]])


def _validate_scan(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    body, count, end = attrs["body"], attrs["carries"], attrs["carries"] + attrs["sliced"]
    need(end <= len(inputs) and non_negative(attrs["length"]), "its carries, sliced and length do not fit its inputs")
    need(all(t.shape[:1] == (attrs["length"],) for t in inputs[count:end]), "a sliced input has another length")
    step = [*inputs[:count], *[t.with_shape(t.shape[1:]) for t in inputs[count:end]], *inputs[end:]]
    need_alike(body.input_types, step, "the body's inputs")
    need_alike(body.output_types[:count], inputs[:count], "the body's first outputs")


def _with_history(body: Graph, carries: int) -> Graph:
    """The body, also giving the carries that each step starts from, which the gradient needs."""
    history = [index for index in range(min(carries, body.arity)) if index not in body.outputs[carries:]]
    return Graph(body.nodes, body.arity, [*body.outputs, *history])


# Inputs: the carries, the arrays to slice along their first axis, then whatever stays the same.
# `body` maps one step's inputs to the next carries and then the values to stack.
SCAN = Schema(
    "Scan",
    _scan_types,
    attrs={
        "body": GRAPH,
        "carries": Attr("integer"),
        "sliced": Attr("integer"),
        "length": Attr(
            "size", Derived("the first sliced input's", lambda inputs, attrs: inputs[attrs["carries"]].shape[0])
        ),
        "reverse": FALSE,
    },
    validate=_validate_scan,
    from_file=lambda attrs: attrs | {"body": _with_history(attrs["body"], attrs["carries"])},
)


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
    results = apply(
        SCAN,
        *carries,
        *sliced,
        *fixed,
        body=_with_history(body, len(carries)),
        carries=len(carries),
        sliced=len(sliced),
        length=length,
        reverse=reverse,
    )
    if body.has_effect():
        thread.log.flush()  # so that it prints now
    return results[: len(body.outputs)]


def nested_scan(
    body: Graph,
    carries: Sequence[Tensor],
    sliced: Sequence[Tensor],
    fixed: Sequence[Tensor],
    length: int,
    reverse: bool,
) -> Sequence[Tensor]:
    """`scan`, as a scan of scans. Its gradient stores about `2 * sqrt(length)` carries, and runs each step again."""
    inner, count = isqrt(length) or 1, len(carries)
    outer, left = divmod(length, inner)
    whole = [slice_along(x, 0, left * reverse, outer * inner) if left else x for x in sliced]
    chunks = [reshaped(x, (outer, inner, *x.shape[1:])) for x in whole]
    end = count + len(sliced)
    chunk = graph_of(
        lambda *given: scan(body, given[:count], given[count:end], given[end:], inner, reverse),
        [*[x.type for x in carries], *[x.type.with_shape(x.shape[1:]) for x in chunks], *[x.type for x in fixed]],
    )
    results = scan(chunk, carries, chunks, fixed, outer, reverse)
    stacks = [reshaped(y, (outer * inner, *y.shape[2:])) for y in results[count:]]
    if left:
        rest = [slice_along(x, 0, 0 if reverse else outer * inner, left) for x in sliced]
        results = scan(body, results[:count], rest, fixed, left, reverse)
        stacks = [concat([y, x] if reverse else [x, y]) for x, y in zip(stacks, results[count:], strict=True)]
    return [*results[:count], *stacks]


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


def _validate_cond(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    need((inputs[0].shape, inputs[0].dtype) == ((), bool_), "the predicate must be a bool scalar")
    for name in ("if_true", "if_false"):
        need_alike(attrs[name].input_types, inputs[1:], f"the inputs of {name}")
    need_alike(attrs["if_false"].output_types, attrs["if_true"].output_types, "the outputs of if_false")


# Inputs: the predicate, then the operands that both branches take.
COND = Schema(
    "If",
    lambda predicate, *operands, if_true, if_false: if_true.output_types,
    attrs={"if_true": GRAPH, "if_false": GRAPH},
    validate=_validate_cond,
)


def cond(
    predicate: Tensor, branches: Sequence[tuple[Graph, Sequence[Tensor]]], operands: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The results of the first branch or the second. Each takes the operands, then tensors of its own."""
    inputs, graphs = [*operands, *branches[0][1], *branches[1][1]], []
    for (graph, own), start in zip(branches, (len(operands), len(inputs) - len(branches[1][1])), strict=True):
        builder = Builder([input_node(x.type) for x in inputs])
        graphs.append(builder.graph(graph.emit(builder, [*range(len(operands)), *range(start, start + len(own))])))
    return apply(COND, predicate, *inputs, if_true=graphs[0], if_false=graphs[1])


def _validate_while(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    body, test = attrs["body"], attrs["keep_going"]
    need_alike(body.input_types, inputs, "the body's inputs")
    need_alike(test.input_types, inputs, "the inputs of keep_going")
    need_alike(body.output_types, inputs[: len(body.outputs)], "the body's outputs")
    need([(t.shape, t.dtype) for t in test.output_types] == [((), bool_)], "keep_going must give one bool scalar")


# Inputs: the carries, then whatever stays the same. Both graphs take them all.
WHILE = Schema(
    "While",
    lambda *inputs, keep_going, body: body.output_types,
    attrs={"keep_going": GRAPH, "body": GRAPH},
    validate=_validate_while,
)


def _marked_types(*inputs: Type, count: int, **attrs: Any) -> tuple[Type, ...]:
    return inputs[:count]


def _validate_marked(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    count, end = attrs["count"], attrs["count"] + attrs["sources"]
    forward, backward = attrs["forward"], attrs["backward"]
    need(end <= len(inputs), "its count and sources do not fit its inputs")
    sources = inputs[count:end]
    if forward is not None:
        need(forward.arity >= len(sources), "forward must take the sources")
        end = count + forward.arity
        need_alike(forward.input_types, inputs[count:end], "the inputs of forward")
        need_alike(forward.output_types, inputs[:count], "the outputs of forward")
    if isinstance(backward, Graph):
        need_alike(backward.input_types, [*inputs[:count], *inputs[end:]], "the inputs of backward")
        need_alike(backward.output_types, sources, "the outputs of backward")


def untraced(name: str) -> str:
    return f"the gradient function of {name} could not be traced, so the graph does not hold it"


def _marker(name: str, needs_backward: bool) -> Schema:
    def from_file(attrs: dict[str, Any]) -> dict[str, Any]:
        missing = attrs["backward"] is None and (needs_backward or attrs["sources"])
        return attrs | {"backward": untraced(attrs["name"])} if missing else attrs

    optional = Attr("graph", None)
    return Schema(
        name,
        _marked_types,
        attrs={
            "count": Attr("integer"),
            "sources": Attr("integer", 0),
            "forward": optional,
            "backward": optional,
            "name": Attr("text", ""),
        },
        validate=_validate_marked,
        to_file=lambda op, attrs: attrs if isinstance(attrs["backward"], Graph) else attrs | {"backward": None},
        from_file=from_file,
        exact=True,
    )


# These two return their first `count` inputs, and send the gradient to the later ones in their place:
#
# - `sources` inputs get it from `backward`. That is a graph from the cotangents and the last inputs; or None, if
#   the last input is an opaque Python function; or the text of the error to raise.
# - The next inputs, if `forward` is a graph, get it by running that again on the sources and on them.
CUSTOM_GRADIENT = _marker("CustomGradient", needs_backward=True)
CHECKPOINT = _marker("Checkpoint", needs_backward=False)  # it has no sources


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


PRINT = Schema(
    "Print",
    lambda *inputs, format: type_of((), bool_),
    differentiable=False,
    effect=True,
    to_file=lambda op, attrs: {"format": attrs["format"].text},
    portable=False,
)
