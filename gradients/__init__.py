"""Differentiation: the registry of gradient functions, and the reverse and forward modes built on it."""

from gradients import forward_loops as forward_loops
from gradients import rules as rules
from gradients.registry import declare_built_in

declare_built_in()
