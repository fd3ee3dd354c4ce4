"""Batching: rewriting a graph for one example into a graph for many."""

from collections.abc import Sequence
from typing import Any

from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import TraceError
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Signature
from tape.ops.arithmetic import stop_gradient, where
from tape.ops.control import CHECKPOINT, COND, CUSTOM_GRADIENT, SCAN, WHILE, map_op, marked_parts, scan
from tape.ops.masks import ANY_EXAMPLE
from tape.ops.reductions import any as any_
from tape.ops.reductions import sum as sum_
from tape.ops.shapes import Flags, align_batch, batch_size, moveaxis, reshaped, with_batch
from tape.recorder.record import apply, record
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

_batched: Cache[tuple[Graph, tuple[bool, ...]]] = shared_cache("batched graphs")


class _Batcher:
    """An emitter whose results are pairs: a tensor, and whether its first axis is the batch."""

    def add(self, node: Node) -> Any:
        signature, *operands = node
        if signature.schema is ITEM:
            return operands[0][signature.attrs["index"]]
        inputs, flags = [x for x, _ in operands], tuple(flag for _, flag in operands)
        if any(flags) and signature.schema in _OWN_FLAGS:
            return _OWN_FLAGS[signature.schema](signature, inputs, flags)
        result = _batch_op(signature, inputs, flags) if any(flags) else record(signature, inputs)
        return (result, any(flags)) if signature.items is None else [(x, any(flags)) for x in result]


def _batch_op(signature: Signature, inputs: list[Tensor], flags: tuple[bool, ...]) -> Any:
    schema, attrs = signature.schema, signature.attrs
    if schema.batch is not None:
        result = schema.batch(inputs, flags, **attrs)
        return map_op(signature, inputs, flags) if result is NotImplemented else result
    if schema.kind == "elementwise":
        return apply(schema, *align_batch(inputs, flags), **attrs)
    if schema.kind == "reduction":
        return apply(schema, *inputs, **attrs | {"axes": tuple(axis + 1 for axis in attrs["axes"])})
    return map_op(signature, inputs, flags)


def batch(
    graph: Graph, flags: Sequence[bool], size: int, force: Sequence[bool] | None = None
) -> tuple[Graph, tuple[bool, ...]]:
    """The graph with a first axis of length `size` on the flagged inputs, and which outputs then have one.

    The outputs flagged in `force`, by default all, get the axis even if they do not depend on it.
    """
    forced = (True,) * len(graph.outputs) if force is None else tuple(force)
    key = (graph, tuple(flags), size, forced)
    found = _batched.get(key)
    if found is not None:
        return found
    batched: list[bool] = []

    def rewritten(*inputs: Tensor) -> list[Tensor]:
        results = graph.emit(_Batcher(), list(zip(inputs, flags, strict=True)))
        batched.extend(flag or wanted for (_, flag), wanted in zip(results, forced, strict=True))
        return [with_batch(x, flag, size) if wanted else x for (x, flag), wanted in zip(results, forced, strict=True)]

    types = [t.with_shape((size, *t.shape)) if flag else t for t, flag in zip(graph.input_types, flags, strict=True)]
    result = graph_of(rewritten, types)
    return _batched.put(key, (result, tuple(batched)), graph_weight(len(result.nodes)))


def _batch_loop(body: Graph, flags: Flags, count: int, size: int) -> Graph:
    """A loop's body with every carry batched."""
    return batch(body, [True] * count + list(flags[count:]), size)[0]


def _batched_all(inputs: Sequence[Tensor], flags: Flags, size: int) -> list[Tensor]:
    return [with_batch(x, flag, size) for x, flag in zip(inputs, flags, strict=False)]


def _batch_scan(signature: Signature, inputs: list[Tensor], flags: Flags) -> Any:
    attrs, size = signature.attrs, batch_size(inputs, flags)
    count, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
    # A carry that no example affects stays as it is: under a Jacobian, that is the whole primal loop.
    state, rest = tuple(flags[:count]), [False] * (len(signature.outputs) - count)
    while True:
        body, batched = batch(attrs["body"], [*state, *flags[count:]], size, [*state, *rest])
        if batched[:count] == state:
            break
        state = batched[:count]
    carries = [
        with_batch(x, flag, size) if wanted else x for x, flag, wanted in zip(inputs, flags, state, strict=False)
    ]
    sliced = [moveaxis(x, 0, 1) if flag else x for x, flag in zip(inputs[count:end], flags[count:end], strict=True)]
    results = scan(body, carries, sliced, inputs[end:], attrs["length"], attrs["reverse"])
    return [
        (moveaxis(x, 1, 0) if flag and index >= count else x, flag)
        for index, (x, flag) in enumerate(zip(results, batched, strict=True))
    ]


