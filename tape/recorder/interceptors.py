"""Interceptors, which see each op as it is recorded, and may record others in its place.

They switch off the recorder's fast paths. A listener sees ops later and in bulk, and costs nothing per op.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tape.ir.schema import Signature
from tape.recorder.value import Handle

# (signature, inputs, a function that records them as usual) to the result.
Interceptor = Callable[[Signature, Sequence[Handle], Callable[..., Any]], Any]


class Inspector:
    """The base of an interceptor that looks at the ops' values, as `detect_nans` does."""

    def result(self, x: Handle) -> None:
        """Told of a tensor that is about to reach the user, by a read or as a gradient."""
        raise NotImplementedError


class Substituter:
    """The base of an interceptor that replaces tensors, and so must replace them in reads too."""

    def reading(self, x: Handle) -> Handle:
        """The tensor to read in place of `x`."""
        raise NotImplementedError
