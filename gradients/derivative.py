"""One op's derivative: its gradient rule, and the work around it that rules need not do themselves.

That work is checking what the rule returns, undoing broadcasting and casts, applying masks, and tracing a built-in
rule into a graph, so that its Python runs once per signature.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradients.flags import spread
from gradients.registry import RULES, Op, Rule, is_built_in
from gradients.rule_checks import checked, missing_rule, takes_one
from tape import ops
from tape.errors import GradientError
from tape.ir import schema
from tape.ir.graph import Graph
from tape.ir.schema import Signature
from tape.ir.types import Type
from tape.ops.control import CHECKPOINT, CUSTOM_GRADIENT, marked_parts
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.sweep import APPLIES, DROPS, MASKED, MOVES, PLAIN, Cotangent, result_wants


class TracedVjp(NamedTuple):
    """A built-in rule, traced. The graph takes the op's values at `reads`, then the cotangents and their mask."""

    graph: Graph
    reads: tuple[int, ...]  # indices into the op's inputs followed by its outputs
    results: tuple[tuple[int, int, int | None], ...]  # an input, then which outputs are its gradient and its mask


class TracedJvp(NamedTuple):
    """A built-in op's tangents, traced. The graph takes the op's values at `reads`, then the tangents and masks."""

    graph: Graph
    reads: list[int]
    produced: list[bool]  # which of the outputs' tangents and masks the graph gives


class Derivative:
    """The gradient rule that a signature had when an op was recorded, with its traced forms.

    Attributes:
        pure: only built-in rules run, here and in any graph that the op holds, so they can be traced once.
        is_users: the rule is not one of the library's, so nothing is known of it.
        vjps, jvps, taylor_graphs: the traced forms, by which inputs and outputs take part.
        uses: the answers of `use`.
    """

    __slots__ = (
        "is_users", "jvps", "masking", "pure", "rule", "selects", "signature", "taylor_graphs", "uses", "version",
        "vjps",
    )  # fmt: skip

    def __init__(self, signature: Signature, rule: Rule | None) -> None:
        self.signature, self.version = signature, schema.registry_version
        self.rule = rule
        self.vjps: dict[Any, TracedVjp] = {}
        self.jvps: dict[tuple[bool, ...], TracedJvp] = {}
        self.taylor_graphs: dict[tuple[bool, ...], Graph] = {}
        self.uses: dict[tuple[int, ...], tuple[Sequence[int], int]] = {}
        built_in = self.rule is not None and is_built_in(self.rule)
        self.pure = built_in and is_pure(signature)
        op = signature.schema
        self.is_users = not built_in or op is CUSTOM_GRADIENT
        self.selects = built_in and op.selects
        if self.selects or (built_in and op.kind == "movement"):
            self.masking = MOVES
        elif op.kind == "elementwise":
            self.masking = MOVES if built_in and op.linear is True else APPLIES
        elif len(signature.outputs) == 1 and (op is CHECKPOINT or _overrides_elementwise(signature)):
            self.masking = APPLIES
        else:
            self.masking = DROPS

    def use(self, wanted: tuple[int, ...]) -> tuple[Sequence[int], int]:
        """Which inputs and outputs a tape must keep if it follows the wanted inputs, and what the result wants."""
        outputs = self.signature.outputs
        reads: Sequence[int] = range(len(wanted) + len(outputs)) if self.rule else ()
        if self.pure:
            try:
                traced = self.traced_vjp(
                    tuple([min(level, PLAIN) for level in wanted]), tuple([t.inexact for t in outputs]), False
                )
                # With several outputs, the formula may depend on which of them will have a cotangent.
                reads = traced.reads if len(outputs) == 1 else reads
            except GradientError:
                self.pure = False  # so it raises again, but only if this gradient is asked for
        self.uses[wanted] = reads, result_wants(self, wanted)
        return self.uses[wanted]

    def traced_vjp(self, wanted: tuple[int, ...], arrived: tuple[bool, ...], masked: bool) -> TracedVjp:
        # Without a mask to pass on or to start, what the inputs want of masks makes no difference.
        simple = wanted if masked or self.selects else tuple([min(level, PLAIN) for level in wanted])
        key = (simple, arrived, masked)
        traced = self.vjps.get(key)
        if traced is None:
            traced = self.vjps[key] = self._trace(*key)
        if arrived == (True,) and not masked:
            self.vjps[wanted] = traced  # the usual case gets a key that is quicker to look up
        return traced

    def _trace(self, wanted: tuple[int, ...], arrived: tuple[bool, ...], masked: bool) -> TracedVjp:
        signature = self.signature
        count = len(signature.inputs) + len(signature.outputs)
        results: list[tuple[int, int, int | None]] = []

        def traced(*arguments: Tensor) -> list[Tensor]:
            mask = arguments[-1] if masked else None
            cotangents = spread([(grad, mask) for grad in arguments[count:]], arrived)
            flat: list[Tensor] = []
            for index, (grad, new_mask) in self.vjp(arguments[:count], wanted, cotangents):
                results.append((index, len(flat), None if new_mask is None else len(flat) + 1))
                flat += [grad] if new_mask is None else [grad, new_mask]
            return flat

        grads = [type_ for type_, flag in zip(signature.outputs, arrived, strict=True) if flag] * (1 + masked)
        graph = graph_of(traced, [*signature.inputs, *signature.outputs, *grads])
        reads = [index for index in graph.used_inputs() if index < count]
        graph = graph.pruned([*reads, *range(count, graph.arity)])
        if not graph.body:  # such as Add's: the sweep then takes the results straight from the arguments
            results = [(i, graph.outputs[grad], None if m is None else graph.outputs[m]) for i, grad, m in results]
        return TracedVjp(graph, tuple(reads), tuple(results))

    def vjp(
        self, values: Sequence[Tensor], wanted: Sequence[int], cotangents: Sequence[Cotangent | None]
    ) -> list[tuple[int, Cotangent]]:
        """Run the rule on the op's inputs and outputs, and give each wanted input its cotangent."""
        signature = self.signature
        if self.rule is None:
            raise missing_rule(signature)
        count = len(signature.inputs)
        needs = [bool(level) and type_.inexact for level, type_ in zip(wanted, signature.inputs, strict=True)]
        op = Op(signature, values[:count], values[count:], needs, [c is not None for c in cotangents])
        grads = [c[0] if c else ops.filled(0, type_) for c, type_ in zip(cotangents, signature.outputs, strict=True)]
        if self.signature.can_fail and not is_built_in(self.rule):
            op.attrs = {name: value for name, value in op.attrs.items() if name != "line"}
        mask = cotangents[0][1] if len(cotangents) == 1 and cotangents[0] else None
        if signature.schema is CHECKPOINT:  # its rule sends the mask back through the ops that it runs again
            op.mask, mask = mask, None
        results = self._run(op, grads)

        masks: Sequence[Tensor | None] = [None] * count
        if mask is not None and self.masking is APPLIES:
            results = [None if grad is None else ops.where(mask != 0, grad, 0) for grad in results]
        if MASKED in wanted and self.masking is not DROPS and (mask is not None or self.selects):
            if self.selects or signature.schema.kind == "movement":
                masks = self._run(op, [ops.filled(1, signature.type) if mask is None else mask])
            else:
                masks = [mask] * count
        return [
            (index, (self._fit(grad, type_), None if new is None or level != MASKED else self._fit(new, type_)))
            for index, (type_, level, grad, new) in enumerate(
                zip(signature.inputs, wanted, results, masks, strict=True)
            )
            if grad is not None
        ]

    def _run(self, op: Op, grads: Sequence[Tensor]) -> list[Tensor | None]:
        assert self.rule is not None
        # The rule gets handles of its own, so that `grad *= 2` changes nobody else's.
        handles = [Tensor(grad._value) for grad in grads]
        together = self.signature.items is not None and not is_built_in(self.rule) and takes_one(self.rule, after=1)
        results = self.rule(op, tuple(handles)) if together else self.rule(op, *handles)
        return checked(
            results, self.signature.inputs, self.signature.outputs, op.needs, self._broadcast, op.name, self.rule
        )

    @property
    def _broadcast(self) -> tuple[int, ...] | None:
        return self.signature.outputs[0].shape if self.signature.schema.kind == "elementwise" else None

    def _fit(self, grad: Tensor, type_: Type) -> Tensor:
        if self._broadcast is not None and grad.shape != type_.shape:
            grad = ops.expanded(grad, self._broadcast)
        return fit(grad, type_)


