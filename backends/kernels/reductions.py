import functools
import math
from operator import methodcaller
from typing import Any

import numpy as np

from backends.kernels.reductions_numpy import FEW, LARGE, SHORT, SMALL, by_slices, reduced, summed
from backends.kernels.shapes import shared
from backends.registry import NUMPY, XLA, Array, Bound, barrier, binder, by_platform
from tape.ir.schema import Signature
from tape.ir.types import Shape
from tape.ops import count

_UFUNCS: dict[str, np.ufunc] = {"Max": np.maximum, "Min": np.minimum, "All": np.logical_and, "Any": np.logical_or}


def _is_large(signature: Signature) -> bool:
    (x,) = signature.inputs
    return type(x.size) is int and x.size >= LARGE


def _by_slices(xp: Any, combine: np.ufunc, signature: Signature) -> Bound | None:
    """A large reduction over a few elements, as elementwise ops. On a CPU, short inner loops are slow."""
    shape, axes = signature.inputs[0].shape, signature.attrs["axes"]
    if not (_is_large(signature) and 1 < count(shape, axes) <= FEW):
        return None
    return lambda x: barrier(by_slices(getattr(xp, combine.__name__), x, axes))


@binder(*_UFUNCS, backend=NUMPY, passes=2, any_size=True)
def reduce(xp: Any, signature: Signature) -> Bound:
    ufunc, axes = _UFUNCS[signature.schema.name], signature.attrs["axes"]
    if signature.schema.selects and axes and not signature.type.ndim and signature.inputs[0].size <= 1024:
        place = np.ndarray.argmax if ufunc is np.maximum else np.ndarray.argmin  # a third of `reduce`'s overhead
        return lambda x: x.flat[place(x)]
    return lambda x: reduced(ufunc, x, axes)


@binder("All", "Any", backend=XLA)
def all_or_any(xp: Any, signature: Signature) -> Bound:
    return lambda x: getattr(xp, signature.schema.name.lower())(x, signature.attrs["axes"])


@binder("Sum", passes=2, any_size=lambda xp, x, axes: summed(x, axes))
def total(xp: Any, signature: Signature) -> Bound:
    x, axes = signature.inputs[0], signature.attrs["axes"]
    if xp is np:
        return _summing(x.shape, axes, signature.operands[0])
    sliced = _by_slices(xp, np.add, signature) if len(axes) > 1 else None
    folded = functools.partial(_folded_sum, xp, axes) if axes and _is_large(signature) else None
    return by_platform(lambda x: xp.sum(x, axes), cpu=sliced or folded)


def _summing(shape: Shape, axes: tuple[int, ...], dtype: np.dtype) -> Bound:
    """`summed`, with the choice made ahead for a small vector or matrix, whose sum takes less time than choosing."""
    if dtype.char in "fd" and len(shape) <= 2 and len(axes) == 1 and 0 < math.prod(shape) <= SMALL:
        if (size := shape[axes[0]]) <= SHORT:
            ones = shared(1, dtype, size)
            return ones.dot if axes == (0,) else lambda x: x.dot(ones)
    return lambda x: summed(x, axes)


def _folded_sum(xp: Any, axes: tuple[int, ...], x: Array) -> Array:
    """XLA's CPU reductions first write out their operand, and every array that it is a product of.

    Adding slices does fuse with what makes the operand, and leaves an eighth as much to write: the gradient of a
    Gaussian mixture runs four times faster.
    """
    axis, size = axes[0], x.shape[axes[0]]
    parts = size if size <= 16 else next(count for count in (8, 5, 7, 6, 4, 3, 2, 1) if size % count == 0)
    if axis == x.ndim - 1 and 16 < size < 128:
        parts = 1
    terms = xp.split(x, parts, axis)
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) // 2 * 2 :]
    if parts == size and len(axes) == 1:
        return xp.squeeze(terms[0], axis)
    return xp.sum(barrier(terms[0]), axes)


@binder("Mean", passes=3, any_size=lambda xp, x, axes: summed(x, axes) / count(x.shape, axes))
def mean(xp: Any, signature: Signature) -> Bound:
    size, add = count(signature.inputs[0].shape, signature.attrs["axes"]), total(xp, signature)
    return lambda x: add(x) / size


@binder("Max", "Min", backend=XLA)
def max_or_min(xp: Any, signature: Signature) -> Bound:
    name, axes = signature.schema.name, signature.attrs["axes"]

    def extremum(x: Array) -> Array:
        result = getattr(xp, name.lower())(x, axes)
        # With its default options, as in an exported program, XLA can skip NaN.
        return xp.where(xp.any(xp.isnan(x), axes), xp.nan, result) if signature.type.kind == "f" else result

    return by_platform(
        extremum, cpu=_by_slices(xp, _UFUNCS[name], signature) or _folded(xp, _UFUNCS[name], signature, extremum)
    )


def _folded(xp: Any, combine: np.ufunc, signature: Signature, finish: Bound) -> Bound | None:
    """XLA's CPU reduction along the last axis is not vectorised, so that is shortened first. Slices may overlap."""
    (type_,) = signature.inputs
    if not (_is_large(signature) and type_.ndim - 1 in signature.attrs["axes"] and type_.shape[-1] > 32):
        return None

    def function(x: Array) -> Array:
        while (size := x.shape[-1]) > 8:
            width = -(-size // 8)
            starts = [min(start, size - width) for start in range(0, size, width)]
            x = barrier(functools.reduce(getattr(xp, combine.__name__), [x[..., i : i + width] for i in starts]))
        return finish(x)

    return function


@binder("ArgMax", "ArgMin", passes=2, any_size=True)
def position(xp: Any, signature: Signature) -> Bound:
    name, (axis,) = signature.schema.name.lower(), signature.attrs["axes"]
    if xp is np or signature.inputs[0].kind != "c":
        return methodcaller(name, axis)

    def of_complex(x: Array) -> Array:
        nan, best = xp.isnan(x), x == getattr(xp, name.removeprefix("arg"))(x, axis, keepdims=True)
        return xp.where(nan.any(axis, keepdims=True), nan, best).argmax(axis)

    return of_complex
