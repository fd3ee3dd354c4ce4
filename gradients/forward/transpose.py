"""One op's Jacobian-vector product, derived from its gradient rule.

A rule is linear in its cotangent, so differentiating it in reverse mode by that cotangent transposes it. JAX goes the
other way, from forward rules to reverse ones.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any

from gradients.derivative import Derivative, TracedJvp
from gradients.flags import spread
from gradients.flat_points import root_tangent
from gradients.forward.linearity import NotLinear, check_linear
from gradients.masked_rules import applied, moved_mask, moves, reached_results
from gradients.masks import Masked, as_mask, masked
from gradients.registry import JVP_RULES
from gradients.reverse.tape import masked_pull_back
from gradients.rule_checks import rule_line
from gradients.shared_rules import borrowed, may_borrow
from gradients.stationary_points import marked_tangent
from tape import ops
from tape.errors import GradientError, TraceError
from tape.ops.powers import LENGTHS
from tape.recorder.record import record
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of, replay, trace
from tape.sweep import NOTHING, PLAIN

# A tangent is a Tensor, None for zero, or the error that says why there is none. That is raised only
# if it reaches the result, as in reverse mode.
Tangent = Any


def op_jvp(
    derivative: Derivative, emitter: Any, values: Sequence[Any], given: Sequence[Tangent], masks: Sequence[Any]
) -> list[Tangent]:
    """The tangents of an op's outputs and then their masks, from its inputs' tangents and their masks."""
    if not derivative.pure:
        return _masked_tangents(derivative, values, given, masks)
    present = tuple([x is not None for x in (*given, *masks)])
    found = borrowed(derivative, _traced_jvp, present) if may_borrow(emitter) else None
    graph, reads, produced = _traced_jvp(derivative, present) if found is None else found[0].traced
    arguments = [*[values[index] for index in reads], *compress((*given, *masks), present)]
    if GradientError in map(type, given):  # an error matters only in a tangent that gets used
        raise_any([arguments[index] for index in graph.used_inputs()])
    results = emitter.call(graph, arguments) if found is None else found[0].recorded(found[1], graph, arguments)
    return spread(results, produced)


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
    pairs = [Masked(t, mask) if isinstance(t, Tensor) else t for t, mask in zip(given, masks, strict=True)]
    if derivative.signature.schema in LENGTHS and not derivative.is_users:
        marked = partial(marked_tangent, derivative.signature, values[: len(given)])
        pairs = [x._replace(value=marked(i, x.value)) if type(x) is Masked else x for i, x in enumerate(pairs)]
    results = _tangents(derivative, values, pairs)
    if not derivative.is_users and type(pairs[0]) is Masked and results[0]:
        results[0] = Masked(root_tangent(derivative.signature, values, given, results[0].value), results[0].mask)
    return [x and x.value for x in results] + [x and x.mask for x in results]


def _applied_to_tangents(
    derivative: Derivative, inputs: list[Tensor], given: Sequence[Tangent], padded: bool
) -> Masked:
    """A linear op's tangent. `inputs` has tangents in place of values, and if `padded` zeros for some missing ones."""
    signature = derivative.signature
    known = {index: t.mask for index, t in enumerate(given) if t is not None}
    unmasked = [mask is None for mask in known.values()]
    if moves(signature):
        mask = moved_mask(signature, inputs, known) if padded or not all(unmasked) else None
        return Masked(record(signature, inputs), mask)
    if any(unmasked):
        return Masked(record(signature, inputs))
    tangent, (flags,) = applied(signature, inputs, known), reached_results(signature, known)
    return Masked(masked(tangent, flags) if derivative.needs_mask else tangent, as_mask(flags, tangent.type))


def _tangents(derivative: Derivative, values: Sequence[Tensor], given: Sequence[Tangent]) -> list[Tangent]:
    """The tangents of an op's outputs, from those of its inputs. Here each is a `Masked`."""
    signature = derivative.signature
    if signature.schema in JVP_RULES and derivative.rule is not None and not derivative.is_users:
        return JVP_RULES[signature.schema](signature, values[: len(given)], raise_any(given))
    if (group := _linear_group(derivative, given)) is not None:
        inputs = [
            x if i not in group else ops.zeros_like(x) if t is None else t.value
            for i, (x, t) in enumerate(zip(values, given, strict=False))
        ]
        return [_applied_to_tangents(derivative, inputs, given, any(given[i] is None for i in group))]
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
        graph = graph.without_effects()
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
    # A formula may use `where` to avoid a division by zero, which selects nothing. So its own masks do not count.
    by_rule = derivative.selects or (derivative.is_users and any(mask is not None for _, mask in cotangents))
    tangents = spread(masked_pull_back(replay(graph), [*zeros, *captured], needs, cotangents, by_rule), inexact)
    known = {index: given[index].mask for index in reached}
    if by_rule:
        return tangents
    if any(mask is None for mask in known.values()):
        return [t and Masked(t.value) for t in tangents]
    pairs = zip(tangents, reached_results(signature, known), strict=True)
    return [t and Masked(masked(t.value, flags), as_mask(flags, t.value.type)) for t, flags in pairs]


def _linear_group(derivative: Derivative, given: Sequence[Tangent]) -> Collection[int] | None:
    """The inputs in which a built-in op is linear, if it can simply be applied to their tangents.

    The transpose would be right too, but spells a join as pads and adds, and a product with two transposes.
    """
    signature, schema = derivative.signature, derivative.signature.schema
    if derivative.is_users or not derivative.pure or signature.items or not schema.linear:
        return None
    present = {index for index, tangent in enumerate(given) if tangent is not None}
    saved = derivative.use(tuple([PLAIN if index in present else NOTHING for index in range(len(given))])).reads
    for group in map(set, [range(len(given))] if schema.linear is True else schema.linear):
        if present == group or (present < group and schema.kind == "movement"):
            return group if group.union(saved).issuperset(range(len(given))) else None
    return None


def raise_any(tangents: Sequence[Tangent]) -> Sequence[Tangent]:
    for tangent in tangents:
        if isinstance(tangent, GradientError):
            raise tangent
    return tangents
