"""Taylor mode: the derivatives of every node of a graph along a curve, each worked out once.

An op's rule gives a graph for its result's first derivative, and derivative `k` of the result is derivative `k - 1`
of that graph. Equal nodes are shared, so the rules lead back to nodes that exist already (`sin` to `cos` to `sin`),
and products follow Leibniz's formula. The work is therefore polynomial in the order, where nesting `jvp` doubles it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial, reduce
from itertools import compress
from math import comb, factorial
from typing import Any, NamedTuple

from autodiff.structured.freezing import FROZEN
from backends.constants import is_zeros
from backends.passes.simplify import simplified
from gradients.concrete_trace import trace_concrete
from gradients.derivative import derivative_of
from gradients.flags import spread
from gradients.forward.control import Series, filled, through_control_flow
from gradients.forward.jvp import push_forward
from gradients.masks import masked
from tape import ops
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Signature
from tape.ir.types import OPAQUE, PYTHON_SCALARS
from tape.ops.arithmetic import DIV, MUL
from tape.ops.control import AFTER, COND, SCAN, WHILE
from tape.ops.linalg import COFACTORS, DET, EXPM, INV
from tape.recorder.record import IDENTITY, apply, record
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of


def expand(graph: Graph, inputs: Sequence[Series], order: int) -> list[Series]:
    """The series of the graph's outputs, from those of its inputs. Each has `order + 1` entries."""
    expansion = _Expansion(order)
    outputs = graph.emit(expansion, [_leaf(series) for series in inputs])
    expansion.horizon = 0
    return [[expansion.derivative(term, k) for k in range(order + 1)] for term in outputs]


class _OpCall:
    """One application of an op. `known[k]` holds derivative `k` of each of its results."""

    __slots__ = ("horizon", "known", "operands", "signature", "tangents", "varies")

    def __init__(self, signature: Any, operands: Sequence[_Term], varies: bool, horizon: int = 0) -> None:
        self.signature, self.operands, self.varies, self.horizon = signature, operands, varies, horizon
        self.known: dict[int, Sequence[Any]] = {}
        self.tangents: list[_Term | None] | None = None


class _Term(NamedTuple):
    """Derivative number `shift` of one result of a call, as a function of time in its own right."""

    call: _OpCall
    output: int = 0
    shift: int = 0

    @property
    def varies(self) -> bool:
        call = self.call
        return call.varies and (call.signature is None or call.signature.outputs[self.output].inexact)

    def derivative(self, order: int) -> _Term:
        return self._replace(shift=self.shift + order)


def _leaf(series: Series) -> _Term:
    call = _OpCall(None, (), any(x is not None for x in series[1:]))
    call.known = {k: [x] for k, x in enumerate(series)}
    return _Term(call)


# Work that yields each (call, order) that it has to wait for. Recursion would overflow on a long graph.
Work = Generator[tuple[_OpCall, int], None, Any]


def _get(term: _Term | None, order: int) -> Work:
    if term is None or (order + term.shift and not term.varies):
        return None
    if order + term.shift not in term.call.known:
        yield term.call, order + term.shift
    return term.call.known[order + term.shift][term.output]


def _get_all(terms: Iterable[_Term | None], order: int) -> Work:
    found = []
    for term in terms:
        found.append((yield from _get(term, order)))
    return found


def _get_series(term: _Term, orders: int) -> Work:
    return (yield from _get_all(map(term.derivative, range(orders)), 0))


