"""Forward mode: each tangent is computed soon after its value, so nothing is stored for later."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any
from weakref import ref

from gradients.forward.transpose import Tangent, op_jvp, raise_any
from gradients.masks import Masked
from gradients.reverse.active_span import ActiveSpan, active_span
from gradients.reverse.tape import Function, with_others_fixed
from tape import ops
from tape.cache import Cache, graph_weight, shared_cache
from tape.errors import GradientError
from tape.ir.graph import Builder, Graph
from tape.ir.schema import input_node
from tape.recorder.buffer import NodeBuffer
from tape.recorder.listeners import Span
from tape.recorder.listening import Listening
from tape.recorder.log import thread
from tape.recorder.record import identity
from tape.recorder.replay import REPLAY, call, fresh
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

_traced_jvps: Cache[tuple[Graph, list[int]]] = shared_cache("JVP graphs")


class ForwardMode(Listening):
    """A listener that keeps a tangent beside each Value that has one, for as long as the Value lives."""

    max_span = 32  # tangents then come soon after their values, and both can be freed

    def __init__(self) -> None:
        self.tangents: dict[ref[Value], Tangent] = {}
        self.masks: dict[ref[Value], Tensor] = {}
        self.recent: list[ref[Value]] = []

    def keep(self, value: Value, item: Tangent, is_mask: bool = False) -> None:
        table = self.masks if is_mask else self.tangents
        table[ref(value, table.pop)] = item
        self.recent.append(ref(value))

    def absorb(self, span: Span, values: list[Value], epoch: int) -> None:
        # A tangent goes by its Value's position, and its mask by the complement of that.
        given: dict[int, Tangent] = {}
        for position in span.inputs:
            reference = ref(values[position])
            if reference in self.tangents:
                given[position] = self.tangents[reference]
                if reference in self.masks:
                    given[~position] = self.masks[reference]
        analysis = active_span(span, tuple(map(given.__contains__, span.inputs)))
        if not analysis.followed:
            return
        saved = [Tensor(value) for value in analysis.pick_saved(values)]
        traced = None
        if (
            span.recurring
            and analysis.pure
            and not self.log.interceptors
            and GradientError not in map(type, given.values())
        ):
            traced = _traced_jvps.get((analysis, *given)) or _trace_span_jvp(analysis, saved, given)
        if traced is None:
            found = _span_jvp(analysis, REPLAY, saved, given, values)
        else:
            found = dict(zip(traced[1], call(traced[0], [*saved, *given.values()]), strict=True))
        for key, item in found.items():
            self.keep(values[max(key, ~key)], item, key < 0)

    def before_flush(self, log: NodeBuffer) -> None:
        for reference in self.recent:
            if log.is_sole_holder(reference):
                self.tangents.pop(reference, None)
                self.masks.pop(reference, None)
        self.recent = []

    def follows(self, value: Value) -> bool:
        if value.data is None:  # a stand-in, from another thread
            return any(getattr(reference(), "id", None) == value.id for reference in list(self.tangents))
        return ref(value) in self.tangents


def push_forward(
    function: Function, arguments: Sequence[Tensor], tangents: Sequence[Tensor | Masked | None]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """A function's results and their tangents. A tangent of None means zero."""
    results, found = masked_push_forward(
        function, arguments, [Masked(t) if isinstance(t, Tensor) else t for t in tangents]
    )
    return results, [ops.zeros_like(x) if t is None else identity(t.value) for x, t in zip(results, found, strict=True)]


def masked_push_forward(
    function: Function, arguments: Sequence[Tensor], tangents: Sequence[Masked | None]
) -> tuple[Sequence[Tensor], list[Masked | None]]:
    """`push_forward`, from and to `Masked` tangents."""
    present = [tangent is not None for tangent in tangents]
    sources = fresh(list(compress(arguments, present)))
    directions = [Masked(identity(t.value), t.mask) for t in tangents if t is not None]
    forward = ForwardMode()
    try:
        with forward:
            for x, (tangent, mask) in zip(sources, directions, strict=True):
                forward.keep(x._value, tangent)
                if mask is not None:
                    forward.keep(x._value, mask, is_mask=True)
            results = with_others_fixed(function, arguments, present)(*sources)
        found = [(forward.tangents.get(ref(x._value)), forward.masks.get(ref(x._value))) for x in results]
    finally:
        forward.tangents.clear()
        forward.masks.clear()
    raise_any([tangent for tangent, _ in found])
    return results, [None if tangent is None else Masked(tangent, mask) for tangent, mask in found]


def _trace_span_jvp(
    analysis: ActiveSpan, saved: list[Tensor], given: dict[int, Tensor]
) -> tuple[Graph, list[int]] | None:
    builder = Builder([input_node(x.type) for x in (*saved, *given.values())])
    found = _span_jvp(analysis, builder, range(len(saved)), {key: index for index, key in enumerate(given, len(saved))})
    if GradientError in map(type, found.values()):
        return None
    graph = builder.graph(list(found.values())).pruned()
    return _traced_jvps.put((analysis, *given), (graph, list(found)), graph_weight(len(graph.nodes)))


def _span_jvp(
    analysis: ActiveSpan, emitter: Any, saved: Sequence[Any], tangents: dict[int, Tangent], real: Any = None
) -> dict[int, Tangent]:
    """The tangents and masks of a span's results. `real` has its Values, unless a graph is being built."""
    outer = thread.differentiating
    values, found = dict(zip(analysis.saved, saved, strict=True)), {}
    for (derivative, inputs, outputs), _ in analysis.active:
        given, masks = [tangents.get(p) for p in inputs], [tangents.get(~p) for p in inputs]
        if all(tangent is None for tangent in given):
            continue
        try:
            thread.differentiating = outer if real is None else (derivative.signature, real[outputs[0]].id)
            results = op_jvp(derivative, emitter, [values.get(p) for p in (*inputs, *outputs)], given, masks)
        except GradientError as error:
            results = [GradientError(*error.args) if t.inexact else None for t in derivative.signature.outputs]
        finally:
            thread.differentiating = outer
        for key, item in zip((*outputs, *[~p for p in outputs]), results, strict=False):
            if item is not None:
                tangents[key] = found[key] = item
    return found
