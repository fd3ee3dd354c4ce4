"""Lengths of something that touches zero with no slope, such as `norm(d ** 2)` at `d = 0`.

A length's slope at its origin is 0 by convention. The chain rule multiplies the curvature of the argument by that, and
so would give 0 where the answer is 2. It is right only if the argument stays at zero, as the distance from a point to
itself does. The two differ in whether the argument's tangent moves, so a length's derivative is marked with that
tangent, and the next derivative is NaN where it is zero and moves. Other programs never compute the tangent.

Forward mode has the tangent at hand. A backward pass takes it along a direction with no special property.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from gradients import masks
from gradients.flat_points import is_linear_in
from tape import ops
from tape.cache import Cache, shared_cache
from tape.errors import GradientError
from tape.ir import dependence
from tape.ir.graph import Graph, SymbolicEmitter
from tape.ir.schema import Signature
from tape.ir.types import Type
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


def _at_origin(op: Signature, index: int, inputs: Sequence[Tensor], grad: Tensor | None = None) -> Tensor:
    """Which elements of one input go into a length that is zero, and whose cotangent is not."""
    origin = record(op, inputs) == 0
    return masks.read_by(
        [origin if grad is None else origin & (grad != 0)], op.schema.depends(op)[index], op.inputs[index].shape
    )


def marked_tangent(op: Signature, inputs: Sequence[Tensor], index: int, tangent: Tensor) -> Tensor:
    """For forward mode: the tangent of one of a length's inputs, marked."""
    return apply(STATIONARY, tangent, tangent, inputs[index], _at_origin(op, index, inputs))


def _direction(type_: Type, seed: int) -> Tensor:
    """A source's tangent. No element is zero, and no two are likely to cancel."""
    steps = ops.astype(ops.reshaped(ops.iota(type_.size), type_.shape), "float32") + 0.618 * seed
    parts = 2 + ops.sin(steps)
    return ops.move(ops.cast(parts + 1j * ops.cos(steps) if type_.kind == "c" else parts, type_.dtype), type_.device)


def _marked(op: Signature, index: int, slope: Tensor, tangent: Tensor, grad: Tensor, *inputs: Tensor) -> Tensor:
    return apply(STATIONARY, slope, tangent, inputs[index], _at_origin(op, index, inputs, grad))


def _marked_from_outside(slope: Tensor, tangent: Tensor, x: Tensor) -> Tensor:
    """For what goes into a loop, a step, a branch or a checkpoint. A length there gives no gradient at its origin."""
    return apply(STATIONARY, slope, tangent, x, slope == 0)


def _where_it_moves(unknown: Tensor, movement: Tensor, tangent: Tensor, x: Tensor, origin: Tensor) -> Tensor:
    """What the rule of a mark gives `x`, kept only where the tangent moves, and marked for the derivative after it."""
    stationary = origin & (tangent == 0)
    movement = ops.sum_to(ops.where(stationary, movement, 0), x.shape)
    stationary = masks.read_by([stationary], dependence.broadcast(x.ndim, stationary.ndim), x.shape)
    return apply(STATIONARY, apply(MASK, unknown, movement != 0), movement, x, stationary)


class Marks:
    """For a backward pass: it marks the gradients that lengths give, and works out the rule of an earlier mark.

    Args:
        saved: the values that the rules read, by name.
    """

    def __init__(
        self, emitter: SymbolicEmitter, saved: dict[Name, Any], active: Sequence[tuple[Equation, Wanted]]
    ) -> None:
        self.emitter, self.saved = emitter, saved
        self.wanted: dict[Name, list[int]] = {}  # by an equation's first result: the inputs whose tangents it needs
        curved: set[Name] = set()  # all that is not a linear function of the sources
        for (derivative, inputs, outputs), wanted in active:
            op, varied = derivative.signature, [index for index, level in enumerate(wanted) if level]
            if op.schema is STATIONARY:
                self.wanted[outputs[0]] = [1] if {1, 2} <= set(varied) else []
            elif has_origin(op):
                self.wanted[outputs[0]] = [index for index in varied if inputs[index] in curved]
            if not (is_linear_in(op, varied) and curved.isdisjoint(inputs)):
                curved.update(outputs)
        names = [inputs[index] for (_, inputs, outputs), _ in active for index in self.wanted.get(outputs[0], ())]
        self.tangents = self._tangents(active, useful([equation for equation, _ in active], names)) if names else {}

    def _tangents(self, active: Sequence[tuple[Equation, Wanted]], needed: set[Name]) -> dict[Name, Any]:
        """Forward mode over the equations.

        The result of a `custom_gradient` that is not traced counts as one more source: its function may have effects,
        as a hook does, and must not run a second time.
        """
        from gradients.forward.transpose import op_jvp  # noqa: PLC0415 (it runs backward passes itself)

        tangents: dict[Name, Any] = {}
        for (derivative, inputs, outputs), wanted in active:
            if needed.isdisjoint(outputs) or not (derivative.pure or derivative.signature.schema.user_defined):
                continue
            given = [
                self._tangent(tangents, name, type_) if level else None
                for name, type_, level in zip(inputs, derivative.signature.inputs, wanted, strict=True)
            ]
            values = list(map(self.saved.get, (*inputs, *outputs)))
            with suppress(GradientError):
                is_still = all(tangent is None for tangent in given)
                found = () if is_still else op_jvp(derivative, self.emitter, values, given, [None] * len(given))
                tangents |= dict.fromkeys(outputs) | dict(zip(outputs, found, strict=False))
        return tangents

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
            (slope, mask), tangent = found[place], self._tangent(self.tangents, inputs[index], op.inputs[index])
            if tangent is None:
                continue
            if op.schema is STATIONARY:
                slope = self._emit(_where_it_moves, (), slope, tangent, *values[1:])
            elif op.schema not in LENGTHS:
                slope = self._emit(_marked_from_outside, (), slope, tangent, values[index])
            else:
                slope = self._emit(_marked, (op, index), slope, tangent, grad, *values)
            found[place] = slope, mask
        return list(found.items())
