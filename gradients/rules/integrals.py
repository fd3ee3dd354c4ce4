"""The derivative of an integral is an integral, and that of an ODE's solution solves another ODE."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any

from gradients.flags import spread
from gradients.forward.jvp import push_forward
from gradients.forward.transpose import Tangent
from gradients.jacobians import blocks
from gradients.masks import Masked
from gradients.registry import Op, register_gradient, register_jvp
from gradients.reverse.tape import pull_back
from tape import ops
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Signature
from tape.ir.types import float64, type_of
from tape.ops.integrals import (
    ADJOINT_FLOW,
    EXPLICIT,
    FLOW,
    INTEGRAL,
    NO_JUMPS,
    QUADRATURE,
    RUNGE_KUTTA,
    STIFF_SOLVE,
    Stepping,
    switch,
    with_operands,
)
from tape.recorder.record import apply
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace
from tape.transforms.mapping import map_flat

Gradients = list[Tensor | None]

# Up to this many numbers, their tangents are integrated together. That stores nothing and can be compiled, and the
# adjoint equation has to start afresh at each of the times.
FEW = 24
RTOL = 1e-6  # a derivative is found at least this accurately, however loose the solution's tolerances
COUPLED = 200  # up to this size the whole Jacobian is formed, which makes Robertson's Hessian four times as fast
TIME = type_of((), float64)


def _real_size(tensors: Sequence[Tensor]) -> int:
    return sum(x.size * (1 + (x.type.kind == "c")) for x in tensors)


def _joined(tensors: Sequence[Any]) -> Tensor:
    parts = [part for x in tensors for part in ((ops.real(x), ops.imag(x)) if x.type.kind == "c" else (x,))]
    return ops.concat([ops.cast(ops.reshaped(x, (x.size,)), float64) for x in parts])


def _split(vectors: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `_joined`, along the last axis."""
    results, start = [], 0
    for x in like:
        count = 1 + (x.type.kind == "c")
        parts = [ops.slice_along(vectors, vectors.ndim - 1, start + k * x.size, x.size) for k in range(count)]
        whole = ops.complex_(*parts) if parts[1:] else parts[0]
        results.append(ops.cast(ops.reshaped(whole, (*vectors.shape[:-1], *x.shape)), x.dtype))
        start += count * x.size
    return results


class _Switches:
    """An emitter that records a graph, and collects the switches that depend both on the time and on what is varied.

    Its results are a tensor, and whether that depends on each of the two.
    """

    def __init__(self) -> None:
        self.found: list[Tensor] = []

    def add(self, node: Node) -> Any:
        signature, *operands = node
        inputs, moving, varied = ([operand[k] for operand in operands] for k in range(3))
        result = REPLAY.add((signature, *inputs))
        if any(moving) and any(varied) and signature.items is None and signature.schema is not ITEM:
            self.found += [x for x in [switch(signature, inputs, result)] if x is not None]
        return result, any(moving), any(varied) and (signature.differentiable or signature.schema is ITEM)


def _no_jumps(graph: Graph, inputs: Sequence[Tensor], varied: Sequence[bool], how: Any, line: str) -> Any:
    """One, if the derivative of an integrand or of a field is all that there is. `inputs` are those of NoJumps."""
    count, switches = graph.arity - len(varied), _Switches()
    operands = inputs[1 + count :]

    def probe(t: Tensor, *state: Tensor) -> list[Tensor]:
        given = [(t, True, False), *[(y, True, True) for y in state], *zip(operands, repeat(False), varied)]
        value = graph.emit(switches, given)[0][0]
        if not switches.found:
            return []
        more = _jacobian(lambda y: replay(graph)(t, y, *operands)[0], state[0], how) if state else []
        return [value, ops.concat(switches.found), *more]

    function, more = with_operands(trace(probe, graph.input_types[:count]).with_literals())
    return apply(NO_JUMPS, *inputs[: 1 + count], *more, function=function, how=how, line=line) if switches.found else 1


