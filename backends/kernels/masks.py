from cmath import isfinite
from functools import reduce
from typing import Any

import numpy as np

from backends.kernels.arithmetic import where
from backends.kernels.reductions import LARGE
from backends.registry import Array, Bound, binder, kernel, require
from tape.ir.schema import Signature, signature
from tape.ir.types import HALVES, bool_, type_of
from tape.ops.arithmetic import WHERE
from tape.ops.masks import ANY_EXAMPLE, MASK, MASKED_PRODUCT, REPLACE, REQUIRE_FINITE


@binder(MASK, halves=True, passes=3, any_size=True)
def mask(xp: Any, op: Signature) -> Bound:
    x, counts = op.inputs
    select = where(xp, signature(WHERE, (type_of(counts.shape, bool_), x, type_of((), x.dtype))))
    zero = np.zeros((), x.dtype)
    return lambda x, counts: select(counts != 0, x, zero)


@kernel(REPLACE, passes=3)
def replace(xp: Any, x: Array, y: Array) -> Array:
    return xp.where(xp.isfinite(x), x, y).astype(x.dtype)


@kernel(MASKED_PRODUCT, halves=True)
def masked_product(xp: Any, *inputs: Array, shared: bool) -> Array:
    return inputs[1 if shared else 0]


@kernel(ANY_EXAMPLE, halves=True)
def any_example(xp: Any, flags: Array, factor: Array) -> Array:
    return flags


def _not_finite() -> FloatingPointError:
    return FloatingPointError("a derivative that was computed without its masks is not finite")


@binder(REQUIRE_FINITE, halves=True, any_size=True)
def require_finite(xp: Any, op: Signature) -> Bound:
    def by_elements(x: Array) -> Array:
        require(xp, xp.isfinite(x), _not_finite)
        return x

    def by_squares(x: Array) -> Array:
        # A dot product takes a third of the time. Only if it is not finite may it have overflowed.
        flat = x.ravel("K")
        return x if isfinite(flat.dot(flat)) else by_elements(x)

    def by_slices(x: Array) -> Array:
        # XLA's reductions are slow on a CPU. Combining slices fuses with the test, and leaves an eighth to reduce.
        flat, width = x.reshape(-1), -(-x.size // 8)
        parts = [xp.isfinite(flat[min(start, x.size - width) :][:width]) for start in range(0, x.size, width)]
        require(xp, reduce(xp.logical_and, parts), _not_finite)
        return x

    def with_squares(x: Array) -> Array:
        require(xp, xp.isfinite(np.vdot(x, x) if xp is np else xp.sum(x * x)), _not_finite)
        return x

    if op.attrs.get("squares"):
        return with_squares
    if xp is not np and type(op.type.size) is int and op.type.size >= LARGE:
        return by_slices
    if xp is not np or op.type.dtype in HALVES:
        return by_elements
    return by_squares if op.type.ndim else lambda x: x if isfinite(x) else by_elements(x)
