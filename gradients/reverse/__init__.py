"""Reverse mode: tapes, activity analysis and the backward pass."""
