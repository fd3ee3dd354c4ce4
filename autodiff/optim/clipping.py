"""The norm of all of a model's gradients together, and clipping by it."""

from typing import Any

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import is_setting
from autodiff.linalg.norms import vector_norm
from autodiff.parameters import check, widened
from tape import ops
from tape.ir.types import HOST, float64, real_dtype
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor


@cached_composite
def _norm(x: Tensor) -> Tensor:
    return vector_norm(widened(x))


@cached_composite
def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    wide = widened(x)
    return ops.cast(wide * ops.move(ops.cast(factor, real_dtype(wide.dtype)), x.device), x.dtype)


def global_norm(gradients: Any) -> Tensor:
    """The Euclidean norm of all the floats in nested containers. It overflows only if the result does."""
    norms = [_norm(as_tensor(x)) for x in flatten_any(gradients)[0] if not is_setting(x)]
    if len({x.device for x in norms}) > 1:
        norms = [ops.move(x, HOST) for x in norms]
    return vector_norm(ops.stack(norms)) if norms else ops.zeros((), float64)


def clip_by_global_norm(gradients: Any, max_norm: Any) -> Any:
    """The gradients, nested as they were, and scaled together so that their `global_norm` is at most `max_norm`."""
    checked = check(max_norm, lambda max_norm: max_norm >= 0, "max_norm cannot be negative")
    leaves, structure = flatten_any(gradients)
    norm = global_norm(leaves)
    within = norm <= max_norm
    factor = checked(ops.where(within, 1, max_norm / ops.where(within, 1, norm)))
    return structure.unflatten([x if is_setting(x) else _scaled(as_tensor(x), factor) for x in leaves])
