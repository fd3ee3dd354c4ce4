"""The op that hands values to Python code while a recorded graph runs."""

from tape.ir.schema import Schema

# `function` takes the inputs as NumPy arrays, and returns an array like the first. It has no gradient rule.
CALLBACK = Schema(
    "Callback", lambda x, *others, function: x.with_shape(x.shape), effect=True, listed=False, portable=False
)
