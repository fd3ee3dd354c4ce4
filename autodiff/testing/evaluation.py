"""Evaluating a subject at many points: as one batched graph if it can be traced, and otherwise one by one."""

import math
import sys
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from autodiff.debug.single_ops import computed
from autodiff.testing.foreign import FOREIGN, inlined
from autodiff.testing.jitter import jittered, jittering
from autodiff.testing.meter import CallMeter, Meter
from autodiff.testing.packing import floats, pack, read, unpack
from autodiff.testing.subject import Subject
from backends.passes.simplify import simplified
from backends.registry import NUMPY
from tape.ir.graph import Graph, Node
from tape.ir.schema import ITEM, Signature
from tape.ops.control import COND, SCAN, WHILE
from tape.recorder.tracing import trace
from tape.transforms.batching import batch

BATCH_ELEMENTS = 4_000_000  # over all the nodes of one batched run
LOOP_COST = 300  # an op with no batching rule is called once for each example
CHEAP_SIZE = 50_000  # elements
OWN_CALLS, CALLS_PER_OP = 400, 40  # more than the library itself makes in a run


class Refused(Exception):
    """The subject raises at its own point, as a gradient may where the function is singular; or it costs too much."""


class _Interpreter:
    """An emitter that computes each node at once on NumPy, jittered if it has a generator."""

    def __init__(self, rng: np.random.Generator | None) -> None:
        self.rng = rng

    def add(self, node: Node) -> Any:
        signature, *inputs = node
        if signature.schema is ITEM:
            return inputs[0][signature.attrs["index"]]
        if self.rng is None:
            return computed(signature, *inputs)
        return jittered(signature, inputs, lambda operands: computed(signature, *operands), self.rng)


def _cost(signature: Signature) -> int:
    """Of one example in a batch, in elements."""
    schema, kernel = signature.schema, signature.schema.kernels.get(NUMPY)
    inner = sum(_cost(node[0]) for graph in signature.graphs for node in graph.nodes)
    inner *= signature.attrs["length"] if schema is SCAN else 1
    looped = signature.inputs and schema.batch is None and schema.kind == "other"
    own = sum(type_.size for type_ in signature.outputs) + LOOP_COST * bool(looped)
    return inner + int(own * max(1, getattr(kernel, "passes", 1) / 4))


def _is_opaque(signature: Signature) -> bool:
    """Whether the op runs other code than the library's, which might do anything."""
    schema = signature.schema
    return schema in FOREIGN or (
        schema.kernels[NUMPY].host if schema.user_defined else signature.can_fail and not schema.portable
    )


class Evaluator:
    """A subject's packed outputs at packed points near its own.

    Attributes:
        batched: whether many points cost about as much as one.
        cheap: whether thousands of points are affordable.
        size: about how many elements one evaluation computes.
        calls: about how many function calls one evaluation makes outside the library.
        adaptive: whether the steps that it takes may depend on the values, as a solver's do.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.point = subject, pack(subject.inputs)
        try:
            with Meter() as meter:
                self.outputs = subject.run()
        except Exception as error:
            raise Refused from error
        self.value, self.ops = pack(self.outputs), meter.count
        self.size = self.ops * max(1, self.point.size, self.value.size)
        self.graph: Graph | None = None
        function, inputs = subject.of_floats()
        self.floats = read(inputs)
        with suppress(Exception):  # it reads values, or does something else that only real ones allow
            traced = trace(lambda *xs: floats(function(*xs)), [x.type for x in inputs])
            graph = traced.graph.pruned(outputs=range(len(traced.graph.outputs) - len(traced.assigned)))
            graph, captured = inlined(graph, traced.captured)
            graph, self.captured = simplified(graph), read(captured)
            if not any(op.effect or op.schema is WHILE for op in graph.signatures()):
                self.graph = graph
                self.size = 1 + sum(_cost(node[0]) for node in graph.nodes)
        ops = [] if self.graph is None else list(self.graph.signatures())
        opaque = list(filter(_is_opaque, ops))
        self.calls = 0
        if opaque or self.graph is None:
            with suppress(Exception), CallMeter(sys.maxsize) as calls:
                subject.run()
            self.calls = max(1, calls.count - OWN_CALLS - CALLS_PER_OP * self.ops)
        self.adaptive = self.graph is None or self.calls > 1 or any(op.schema is COND for op in ops)
        self.adaptive |= any(op.schema not in FOREIGN for op in opaque)
        self.batched = self.graph is not None and self.calls <= 1 and all(op.schema.kind != "other" for op in opaque)
        self.cheap = self.batched and self.size <= CHEAP_SIZE

    @property
    def call_limit(self) -> float:
        """How many calls a run at other values may make. A solver can take for ever at extreme ones."""
        return 4 * (self.calls + CALLS_PER_OP * self.ops) + 10_000 if self.calls else math.inf

    @property
    def work(self) -> int:
        """What it costs to measure slopes here, in units of about 50 µs."""
        if self.batched:
            return 4 * self.ops + self.size // (5 if self.cheap else 20)
        return (40 * self.ops + 2 * self.size if self.graph is None else 150 + self.size // 20) + 8 * self.calls

    def __call__(self, points: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """The values at `points[level, ...]`. Higher levels are further away, and are NaN once the function fails."""
        values = np.full((*points.shape[:-1], self.value.size), np.nan)
        if self.graph is None:
            with jittering(rng) if rng else nullcontext():
                for place in np.ndindex(points.shape[1:-1]):
                    self._climb(values[:, *place], points[:, *place])
            return values
        step = max(1, BATCH_ELEMENTS * points.shape[-1] // (self.size * points[0].size))
        for start in range(0, len(points), step):
            self._fill(values[start : start + step], points[start : start + step], rng)
        return values

    def each(self, points: np.ndarray) -> np.ndarray:
        """The values at points that are in no order. Each is NaN only if the function fails there."""
        if self.batched and not np.isnan(values := self(points[None])[0]).all():
            return values
        values = np.full((len(points), self.value.size), np.nan)
        for index in range(len(points)):
            self._climb(values[index : index + 1], points[index : index + 1])
        return values

    def _climb(self, values: np.ndarray, points: np.ndarray) -> None:
        """One level after another, until the function fails."""
        with suppress(Exception):
            for level, point in enumerate(points):
                near = (abs(point - self.point) <= 0.01 * abs(self.point)).all()  # counting calls would triple the time
                with Meter(20 * self.ops + 1000), CallMeter(math.inf if near else self.call_limit):
                    values[level] = pack(self.subject.at(unpack(point, self.subject.inputs)).run())

    def _fill(self, values: np.ndarray, points: np.ndarray, rng: np.random.Generator | None) -> None:
        """Bisect for the levels that can be computed. The batch keeps its size, and so its graph."""
        assert self.graph is not None
        rows = points.size // points.shape[-1]
        graph, _ = batch(self.graph, [True] * len(self.floats) + [False] * len(self.captured), rows)
        good, bad, count = 0, len(points) + 1, len(points)
        while count > good:
            tried = points.copy()
            tried[count:] = self.point
            try:
                results = graph.emit(_Interpreter(rng), [*unpack(tried.reshape(rows, -1), self.floats), *self.captured])
            except Exception:
                bad = count
            else:
                good, values[:count] = count, pack(results, (rows,)).reshape(values.shape)[:count]
            count = (good + bad) // 2
