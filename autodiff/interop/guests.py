"""One call of our function inside another library."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from autodiff.containers.trees import Structure, flatten, flatten_any
from gradients.concrete_trace import trace_concrete
from gradients.flags import spread
from tape import ops
from tape.ir.graph import Graph
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor


class Guest:
    """`f(*args, **kwargs)` as a function of the arrays among its arguments.

    `f` runs once. Later calls repeat its ops, so a derivative sees the same branches, random numbers and Variables.
    """

    result: Structure

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, is_array: Callable[[Any], bool]) -> None:
        leaves, self.structure = flatten_any((args, kwargs))
        self.f, self.flags = f, list(map(is_array, leaves))
        self.others = [None if flag else leaf for leaf, flag in zip(leaves, self.flags, strict=True)]
        self.graph: Graph | None = None
        self.constants: list[Tensor] = []

    def arrays(self, args: Any, kwargs: Any) -> list[Any]:
        return list(compress(flatten_any((args, kwargs))[0], self.flags))

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.graph is not None:
            return call(self.graph, [*inputs, *self.constants])
        results, self.graph, used = trace_concrete(self._first, inputs)
        self.constants = used[len(inputs) :]
        return results

    def _first(self, *inputs: Tensor) -> list[Tensor]:
        args, kwargs = self.structure.unflatten(spread(inputs, self.flags, self.others))
        results, self.result = flatten(self.f(*args, **kwargs), "the function's result")
        return [ops.cast(x, x.dtype) for x in results]
