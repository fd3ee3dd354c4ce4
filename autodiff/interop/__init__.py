"""Differentiable calls between this library and JAX or PyTorch."""

from autodiff.interop.jax_callers import to_jax
from autodiff.interop.jax_functions import from_jax
from autodiff.interop.torch_callers import to_torch
from autodiff.interop.torch_functions import from_torch

__all__ = ["from_jax", "from_torch", "to_jax", "to_torch"]
