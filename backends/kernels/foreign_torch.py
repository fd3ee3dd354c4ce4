from backends.kernels.foreign import from_jax
from backends.registry import binder
from tape.ops.foreign_torch import FROM_TORCH

binder(FROM_TORCH, halves=True, host=True)(from_jax)