class _Expansion:
    """An emitter whose results are terms. It records only the derivatives that are asked for."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.horizon = order  # up to which order a new call's operands are sure not to depend on the call
        self.calls: dict[Node, _OpCall] = {}
        self.constants: dict[Any, _Term] = {}

    def add(self, node: Node) -> _Term:
        signature, *operands = node
        if signature.schema is ITEM:
            return _Term(operands[0].call, signature.attrs["index"])
        if signature.schema in (IDENTITY, AFTER):
            return operands[0]
        if signature.schema is MUL and operands[0].shift and (regrouped := self._regrouped(signature, *operands)):
            return regrouped
        if node not in self.calls:
            varies = signature.differentiable and any(term.varies for term in operands)
            self.calls[node] = _OpCall(signature, operands, varies, self.horizon)
        return _Term(self.calls[node])

    def _regrouped(self, outer: Signature, tangent: _Term, slope: _Term) -> _Term | None:
        """`dx * (a * b)` as `(dx * a) * b`. For `tanh`, `dx * a` exists already, which saves a third of the work."""
        inner = slope.call.signature
        if slope.shift or inner is None or inner.schema is not MUL or derivative_of(inner).is_users:
            return None
        a, b = slope.call.operands
        if outer.inputs != (outer.type, outer.type) or inner.inputs[1] is not outer.type:
            return None
        if not a.varies:
            return self.add((inner, a, self.add((outer, tangent, b))))
        return self.add((outer, self.add((outer, tangent, a)), b)) if inner is outer else None

    def derivative(self, term: _Term, order: int) -> Tensor | None:
        stack: list[tuple[Any, int, Work]] = [(None, order, _get(term, order))]
        while True:
            try:
                call, k = next(stack[-1][2])
                stack.append((call, k, self._work(call, k)))
            except StopIteration as finished:
                call, k, _ = stack.pop()
                if call is None:
                    return finished.value
                call.known[k] = finished.value

    def _work(self, call: _OpCall, order: int) -> Work:
        signature = call.signature
        if signature is None:
            return [None]
        found = yield from _get_all(call.operands, 0)
        values = [ops.filled(0, type_) if x is None else x for x, type_ in zip(found, signature.inputs, strict=True)]
        if signature.schema is FROZEN:
            x = yield from _get(call.operands[0], order)
            return [x if x is None or not order else masked(x, values[1])]
        if order == 0:
            results = _recorded(signature, values)
            # XLA would compute a `sin` again in each derivative that uses it, which adds a quarter at order 4.
            shared = self.order > 2 and call.varies and not signature.schema.linear and signature.nbytes >= 4096
            return [apply(AFTER, x) for x in results] if shared else results
        if signature.schema in (SCAN, COND, WHILE):
            return (yield from _through_loop(call, values, order))
        varying = {index for index, term in enumerate(call.operands) if term.varies}
        groups = _linear_groups(signature)
        for group in filter(varying.issubset, groups):
            return _linear(signature, group, values, (yield from _get_all(call.operands, order)))
        if groups == [(0,), (1,)]:
            left = yield from _get_series(call.operands[0], order + 1)
            right = yield from _get_series(call.operands[1], order + 1)
            return [_leibniz(lambda a, b: record(signature, [a, b]), left, right)]
        if groups and signature.schema is DIV:
            return [(yield from _quotient(call, order))]
        if groups and len(values) == 1 and signature.schema is EXPM and order > 2:
            return [_exponential([*values, *(yield from _get_series(call.operands[0], order + 1))[1:]])]
        if groups and len(values) == 1 and signature.schema is COFACTORS and order > 3:
            return (yield from _get_all(graph_of(_cofactors, signature.inputs).emit(self, call.operands), order))
        return (yield from _get_all(self._tangents(call, values), order - 1))

    def _tangents(self, call: _OpCall, values: Sequence[Tensor]) -> list[_Term | None]:
        """The first derivative of each result, as the op's rule gives it."""
        if call.tangents is None:
            varying = tuple(term.varies for term in call.operands)
            graph, extras = _tangent_graph(call.signature, values, varying)
            shifted = [term.derivative(1) for term in compress(call.operands, varying)]
            call.tangents = _unless_zero(graph, graph.emit(self, [*call.operands, *shifted, *map(self._fixed, extras)]))
        return call.tangents

    def _fixed(self, x: Tensor) -> _Term:
        """What a user's rule brought in. Equal numbers must be one term, or no node that uses them is shared."""
        data = x._value.data
        return self.constants.setdefault((x.type, repr(data)) if type(data) in PYTHON_SCALARS else x._value, _leaf([x]))


