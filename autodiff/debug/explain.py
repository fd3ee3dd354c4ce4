"""`explain`: what ran on NumPy, what was compiled, and what keeps code from being compiled."""

import linecache
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autodiff.containers.trees import flatten_any
from backends import planner
from backends.program import Program, SplitProgram
from backends.settings import settings, totals
from backends.shared_programs import SharedProgram
from tape.errors import user_line
from tape.ir.graph import Node
from tape.ir.schema import CALL, INPUTS, ITEM, Signature
from tape.recorder.log import Log, thread
from tape.recorder.record import IDENTITY
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

__all__ = ["explain"]

_PADDING = "To have it compiled, pad to a few fixed sizes."
MAX_ENTRIES = 12
_BOOKKEEPING = (*INPUTS, ITEM, CALL, IDENTITY)


class Explanation(str):
    """Text that shows itself without quotes."""

    def __repr__(self) -> str:
        return str(self)


class _Notes(threading.local):
    eager_calls: dict[str, str] | None = None  # during `explain`, a sentence for each jitted call that was not replayed


_notes = _Notes()


def note_eager_call(name: str, reason: str, settled: bool = True) -> None:
    """Have `explain` say that a jitted function was not replayed. The reason is the end of a sentence about it."""
    if _notes.eager_calls is not None:
        what = "runs eagerly" if settled else "cannot be replayed, and will run eagerly if that goes on"
        _notes.eager_calls[f"{name} at {_quoted(user_line())}"] = f"{what}: it {reason}."


class _Run(NamedTuple):
    cause: str
    nodes: tuple[Node, ...]
    lines: dict[int, str]  # by position in `nodes`
    program: Program | SharedProgram | None  # None if it was run op by op
    compilations: int  # the total before it


class _ObservedLog(Log):
    """A log that notes the user's line for every op, and the cause of every run."""

    def __init__(self) -> None:
        self.lines: dict[int, str] = {}  # by Value id
        self.runs: list[_Run] = []
        self.reader = ""
        super().__init__()

    # The recorder calls `at_limit` past the limit, so a limit below zero makes it call after every op.
    limit = property(lambda self: -1, lambda self, limit: setattr(self, "real_limit", limit))  # type: ignore[assignment]
    real_limit: float

    def at_limit(self, latest: Signature) -> None:
        self.lines[self.values[-1].id] = user_line()
        if len(self.nodes) > self.real_limit + 1:
            super().at_limit(latest)

    def compute(self, value: Value) -> None:
        self.reader = f"the read at {_quoted(user_line())}"
        try:
            super().compute(value)
        finally:
            self.reader = ""

    def note(self, nodes: tuple[Node, ...], program: Program | SharedProgram | None) -> None:
        calls = [node[0] for node in nodes if node[0].schema is CALL]
        if any(call.attrs["compile"] for call in calls):
            cause, values = f"the jitted call at {_quoted(user_line())}", []
        else:
            long = len(nodes) > self.budget
            other = "a long run of ops, ending" if long else "the derivative" if calls else "the end of a block"
            cause, values = self.reader or f"{other} at {_quoted(user_line())}", self.values[-len(nodes) :]
        lines = {position: self.lines[value.id] for position, value in enumerate(values) if value.id in self.lines}
        self.runs.append(_Run(cause, nodes, lines, program, totals.compilations))


def _quoted(line: str) -> str:
    file, _, number = line.rpartition(":")
    source = linecache.getline(file, int(number)).strip()
    return f"{line} (`{source}`)" if source else line


def _ops(nodes: Sequence[Node]) -> list[tuple[int, Signature]]:
    return [(position, node[0]) for position, node in enumerate(nodes) if node[0].schema not in _BOOKKEEPING]


def _difference(run: _Run, others: Sequence[tuple[Node, ...]]) -> str | None:
    """How a run differs from an earlier one of the same ops."""
    ops = _ops(run.nodes)
    for nodes in others:
        theirs = _ops(nodes)
        if [op.schema for _, op in ops] == [op.schema for _, op in theirs]:
            for (position, op), (_, other) in zip(ops, theirs, strict=True):
                if op is not other and position in run.lines:
                    what = "shape" if (op.inputs, op.outputs) != (other.inputs, other.outputs) else "argument"
                    return (
                        f"A changing {what} keeps it cold: at {_quoted(run.lines[position])}, {op!r} gives {op.type}, "
                        f"and another run's {other!r} gave {other.type}. {_PADDING}"
                    )
    return None


