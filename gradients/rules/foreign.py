from typing import Any

from gradients.forward.transpose import DIRECT
from gradients.registry import RULES, Op
from tape.ops.foreign import FROM_JAX
from tape.recorder.tensor import Tensor


def from_jax(op: Op, *grads: Tensor) -> tuple[Any, ...]:
    arrived = [grad if flag else None for grad, flag in zip(grads, op.arrived, strict=True)]
    return tuple(op.attrs["function"].pull(op.inputs, op.needs, arrived))


RULES[FROM_JAX.name] = from_jax
DIRECT[FROM_JAX] = lambda signature, inputs, tangents: signature.attrs["function"].push(inputs, tangents)
