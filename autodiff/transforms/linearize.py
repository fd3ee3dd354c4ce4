"""`linearize`: one forward pass, and then the derivative in any number of directions."""

from collections.abc import Callable
from typing import Any

from autodiff.boundary import boundary
from autodiff.containers.trees import flatten_like, settled
from autodiff.transforms.calls import FlatCall
from gradients.concrete_trace import trace_concrete
from gradients.forward.jvp import push_forward
from gradients.jacobians import of_first
from tape.ir.graph import Graph, extract, needed
from tape.ir.schema import input_node
from tape.recorder.replay import call, distinct
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

__all__ = ["linearize"]


def linearize(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from tangents of the primals to the tangent of that result, as `jvp` gives it.

    The values that the derivative needs are computed once and kept, so each call does only the linear part.
    """
    flat = FlatCall(f, primals, {}, tuple(range(len(primals))), has_aux)
    results, graph, arguments = trace_concrete(flat, flat.leaves)
    count, outputs = len(flat.leaves), len(results)

    def pushed(*given: Tensor) -> list[Tensor]:
        tangents, inputs = given[:count], given[count:]
        values, derivatives = push_forward(of_first(graph, inputs, count), inputs[:count], tangents)
        return [*values, *derivatives]

    traced = trace(pushed, [x.type for x in (*flat.leaves, *arguments)], "ad.linearize")
    fixed, linear, known = _split(traced.graph.without_effects(), count, outputs)
    computed = distinct(call(fixed, [*arguments, *traced.captured]))
    residuals = computed[len(known) :]
    # The first run's results are dropped unread, and so never computed, unless a loop makes them with its tangents.
    values = dict(zip(known, computed, strict=False))
    value = flat.result.unflatten(distinct([values.get(i, x) for i, x in enumerate(results)], arguments))

    def derivative(*tangents: Any) -> Any:
        directions = flatten_like(tangents, flat.structure, flat.leaves, "the tangents")
        return flat.result.unflatten(settled(call(linear, [*directions, *residuals])))

    return (value, boundary(derivative), flat.aux) if has_aux else (value, boundary(derivative))


def _split(graph: Graph, tangents: int, values: int) -> tuple[Graph, Graph, list[int]]:
    """Split a graph from `(*tangents, *others)` to `(*values, *derivatives)` by what depends on the tangents.

    The first graph maps the others to some of the values, whose indices come last, and then to the residuals. The
    second maps the tangents and the residuals to the derivatives.
    """
    nodes, derivatives = graph.nodes, graph.outputs[values:]
    varying = set(range(tangents))
    for position in range(graph.arity, len(nodes)):
        if not varying.isdisjoint(nodes[position][1:]):
            varying.add(position)
    read = {operand for position in needed(nodes, derivatives) & varying for operand in nodes[position][1:]}
    residuals = sorted((read | set(derivatives)) - varying)
    known = [index for index in range(values) if graph.outputs[index] not in varying]
    fixed = extract(nodes, range(tangents, graph.arity), [*[graph.outputs[index] for index in known], *residuals])
    cut = list(nodes)
    for position in residuals:
        cut[position] = input_node(nodes[position][0].type)
    linear = extract(cut, [*range(tangents), *residuals], derivatives)
    return fixed, linear, known
