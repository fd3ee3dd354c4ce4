"""Hands `tape` the few things that it needs from the layers above it. `tape.hooks` says what each is for."""

from autodiff.debug import hints
from autodiff.dispatch import advice
from backends import devices, planner
from tape import hooks
from tape.ops import creation

hooks.executor = planner
hooks.convert = creation.as_operand
hooks.conversion_advice = advice.conversion_advice
hooks.advise = hints.advise
hooks.device_name = devices.device_name
