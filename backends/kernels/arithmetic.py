from functools import partial
from typing import Any

import numpy as np

from backends.kernels.broadcasting import along_short_axis
from backends.kernels.elementwise_vectorised import fastest
from backends.kernels.float_bits import copysign, signbit
from backends.registry import NUMPY, XLA, Array, Bound, binder, kernel, require, same_name
from tape.ir.schema import Signature
from tape.ir.types import KINDS, int64

same_name(
    Neg="negative", Conj="conj",
    Real="real", Imag="imag", Equal="equal", NotEqual="not_equal", Less="less", LessEqual="less_equal",
    BitwiseAnd="bitwise_and", BitwiseOr="bitwise_or", BitwiseXor="bitwise_xor", Invert="invert",
    LeftShift="left_shift", RightShift="right_shift", Maximum="maximum", Minimum="minimum",
)  # fmt: skip
for _op, _function in {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}.items():
    binder(_op, any_size=True)(partial(along_short_axis, _function))
same_name(NUMPY, FloorDiv="floor_divide", FloorMod="remainder")


@kernel("Identity", "StopGradient", "ToDevice", halves=True)
def identity(xp: Any, x: Array, device: str | None = None) -> Array:
    return x


@binder("Select", halves=True, passes=2, any_size=True)
def where(xp: Any, signature: Signature) -> Bound:
    type_ = signature.type
    if xp is not np or type_.kind != "f":
        return xp.where
    bits = np.dtype(f"i{type_.dtype.itemsize}")

    def masking(condition: Array, x: Array, y: Array) -> Array:
        if condition.size + x.size + y.size < 4096:
            return np.where(condition, x, y)
        # NumPy branches on each element. Multiplying the bits by 0 or 1 is five times faster on a ragged mask.
        if not x.ndim:
            condition, x, y = ~condition, y, x
        if 8 * condition.size <= x.size and not y.ndim:  # one that broadcasts is cheap to look at, and to widen first
            if condition.all() and np.broadcast(condition, x).shape == x.shape:
                return x
        factors = condition.astype(bits) if 2 * condition.size <= x.size else condition
        if not y.ndim and not y.view(bits):
            return (x.view(bits) * factors).view(x.dtype)
        result = (x.view(bits) ^ y.view(bits)) * factors
        result ^= y.view(bits)
        return result.view(x.dtype)

    return masking


@kernel("ClipByValue", passes=2)
def clip(xp: Any, x: Array, low: Array, high: Array) -> Array:
    return xp.minimum(xp.maximum(x, low), high)


@kernel("FloorDiv", backend=XLA)
def floor_divide(xp: Any, x: Array, y: Array) -> Array:
    if KINDS[x.dtype] != "f":
        return xp.where(y == 0, 0, x // y)
    whole = x // y
    return xp.where(y == 0, x / y, xp.where(whole == 0, copysign(whole, x / y), whole))


@kernel("FloorMod", backend=XLA)
def remainder(xp: Any, x: Array, y: Array) -> Array:
    return copysign(x % y, y) if KINDS[x.dtype] == "f" else x % y


def _power_of_integers(xp: Any, x: Array, y: Array) -> Array:
    if KINDS[x.dtype] == "i":
        require(xp, y >= 0, lambda: ValueError("Integers to negative integer powers are not allowed."))
    if xp is np:
        return np.power(x, y)
    result = xp.ones_like(x * y)  # JAX's own looks at six bits of the exponent
    for bit in range(8 * x.dtype.itemsize):
        result, x = xp.where((y >> bit) & 1, result * x, result), x * x
    return result


def _complex_power_on_xla(xp: Any, x: Array, y: Array) -> Array:
    below = signbit(x.imag)  # XLA takes -0.0 for 0.0, which is across the cut
    result = xp.power(xp.where(below, x.conj(), x), xp.where(below, y.conj(), y))
    return xp.where((x == 0) & (y.real > 0), 0, xp.where(below, result.conj(), result))


@binder("Pow", passes=4, any_size=True)
def power(xp: Any, signature: Signature) -> Bound:
    if not signature.type.inexact:
        return partial(_power_of_integers, xp)
    if xp is np:
        return np.power
    return partial(_complex_power_on_xla, xp) if signature.type.kind == "c" else fastest("pow", signature)


@binder("ScaledPow", passes=8, any_size=True)
def scaled_power(xp: Any, signature: Signature) -> Bound:
    raised = power(xp, signature)

    def function(scale: Array, x: Array, y: Array) -> Array:
        small = xp.abs(scale) < 1 / 16
        if xp is np and not small.any():
            return scale * raised(x, y)
        # The power may overflow though the product does not, so one factor of `1 / x` waits until after the scale.
        waits = small & (y.real < 0) & (xp.abs(x) < 1) & (x != 0)
        return xp.where(scale == 0, 0, scale * raised(x, xp.where(waits, y + 1, y)) / xp.where(waits, x, 1))

    return function


@binder("IntegerPow", any_size=True)
def integer_power(xp: Any, signature: Signature) -> Bound:
    exponent = signature.attrs["exponent"]
    if exponent == 2:
        return xp.square

    def product(x: Array) -> Array:
        base = xp.reciprocal(x) if exponent < 0 else x
        result = base if exponent else xp.ones_like(x)
        for _ in range(abs(exponent) - 1):
            result = result * base
        return result

    return product


@kernel("Cast", halves=True)
def cast(xp: Any, x: Array, *, dtype: np.dtype) -> Array:
    if KINDS[x.dtype] == "c" and KINDS[dtype] == "b":
        return x != 0
    if xp is not np and KINDS[x.dtype] == "f" and KINDS[dtype] in "iu":
        # XLA saturates and sends NaN to 0. NumPy goes through a signed integer, whose minimum means "no answer".
        via = np.dtype(np.int32) if dtype.itemsize < 4 or dtype == np.int32 else int64
        wide = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
        signed = xp.where(xp.abs(wide) < -float(np.iinfo(via).min), wide.astype(via), np.iinfo(via).min).astype(dtype)
        return xp.where(wide >= 2.0**63, wide.astype(dtype), signed) if dtype == np.uint64 else signed
    return x.astype(dtype)
