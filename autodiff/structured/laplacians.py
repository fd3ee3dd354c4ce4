"""The forward Laplacian: each node carries its value, its Jacobian, and its second derivatives already summed.

For `y = op(x)`, the Laplacian of `y` is the op's derivative applied to the Laplacian of `x`, plus the op's second
derivative along each row of the Jacobian of `x`, summed over the rows. Both come from Taylor mode on that one op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress
from typing import Any, NamedTuple

from autodiff.containers.trees import settled
from autodiff.debug.single_ops import as_graph
from autodiff.structured.freezing import FROZEN, frozen
from autodiff.structured.series import expand
from autodiff.transforms.calls import Argnums, FlatCall, wraps
from autodiff.transforms.jacobians import trace_call
from gradients.activity import active_nodes
from gradients.concrete_trace import staged
from gradients.flags import spread
from gradients.stationary_points import has_origin
from tape import ops
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Signature
from tape.ops.control import scan
from tape.ops.shapes import align_batch
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace
from tape.transforms.mapping import map_flat

MAX_ELEMENTS = 1 << 23  # in one node's Jacobian. Beyond that, the directions are taken a chunk at a time.


def laplacian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that returns the trace of `f`'s Hessian in the arguments at `argnums`, without forming the Hessian.

    Each element of `f`'s result gets its own Laplacian. For many points, write `ad.vmap(ad.laplacian(f))`.
    """

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(f, args, kwargs, argnums, False)
        if any(x.type.kind == "c" for x in call.leaves):
            raise TypeError("a Laplacian needs real arguments. Pass the real and imaginary parts separately.")
        results = staged(_laplacian, *trace_call(call)[1:], len(call.leaves), two_forms=True)
        return call.result.unflatten(settled(results))

    return wraps(f, "laplacian", evaluate, argnums)


class _Rows:
    """A Jacobian, with one direction along its first axis."""

    def __init__(self, rows: Tensor, squares: Tensor | None = None) -> None:
        self.rows, self.is_seed = rows, squares is not None
        if squares is not None:
            self.squares = squares

    @cached_property
    def squares(self) -> Tensor:
        return ops.sum(self.rows * self.rows, 0)


class _Jet(NamedTuple):
    """The Jacobian is `scale * base`, so that a run of elementwise ops works on no array larger than its values."""

    base: _Rows
    scale: Tensor | None  # None is ones
    laplacian: Tensor | None  # None is zeros

    def rows(self) -> Tensor:
        if self.scale is None:
            return self.base.rows
        return ops.cast(ops.multiply(*align_batch([self.base.rows, self.scale], [True, False])), self.scale.dtype)