@register_gradient("IntegralMarker")
def integral(op: Op, grad: Tensor) -> Gradients:
    _, a, b, *operands = op.inputs
    integrand, needs = replay(op.attrs["integrand"]), op.needs[3:]

    def at_limit(x: Tensor) -> Tensor:
        return ops.where(ops.isinf(x), 0, ops.sum(grad * integrand(x, *operands)[0]))

    def pulled(x: Tensor) -> list[Tensor]:
        return [_joined(list(compress(pull_back(integrand, [x, *operands], [False, *needs], [grad])[1:], needs)))]

    to_operands: list[Tensor] = []
    if any(needs):
        graph, more = with_operands(trace(pulled, [TIME]).with_literals())
        attrs = {**op.attrs, "integrand": graph}
        value = apply(INTEGRAL, apply(QUADRATURE, a, b, *more, **attrs), a, b, *more, **attrs)
        value = value * _no_jumps(op.attrs["integrand"], op.inputs[1:], needs, attrs["subdivision"], attrs["line"])
        to_operands = _split(value, list(compress(operands, needs)))
    return [None, -at_limit(a), at_limit(b), *spread(to_operands, needs)]


def _for_derivatives(stepping: Stepping) -> Stepping:
    tighter = min(1, RTOL / max(*stepping.rtol, RTOL))
    rtol, atol = tuple(x * tighter for x in stepping.rtol), tuple(x * tighter or 1e-18 for x in stepping.atol)
    method = "RK45" if stepping.method == "RK23" else stepping.method
    return Stepping(method, stepping.size, rtol, atol, stepping.max_step)


def _jacobian(field: Callable[[Tensor], Tensor], y: Tensor, stepping: Stepping) -> list[Tensor]:
    """What an implicit method needs. In a large system, only the block that the solution and each tangent share."""
    if stepping.method in EXPLICIT:
        return []
    size = y.size if y.size <= COUPLED else stepping.size
    return blocks(lambda head: [field(ops.concat([head, y[size:]]))[:size]], [y[:size]], "forward", None, careful=True)


def _farthest(t0: Tensor, times: Tensor) -> Tensor:
    return ops.gather(times, [ops.argmax(abs(times - t0))])


def _tangents(attrs: Any, inputs: Sequence[Tensor], directions: Sequence[Tensor | None]) -> Tensor:
    """How the states move, by time, direction and element. `y0` and each operand have a stack of directions or None."""
    y0, t0, times, *operands = inputs
    field, stepping, size = replay(attrs["field"]), _for_derivatives(attrs["stepping"]), y0.size
    present = [d is not None for d in directions[1:]]
    count = next(len(d) for d in directions if d is not None)

    def variational(t: Tensor, z: Tensor) -> Tensor:
        y, rows = z[:size], ops.reshaped(z[size:], (count, size))

        def along(row: Tensor, *moves: Tensor) -> list[Tensor]:
            return push_forward(field, [t, y, *operands], [None, row, *spread(moves, present)])[1]

        (moved,) = map_flat(along, [rows, *compress(directions[1:], present)], None, "an ODE")  # type: ignore[list-item]
        return ops.concat([field(t, y, *operands)[0], ops.reshaped(moved, (count * size,))])

    def with_jacobian(t: Tensor, z: Tensor) -> list[Tensor]:
        return [variational(t, z), *_jacobian(lambda z: variational(t, z), z, stepping)]

    first = ops.zeros((count, size)) if directions[0] is None else directions[0]
    z0 = ops.concat([y0, ops.reshaped(first, (count * size,))])
    graph, more = with_operands(trace(with_jacobian, [TIME, z0.type]).with_literals())
    end = _farthest(t0, times)
    solve, rest = RUNGE_KUTTA if stepping.method in EXPLICIT else STIFF_SOLVE, {"line": attrs["line"]}
    states = apply(solve, z0, t0, end, times, *more, field=graph, stepping=stepping, **rest)[0]
    states = apply(FLOW, states, z0, t0, times, *more, field=graph.pruned(outputs=[0]), stepping=stepping, **rest)
    smooth = _no_jumps(attrs["field"], [t0, end, y0, *operands], present, stepping, attrs["line"])
    return ops.reshaped(states[:, size:], (len(times), count, size)) * smooth


