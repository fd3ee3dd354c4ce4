"""Lengths of something that touches zero with no slope, such as `norm(d ** 2)` at `d = 0`.

A length's slope at its origin is 0 by convention. The chain rule multiplies the curvature of the argument by that, and
so would give 0 where the answer is 2. It is right only if the argument stays at zero, as the distance from a point to
itself does. The two differ in whether the argument's tangent moves, so a length's derivative is marked with that
tangent, and the next derivative is NaN where it is zero and moves. Other programs never compute the tangent.

Forward mode has the tangent at hand. A backward pass takes it along a direction with no special property.

The tangent of a `custom_gradient` that is not traced comes from its gradient function. That may have effects, as a hook
does, so it runs only when the sweep reaches it, and that run is written down. Lengths after it are marked once the
sweep is over: their marks are zeros, which are added to every gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradients import masks
from gradients.flat_points import is_linear_in
from tape import ops
from tape.cache import Cache, shared_cache
from tape.errors import GradientError
from tape.ir import dependence
from tape.ir.graph import Graph, SymbolicEmitter
from tape.ir.schema import Signature, signature
from tape.ir.types import Type
from tape.ops.control import CUSTOM_GRADIENT
from tape.ops.masks import MASK
from tape.ops.powers import LENGTHS
from tape.ops.singularities import CARRIED, STATIONARY
from tape.recorder.record import apply, record
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.sweep import Cotangent, Equation, Name, Wanted, useful

_graphs: Cache[Graph] = shared_cache("marks of stationary points", 1000)


def has_origin(op: Signature) -> bool:
    """Whether the op is a length, holds one, or is a mark that stands for one."""
    inner = [each for graph in op.graphs for each in graph.signatures()]
    return op.schema in (STATIONARY, CARRIED) or any(each.schema in LENGTHS for each in (op, *inner))


def _at_origin(op: Signature, index: int, grad: Tensor | None, *inputs: Tensor) -> Tensor:
    """Which elements of one input go into a length that is zero, and whose cotangent is not."""
    origin = record(op, inputs) == 0
    return masks.read_by(
        [origin if grad is None else origin & (grad != 0)], op.schema.depends(op)[index], op.inputs[index].shape
    )


def marked_tangent(op: Signature, inputs: Sequence[Tensor], index: int, tangent: Tensor) -> Tensor:
    """For forward mode: the tangent of one of a length's inputs, marked."""
    return apply(STATIONARY, tangent, tangent, inputs[index], _at_origin(op, index, None, *inputs))


def _direction(type_: Type, seed: int) -> Tensor:
    """A source's tangent. No element is zero, and no two are likely to cancel."""
    steps = ops.astype(ops.reshaped(ops.iota(type_.size), type_.shape), "float32") + 0.618 * seed
    parts = 2 + ops.sin(steps)
    return ops.move(ops.cast(parts + 1j * ops.cos(steps) if type_.kind == "c" else parts, type_.dtype), type_.device)


def _origin_from_outside(slope: Tensor) -> Tensor:
    """For what goes into a loop, a step, a branch or a checkpoint. A length there gives no gradient at its origin."""
    return slope == 0


def _marked(slope: Tensor, tangent: Tensor, x: Tensor, origin: Tensor) -> Tensor:
    return apply(STATIONARY, slope, tangent, x, origin)


def _marked_zero(tangent: Tensor, x: Tensor, origin: Tensor) -> Tensor:
    return ops.sum(_marked(ops.zeros_like(x), tangent, x, origin))


def _plus(x: Tensor, zero: Tensor) -> Tensor:
    return x + ops.move(ops.cast(zero, x.dtype), x.type.device)


def _where_it_moves(unknown: Tensor, movement: Tensor, tangent: Tensor, x: Tensor, origin: Tensor) -> Tensor:
    """What the rule of a mark gives `x`, kept only where the tangent moves, and marked for the derivative after it."""
    stationary = origin & (tangent == 0)
    movement = ops.sum_to(ops.where(stationary, movement, 0), x.shape)
    stationary = masks.read_by([stationary], dependence.broadcast(x.ndim, stationary.ndim), x.shape)
    return apply(STATIONARY, apply(MASK, unknown, movement != 0), movement, x, stationary)


def _is_untraced(op: Signature) -> bool:
    return op.schema is CUSTOM_GRADIENT and op.attrs["backward"] is None


