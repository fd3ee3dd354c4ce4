"""The rules of ops that hold graphs. Each differentiates its graph with a tape of its own, masks and all."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from gradients.forward.control import Series, through_control_flow
from gradients.forward.jvp import masked_push_forward
from gradients.masked_rules import through_function, through_graph
from gradients.masks import Masked, carried
from gradients.registry import Op, register_gradient, register_jvp
from gradients.reverse.loops import BackwardStep, cotangents_of
from gradients.reverse.recomputation import reversed_loop
from gradients.reverse.tape import masked_pull_back
from gradients.rules.carried_weights import hoisted, merged
from tape import ops
from tape.errors import GradientError
from tape.ir.graph import Graph
from tape.ir.schema import Signature
from tape.ops.control import AFTER, CHECKPOINT, COND, SCAN, WHILE, cond, marked_parts, scan
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace

Gradients = list[Tensor | Masked | None]


def _as_asked(op: Op, gradients: Sequence[Masked | None]) -> Gradients:
    return [x if x is None or wanted else x.value for x, wanted in zip(gradients, op.needs_masks, strict=False)]


@register_gradient("Scan")
def scan_(op: Op, *grads: Tensor) -> Gradients:
    # A scan the other way. Each step runs the body again from the carries that were stacked for it.
    body, count, end = op.attrs["body"], op.attrs["carries"], op.attrs["carries"] + op.attrs["sliced"]
    history = [op.outputs[body.outputs.index(index, count)] for index in range(count)]
    op, body, kept = hoisted(op, body, count)
    backward = BackwardStep(op, grads, body, count, end)
    state, sliced = backward.state, [*history, *op.inputs[count:end], *backward.stacked]

    def step(*arguments: Tensor) -> list[Tensor]:
        rest = arguments[len(state) :]
        return backward(arguments[: len(state)], [*rest[:end], *rest[len(sliced) :]], rest[end : len(sliced)])

    types = [x.type for x in state] + [x.type.with_shape(x.shape[1:]) for x in sliced]
    graph, captured, _, _ = trace(step, types + [x.type for x in op.inputs[end:]]).with_literals()
    results = scan(graph, state, sliced, [*op.inputs[end:], *captured], op.attrs["length"], not op.attrs["reverse"])
    return _as_asked(op, merged(backward.gradients(results), kept))


@register_gradient("While")
def while_(op: Op, *grads: Tensor) -> Gradients:
    body, count = op.attrs["body"].without_effects(), len(op.outputs)
    wider, wider_body, kept = hoisted(op, body, count)
    backward = BackwardStep(wider, grads, wider_body, count, count)

    def step(state: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        return backward(state, [*inputs, *wider.inputs[len(inputs) :]])

    state = reversed_loop(op.attrs["keep_going"].without_effects(), body, op.inputs, step, backward.state)
    return _as_asked(op, merged(backward.gradients(state), kept))


@register_gradient("If")
def cond_(op: Op, *grads: Tensor) -> Gradients:
    (predicate, *operands), cotangents = op.inputs, cotangents_of(op, grads)
    has_mask = [x is not None and x.mask is not None for x in cotangents]
    arguments = [*operands, *carried(cotangents, has_mask)]

    def backward(branch: Graph) -> tuple[Graph, list[Tensor]]:
        def function(*given: Tensor) -> list[Tensor]:
            seeds = Masked.each(given[len(operands) :], op.arrived, has_mask)
            inputs, with_masks = given[: len(operands)], any(op.needs_masks)
            found = masked_pull_back(
                replay(branch.without_effects()), inputs, op.needs[1:], seeds, with_masks, op.flat_points
            )
            return carried(found, op.needs_masks[1:])

        traced = trace(function, [x.type for x in arguments]).with_literals()
        return traced.graph, traced.captured

    results = cond(predicate, [backward(op.attrs["if_true"]), backward(op.attrs["if_false"])], arguments)
    return _as_asked(op, Masked.each(results, op.needs, op.needs_masks))


@register_jvp(SCAN, COND, WHILE)
def control_flow_jvp(signature: Signature, inputs: Sequence[Tensor], tangents: Sequence[Any]) -> list[Masked | None]:
    # A series here is a value and its tangent, and then the tangent's mask if there can be any.
    selects = any(op.schema.selects for graph in signature.graphs for op in graph.signatures())
    with_masks = selects or signature.schema is COND or any(t and t.mask is not None for t in tangents)

    def as_series(values: Sequence[Tensor], given: Sequence[Masked | None]) -> list[Series]:
        missing = [None] * (1 + with_masks)
        return [[x, *(carried([t], [with_masks]) or missing)] for x, t in zip(values, given, strict=True)]

    def tangents_of(series: Sequence[Series]) -> list[Masked | None]:
        return [None if each[1] is None else Masked(*each[1:]) for each in series]

    def expand(graph: Graph, series: Sequence[Series]) -> list[Series]:
        return as_series(*masked_push_forward(replay(graph), [each[0] for each in series], tangents_of(series)))

    return tangents_of(through_control_flow(signature, as_series(inputs, tangents), expand))


@register_gradient("Checkpoint", "CustomGradient")
def marked(op: Op, *grads: Tensor) -> Gradients:
    results, sources, others, captured = marked_parts(op.inputs, op.attrs)
    _, sources_need, others_need, _ = marked_parts(op.needs, op.attrs)
    backward, cotangents = op.attrs["backward"], cotangents_of(op, grads)
    to_sources: Sequence[Masked | None] = [None] * len(sources)
    to_others: Sequence[Masked | None] = [None] * len(others)
    if any(sources_need):
        if isinstance(backward, str):
            raise GradientError(backward)
        python = captured[0]._value.data if backward is None else None
        if python is not None and python.first_order_only and any(thread.log.follows(x._value) for x in sources):
            raise GradientError(
                f"{op.attrs['name']} or its gradient function converts values to NumPy or Python, so it has no second "
                "derivative. Write it with `ad` functions, or as an op with ad.define_op(host=True)."
            )
        # A cotangent that did not arrive is zeros, and so serves as its own mask.
        seeds = [
            x or Masked(grad, grad if grad.type.inexact else None) for x, grad in zip(cotangents, grads, strict=True)
        ]
        if python is None:
            to_sources = through_graph(backward, seeds, captured)
        else:
            to_sources = through_function(partial(python.run, sources), seeds)
    if any(others_need):
        # Waiting for the cotangent keeps XLA from merging this run with the first and storing its values.
        signal = ops.stop_gradient(next(compress(grads, op.arrived)))
        inputs = [apply(AFTER, x, signal) if x.ndim or need else x for x, need in zip(others, others_need, strict=True)]
        needs, forward = [*[False] * len(sources), *others_need], replay(op.attrs["forward"])
        found = masked_pull_back(forward, [*sources, *inputs], needs, cotangents, any(op.needs_masks), op.flat_points)
        to_others = found[len(sources) :]
    return _as_asked(op, [*[None] * len(results), *to_sources, *to_others, *[None] * len(captured)])


@register_jvp(CHECKPOINT)
def checkpoint_jvp(signature: Signature, inputs: Sequence[Tensor], tangents: Sequence[Any]) -> list[Masked | None]:
    count = signature.attrs["count"]
    return masked_push_forward(replay(signature.attrs["forward"]), inputs[count:], tangents[count:])[1]


@register_gradient("After")
def after(op: Op, grad: Tensor) -> Gradients:
    return [grad, *[None] * (len(op.inputs) - 1)]
