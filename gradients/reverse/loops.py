"""One step of the backward pass of a loop, for `Scan` and `While` alike."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from gradients.activity import over_steps, useful_inputs, varied_outputs
from gradients.masks import Masked, carried
from gradients.registry import Op
from gradients.reverse.tape import masked_pull_back
from tape import ops
from tape.ir.graph import Graph
from tape.ir.types import HALVES, HOST, float32, type_of
from tape.ops.powers import LENGTHS
from tape.ops.singularities import CARRIED
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay

FEW_STEPS = 1 << 14  # float32 adds this many terms to about four digits at worst, and float64 makes a step far slower


def cotangents_of(op: Op, grads: Sequence[Tensor]) -> list[Masked | None]:
    return [Masked(grad, mask) if flag else None for grad, mask, flag in zip(grads, op.masks, op.arrived, strict=True)]


def _summing_dtype(x: Tensor, steps: Any) -> np.dtype:
    """The dtype in which a gradient's terms, one from each step, can be added without drifting."""
    if x.type.inexact and x.device == HOST and not (type(steps) is int and steps <= FEW_STEPS):
        return np.dtype(np.complex128 if x.type.kind == "c" else np.float64)
    return float32 if x.dtype in HALVES else x.dtype


class BackwardStep:
    """The body of a loop, differentiated. Its inputs are the carries up to `count`, slices up to `end`, then the rest.

    Attributes:
        state: what the backward loop starts from: the cotangents of the carries, then zeros in which to add up the
            gradients of the inputs that stay the same. Each is followed by its mask, if it has one.
        stacked: likewise the cotangents of the stacked results, of which each step gets a slice.
    """

    def __init__(self, op: Op, grads: Sequence[Tensor], body: Graph, count: int, end: int) -> None:
        self.op, self.body, self.count, self.end = op, body.without_effects(), count, end
        useful, varied = (
            over_steps(useful_inputs, body, op.arrived, count),
            over_steps(varied_outputs, body, op.needs, count),
        )
        active = [a and b for a, b in zip(useful[:count], varied, strict=False)]
        self.needs = [*active, *op.needs[count:]]
        cotangents = cotangents_of(op, grads)
        # The cotangent of a carry that was not used is zeros, which nothing selected.
        seeds = [(x or Masked(g, g)) if flag else None for x, g, flag in zip(cotangents, grads, active, strict=False)]
        self.has_mask = [mask is not None for mask in op.masks[count:]]
        selects = any(inner.schema.selects or inner.graphs for inner in body.signatures())
        carries_masks = selects or any(self.has_mask) or any(x and x.mask is not None for x in seeds)
        self.masks = [carries_masks] * count + list(op.needs_masks[count:])
        wide = [type_of(x.shape, _summing_dtype(x, op.attrs.get("length")), x.device) for x in op.inputs[end:]]
        totals = [
            Masked(ops.filled(0, t), ops.filled(0, t)) if need else None
            for t, need in zip(wide, op.needs[end:], strict=True)
        ]
        self.carries = len(first := carried(seeds, self.masks))
        self.state = first + carried(totals, self.masks[end:])
        self.stacked = carried(cotangents[count:], self.has_mask)

    def _step(self, *inputs: Tensor) -> list[Tensor]:
        """The body, with its carries marked if a later step may take a length of them."""
        results = replay(self.body)(*inputs)
        if any(inner.schema in LENGTHS for inner in self.body.signatures()):
            for index in compress(range(self.count), self.needs):
                results[index] = apply(CARRIED, results[index])
        return results

    def __call__(
        self, state: Sequence[Tensor], inputs: Sequence[Tensor], stacked: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """The next state, and then the gradients of this step's slices."""
        op, count, end = self.op, self.count, self.end
        seeds = Masked.each(state, self.needs[:count], self.masks) + Masked.each(
            stacked, op.arrived[count:], self.has_mask
        )
        found = masked_pull_back(self._step, inputs, self.needs, seeds, any(self.masks), op.flat_points)
        terms = carried(found[end:], self.masks[end:])
        totals = [total + term for total, term in zip(state[self.carries :], terms, strict=True)]
        return [*carried(found[:count], self.masks), *totals, *carried(found[count:end], self.masks[count:])]

    def gradients(self, results: Sequence[Tensor]) -> list[Masked | None]:
        """The gradient of each of the loop's inputs, from the last state and the stacked gradients of the slices."""
        count, end = self.count, self.end
        return [
            *Masked.each(results, self.needs[:count], self.masks),
            *Masked.each(results[len(self.state) :], self.needs[count:end], self.masks[count:]),
            *Masked.each(results[self.carries :], self.needs[end:], self.masks[end:]),
        ]
