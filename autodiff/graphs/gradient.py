"""The backward pass of a graph, as a graph."""

from collections.abc import Sequence

from autodiff.containers.structure import flatten_any
from autodiff.graphs.contents import Contents
from autodiff.graphs.formulas import renewed, sizes_of
from autodiff.graphs.listing import constant_name, distinct_names
from autodiff.graphs.rewriting import specialised, tidied
from gradients.reverse.tape import pull_back
from tape import ops
from tape.ir.graph import Builder, Graph, needed
from tape.ir.schema import ITEM
from tape.ir.symbolic_sizes import unknown_sizes
from tape.ir.types import type_of
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import Traced, replay, trace


def gradient(contents: Contents, sources: int | None = None) -> Contents:
    """From the inputs and the results' gradients to the inputs' gradients.

    With `sources`, as a picture of a tape wants, to the results and then the gradients of that many inputs.
    """
    twins = renewed(contents.symbols)  # rules may assume more of them
    count, results = contents.arguments.num_leaves, contents.result.num_leaves
    forward = specialised(contents.graph, sizes_of(twins)).without_effects().pruned(None, range(results))
    backward, captured, _, _ = _traced_backward(forward, count, count if sources is None else sources)

    # With the forward pass written first and equal nodes stored once, the rest is the backward pass.
    builder = Builder(backward.nodes[: backward.arity])
    values = forward.emit(builder, [*range(count), *range(count + results, forward.arity + results)])
    boundary = len(builder.nodes)
    gradients = tidied(backward).emit(builder, range(backward.arity))
    outputs = gradients if sources is None else values + gradients
    earlier = needed(builder.nodes, outputs).intersection(range(backward.arity, boundary))

    arguments, result = contents.arguments.unflatten(range(count)), contents.result.unflatten(range(results))
    extra = tuple(result) if isinstance(result, tuple | list) else (result,)
    names = ["grad"] if results == 1 else [f"grad{index}" for index in range(results)]
    return Contents(
        builder.graph(outputs).pruned(),
        flatten_any((*arguments, *extra))[1],
        contents.arguments if sources is None else flatten_any(tuple(outputs))[1],
        distinct_names([*contents.names[:count], *names, *contents.names[count:], *map(constant_name, captured)]),
        constants=[*contents.constants, *captured],
        symbols=list(twins.values()),
        first_backward=sum(builder.nodes[position][0].schema is not ITEM for position in earlier),
        trusted=contents.trusted,
    )


def _traced_backward(forward: Graph, count: int, wanted: int) -> Traced:
    """The gradients of the first `wanted` inputs. The results' gradients come after the first `count`."""
    needs = [index < wanted and type_.inexact for index, type_ in enumerate(forward.input_types)]
    end = count + len(forward.outputs)

    def backward(*given: Tensor) -> Sequence[Tensor]:
        inputs, cotangents = [*given[:count], *given[end:]], [x if x.type.inexact else None for x in given[count:end]]
        pulled = pull_back(replay(forward), inputs, needs, cotangents)
        return [ops.zeros_like(x) if grad is None else grad for x, grad in zip(inputs[:wanted], pulled, strict=False)]

    gradients = [type_of(t.shape, t.dtype, t.device) for t in forward.output_types]
    types = [*forward.input_types[:count], *gradients, *forward.input_types[count:]]
    with unknown_sizes():
        return trace(backward, types, "ad.trace").with_literals()
