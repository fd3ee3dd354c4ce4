"""Elementwise arithmetic, comparison, selection and casting: what Python's operators record."""

from typing import Any

import numpy as np

from tape import hooks
from tape.ir.attrs import (
    MAX_ORDER,
    Attr,
    Derived,
)
from tape.ir.schema import TO_DEVICE, Schema, Signature
from tape.ir.types import KINDS, PYTHON_SCALARS, Type, as_dtype, bool_, broadcast_shapes, promote, real_dtype, type_of
from tape.ir.validation import need
from tape.ops.kinds import DtypeRule, boolean, dividing, elementwise, floating, named
from tape.recorder.record import apply, as_tensor, binary, identity, scalar, unary
from tape.recorder.tensor import Tensor

__all__ = [
    "abs", "add", "astype", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "cast", "clip", "conj", "copy", "divide", "equal", "floor_divide",
    "greater", "greater_equal", "imag", "less", "less_equal", "maximum", "minimum", "move", "multiply", "negative",
    "not_equal", "real", "remainder", "scaled_pow", "sign", "stop_gradient", "subtract", "where",
]  # fmt: skip


def counting(*types: Type) -> np.dtype:
    """NumPy divides, shifts and raises booleans as int8."""
    dtype = promote(*types)
    return np.dtype(np.int8) if dtype == bool_ else dtype


def _comparing(*types: Type) -> np.dtype:
    """A Python integer is compared by its value, even if the array's dtype could not hold it."""
    dtype = promote(*types)
    narrow = KINDS[dtype] in "iu" and dtype.itemsize < 8
    return np.dtype(np.int64) if narrow and any(type_.weak for type_ in types) else dtype


ADD = elementwise("Add", 2, linear=True, operator=True)
SUB = elementwise("Sub", 2, accepts="uifc", linear=True, operator=True)
MUL = elementwise("Mul", 2, linear=[(0,), (1,)], operator=True)
DIV = elementwise("Div", 2, dividing, linear=[(0,)], operator=True)
NEG = elementwise("Neg", 1, accepts="uifc", linear=True, operator=True, exact=True)
FLOOR_DIV = elementwise("FloorDiv", 2, counting, accepts="uif", operator=True, exact=True)
MOD = elementwise("FloorMod", 2, counting, accepts="uif", operator=True)
POW = elementwise(
    "Pow",
    2,
    counting,
    operator=True,
    can_fail=True,
    attrs={
        "check": Attr("bool", Derived("for integers", lambda types, _: not types[0].inexact and types[1].kind == "i"))
    },
    to_file=lambda op, attrs: attrs if op.can_fail or not op.type.inexact else {},
    domain=[(0, None), (None, None)],
)
SQRT = elementwise("Sqrt", 1, floating, domain=[(0, None)])
INTEGER_POW = elementwise(
    "IntegerPow",
    1,
    operator=True,
    attrs={"exponent": Attr("integer", low=-MAX_ORDER, high=MAX_ORDER)},
    validate=lambda inputs, attrs, _: need(
        inputs[0].inexact or (attrs["exponent"] >= 0 and inputs[0].kind != "b"), "it cannot take this dtype"
    ),
    sample=lambda draw: ([draw.array(*draw.shape())], {"exponent": draw.choice(range(-3, 5))}),
)
SCALED_POW = elementwise("ScaledPow", 3, accepts="fc", domain=[(None, None), (0, None), (None, None)])

add = named(binary(ADD), "add", "`x + y`, element by element.")
subtract = named(binary(SUB), "subtract", "`x - y`, element by element.")
multiply = named(binary(MUL), "multiply", "`x * y`, element by element.")
divide = named(binary(DIV), "divide", "`x / y`, element by element.")
negative = named(unary(NEG), "negative", "`-x`.")
floor_divide = named(binary(FLOOR_DIV), "floor_divide", "`x // y`, element by element.")
remainder = named(binary(MOD), "remainder", "`x % y`, with the sign of `y`.")


def scaled_pow(scale: Any, x: Any, y: Any) -> Tensor:
    """`scale * x ** y`, which is 0 wherever `scale` is: the form of every derivative of a power."""
    return apply(SCALED_POW, scale, x, y)


def _is_real(op: Signature) -> bool:
    return op.inputs[0].kind != "c"


ABS = elementwise("Abs", 1, result=real_dtype, operator=True, exact=_is_real)
SIGN = elementwise("Sign", 1, accepts="uifc", exact=_is_real)
CONJ = elementwise("Conj", 1, linear=True, exact=True)
REAL = elementwise("Real", 1, result=real_dtype, linear=True, exact=True)
IMAG = elementwise("Imag", 1, result=real_dtype, linear=True, exact=True)

abs = named(unary(ABS), "abs", "The absolute value. Its gradient at 0 is 0.")
sign = named(unary(SIGN), "sign", "-1, 0 or 1; for a complex number, `x / abs(x)`.")
conj = named(unary(CONJ), "conj", "The complex conjugate.")
real = named(unary(REAL), "real", "The real part.")
imag = named(unary(IMAG), "imag", "The imaginary part.")


def _comparison(name: str, accepts: str = "buif") -> Schema:
    return elementwise(name, 2, _comparing, boolean, accepts, differentiable=False)


EQUAL, NOT_EQUAL = _comparison("Equal", "buifc"), _comparison("NotEqual", "buifc")
LESS, LESS_EQUAL = _comparison("Less"), _comparison("LessEqual")

equal = named(binary(EQUAL), "equal", "`x == y`, element by element.")
not_equal = named(binary(NOT_EQUAL), "not_equal", "`x != y`, element by element.")
less = named(binary(LESS), "less", "`x < y`, element by element.")
less_equal = named(binary(LESS_EQUAL), "less_equal", "`x <= y`, element by element.")
greater = named(binary(LESS, reflected=True), "greater", "`x > y`, element by element.")
greater_equal = named(binary(LESS_EQUAL, reflected=True), "greater_equal", "`x >= y`, element by element.")

