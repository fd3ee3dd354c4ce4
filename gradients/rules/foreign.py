from collections.abc import Sequence
from typing import Any

from gradients.masks import Masked
from gradients.registry import RULES, Op, register_jvp
from tape.ir.schema import Signature
from tape.ops.foreign import FROM_JAX, FROM_TORCH
from tape.recorder.tensor import Tensor


def foreign(op: Op, *grads: Tensor) -> tuple[Any, ...]:
    arrived = [grad if flag else None for grad, flag in zip(grads, op.arrived, strict=True)]
    return tuple(op.attrs["function"].vjp(op.inputs, op.needs, arrived))


RULES[FROM_JAX.name] = RULES[FROM_TORCH.name] = foreign  # `register_gradient` takes only the ops that users can name


@register_jvp(FROM_JAX)
@register_jvp(FROM_TORCH)
def foreign_jvp(signature: Signature, inputs: Sequence[Tensor], tangents: Sequence[Masked | None]) -> list[Any]:
    results = signature.attrs["function"].jvp(inputs, [None if t is None else t.value for t in tangents])
    return [None if t is None else Masked(t) for t in results]