def _choose(chosen: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`x` for the chosen examples and `y` for the others."""
    return where(reshaped(chosen, chosen.shape + (1,) * (x.ndim - 1)), x, y)


def _is_observable(signature: Signature) -> bool:
    """Whether running a branch or step for an example that does not take it could print, fail or never end."""
    inner = [op for graph in signature.graphs for op in graph.signatures()]
    return signature.effect or any(op.can_fail or op.schema is WHILE for op in inner)


def _batch_cond(signature: Signature, inputs: list[Tensor], flags: Flags) -> Any:
    (predicate, *operands), size = inputs, batch_size(inputs, flags)
    if_true, if_false = (batch(signature.attrs[name], flags[1:], size)[0] for name in ("if_true", "if_false"))
    if not flags[0]:
        return _flagged(apply(COND, *inputs, if_true=if_true, if_false=if_false))
    if _is_observable(signature):
        return _flagged(map_op(signature, inputs, flags))

    def run(branch: Graph, taken: Tensor) -> list[Tensor]:
        # Examples that do not take a branch get no gradient from it, not even a NaN.
        pairs = zip(operands, flags[1:], strict=True)
        return branch.emit(REPLAY, [_choose(taken, x, stop_gradient(x)) if flag else x for x, flag in pairs])

    sides = zip(run(if_true, predicate), run(if_false, ~predicate), strict=True)
    return _flagged([_choose(predicate, x, y) for x, y in sides])


def _batch_while(signature: Signature, inputs: list[Tensor], flags: Flags) -> Any:
    count, size = len(signature.outputs), batch_size(inputs, flags)
    if _is_observable(signature):
        return _flagged(map_op(signature, inputs, flags))
    keep_going, body = (_batch_loop(signature.attrs[name], flags, count, size) for name in ("keep_going", "body"))

    def step(*arguments: Tensor) -> list[Tensor]:
        (going,) = keep_going.emit(REPLAY, arguments)
        return [_choose(going, new, old) for new, old in zip(body.emit(REPLAY, arguments), arguments, strict=False)]

    any_going = graph_of(lambda *arguments: [any_(keep_going.emit(REPLAY, arguments)[0])], body.input_types)
    arguments = [*_batched_all(inputs[:count], flags, size), *inputs[count:]]
    return _flagged(apply(WHILE, *arguments, keep_going=any_going, body=graph_of(step, body.input_types)))


def _batch_marked(signature: Signature, inputs: list[Tensor], flags: Flags) -> Any:
    attrs, size = dict(signature.attrs), batch_size(inputs, flags)
    count = attrs["count"]
    _, sources, others, captured = marked_parts(flags, attrs)
    if attrs["forward"] is not None:
        attrs["forward"] = batch(attrs["forward"], [*sources, *others], size)[0]
    if isinstance(attrs["backward"], Graph):
        each = batch(attrs["backward"], [*[True] * count, *captured], size)[0]

        def backward(*arguments: Tensor) -> list[Tensor]:
            return [g if flag else sum_(g, 0) for g, flag in zip(each.emit(REPLAY, arguments), sources, strict=True)]

        attrs["backward"] = graph_of(backward, each.input_types)
    elif attrs["backward"] is None and attrs["sources"]:
        raise TraceError(f"the gradient function of {attrs['name']} reads values, so it cannot be batched")
    return _flagged(apply(signature.schema, *_batched_all(inputs[:count], flags, size), *inputs[count:], **attrs))


def _batch_any_example(signature: Signature, inputs: list[Tensor], flags: Flags) -> Any:
    if not flags[1]:
        return apply(ANY_EXAMPLE, any_(inputs[0], 0), inputs[1]), False
    return apply(ANY_EXAMPLE, *inputs), flags[0]


def _flagged(results: Sequence[Tensor]) -> list[tuple[Tensor, bool]]:
    return [(x, True) for x in results]


# The ops whose rules also say which of their results have the batch axis.
_OWN_FLAGS = {
    ANY_EXAMPLE: _batch_any_example,
    SCAN: _batch_scan,
    COND: _batch_cond,
    WHILE: _batch_while,
    CHECKPOINT: _batch_marked,
    CUSTOM_GRADIENT: _batch_marked,
}
