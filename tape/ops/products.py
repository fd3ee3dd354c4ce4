"""Matrix products."""

from collections.abc import Sequence
from typing import Any

from tape.ir import dependence
from tape.ir.dependence import Reads
from tape.ir.schema import Draw, Schema, Signature
from tape.ir.types import Type, broadcast_shapes, promote, type_of
from tape.ops.kinds import named
from tape.ops.shapes import Flags, align_batch, batch_size, matrix_transpose, reshaped
from tape.recorder.record import binary
from tape.recorder.tensor import Tensor

__all__ = ["matmul"]


def _matmul_type(a: Type, b: Type) -> Type:
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul needs at least one axis on each side, and got {a} @ {b}. Use * for scalars.")
    inner = b.shape[-2:][0]
    if a.shape[-1] != inner:
        raise ValueError(f"cannot multiply {a} @ {b}: the inner sizes {a.shape[-1]} and {inner} differ")
    stacks = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return type_of((*stacks, *a.shape[-2:-1], *b.shape[-2:][1:]), promote(a, b))


def _batch_matmul(inputs: Sequence[Tensor], batched: Flags) -> Tensor:
    (a, b), size = inputs, batch_size(inputs, batched)
    alone = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(inputs, batched, strict=True)]
    # Where only one side has examples, they become rows of one product.
    if not batched[1] and b.ndim <= 2:
        return a @ b
    if not batched[0] and a.ndim <= 2 and b.ndim == 2:
        return b @ (a if a.ndim == 1 else matrix_transpose(a))
    if alone[0].ndim == 1:
        a = reshaped(a, (*a.shape[:-1], 1, a.shape[-1]))
    if alone[1].ndim == 1:
        b = reshaped(b, (*b.shape, 1))
    return reshaped(matmul(*align_batch([a, b], batched)), (size, *_matmul_type(*alone).shape))


def _matmul_depends(op: Signature) -> list[Reads]:
    left, right = (min(x.ndim, 2) for x in op.inputs)
    a, b = dependence.stacks(left, right)(op)
    if left == 2:
        a = (*a[:-2], op.type.ndim - right, dependence.ALL)
    return [a, b if right == 1 else (*b[:-1], op.type.ndim - 1)]


def _sample_matmul(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    stack, rows, inner, columns = (draw.size() for _ in range(4))
    left = draw.choice([(rows, inner), (inner,), (stack, rows, inner), (2, 1, rows, inner)])
    right = draw.choice([(inner, columns), (inner,), (stack, inner, columns)])
    return [draw.array(*left), draw.array(*right)], {}


MATMUL = Schema(
    "MatMul",
    _matmul_type,
    arity=2,
    operands=lambda a, b: [promote(a, b)] * 2,
    linear=[(0,), (1,)],
    depends=_matmul_depends,
    batch=_batch_matmul,
    sample=_sample_matmul,
)

matmul = named(binary(MATMUL), "matmul", "`a @ b`: the product of matrices, of stacks of them, or with a vector.")
