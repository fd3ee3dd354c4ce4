from math import inf, nan

from gradients.registry import Op, register_gradient
from gradients.rules.linalg import lower_half, onto_lower, per_matrix
from gradients.rules.reductions import kept
from gradients.rules.slopes import conj
from tape import ops
from tape.ops.linalg import INV, SLOGDET, SOLVE, adjoint, as_row, depth, hermitian_part, precision, triangular_solve
from tape.ops.linalg_factors import LYAPUNOV
from tape.ops.linalg_ties import GUARD, OPAQUE, TIES, negligible, repeated, resolution, undetermined
from tape.ops.singularities import kink
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def _skew(a: Tensor) -> Tensor:
    return a - adjoint(a)


def _unless(left_out: Tensor, x: Tensor, divisor: Tensor) -> Tensor:
    return ops.where(left_out, 0, x / ops.where(left_out, 1, divisor))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and zero where the two are one."""
    return _unless(apply(TIES, values) | (depth(x) == 0), x, as_row(values) - values[..., None])


def _with_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    return ops.where(depth(x) == 0, x + as_row(diagonal), x)


def _along(vectors: Tensor, grad: Tensor) -> Tensor:
    """Each column's gradient along that column. The real part stretches it, and the imaginary part turns it."""
    return ops.sum(conj(vectors) * grad, -2, keepdims=True)


def _keeping_real(grad: Tensor, vectors: Tensor, along: Tensor, row: Tensor | int) -> Tensor:
    """LAPACK turns each complex vector so that its element in `row` is real. A tiny one would amplify rounding."""
    if vectors.type.kind != "c":
        return grad
    pivot = (ops.iota(vectors.shape[-2])[:, None] == row) & (ops.abs(vectors) > precision(vectors.dtype) ** (1 / 3))
    return grad - _unless(~pivot, 1j * ops.imag(along), vectors)


def _only_to_first_order(grad: Tensor, flags: Tensor, values: Tensor) -> Tensor:
    """A vector's gradient, for a rule that cannot be differentiated if any value of its matrix is flagged."""
    return apply(OPAQUE, grad, per_matrix(ops.any(flags, -1)), per_matrix(ops.sum(values, -1)), lenient=True)


@register_gradient("Eigh")
def eigh(op: Op, grad_w: Tensor, grad_v: Tensor, grad_coupling: Tensor) -> Tensor:
    (w, v, coupling), lower = op.outputs, op.attrs["lower"]
    if op.arrived[1] or op.arrived[2]:
        tied = apply(TIES, w)
        grad_v = _keeping_real(grad_v, v, _along(v, grad_v), 0 if lower else w.shape[-1] - 1)
        inner = _over_gaps(_skew(adjoint(v) @ grad_v) * 0.5, w)
        # This term is zero. Its derivative makes second order right for a simple vector beside repeated values.
        inner = inner - _over_gaps(_skew(inner @ apply(GUARD, coupling, tied, order=2)), w)
        inner = ops.where(tied, grad_coupling, inner) if op.arrived[2] else inner
        left = v @ (_with_diagonal(inner, grad_w) if op.arrived[0] else inner)
    else:
        left = v * as_row(grad_w)
    grad = onto_lower(left @ adjoint(v))
    return grad if lower else adjoint(grad)


@register_gradient("Eig")
def eig(op: Op, grad_w: Tensor, grad_v: Tensor) -> Tensor:
    w, v = op.outputs
    if op.arrived[1] and v.size:
        # LAPACK gives each vector length one, and makes its largest element real.
        grad_v = _only_to_first_order(grad_v, repeated(w), w)
        along, largest = _along(v, grad_v), ops.argmax(ops.where(ops.imag(v) == 0, ops.abs(v), 0), -2, keepdims=True)
        grad_v = _keeping_real(grad_v - v * ops.real(along), v, along, largest)
        right = _with_diagonal(_over_gaps(adjoint(v) @ grad_v, conj(w)), grad_w) @ adjoint(v)
    else:
        right = grad_w[..., None] * adjoint(v)
    return apply(SOLVE, v, right, adjoint=True)


@register_gradient("Svd")
def svd(op: Op, grad_s: Tensor, grad_u: Tensor, grad_vh: Tensor) -> Tensor:
    (a,), (s, u, vh) = op.inputs, op.outputs
    if not (op.arrived[1] or op.arrived[2]):
        return (u * as_row(grad_s)) @ vh
    flags, null = undetermined(s, a), negligible(s)
    v, grad_u, grad_v = adjoint(vh), *[_only_to_first_order(g, flags, s) for g in (grad_u, adjoint(grad_vh))]
    wide = a.shape[-2] < a.shape[-1]
    if wide:
        u, v, grad_u, grad_v = v, u, grad_v, grad_u
    grad_v = _keeping_real(grad_v, v, _along(u, grad_u) + _along(v, grad_v), 0)
    within = adjoint(u) @ grad_u
    j, k = _skew(within), _skew(adjoint(v) @ grad_v)
    inner = (_over_gaps(j + k, s) + _unless(null[..., None] & as_row(null), j - k, s[..., None] + as_row(s))) * 0.5
    left = u @ (_with_diagonal(inner, grad_s) if op.arrived[0] else inner)
    if u.shape != v.shape and op.arrived[1 + wide]:
        left = left + _unless(as_row(null), grad_u - u @ within, as_row(s))
    return v @ adjoint(left) if wide else left @ adjoint(v)


