"""These rules never divide, so they are exact where there are zeros, at every order."""

from gradients.registry import Op, register_gradient
from gradients.rules.reductions import kept
from tape import ops
from tape.recorder.tensor import Tensor


def _previous(x: Tensor, axis: int, reverse: bool, first: int) -> Tensor:
    """For each element, the one that a scan meets just before it."""
    size = x.shape[axis]
    if size == 0:
        return x
    edge = ops.filled(first, x.type.with_shape(ops.kept_shape(x.shape, (axis,))))
    rest = ops.slice_along(x, axis, int(reverse), size - 1)
    return ops.concat([rest, edge] if reverse else [edge, rest], axis)


def _carried_back(factors: Tensor, grad: Tensor, axis: int, reverse: bool) -> Tensor:
    """The whole cotangent of each element of a scan: its own, and what later elements pass back."""
    return ops.recurrence(ops.conj(_previous(factors, axis, not reverse, 0)), grad, axis, not reverse)


@register_gradient("Cumsum")
def cumsum(op: Op, grad: Tensor) -> Tensor:
    return ops.cumsum(grad, op.attrs["axis"], reverse=not op.attrs["reverse"])


@register_gradient("Cumprod")
def cumprod(op: Op, grad: Tensor) -> Tensor:
    (x,), (y,) = op.inputs, op.outputs
    return _carried_back(x, grad, **op.attrs) * ops.conj(_previous(y, **op.attrs, first=1))


@register_gradient("LinearRecurrence")
def recurrence(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    (factors, _), (y,) = op.inputs, op.outputs
    total = _carried_back(factors, grad, **op.attrs)
    return total * ops.conj(_previous(y, **op.attrs, first=0)), total


@register_gradient("Prod")
def prod(op: Op, grad: Tensor) -> Tensor:
    (x,), axes = op.inputs, op.attrs["axes"]
    axis = axes[0] if axes else 0
    side_by_side = range(axis, axis + len(axes))
    moved = ops.moveaxis(x, axes, side_by_side)
    lines = ops.reshaped(moved, (*moved.shape[:axis], ops.count(x.shape, axes), *moved.shape[axis + len(axes) :]))
    others = ops.moveaxis(ops.reshaped(ops.prod_of_others(lines, axis), moved.shape), side_by_side, axes)
    return kept(op, grad) * ops.conj(others)


@register_gradient("ProdOfOthers")
def prod_of_others(op: Op, grad: Tensor) -> Tensor:
    # The result is `before * after`: the products of the elements on each side.
    x, axis = ops.conj(op.inputs[0]), op.attrs["axis"]
    before, after = (_previous(ops.cumprod(x, axis, reverse=back), axis, back, 1) for back in (False, True))

    def passed(terms: Tensor, back: bool) -> Tensor:
        return _previous(ops.recurrence(x, terms, axis, back), axis, back, 0)

    return before * passed(grad * after, True) + after * passed(grad * before, False)
