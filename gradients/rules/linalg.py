from gradients.registry import Op, register_gradient
from gradients.rules.slopes import conj
from tape import ops
from tape.ir.schema import SCHEMAS
from tape.ops.linalg import COFACTORS, INV, SOLVE, TRIANGULAR_SOLVE, adjoint, depth, triangular_solve
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def lower_half(a: Tensor) -> Tensor:
    """The lower triangle with half of the diagonal: of a Hermitian matrix, the part that its adjoint completes."""
    below = depth(a)
    return ops.where(below > 0, a, ops.where(below == 0, a * 0.5, 0))


def onto_lower(grad: Tensor) -> Tensor:
    """The gradient of an op that reads a Hermitian matrix from its lower triangle."""
    return lower_half(grad + adjoint(grad))


def per_matrix(x: Tensor) -> Tensor:
    return ops.reshaped(x, (*x.shape, 1, 1)) if x.ndim else x


def _solve_adjoint(op: Op, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of the right side, then that and the solution as matrices."""
    a, b, *factors = op.inputs
    (x,), attrs = op.outputs, dict(op.attrs)
    if b.ndim == 1 and a.ndim > 2:
        grad = grad[..., None]
    if op.name == "Solve":
        pulled = apply(SOLVE, a, grad, *factors, **attrs | {"adjoint": not attrs["adjoint"]})
    else:
        pulled = apply(TRIANGULAR_SOLVE, adjoint(a), grad, **attrs | {"lower": not attrs["lower"]})
    if b.ndim > 1:
        return pulled, pulled, x
    return ops.reshaped(pulled, x.shape), ops.reshaped(pulled, (*x.shape, 1)), ops.reshaped(x, (*x.shape, 1))


def _outer(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left @ adjoint(right)`. For a single matrix `like`, one product sums over the whole stack."""
    if like.ndim == 2 and left.ndim > 2 and like.size:
        left, right = (ops.reshape(ops.moveaxis(x, -2, 0), (like.shape[0], -1)) for x in (left, right))
    return left * adjoint(right) if left.shape[-1] == 1 else left @ adjoint(right)


@register_gradient("Solve")
def solve(op: Op, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_b, pulled, x = _solve_adjoint(op, grad)
    left, right = (x, pulled) if op.attrs["adjoint"] else (pulled, x)
    return _outer(-left, right, op.inputs[0]), grad_b, *[None] * len(op.inputs[2:])


@register_gradient("TriangularSolve")
def solve_triangular(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    a = op.inputs[0]
    grad_b, pulled, x = _solve_adjoint(op, grad)
    read = (depth(a) if op.attrs["lower"] else -depth(a)) >= int(op.attrs["unit_diagonal"])
    return ops.where(read, _outer(-pulled, x, a), 0), grad_b


@register_gradient("MatrixInverse")
def inv(op: Op, grad: Tensor) -> Tensor:
    inverse = adjoint(op.outputs[0])
    return -(inverse @ grad @ inverse)


@register_gradient("Cholesky")
def cholesky(op: Op, grad: Tensor) -> Tensor:
    upper = adjoint(op.outputs[0])
    inner = lower_half(upper @ ops.where(depth(grad) >= 0, grad, 0))
    return onto_lower(triangular_solve(upper, adjoint(triangular_solve(upper, inner, lower=False)), lower=False))


@register_gradient("LogMatrixDeterminant")
def slogdet(op: Op, grad_sign: Tensor, grad: Tensor) -> Tensor | None:
    (a,), (sign, _) = op.inputs, op.outputs
    if sign.type.kind == "c" and op.arrived[0]:
        grad = grad + 1j * ops.imag(grad_sign * conj(sign))
    elif not op.arrived[1]:
        return None
    return per_matrix(grad) * apply(INV, adjoint(a))


@register_gradient("MatrixDeterminant")
def det(op: Op, grad: Tensor) -> Tensor:
    return per_matrix(grad) * conj(apply(COFACTORS, *op.inputs))


@register_gradient("Cofactors", "Expm", "PrincipalRoot", "PrincipalLogarithm")
def next_derivative(op: Op, grad: Tensor) -> list[Tensor]:
    # Each is the gradient of a scalar: of det, or of the trace of an antiderivative, transposed. A scalar's higher
    # derivative is symmetric in its directions, so `grad` joins them or takes the place of one.
    a, *directions = op.inputs
    schema, dual = SCHEMAS[op.name], conj if op.name == "Cofactors" else adjoint
    kept = [directions, *[directions[:k] + directions[k + 1 :] for k in range(len(directions))]]
    return [dual(apply(schema, a, *others, dual(grad))) for others in kept]
