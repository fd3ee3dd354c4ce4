"""The recordings of a jitted function, and the choice between replaying one, making one and running eagerly."""

import gc
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, filterfalse
from operator import attrgetter
from typing import Any

import numpy as np

from autodiff.containers.structure import NONE, Structure, flatten_any
from autodiff.debug.explain import note_eager_call
from autodiff.graphs import Graph as SavedGraph
from autodiff.guards import Guards, declare_caches, declare_constant, is_observed, too_large
from autodiff.optim import Optimizer
from autodiff.transforms.jit_arguments import ArgumentCopies
from gradients.registry import RULES, is_built_in
from tape import ops
from tape.cache import Cache
from tape.cpython import held_flags
from tape.errors import TraceError
from tape.ir import schema
from tape.ir.graph import Graph
from tape.ir.types import OPAQUE, PYTHON_SCALARS, Type, type_of
from tape.ops.aliasing import as_array, like, share_memory
from tape.recorder.log import thread
from tape.recorder.record import IDENTITY, as_tensor, position_of, scalar
from tape.recorder.replay import Compiled, call, fresh, unobserved
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import Traced, trace
from tape.recorder.value import Value

_WEAK = {kind: type_of((), PYTHON_SCALARS[kind], weak=True) for kind in (int, float, complex)}
_value = attrgetter("_value")

ATTEMPTS = 3  # to record a function that cannot be replayed. Its first calls may only be filling caches.
RECORDINGS_IN_A_ROW, EAGER_CALLS = 32, 256  # if its state changes before every call: when to give up, and for how long
# Once so many kinds of arguments in a row came once, how often a new one must come. Compiling costs hundreds of calls.
UNREPEATED, WAITING_CALLS = 4, 256
# Guards may take this long, and as long again as eager code would take to record the ops and to copy the arrays.
GUARD_SECONDS, SECONDS_PER_OP, SECONDS_PER_BYTE = 2e-4, 2e-6, 2e-10

declare_caches(Optimizer, "_graphs")
declare_constant(SavedGraph)

# From the inputs to the call of the function on them, and the arguments that it will get.
Bind = Callable[[Sequence[Tensor]], tuple[Callable[[], Any], ArgumentCopies]]


def as_input(leaf: Any) -> Tensor | None:
    """A leaf as an input of the program, or None for one that `f` gets as it is, such as a Variable or a string."""
    if type(leaf) in _WEAK:
        return scalar(leaf, _WEAK[type(leaf)])
    if isinstance(leaf, Tensor):
        return None if leaf._is_state else leaf
    if isinstance(leaf, np.generic):
        return as_tensor(leaf)
    return as_array(as_tensor(leaf)) if isinstance(leaf, np.ndarray) or hasattr(leaf, "__dlpack__") else None


def _flatten_result(result: Any) -> tuple[list[Tensor], list[tuple[int, Any]], Structure]:
    """The arrays, the other leaves by their places, and how to nest them all again."""
    leaves, structure = flatten_any(result)
    arrays = [x if isinstance(x, Tensor) else as_input(x) for x in leaves]
    others = [(index, leaves[index]) for index, x in enumerate(arrays) if x is None]
    return [like(x, ops.cast(x, x.dtype)) for x in arrays if x is not None], others, structure


def _nest_result(results: list[Any], others: list[tuple[int, Any]], structure: Structure) -> Any:
    for index, leaf in others:
        results.insert(index, leaf)
    return structure.unflatten(results)


