from gradients.registry import RULES, register_jvp
from gradients.rules.foreign import from_jax, from_jax_jvp
from tape.ops.foreign_torch import FROM_TORCH

RULES[FROM_TORCH.name] = from_jax
register_jvp(FROM_TORCH)(from_jax_jvp)
