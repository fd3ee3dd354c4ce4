"""A jaxpr as our own ops, so that it can run on NumPy with nothing compiled, and the checker can see inside it."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.arrays import tile
from autodiff.linalg import cholesky, solve_triangular
from autodiff.transforms.control_flow import cond, scan, while_loop
from tape import ops
from tape.ir.types import Shape, int64
from tape.recorder.tensor import Tensor


def record_jaxpr(jaxpr: Any, *inputs: Any) -> list[Tensor]:
    """The results of a jaxpr, closed or not. It raises NotImplementedError on a primitive that has no counterpart."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values: dict[Any, Tensor] = {}
    literal = importlib.import_module("jax.extend.core").Literal  # late: it adds 50 ms to an import

    def value(atom: Any) -> Tensor:
        return _typed(np.asarray(atom.val), atom) if isinstance(atom, literal) else values[atom]

    def define(variables: Sequence[Any], results: Sequence[Any]) -> None:
        values.update((variable, _typed(x, variable)) for variable, x in zip(variables, results, strict=True))

    define([*jaxpr.constvars, *jaxpr.invars], [*map(np.asarray, constants), *inputs])
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(value, equation.invars))
        if equation.outvars and not any(x.aval.size for x in equation.outvars):
            define(equation.outvars, [0] * len(equation.outvars))
            continue
        if name in _PLAIN:
            result = _PLAIN[name](*operands)
        elif name in _WITH_PARAMETERS:
            result = _WITH_PARAMETERS[name](*operands, **equation.params, results=[x.aval for x in equation.outvars])
        else:
            raise NotImplementedError(name)
        define(equation.outvars, result if equation.primitive.multiple_results else [result])
    return list(map(value, jaxpr.outvars))


def _typed(x: Any, atom: Any) -> Tensor:
    return ops.expanded(ops.cast(ops.asarray(x), np.dtype(atom.aval.dtype)), atom.aval.shape)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.type.inexact else (x - ops.fmod(x, y)) // y


def _select(which: Tensor, *cases: Tensor) -> Tensor:
    return functools.reduce(lambda result, i: ops.where(which == i, cases[i], result), range(1, len(cases)), cases[0])


def _polygamma(order: Tensor, x: Tensor) -> Tensor:
    higher = (-1.0) ** (order + 1) * ops.gamma(order + 1) * ops.zeta(order + 1, x)
    return ops.where(order == 0, ops.polygamma(0, x), higher)


def _round(x: Tensor, *, rounding_method: int, **_: Any) -> Tensor:
    away_from_zero = ops.trunc(x) + ops.trunc(2 * (x - ops.trunc(x)))
    return ops.round(x) if rounding_method else away_from_zero


