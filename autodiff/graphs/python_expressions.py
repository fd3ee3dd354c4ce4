"""One op as a Python expression: an operator or an `ad` function where there is one that does just the same."""

import base64
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape.ir.schema import Signature
from tape.ir.types import KINDS

COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, POWER, ATOM = range(10)
LISTED = 64  # elements. A larger array is written in base64.


class Code(NamedTuple):
    """An expression, and how tightly its outermost operator binds. A constant also has its `number`."""

    text: str
    precedence: int = ATOM
    number: Any = None

    def __str__(self) -> str:
        return self.text

    def inside(self, precedence: int) -> str:
        """The text, for a place that needs at least this precedence."""
        return self.text if self.precedence >= precedence else f"({self.text})"


_OPERATORS = {
    "Add": ("+", SUM), "Sub": ("-", SUM), "Mul": ("*", PRODUCT), "Div": ("/", PRODUCT), "FloorDiv": ("//", PRODUCT),
    "FloorMod": ("%", PRODUCT), "MatMul": ("@", PRODUCT), "BitwiseAnd": ("&", AND), "BitwiseOr": ("|", OR),
    "BitwiseXor": ("^", XOR), "LeftShift": ("<<", SHIFT), "RightShift": (">>", SHIFT), "Equal": ("==", COMPARISON),
    "NotEqual": ("!=", COMPARISON), "Less": ("<", COMPARISON), "LessEqual": ("<=", COMPARISON),
}  # fmt: skip

_LOWER_CASE = {
    "": "Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Cbrt Ceil Conj CopySign Cos Cosh Exp Exp2 Expm1 Floor Hypot Imag "
    "IsFinite IsInf IsNan Log Log10 Log1p Log2 LogAddExp LogAddExp2 Maximum Minimum NextAfter Pow Real Round Sign "
    "SignBit Sin Sinh Sqrt Tan Tanh Trunc",
    "nn.": "Relu Sigmoid Softplus",
    "special.": "Beta Erf Erfc Erfinv Gamma Logit Ndtr Ndtri Xlog1py Xlogy",
}
# The functions that take the op's inputs and nothing else.
_FUNCTIONS = {op: prefix + op.lower() for prefix, names in _LOWER_CASE.items() for op in names.split()} | {
    "ClipByValue": "clip",
    "Identity": "copy",
    "Lgamma": "special.gammaln",
    "MatrixDeterminant": "linalg.det",
    "Select": "where",
    "StopGradient": "stop_gradient",
    "TruncateMod": "fmod",
}
# Those that also take its attr `axes`.
_ALONG_AXES = {op: op.lower() for op in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")} | {
    "LogSoftmax": "nn.log_softmax",
    "LogSumExp": "special.logsumexp",
    "Softmax": "nn.softmax",
}


def takes_numbers(signature: Signature) -> bool:
    """Whether the op is written so that a Python number takes the dtype of the other operands."""
    name = signature.schema.name
    return signature.schema.kind == "elementwise" and (name in _OPERATORS or name in _FUNCTIONS)


