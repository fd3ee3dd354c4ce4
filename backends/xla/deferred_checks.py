"""Rewriting a device's graph to report its range checks, so that the host need not wait for them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.devices.unchecked import Checks, Report, Unchecked, merged, subject_to
from backends.numpy.plan import Plan
from backends.passes.rewriter import Rewriter
from backends.passes.stacks import STACK
from backends.registry import NUMPY, XLA, Array, Bound, bind, binder, can_fail
from backends.xla.lowering import with_flag
from tape.errors import Failure
from tape.ir.graph import Graph, Node
from tape.ir.schema import TO_DEVICE, Schema, Signature, input_node, signature
from tape.ir.types import HOST, int64, type_of
from tape.ops.control import WHILE
from tape.ops.sharding import SHARD

MAX_CHECKS = 1024  # a program with more is long enough that waiting for it costs little

# The result of `check`, and a row for the report: whether it held, then its operand's least and greatest element.
REPORTING = Schema("Reporting", lambda x, *, check: (check.type, type_of((3,), int64)), listed=False)


@binder(REPORTING)
def _reporting(xp: Any, op: Signature) -> Bound:
    check = bind(op.attrs["check"], NUMPY if xp is np else XLA)

    def attempt(x: Array) -> tuple[Any, Array]:
        if xp is not np:
            return with_flag(check, None, x)
        try:
            return True, check(x)
        except Exception:
            return False, np.zeros(x.shape, op.outputs[0].dtype)

    def reporting(x: Array) -> tuple[Array, Array]:
        ok, result = attempt(x)
        row = [ok, x.min(), x.max()] if x.size else [True, 0, 0]
        return result, xp.stack([xp.asarray(entry).astype(int64) for entry in row])

    return reporting


def _is_range_check(op: Signature) -> bool:
    return XLA in op.schema.kernels and op.schema.kernels[XLA].range_check


def can_defer(ops: Sequence[Signature]) -> bool:
    """Whether a device may run these ops on invalid values, and the host go on without asking how they went.

    Any other failure is settled by running the program again on NumPy. Python code must not see invalid values, and a
    `while_loop` might never end on them.
    """
    others = [op for op in ops if not _is_range_check(op)]
    inner = [inner for op in others for graph in op.graphs for inner in graph.signatures()]
    return len(ops) - len(others) <= MAX_CHECKS and not any(can_fail(op) or op.schema is WHILE for op in others + inner)


class _Reporter(Rewriter):
    """Replaces each range check by an op that cannot fail, and that also gives a row for the report."""

    __slots__ = ("checks", "rows")

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs)
        self.checks: list[Signature] = []
        self.rows: list[int] = []

    def add(self, node: Node) -> int:
        if not _is_range_check(node[0]):
            return super().add(node)
        result, row = self.items(self.op(REPORTING, node[1], check=node[0]))
        self.checks.append(node[0])
        self.rows.append(row)
        return result


class DeferredChecks:
    """A graph whose range checks from position `start` on cannot fail, and which outputs depend on which of them.

    Attributes:
        graph: if there are such checks, it has one more output: their report, on `device`.
    """

    def __init__(self, graph: Graph, start: int, device: str) -> None:
        self.checks: list[Signature] = []
        self.graph = self._rewritten(graph, start, device)
        self.inputs = [index for index, type_ in enumerate(graph.input_types) if type_.device != HOST]
        # What each node depends on: a bit for each check, and above those one for each of `inputs`.
        bits = {position: 1 << place for place, position in enumerate(self.inputs, len(self.checks))}
        last_use = {operand: position for position, node in enumerate(graph.nodes) for operand in node[1:]}
        outputs, count = set(graph.outputs), 0
        for position, (op, *operands) in enumerate(graph.body, graph.arity):
            own = 0
            if position >= start and _is_range_check(op):
                own, count = 1 << count, count + 1
            for operand in set(operands):
                own |= bits.get(operand, 0)
                if last_use[operand] == position and operand not in outputs:
                    bits.pop(operand, None)
            bits[position] = own
        self.dependants: dict[int, list[int]] = defaultdict(list)  # by such bits, the outputs that have them
        for slot, position in enumerate(graph.outputs):
            self.dependants[bits.get(position, 0)].append(slot)

    def _rewritten(self, graph: Graph, start: int, device: str) -> Graph:
        reporter = _Reporter(graph.nodes[:start])
        outputs = Graph(graph.nodes, start, graph.outputs).emit(reporter, range(start))
        self.checks = reporter.checks
        if not self.checks:
            return graph
        table = reporter.op(STACK, *[reporter.op(TO_DEVICE, row, device=device) for row in reporter.rows])
        outputs.append(reporter.op(SHARD, table, axis=None))
        return Graph(reporter.nodes, graph.arity, outputs)

    def unwrap(self, inputs: list[Any]) -> list[tuple[int, Checks]]:
        """Replace each Unchecked input by its array. Returns their checks, with bits for the inputs that had each."""
        holders: dict[int, tuple[int, Checks]] = {}
        for place, index in enumerate(self.inputs, len(self.checks)):
            if type(x := inputs[index]) is Unchecked:
                inputs[index] = x.array
                holders[id(x.checks)] = holders.get(id(x.checks), (0,))[0] | 1 << place, x.checks
        return [(bits, left) for bits, checks in holders.values() if (left := merged([checks]))]

    def wrap(self, results: list[Any], inherited: list[tuple[int, Checks]]) -> None:
        """Take the report out of the results of `graph`, and mark each with the checks that it depends on."""
        report = Report(results.pop(), self._failure) if self.checks else None
        if report is None and not inherited:
            return
        every_check, known = (1 << len(self.checks)) - 1, dict[tuple[int, ...], Checks]()
        for bits, slots in self.dependants.items():
            own, sources = bits & every_check, [i for i, (holders, _) in enumerate(inherited) if bits & holders]
            if (checks := known.get(key := (own, *sources))) is None:
                parts = [inherited[i][1] for i in sources] + ([{report: own}] if report and own else [])
                checks = known[key] = parts[0] if len(parts) == 1 else merged(parts)
            for slot in slots if checks else ():
                results[slot] = subject_to(checks, results[slot])

    def _failure(self, index: int, row: np.ndarray) -> Failure:
        """NumPy's error for a check, from its operand's least and greatest element."""
        check = self.checks[index]
        extremes = type_of((2,), check.inputs[0].dtype)
        nodes = input_node(extremes), (signature(check.schema, (extremes,), **check.attrs), 0)
        return Plan(Graph(nodes, 1, [1])).run([row[1:].astype(extremes.dtype)])[0]
