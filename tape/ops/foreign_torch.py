"""The op that calls a function of PyTorch's. It is the twin of the one in `tape.ops.foreign`."""

from dataclasses import replace

from tape.ops.foreign import FROM_JAX

FROM_TORCH = replace(FROM_JAX, name="FromTorch", kernels={})
