"""The NumPy backend: an interpreter that starts at once."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from backends.cancellation import checked, scopes
from backends.registry import NUMPY, Bound, bind
from tape.cpython import memory_holders
from tape.errors import Failure
from tape.ir.graph import Graph
from tape.ir.schema import INPUT, ITEM, Signature
from tape.ir.types import Type, float32, float64
from tape.recorder.tracing import CONSTANT

BLOCK_BYTES = 1 << 16
REUSE_BYTES = 1 << 15  # below this, allocating a result is cheaper than asking who else holds an operand

# As XLA does, NumPy should give inf and NaN in silence. Entering this costs a tenth of `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

# glibc gives freed memory back to the system, and faults it in again for the next temporary, until it has seen one
# block freed that is half as large. This block is never touched, and makes programs on large arrays 1.6x as fast.
np.empty(31 << 20, np.uint8)

# On NumPy's scalars, operators give the same results as these ufuncs in a tenth of the time.
_OPERATORS = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.negative: operator.neg, np.abs: operator.abs, np.less: operator.lt, np.less_equal: operator.le,
}  # fmt: skip

Undo = list[Callable[[], None]]
Step = tuple[Bound, int, int | None, int | None, int, int]  # kernel, result, two operands, two slots to clear


class Write:
    """A kernel that changes part of its first operand: in place, if nothing else can see that operand."""

    def __init__(self, locate: Callable[..., Any], write: Callable[[np.ndarray, Any, Any], None]) -> None:
        self.locate, self.write = locate, write

    def in_place(self, x: np.ndarray, values: Any, *indices: Any) -> np.ndarray:
        self.write(x, self.locate(*indices), values)
        return x

    def on_copy(self, x: Any, values: Any, *indices: Any) -> np.ndarray:
        return self.in_place(np.array(x, order="C"), values, *indices)


def bound_kernel(signature: Signature) -> Any:
    if signature.kernel is None:
        signature.kernel = itemgetter(signature.attrs["index"]) if signature.schema is ITEM else bind(signature, NUMPY)
        if type(signature.kernel) is np.ufunc and all(_is_scalar(type_) for type_ in signature.inputs):
            signature.kernel = _OPERATORS.get(signature.kernel, signature.kernel)
        elif _suits_blocks(signature):
            signature.kernel = partial(_by_blocks, signature.kernel, signature.type)
    return signature.kernel


def _suits_blocks(signature: Signature) -> bool:
    schema = signature.schema
    if schema.kind != "elementwise" or schema.user_defined or signature.items or signature.nbytes < 4 * BLOCK_BYTES:
        return False
    return schema.kernels[NUMPY].passes >= 3 and all(t.shape == signature.type.shape for t in signature.inputs)


def _by_blocks(kernel: Bound, type_: Type, *operands: np.ndarray) -> np.ndarray:
    """A kernel of several passes is up to three times faster if its temporaries stay in the cache."""
    result, step = np.empty(type_.shape, type_.dtype), BLOCK_BYTES // type_.dtype.itemsize
    flat, *vectors = (x.reshape(-1) for x in (result, *operands))
    for start in range(0, flat.size, step):
        flat[start : start + step] = kernel(*[x[start : start + step] for x in vectors])
    return result


def _is_scalar(type_: Type) -> bool:
    return not type_.ndim and type_.dtype in (float32, float64)


def converter(signature: Signature) -> Callable[[Any], Any] | None:
    """What an input's data must go through, if anything. Beside an array, a number is fastest as an array too."""
    if _is_scalar(signature.type) and not signature.attrs.get("beside_array"):
        return signature.type.dtype.type
    return None if signature.schema is INPUT else partial(np.asarray, dtype=signature.type.dtype)


