"""Seeing the single ops inside a function of JAX's or PyTorch's, for their rounding and their comparisons."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from autodiff.interop.torch_functions import from_array, is_torch_tensor, to_array
from autodiff.testing.packing import read
from tape.ir.graph import Graph, Node
from tape.ir.schema import Signature
from tape.ops.foreign import FROM_JAX, FROM_TORCH
from tape.recorder.log import thread
from tape.recorder.replay import Replay
from tape.recorder.tensor import Tensor, from_numpy
from tape.recorder.tracing import trace

FOREIGN = (FROM_JAX, FROM_TORCH)

Rounder = Callable[[np.ndarray], np.ndarray]
Compared = Callable[..., None]  # it takes the name of one of our ops that compares in the same way, and its operands

# PyTorch's ops that compare their first argument with each of the next few, and those that have a counterpart of ours.
_COMPARE = {
    **dict.fromkeys(["lt", "le", "gt", "ge", "eq", "ne", "maximum", "minimum", "fmax", "fmin"], 1),
    **dict.fromkeys(["clamp_min", "clamp_max", "threshold", "hardshrink", "softshrink"], 1),
    **dict.fromkeys(["clamp", "hardtanh"], 2),
}
_COUNTERPARTS = {
    **dict.fromkeys(["abs", "relu", "leaky_relu", "sign", "sgn"], "Abs"),
    **dict.fromkeys(["ceil", "floor", "round", "trunc"], "Floor"),
}
_EXACT = {*_COMPARE, *_COUNTERPARTS, "clone", "conj_physical", "masked_fill", "neg", "threshold_backward", "where"}
_SUMS = {"addmm", "bmm", "cumprod", "cumsum", "dot", "mean", "mm", "mv", "prod", "sum", "_softmax", "_log_softmax"}


class _Inliner(Replay):
    def add(self, node: Node) -> Any:
        results = node[0].attrs["function"].in_our_ops(*node[1:]) if node[0].schema is FROM_JAX else None
        return super().add(node) if results is None else results


def inlined(graph: Graph, captured: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
    """A graph with our ops in place of JAX's functions, and its last inputs. It has their values, not their rules."""
    if all(node[0].schema is not FROM_JAX for node in graph.nodes):
        return graph, list(captured)
    traced = trace(lambda *inputs: graph.emit(_Inliner(), inputs), graph.input_types)
    return traced.graph, [*captured, *traced.captured]


def op_by_op(
    signature: Signature,
    inputs: Sequence[Any],
    context: AbstractContextManager[None],
    rounder: Rounder | None = None,
    compared: Compared | None = None,
) -> Sequence[Any] | None:
    """The results of a foreign op on arrays or Tensors, or None if its ops cannot be seen or a tape needs it whole.

    JAX's ops are recorded as ours, inside `context`. PyTorch's are shown to `compared`, and `rounder` may change the
    results of those that round.
    """
    function, tensors = signature.attrs["function"], any(isinstance(x, Tensor) for x in inputs)
    if tensors and any(thread.log.follows(x._value) for x in inputs):
        return None
    if signature.schema is FROM_JAX:
        with context:
            return function.in_our_ops(*inputs) if tensors else None
    if tensors and thread.log.tracing and compared is None:
        return None
    number, *arrays = read(inputs) if tensors else inputs
    with _observer()(rounder, compared):
        results = function.compute(np.zeros_like(number), *arrays)  # as no kept run's, so that every op runs
    return tuple(map(from_numpy, results)) if tensors else results


@functools.cache
def _observer() -> Any:
    torch = importlib.import_module("torch")

    class Observer(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        """Sees each of PyTorch's kernels run, in the backward pass too."""

        def __init__(self, rounder: Rounder | None, compared: Compared | None) -> None:
            super().__init__()
            self.rounder, self.compared = rounder, compared

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = op.overloadpacket.__name__
            if self.compared is not None:
                _report(self.compared, name.rstrip("_"), args)
            result = op(*args, **(kwargs or {}))
            rounds = name in _SUMS or (torch.Tag.pointwise in op.tags and name not in _EXACT and name[-1] != "_")
            solves = name.lstrip("_").startswith("linalg_")
            first = result[0] if isinstance(result, tuple) else result
            if self.rounder is not None and (rounds or solves) and torch.is_tensor(first):
                x = to_array(first)
                size = np.full_like(x, abs(x).max(initial=0)) if solves else x  # LAPACK is accurate only as a whole
                if (rounded := np.asarray(self.rounder(size))) is not size:
                    first.copy_(from_array(np.asarray(x + (rounded - size) if solves else rounded)))
            return result

    return Observer


def _report(compared: Compared, name: str, args: Sequence[Any]) -> None:
    def operand(x: Any) -> Any:
        return to_array(x) if is_torch_tensor(x) else np.asarray(x)

    if name in _COUNTERPARTS:
        compared(_COUNTERPARTS[name], operand(args[0]))
    elif name in ("bucketize", "searchsorted"):
        compared("SearchSorted", *map(operand, args[1::-1] if name == "bucketize" else args[:2]))
    for other in args[1 : 1 + _COMPARE.get(name, 0)]:
        if other is not None:
            compared("Less", operand(args[0]), operand(other))
