"""The elementwise functions of the `ad` namespace: the Array API standard's, and NumPy's extras and aliases."""

import operator
from math import pi
from typing import Any

import ml_dtypes
import numpy as np

from autodiff.arrays.writing import write
from tape import ops
from tape.ir.types import float64, promote
from tape.ops import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    cbrt,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    fmod,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logaddexp2,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    reciprocal,
    remainder,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
)  # fmt: skip
from tape.ops.arithmetic import promoted
from tape.ops.kinds import dividing, floating
from tape.ops.views import imag, real
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "cbrt", "ceil", "clip",
    "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad", "degrees", "divide", "divmod", "equal", "exp", "exp2",
    "expm1", "fabs", "fix", "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "greater", "greater_equal",
    "heaviside", "hypot", "imag", "invert", "iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal",
    "ldexp", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "modf", "multiply",
    "nan_to_num", "negative", "nextafter", "not_equal", "positive", "pow", "power", "rad2deg", "radians", "real",
    "real_if_close", "reciprocal", "remainder", "right_shift", "rint", "round", "sign", "signbit", "sin", "sinc",
    "sinh", "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc",
]  # fmt: skip


def _real_floats(name: str, *operands: Any) -> list[Tensor]:
    tensors = promoted(floating, *operands)
    if tensors[0].type.kind == "c":
        raise TypeError(f"{name} does not take complex numbers. Pass ad.real(x) or ad.abs(x).")
    return tensors


def fabs(x: Any, /) -> Tensor:
    """The absolute value of a real number, as a float."""
    return abs(*_real_floats("fabs", x))


def sinc(x: Any, /) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at 0."""
    return ops.sinc(promoted(dividing, x)[0])


def deg2rad(x: Any, /) -> Tensor:
    """Degrees as radians."""
    return _real_floats("deg2rad", x)[0] * (pi / 180)


def rad2deg(x: Any, /) -> Tensor:
    """Radians as degrees."""
    return _real_floats("rad2deg", x)[0] * (180 / pi)


def angle(z: Any, deg: bool = False) -> Tensor:
    """The argument of a complex number, from -pi to pi. Its gradient at 0 is 0."""
    z = as_tensor(z)
    result = atan2(imag(z), real(z))
    return rad2deg(result) if deg else result


def float_power(x: Any, y: Any, /) -> Tensor:
    """`x ** y`, in at least float64."""
    return pow(*promoted(lambda *types: np.promote_types(promote(*types), float64), x, y))


def ldexp(x: Any, exponent: Any, /) -> Tensor:
    """`x * 2 ** exponent` exactly, for a whole exponent."""
    (x,), exponent = _real_floats("ldexp", x), as_tensor(exponent)
    if exponent.type.inexact:
        raise TypeError(f"ldexp takes an integer exponent, not {exponent.dtype}. Write x * ad.exp2(exponent).")
    # Three factors, since the power itself may be out of range when the product is not.
    limit = 3 * (-ml_dtypes.finfo(x.dtype).minexp - 1)
    exponent = clip(ops.cast(exponent, float64), -limit, limit)
    third = trunc(exponent / 3)
    factor, rest = (ops.cast(exp2(part), x.dtype) for part in (third, exponent - 2 * third))
    return x * factor * factor * rest


def fmax(x: Any, y: Any, /) -> Tensor:
    """`maximum`, except that a number beats NaN."""
    return maximum(*_without_lone_nans(x, y))


def fmin(x: Any, y: Any, /) -> Tensor:
    """`minimum`, except that a number beats NaN."""
    return minimum(*_without_lone_nans(x, y))


def _without_lone_nans(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    x, y = promoted(promote, x, y)
    return ops.where(isnan(x), y, x), ops.where(isnan(y), x, y)


def heaviside(x: Any, at_zero: Any, /) -> Tensor:
    """0 below zero, 1 above it, and `at_zero` there."""
    x, at_zero = _real_floats("heaviside", x, at_zero)
    return ops.where(x == 0, at_zero, maximum(sign(x), 0))


def rint(x: Any, /) -> Tensor:
    """The nearest whole number, as a float; halves go to the even one."""
    return ops.round(*promoted(floating, x))


def round(x: Any, /, decimals: int = 0) -> Tensor:
    """`x` rounded to this many decimal places; halves go to the even digit."""
    x, decimals = as_tensor(x), operator.index(decimals)
    if x.type.kind in "iu":
        return ops.copy(x) if decimals >= 0 else ops.cast(round(ops.cast(x, float64), decimals), x.dtype)
    if decimals == 0:
        return rint(x)
    scale = 10.0 ** operator.abs(decimals)
    return rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale


def modf(x: Any, /) -> tuple[Tensor, Tensor]:
    """The fractional and whole parts, each with the sign of `x`."""
    (x,) = _real_floats("modf", x)
    return ops.where(isinf(x), copysign(0, x), fmod(x, 1)), trunc(x)


def divmod(x: Any, y: Any, /) -> tuple[Tensor, Tensor]:
    """`x // y` and `x % y`."""
    return floor_divide(x, y), remainder(x, y)


def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """`x` with NaN and the infinities replaced: by default with 0 and the largest floats. `copy=False` updates `x`."""
    x = as_tensor(x)
    if x.type.kind == "c":
        result = ops.complex_(*[nan_to_num(part, True, nan, posinf, neginf) for part in (real(x), imag(x))])
    elif x.type.kind == "f":
        result, largest = x, float(ml_dtypes.finfo(x.dtype).max)
        for where, fill, default in (isnan(x), nan, 0), (isposinf(x), posinf, largest), (isneginf(x), neginf, -largest):
            result = ops.where(where, ops.asarray(default if fill is None else fill, x.dtype), result)
    else:
        result = ops.copy(x)
    if copy or x._is_scalar():
        return result
    write(x, ..., result)
    return x


def isposinf(x: Any, /) -> Tensor:
    """Which are plus infinity."""
    return _real_floats("isposinf", x)[0] == np.inf


def isneginf(x: Any, /) -> Tensor:
    """Which are minus infinity."""
    return _real_floats("isneginf", x)[0] == -np.inf


def isreal(x: Any, /) -> Tensor:
    """Which have no imaginary part."""
    return imag(x) == 0


def iscomplex(x: Any, /) -> Tensor:
    """Which have an imaginary part."""
    return imag(x) != 0


def real_if_close(x: Any, /, tol: float = 100) -> Tensor:
    """The real part if every imaginary part is within `tol` epsilons of 0, and otherwise `x`. It reads the values."""
    x = as_tensor(x)
    if x.type.kind != "c":
        return ops.copy(x)
    limit = tol * float(np.finfo(x.dtype).eps) if tol > 1 else tol
    return real(x) if ops.all(abs(imag(x)) < limit) else ops.copy(x)


absolute, conjugate, mod, power, true_divide = abs, conj, remainder, pow, divide
arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh = acos, acosh, asin, asinh, atan, atan2, atanh
around, degrees, fix, radians = round, rad2deg, trunc, deg2rad
bitwise_not, invert, left_shift, right_shift = bitwise_invert, bitwise_invert, bitwise_left_shift, bitwise_right_shift
