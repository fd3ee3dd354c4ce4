from typing import Any

from backends.registry import Bound, binder
from tape.ir.schema import Signature
from tape.ops.foreign import FROM_JAX, FROM_TORCH


@binder(FROM_JAX, halves=True, passes=20)  # on NumPy it is a call of XLA
@binder(FROM_TORCH, halves=True, host=True)
def foreign(xp: Any, signature: Signature) -> Bound:
    return signature.attrs["function"].kernel(xp)