def _broadcast(x: Tensor, *, shape: Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return ops.reshaped(x, tuple(sizes.get(axis, 1) for axis in range(len(shape))))


def _reshape(x: Tensor, *, results: Any, dimensions: Any = None, **_: Any) -> Tensor:
    return ops.reshaped(x if dimensions is None else ops.permute_dims(x, dimensions), results[0].shape)


def _slice(x: Tensor, *, start_indices: Any, strides: Any, results: Any, **_: Any) -> Tensor:
    return ops.slice_(x, tuple(zip(start_indices, results[0].shape, strides or [1] * x.ndim, strict=True)))


def _split(x: Tensor, *, sizes: Sequence[int], axis: int, **_: Any) -> list[Tensor]:
    return [ops.slice_along(x, axis, int(sum(sizes[:i])), int(size)) for i, size in enumerate(sizes)]


def _pad(x: Tensor, value: Tensor, *, padding_config: Any, results: Any, **_: Any) -> Tensor:
    """Negative padding crops, so pad by the positive part and then slice."""
    key, shape, kept = [], [], []
    for (low, high, gap), size, length in zip(padding_config, x.shape, results[0].shape, strict=True):
        key.append((max(low, 0), size, gap + 1))
        shape.append(length - min(low, 0) - min(high, 0))
        kept.append((-min(low, 0), length, 1))
    return ops.slice_(ops.slice_update(ops.expanded(value, tuple(shape)), x, tuple(key)), tuple(kept))


def _window(shape: Shape, sizes: Shape, starts: Sequence[Tensor]) -> list[Tensor]:
    clamped = [
        ops.clip(ops.cast(start, int64), 0, n - size) for start, n, size in zip(starts, shape, sizes, strict=True)
    ]
    return [start + ops.positions(sizes, axis) for axis, start in enumerate(clamped)]


def _places(x: Tensor, indices: Tensor, shape: Shape, numbers: Sequence[Any], sizes: Any) -> tuple[Tensor, Tensor]:
    """For each element that a gather reads or a scatter writes, its clamped place in `x.ravel()`, and if it fits."""
    window_axes, dropped, indexed, batch_axes, index_batch_axes = numbers
    others = [axis for axis in range(len(shape)) if axis not in window_axes]
    spread = tuple(1 if axis in window_axes else size for axis, size in enumerate(shape))
    windows, place, fits = iter(window_axes), ops.zeros(shape, int64), ops.ones((), bool)
    for axis, length in enumerate(x.shape):
        place, size = place * length, 1
        if axis in batch_axes:
            place = place + ops.positions(shape, others[index_batch_axes[batch_axes.index(axis)]])
        elif axis not in dropped:
            window = next(windows)
            place, size = place + ops.positions(shape, window), shape[window]
        if axis in indexed:
            start = ops.reshaped(ops.cast(indices[..., indexed.index(axis)], int64), spread)
            clamped = ops.clip(start, 0, length - (size if sizes is None else sizes[axis]))
            place, fits = place + clamped, fits & (clamped == start)
    return place, fits


def _gather(
    x: Tensor, indices: Tensor, *, dimension_numbers: Any, slice_sizes: Shape, mode: Any, results: Any, **others: Any
) -> Tensor:
    place, fits = _places(x, indices, results[0].shape, dimension_numbers, slice_sizes)
    picked = ops.gather(ops.reshaped(x, (x.size,)), [place])
    return ops.where(fits, picked, np.asarray(others["fill_value"], x.dtype)) if mode.name == "FILL_OR_DROP" else picked


def _scatter(add: bool, x: Tensor, indices: Tensor, updates: Tensor, *, mode: Any, **others: Any) -> Tensor:
    place, fits = _places(x, indices, updates.shape, others["dimension_numbers"], None)
    place = place if mode.name == "CLIP" else ops.where(fits, place, x.size)  # what is dropped goes to a spare element
    written = ops.scatter(ops.pad(ops.reshaped(x, (x.size,)), [(0, 1)]), updates, [place], 0, add)
    return ops.reshaped(ops.slice_along(written, 0, 0, x.size), x.shape)


def _dot(x: Tensor, y: Tensor, *, dimension_numbers: Any, results: Any, **_: Any) -> Tensor:
    def as_matrices(a: Tensor, summed: Sequence[int], batch: Sequence[int]) -> Tensor:
        groups = [batch, [axis for axis in range(a.ndim) if axis not in (*summed, *batch)], summed]
        ordered = ops.permute_dims(ops.cast(a, results[0].dtype), [axis for group in groups for axis in group])
        return ops.reshaped(ordered, tuple(math.prod(a.shape[axis] for axis in group) for group in groups))

    left, right = map(as_matrices, (x, y), *dimension_numbers)
    return ops.reshaped(left @ ops.matrix_transpose(right), results[0].shape)


def _running(combine: Callable[..., Tensor], x: Tensor, *, axis: int, reverse: bool, **_: Any) -> Tensor:
    """A running reduction in a logarithmic number of steps."""
    size, span = x.shape[axis], 1
    while span < size:
        pairs = combine(ops.slice_along(x, axis, 0, size - span), ops.slice_along(x, axis, span, size - span))
        done = ops.slice_along(x, axis, size - span if reverse else 0, span)
        x, span = ops.concat([pairs, done] if reverse else [done, pairs], axis), 2 * span
    return x


def _sort(*operands: Tensor, dimension: int, num_keys: int, **_: Any) -> Sequence[Tensor]:
    for key in reversed(range(num_keys)):
        order = ops.argsort(operands[key], axis=dimension)
        operands = tuple(ops.picked(x, order, dimension) for x in operands)
    return operands


def _top_k(x: Tensor, *, k: int, axis: int = -1, **_: Any) -> list[Tensor]:
    order = ops.slice_along(ops.argsort(x, axis=axis, descending=True), axis % x.ndim, 0, k)
    return [ops.picked(x, order, axis % x.ndim), order]


def _lu(a: Tensor, **_: Any) -> list[Tensor]:
    """Gaussian elimination with partial pivoting: the factors, the pivots and the permutation."""
    rows, columns = ops.iota(a.shape[-2]), ops.iota(a.shape[-1])
    permutation, pivots = ops.expanded(rows, a.shape[:-1]), []
    for k in range(min(a.shape[-2:])):
        pivots.append(pivot := ops.argmax(ops.where(rows >= k, ops.abs(a[..., k]), -1), -1, keepdims=True))
        swap = ops.where(rows == k, pivot, ops.where(rows == pivot, k, rows))
        a, permutation = ops.picked(a, swap[..., None], a.ndim - 2), ops.picked(permutation, swap, a.ndim - 2)
        factors = (a[..., k] / ops.where(a[..., k, k] == 0, 1, a[..., k, k])[..., None])[..., None]
        below = ops.where(columns > k, a - factors * a[..., k, None, :], ops.where(columns == k, factors, a))
        a = ops.where((rows > k)[:, None], below, a)
    return [a, ops.concat(pivots, -1), permutation]


def _triangular_solve(a: Tensor, b: Tensor, *, left_side: bool, lower: bool, transpose_a: bool, **others: Any) -> Any:
    a = ops.conj(a) if others["conjugate_a"] else a
    if transpose_a == left_side:
        a, lower = ops.matrix_transpose(a), not lower
    options = {"lower": lower, "unit_diagonal": others["unit_diagonal"], "check_finite": False}
    solved = solve_triangular(a, b if left_side else ops.matrix_transpose(b), **options)
    return solved if left_side else ops.matrix_transpose(solved)


def _linear_solve(*operands: Tensor, const_lengths: Any, jaxprs: Any, **_: Any) -> list[Tensor]:
    start = const_lengths.matvec + const_lengths.vecmat
    return record_jaxpr(jaxprs.solve, *operands[start : start + const_lengths.solve], *operands[sum(const_lengths) :])


def _scan(*operands: Tensor, jaxpr: Any, **others: Any) -> list[Tensor]:
    if "ft_in" in others:  # JAX 0.12 describes the constants, the carries and the rows as three trees
        num_consts, num_carry, _ = (len(list(part)) for part in others["ft_in"].unpack())
    else:
        num_consts, num_carry = others["num_consts"], others["num_carry"]

    def step(carry: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = record_jaxpr(jaxpr, *operands[:num_consts], *carry, *xs)
        return results[:num_carry], results[num_carry:]

    end = num_consts + num_carry
    carry, ys = scan(step, [*operands[num_consts:end]], [*operands[end:]], others["length"], others["reverse"])
    return [*carry, *ys]


def _while(*operands: Tensor, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, **others: Any) -> list[Tensor]:
    end = cond_nconsts + others["body_nconsts"]
    return while_loop(
        lambda carry: record_jaxpr(cond_jaxpr, *operands[:cond_nconsts], *carry)[0],
        lambda carry: record_jaxpr(body_jaxpr, *operands[cond_nconsts:end], *carry),
        list(operands[end:]),
    )


def _switch(index: Tensor, *operands: Tensor, branches: Sequence[Any], **_: Any) -> list[Tensor]:
    first = functools.partial(record_jaxpr, branches[0], *operands)
    if len(branches) == 1:
        return first()
    return cond(index == 0, first, lambda: _switch(index - 1, *operands, branches=branches[1:]))


def _reduction(function: Callable[..., Tensor], of_nothing: float | None = None) -> Callable[..., Any]:
    return lambda x, *, axes, **_: function(x, tuple(axes)) if x.size or of_nothing is None else of_nothing


def _call(parameter: str) -> Callable[..., list[Tensor]]:
    return lambda *operands, **parameters: record_jaxpr(parameters[parameter], *operands)


_SAME_NAME = (
    "abs acos acosh add asin asinh atan atan2 atanh cbrt ceil conj cos cosh erf erfc exp exp2 expm1 floor imag log "
    "log1p log2 nextafter pow real sign sin sinh sqrt square tan tanh zeta"
)

# The primitives whose parameters do not change their values. Each result is cast and broadcast to its type afterwards.
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient", "name"], lambda x: x),
    "add_any": ops.add,
    "and": ops.bitwise_and,
    "bessel_i0e": ops.i0e,
    "bessel_i1e": ops.i1e,
    "clamp": lambda low, x, high: ops.clip(x, low, high),
    "complex": ops.complex_,
    "digamma": functools.partial(ops.polygamma, 0),
    "div": _divide,
    "cholesky": cholesky,
    "dynamic_update_slice": lambda x, part, *starts: ops.scatter(x, part, _window(x.shape, part.shape, starts)),
    "eq": ops.equal,
    "erf_inv": ops.erfinv,
    "fmuladd": lambda x, y, z: x * y + z,
    "ge": ops.greater_equal,
    "gt": ops.greater,
    "igamma": ops.gammainc,
    "igammac": ops.gammaincc,
    "is_finite": ops.isfinite,
    "le": ops.less_equal,
    "le_to": lambda x, y: (x <= y) | (y != y),  # "to" is total order, in which NaN comes last
    "lgamma": ops.gammaln,
    "logistic": ops.sigmoid,
    "lt": ops.less,
    "lt_to": lambda x, y: (x < y) | ((y != y) & (x == x)),
    "max": ops.maximum,
    "min": ops.minimum,
    "mul": ops.multiply,
    "ne": ops.not_equal,
    "neg": ops.negative,
    "not": ops.bitwise_invert,
    "one_minus_square": ops.one_minus_square,
    "or": ops.bitwise_or,
    "polygamma": _polygamma,
    "polynomial": lambda x, *terms: functools.reduce(lambda total, term: total * x + term, reversed(terms)),
    "regularized_incomplete_beta": ops.betainc,
    "rem": ops.fmod,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "select_n": _select,
    "sub": ops.subtract,
    "xor": ops.bitwise_xor,
}

# These also take the primitive's parameters, and the types of its `results`.
_WITH_PARAMETERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["jit", "remat2"], _call("jaxpr")),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], _call("call_jaxpr")),
    "argmax": lambda x, *, axes, **_: ops.argmax(x, axes[0]),
    "argmin": lambda x, *, axes, **_: ops.argmin(x, axes[0]),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension, **_: ops.concat(parts, dimension),
    "cond": _switch,
    "cumlogsumexp": functools.partial(_running, ops.logaddexp),
    "cummax": functools.partial(_running, ops.maximum),
    "cummin": functools.partial(_running, ops.minimum),
    "cumprod": lambda x, *, axis, reverse, **_: ops.cumprod(x, axis, reverse=reverse),
    "cumsum": lambda x, *, axis, reverse, **_: ops.cumsum(x, axis, reverse=reverse),
    "custom_linear_solve": _linear_solve,
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes, **_: ops.gather(x, _window(x.shape, slice_sizes, starts)),
    "empty2": lambda **_: 0,
    "gather": _gather,
    "integer_pow": lambda x, *, y, **_: x**y,
    "iota": lambda *, shape, dimension, **_: ops.positions(shape, dimension),
    "lu": _lu,
    "pad": _pad,
    "platform_index": lambda *, platforms, **_: next(i for i, p in enumerate(platforms) if p is None or "cpu" in p),
    "reduce_and": _reduction(ops.all),
    "reduce_max": _reduction(ops.max, -math.inf),
    "reduce_min": _reduction(ops.min, math.inf),
    "reduce_or": _reduction(ops.any),
    "reduce_prod": _reduction(ops.prod),
    "reduce_sum": _reduction(ops.sum),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions, **_: ops.flip(x, tuple(dimensions)),
    "round": _round,
    "scan": _scan,
    "scatter": functools.partial(_scatter, False),
    "scatter-add": functools.partial(_scatter, True),
    "slice": _slice,
    "sort": _sort,
    "split": _split,
    "squeeze": lambda x, *, results, **_: ops.reshaped(x, results[0].shape),
    "stack": lambda *parts, axis, **_: ops.stack(parts, axis),
    "tile": lambda x, *, reps, **_: tile(x, reps),
    "top_k": _top_k,
    "transpose": lambda x, *, permutation, **_: ops.permute_dims(x, permutation),
    "triangular_solve": _triangular_solve,
    "unstack": lambda x, *, axis, **_: list(ops.moveaxis(x, axis, 0)),
    "while": _while,
}
