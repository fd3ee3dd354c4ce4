"""`detect_nans`: which op made the NaN or infinity that reached a result."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from autodiff.debug.single_ops import computed
from backends.numpy.plan import QUIET
from tape.errors import Failure, GradientError, user_line
from tape.ir.schema import Signature, signature
from tape.ir.types import OPAQUE, float64, type_of
from tape.ops import linalg_ties
from tape.ops.arithmetic import WHERE
from tape.ops.control import CHECKPOINT, CUSTOM_GRADIENT
from tape.recorder.interceptors import Inspector
from tape.recorder.log import Log, thread
from tape.recorder.record import intercepting
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

__all__ = ["NonFiniteError", "detect_nans"]

NOBODY = np.inf  # the blame of a finite element
MARKERS = (CHECKPOINT, CUSTOM_GRADIENT)  # their first inputs are their results
AT_TIES = {op.name for op in (linalg_ties.GUARD, linalg_ties.OPAQUE, linalg_ties.SHARE, linalg_ties.SPOIL)}


class NonFiniteError(FloatingPointError, GradientError):
    """A NaN or infinity reached a result under `detect_nans`. `op` names the op that made it."""

    op: str
    backward: bool
    inputs: list[np.ndarray]


class _Call(NamedTuple):
    name: str
    line: str
    inputs: list[np.ndarray]
    elementwise: bool


class _Origin(NamedTuple):
    call: _Call
    backward: bool
    made: np.ndarray  # the op's result, in which
    where: np.ndarray  # these elements were new


def _data(value: Value) -> np.ndarray | None:
    if isinstance(value.data, Log):
        value.data.compute(value)
    return None if type(value.data) is Failure or value.type is OPAQUE else np.asarray(value.data, value.type.dtype)


class _Detector(Inspector):
    """Runs each op at once, and keeps for each element that is not finite the index of its origin."""

    def __init__(self) -> None:
        self.log = thread.log
        self.origins: list[_Origin] = []
        self.blames: weakref.WeakKeyDictionary[Value, np.ndarray] = weakref.WeakKeyDictionary()
        self.unused: weakref.WeakSet[Value] = weakref.WeakSet()
        self.calls: dict[int, _Call] = {}  # the forward ops that a tape may follow, by their result's id

    def __call__(self, op: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
        result = record(op, inputs)
        if thread.log is not self.log:  # placeholders: the ops come again when their graph is called
            return result
        values = [x._value for x in inputs]
        self.unused -= values
        arrays = [array for array in map(_data, values) if array is not None]
        name = op.attrs["name"] if op.schema is CUSTOM_GRADIENT else op.schema.name
        is_marker = op.schema in MARKERS
        call = _Call(
            name, user_line(), arrays[op.attrs["count"] if is_marker else 0 :], op.schema.kind == "elementwise"
        )
        for index, x in enumerate([result] if op.items is None else result):
            if self.log.listeners and thread.differentiating is None:
                self.calls[x._value.id] = call
            made = _data(x._value) if x.type.inexact else None
            if made is not None and not np.isfinite(made).all():
                own = values[index : index + 1] if is_marker else values
                self._blame(x._value, made, QUIET.copy().run(self._inherited, op, own, made), call, arrays)
        return result

    def _inherited(self, op: Signature, values: Sequence[Value], made: np.ndarray) -> np.ndarray:
        """For each element of a result, the earliest origin among the input elements that it came from."""
        known = [self.blames.get(value) for value in values]
        if all(blame is None for blame in known):
            return np.full(made.shape, NOBODY)
        blames = [np.full(v.type.shape, NOBODY) if b is None else b for v, b in zip(values, known, strict=True)]
        if op.schema is WHERE or (op.schema.kind == "movement" and not op.attrs.get("add")):
            kept = [not v.type.inexact or (op.schema is WHERE and i == 0) for i, v in enumerate(values)]
            operands = [_data(v) if stays else b for v, b, stays in zip(values, blames, kept, strict=True)]
            types = tuple(type_of(x.shape, x.dtype) for x in operands)  # type: ignore[union-attr]
            return np.asarray(computed(signature(op.schema, types, **op.attrs), *operands), float64)
        if op.schema.kind == "elementwise" or op.schema in MARKERS:
            return np.minimum.reduce(np.broadcast_arrays(*blames, np.full(made.shape, NOBODY)))
        if op.schema.kind == "reduction":
            return blames[0].min(op.attrs["axes"], initial=NOBODY)
        return np.full(made.shape, min(blame.min(initial=NOBODY) for blame in blames))

    def _blame(
        self, value: Value, made: np.ndarray, inherited: np.ndarray, call: _Call, inputs: list[np.ndarray]
    ) -> None:
        bad = ~np.isfinite(made)
        new = bad & (inherited == NOBODY)
        if not inputs or any(np.isinf(x).any() for x in inputs if x.dtype.kind not in "biu"):
            new &= np.isnan(made)  # an infinity that the user gave, as a mask or a bound, is no fault
        blame = np.where(bad, inherited, NOBODY)
        if new.any():
            blame = np.where(new, len(self.origins), blame)
            if thread.differentiating is not None:
                forward, id_ = thread.differentiating
                call = self.calls.get(id_) or _Call(forward.schema.name, "", [], False)
            self.origins.append(_Origin(call, thread.differentiating is not None, made, new))
        self.blames[value] = blame
        self.unused.add(value)

    def result(self, x: Tensor) -> None:
        self.check([x._value])

    def check(self, values: Sequence[Value]) -> None:
        first = min((self.blames[value].min() for value in values if value in self.blames), default=NOBODY)
        if first != NOBODY:
            self.unused.clear()
            raise _error(self.origins[int(first)])


def _error(origin: _Origin) -> NonFiniteError:
    call, index = origin.call, tuple(int(i) for i in np.argwhere(origin.where)[0])
    what = "NaN" if np.isnan(origin.made[index]) else f"an infinity ({origin.made[index]})"
    who = f"{call.name}, in the forward pass,"
    if origin.backward:
        who = f"the gradient of {call.name}, in the backward pass or forward mode,"
    extent = f"{origin.where.sum()} of {origin.where.size} elements, first at index {index}"
    lines = [f"{who} made {what} that reaches the result: {extent}."]
    if call.line:
        lines.append(f"The op was recorded at {call.line}.")
    for number, x in enumerate(call.inputs):
        lines.append(f"input {number}: {np.array2string(x, threshold=20, edgeitems=3)}")
        if call.elementwise and x.ndim and np.broadcast_shapes(*[y.shape for y in call.inputs]) == origin.made.shape:
            lines[-1] += f", which is {np.broadcast_to(x, origin.made.shape)[index]} there"
        if x.dtype.kind not in "biu" and np.isnan(x).any():
            lines[-1] += " (it already held NaN)"
    if origin.backward and call.name in AT_TIES:
        lines.append(
            "A repeated eigenvalue or singular value has no vector of its own to differentiate. For a function of the "
            "whole matrix, use ad.linalg.matrix_function, sqrtm, logm, expm or polar, which are right there."
        )
    error = NonFiniteError("\n".join(lines))
    error.op, error.backward, error.inputs = call.name, origin.backward, call.inputs
    return error


@contextmanager
def detect_nans() -> Iterator[None]:
    """A block that raises `NonFiniteError` when a NaN or infinity reaches a result, naming the op that made it.

    A result is a gradient or its target, a value that is read, or a tensor that outlives the block without having
    been used. One that is masked on the way, as in `where(x > 0, log(x), 0)`, is no fault. Ops run one at a time.
    """
    with intercepting(detector := _Detector()):
        yield
    thread.log.flush()
    detector.check(list(detector.unused))
