"""The methods of a ufunc, such as `reduce` and `at`, composed from our function for it."""

import functools
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import autodiff
from autodiff.arrays.operands import along, concrete
from autodiff.arrays.writing import write
from tape import ops
from tape.ir.types import as_axes
from tape.ops import keys
from tape.ops.sorting import lines
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

Function = Callable[..., Any]

REDUCTIONS = {
    np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min", np.logical_and: "all",
    np.logical_or: "any",
}  # fmt: skip
_SCANS = {np.add: ops.cumsum, np.multiply: ops.cumprod}
_ASSOCIATIVE = {
    *REDUCTIONS, np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.hypot, np.logical_xor, np.bitwise_and,
    np.bitwise_or, np.bitwise_xor,
}  # fmt: skip


def _call(ufunc: np.ufunc, function: Function, *inputs: Any, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if dtype is not None or casting != "same_kind":  # NumPy says which dtypes to compute in, or raises
        given = [type(x) if type(x) in (int, float, complex) else as_tensor(x).dtype for x in inputs]
        wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
        dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=wanted, casting=casting)
        inputs = tuple(ops.asarray(x, dtype) for x, dtype in zip(inputs, dtypes, strict=False))
    return function(*inputs)


def _outer(ufunc: np.ufunc, function: Function, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    return _call(ufunc, function, ops.reshaped(a, a.shape + (1,) * b.ndim), b, **options)


def _accumulate(ufunc: np.ufunc, function: Function, x: Any, axis: int = 0, dtype: Any = None) -> Tensor:
    if ufunc in _SCANS:
        return _SCANS[ufunc](x, axis, dtype)
    x, axis = lines(ops.array(x, dtype), axis)
    length = x.shape[axis]
    if ufunc not in _ASSOCIATIVE and length > 1:
        return ops.stack(list(accumulate(ops.moveaxis(x, axis, 0), function)), axis)
    reach = 1
    while reach < length:
        joined = function(x[along(axis, slice(-reach))], x[along(axis, slice(reach, None))])
        x = ops.concat([x[along(axis, slice(reach))], joined], axis)
        reach *= 2
    return x


def _reduce(
    ufunc: np.ufunc,
    function: Function,
    x: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    **options: Any,
) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim) if x.ndim else ()
    if ufunc in REDUCTIONS:
        options |= {"dtype": dtype} if ufunc in _SCANS else {}
        x = x if dtype is None else ops.asarray(x, dtype)
        return getattr(autodiff.arrays, REDUCTIONS[ufunc])(x, axes, keepdims=keepdims, **options)
    others = tuple(size for a, size in enumerate(x.shape) if a not in axes)
    rows = ops.reshape(ops.moveaxis(ops.asarray(x, dtype), axes, range(len(axes))), (ops.count(x.shape, axes), *others))
    initial = options.get("initial", ufunc.identity if len(rows) == 0 else None)
    if initial is not None:
        rows = ops.concat([ops.full_like(rows, initial, shape=(1, *others)), rows])
    if len(rows) == 0:
        raise ValueError(f"{ufunc.__name__}.reduce over an empty axis has no value")
    while ufunc in _ASSOCIATIVE and len(rows) > 2:
        half = len(rows) // 2
        rows = ops.concat([function(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return ops.reshape(functools.reduce(function, rows), ops.kept_shape(x.shape, axes) if keepdims else others)


def _reduceat(ufunc: np.ufunc, function: Function, x: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Tensor:
    x, axis = lines(x, axis)
    starts = concrete(ops.checked_index(indices, x.shape[axis], wrap=False)).tolist()
    parts = [x[along(axis, slice(start, max(stop, start + 1)))] for start, stop in pairwise([*starts, x.shape[axis]])]
    return ops.stack([_reduce(ufunc, function, part, axis, dtype) for part in parts], axis)


def _at(ufunc: np.ufunc, function: Function, x: Tensor, key: Any, *values: Any) -> None:
    if ufunc in (np.add, np.subtract):
        return write(x, key, values[0] if ufunc is np.add else ops.negative(values[0]), add=True)
    if ufunc in (np.maximum, np.minimum) and x.type.kind != "c":
        return write(x, ..., keys.with_extremum(x, key, values[0], largest=ufunc is np.maximum))
    places = concrete(ops.reshaped(ops.iota(x.size), x.shape)[key])
    operands = [ops.broadcast_to(v, places.shape).reshape(places.size) for v in values]
    flat, places, waiting = ops.reshape(x, x.size), places.ravel(), np.arange(places.size)
    while waiting.size:  # each round takes the first remaining operand for every place
        first = np.unique(places[waiting], return_index=True)[1]
        turn, waiting = waiting[first], np.delete(waiting, first)
        flat = keys.written(flat, places[turn], function(flat[places[turn]], *[v[turn] for v in operands]))
    return write(x, ..., ops.reshape(flat, x.shape))


# Each method, and the options that it takes besides `out`.
METHODS: dict[str, tuple[Function, set[str]]] = {
    "__call__": (_call, {"dtype", "casting"}),
    "outer": (_outer, {"dtype", "casting"}),
    "reduce": (_reduce, {"axis", "dtype", "keepdims", "initial"}),
    "accumulate": (_accumulate, {"axis", "dtype"}),
    "reduceat": (_reduceat, {"axis", "dtype"}),
    "at": (_at, set()),
}
