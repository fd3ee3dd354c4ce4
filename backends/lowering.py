"""Lowering a graph to JAX operations, with the barriers that keep XLA's compile time linear."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from backends.binding import NUMPY, XLA, Array, bind, conformed, fence, lowering
from backends.numpy import QUIET
from tape.graph import Graph
from tape.ops.indexing import SLICE, SLICE_UPDATE
from tape.schema import ITEM, Signature

# XLA's fusion copies cheap producers into each consumer, which is exponential on an unrolled loop:
# a pendulum's gradient ran in 0.5 ms at 85 steps and 5 s at 100. Barriers bound what one fusion can span.
BARRIER_INTERVAL = 64
SAFE_NODES, SAFE_BYTES = 200, 1 << 15  # a graph this short needs none, if copying its ops is cheap


@contextmanager
def pinned_settings() -> Iterator[None]:
    """Keep float64, and keep the user's JAX settings out of our programs, without changing them globally."""
    precision = jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(precision),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def lower(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The graph's outputs, as JAX operations on the arguments."""
    nodes = graph.nodes
    last_use = {operand: position for position, node in enumerate(nodes) for operand in node[1:]}
    last_use.update(dict.fromkeys(graph.outputs, len(nodes)))
    results = list(arguments)
    recent: list[int] = []  # what was made since the last barrier
    span, interval = 0, math.inf if _is_short(graph) else BARRIER_INTERVAL
    constant: set[int] = set()  # XLA should see through these
    for position in range(graph.arity, len(nodes)):
        signature, *operands = nodes[position]
        results.append(_lower_op(signature, [results[operand] for operand in operands]))
        if not operands or (signature.schema.kind == "movement" and constant.issuperset(operands)):
            constant.add(position)
        elif signature.items is None:
            recent.append(position)
            # Each slice of a stencil gets its own copy of what made the array, so these count for more.
            span += 4 if signature.schema in (SLICE, SLICE_UPDATE) and 1 << 16 <= signature.nbytes < math.inf else 1
        if span >= interval:
            live = [p for p in recent if last_use.get(p, 0) > position]
            for p, fenced in zip(live, fence([results[p] for p in live]), strict=True):
                results[p] = fenced
            recent, span = [], 0
    return [results[position] for position in graph.outputs]


def _is_short(graph: Graph) -> bool:
    ops = [node[0] for node in graph.body]
    return len(ops) <= SAFE_NODES and all(op.nbytes <= SAFE_BYTES for op in ops if op.schema.kind == "elementwise")


def _lower_op(signature: Signature, operands: list[Array]) -> Any:
    if signature.schema is ITEM:
        return operands[0][signature.attrs["index"]]
    if signature.schema.kernels[XLA].host:
        return _call_back(signature, operands)
    return conformed(bind(signature, XLA)(*operands), signature)


def with_flag(function: Callable[..., Any], ok: Array, *arguments: Any) -> tuple[Array, Any]:
    """Lower a function, starting from the flag `ok`: the flag after its checks, and its result."""
    outer, lowering.ok = lowering.ok, ok
    try:
        result = function(*arguments)
        return lowering.ok, result
    finally:
        lowering.ok = outer


def _call_back(signature: Signature, operands: list[Array]) -> Any:
    """Have the program call a NumPy kernel. The flag goes through each call, which keeps them in order.

    Arrays cross as bytes: the call comes on one of XLA's threads, where JAX would narrow float64.
    """
    function = bind(signature, NUMPY)

    def on_host(ok: Any, *buffers: Any) -> tuple[np.ndarray, ...]:
        arrays = [np.asarray(b).view(t.dtype).reshape(t.shape) for b, t in zip(buffers, signature.inputs, strict=True)]
        try:
            result = QUIET.copy().run(function, *arrays) if np.asarray(ok) else None
        except Exception:  # the planner runs the program again on NumPy, which raises it properly
            result = None
        if result is None:
            return np.array(False), *[np.zeros(t.nbytes, np.uint8) for t in signature.outputs]
        results = [result] if signature.items is None else result
        return np.array(True), *[np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in results]

    shapes = [jax.ShapeDtypeStruct((), bool), *[jax.ShapeDtypeStruct((t.nbytes,), np.uint8) for t in signature.outputs]]
    ok = jnp.array(True) if lowering.ok is None else lowering.ok
    lowering.ok, *buffers = jax.pure_callback(on_host, shapes, ok, *[jnp.ravel(x).view(np.uint8) for x in operands])
    results = tuple(b.view(t.dtype).reshape(t.shape) for b, t in zip(buffers, signature.outputs, strict=True))
    return results[0] if signature.items is None else results