class _Recording:
    """One run of the function on placeholders, and the conditions under which it still stands for a call.

    Attributes:
        refusal: why it stands for no call but its own, as the end of a sentence about the function.
    """

    graph: Graph

    def __init__(self, f: Callable[..., Any], bind: Bind, inputs: list[Tensor], previous: "_Recording | None") -> None:
        self.version = schema.registry_version
        self.guards = Guards({_name(f): f, "a gradient function": tuple(filterfalse(is_built_in, RULES.values()))})
        self.others: list[tuple[int, Any]] = []  # results that are not arrays, by their place among the leaves
        self.structure = NONE
        self.refusal: str | None = None
        self.kept: list[Value] = []  # what it computed and may have left in Python state
        self.arguments: ArgumentCopies | None = None
        self.error: Exception | None = None
        self.written: list[int] = []  # the inputs that it updates in place
        self.arrays: list[int] = []  # the results with no axes that are not scalars
        types = [x.type for x in inputs]
        traced = trace(lambda *given: self._run(given, *bind(given)), types, "ad.jit", keeps_calls=True)
        if self.error is None:
            _refuse_new_variables(traced)

        # Constants compile to faster code, but a number that may change must not cause a compilation.
        numbers = self.guards.numbers
        floats_vary = any(isinstance(number, float | complex | np.inexact) for number in numbers)
        known = set(numbers)
        baked = traced.with_literals(lambda number: number not in known and (type(number) is int or not floats_vary))
        self.literals: bool = previous is None or (previous.literals and previous.graph == baked.graph)
        self.graph, self.captured, self.assigned, log = baked if self.literals and not self.refusal else traced
        self.inspected, self.stores = log.inspected, traced.stores[::-1]
        self.rebound = [x for x in self.assigned if id(x) not in log.replaced]  # their views see the update
        self.updates = bool(self.written or self.rebound)
        self.program = Compiled(self.graph)

    def _run(self, given: Sequence[Tensor], function: Callable[[], Any], arguments: ArgumentCopies) -> list[Tensor]:
        guards, log = self.guards, thread.log
        results: list[Tensor] = []
        before = [x._value.id for x in given]
        guards.reach(tuple(arguments.shared), "an argument")
        try:
            with guards.observing():
                result = function()
            arguments.refuse_aliases(guards.reaches)
            results, self.others, self.structure = _flatten_result(result)
            self.arrays = [index for index, x in enumerate(results) if not (x.ndim or x._is_scalar())]
            del result
        except Exception as error:
            self.error = error
        self.written = [index for index, x in enumerate(given) if x._value.id != before[index]]
        new = [type(leaf).__name__ for _, leaf in self.others if guards.is_new_state(leaf)]
        self.reached = guards.arrays() if self.written else []
        guards.close()
        if (changed := guards.first_change()) is not None:
            self.refusal = f"changes `{changed}`, which it may also read"
        elif self.error is not None:
            return []
        elif arguments.changed():
            self.refusal = "changes a container that it gets as an argument"
        elif new or guards.obstacle:
            self.refusal = f"returns a new {new[0]} object" if new else guards.obstacle
        elif guards.seconds() > _affordable_seconds(log):
            self.refusal = too_large(guards.largest())
        else:
            return results
        self.arguments = arguments
        held = compress(log.values, held_flags(log.values))
        self.kept = [x for x in held if x.data is log and isinstance(x.type, Type) and x.type is not OPAQUE]
        return [*results, *map(Tensor, self.kept)]

    def stands(self) -> bool:
        if self.version != schema.registry_version or not self.guards.hold():
            return False
        return not self.inspected or all(
            x._value is value and not thread.log.follows(value) for x, value in self.inspected
        )

    def refuse_aliases(self, arrays: Sequence[Any]) -> None:
        """Raise if the function updates memory that it has under two names, one of them for an argument's copy."""
        _refuse_shared_arguments(arrays, self.written, [*self.captured, *self.reached])
        for x in self.rebound:
            if any(share_memory(x, other) for other in arrays if isinstance(other, Tensor)):
                raise _aliased()

    def _returned(self, results: list[Any]) -> Any:
        for index in self.arrays:
            as_array(results[index])
        return _nest_result(results, self.others, self.structure) if self.others else self.structure.unflatten(results)

    def __call__(self, inputs: list[Tensor], sources: Sequence[Any]) -> Any:
        if self.updates:
            self.refuse_aliases(sources)
        inputs = inputs + self.captured
        results: list[Any] = self.program(list(map(_value, inputs))) if unobserved() else list(call(self.graph, inputs))
        if is_observed():
            self.guards.share()
        for store in self.stores:
            store(results.pop())
        return self._returned(results)

    def finish(self, inputs: list[Tensor], sources: Sequence[Any]) -> Any:
        """Complete the one call that it stands for. The function's Python has run, and must not run twice.

        So each placeholder that is still held, wherever that is, becomes the tensor that it stood for.
        """
        results = list(call(self.graph, inputs + self.captured))
        for store in self.stores:
            store(results.pop())
        log = thread.log
        for value in reversed(self.kept):
            log.adopt(value, (schema.signature(IDENTITY, (value.type,)), position_of(log, results.pop())))
        log.flush()  # a user's kernel may read the state that the next call changes
        if self.error is not None:
            raise self.error
        if self.arguments is not None:
            self.arguments.write_back()
        self.refuse_aliases(sources)
        return self._returned(results)


