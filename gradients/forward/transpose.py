"""One op's Jacobian-vector product, derived from its gradient rule.

A rule is linear in its cotangent, so differentiating it in reverse mode by that cotangent transposes it. JAX goes the
other way, from forward rules to reverse ones.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from gradients.derivative import Derivative, TracedJvp, fit
from gradients.flags import spread
from gradients.forward.linearity import NotLinear, check_linear
from gradients.registry import JVP_RULES
from gradients.reverse.tape import pull_back
from gradients.rule_checks import rule_line
from tape import ops
from tape.errors import GradientError, TraceError
from tape.recorder.record import record
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of, replay, trace
from tape.sweep import APPLIES, DROPS, NOTHING, PLAIN

# A tangent is a Tensor, None for zero, or the error that says why there is none. That is raised only
# if it reaches the result, as in reverse mode.
Tangent = Any


def op_jvp(
    derivative: Derivative, emitter: Any, values: Sequence[Any], given: Sequence[Tangent], masks: Sequence[Any]
) -> list[Tangent]:
    """The tangents of an op's outputs and then the first one's mask, from its inputs' tangents and their masks."""
    if not derivative.pure:
        return _masked_tangents(derivative, values, given, masks)
    present = tuple([x is not None for x in (*given, *masks)])
    graph, reads, produced = _traced_jvp(derivative, present)
    arguments = [*[values[index] for index in reads], *compress((*given, *masks), present)]
    if GradientError in map(type, given):  # an error matters only in a tangent that gets used
        raise_any([arguments[index] for index in graph.used_inputs()])
    return spread(graph.emit(emitter, arguments), produced)


def _traced_jvp(derivative: Derivative, present: tuple[bool, ...]) -> TracedJvp:
    if present not in derivative.jvps:
        signature = derivative.signature
        arity, count = len(signature.inputs), len(signature.inputs) + len(signature.outputs)
        produced: list[bool] = []

        def traced(*arguments: Tensor) -> list[Tensor]:
            given = spread(arguments[count:], present)
            results = _masked_tangents(derivative, arguments[:count], given[:arity], given[arity:])
            produced.extend(result is not None for result in results)
            return list(compress(results, produced))

        graph = graph_of(traced, [*signature.inputs, *signature.outputs, *compress(signature.inputs * 2, present)])
        reads = [index for index in graph.used_inputs() if index < count]
        derivative.jvps[present] = TracedJvp(graph.pruned([*reads, *range(count, graph.arity)]), reads, produced)
    return derivative.jvps[present]


def _masked_tangents(
    derivative: Derivative, values: Sequence[Tensor], given: Sequence[Tangent], masks: Sequence[Tensor | None]
) -> list[Tangent]:
    """As a cotangent's does, a tangent's mask counts the ways by which each element came from a selected one."""
    signature = derivative.signature
    if derivative.masking is DROPS or signature.items is not None:
        return [*_tangents(derivative, values, given), None]
    own = {index: masks[index] for index, tangent in enumerate(given) if tangent is not None}
    known = [mask for mask in own.values() if mask is not None]
    if known and derivative.masking is APPLIES:
        terms = []
        for index, mask in own.items():
            (term,) = _tangents(derivative, values, [t if i == index else None for i, t in enumerate(given)])
            terms += [] if term is None else [term if mask is None else ops.where(mask != 0, term, 0)]
        tangent = functools.reduce(ops.add, terms) if terms else None
    else:
        (tangent,) = _tangents(derivative, values, given)
    moves = signature.schema.kind == "movement"
    joins_constant = moves and len(own) < sum(type_.inexact for type_ in signature.inputs)
    if tangent is None:
        return [None, None]
    if joins_constant or (derivative.selects and signature.schema.kind == "elementwise") or (moves and known):
        counts = {index: ops.filled(1, signature.inputs[index]) if m is None else m for index, m in own.items()}
        return [tangent, *_tangents(derivative, values, [counts.get(index) for index in range(len(given))])]
    if signature.schema.kind == "elementwise" and len(known) == len(own):
        return [tangent, fit(ops.expanded(functools.reduce(ops.add, known), signature.type.shape), signature.type)]
    return [tangent, None]


def _tangents(derivative: Derivative, values: Sequence[Tensor], given: Sequence[Tangent]) -> list[Tangent]:
    """The tangents of an op's outputs, from those of its inputs."""
    signature = derivative.signature
    if signature.schema in JVP_RULES and derivative.rule is not None and not derivative.is_users:
        raise_any(given)
        return JVP_RULES[signature.schema](signature, values[: len(given)], given)
    if (group := _linear_group(derivative, given)) is not None:
        inputs = [
            x if i not in group else ops.zeros_like(x) if t is None else t
            for i, (x, t) in enumerate(zip(values, given, strict=False))
        ]
        return [record(signature, inputs)]
    inexact = [type_.inexact for type_ in signature.outputs]
    reached: list[int] = []

    def rule(*grads: Tensor) -> list[Tensor]:
        cotangents = spread([(grad, None) for grad in grads], inexact)
        pairs = derivative.vjp(values, [NOTHING if t is None else PLAIN for t in given], cotangents)
        reached.extend(index for index, _ in pairs)
        return [grad for _, (grad, _) in pairs]

    types = list(compress(signature.outputs, inexact))
    try:
        graph, captured, _, _ = trace(rule, types, "forward mode")
        if derivative.is_users:
            check_linear(graph, captured)
    except (NotLinear, TraceError) as reason:
        name = signature.attrs.get("name") or f"{signature.schema.name} ({rule_line(derivative.rule)})"
        how = "it is read as a value" if isinstance(reason, TraceError) else reason
        raise GradientError(
            f"forward mode needs a gradient function that is linear in `grad`, and that of {name} is not: {how}. "
            'Use reverse mode: ad.grad, ad.vjp, or ad.jacobian with mode="reverse".'
        ) from None
    if not reached:
        return [None] * len(inexact)
    cotangents = raise_any([given[index] for index in reached])
    zeros = [ops.filled(0, type_) for type_ in types]
    needs = [True] * len(zeros) + [False] * len(captured)
    return spread(pull_back(replay(graph), [*zeros, *captured], needs, cotangents), inexact)


def _linear_group(derivative: Derivative, given: Sequence[Tangent]) -> Collection[int] | None:
    """The inputs in which a built-in op is linear, if it can simply be applied to their tangents.

    The transpose would be right too, but spells a join as pads and adds, and a product with two transposes.
    """
    signature, schema = derivative.signature, derivative.signature.schema
    if derivative.is_users or not derivative.pure or signature.items or not schema.linear:
        return None
    present = {index for index, tangent in enumerate(given) if tangent is not None}
    saved, _ = derivative.use(tuple([PLAIN if index in present else NOTHING for index in range(len(given))]))
    for group in map(set, [range(len(given))] if schema.linear is True else schema.linear):
        if present == group or (present < group and schema.kind == "movement"):
            return group if group.union(saved).issuperset(range(len(given))) else None
    return None


def raise_any(tangents: Sequence[Tangent]) -> Sequence[Tangent]:
    for tangent in tangents:
        if isinstance(tangent, GradientError):
            raise tangent
    return tangents
