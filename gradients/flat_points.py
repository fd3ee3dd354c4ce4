"""Points where a product is exactly flat, so that an infinite slope after it does no harm.

`sqrt(sum(d ** 2))` at `d = 0` is the usual case: the root's slope is infinite, the square's is zero, and the chain rule
gives NaN where a norm has the gradient 0. There are four cases in which the backward pass may take that term for zero:

- SCALED: a product with one factor exactly zero does not depend on the other factor, such as a length scale.
- EVEN: also a product of two zeros, if it is a square or two linear functions of the same values. What follows is then
  even, so its derivative is zero if it has one. Any two zeros will do unless a root steeper than `sqrt` follows, as in
  `cbrt(x * x * x)`.
- MAGNITUDE: `abs(d) ** p` is even for any `p`, and flat if that is above 1, as in a Minkowski distance.
- BOUNDED: a value that has just reached a fixed bound of `maximum`, `minimum` or `clip`, as in `sqrt(maximum(s, 0))`.
  It either turns back there or is held at the bound on one side, so again a derivative is zero if there is one.

This is no selection, and starts no mask: an infinite slope before the square still gives NaN, as in `sqrt(x) ** 2`, and
so does curvature through such a point.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from gradients.registry import Op, Rule
from tape import ops
from tape.ir.schema import Schema, Signature
from tape.ops.arithmetic import ABS, CLIP, DIV, INTEGER_POW, MAXIMUM, MINIMUM, MUL, POW, SCALED_POW, SQRT
from tape.ops.elementwise import CBRT, HYPOT
from tape.ops.linalg_factors import NORM
from tape.ops.masks import MASK, REPLACE
from tape.ops.products import MATMUL
from tape.ops.singularities import STATIONARY, TAYLOR_REMAINDER
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.sweep import Equation, Name, Wanted, useful

NEVER, SCALED, EVEN, MAGNITUDE, BOUNDED = range(5)
REPAIRED = 5  # for an op that holds graphs: the first derivative of a bound in it or after it may be on the same tape

_PRODUCTS, _ANY_ROOT = (MUL, DIV, MATMUL), (CBRT, POW, SCALED_POW)
_BOUNDS = (MAXIMUM, MINIMUM, CLIP)


def _ops_in(op: Signature) -> list[Signature]:
    return [op, *[inner for graph in op.graphs for inner in graph.signatures()]]


def is_steep(op: Signature) -> bool:
    """Whether a slope in the op can be infinite or unknown at a finite value, as at the edge of a domain."""
    return any(each.schema.domain or each.schema in (HYPOT, NORM) for each in _ops_in(op) if each.differentiable)


def is_linear_in(op: Signature, varied: Sequence[int]) -> bool:
    linear = op.schema.linear
    return linear is True or any(set(varied) <= set(group) for group in linear or ())


def _before(equations: Sequence[Equation], schemas: Sequence[Schema]) -> set[Name]:
    """The results of the equations that are or hold one of these ops, and all that they depend on."""
    holding = [outputs for d, _, outputs in equations if any(x.schema in schemas for x in _ops_in(d.signature))]
    return useful(equations, [name for outputs in holding for name in outputs])


def _feeding(equations: Sequence[Equation], schema: Schema) -> set[Name]:
    """The inputs of the equations that are or hold this op, and all that they depend on."""
    holding = [inputs for d, inputs, _ in equations if any(x.schema is schema for x in _ops_in(d.signature))]
    return useful(equations, [name for inputs in holding for name in inputs])


def _differentiated(equations: Sequence[Equation]) -> set[Name]:
    """A square whose first derivative is on this tape gets NaN from that on purpose, and must not cancel it."""
    found = {inputs[0] for d, inputs, _ in equations if d.signature.schema is REPLACE and len(set(inputs)) == 1}
    for d, inputs, outputs in reversed(equations):  # a matrix product's rule reads its factors through masks
        if d.signature.schema is MASK and outputs[0] in found:
            found.add(inputs[0])
    return found | _feeding(equations, STATIONARY)


def classify(active: Sequence[tuple[Equation, Wanted]], outside: int) -> dict[Name, int]:
    """The case of each equation that has one, by the name of its first result.

    `outside` is the case of the loop, branch or checkpoint whose graph the equations are, if any.
    """
    equations = [equation for equation, _ in active]
    steep = [(d.signature, outputs) for d, _, outputs in equations if is_steep(d.signature)]
    before_steep = useful(equations, [outputs[0] for _, outputs in steep])
    roots_of_any_order = [outputs for op, outputs in steep if any(x.schema in _ANY_ROOT for x in _ops_in(op))]
    before_any_root = useful(equations, [outputs[0] for outputs in roots_of_any_order])
    differentiated = _differentiated(equations)
    before_repair = _feeding(equations, REPLACE)
    before_bound = _before(equations, _BOUNDS) if before_repair else set()
    # With a root of its own, as in a step of Adam, a square is not the one that such a derivative is of.
    before_root = _before(equations, (SQRT, *_ANY_ROOT)) if outside == REPAIRED else set()
    magnitudes = {outputs[0] for d, _, outputs in equations if d.signature.schema is ABS}
    origins: dict[Name, Any] = {}  # for a linear function of some values, a name for the set of those
    sets: dict[frozenset, Name] = {}
    cases: dict[Name, int] = {}
    for (derivative, inputs, outputs), wanted in active:
        op, varied = derivative.signature, [index for index, level in enumerate(wanted) if level]
        found = frozenset([origins.get(inputs[index], inputs[index]) for index in varied])
        if is_linear_in(op, varied):
            origins[outputs[0]] = sets.setdefault(found, outputs[0]) if len(found) > 1 else next(iter(found))
        if outside == NEVER and before_steep.isdisjoint(outputs):
            continue
        any_zeros = outside not in (SCALED, REPAIRED) and before_any_root.isdisjoint(outputs)
        from_outside = outside == REPAIRED and before_root.isdisjoint(outputs)
        is_repaired = from_outside or not before_repair.isdisjoint(outputs)
        if op.graphs:
            is_bounded = from_outside or (is_repaired and not before_bound.isdisjoint(outputs))
            cases[outputs[0]] = REPAIRED if is_bounded else EVEN if any_zeros else SCALED
        elif derivative.is_users:
            continue
        elif from_outside:
            cases[outputs[0]] = SCALED if op.schema in _PRODUCTS else NEVER
        elif op.schema in _PRODUCTS:
            is_even = len(varied) == 2 and (any_zeros or len(found) == 1) and differentiated.isdisjoint(inputs)
            cases[outputs[0]] = EVEN if is_even and op.schema is not DIV else SCALED
        elif op.schema in (POW, INTEGER_POW) and inputs[0] not in differentiated:
            cases[outputs[0]] = MAGNITUDE if inputs[0] in magnitudes else EVEN
        elif op.schema is TAYLOR_REMAINDER and op.attrs["even"] and inputs[0] not in differentiated:
            cases[outputs[0]] = MAGNITUDE  # what stands for such a power at the origin: see `tape.ops.powers`
        elif op.schema in _BOUNDS and len(varied) == 1 and not is_repaired:
            cases[outputs[0]] = BOUNDED
    return cases


def _is_zero(op: Signature, x: Tensor, index: int) -> Tensor:
    """Which elements of a product's result this factor makes zero, as booleans that broadcast to it."""
    if op.schema is not MATMUL:
        return x == 0
    return ops.all(x == 0, -min(x.ndim, index + 1), keepdims=min(t.ndim for t in op.inputs) > 1)


