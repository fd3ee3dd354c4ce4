"""One op's derivative: its gradient rule, and the work around it that rules need not do themselves.

That work is checking what the rule returns, undoing broadcasting and casts, applying masks, and tracing a built-in
rule into a graph, so that its Python runs once per signature.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from gradients import flat_points, masks
from gradients.flat_points import NEVER
from gradients.masks import Masked
from gradients.registry import RULES, Op, Rule, is_built_in
from gradients.rule_checks import checked, missing_rule, takes_one
from gradients.stationary_points import has_origin
from tape import ops
from tape.errors import GradientError
from tape.ir import schema
from tape.ir.dependence import Prefix
from tape.ir.graph import Graph
from tape.ir.schema import Signature
from tape.ir.types import HALVES, Type
from tape.ops.control import CHECKPOINT, COND, CUSTOM_GRADIENT, SCAN, WHILE
from tape.ops.masks import MASK
from tape.ops.singularities import STATIONARY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.sweep import MASKED, NOTHING, PLAIN, Cotangent, Wanted, result_wants

# What a backward pass has to allow for if an op is in it, as bits.
SELECTS = 1  # it can start a mask
MASKS = 2  # and an op before it in its span would use that
STEEP = 4  # see `flat_points.is_steep`
NARROW = 8  # it gives cotangents in half precision
REFUSES = 16  # its rule raises for the wanted inputs, and must do so only if a cotangent reaches it
ORIGIN = 32  # see `stationary_points.has_origin`
MARKED = 64  # it is the mark of a length's derivative, whose rule needs `stationary_points.Marks`

_CONTROL = (SCAN, COND, WHILE, CHECKPOINT, CUSTOM_GRADIENT)  # their rules take masks through their graphs themselves


class Use(NamedTuple):
    """What follows for a tape from differentiating an op by some of its inputs."""

    reads: Sequence[int]  # the inputs and outputs that it must keep
    result_wants: int
    traits: int


class TracedVjp(NamedTuple):
    """A built-in rule, traced. The graph takes the op's values at `reads`, then each cotangent and its mask, if any."""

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
        borrowings: how often it has asked for its family's rule instead; see `gradients.shared_rules`.
    """

    __slots__ = (
        "_signature", "borrowings", "is_users", "jvps", "needs_mask", "pure", "rule", "selects", "taylor_graphs",
        "uses", "version", "vjps",
    )  # fmt: skip

    def __init__(self, signature: Signature, rule: Rule | None) -> None:
        self._signature: Any = weakref.ref(signature)  # which holds this. With no cycle, both go as soon as unused.
        self.rule, self.version, self.borrowings = rule, schema.registry_version, 0
        self.vjps: dict[Any, TracedVjp] = {}
        self.jvps: dict[tuple[bool, ...], TracedJvp] = {}
        self.taylor_graphs: dict[tuple[bool, ...], Graph] = {}
        self.uses: dict[Wanted, Use] = {}
        built_in = self.rule is not None and is_built_in(self.rule)
        self.pure = built_in and is_pure(signature)
        op = signature.schema
        self.is_users = not built_in or op is CUSTOM_GRADIENT
        self.selects = built_in and (op.selects or op in _CONTROL)
        self.needs_mask = not (built_in and (op.selects or op.kind == "movement" or op.linear is True))

    @property
    def signature(self) -> Signature:
        return self._signature()

    def use(self, wanted: Wanted) -> Use:
        signature = self.signature
        reads: Sequence[int] = range(len(wanted) + len(signature.outputs)) if self.rule else ()
        traits = 0
        if self.pure:
            try:
                traced = self.traced_vjp(unmasked(wanted), tuple([PLAIN * t.inexact for t in signature.outputs]))
                # With several outputs, the formula may depend on which of them will have a cotangent.
                reads = traced.reads if len(signature.outputs) == 1 else reads
            except GradientError:
                traits = REFUSES
        traits += self.selects * (SELECTS + MASKS * (MASKED in wanted))
        traits += STEEP * (flat_points.is_steep(signature) or signature.schema is STATIONARY)
        traits += MARKED * (signature.schema is STATIONARY)
        if has_origin(signature):  # its gradients are marked with its inputs
            traits, reads = traits + ORIGIN, sorted({*reads, *compress(range(len(wanted)), wanted)})
        traits += NARROW * any(t.dtype in HALVES for t in compress(signature.inputs, wanted))
        self.uses[wanted] = Use(reads, result_wants(self, wanted), traits)
        return self.uses[wanted]

    def plain_vjp(self, wanted: Wanted) -> TracedVjp:
        """The traced rule of an op with one output, with no masks. It is then kept in `vjps` under `wanted` alone."""
        traced = self.vjps[wanted] = self.traced_vjp(unmasked(wanted), (PLAIN,))
        return traced

    def traced_vjp(self, wanted: Wanted, arrived: Wanted, flat: int = NEVER) -> TracedVjp:
        """`arrived` says of each output whether it has no cotangent, a plain one, or one with a mask."""
        # Without a mask to pass on or to start, what the inputs want of masks makes no difference.
        key = (wanted if self.selects or MASKED in arrived else unmasked(wanted), arrived, flat)
        traced = self.vjps.get(key)
        if traced is None:
            traced = self.vjps[key] = self._trace(*key)
        return traced

    def _trace(self, wanted: Wanted, arrived: Wanted, flat: int) -> TracedVjp:
        signature = self.signature
        count = len(signature.inputs) + len(signature.outputs)
        results: list[tuple[int, int, int | None]] = []

        def traced(*arguments: Tensor) -> list[Tensor]:
            rest = iter(arguments[count:])
            cotangents = [(next(rest), next(rest) if level == MASKED else None) if level else None for level in arrived]
            outputs: list[Tensor] = []
            for index, (grad, mask) in self.vjp(arguments[:count], wanted, cotangents, flat):
                results.append((index, len(outputs), None if mask is None else len(outputs) + 1))
                outputs += [grad] if mask is None else [grad, mask]
            return outputs

        given = [type_ for type_, level in zip(signature.outputs, arrived, strict=True) for _ in range(level)]
        graph = graph_of(traced, [*signature.inputs, *signature.outputs, *given])
        reads = [index for index in graph.used_inputs() if index < count]
        graph = graph.pruned([*reads, *range(count, graph.arity)])
        if not graph.body:  # such as Add's: the sweep then takes the results straight from the arguments
            results = [(i, graph.outputs[grad], None if m is None else graph.outputs[m]) for i, grad, m in results]
        return TracedVjp(graph, tuple(reads), tuple(results))

    def vjp(
        self, values: Sequence[Tensor], wanted: Sequence[int], cotangents: Sequence[Cotangent | None], flat: int = NEVER
    ) -> list[tuple[int, Cotangent]]:
        """Run the rule on the op's inputs and outputs, and give each wanted input its cotangent."""
        signature = self.signature
        if self.rule is None:
            raise missing_rule(signature)
        count = len(signature.inputs)
        needs = [bool(level) and type_.inexact for level, type_ in zip(wanted, signature.inputs, strict=True)]
        op = Op(signature, values[:count], values[count:], needs, [c is not None for c in cotangents])
        grads = [c[0] if c else ops.filled(0, type_) for c, type_ in zip(cotangents, signature.outputs, strict=True)]
        given = [c and c[1] for c in cotangents]
        results: Sequence[Masked | None]
        if not is_built_in(self.rule):
            if signature.can_fail:
                op.attrs = {name: value for name, value in op.attrs.items() if name != "line"}
            results = self._by_users_rule(op, grads, given)
        elif signature.schema in _CONTROL:
            op.masks, op.needs_masks, op.flat_points = given, [level == MASKED for level in wanted], flat
            results = [x if x is None or type(x) is Masked else Masked(x) for x in self.rule(op, *grads)]
        elif self.selects or signature.schema.kind == "movement":
            results = self._by_moving(op, grads[0], given[0], MASKED in wanted, flat)
        else:
            results = self._by_dependence(op, grads, given, MASKED in wanted, flat)
        pairs: list[tuple[int, Cotangent]] = []
        for index, (type_, x) in enumerate(zip(signature.inputs, results, strict=True)):
            if x is not None and needs[index]:
                mask = self._fit(x.mask, type_) if x.mask is not None and wanted[index] == MASKED else None
                pairs.append((index, (self._fit(x.value, type_), mask)))
        return pairs

    def _by_moving(
        self, op: Op, grad: Tensor, mask: Tensor | None, wants_masks: bool, flat: int
    ) -> list[Masked | None]:
        """A rule that only moves its cotangent or leaves parts out does the same to the mask."""
        moved: Sequence[Tensor | None] = [None] * len(op.inputs)
        if wants_masks and (mask is not None or self.selects):
            mask = ops.filled(1, self.signature.type) if mask is None else mask
            # A backend may leave a Mask op out, which would be wrong for a mask itself.
            moved = [ops.where(op.inputs[1] != 0, mask, 0), None] if op.name == MASK.name else self._run(op, [mask])
        gradients = self._run_flat(op, [grad], flat)
        return [None if x is None else Masked(x, m) for x, m in zip(gradients, moved, strict=True)]

    def _by_dependence(
        self, op: Op, grads: Sequence[Tensor], given: Sequence[Tensor | None], wants_masks: bool, flat: int
    ) -> list[Masked | None]:
        """An element of an input gets zero if no selected element of a result depends on it."""
        signature = self.signature
        arrived: list[Any] = list(compress(given, op.arrived))
        is_masked = all(mask is not None for mask in arrived) and (self.needs_mask or wants_masks)
        inputs = op.inputs
        if is_masked and self._sums_over_results():
            op.inputs = tuple(
                masks.finite_outside(x, self.read_by(arrived, index, x)) if self._may_be_zeroed(index) else x
                for index, x in enumerate(op.inputs)
            )
            op.outputs = tuple(map(masks.finite_outside, op.outputs, given))
        gradients: list[Any] = self._run_flat(op, grads, flat)
        # Where both gradients of a matrix product are needed, one is as large as any copy, and backends undo the copy.
        if is_masked and masks.is_bilinear(signature) and (sum(op.needs) == 1 or masks.has_windows(signature)):
            for index in compress(range(2), op.needs):
                product, factor = partial(self._gradient_of_product, op, index, flat), inputs[1 - index]
                met = self.read_by(arrived, 1 - index, factor)
                gradients[index] = masks.selected_product(signature, product, grads[0], arrived[0], factor, met)
        results: list[Masked | None] = []
        for index, x in enumerate(gradients):
            if x is None or not is_masked:
                results.append(None if x is None else Masked(x))
            elif signature.schema.kind == "elementwise":
                mask = masks.union(arrived)
                results.append(Masked(masks.masked(x, mask) if self.needs_mask else x, mask))
            else:
                flags = self.read_by(arrived, index, x)
                results.append(Masked(masks.masked(x, flags) if self.needs_mask else x, masks.as_mask(flags, x.type)))
        return results

    def _run_flat(self, op: Op, grads: Sequence[Tensor], flat: int) -> list[Tensor | None]:
        if flat == NEVER or self.signature.graphs:
            return self._run(op, grads)
        return flat_points.gradients(self.signature, op, grads[0], flat, self._run)

    def _gradient_of_product(self, op: Op, index: int, flat: int, grad: Tensor, factor: Tensor) -> Any:
        """For a bilinear op: the gradient of one input, if the other is `factor`."""
        op.inputs = (factor, op.inputs[1]) if index else (op.inputs[0], factor)
        return self._run_flat(op, [grad], flat)[index]

    def _sums_over_results(self) -> bool:
        """Whether the rule can add up terms from selected and other results, as for a weight that a batch shares.

        Zeroing its gradients is then too late: the values that only the other results use must be made finite first.
        """
        op = self.signature.schema
        if op.kind != "other" or op.linear is True:
            return False
        return bool(op.linear) or any(type(e) is Prefix for reads in op.depends(self.signature) for e in reads)

    def _may_be_zeroed(self, index: int) -> bool:
        """A zero in place of a NaN must not make a solver fail."""
        op: Any = self.signature.schema
        return not op.can_fail or any(index in group for group in op.linear)

    def read_by(self, selected: Sequence[Tensor], index: int, like: Tensor) -> Tensor:
        """Booleans that broadcast to `like`, an input or its gradient: where a selected result depends on it."""
        signature = self.signature
        if not masks.has_windows(signature):
            return masks.read_by(selected, signature.schema.depends(signature)[index], like.shape)
        return self.paired(
            index, ops.filled(1, signature.inputs[1 - index]), masks.as_mask(selected[0] != 0, signature.type)
        )

    def paired(self, index: int, other: Tensor, selected: Tensor) -> Tensor:
        """For a bilinear op, which elements of one input meet a nonzero of the other in a selected result."""
        ones = ops.filled(1, self.signature.inputs[index])
        values = [other, ones, selected] if index else [ones, other, selected]
        ((_, (counts, _)),) = self.vjp(values, (NOTHING, PLAIN) if index else (PLAIN, NOTHING), [(selected, None)])
        return ops.abs(counts) > 0.5

    def _by_users_rule(self, op: Op, grads: Sequence[Tensor], given: Sequence[Tensor | None]) -> list[Masked | None]:
        """A user's rule need not give zero for zero, so a finite result is kept, and counts as selected if it is not 0.

        Unless the op `keeps_shape`, only the rule's own ops can say more: see `gradients.masked_rules`.
        """
        gradients, arrived = self._run(op, grads), list[Any](compress(given, op.arrived))
        if not self.keeps_shape or any(mask is None for mask in arrived):
            return [None if x is None else Masked(x) for x in gradients]
        selected = masks.union(arrived) != 0
        return [None if x is None else masks.settled(x, selected) for x in gradients]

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
    def keeps_shape(self) -> bool:
        """Whether the op is elementwise and broadcasts no float, so that its rule has nothing to sum."""
        return all(type_.shape == self._broadcast for type_ in self.signature.inputs if type_.inexact)

    @property
    def _broadcast(self) -> tuple[int, ...] | None:
        return self.signature.outputs[0].shape if self.signature.schema.kind == "elementwise" else None

    def _fit(self, grad: Tensor, type_: Type) -> Tensor:
        if self._broadcast is not None and grad.shape != type_.shape:
            grad = ops.expanded(grad, self._broadcast)
        return fit(grad, type_)


def unmasked(wanted: Wanted) -> Wanted:
    return tuple([min(level, PLAIN) for level in wanted])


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
