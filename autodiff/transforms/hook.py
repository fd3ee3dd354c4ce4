"""`hook`: looking at a gradient, or changing it, on its way back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.containers.structure import Structure
from autodiff.containers.trees import flatten, flatten_like
from autodiff.runtime.execution import execution
from gradients.concrete_trace import trace_concrete
from gradients.custom_rule import PythonVjp, is_watched, with_gradient
from tape import ops
from tape.errors import TraceError
from tape.ops.aliasing import like
from tape.ops.callback import CALLBACK
from tape.recorder.log import separate_log, thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor, from_numpy

__all__ = ["hook"]


def hook(x: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of `x`, whose gradient is shown to `function` in the backward pass. Compute on with the copy.

    If `function` returns a gradient, that goes on to `x`; if it returns None, the same one does. `x` may be nested.
    Under `jit`, a function that only computes or calls `ad.debug_print` becomes part of the program. One that reads
    the gradient's values, or keeps it, is called back on every run.
    """
    if not callable(function):
        raise TypeError(f"ad.hook takes a tensor and then a function, and got a {type(function).__name__} second")
    leaves, structure = flatten(x, "the hooked value")
    if odd := [leaf.type for leaf in leaves if not leaf.type.inexact]:
        raise TypeError(f"a {odd[0]} tensor has no gradient for ad.hook to see")
    return structure.unflatten(map(like, leaves, _Hook(function, structure).mark(*leaves)))


class _Hook:
    """The user's function, on flat lists of gradients."""

    def __init__(self, function: Callable[[Any], Any], structure: Structure) -> None:
        self.function, self.structure = function, structure

    def mark(self, *leaves: Tensor) -> Sequence[Tensor]:
        if not is_watched() or not leaves:
            return list(map(ops.copy, leaves))
        return with_gradient("ad.hook", leaves, leaves, PythonVjp(self.backward, self.mark))

    def backward(self, *grads: Tensor) -> Sequence[Tensor]:
        if not thread.log.tracing:
            return self._called(grads) or grads
        log, returned = thread.log, []
        start = len(log.nodes)

        def run() -> list[Tensor]:
            returned.extend(self._called(grads))
            return []

        try:
            kept = trace_concrete(run, [], survivors=True).results
        except TraceError:  # it reads values
            return self._call_back(grads, [])
        if log.assigned:  # type: ignore[attr-defined]
            raise TraceError("under jit, vmap or scan a hook cannot assign to a Variable. Keep the gradient in a list.")
        if not returned and not any(node[0].effect for node in log.nodes[start:]):
            self._call_back(grads, kept)  # all that it does is done in Python
        return returned or grads

    def _called(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """The gradients that the function returns, if any."""
        result = self.function(self.structure.unflatten(map(ops.copy, grads)))
        return [] if result is None else flatten_like(result, self.structure, grads, "what the hook returned")

    def _call_back(self, grads: Sequence[Tensor], kept: Sequence[Tensor]) -> list[Tensor]:
        """Record a call of the function on real values.

        `kept` has the placeholders that it stored while it was traced. The first run gives them their values, which
        completes that call, and so makes no other.
        """
        waiting, types = [x._value for x in kept], [x.type for x in grads]
        ends = np.cumsum([type_.size for type_ in types]).tolist()

        def split(vector: Tensor) -> list[Tensor]:
            parts = [ops.slice_along(vector, 0, end - t.size, t.size) for t, end in zip(types, ends, strict=True)]
            return [ops.cast(ops.reshaped(part, t.shape), t.dtype) for part, t in zip(parts, types, strict=True)]

        def run(vector: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
            if waiting:
                for value, array in zip(waiting, arrays, strict=True):
                    value.data = np.array(array)
                waiting.clear()
                return vector
            with separate_log(), execution("numpy"):  # this may be one of XLA's threads
                results = self._called(split(from_numpy(vector)))
                return ops.concat(results, axis=None).numpy() if results else vector

        return split(apply(CALLBACK, ops.concat(grads, axis=None), *kept, function=run))
