"""Checking gradients against slopes measured from a function's values, and formulas for their stability."""

from autodiff.testing.checks import check_gradient, check_op
from autodiff.testing.report import GradientMismatch, Inconclusive, Report, Unstable
from autodiff.testing.stability import check_stability
from autodiff.testing.strategies import tensors

__all__ = [
    "GradientMismatch",
    "Inconclusive",
    "Report",
    "Unstable",
    "check_gradient",
    "check_op",
    "check_stability",
    "tensors",
]
