"""Orthogonal and spectral factorizations, the pseudo-inverse, and norms.

At repeated values, the rules of `Eigh`, `Eig` and `Svd` hold the basis of each eigenspace still. That is right
only for what does not depend on the basis, so users get their results through `tape.ops.linalg_ties`.
With `vectors=False` these ops give the values alone, faster, and must not be differentiated.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tape.ir import dependence
from tape.ir.attrs import FALSE, TRUE, Attr
from tape.ir.schema import Draw, Schema
from tape.ir.types import Type, broadcast_shapes, complex_dtype, int64, real_dtype, type_of
from tape.ir.validation import need
from tape.ops.kinds import dividing, reduction
from tape.ops.linalg import Sample, matrices, sample_regular, sample_stack, stacked, validate_squares, working_dtype
from tape.ops.shapes import Flags, batch_size, with_batch
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def _sample_separated(draw: Draw, square: bool = False) -> np.ndarray:
    """Matrices of full rank with distinct values, and no zero at which LAPACK would change its signs."""
    rows = draw.size()
    columns = rows if square else draw.size()
    a = draw.array(*sample_stack(draw), rows, columns, low=0.5, high=1)
    return a + (np.eye(rows, columns) * np.arange(4, 4 * columns + 1, 4)).astype(a.dtype)


def _eigh_types(a: Type, *, lower: bool, vectors: bool) -> tuple[Type, ...]:
    a = matrices(a, "eigh", square=True)
    values = type_of(a.shape[:-1], real_dtype(a.dtype))
    return (values, a, a) if vectors else (values,)


def _eig_types(a: Type, *, vectors: bool) -> tuple[Type, ...]:
    dtype = complex_dtype(matrices(a, "eig", square=True).dtype)
    return (type_of(a.shape[:-1], dtype), type_of(a.shape, dtype))[: 1 + vectors]


def _svd_types(a: Type, *, vectors: bool) -> tuple[Type, ...]:
    left, right = _qr_types(matrices(a, "svd"), complete=False)
    values = type_of(right.shape[:-1], real_dtype(right.dtype))
    return (values, left, right) if vectors else (values,)


def _qr_types(a: Type, *, complete: bool) -> tuple[Type, Type]:
    a = matrices(a, "qr")
    *stack, rows, columns = a.shape
    inner = rows if complete else min(rows, columns)
    return a.with_shape((*stack, rows, inner)), a.with_shape((*stack, inner, columns))


# Results: the values, the vectors, and their coupling. That is what the matrix has off its diagonal in their
# basis: zero, but between repeated values its derivative is not.
EIGH = stacked(
    "Eigh",
    _eigh_types,
    arity=1,
    attrs={"lower": TRUE, "vectors": TRUE},
    sample=lambda draw: ([_sample_separated(draw, True)], {"lower": draw.choice([True, False]), "vectors": True}),
)
EIG = stacked(
    "Eig",
    _eig_types,
    arity=1,
    attrs={"vectors": TRUE},
    sample=lambda draw: ([_sample_separated(draw, True)], {"vectors": True}),
)

# Results: the values, then the left vectors as columns and the right ones as rows, one for each value.
SVD = stacked(
    "Svd",
    _svd_types,
    arity=1,
    attrs={"vectors": TRUE},
    sample=lambda draw: ([_sample_separated(draw)], {"vectors": True}),
)
QR = stacked(
    "Qr",
    _qr_types,
    arity=1,
    attrs={"complete": FALSE},
    sample=lambda draw: ([_sample_separated(draw)], {"complete": draw.choice([False, True])}),
)


# The factor of the polar decomposition that has orthonormal columns or rows.
POLAR = stacked(
    "PolarFactor", lambda a: matrices(a, "polar"), arity=1, sample=lambda draw: ([_sample_separated(draw)], {})
)

# From `(p, c)`, the `x` for which `h @ x + x @ h == c`, where `h` is the Hermitian part of `p`.
LYAPUNOV = stacked(
    "HermitianLyapunov",
    lambda p, c: type_of(
        broadcast_shapes(matrices(p, "a Lyapunov equation", True).shape, c.shape), working_dtype(p, c)
    ),
    arity=2,
    linear=[(1,)],
    validate=validate_squares,
    sample=lambda draw: ([p := sample_regular(draw), draw.array(*p.shape)], {}),
)


def _pinv_types(a: Type, cutoff: Type) -> tuple[Type, Type]:
    *stack, rows, columns = matrices(a, "pinv").shape
    return type_of((*stack, columns, rows), working_dtype(a)), type_of(tuple(stack), int64)


def _batch_pinv(inputs: Sequence[Tensor], batched: Flags) -> Any:
    size = batch_size(inputs, batched)
    return apply(PINV, *[with_batch(x, flag, size) for x, flag in zip(inputs, batched, strict=True)])


def _sample_pinv(draw: Draw) -> Sample:
    a = _sample_separated(draw)
    return [a, np.zeros(a.shape[:-2], int64)], {}


# Inputs: the matrices, and for each the fraction of its largest singular value up to which one counts as zero.
# Results: the pseudo-inverses and the ranks. The rule takes those singular values for zeros.
PINV: Schema = Schema(
    "Pinv",
    _pinv_types,
    arity=2,
    operands=lambda a, cutoff: [working_dtype(a), real_dtype(working_dtype(a))],
    depends=dependence.stacks(2, 0),
    batch=_batch_pinv,
    validate=lambda inputs, *_: need(inputs[1].shape == inputs[0].shape[:-2], "it takes one cutoff for each matrix"),
    sample=_sample_pinv,
)


def _sample_norm(draw: Draw) -> Sample:
    x = draw.array(*draw.shape(min_rank=1, min_size=1), low=0.1) * draw.choice([1, -1])
    return [x], {"axes": draw.choice([(0,), tuple(range(x.ndim))]), "p": draw.choice([2.0, 3.0, 0.5, -1.0])}


# Of real numbers, to a finite power `p`.
NORM = reduction(
    "Norm",
    dividing,
    attrs={"p": Attr("nonzero", 2.0)},
    validate=lambda inputs, *_: need(inputs[0].kind != "c", "take the Abs of a complex number first"),
    sample=_sample_norm,
    complex=False,
)
