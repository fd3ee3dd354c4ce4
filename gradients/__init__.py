"""Differentiation: the registry of gradient functions, and the reverse and forward modes built on it."""

from gradients import rules as rules
from gradients.registry import declare_built_in

declare_built_in()
