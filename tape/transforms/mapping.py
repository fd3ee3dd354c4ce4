"""Mapping a function over the first axis of its arguments, by batching its graph."""

from collections.abc import Callable, Sequence

from tape import ops
from tape.errors import TraceError
from tape.ir.graph import Graph
from tape.ops.control import scan
from tape.recorder.log import thread
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace
from tape.transforms.batching import batch
from tape.variable import Counter


def map_flat(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    chunk_size: int | None,
    name: str,
    stacked: Callable[[], Sequence[bool]] | None = None,
) -> Sequence[Tensor]:
    """The function's results for every example, stacked. `stacked()` may flag some as the same for all."""
    size = arguments[0].shape[0]
    if thread.log.interceptors and thread.log.is_inspected() and size:
        columns = list(zip(*map(function, *arguments), strict=True))
        flags = [True] * len(columns) if stacked is None else list(stacked())
        return [ops.stack(column) if flag else ops.copy(column[0]) for column, flag in zip(columns, flags, strict=True)]
    traced = trace(function, [x.type.with_shape(x.shape[1:]) for x in arguments], name, True)
    graph, captured, assigned, _ = traced
    count = len(graph.outputs) - len(assigned)
    wanted = [True] * count if stacked is None else list(stacked())
    forks = {id(x): x.fork(size) for x in assigned if isinstance(x, Counter)}
    updated = [store for x, store in zip(assigned, traced.stores, strict=True) if id(x) not in forks]
    if forks:
        graph = graph.pruned(
            outputs=[*range(count), *[count + i for i, x in enumerate(assigned) if id(x) not in forks]]
        )
    inputs = [*arguments, *[forks.get(id(x), x) for x in captured]]
    flags = [True] * len(arguments) + [id(x) in forks for x in captured]
    force = wanted + [False] * len(updated)

    chunked = chunk_size is not None and chunk_size < size
    whole, batched = batch(graph, flags, size if not chunked else chunk_size, force)  # type: ignore[arg-type]
    if list(batched[:count]) != wanted:
        raise ValueError("out_axes is None for a result that differs between examples")
    if any(batched[count:]):
        raise TraceError(
            f"a tensor from outside {name} was updated with a value that differs between examples. "
            "Return the value, and update the tensor outside."
        )
    results = _in_chunks(graph, inputs, flags, force, chunk_size) if chunked else call(whole, inputs)  # type: ignore[arg-type]
    for store, value in zip(updated, results[count:], strict=True):
        store(value)
    return results[:count]


def _in_chunks(graph: Graph, inputs: list[Tensor], flags: list[bool], force: list[bool], length: int) -> list[Tensor]:
    """Whole chunks run in a loop, so that only one is in memory at a time, and then the examples left over."""
    order = sorted(range(len(inputs)), key=lambda index: not flags[index])
    sliced, fixed = [inputs[i] for i in order if flags[i]], [inputs[i] for i in order if not flags[i]]
    graph, flags = graph.pruned(order), sorted(flags, reverse=True)
    chunks, left = divmod(sliced[0].shape[0], length)
    heads = [ops.reshaped(ops.slice_along(x, 0, 0, chunks * length), (chunks, length, *x.shape[1:])) for x in sliced]
    stacks = scan(batch(graph, flags, length, force)[0], [], heads, fixed, chunks)
    results = [
        ops.reshaped(x, (chunks * length, *x.shape[2:])) if f else x[0] for x, f in zip(stacks, force, strict=True)
    ]
    if not left:
        return results
    rest = call(
        batch(graph, flags, left, force)[0], [*[ops.slice_along(x, 0, chunks * length, left) for x in sliced], *fixed]
    )
    return [ops.concat([x, y]) if flag else x for x, y, flag in zip(results, rest, force, strict=True)]