def _through_complement(q: Tensor, rest: Tensor, grad: Tensor) -> Tensor:
    """The gradient in `q` of the columns `rest` that Householder's reflections complete it with.

    They stay orthogonal to `q`, and turn among themselves so that `[fixed; I]` stays unmoved by `[q, rest]`.
    Where a column needed no reflection, LAPACK's choice jumps, and only the first part has a meaning.
    """
    n = q.shape[-1]
    identity = ops.eye(n, dtype=q.dtype, device=q.device)
    system = identity - q[..., :n, :]
    smooth = per_matrix(apply(SLOGDET, system)[1] > -1)  # each reflection gives the determinant a factor above 1
    fixed = apply(SOLVE, ops.where(smooth, system, identity), ops.where(smooth, rest[..., :n, :], 0), adjoint=False)
    turn = adjoint(rest) @ (grad @ adjoint(fixed)) - adjoint(grad) @ (rest @ adjoint(fixed))
    return -(rest @ (adjoint(grad) @ q + turn) + q @ (fixed @ turn) * 0.5)


@register_gradient("Qr")
def qr(op: Op, grad_q: Tensor, grad_r: Tensor) -> Tensor:
    (a,), (q, r) = op.inputs, op.outputs
    n = min(a.shape[-2:])
    grad_r, beyond = ops.where(depth(r) <= 0, grad_r, 0)[..., :n, :], []
    if q.shape[-1] != n:
        grad_q = grad_q[..., :n] + _through_complement(q[..., :n], q[..., n:], grad_q[..., n:])
        q = q[..., :n]
    if a.shape[-1] != n:  # the columns beyond the square only get rotated
        grad_q = grad_q + a[..., n:] @ adjoint(grad_r[..., n:])
        beyond = [q @ grad_r[..., n:]]
    r = r[..., :n, :n]
    half = lower_half(r @ adjoint(grad_r[..., :n]) - adjoint(grad_q) @ q)
    grad = adjoint(triangular_solve(r, adjoint(grad_q + q @ (half + adjoint(half))), lower=False))
    # A column that depends on those before it leaves only rounding on the diagonal, and its part of `q` is arbitrary.
    sizes = ops.abs(ops.stop_gradient(r))
    floor = resolution(r.dtype) * ops.sum(sizes, -2, keepdims=True)
    floor = floor + precision(r.dtype) * ops.sum(sizes, (-2, -1), keepdims=True)
    deficient = ops.any((depth(r) == 0) & (sizes <= floor), (-2, -1))
    grad = ops.concat([grad, *beyond], -1) if beyond else grad
    return grad * per_matrix(ops.where(deficient, nan, ops.filled(1, grad.type.with_shape(()))))


@register_gradient("PolarFactor")
def polar(op: Op, grad: Tensor) -> Tensor:
    a, u = op.inputs[0], op.outputs[0]
    wide = a.shape[-2] < a.shape[-1]
    if wide:
        a, u, grad = adjoint(a), adjoint(u), adjoint(grad)
    p, within = hermitian_part(adjoint(u) @ a), adjoint(u) @ grad
    result = u @ apply(LYAPUNOV, p, _skew(within))
    if a.shape[-2] != a.shape[-1]:  # the columns can also leave their span
        result = result + (grad - u @ within) @ apply(INV, p)
    return adjoint(result) if wide else result


@register_gradient("HermitianLyapunov")
def lyapunov(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    to_c, x = apply(LYAPUNOV, op.inputs[0], grad), adjoint(op.outputs[0])
    return -hermitian_part(to_c @ x + x @ to_c), to_c


@register_gradient("Pinv")
def pinv(op: Op, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
    # Golub and Pereyra's formula for constant rank, grouped so that no product is square in the longer side.
    a, x = op.inputs[0], op.outputs[0]
    wide = a.shape[-2] < a.shape[-1]
    if wide:
        a, x, grad = adjoint(a), adjoint(x), adjoint(grad)
    inner = grad @ adjoint(x)
    columns = adjoint(grad) @ (x @ adjoint(x))
    rows = adjoint(inner) - adjoint(inner) @ (x @ a)
    result = adjoint(x) @ (rows - inner) + columns - a @ (x @ columns)
    return adjoint(result) if wide else result, None


@register_gradient("Norm")
def norm(op: Op, grad: Tensor) -> Tensor:
    (x,), (y,), p = op.inputs, op.outputs, op.attrs["p"]
    ratio = x / kept(op, ops.where(y == 0, inf, y))
    slope = ratio if p == 2 else ops.where(ratio == 0, 0, ops.sign(x) * ops.abs(ratio) ** (p - 1))
    return kink(kept(op, grad) * slope, x, kept(op, y))