def _verdict(runs: list[_Run], on_xla: int, earlier: Sequence[tuple[Node, ...]]) -> str:
    last = runs[-1]
    program = last.program
    others = [*[run.nodes for run in runs[-2::-1]], *earlier]
    if isinstance(program, SharedProgram):
        return f"Its sizes vary, and one plan on NumPy serves them all. {_difference(last, others) or _PADDING}"
    if program is not None and program.refusal is not None:
        return f"It cannot be compiled: {program.refusal}"
    if on_xla and program is not None and program.compiled is not None:
        return "It is compiled, and cached by its structure."
    if settings.mode == "numpy":
        return 'The execution mode is "numpy", so nothing is compiled.'
    remaining = math.inf if program is None else max(program.runs_on_numpy() - program.runs, 0) + 1
    is_new = program is None or program.runs == 1
    if is_new and (difference := _difference(last, others)):
        return difference
    if len({tuple(op.schema for _, op in _ops(run.nodes)) for run in runs}) > max(2, len(runs) // 2):
        return "Its ops differ from run to run, so no program comes back often enough to compile."
    if last.cause.startswith("the read") and remaining == math.inf:
        return "This read keeps it cold: it cuts the work into pieces too small to gain from XLA. Read less often."
    if program is None:
        return "It is new and small, so it ran op by op. If it comes back, it is planned and perhaps compiled."
    if program.compiled is not None and program.due == math.inf and not isinstance(program, SplitProgram):
        return "It stays on NumPy: XLA's program for it would move more memory, and be slower."
    if remaining == math.inf:
        return "It stays on NumPy, which is faster for so little work than calling XLA."
    return f"It will be compiled after {int(remaining):,} more runs, when the time lost on NumPy would justify that."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Call `f(*args, **kwargs)` once, and say what ran on NumPy, what was compiled, what `jit` ran eagerly, and why."""
    if not unobserved():
        raise RuntimeError("call ad.explain outside any tape or transform, and put those inside the function")
    outer, log = thread.log, _ObservedLog()
    outer.flush()
    earlier = [program.nodes for program in planner.programs.contents()][::-1]
    on_xla: list[int] = []  # the total before each run

    def observer(nodes: tuple[Node, ...], program: Program | SharedProgram | None) -> None:
        on_xla.append(totals.xla_runs)
        log.note(nodes, program)

    eager_calls: dict[str, str] = {}
    try:
        thread.log, settings.observer, _notes.eager_calls = log, observer, eager_calls
        result = f(*args, **kwargs)
        log.reader = "the function's result"
        log.flush()
        for leaf in flatten_any(result)[0]:
            if isinstance(leaf, Tensor):
                leaf.block_until_ready()
    finally:
        thread.log, settings.observer, _notes.eager_calls = outer, None, None

    groups: dict[str, list[_Run]] = {}
    xla: Counter[str] = Counter()
    for run, before, after in zip(log.runs, on_xla, [*on_xla[1:], totals.xla_runs], strict=False):
        groups.setdefault(run.cause, []).append(run)
        xla[run.cause] += after - before
    compiled = totals.compilations - log.runs[0].compilations if log.runs else 0
    lines = [
        f"{_count(len(log.runs), 'program')} ran: {len(log.runs) - xla.total()} on NumPy and {xla.total()} on XLA. "
        f"{_count(compiled, 'program')} had to be compiled."
    ]
    lines += [f"\n- The jitted function {call} {note}" for call, note in list(eager_calls.items())[:MAX_ENTRIES]]
    for cause, runs in list(groups.items())[:MAX_ENTRIES]:
        size = len(_ops(runs[-1].program.graph.nodes if runs[-1].program else runs[-1].nodes))
        where = "XLA" if xla[cause] == len(runs) else "NumPy, then XLA" if xla[cause] else "NumPy"
        lines.append(f"\n- For {cause}: {_count(len(runs), 'run')} of about {_count(size, 'op')}, on {where}.")
        lines.append(f"  {_verdict(runs, xla[cause], earlier)}")
    if len(groups) > MAX_ENTRIES:
        lines.append(f"\nAnd {_count(len(groups) - MAX_ENTRIES, 'other place')}.")
    return Explanation("\n".join(lines))