def _flat(op: Signature, values: Sequence[Tensor], needs: Sequence[bool], case: int, index: int) -> Tensor | None:
    """Where the result is flat in this input. It reads only values that the op's rule reads too."""
    if case == BOUNDED:
        return reduce(ops.bitwise_or, [values[index] == values[other] for other, need in enumerate(needs) if not need])
    if op.schema is TAYLOR_REMAINDER:
        return values[0] == 0
    if op.schema is INTEGER_POW:
        power = op.attrs["exponent"]
        return values[0] == 0 if power > 1 and (case == MAGNITUDE or power % 2 == 0) else None
    if op.schema is POW:
        if op.type.kind == "c" or (index and case != MAGNITUDE):
            return None
        flat = (values[0] == 0) & (values[1] > 1)
        return flat if case == MAGNITUDE else flat & (values[1] % 2 == 0)
    if op.schema is DIV:
        return values[2] == 0 if index else None
    other = 1 - index
    if op.inputs[other].weak and not needs[other]:  # a Python number
        return None
    flat = _is_zero(op, values[other], other)
    return flat & ~_is_zero(op, values[index], index) if case == SCALED and needs[other] else flat


def gradients(signature: Signature, op: Op, grad: Tensor, case: int, rule: Rule) -> list[Tensor | None]:
    """The results of `rule(op, [grad])`, with zero for each term that is flat and would not be finite."""
    values = (*op.inputs, *op.outputs)
    if case in (EVEN, MAGNITUDE):  # this changes no value, and is the mark that `classify` looks for
        op.inputs = tuple(apply(REPLACE, x, x) if need else x for x, need in zip(op.inputs, op.needs, strict=True))
    results = rule(op, [grad])
    for index, x in enumerate(results):
        if x is not None and op.needs[index] and (flat := _flat(signature, values, op.needs, case, index)) is not None:
            repaired = (
                rule(op, [ops.where(flat, 0, grad)])[index] if signature.schema is MATMUL else ops.where(flat, 0, x)
            )
            results[index] = apply(REPLACE, x, ops.stop_gradient(repaired))
    return results


def root_tangent(op: Signature, values: Sequence[Tensor], given: Sequence[Any], tangent: Tensor) -> Tensor:
    """In forward mode, a root is flat where its input touches zero with no slope, as a sum of squares does."""
    if op.schema not in (SQRT, POW) or op.type.kind == "c":
        return tangent
    flat = given[0] == 0
    if op.schema is POW:  # a power of zero is flat in the exponent too
        flat = flat & (values[1] >= 0.5) & (given[1] is None or values[0] == 0)
    return apply(REPLACE, tangent, ops.stop_gradient(ops.where(flat, 0, tangent)))
