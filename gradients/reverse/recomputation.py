"""Running a loop of unknown length backwards in fixed memory, by binomial checkpointing (Griewank, 1992).

A stack holds the carries of a few steps. The others are computed again from the nearest one before them. With `s`
places on the stack, `comb(s + r, r)` steps can be reversed by running each at most `r` more times: with a hundred
places, a million steps take four more runs. The schedule is itself a loop of ordinary ops, so it can be compiled,
batched and differentiated.
"""

from collections.abc import Callable, Sequence

from tape import ops
from tape.ir.graph import Graph
from tape.ir.types import float32, int64, type_of
from tape.ops.control import WHILE, cond
from tape.ops.indexing import INDEX
from tape.recorder.record import apply
from tape.recorder.replay import REPLAY
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

STACK_BYTES = 8 << 20  # XLA clears the whole stack at each call, however few steps are taken
MIN_PLACES, MAX_PLACES = 12, 1024
MAX_RUNS = 32

Step = Callable[..., Sequence[Tensor]]


def _traced(function: Step, arguments: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
    traced = trace(function, [x.type for x in arguments]).with_literals()
    return traced.graph, traced.captured


def _loop(keep_going: Callable[..., Tensor], step: Step, state: Sequence[Tensor]) -> Sequence[Tensor]:
    graph, captured = _traced(lambda *state: [*step(*state), keep_going(*state)], state)
    body, test = graph.pruned(outputs=range(len(state))), graph.pruned(outputs=[len(state)])
    return apply(WHILE, *state, *captured, keep_going=test, body=body)


def _row(stack: Tensor, place: Tensor) -> Tensor:
    """A copy. On NumPy, a view would keep the next write from going in place."""
    return ops.reshaped(ops.gather(stack, [ops.reshaped(place, (1,))]), stack.shape[1:])


def _with_row(stack: Tensor, place: Tensor, row: Tensor) -> Tensor:
    return ops.slice_update(stack, row, (INDEX, *[(0, size, 1) for size in row.shape]), [place])


def _stride(length: Tensor, free: Tensor) -> Tensor:
    """How far to go from the first of `length` steps before storing one, with `free` places left."""
    runs, places = ops.cast(ops.iota(MAX_RUNS) + 1, float32), ops.cast(free, float32)
    too_few = ops.cumprod(1 + places / runs, 0) < ops.cast(length, float32)
    needed = 1 + ops.sum(too_few)
    return ops.minimum(-(-length * needed // (free + needed)), length - 1)


def reversed_loop(
    keep_going: Graph, body: Graph, inputs: Sequence[Tensor], backward: Step, state: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`state = backward(state, inputs of the step)` for each step of a While, from the last to the first."""
    count = len(body.outputs)
    first, fixed = inputs[:count], inputs[count:]
    zero = ops.filled(0, type_of((), int64, first[0].device))
    size = sum(x.type.nbytes for x in first)
    places = min(max(STACK_BYTES // max(size, 1), MIN_PLACES), MAX_PLACES) if type(size) is int else MIN_PLACES

    def counted(steps: Tensor, *carries: Tensor) -> list[Tensor]:
        return [steps + 1, *body.emit(REPLAY, [*carries, *fixed])]

    def undo(*arguments: Tensor) -> Sequence[Tensor]:
        return backward(arguments[count:], [*arguments[:count], *fixed])

    def schedule(left: Tensor, top: Tensor, steps: Tensor, *rest: Tensor) -> list[Tensor]:
        """Go on from the top of the stack. Undo the step that is reached if it is the last left, or else push it."""
        stacks, state = rest[:count], rest[count:]
        start = _row(steps, top)
        stride = _stride(left - start, places - 1 - top)
        reached, *carries = _loop(
            lambda step, *_: step < start + stride, counted, [start, *[_row(x, top) for x in stacks]]
        )
        is_last, arguments = reached == left - 1, [*carries, *state]
        state = cond(is_last, [_traced(undo, arguments), _traced(lambda *all_: all_[count:], arguments)], arguments)
        stored = [_with_row(x, top + 1, row) for x, row in zip((steps, *stacks), (reached, *carries), strict=True)]
        return [left - is_last, ops.where(is_last, top - (stride == 0), top + 1), *stored, *state]

    # The count is a whole number, so no tape need follow the loop that finds it.
    frozen = list(map(ops.stop_gradient, first))
    total = _loop(lambda _, *carries: keep_going.emit(REPLAY, [*carries, *fixed])[0], counted, [zero, *frozen])[0]
    stacks = [_with_row(ops.filled(0, x.type.with_shape((places + 1, *x.shape))), zero, x) for x in (zero, *first)]
    return _loop(lambda left, *_: left > 0, schedule, [total, zero, *stacks, *state])[3 + count :]