def _aliased() -> TraceError:
    return TraceError(
        "a function under ad.jit updated in place an array that it gets as an argument and can also reach in another "
        "way. Arguments are copied, so the two would differ. Pass x.copy(), or write x = x + y for x += y."
    )


def _affordable_seconds(log: Any) -> float:
    """For the guards of the trace being made. The arrays that it has copied are among its inputs."""
    copied = sum(x.type.nbytes for x in log.entered if x.id > log.first_id and x.data is not log)
    return GUARD_SECONDS + SECONDS_PER_OP * len(log.nodes) + SECONDS_PER_BYTE * copied


class History:
    """How calls of one signature have gone, and so whether the next is replayed, recorded or run eagerly."""

    def __init__(self) -> None:
        self.recording: _Recording | None = None
        self.refusals = self.recordings = 0  # in a row, with no replay between
        self.eager_calls: float = 0  # still to go
        self.reason = ""
        self.is_tried = False  # it has been recorded, or that has been attempted
        self.reads_arguments = False  # a recording needed a placeholder's value, and had changed nothing by then

    def call(self, f: Callable[..., Any], bind: Bind, inputs: list[Tensor], sources: Sequence[Any]) -> Any:
        """A call for which no recording stands. `sources` are the caller's objects that `inputs` were made from."""
        if self.recording is not None and self.recordings >= RECORDINGS_IN_A_ROW:
            changed = self.recording.guards.first_change()
            self.reason = f"reads {f'`{changed}`' if changed else 'state'}, which changes before every call"
            self.recordings, self.eager_calls = RECORDINGS_IN_A_ROW - 1, EAGER_CALLS
        if self.eager_calls:
            self.eager_calls -= 1
            note_eager_call(_name(f), self.reason)
            return _eagerly(bind, fresh(inputs), sources)
        self.is_tried = True
        recording = _Recording(f, bind, inputs, self.recording)
        if recording.error is not None and recording.refusal is None:
            self.reads_arguments = isinstance(recording.error, TraceError)
            raise recording.error
        if recording.refusal is None:
            self.recording, self.refusals, self.recordings = recording, 0, self.recordings + 1
            return recording(inputs, sources)
        if recording.error is None:
            self.recording, self.refusals, self.reason = None, self.refusals + 1, recording.refusal
            self.eager_calls = math.inf if self.refusals >= ATTEMPTS else 0
            note_eager_call(_name(f), self.reason, settled=self.refusals >= ATTEMPTS)
        return recording.finish(inputs, sources)


class Histories(Cache[History]):
    """Those of one function. If its arguments are of a new kind at nearly every call, recording them would not pay."""

    __slots__ = ("_latest", "_wary")

    def __init__(self) -> None:
        super().__init__(128)
        self._latest: deque[History] = deque(maxlen=2 * UNREPEATED)
        self._wary = False

    def begin(self, key: Hashable) -> History:
        latest = [each for each in self._latest if not each.reads_arguments][-UNREPEATED:]  # the rest hand calls on
        self._wary = self._wary or sum(each.recordings > 0 for each in latest) == UNREPEATED
        self._latest.append(history := self.put(key, History()))
        if self._wary:
            history.eager_calls, history.reason = WAITING_CALLS, "keeps getting new shapes or static arguments"
        return history


def _eagerly(bind: Bind, copies: list[Tensor], sources: Sequence[Any]) -> Any:
    function, arguments = bind(copies)
    before = [x._identity() for x in copies]
    try:
        result = _nest_result(*_flatten_result(function()))
    finally:
        arguments.write_back()
    _refuse_shared_arguments(sources, [index for index, x in enumerate(copies) if x._value.id != before[index]])
    return result


def _refuse_shared_arguments(arrays: Sequence[Any], written: Sequence[int], others: Sequence[Any] = ()) -> None:
    for index in written:
        if any(share_memory(arrays[index], x) for x in (*arrays[:index], *arrays[index + 1 :], *others)):
            raise _aliased()


def _name(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", type(f).__name__)


def _refuse_new_variables(traced: Traced) -> None:
    if any(variable() is not None for variable in traced.log.variables):
        gc.collect()
        if any(variable() is not None for variable in traced.log.variables):
            raise TraceError(
                "a Variable, optimiser or random generator was made inside ad.jit and kept. Later calls skip the "
                "function's Python, so make it before the first call."
            )
