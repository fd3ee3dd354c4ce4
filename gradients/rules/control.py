from collections.abc import Sequence
from itertools import compress

from gradients.activity import over_steps, useful_inputs, varied_outputs
from gradients.flags import spread
from gradients.forward.control import Series, through_control_flow
from gradients.forward.jvp import push_forward
from gradients.registry import Op, register_gradient, register_jvp
from gradients.reverse.tape import pull_back, vjp_function
from tape import ops
from tape.errors import GradientError
from tape.ir.graph import Graph
from tape.ir.schema import Signature
from tape.ops.control import AFTER, COND, SCAN, WHILE, cond, marked_parts, scan
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace

Gradients = list[Tensor | None]


@register_gradient("Scan")
def scan_(op: Op, *grads: Tensor) -> Gradients:
    # A scan the other way. Each step runs the body again from the carries that were stacked for it.
    body, count, end = op.attrs["body"], op.attrs["carries"], op.attrs["carries"] + op.attrs["sliced"]
    reached, varying = (
        over_steps(useful_inputs, body, op.arrived, count),
        over_steps(varied_outputs, body, op.needs, count),
    )
    active = [a and b for a, b in zip(reached[:count], varying, strict=False)]
    needs = [*active, *op.needs[count:]]
    history = [op.outputs[body.outputs.index(index, count)] for index in range(count)]
    carries = [*compress(grads, active), *[ops.zeros_like(x) for x in compress(op.inputs[end:], needs[end:])]]
    sliced = [*history, *op.inputs[count:end], *compress(grads[count:], op.arrived[count:])]

    def step(*arguments: Tensor) -> list[Tensor]:
        state, rest = arguments[: len(carries)], arguments[len(carries) :]
        cotangents = spread([*state[: sum(active)], *rest[end : len(sliced)]], [*active, *op.arrived[count:]])
        back = pull_back(replay(body.without_effects()), [*rest[:end], *rest[len(sliced) :]], needs, cotangents)
        totals = [total + g for total, g in zip(state[sum(active) :], compress(back[end:], needs[end:]), strict=True)]
        return [g for g in (*back[:count], *totals, *back[count:end]) if g is not None]

    types = [x.type for x in carries] + [x.type.with_shape(x.shape[1:]) for x in sliced]
    backward, captured, _, _ = trace(step, types + [x.type for x in op.inputs[end:]]).with_literals()
    results = scan(
        backward, carries, sliced, [*op.inputs[end:], *captured], op.attrs["length"], not op.attrs["reverse"]
    )
    return spread([*results[: sum(active)], *results[len(carries) :], *results[sum(active) : len(carries)]], needs)


@register_gradient("If")
def cond_(op: Op, *grads: Tensor) -> Gradients:
    predicate, *operands = op.inputs
    arguments = [*operands, *compress(grads, op.arrived)]

    def backward(branch: Graph) -> tuple[Graph, list[Tensor]]:
        function = vjp_function(replay(branch.without_effects()), op.needs[1:], op.arrived)
        traced = trace(function, [x.type for x in arguments]).with_literals()
        return traced.graph, traced.captured

    return spread(cond(predicate, [backward(op.attrs["if_true"]), backward(op.attrs["if_false"])], arguments), op.needs)


@register_gradient("While")
def while_(op: Op, *grads: Tensor) -> Gradients:
    raise GradientError(
        "a while_loop inside jit, vmap or another trace has no reverse-mode gradient unless its length is "
        "bounded. Pass max_steps=..., or use ad.scan or ad.fixed_point."
    )


@register_jvp(SCAN, COND, WHILE)
def control_flow_jvp(signature: Signature, inputs: Sequence[Tensor], tangents: Gradients) -> Gradients:
    def expand(graph: Graph, pairs: Sequence[Series]) -> list[Series]:
        return list(zip(*push_forward(replay(graph), [x for x, _ in pairs], [t for _, t in pairs]), strict=True))

    return [t for _, t in through_control_flow(signature, list(zip(inputs, tangents, strict=True)), expand)]


@register_gradient("Checkpoint", "CustomGradient")
def marked(op: Op, *grads: Tensor) -> Gradients:
    results, sources, others, captured = marked_parts(op.inputs, op.attrs)
    _, sources_need, others_need, _ = marked_parts(op.needs, op.attrs)
    backward = op.attrs["backward"]
    to_sources: Gradients = [None] * len(sources)
    to_others: Gradients = [None] * len(others)
    if any(sources_need):
        if isinstance(backward, str):
            raise GradientError(backward)
        python = captured[0]._value.data if backward is None else None
        if python is not None and python.first_order_only and any(thread.log.follows(x._value) for x in sources):
            raise GradientError(
                f"{op.attrs['name']} or its gradient function converts values to NumPy or Python, so it has no second "
                "derivative. Write it with `ad` functions, or as an op with ad.define_op(host=True)."
            )
        to_sources = backward.emit(REPLAY, [*grads, *captured]) if python is None else python.function(*grads)
    if any(others_need):
        # Waiting for the cotangent keeps XLA from merging this run with the first and storing its values.
        signal = ops.stop_gradient(next(compress(grads, op.arrived)))
        inputs = [apply(AFTER, x, signal) if x.ndim or need else x for x, need in zip(others, others_need, strict=True)]
        cotangents = spread(compress(grads, op.arrived), op.arrived)
        needs = [*[False] * len(sources), *others_need]

        def again(*arguments: Tensor) -> list[Tensor]:
            outputs = op.attrs["forward"].emit(REPLAY, arguments)
            return outputs if op.mask is None else [ops.where(op.mask != 0, outputs[0], 0)]

        to_others = pull_back(again, [*sources, *inputs], needs, cotangents)[len(sources) :]
    return [*[None] * len(results), *to_sources, *to_others, *[None] * len(captured)]


@register_gradient("After")
def after(op: Op, grad: Tensor) -> Gradients:
    return [grad, *[None] * (len(op.inputs) - 1)]