def expression(signature: Signature, inputs: Sequence[Code], literal: Callable[[Any], str]) -> Code | None:
    """None if the op has no such form. `literal` writes an attr, in which sizes may be unknown."""
    name, attrs, x = signature.schema.name, signature.attrs, inputs[0] if inputs else Code("")

    def call(function: str, *arguments: Any) -> Code:
        return Code(f"ad.{function}({', '.join(map(str, arguments))})")

    if name in _OPERATORS:
        symbol, level = _OPERATORS[name]
        return Code(f"{x.inside(level + (level == COMPARISON))} {symbol} {inputs[1].inside(level + 1)}", level)
    if name in _FUNCTIONS:
        return call(_FUNCTIONS[name], *inputs)
    if name in _ALONG_AXES and attrs["axes"]:
        axes = attrs["axes"]
        everything = len(axes) == signature.inputs[0].ndim and signature.schema.kind == "reduction"
        return call(_ALONG_AXES[name], x, *[f"axis={axes if len(axes) > 1 else axes[0]}"] * (not everything))
    match name:
        case "Neg" | "Invert":
            return Code(("-" if name == "Neg" else "~") + x.inside(POWER), UNARY)
        case "IntegerPow" if signature.type.inexact:
            return Code(f"{x.inside(ATOM)} ** {attrs['exponent']}", POWER)
        case "SechSquared":
            return Code(f"{call('cosh', x)} ** -2", POWER)
        case "OneMinusSquare":
            return Code(f"(1 - {x.inside(PRODUCT)}) * (1 + {x.inside(PRODUCT)})", PRODUCT)
        case "SigmoidSlope":
            return Code(f"{call('nn.sigmoid', x)} * {call('nn.sigmoid', '-' + x.inside(POWER))}", PRODUCT)
        case "Cast":
            return call("astype", x, quoted(attrs["dtype"].name))
        case "Reshape":
            return call("reshape", x, literal(attrs["shape"]))
        case "BroadcastTo" if x.number is not None:
            return filled(literal(attrs["shape"]), x.number)
        case "BroadcastTo":
            return call("broadcast_to", x, literal(attrs["shape"]))
        case "Transpose":
            return Code(f"{x.inside(ATOM)}.T") if attrs["axes"] == (1, 0) else call("transpose", x, attrs["axes"])
        case "Concat":
            return call("concat", f"[{', '.join(map(str, inputs))}]", f"axis={attrs['axis']}")
        case "Cumsum" | "Cumprod":
            return call(name.lower(), x, f"axis={attrs['axis']}", *["reverse=True"] * attrs["reverse"])
        case "Iota":
            return call("arange", literal(attrs["size"]))
        case "Size":
            return call("full", (), literal(attrs["size"]), quoted(signature.type.dtype.name))
        case "Gather":
            return Code(f"{x.inside(ATOM)}[{', '.join([':'] * attrs['axis'] + list(map(str, inputs[1:])))}]")
        case "Slice" if (key := subscript(signature, inputs[1:], literal)) is not None:
            return Code(f"{x.inside(ATOM)}[{key}]")
    return None


def subscript(signature: Signature, starts: Sequence[Code], literal: Callable[[Any], str]) -> str | None:
    """The key of a Slice or SliceUpdate as Python writes it, or None if it cannot."""
    sizes, positions, entries = iter(signature.inputs[0].shape), iter(starts), []
    for entry in signature.attrs["key"]:
        size = None if entry is None else next(sizes)
        if entry is None:
            entries.append("None")
        elif isinstance(entry, str):
            position = next(positions)
            entries.append(str(position if position.number is None else int(position.number)))
        elif (
            not isinstance(entry, tuple) or (type(entry[2]) is not int) or (entry[2] < 0 and type(entry[0]) is not int)
        ):
            return None
        elif entry == (0, size, 1) or entry[1] == 0:
            entries.append(":" if entry[1] == size else ":0")
        else:
            start, length, step = entry
            stop = start + length * step
            if step < 0 and type(stop) is not int:
                return None
            end = "" if stop == size or (step < 0 and stop < 0) else literal(stop)
            entries.append(f"{'' if start == 0 and step > 0 else literal(start)}:{end}" + f":{step}" * (step != 1))
    while entries[1:] and entries[-1] == ":":
        entries.pop()
    return ", ".join(entries) or None


def quoted(text: str) -> str:
    """A string literal, in double quotes if it is plain."""
    return f'"{text}"' if text.isascii() and text.isidentifier() else ascii(text)


def number(x: Any) -> Code:
    """A NumPy scalar as the Python number that gives it back in its dtype."""
    kind = KINDS[x.dtype]
    if kind == "c":
        return Code(f"complex({number(x.real)}, {number(x.imag)})")
    if kind != "f":
        text = repr(x.item())
    elif math.isfinite(x):
        text = repr(float(str(x)) if x.dtype.type(float(str(x))) == x else float(x))
    else:
        text = str(float(x)).replace("nan", "np.nan").replace("inf", "np.inf")
    return Code(text, UNARY if text.startswith("-") else ATOM)


def filled(shape: str, x: Any) -> Code:
    text, dtype = number(x).text, "" if x.dtype == np.float64 else f", {quoted(x.dtype.name)}"
    function = {"0.0": "zeros", "0": "zeros", "1.0": "ones", "1": "ones"}.get(text)
    return Code(f"ad.{function}({shape}{dtype})" if function else f"ad.full({shape}, {text}{dtype})")


def array(x: np.ndarray) -> str:
    """The text of a NumPy array with exactly these values."""

    def nested(part: Any) -> str:
        return f"[{', '.join(map(nested, part))}]" if np.ndim(part) else number(part[()]).text

    if 0 < x.size <= LISTED:
        return f"np.array({nested(x)}, {quoted(x.dtype.name)})"
    encoded = base64.b64encode(x.tobytes()).decode()
    return f'np.frombuffer(b64decode("{encoded}"), {quoted(x.dtype.name)}).reshape({x.shape})'