class Marks:
    """For a backward pass: it marks the gradients that lengths give, and works out the rule of an earlier mark.

    Args:
        saved: the values that the rules read, by name.
        is_last: nothing will differentiate this pass, so it needs no marks of its own.
    """

    def __init__(
        self, emitter: SymbolicEmitter, saved: dict[Name, Any], active: Sequence[tuple[Equation, Wanted]], is_last: bool
    ) -> None:
        self.emitter, self.saved, self.active = emitter, saved, active
        self.wanted: dict[Name, list[int]] = {}  # by an equation's first result: the inputs whose tangents it needs
        self.late: list[tuple[Name, Type, Any]] = []  # each argument that is still to be marked, with its origin
        self.waiting: set[Name] = set()  # all that depends on a gradient function that has not run
        curved: set[Name] = set()  # all that is not a linear function of the sources
        unrun: dict[Name, Any] = {}  # those functions, by their ops' results
        now, later = list[Name](), list[Name]()
        for (derivative, inputs, outputs), wanted in active:
            op, varied = derivative.signature, [index for index, level in enumerate(wanted) if level]
            if op.schema is STATIONARY:
                self.wanted[outputs[0]] = [1] if {1, 2} <= set(varied) else []
                now += [inputs[index] for index in self.wanted[outputs[0]]]
            elif not is_last and has_origin(op):
                self.wanted[outputs[0]] = [index for index in varied if inputs[index] in curved]
                for index in self.wanted[outputs[0]]:
                    (later if inputs[index] in self.waiting else now).append(inputs[index])
            if not (is_linear_in(op, varied) and curved.isdisjoint(inputs)):
                curved.update(outputs)
            if _is_untraced(op) and (function := saved[inputs[-1]]._value.data).traced is None:
                unrun |= dict.fromkeys(outputs, function)
            if outputs[0] in unrun or not self.waiting.isdisjoint(inputs):
                self.waiting.update(outputs)
        for name in self._before(later).intersection(unrun):
            unrun[name].keeps_graph = True
        self.tangents = self._tangents(now)

    def _before(self, names: Sequence[Name]) -> set[Name]:
        return useful([equation for equation, _ in self.active], names) if names else set()

    def _tangents(self, names: Sequence[Name]) -> dict[Name, Any]:
        """Forward mode, as far as the names. A result that it cannot reach counts as one more source."""
        tangents: dict[Name, Any] = {}
        needed = self._before(names)
        for (derivative, inputs, outputs), wanted in self.active if needed else ():
            op = derivative.signature
            if needed.isdisjoint(outputs) or not (derivative.pure or op.schema.user_defined or _is_untraced(op)):
                continue
            given = [
                self._tangent(tangents, name, type_) if level else None
                for name, type_, level in zip(inputs, op.inputs, wanted, strict=True)
            ]
            values = list(map(self.saved.get, (*inputs, *outputs)))
            try:
                found = () if all(tangent is None for tangent in given) else self._jvp(derivative, values, given)
                tangents |= dict.fromkeys(outputs) | dict(zip(outputs, found, strict=False))
            except GradientError:
                if op.schema is CUSTOM_GRADIENT:  # such as one that clips: its first inputs are its body's results
                    tangents |= {name: t for name, t in zip(outputs, given, strict=False) if t is not None}
        return tangents

    def _jvp(self, derivative: Any, values: list[Any], given: list[Any]) -> Sequence[Any]:
        # These run backward passes themselves.
        from gradients.derivative import derivative_of  # noqa: PLC0415
        from gradients.forward.transpose import op_jvp  # noqa: PLC0415

        op, last = derivative.signature, len(given) - 1
        if _is_untraced(op):
            if (traced := values[last]._value.data.traced) is None:
                raise GradientError("the gradient function has not run")
            graph, captured = traced
            types = (*op.inputs[:last], *[x.type for x in captured])
            op = signature(CUSTOM_GRADIENT, types, **{**op.attrs, "backward": graph})
            derivative = derivative_of(op)
            values, given = [*values[:last], *captured, *values[last + 1 :]], given[:last] + [None] * len(captured)
        return op_jvp(derivative, self.emitter, values, given, [None] * len(given))

    def _tangent(self, tangents: dict[Name, Any], name: Name, type_: Type) -> Any:
        if name not in tangents:
            tangents[name] = self._emit(_direction, (type_, len(tangents) % 64)) if type_.inexact else None
        return tangents[name]

    def _emit(self, function: Callable[..., Tensor], attrs: tuple, *arguments: Any) -> Any:
        key = (function, attrs, types := tuple(map(self.emitter.type, arguments)))
        graph = _graphs.get(key) or _graphs.put(key, graph_of(lambda *given: [function(*attrs, *given)], types))
        return self.emitter.call(graph, arguments)[0]

    def applied(
        self, equation: Equation, grad: Any, gradients: Iterable[tuple[int, Cotangent]]
    ) -> list[tuple[int, Cotangent]]:
        """The gradients of an equation that is in `wanted`, from those that its rule gave for the cotangent `grad`."""
        (derivative, inputs, outputs), found = equation, dict(gradients)
        op, values = derivative.signature, list(map(self.saved.get, inputs))
        for index in self.wanted[outputs[0]]:
            place = 2 if op.schema is STATIONARY else index
            if place not in found:
                continue
            (slope, mask), name, type_ = found[place], inputs[index], op.inputs[index]
            if op.schema is STATIONARY:
                if (tangent := self._tangent(self.tangents, name, type_)) is not None:
                    found[place] = self._emit(_where_it_moves, (), slope, tangent, *values[1:]), mask
                continue
            if op.schema in LENGTHS:
                origin = self._emit(_at_origin, (op, index), grad, *values)
            else:
                origin = self._emit(_origin_from_outside, (), slope)
            if name in self.waiting:
                self.late.append((name, type_, origin))
            elif (tangent := self._tangent(self.tangents, name, type_)) is not None:
                found[place] = self._emit(_marked, (), slope, tangent, values[index], origin), mask
        return list(found.items())

    def with_late_marks(self, found: Sequence[Cotangent | None]) -> list[Cotangent | None]:
        """The sources' cotangents, with the marks that had to wait for gradient functions."""
        tangents, total = self._tangents([name for name, _, _ in self.late]), None
        for name, type_, origin in self.late:
            if (tangent := self._tangent(tangents, name, type_)) is not None:
                zero = self._emit(_marked_zero, (), tangent, self.saved[name], origin)
                total = zero if total is None else self._emit(_plus, (), total, zero)
        return [c if c is None or total is None else (self._emit(_plus, (), c[0], total), c[1]) for c in found]