def _overrides_elementwise(signature: Signature) -> bool:
    overridden = schema.SCHEMAS.get(signature.attrs["name"]) if signature.schema is CUSTOM_GRADIENT else None
    if overridden is None or overridden.kind != "elementwise":
        return False
    return all(
        type_.shape == signature.outputs[0].shape for type_ in marked_parts(signature.inputs, signature.attrs)[1]
    )


def fit(grad: Tensor, type_: Type) -> Tensor:
    """A gradient in its source's type: broadcasting undone, cast, and on the right device."""
    if grad.type is type_:
        return grad
    return ops.move(ops.cast(ops.sum_to(grad, type_.shape), type_.dtype), type_.device)


def derivative_of(signature: Signature) -> Derivative:
    found = signature.derivative
    if found is None or found.version != schema.registry_version:
        found = signature.derivative = Derivative(signature, RULES.get(signature.schema.name))
    return found


def is_pure(signature: Signature) -> bool:
    """Whether differentiating the op, and any graph that it holds, runs built-in rules only."""
    if signature.schema is CUSTOM_GRADIENT:
        forward = signature.attrs["forward"]
        return isinstance(signature.attrs["backward"], Graph) and (forward is None or has_pure_rules(forward))
    return all(map(has_pure_rules, signature.graphs))


def has_pure_rules(graph: Graph) -> bool:
    return all(derivative_of(node[0]).pure for node in graph.nodes if node[0].differentiable)
