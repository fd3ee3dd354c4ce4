"""Optimisers, which update Variables in place from their gradients; schedules for their rates; and clipping."""

from autodiff.optim.adapter import Optax
from autodiff.optim.clipping import clip_by_global_norm, global_norm
from autodiff.optim.optimizer import Optimizer
from autodiff.optim.rules import GROUP_BYTES, SGD, Adam, AdamW
from autodiff.optim.schedules import CosineDecay, ExponentialDecay, LinearDecay

__all__ = [
    "SGD", "Adam", "AdamW", "CosineDecay", "ExponentialDecay", "LinearDecay", "Optax", "Optimizer",
    "clip_by_global_norm", "global_norm",
]  # fmt: skip

for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__  # the name that a pickle gives it
