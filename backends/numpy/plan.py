"""Execution plans: a graph as a list of NumPy calls, with its memory managed, and the interpreter that runs one."""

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
Instruction = tuple[Bound, int, int | None, int | None, int, int]  # kernel, result, two operands, two slots to clear


class Write:
    """A kernel that changes part of its first operand: in place, if nothing else can see that operand.

    `locate` makes a place from the indices, and `write` writes there. Only the first may depend on sizes.
    """

    def __init__(self, locate: Callable[..., Any], write: Callable[[np.ndarray, Any, Any], None]) -> None:
        self.locate, self.write = locate, write

    def in_place(self, x: np.ndarray, values: Any, *indices: Any) -> np.ndarray:
        self.write(x, self.locate(*indices), values)
        return x

    def on_copy(self, x: Any, values: Any, *indices: Any) -> np.ndarray:
        return self.in_place(np.array(x, order="C"), values, *indices)


def bound_kernel(signature: Signature) -> Any:
    """The signature's NumPy kernel: a function of its operands, or a Write."""
    if signature.kernel is None:
        kernel = itemgetter(signature.attrs["index"]) if signature.schema is ITEM else bind(signature, NUMPY)
        signature.kernel = tuned(kernel, signature)
    return signature.kernel


def tuned(kernel: Any, signature: Signature) -> Any:
    """A kernel in the form that is fastest for very small or very large operands. It still takes any size."""
    if type(kernel) is np.ufunc:
        return _OPERATORS.get(kernel, kernel) if all(map(_is_scalar, signature.inputs)) else kernel
    return partial(_by_blocks, kernel, signature.type.dtype) if _suits_blocks(signature) else kernel


def _suits_blocks(signature: Signature) -> bool:
    schema = signature.schema
    if schema.kind != "elementwise" or schema.user_defined or signature.items or signature.nbytes < 4 * BLOCK_BYTES:
        return False
    kernel = schema.kernels[NUMPY]
    return kernel.in_blocks and kernel.passes >= 3 and all(t.shape == signature.type.shape for t in signature.inputs)


def _by_blocks(kernel: Bound, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
    """A kernel of several passes is up to three times faster if its temporaries stay in the cache."""
    result, size = np.empty(operands[0].shape, dtype), BLOCK_BYTES // dtype.itemsize
    flat, *vectors = (x.reshape(-1) for x in (result, *operands))
    for start in range(0, flat.size, size):
        flat[start : start + size] = kernel(*[x[start : start + size] for x in vectors])
    return result


def _is_scalar(type_: Type) -> bool:
    return not type_.ndim and type_.dtype in (float32, float64)


def converter(signature: Signature) -> Callable[[Any], Any] | None:
    """The function that gives an input the form that kernels are fastest on, if it needs one.

    That is a NumPy scalar for a number among scalars, and a 0-d array for a number that meets an array.
    """
    if _is_scalar(signature.type) and not signature.attrs.get("beside_array"):
        return signature.type.dtype.type
    return None if signature.schema is INPUT else partial(np.asarray, dtype=signature.type.dtype)


class Plan:
    """A graph as instructions on numbered slots, one slot for each node. Dead nodes are left out.

    Each temporary is freed at its last use. A large one that nothing else holds is overwritten by the op that uses it.
    An instruction with no operands is a general one, whose function takes all the slots.
    """

    __slots__ = ("arity", "blank", "converters", "instructions", "nodes", "outputs")

    def __init__(self, graph: Graph) -> None:
        nodes = self.nodes = graph.nodes
        self.arity, self.outputs = graph.arity, graph.outputs
        spare = len(nodes)  # a slot to clear when nothing dies; the two after it are for `run`
        self.blank: list[Any] = [None] * (spare + 3)
        used = set(graph.outputs)
        instructions: list[Instruction] = []
        for position in range(spare - 1, graph.arity - 1, -1):
            node: Any = nodes[position]
            signature = node[0]
            if position not in used and not signature.effect:
                continue
            kernel = signature.kernel or bound_kernel(signature)
            size = len(node)
            if type(kernel) is Write or size > 3 or (signature.nbytes >= REUSE_BYTES and type(kernel) is np.ufunc):
                dying = set(node[1:]) - used
                instructions.append(
                    (_general_instruction(kernel, signature, node[1:], dying), position, None, None, spare, spare)
                )
                used |= dying
            elif size > 1:
                a, b = node[1], node[-1]
                instructions.append(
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
                instructions.append(
                    (_general_instruction(kernel, signature, (), ()), position, None, None, spare, spare)
                )
        self.instructions = instructions[::-1]
        candidates = ((p, converter(nodes[p][0])) for p in range(graph.arity) if p in used)
        self.converters = [(position, convert) for position, convert in candidates if convert is not None]

    def run(self, inputs: list[Any], donated: Collection[int] = (), undo: Undo | None = None) -> list[Any]:
        """The outputs, with a Failure for each that could not be computed. It empties `inputs`.

        `donated` has the ids of inputs whose only holders are a dead Value and the log's list of data.
        Writes into those are noted in `undo`, so that an interrupted run can start again.
        """
        slots = self.blank.copy()
        slots[: self.arity] = inputs
        slots[-2:] = donated, undo
        has_failure = Failure in map(type, inputs)
        inputs.clear()
        for position, convert in self.converters:
            if not has_failure or type(slots[position]) is not Failure:
                slots[position] = convert(slots[position])
        instructions = checked(self.instructions) if scopes else iter(self.instructions)
        if not has_failure:
            try:
                for kernel, result, a, b, dead, also_dead in instructions:
                    if b is not None:
                        slots[result] = kernel(slots[a], slots[b])  # type: ignore[index]
                    elif a is not None:
                        slots[result] = kernel(slots[a])
                    else:
                        slots[result] = kernel(slots)
                    slots[dead] = slots[also_dead] = None
            except Exception as error:
                slots[result] = self._failure(result, error)
        self._run_around_failures(instructions, slots)
        return list(map(slots.__getitem__, self.outputs))

    def _run_around_failures(self, instructions: Iterator[Instruction], slots: list[Any]) -> None:
        """Go on with whatever does not depend on a failure."""
        for kernel, result, a, _, dead, also_dead in instructions:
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


def _general_instruction(kernel: Any, signature: Signature, operands: Sequence[int], dying: Collection[int]) -> Bound:
    if type(kernel) is Write:
        return partial(_write, kernel, operands, dying)
    reusable = []
    if type(kernel) is np.ufunc:
        reusable = [i for i, p in enumerate(operands) if p in dying and signature.inputs[i] is signature.type]

    def instruction(slots: list[Any]) -> Any:
        arguments = list(map(slots.__getitem__, operands))
        for position in dying:
            slots[position] = None
        for index in reusable:
            if not memory_holders(arguments, index):
                return kernel(*arguments, out=arguments[index])
        return kernel(*arguments)

    return instruction


def _write(kernel: Write, operands: Sequence[int], dying: Collection[int], slots: list[Any]) -> np.ndarray:
    arguments = list(map(slots.__getitem__, operands))
    for position in dying:
        slots[position] = None
    holders, place = memory_holders(arguments, 0), kernel.locate(*arguments[2:])
    x = arguments[0]
    if holders == 2 and id(x) in slots[-2]:  # a donated input, held by its dead Value and the log's list of data
        slots[-1].append(partial(x.__setitem__, place, x[place].copy()))
    elif holders:
        x = np.array(x, order="C")
    kernel.write(x, place, arguments[1])
    return x