AND = elementwise("BitwiseAnd", 2, accepts="bui", differentiable=False)
OR = elementwise("BitwiseOr", 2, accepts="bui", differentiable=False)
XOR = elementwise("BitwiseXor", 2, accepts="bui", differentiable=False)
INVERT = elementwise("Invert", 1, accepts="bui", differentiable=False)
LEFT_SHIFT = elementwise("LeftShift", 2, counting, accepts="ui", differentiable=False)
RIGHT_SHIFT = elementwise("RightShift", 2, counting, accepts="ui", differentiable=False)

bitwise_and = named(binary(AND), "bitwise_and", "`x & y`, for integers and booleans.")
bitwise_or = named(binary(OR), "bitwise_or", "`x | y`, for integers and booleans.")
bitwise_xor = named(binary(XOR), "bitwise_xor", "`x ^ y`, for integers and booleans.")
bitwise_invert = named(unary(INVERT), "bitwise_invert", "`~x`, for integers and booleans.")
bitwise_left_shift = named(binary(LEFT_SHIFT), "bitwise_left_shift", "`x << y`, for integers.")
bitwise_right_shift = named(binary(RIGHT_SHIFT), "bitwise_right_shift", "`x >> y`, for integers.")

MAXIMUM = elementwise("Maximum", 2, accepts="buif", selects=True)
MINIMUM = elementwise("Minimum", 2, accepts="buif", selects=True)
CLIP = elementwise("ClipByValue", 3, accepts="buif", selects=True)
WHERE = Schema(
    "Select",
    lambda condition, x, y: type_of(broadcast_shapes(condition.shape, x.shape, y.shape), promote(x, y)),
    kind="elementwise",
    arity=3,
    operands=lambda condition, x, y: [bool_, promote(x, y), promote(x, y)],
    linear=[(1, 2)],
    selects=True,
    sample=lambda draw: (
        [draw.indices(2, *(shape := draw.shape())) > 0, draw.array(*shape), draw.array(*shape[1:])],
        {},
    ),
)

maximum = named(binary(MAXIMUM), "maximum", "The larger of each pair. Ties share the gradient evenly.")
minimum = named(binary(MINIMUM), "minimum", "The smaller of each pair. Ties share the gradient evenly.")


def where(condition: Any, x: Any, y: Any, /) -> Tensor:
    """`x` where the condition holds and `y` elsewhere. The other side adds exactly zero to the gradient."""
    return apply(WHERE, condition, x, y)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` limited to the range from `min` to `max`. At a bound, the gradient goes to `x`."""
    x = as_tensor(x)
    if min is None and max is None:
        return identity(x)
    lowest, highest = (-np.inf, np.inf) if x.type.inexact else (x, x)
    if x.type.kind in "iu":  # as in NumPy, a Python bound that the dtype cannot hold is no bound
        info = np.iinfo(x.dtype)
        min = None if type(min) is int and min <= info.min else min
        max = None if type(max) is int and max >= info.max else max
    if max is None and not x.type.inexact:
        return maximum(x, lowest if min is None else min)
    return apply(CLIP, x, lowest if min is None else min, highest if max is None else max)


CAST = Schema(
    "Cast",
    lambda x, *, dtype: type_of(x.shape, dtype),
    kind="elementwise",
    arity=1,
    linear=True,
    attrs={"dtype": Attr("dtype")},
    validate=lambda inputs, attrs, _: need(
        inputs[0].kind != "c" or attrs["dtype"].kind in "cb", "take the Real of a complex number first"
    ),
    exact=lambda op: op.type.dtype.itemsize >= op.inputs[0].dtype.itemsize,
    sample=lambda draw: ([draw.array(*draw.shape())], {"dtype": np.dtype(np.complex128)}),
)
STOP_GRADIENT = Schema("StopGradient", lambda x: x, kind="elementwise", arity=1, differentiable=False)

copy = named(lambda x, /: identity(x), "copy", "A new tensor with the same values. Gradients flow through it.")
stop_gradient = named(unary(STOP_GRADIENT), "stop_gradient", "The same values, which no tape follows.")


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """`x` in another dtype. A complex number becomes real by losing its imaginary part."""
    x, dtype = as_tensor(x), as_dtype(dtype)
    result = cast(x, dtype) if device is None else move(cast(x, dtype), device)
    return identity(x) if copy and result is x else result


def cast(x: Tensor, dtype: np.dtype) -> Tensor:
    """`x` itself if it has this dtype, and otherwise a conversion."""
    if x.dtype == dtype and not x.type.weak:
        return x
    if x.type.kind == "c" and KINDS[dtype] not in "cb":
        return cast(real(x), dtype)
    return apply(CAST, x, dtype=dtype)


def promoted(compute: DtypeRule, *operands: Any) -> list[Tensor]:
    """The operands as tensors of the dtype `compute(*types)`, in choosing which Python numbers are weak."""
    operands = tuple(x if type(x) in PYTHON_SCALARS else as_tensor(x) for x in operands)
    types = [x.type if isinstance(x, Tensor) else type_of((), PYTHON_SCALARS[type(x)], weak=True) for x in operands]
    dtype = compute(*types)
    return [cast(x, dtype) if isinstance(x, Tensor) else scalar(x, type_of((), dtype)) for x in operands]


def move(x: Tensor, device: str) -> Tensor:
    """`x` itself if it is on this device, and otherwise a copy there."""
    device = hooks.device_name(device)
    return x if x.device == device else apply(TO_DEVICE, x, device=device)
