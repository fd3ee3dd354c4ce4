"""Having XLA compile a function for a CPU into one native routine, as it does by itself with the tiniest loops.

Otherwise it schedules each fusion apart, on a pool of threads, and a scalar simulation takes ten times as long.
The emitter of such routines knows fewer ops, and aborts at a barrier or at a parameter that nothing uses.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from backends.registry import XLA, Array, lowering
from tape.ir.graph import Graph
from tape.ir.schema import Signature

SMALL_BYTES = 1 << 15
_LOOPS = {"Scan", "While"}
_MOVEMENT = {"BroadcastTo", "Concat", "Gather", "Reshape", "Slice", "SliceUpdate", "Stack", "Transpose"}


def suits_routine(graph: Graph) -> bool:
    """Whether a graph has a loop, and computes only on small arrays, with ops that a routine can hold."""
    ops = set(graph.signatures())
    has_loop, has_inputs = any(op.schema.name in _LOOPS for op in ops), bool(graph.used_inputs())
    return has_loop and has_inputs and all(map(_suits, ops)) and all(type_.size for type_ in graph.input_types)


def _suits(op: Signature) -> bool:
    schema, types = op.schema, (*op.inputs, *op.outputs)
    if schema.user_defined or any(type_.size == 0 for type_ in types):
        return False
    if schema.name in _LOOPS | _MOVEMENT | {"Const", "Item"}:
        return True
    computes = schema.kind in ("elementwise", "reduction") or schema.name == "MatMul"
    return computes and not schema.kernels[XLA].host and all(type_.nbytes <= SMALL_BYTES for type_ in types)


def as_routine(function: Callable[..., Sequence[Array]], *arguments: Array) -> list[Array]:
    """A call of a function whose first result is new, and which surely uses every argument."""
    fences = lowering.fences
    first, *others = jax.jit(function)(*arguments)
    if lowering.fences == fences:
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    return [first, *others]


def witnessed(function: Callable[..., Sequence[Array]], *arguments: Array) -> list[Array]:
    """The function's results, after one that depends on every argument, whatever XLA makes of the function."""
    return [jnp.stack([x.ravel()[0] != 0 for x in arguments]), *function(*arguments)]
