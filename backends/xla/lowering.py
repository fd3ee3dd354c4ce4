"""Lowering a graph to JAX operations, with the barriers that keep XLA's compile time linear."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from backends.devices import jax_device
from backends.numpy.plan import QUIET
from backends.passes.merge_axes import with_merged_axes
from backends.passes.pooling import with_direct_pooling
from backends.passes.stencils import with_shifted_reads
from backends.registry import NUMPY, XLA, Array, barrier, bind, calls_back, conformed, lowering
from tape.ir.graph import Graph
from tape.ir.schema import ITEM, Signature
from tape.ir.types import HOST, Type, float32, float64
from tape.ops.indexing import SLICE, SLICE_UPDATE

# XLA's fusion copies cheap producers into each consumer, which is exponential on an unrolled loop:
# a pendulum's gradient ran in 0.5 ms at 85 steps and 5 s at 100. Barriers bound what one fusion can span.
BARRIER_INTERVAL = 64
SAFE_NODES, SAFE_BYTES = 200, 1 << 15  # a graph this short needs none, if copying its ops is cheap
STENCIL_BYTES = 1 << 15  # a smaller slice is cheap to compute again
COPY_BYTES = 1 << 14  # copying this much takes about as long as a barrier costs


class UntraceableKernel(TypeError):
    """JAX cannot trace a user's kernel. That is no fault of the compiler's, and NumPy can still run it."""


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
    """The graph's outputs, as JAX operations on the arguments.

    Barriers go around the small reads of an array that is updated, after what a stencil reads, and every so often
    around all live values.
    """
    if lowering.platform == "cpu":
        graph = with_shifted_reads(with_merged_axes(with_direct_pooling(graph)))
    nodes = graph.nodes
    last_use = {operand: position for position, node in enumerate(nodes) for operand in node[1:]}
    last_use.update(dict.fromkeys(graph.outputs, len(nodes)))
    results = list(arguments)
    recent: list[int] = []  # what was made since the last barrier
    distance, interval = 0, math.inf if _is_short(graph) else BARRIER_INTERVAL
    constant: set[int] = set()  # XLA should see through these
    stencilled = _stencilled(graph) if lowering.platform == "cpu" else ()
    updated = {node[1] for node in graph.body if _writes_little(node[0])}
    for position in range(graph.arity, len(nodes)):
        signature, *operands = nodes[position]
        results.append(_lower_op(signature, [results[operand] for operand in operands]))
        if signature.schema.reads_part and operands[0] in updated:
            # Fused into a later op, the read would keep the old array alive, and each write would copy all of it.
            results[operands[0]], results[position] = barrier((results[operands[0]], results[position]))
        if position in stencilled:
            results[position] = barrier(results[position])
        if not operands or (signature.schema.kind == "movement" and constant.issuperset(operands)):
            constant.add(position)
        elif signature.items is None:
            recent.append(position)
            # Each slice of a stencil gets its own copy of what made the array, so these count for more.
            distance += 4 if signature.schema in (SLICE, SLICE_UPDATE) and 1 << 16 <= signature.nbytes < math.inf else 1
        if distance >= interval:
            live = [p for p in recent if last_use.get(p, 0) > position]
            for p, separated in zip(live, barrier([results[p] for p in live]), strict=True):
                results[p] = separated
            recent, distance = [], 0
    return [results[position] for position in graph.outputs]


def _stencilled(graph: Graph) -> set[int]:
    """The large arrays that are read through overlapping slices. Fused, each slice would compute its own copy."""
    read: Counter[int] = Counter()
    for op, *operands in graph.body:
        if op.schema is SLICE and op.nbytes >= STENCIL_BYTES:
            read[operands[0]] += op.nbytes
    return {p for p, size in read.items() if size > graph.nodes[p][0].nbytes}


def _writes_little(op: Signature) -> bool:
    """Whether an op writes a small part of an array that is slow to copy."""
    sizes = [type_.nbytes for type_ in op.inputs[:2]]
    return op.schema.writes and all(type(size) is int for size in sizes) and sizes[0] > max(COPY_BYTES, 8 * sizes[1])


def _is_short(graph: Graph) -> bool:
    ops = [node[0] for node in graph.body]
    return len(ops) <= SAFE_NODES and all(op.nbytes <= SAFE_BYTES for op in ops if op.schema.kind == "elementwise")


def _lower_op(signature: Signature, operands: list[Array]) -> Any:
    if signature.schema is ITEM:
        return operands[0][signature.attrs["index"]]
    if calls_back(signature):
        return _call_back(signature, operands)
    try:
        return conformed(bind(signature, XLA)(*operands), signature)
    except TypeError as error:
        if signature.schema.user_defined:
            raise UntraceableKernel(*error.args) from error.__cause__
        raise


def with_flag(function: Callable[..., Any], ok: Array, *arguments: Any) -> tuple[Array, Any]:
    """Lower a function with `ok` as the error flag. Returns the flag after the function's checks, and its result."""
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
    function, in_pairs = bind(signature, NUMPY), lowering.platform == "tpu"
    if lowering.platform is not None:
        jax_device(HOST)  # JAX hands the arrays over on its CPU device, so this raises now if there is none

    def encoded(xp: Any, x: Array) -> Array:
        if in_pairs and x.dtype == float64:  # a TPU cannot give the bits of a float64, but can those of two float32
            high = x.astype(float32)
            x = xp.stack([high, xp.where(xp.isfinite(high), x - high, 0).astype(float32)])
        return xp.ravel(x).view(np.uint8)

    def decoded(buffer: Array, type_: Type) -> Array:
        if in_pairs and type_.dtype == float64:
            high, low = buffer.view(float32).astype(float64).reshape(2, *type_.shape)
            return high + low
        return buffer.view(type_.dtype).reshape(type_.shape)

    def on_host(ok: Any, *buffers: Any) -> tuple[np.ndarray, ...]:
        arrays = [np.asarray(decoded(np.asarray(b), t)) for b, t in zip(buffers, signature.inputs, strict=True)]
        try:
            result = QUIET.copy().run(function, *arrays) if np.asarray(ok) else None
        except Exception:  # the planner runs the program again on NumPy, which raises it properly
            result = None
        if result is None:
            return np.array(False), *[np.zeros(t.nbytes, np.uint8) for t in signature.outputs]
        results = [result] if signature.items is None else result
        return np.array(True), *[QUIET.copy().run(encoded, np, np.asarray(x)) for x in results]

    shapes = [jax.ShapeDtypeStruct((), bool), *[jax.ShapeDtypeStruct((t.nbytes,), np.uint8) for t in signature.outputs]]
    ok = jnp.array(True) if lowering.ok is None else lowering.ok
    lowering.ok, *buffers = jax.pure_callback(on_host, shapes, ok, *[encoded(jnp, x) for x in operands])
    results = tuple(map(decoded, buffers, signature.outputs))
    return results[0] if signature.items is None else results
