from functools import partial
from typing import Any

import numpy as np
import scipy.fft

from backends.kernels.linalg import empty
from backends.registry import Array, Bound, binder
from tape.ir.schema import Signature
from tape.ops.fft import FFT, IRFFT, RFFT

XLA_AXES = 3  # the most that XLA transforms at once


@binder(FFT, RFFT, IRFFT, passes=8, library=True)
def transform(xp: Any, signature: Signature) -> Bound:
    if signature.type.size == 0:
        return empty(xp, signature)
    attrs, library = signature.attrs, scipy.fft if xp is np else xp.fft  # SciPy's is vectorised, and NumPy's is not
    axes, inverse = attrs["axes"], attrs.get("inverse", signature.schema is IRFFT)
    shape = (signature.type if inverse else signature.inputs[0]).shape
    width = len(axes) if xp is np else XLA_AXES
    steps: list[Bound] = []
    for end in range(len(axes), 0, -width):
        group = axes[max(end - width, 0) : end]
        name = "i" * inverse + "r" * (signature.schema is not FFT and not steps) + "fft"
        if len(group) == 1:
            steps.append(partial(getattr(library, name), n=shape[group[0]], axis=group[0], norm=attrs["norm"]))
        else:
            sizes = [shape[axis] for axis in group]
            steps.append(partial(getattr(library, name + "n"), s=sizes, axes=group, norm=attrs["norm"]))

    def in_turn(x: Array) -> Array:
        for step in reversed(steps) if inverse else steps:
            x = step(x)
        return x

    return in_turn