class Plan:
    """A graph as a list of steps, without the dead ones. Each temporary is freed at its last use."""

    __slots__ = ("arity", "blank", "nodes", "numbers", "outputs", "steps")

    def __init__(self, graph: Graph) -> None:
        nodes = self.nodes = graph.nodes
        self.arity, self.outputs = graph.arity, graph.outputs
        spare = len(nodes)  # a slot to clear when nothing dies; the two after it are for `run`
        self.blank: list[Any] = [None] * (spare + 3)
        used = set(graph.outputs)
        steps: list[Step] = []
        for position in range(spare - 1, graph.arity - 1, -1):
            node = nodes[position]
            signature = node[0]
            if position not in used and not signature.effect:
                continue
            kernel = signature.kernel or bound_kernel(signature)
            size = len(node)
            if type(kernel) is Write or size > 3 or (signature.nbytes >= REUSE_BYTES and type(kernel) is np.ufunc):
                dying = set(node[1:]) - used
                steps.append((_general_step(kernel, signature, node[1:], dying), position, None, None, spare, spare))
                used |= dying
            elif size > 1:
                a, b = node[1], node[-1]
                steps.append(
                    (
                        kernel,
                        position,
                        a,
                        b if size == 3 else None,
                        spare if a in used else a,
                        spare if b in used else b,
                    )
                )
                used.add(a)
                used.add(b)
            elif signature.schema is CONSTANT:
                self.blank[position] = kernel()
            else:
                steps.append((_general_step(kernel, signature, (), ()), position, None, None, spare, spare))
        self.steps = steps[::-1]
        converters = ((p, converter(nodes[p][0])) for p in range(graph.arity) if p in used)
        self.numbers = [(position, convert) for position, convert in converters if convert is not None]

    def run(self, inputs: list[Any], donated: Collection[int] = (), undo: Undo | None = None) -> list[Any]:
        """The outputs, with a Failure for each that could not be computed. It empties `inputs`.

        `donated` has the ids of inputs whose only holders are a dead Value and the log's list of data.
        Writes into those are noted in `undo`, so that an interrupted run can start again.
        """
        slots = self.blank.copy()
        slots[: self.arity] = inputs
        slots[-2:] = donated, undo
        spoiled = Failure in map(type, inputs)
        inputs.clear()
        for position, convert in self.numbers:
            if not spoiled or type(slots[position]) is not Failure:
                slots[position] = convert(slots[position])
        steps = checked(self.steps) if scopes else iter(self.steps)
        if not spoiled:
            try:
                for kernel, result, a, b, dead, also_dead in steps:
                    if b is not None:
                        slots[result] = kernel(slots[a], slots[b])  # type: ignore[index]
                    elif a is not None:
                        slots[result] = kernel(slots[a])
                    else:
                        slots[result] = kernel(slots)
                    slots[dead] = slots[also_dead] = None
            except Exception as error:
                slots[result] = self._failure(result, error)
        self._run_around_failures(steps, slots)
        return list(map(slots.__getitem__, self.outputs))

    def _run_around_failures(self, steps: Iterator[Step], slots: list[Any]) -> None:
        """Go on with whatever does not depend on a failure."""
        for kernel, result, a, _, dead, also_dead in steps:
            operands = self.nodes[result][1:]
            slots[result] = next((slots[p] for p in operands if type(slots[p]) is Failure), None)
            if slots[result] is None:
                try:
                    slots[result] = kernel(slots) if a is None else kernel(*[slots[p] for p in operands])
                except Exception as error:
                    slots[result] = self._failure(result, error)
            slots[dead] = slots[also_dead] = None

    def _failure(self, position: int, error: Exception) -> Failure:
        signature = self.nodes[position][0]
        if signature.graphs:  # the op inside it has already said where
            return Failure(error)
        line = signature.attrs.get("line")
        error.__traceback__ = error.__traceback__ if signature.schema.kernels[NUMPY].host else None
        return Failure(error, f"in {signature.schema.name}" + (f", recorded at {line}" if line else ""))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """`run`, for the body of a loop or branch, which fails as a whole."""
        results = self.run(inputs)
        if Failure in map(type, results):
            raise next(result for result in results if type(result) is Failure).error
        return results


def _general_step(kernel: Any, signature: Signature, operands: Sequence[int], dying: Collection[int]) -> Bound:
    if type(kernel) is Write:
        return partial(_write, kernel, operands, dying)
    reusable = []
    if type(kernel) is np.ufunc:
        reusable = [i for i, p in enumerate(operands) if p in dying and signature.inputs[i] is signature.type]

    def step(slots: list[Any]) -> Any:
        arguments = list(map(slots.__getitem__, operands))
        for position in dying:
            slots[position] = None
        for index in reusable:
            if not memory_holders(arguments, index):
                return kernel(*arguments, out=arguments[index])
        return kernel(*arguments)

    return step


def _write(kernel: Write, operands: Sequence[int], dying: Collection[int], slots: list[Any]) -> np.ndarray:
    arguments = list(map(slots.__getitem__, operands))
    for position in dying:
        slots[position] = None
    holders, place = memory_holders(arguments, 0), kernel.locate(*arguments[2:])
    x = arguments[0]
    if holders == 2 and id(x) in slots[-2]:
        slots[-1].append(partial(x.__setitem__, place, x[place].copy()))
    elif holders:
        x = np.array(x, order="C")
    kernel.write(x, place, arguments[1])
    return x
