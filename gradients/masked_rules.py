"""Taking masks forwards through ops: for tangents, and for cotangents through the ops of a user's gradient function.

What a custom gradient depends on is what its function computes, and has nothing to do with the forward pass: a
surrogate gradient is not zero where the true one is.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import compress
from typing import Any

from gradients import masks
from gradients.concrete_trace import trace_concrete
from gradients.derivative import derivative_of
from gradients.flags import spread
from gradients.masks import Masked
from tape import ops
from tape.cache import Cache, graph_weight, shared_cache
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Signature
from tape.ir.types import Type
from tape.ops.arithmetic import WHERE
from tape.ops.control import CHECKPOINT, CUSTOM_GRADIENT
from tape.recorder.record import record
from tape.recorder.replay import call, unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of

_masked_graphs: Cache[tuple[Graph, list[bool]]] = shared_cache("gradient functions with masks")


def moves(op: Signature) -> bool:
    """Whether the op can be applied to masks as they are."""
    return op.schema.kind == "movement" or op.schema is WHERE


def moved_mask(op: Signature, inputs: Sequence[Tensor], given: Mapping[int, Tensor | None]) -> Tensor:
    """The mask of the result of an op that `moves`. The inputs that are not among the given ones count as zeros."""
    linear: Any = op.schema.linear
    operands = list(inputs)
    for index in range(len(inputs)) if linear is True else linear[0]:
        mask = given.get(index)
        operands[index] = ops.filled(int(index in given), op.inputs[index]) if mask is None else mask
    return record(op, operands)


def applied(op: Signature, inputs: Sequence[Tensor], given: Mapping[int, Tensor]) -> Any:
    """An op on inputs that have these masks. In a product, a NaN that meets only zeros stays out of the sums."""
    derivative = derivative_of(op)
    if not masks.is_bilinear(op) or len(given) != 1 or derivative.is_users:
        return record(op, inputs)
    ((index, mask),) = given.items()
    x, factor = inputs[index], inputs[1 - index]

    def product(x: Tensor, factor: Tensor) -> Tensor:
        return record(op, [factor, x] if index else [x, factor])

    met = derivative.paired(1 - index, masks.as_mask(mask != 0, op.inputs[index]), ops.filled(1, op.type))
    return masks.selected_product(op, product, x, mask, factor, met)


def reached_results(op: Signature, given: Mapping[int, Tensor]) -> list[Tensor]:
    """For each result, booleans that broadcast to it: where it depends on what the masks of some inputs select."""

    def reached(index: int, mask: Tensor, result: Type) -> Tensor:
        if not masks.has_windows(op):
            return masks.reached_by(mask, op.schema.depends(op)[index], result)
        counts = [masks.as_mask(mask != 0, t) if i == index else ops.filled(1, t) for i, t in enumerate(op.inputs)]
        return ops.abs(record(op, counts)) > 0.5

    return [reduce(ops.bitwise_or, [reached(*pair, result) for pair in given.items()]) for result in op.outputs]


class _MaskEmitter:
    """Records nodes. A result is a `Masked` if it depends on a cotangent, and otherwise a Tensor."""

    def add(self, node: Node) -> Any:
        op, *operands = node
        if op.schema is ITEM:
            return operands[0][op.attrs["index"]]
        inputs = [x.value if type(x) is Masked else x for x in operands]
        given: dict[int, Any] = {index: x.mask for index, x in enumerate(operands) if type(x) is Masked}
        if not given or not op.differentiable:
            return record(op, inputs)
        if op.schema in (CHECKPOINT, CUSTOM_GRADIENT):  # they return their first inputs
            pairs = zip(record(op, inputs), operands, strict=False)
            return [Masked(y, x.mask) if type(x) is Masked else y for y, x in pairs]
        if moves(op):
            return masks.settled(record(op, inputs), moved_mask(op, inputs, given) != 0)
        if any(mask is None for mask in given.values()):
            results = record(op, inputs)
            return Masked(results) if op.items is None else [Masked(y) if y.type.inexact else y for y in results]
        results = applied(op, inputs, given)
        pairs = zip([results] if op.items is None else results, reached_results(op, given), strict=True)
        found = [masks.settled(y, flags) if y.type.inexact else y for y, flags in pairs]
        return found[0] if op.items is None else found


def through_graph(rule: Graph, cotangents: Sequence[Masked], others: Sequence[Tensor]) -> list[Masked]:
    """The results of a traced gradient function, which takes the cotangents and then other tensors."""
    is_masked = any(x.mask is not None for x in cotangents)
    arguments = cotangents if is_masked else [x.value for x in cotangents]
    return [x if type(x) is Masked else Masked(x) for x in rule.emit(_MaskEmitter(), [*arguments, *others])]


def through_function(rule: Callable[..., Sequence[Tensor | None]], cotangents: Sequence[Masked]) -> list[Masked | None]:
    """The same for a Python function. It runs once; its ops are then recorded again, and the first ones go unused."""
    grads = [x.value for x in cotangents]
    if all(x.mask is None for x in cotangents):
        return [None if x is None else Masked(x) for x in rule(*grads)]
    present: list[bool] = []

    def dense(*grads: Tensor) -> list[Tensor]:
        results = rule(*grads)
        present.extend(x is not None for x in results)
        return list(compress(results, present))  # type: ignore[arg-type]

    results, graph, arguments = trace_concrete(dense, grads, lambda value: False)
    if any(op.effect or (op.schema.user_defined and op.can_fail) for op in graph.signatures()):  # not to run twice
        return spread(map(Masked, results), present)
    others = arguments[len(grads) :]
    if not unobserved() or any(op.schema.user_defined or op.schema is CUSTOM_GRADIENT for op in graph.signatures()):
        return spread(through_graph(graph, cotangents, others), present)
    has_mask = tuple([x.mask is not None for x in cotangents])
    given = [*masks.carried(cotangents, has_mask), *others]
    key = (graph, has_mask, tuple([x.type for x in given]))
    traced, gives_mask = _masked_graphs.get(key) or _masked_graphs.put(
        key, _traced(*key), graph_weight(len(graph.nodes))
    )
    return Masked.each(call(traced, given), present, spread(gives_mask, present))


def _traced(rule: Graph, has_mask: Sequence[bool], types: Sequence[Type]) -> tuple[Graph, list[bool]]:
    """`through_graph` as a graph, to be recorded as one op, and which of its results have a mask."""
    gives_mask: list[bool] = []

    def flat(*given: Tensor) -> list[Tensor]:
        rest = iter(given)
        cotangents: Any = Masked.each(rest, [True] * len(has_mask), has_mask)
        results = through_graph(rule, cotangents, list(rest))
        gives_mask.extend(x.mask is not None for x in results)
        return masks.carried(results, gives_mask)

    return graph_of(flat, types), gives_mask