def _laplacian(graph: Graph, arguments: Sequence[Tensor], count: int, careful: bool = True) -> Sequence[Tensor]:
    graph = frozen(graph, count) if careful else graph
    total = sum(x.size for x in arguments[:count])
    active = active_nodes(graph, [index < count for index in range(graph.arity)])
    widest = max([type_.size for position in active for type_ in graph.nodes[position][0].outputs], default=0)
    length = max(1, MAX_ELEMENTS // max(widest, 1))
    if total <= length:
        return _over_directions(graph, arguments, count, active, 0, total)

    def add_chunk(*carried: Tensor) -> list[Tensor]:
        parts = _over_directions(graph, arguments, count, active, carried[-1] * length, length)
        return [x + part for x, part in zip(carried, parts, strict=False)]

    zeros, chunks = [ops.filled(0, type_) for type_ in graph.output_types], ops.iota(-(-total // length))
    body, captured, _, _ = trace(add_chunk, [*[x.type for x in zeros], chunks.type.with_shape(())]).with_literals()
    return scan(body, zeros, [chunks], captured, chunks.size)


def _over_directions(
    graph: Graph, arguments: Sequence[Tensor], count: int, active: set[int], first: Any, length: int
) -> list[Tensor]:
    """The sum of the outputs' second derivatives in `length` elements of the inputs, from element `first` on."""
    jets: list[_Jet | None] = [None] * len(arguments)
    for position, (x, end) in enumerate(zip(arguments, accumulate(x.size for x in arguments[:count]), strict=False)):
        place = ops.move(ops.reshaped(ops.iota(x.size), x.shape) + (end - x.size - first), x.device)
        rows = ops.reshaped(ops.iota(length), (length, *[1] * x.ndim)) == place
        seed = _Rows(ops.cast(rows, x.dtype), ops.cast((place >= 0) & (place < length), x.dtype))
        jets[position] = _Jet(seed, None, None)
    emitter = _JetEmitter(position in active for position in range(graph.arity, len(graph.nodes)))
    found = [jet and jet.laplacian for _, jet in graph.emit(emitter, list(zip(arguments, jets, strict=True)))]
    return [ops.filled(0, type_) if x is None else x for x, type_ in zip(found, graph.output_types, strict=True)]


class _JetEmitter:
    """An emitter whose results are pairs: a value, and its jet or None. `active` has a flag for each node in turn."""

    def __init__(self, active: Iterator[bool]) -> None:
        self.active = active

    def add(self, node: Node) -> tuple[Any, Any]:
        signature, inputs, jets = node[0], [x for x, _ in node[1:]], [jet for _, jet in node[1:]]
        value = inputs[0] if signature.schema is FROZEN else REPLAY.add((signature, *inputs))
        if not next(self.active) or not any(jets):
            return value, None
        if signature.schema is ITEM:
            return value, jets[0][signature.attrs["index"]]
        results = _op_jets(signature, inputs, jets)
        return value, results[0] if signature.items is None else results


def _op_jets(signature: Signature, values: Sequence[Tensor], jets: Sequence[_Jet | None]) -> list[_Jet | None]:
    op = as_graph(signature)

    def along(tangents: Sequence[Tensor | None], order: int) -> list[Any]:
        """For each result, its derivatives from the first to this order."""
        return [x for series in expand(op, list(zip(values, tangents, strict=True)), order) for x in series[1:]]

    if has_origin(signature):  # a length's slope at the origin is good for first derivatives only
        curves = [(x, None, jet and jet.laplacian) for x, jet in zip(values, jets, strict=True)]
        carried = [series[2] for series in expand(op, curves, 2)]
    else:
        carried = along([jet and jet.laplacian for jet in jets], 1)
    base = _common_base(signature, jets)
    if base is not None:
        pairs = zip(values, jets, strict=True)
        found = along([jet and (ops.ones_like(x) if jet.scale is None else jet.scale) for x, jet in pairs], 2)
        sums = [None if x is None else ops.cast(x * base.squares, x.dtype) for x in found[1::2]]
        firsts = [None if x is None else (base, x) for x in found[::2]]
    else:
        found = _for_each_row(lambda rows: along(rows, 2), [jet and jet.rows() for jet in jets])
        sums = [None if x is None else ops.sum(x, 0) for x in found[1::2]]
        firsts = [None if x is None else (_Rows(x), None) for x in found[::2]]
    return [
        None if first is None else _Jet(*first, a if b is None else b if a is None else a + b)
        for first, a, b in zip(firsts, carried, sums, strict=True)
    ]


def _common_base(signature: Signature, jets: Sequence[_Jet | None]) -> _Rows | None:
    """The Jacobian that an elementwise op only scales, if there is one."""
    base, *others = {jet.base for jet in jets if jet}
    if signature.schema.kind != "elementwise" or others or base.rows.type.kind == "c":
        return None
    # What `where` leaves out may be NaN, which a scale of zero would not remove.
    return None if signature.schema.selects and not base.is_seed else base


def _for_each_row(function: Callable[[list[Any]], list[Any]], stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`map_flat`, where any argument or result may be None."""
    present, produced = [x is not None for x in stacks], list[bool]()

    def flat(*rows: Tensor) -> list[Tensor]:
        results = function(spread(rows, present))
        produced.extend(x is not None for x in results)
        return list(compress(results, produced))

    return spread(map_flat(flat, [x for x in stacks if x is not None], None, "ad.laplacian"), produced)
