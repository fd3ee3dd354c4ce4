"""Elementwise mathematical functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape.ir.attrs import MAX_ORDER, Attr
from tape.ir.schema import Draw
from tape.ir.types import bool_, complex_dtype, promote
from tape.ops.arithmetic import SQRT, cast, copy, counting, not_equal
from tape.ops.kinds import boolean, elementwise, floating, named
from tape.recorder.composite_cache import cached_composite
from tape.recorder.record import apply, as_tensor, binary, unary
from tape.recorder.tensor import Tensor

__all__ = [
    "acos", "acosh", "angle_slope",
    "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "complex_", "copysign", "cos", "cosh",
    "direction", "exp", "exp2", "expm1", "floor", "fmod", "horner",
    "hypot", "isfinite", "isinf", "isnan", "log", "log1p",
    "log2", "log10", "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor", "nextafter",
    "one_minus_square", "positive", "reciprocal", "round", "sech_squared", "signbit", "sin", "sinc", "sinh", "sqrt",
    "square", "tan", "tanh", "trunc",
]  # fmt: skip

POSITIVE, UNIT = [(0, None)], [(-1, 1)]


def function(name: str, op: str, doc: str, arity: int = 1, compute: Any = floating, **traits: Any) -> Callable:
    """Define an op that has no attrs, and give the function that records it."""
    schema = elementwise(op, arity, compute, **traits)
    return named(unary(schema) if arity == 1 else binary(schema), name, doc)


exp = function("exp", "Exp", "The exponential.")
exp2 = function("exp2", "Exp2", "`2 ** x`.")
expm1 = function("expm1", "Expm1", "`exp(x) - 1`, accurate near 0.")
log = function("log", "Log", "The natural logarithm.", domain=POSITIVE)
log2 = function("log2", "Log2", "The logarithm to base 2.", domain=POSITIVE)
log10 = function("log10", "Log10", "The logarithm to base 10.", domain=POSITIVE)
log1p = function("log1p", "Log1p", "`log(1 + x)`, accurate near 0.", domain=[(-1, None)])
logaddexp = function("logaddexp", "LogAddExp", "`log(exp(x) + exp(y))`, without overflow.", 2, accepts="f")
logaddexp2 = function("logaddexp2", "LogAddExp2", "`log2(2 ** x + 2 ** y)`, without overflow.", 2, accepts="f")
sqrt = named(unary(SQRT), "sqrt", "The square root.")
CBRT = elementwise("Cbrt", 1, floating, accepts="f", domain=POSITIVE)
cbrt = named(unary(CBRT), "cbrt", "The real cube root.")
HYPOT = elementwise("Hypot", 2, floating, accepts="f")
hypot = named(binary(HYPOT), "hypot", "`sqrt(x**2 + y**2)`, without overflow. Its gradient at 0 is 0.")

sin = function("sin", "Sin", "The sine.")
cos = function("cos", "Cos", "The cosine.")
tan = function("tan", "Tan", "The tangent.", domain=[(-1.5, 1.5)])
asin = function("asin", "Asin", "The inverse sine.", domain=UNIT)
acos = function("acos", "Acos", "The inverse cosine.", domain=UNIT)
atan = function("atan", "Atan", "The inverse tangent.")
atan2 = function("atan2", "Atan2", "The angle of the point whose coordinates are given as `y, x`.", 2, accepts="f")
sinh = function("sinh", "Sinh", "The hyperbolic sine.")
cosh = function("cosh", "Cosh", "The hyperbolic cosine.")
tanh = function("tanh", "Tanh", "The hyperbolic tangent.")
asinh = function("asinh", "Asinh", "The inverse hyperbolic sine.")
acosh = function("acosh", "Acosh", "The inverse hyperbolic cosine.", domain=[(1, None)])
atanh = function("atanh", "Atanh", "The inverse hyperbolic tangent.", domain=UNIT)

# Pieces of derivatives. Composed from other ops, their own derivatives would cancel or underflow.
sech_squared = function("sech_squared", "SechSquared", "`1 / cosh(x) ** 2`.")
one_minus_square = function("one_minus_square", "OneMinusSquare", "`1 - x ** 2`, accurate near 1.", accepts="f")
direction = function("direction", "Direction", "`x / hypot(x, y)`, and 0 at the origin.", 2, accepts="f")
angle_slope = function("angle_slope", "AngleSlope", "`x / (x**2 + y**2)`, and 0 at the origin.", 2, accepts="f")

floor = function("floor", "Floor", "The nearest whole number not above `x`.", 1, promote, accepts="buif", exact=True)
ceil = function("ceil", "Ceil", "The nearest whole number not below `x`.", 1, promote, accepts="buif", exact=True)
trunc = function(
    "trunc", "Trunc", "The nearest whole number no further from zero.", 1, promote, accepts="buif", exact=True
)
round = function(
    "round", "Round", "The nearest whole number; halves go to the even one.", 1, promote, accepts="uifc", exact=True
)
fmod = function("fmod", "TruncateMod", "The remainder of `x / y`, with the sign of `x`.", 2, counting, accepts="uif")
copysign = function("copysign", "CopySign", "The magnitude of `x` with the sign of `y`.", 2, accepts="f")
nextafter = function("nextafter", "NextAfter", "The next float after `x` in the direction of `y`.", 2, accepts="f")
complex_ = function("complex_", "Complex", "`x + 1j * y`, exactly.", 2, accepts="f", result=complex_dtype, linear=True)

_TEST: dict[str, Any] = {"result": boolean, "differentiable": False}
isnan = function("isnan", "IsNan", "Which are NaN.", 1, promote, **_TEST)
isinf = function("isinf", "IsInf", "Which are infinite.", 1, promote, **_TEST)
isfinite = function("isfinite", "IsFinite", "Which are neither infinite nor NaN.", 1, promote, **_TEST)
signbit = function("signbit", "SignBit", "Which have their sign bit set, as -0.0 has.", accepts="f", **_TEST)


def with_order(*bounds: tuple[float | None, float | None], orders: range = range(4)) -> dict[str, Any]:
    """The traits of an op whose attr `order` picks one of a family of functions."""

    def sample(draw: Draw) -> tuple[list[np.ndarray], dict[str, Any]]:
        shape = draw.shape()
        return [draw.array(*shape, low=low, high=high) for low, high in bounds], {"order": draw.choice(orders)}

    return {"attrs": {"order": Attr("integer", 0, high=MAX_ORDER)}, "domain": bounds, "sample": sample}


SINC = elementwise("Sinc", 1, floating, **with_order((None, None)))


def sinc(x: Any, order: int = 0) -> Tensor:
    """`sin(pi * x) / (pi * x)`, or its derivative of this order."""
    return apply(SINC, x, order=order)


def horner(x: Any, coefficients: Sequence[Any]) -> Any:
    """A polynomial in a Tensor or a kernel's array, from its coefficients, the constant first."""
    *lower, result = coefficients
    for coefficient in reversed(lower):
        result = result * x if type(coefficient) is float and not coefficient else result * x + coefficient
    return result


def positive(x: Any, /) -> Tensor:
    """`+x`."""
    if as_tensor(x).type.kind == "b":
        raise TypeError("positive does not take bool")
    return copy(x)


def square(x: Any, /) -> Tensor:
    """`x ** 2`."""
    x = as_tensor(x)
    return (x if x.type.inexact and not x.type.weak else cast(x, counting(x.type))) ** 2


@cached_composite
def reciprocal(x: Any, /) -> Tensor:
    """`1 / x`. As in NumPy, integers give integers."""
    x = as_tensor(x)
    x = cast(x, counting(x.type))
    return x**-1 if x.type.inexact else x * (abs(x) == 1)


def _truth(x: Any) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype == bool_ else not_equal(x, 0)


def logical_and(x: Any, y: Any, /) -> Tensor:
    """Where both are true."""
    return _truth(x) & _truth(y)


def logical_or(x: Any, y: Any, /) -> Tensor:
    """Where either is true."""
    return _truth(x) | _truth(y)


def logical_xor(x: Any, y: Any, /) -> Tensor:
    """Where exactly one is true."""
    return _truth(x) ^ _truth(y)


def logical_not(x: Any, /) -> Tensor:
    """Where `x` is false."""
    return ~_truth(x)
