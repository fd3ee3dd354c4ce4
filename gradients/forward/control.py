"""Forward mode through loops and branches. Transposing their rules would store every step."""

from collections.abc import Sequence

from gradients.dependence import affected, over_steps
from gradients.forward.jvp import push_forward
from gradients.forward.transpose import DIRECT, Tangent
from tape import ops
from tape.ir.graph import Builder, Graph
from tape.ir.schema import Signature
from tape.ops.control import COND, SCAN, WHILE, cond, scan
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace


def _paired(graph: Graph, present: Sequence[bool], wanted: Sequence[bool]) -> tuple[Graph, list[Tensor]]:
    """A graph that takes each present input's tangent right after it, and gives each wanted output's likewise.

    Its last inputs are the tensors returned with it, which users' rules have brought in.
    """

    def both(*arguments: Tensor) -> list[Tensor]:
        rest = iter(arguments)
        pairs = [(next(rest), next(rest) if flag else None) for flag in present]
        results, tangents = push_forward(replay(graph.without_effects()), [x for x, _ in pairs], [t for _, t in pairs])
        return _interleaved(results, [t if flag else None for t, flag in zip(tangents, wanted, strict=True)])

    types = [type_ for type_, flag in zip(graph.input_types, present, strict=True) for _ in range(1 + flag)]
    traced = trace(both, types).with_literals()
    return traced.graph, traced.captured


def _interleaved(values: Sequence[Tensor], tangents: Sequence[Tangent]) -> list[Tensor]:
    return [x for pair in zip(values, tangents, strict=True) for x in pair if x is not None]


def _split(results: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tangent]:
    rest = iter(results)
    return [(next(rest), next(rest) if flag else None)[1] for flag in wanted]


def _for_loop(
    body: Graph, inputs: Sequence[Tensor], given: Sequence[Tangent], count: int
) -> tuple[list[Tangent], list[bool], list[bool]]:
    """The tangents, with zeros for each carry that gets one in a later step; and which inputs and outputs have one."""
    present = over_steps(affected, body, [t is not None for t in given], count)
    tangents = [
        ops.zeros_like(x) if t is None and flag else t for x, t, flag in zip(inputs, given, present, strict=True)
    ]
    return tangents, present, present[:count] + affected(body, present)[count:]


def _push_scan(signature: Signature, inputs: Sequence[Tensor], given: Sequence[Tangent]) -> list[Tangent]:
    attrs = signature.attrs
    count, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
    given, present, wanted = _for_loop(attrs["body"], inputs, given, count)
    body, captured = _paired(attrs["body"], present, wanted)
    parts = slice(count), slice(count, end), slice(end, None)
    carries, sliced, fixed = (_interleaved(inputs[part], given[part]) for part in parts)
    return _split(scan(body, carries, sliced, fixed + captured, attrs["length"], attrs["reverse"]), wanted)


def _push_cond(signature: Signature, inputs: Sequence[Tensor], given: Sequence[Tangent]) -> list[Tangent]:
    present, branches = [t is not None for t in given[1:]], [signature.attrs["if_true"], signature.attrs["if_false"]]
    wanted = list(map(any, zip(*[affected(branch, present) for branch in branches], strict=True)))
    sides = [_paired(branch, present, wanted) for branch in branches]
    return _split(cond(inputs[0], sides, _interleaved(inputs[1:], given[1:])), wanted)


def _push_while(signature: Signature, inputs: Sequence[Tensor], given: Sequence[Tangent]) -> list[Tangent]:
    given, present, wanted = _for_loop(signature.attrs["body"], inputs, given, len(signature.outputs))
    body, captured = _paired(signature.attrs["body"], present, wanted)
    places = [index + sum(present[:index]) for index in range(len(present))]
    builder = Builder(body.nodes[: body.arity])
    keep_going = builder.graph(signature.attrs["keep_going"].without_effects().emit(builder, places))
    return _split(apply(WHILE, *_interleaved(inputs, given), *captured, keep_going=keep_going, body=body), wanted)


DIRECT.update({SCAN: _push_scan, COND: _push_cond, WHILE: _push_while})