def _recorded(signature: Signature, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    result = record(signature, inputs)
    return [result] if signature.items is None else result


def _linear_groups(signature: Signature) -> list[tuple[int, ...]]:
    """A rule that a user has registered is followed even where the op is linear."""
    linear = not derivative_of(signature).is_users and signature.schema.linear
    return [tuple(range(len(signature.inputs)))] if linear is True else list(map(tuple, linear or ()))


def _linear(signature: Signature, group: Sequence[int], values: Sequence[Tensor], given: Series) -> Series:
    present = tuple(x is not None for x in given)
    if not any(present):
        return [None] * len(signature.outputs)
    if all(present[index] for index in group):
        return _recorded(signature, [value if x is None else x for value, x in zip(values, given, strict=True)])
    graph, extras = _tangent_graph(signature, values, present)
    return _unless_zero(graph, graph.emit(REPLAY, [*values, *compress(given, present), *extras]))


def _tangent_graph(
    signature: Signature, values: Sequence[Tensor], present: tuple[bool, ...]
) -> tuple[Graph, list[Tensor]]:
    """The graph from an op's inputs, the flagged ones' tangents and the tensors returned, to its results' tangents."""

    def tangents(*arguments: Tensor) -> list[Tensor]:
        directions = spread(arguments[len(values) :], present)
        inputs = [value if value.type is OPAQUE else x for value, x in zip(values, arguments, strict=False)]
        return push_forward(lambda *inputs: _recorded(signature, inputs), inputs, directions)[1]

    derivative, types = derivative_of(signature), list(compress(signature.inputs, present))
    if not derivative.pure:  # a user's rule runs on every call, and may read values
        _, graph, used = trace_concrete(tangents, [*values, *[ops.filled(0, type_) for type_ in types]])
        return graph, used[len(values) + len(types) :]
    if present not in derivative.taylor_graphs:
        derivative.taylor_graphs[present] = graph_of(tangents, [*signature.inputs, *types])
    return derivative.taylor_graphs[present], []


def _unless_zero(graph: Graph, results: Sequence[Any]) -> list[Any]:
    lean = simplified(graph)
    return [None if is_zeros(lean.nodes, p) else x for p, x in zip(lean.outputs, results, strict=True)]


def _leibniz(product: Callable[[Tensor, Tensor], Tensor], left: Series, right: Series) -> Tensor | None:
    """The last derivative of a product."""
    order = len(left) - 1
    by_weight: dict[int, list[Tensor]] = {}
    for k, (a, b) in enumerate(zip(left, reversed(right), strict=True)):
        if a is not None and b is not None:
            by_weight.setdefault(comb(order, k), []).append(product(a, b))
    sums = {weight: reduce(operator.add, terms) for weight, terms in by_weight.items()}
    return reduce(operator.add, [x if w == 1 else float(w) * x for w, x in sums.items()]) if sums else None


def _quotient(call: _OpCall, order: int) -> Work:
    """Leibniz's formula for `quotient * divisor`, solved for the quotient's last derivative."""
    top = yield from _get(call.operands[0], order)
    divisor = yield from _get_series(call.operands[1], order + 1)
    rest = _leibniz(operator.mul, [*(yield from _get_series(_Term(call), order)), None], divisor)
    if top is None and rest is None:
        return None
    result = (top if rest is None else -rest if top is None else top - rest) / divisor[0]
    return ops.cast(result, call.signature.type.dtype)


def _through_loop(call: _OpCall, values: Sequence[Tensor], order: int) -> Work:
    signature, highest = call.signature, max(order, call.horizon)
    inputs: list[Series] = []
    for term, value in zip(call.operands, values, strict=True):
        inputs.append([value, *(yield from _get_series(term, highest + 1))[1:]])
    outputs = through_control_flow(signature, inputs, partial(expand, order=highest))
    call.known = {k: [series[k] for series in outputs] for k in range(highest + 1)} | call.known
    return call.known[order]


# Each derivative of these two ops takes one more matrix, and so costs more than twice as much as the one before.


def _cofactors(a: Tensor) -> list[Tensor]:
    """Unlike the op, this has no finite derivatives at a singular matrix."""
    return [apply(DET, a)[..., None, None] * apply(INV, a).mT]


def _exponential(series: Series) -> Tensor:
    """Block Toeplitz matrices multiply as Taylor series do, so the last derivative is a corner of one's exponential."""
    blocks = [x / float(factorial(k)) for k, x in enumerate(filled(series))]
    zero, size, order = ops.zeros_like(blocks[0]), blocks[0].shape[-1], len(blocks) - 1
    matrix = ops.concat([ops.concat([*[zero] * k, *blocks[: order + 1 - k]], -1) for k in range(order + 1)], -2)
    return apply(EXPM, matrix)[..., :size, order * size :] * float(factorial(order))
