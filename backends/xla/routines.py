"""Having XLA compile a function for a CPU into one native routine, as it does by itself with the tiniest loops.

Otherwise it schedules each fusion apart, on a pool of threads, and a scalar simulation takes ten times as long.
The emitter of such routines knows fewer ops, and aborts at a barrier or at a parameter that nothing uses.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from backends.passes.stacks import STACK
from backends.registry import XLA, Array, lowering
from tape.ir.graph import Graph
from tape.ir.schema import ITEM, Signature
from tape.ops.control import SCAN, WHILE
from tape.ops.indexing import GATHER, SLICE, SLICE_UPDATE
from tape.ops.masks import REQUIRE_FINITE
from tape.ops.products import MATMUL
from tape.ops.shapes import BROADCAST, CONCAT, RESHAPE, TRANSPOSE
from tape.recorder.tracing import CONSTANT

SMALL_BYTES = 1 << 15
_LOOPS = {SCAN, WHILE}
# The ops that a routine can hold at any size.
_STRUCTURAL = _LOOPS | {BROADCAST, CONCAT, CONSTANT, GATHER, ITEM, RESHAPE, SLICE, SLICE_UPDATE, STACK, TRANSPOSE}
_STRUCTURAL |= {REQUIRE_FINITE}


def suits_routine(graph: Graph) -> bool:
    """Whether a graph has a loop, and computes only on small arrays, with ops that a routine can hold."""
    ops = set(graph.signatures())
    has_loop, has_inputs = any(op.schema in _LOOPS for op in ops), bool(graph.used_inputs())
    return has_loop and has_inputs and all(map(_suits, ops)) and all(type_.size for type_ in graph.input_types)


def _suits(op: Signature) -> bool:
    schema, types = op.schema, (*op.inputs, *op.outputs)
    if schema.user_defined or any(type_.size == 0 for type_ in types):
        return False
    if schema in _STRUCTURAL:
        return True
    computes = schema.kind in ("elementwise", "reduction") or schema is MATMUL
    return computes and not schema.kernels[XLA].host and all(type_.nbytes <= SMALL_BYTES for type_ in types)


def as_routine(function: Callable[..., Sequence[Array]], *arguments: Array) -> list[Array]:
    """The function's results, computed by one routine, after a dummy result for the caller to drop.

    The dummy depends on every argument, so that no parameter is unused whatever XLA makes of the function.
    """

    def with_dummy(*arguments: Array) -> list[Array]:
        return [jnp.stack([x.ravel()[0] != 0 for x in arguments]), *function(*arguments)]

    barriers = lowering.barriers
    dummy, *results = jax.jit(with_dummy)(*arguments)
    if lowering.barriers == barriers:
        dummy = set_xla_metadata(dummy, xla_cpu_small_call="true", inlineable="false")
    return [dummy, *results]
