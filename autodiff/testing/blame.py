"""Finding the op at fault: each op of a failing run is checked alone, at the values that it had there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from autodiff.testing.foreign import FOREIGN
from autodiff.testing.op_inputs import op_subject
from autodiff.testing.packing import read
from autodiff.testing.search import Failure, Search
from autodiff.testing.spaces import Case
from autodiff.testing.subject import Subject
from gradients.registry import RULES, is_built_in
from gradients.reverse.tape import record_on_tape
from tape.errors import user_line
from tape.ir.graph import Graph, Node
from tape.ir.schema import Signature
from tape.ops.control import CHECKPOINT, COND, CUSTOM_GRADIENT, SCAN, WHILE
from tape.recorder.log import thread
from tape.recorder.record import intercepting
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

SUSPECTS = 150
STEPS = 8  # of a loop


class Use(NamedTuple):
    """One use of an op or a `custom_gradient` function. `function` is None if it cannot be run again."""

    name: str
    line: str
    function: Callable[..., Sequence[Tensor]] | None
    inputs: Sequence[Tensor]
    built_in: bool


class Culprit(NamedTuple):
    name: str
    line: str
    failure: Failure | None  # of the op alone, unless it was found by ruling out the rest


def _uses(subject: Subject, everything: bool) -> list[Use]:
    """The ops that a gradient of the subject passes through, or with `everything`, all of them."""
    seen = []

    def note(signature: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        if everything or (signature.differentiable and any(thread.log.follows(x._value) for x in inputs)):
            seen.append((signature, [Tensor(x._value) for x in inputs], user_line()))
        return record(signature, inputs)

    function, sources = subject.of_floats()
    with intercepting(note):
        record_on_tape(function, sources)
    uses = [use for entry in seen for use in _uses_of_op(*entry)]
    if lines := {use.name: use.line for use in uses if use.function is None}:
        with suppress(Exception):  # under jit, a custom_gradient function exists only as part of a graph
            traced = trace(function, [x.type for x in sources])
            inner = _uses_in_graph(traced.graph, [*sources, *traced.captured], "")
            uses = [use for use in uses if use.function]
            uses += [use._replace(line=lines[use.name]) for use in inner if use.name in lines]
    return uses


def _uses_of_op(signature: Signature, inputs: Sequence[Tensor], line: str) -> list[Use]:
    schema, attrs = signature.schema, signature.attrs
    if schema is CUSTOM_GRADIENT:
        sources = inputs[attrs["count"] : attrs["count"] + attrs["sources"]]
        return [Use(attrs["name"], line, getattr(inputs[-1]._value.data, "again", None), sources, False)]
    if schema in FOREIGN:
        return [Use(attrs["function"].name, line, attrs["function"], inputs, False)]
    inner: list[Use] = []
    if schema is CHECKPOINT:
        return _uses_in_graph(attrs["forward"], inputs[attrs["count"] :], line)
    if schema is COND:
        inner = _uses_in_graph(attrs["if_true" if inputs[0] else "if_false"], inputs[1:], line)
    elif schema is WHILE:
        inner = _uses_in_graph(attrs["body"], inputs, line)
    elif schema is SCAN:
        count, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
        carries = inputs[:count]
        for step in range(attrs["length"])[:: -1 if attrs["reverse"] else 1][:STEPS]:
            arguments = [*carries, *[x[step] for x in inputs[count:end]], *inputs[end:]]
            inner += _uses_in_graph(attrs["body"], arguments, line)
            carries = attrs["body"].emit(REPLAY, arguments)[:count]
    built_in = is_built_in(RULES[schema.name]) if schema.name in RULES else not schema.user_defined
    return [*inner, Use(schema.name, line, op_subject(schema, Case([], attrs)).function, inputs, built_in)]


def _uses_in_graph(graph: Graph, arguments: Sequence[Tensor], line: str) -> list[Use]:
    values = Graph(graph.nodes, graph.arity, range(len(graph.nodes))).emit(REPLAY, arguments)
    uses = []
    for position, (signature, *operands) in enumerate(graph.nodes):
        if signature.schema is CUSTOM_GRADIENT:
            sources = operands[signature.attrs["count"] :][: signature.attrs["sources"]]
            function = partial(_rerun, graph.nodes, values, sources, position)
            uses.append(Use(signature.attrs["name"], line, function, [values[p] for p in sources], False))
        elif signature.differentiable:
            uses += _uses_of_op(signature, [values[p] for p in operands], line)
    return uses


def _rerun(nodes: Sequence[Node], values: Sequence[Any], sources: list[int], end: int, *inputs: Tensor) -> Any:
    """The result of the node at `end`, if those at `sources` had other values."""
    changed = dict(zip(sources, inputs, strict=True))
    for position, (signature, *operands) in enumerate(nodes[: end + 1]):
        if position not in changed and any(p in changed for p in operands):
            changed[position] = REPLAY.add((signature, *[changed.get(p, values[p]) for p in operands]))
    return changed[end]


def _alone(use: Use, order: int, modes: list[str], search: Search) -> Failure | None:
    assert use.function is not None
    subject = Subject(use.function, read(use.inputs))
    search = Search(lambda case: subject, replace(search.report, name=use.name, checks={}), order, modes, search.noise)
    return search.examine(Case(subject.inputs), given=True, modes=bool(modes))


def has_faulty_rule(search: Search, failure: Failure) -> bool:
    """Whether a user's rule is wrong by itself, and not only in company.

    At a kink, the chain rule can leave the bounds although each rule keeps them, as in `relu(x) - relu(-x) / 2`.
    """
    uses = [use for use in _uses(failure.subject, everything=False) if not use.built_in][:SUSPECTS]
    return any(use.function is None or _alone(use, 1, [], search) for use in uses)


def culprit(failure: Failure, search: Search) -> Culprit | None:
    """The op that fails alone at the lowest order. Users' rules are suspected first."""
    subject = failure.comparison.subject if failure.comparison else failure.subject
    uses = sorted(_uses(subject, everything=failure.mode == "batching"), key=lambda use: use.built_in)
    unchecked = {use.name: use for use in uses if use.function is None}
    # A surrogate's rule is meant to differ from its own slope.
    orders = range(1, failure.order + 1) if failure.subject.reference is None or failure.modes else ()
    for built_in in (False, True):
        suspects = [use for use in uses if use.built_in is built_in and use.function][:SUSPECTS]
        for order in orders:
            for use in suspects:
                if found := _alone(use, order, failure.modes, search):
                    return Culprit(use.name, use.line, found)
        theirs = unchecked or {use.name: use for use in suspects if not built_in}
        if len(theirs) == 1:
            (use,) = theirs.values()
            return Culprit(use.name, use.line, None)
    return None
