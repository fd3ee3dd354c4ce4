"""Linear systems, determinants, Cholesky and the exponential. Ops take stacks of matrices, which broadcast.

An op with the attr `line` fails on a matrix that has no answer. Without it, that matrix gives NaN or infinity.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tape.ir import dependence
from tape.ir.attrs import FALSE, TRUE
from tape.ir.dependence import Reads
from tape.ir.schema import Draw, Schema, Signature
from tape.ir.types import HALVES, Shape, Type, broadcast_shapes, float32, promote, real_dtype, type_of
from tape.ir.validation import NonNegative, need
from tape.ops.arithmetic import conj
from tape.ops.creation import iota
from tape.ops.kinds import dividing
from tape.ops.shapes import Flags, align_batch, reshaped
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__: list[str] = []

Sample = tuple[list[Any], dict[str, Any]]

int32 = np.dtype(np.int32)
SHARED_ORDER = 48  # below this, factoring a matrix again takes less time than passing its factors on


def working_dtype(*types: Type) -> np.dtype:
    """The dtype of a result in `numpy.linalg`, where integers count as float64."""
    return promote(*[type_of((), dividing(type_)) for type_ in types])


def precision(dtype: np.dtype) -> float:
    """The rounding unit of the arithmetic that LAPACK does on this dtype."""
    return float(np.finfo(float32 if dtype in HALVES else dtype).eps)


def matrices(a: Type, name: str, square: bool = False) -> Type:
    """The type in which `name` works on `a`, which must be a matrix or a stack of them."""
    if a.ndim < 2:
        raise LinAlgError(f"{name} needs a matrix or a stack of matrices, and got {a}")
    if square and a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"{name} needs square matrices, and got {a}")
    return type_of(a.shape, working_dtype(a))


def stacked(name: str, infer: Any, **traits: Any) -> Schema:
    """An op on stacks of matrices, for which a batch is one more axis of the stack."""
    traits.setdefault("batch", lambda inputs, batched, **attrs: apply(schema, *align_batch(inputs, batched), **attrs))
    traits.setdefault("operands", lambda *types: [working_dtype(*types)] * len(types))
    traits.setdefault("depends", dependence.stacks(2))
    schema: Schema = Schema(name, infer, **traits)
    return schema


def sample_stack(draw: Draw) -> Shape:
    return draw.choice([(), (draw.size(),)])


def sample_regular(draw: Draw) -> np.ndarray:
    """Square matrices whose diagonals dominate: well conditioned, and positive definite in either triangle."""
    n = draw.size()
    a = draw.array(*sample_stack(draw), n, n, low=-1, high=1)
    return a + (2 * n + 1) * np.eye(n, dtype=a.dtype)


def _sample_system(draw: Draw, *flags: str) -> Sample:
    a = sample_regular(draw)
    n = a.shape[-1]
    b = draw.array(*draw.choice([(n,), (n, draw.size()), (2, 1, n, draw.size())]))
    return [a, b], {flag: draw.choice([False, True]) for flag in flags}


def _solution_type(a: Type, b: Type, *factors: Type, **attrs: Any) -> Type:
    matrices(a, "solving a system", square=True)
    if not b.ndim or b.shape[-2:][0] != a.shape[-1]:
        hint = " For a stack of vectors, pass b[..., None]." if b.shape[-1:] == a.shape[-1:] else ""
        raise ValueError(f"cannot solve {a} @ x = {b}: the right side needs {a.shape[-1]} rows.{hint}")
    return type_of((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), working_dtype(a, b))


def _batch_system(schema: Schema, inputs: Sequence[Tensor], batched: Flags, attrs: dict[str, Any]) -> Tensor:
    a, b, *factors = inputs
    vector = b.ndim - batched[1] == 1
    system = align_batch([a, reshaped(b, (*b.shape, 1)) if vector else b], batched[:2])
    x = apply(schema, *system, *([] if batched[0] or any(batched[2:]) else factors), **attrs)
    return reshaped(x, x.shape[:-1]) if vector else x


def validate_squares(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    size = inputs[0].shape[-1:]
    need(all(t.inexact and t.ndim > 1 and t.shape[-2:] == size * 2 for t in inputs), "it takes square float matrices")


def _system_depends(op: Signature) -> list[Reads]:
    """A column of the solution depends on its matrix, and on one column of the right side."""
    a, b, *factors = dependence.stacks(2, min(op.inputs[1].ndim, 2), 2, 1)(op)
    return [a, b if len(b) == 1 else (*b[:-1], op.type.ndim - 1), *factors]


# The packed factors of one matrix and its pivots, as LAPACK has them.
LU = Schema(
    "Lu",
    lambda a: (matrices(a, "lu", square=True), type_of(a.shape[:-1], int32)),
    arity=1,
    differentiable=False,
    validate=validate_squares,
    sample=lambda draw: ([draw.array(n := draw.size(1), n)], {}),
)

# Inputs: `a`, then `b`, which is a vector or matrices. The results of `Lu(a)` may follow, to save their work.
SOLVE: Schema = Schema(
    "Solve",
    _solution_type,
    operands=lambda a, b, *factors: [working_dtype(a, b)] * 2 + [type_.dtype for type_ in factors],
    linear=[(1,)],
    batch=lambda inputs, batched, **attrs: _batch_system(SOLVE, inputs, batched, attrs),
    depends=_system_depends,
    can_fail=True,
    attrs={"adjoint": FALSE, "check": TRUE},
    validate=lambda inputs, *_: need(len(inputs) in (2, 4), "it takes a matrix and a right side"),
    sample=lambda draw: _sample_system(draw, "adjoint"),
)

TRIANGULAR_SOLVE: Schema = stacked(
    "TriangularSolve",
    _solution_type,
    arity=2,
    linear=[(1,)],
    batch=lambda inputs, batched, **attrs: _batch_system(TRIANGULAR_SOLVE, inputs, batched, attrs),
    depends=_system_depends,
    can_fail=True,
    attrs={"lower": TRUE, "unit_diagonal": FALSE, "check": FALSE},
    sample=lambda draw: _sample_system(draw, "lower", "unit_diagonal"),
)


def adjoint(a: Tensor) -> Tensor:
    """The conjugate transpose."""
    return conj(a.mT) if a.type.kind == "c" else a.mT


def hermitian_part(a: Tensor) -> Tensor:
    return (a + adjoint(a)) * 0.5


def as_row(x: Tensor) -> Tensor:
    """`x[..., None, :]`, at a fifth of the cost."""
    return reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))


def depth(a: Tensor) -> Tensor:
    """How far below the diagonal each element of a matrix is."""
    return iota(a.shape[-2])[:, None] - iota(a.shape[-1])


def triangular_solve(a: Tensor, b: Tensor, *, lower: bool) -> Tensor:
    """`inv(a) @ b` from one triangle of `a`, unchecked."""
    return apply(TRIANGULAR_SOLVE, a, b, lower=lower, unit_diagonal=False)


def _on_regular(name: str, infer: Any, **traits: Any) -> Schema:
    return stacked(name, infer, arity=1, sample=lambda draw: ([sample_regular(draw)], {}), **traits)


def _determinant_type(a: Type) -> Type:
    return matrices(a, "a determinant", square=True).with_shape(a.shape[:-2])


def _slogdet_types(a: Type) -> tuple[Type, Type]:
    sign = _determinant_type(a)
    return sign, type_of(sign.shape, real_dtype(sign.dtype))


def _sample_derivative(draw: Draw) -> Sample:
    stack, n = sample_stack(draw), draw.size()
    return [draw.array(*draw.choice([stack, ()]), n, n, low=0.5, high=1) for _ in range(draw.choice([1, 2, 3]))], {}


INV = _on_regular(
    "MatrixInverse", lambda a, **attrs: matrices(a, "inv", square=True), can_fail=True, attrs={"check": TRUE}
)
CHOLESKY = _on_regular(
    "Cholesky", lambda a, **attrs: matrices(a, "cholesky", square=True), can_fail=True, attrs={"check": TRUE}
)
SLOGDET = _on_regular("LogMatrixDeterminant", _slogdet_types)
# The same from the results of `Lu`. The optimiser puts it in where a program needs those anyway.
FACTORED_SLOGDET = Schema("FactoredSlogdet", lambda lu, pivots: _slogdet_types(lu), listed=False)
DET = _on_regular("MatrixDeterminant", _determinant_type)


def _sample_near_identity(draw: Draw) -> Sample:
    """Small, since the checker's derivatives double the size three more times."""
    n = draw.choice([0, 1, 2])
    a = draw.array(*draw.choice([(), (1,)]), n, n, low=-0.1, high=0.1)
    return [a + np.eye(n, dtype=a.dtype), *[draw.array(n, n) for _ in range(draw.choice([0, 1]))]], {}


def _with_derivatives(name: str, function: str, **traits: Any) -> Schema:
    """A function of the first input, differentiated along each of the others. Its derivative takes one input more."""

    def infer(a: Type, *directions: Type) -> Type:
        shape = broadcast_shapes(matrices(a, function, square=True).shape, *[x.shape for x in directions])
        return type_of(shape, working_dtype(a, *directions))

    traits.setdefault("sample", _sample_derivative)
    return stacked(name, infer, linear=[(index,) for index in range(1, 32)], **traits)


COFACTORS = _with_derivatives(
    "Cofactors", "cofactors", validate=validate_squares
)  # the derivative of `det` in each element
EXPM = _with_derivatives("Expm", "expm")
SQRTM = _with_derivatives("PrincipalRoot", "sqrtm", sample=_sample_near_identity)
LOGM = _with_derivatives("PrincipalLogarithm", "logm", sample=_sample_near_identity)