def _by_adjoint(op: Op, grad: Tensor, wanted: tuple[bool, ...]) -> Tensor:
    _, y0, t0, times, *operands = op.inputs
    field, stepping = replay(op.attrs["field"]), _for_derivatives(op.attrs["stepping"])

    def pullback(t: Tensor, y: Tensor, cotangent: Tensor, *given: Tensor) -> list[Tensor]:
        needs = [False, True, *wanted]
        pulled = _joined(list(compress(pull_back(field, [t, y, *given], needs, [cotangent]), needs)))
        return [pulled, *_jacobian(lambda y: field(t, y, *given)[0], y, stepping)]

    graph, more, _, _ = trace(pullback, [TIME, y0.type, y0.type, *[x.type for x in operands]]).with_literals()
    attrs = {**op.attrs, "stepping": stepping, "pullback": graph, "wanted": wanted}
    smooth = _no_jumps(op.attrs["field"], [t0, _farthest(t0, times), y0, *operands], wanted, stepping, attrs["line"])
    return apply(ADJOINT_FLOW, grad, *op.inputs[1:], *more, **attrs) * smooth


def _slopes(attrs: Any, inputs: Sequence[Tensor]) -> Tensor:
    """The field at each of a Flow's states. Both modes read those from the inputs, so that one tape serves both."""
    states, (times, *operands) = apply(FLOW, *inputs, **attrs), inputs[3:]
    return map_flat(lambda t, y: replay(attrs["field"])(t, y, *operands), [times, states], None, "an ODE")[0]


@register_gradient("OdeFlow")
def flow(op: Op, grad: Tensor) -> Gradients:
    _, y0, t0, _, *operands = op.inputs
    needs = [op.needs[1] or op.needs[2], *op.needs[4:]]
    sources = list(compress([y0, *operands], needs))
    if not (count := _real_size(sources)):
        pulled = [ops.zeros_like(x) for x in sources]
    elif count <= FEW:
        tangents = _tangents(op.attrs, op.inputs[1:], spread(_split(ops.eye(count), sources), needs))
        pulled = _split(ops.sum(tangents * grad[:, None, :], (0, 2)), sources)
    else:
        pulled = _split(_by_adjoint(op, grad, op.needs[4:]), [y0, *sources[needs[0] :]])[not needs[0] :]
    to_y0, *to_operands = spread(pulled, needs)
    # Starting later is starting from an earlier point of the same path.
    to_t0 = -ops.sum(to_y0 * replay(op.attrs["field"])(t0, y0, *operands)[0]) if op.needs[2] else None
    to_times = ops.sum(grad * _slopes(op.attrs, op.inputs), 1) if op.needs[3] else None
    return [None, to_y0, to_t0, to_times, *to_operands]


@register_gradient("OdeAdjointFlow")
def adjoint_flow(op: Op, grad: Tensor) -> Gradients:
    # The op is `J.T @ cotangent`, so `grad` times it is `cotangent` times the tangent `J @ grad`.
    cotangent, *inputs = op.inputs[: 2 + op.attrs["field"].arity]
    varying = [True, *op.attrs["wanted"]]
    directions = spread(_split(grad[None], list(compress([inputs[0], *inputs[3:]], varying))), varying)

    def tangent(*given: Tensor) -> list[Tensor]:
        return [_tangents(op.attrs, given, directions)[:, 0]]

    needs = op.needs[1 : 1 + len(inputs)]
    to_inputs = pull_back(tangent, inputs, needs, [cotangent]) if any(needs) else [None] * len(inputs)
    return [tangent(*inputs)[0], *to_inputs, *[None] * len(op.inputs[1 + len(inputs) :])]


@register_jvp(FLOW)
def flow_tangent(signature: Signature, inputs: Sequence[Tensor], given: Sequence[Tangent]) -> list[Tangent]:
    """Transposing the rule would integrate a tangent for every source, where one is enough."""
    attrs, (_, y0, t0, _, *operands) = signature.attrs, inputs
    _, dy0, dt0, dtimes, *moves = [tangent and tangent.value for tangent in given]
    total = None
    if dt0 is not None:
        dy0 = (0 if dy0 is None else dy0) - dt0 * replay(attrs["field"])(t0, y0, *operands)[0]
    if any(d is not None for d in (dy0, *moves)):
        total = _tangents(attrs, inputs[1:], [d if d is None else d[None] for d in (dy0, *moves)])[:, 0]
    if dtimes is not None:
        later = dtimes[:, None] * _slopes(attrs, inputs)
        total = later if total is None else total + later
    return [None if total is None else Masked(total)]
