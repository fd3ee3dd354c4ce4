from gradients.registry import Op, register_gradient
from tape import ops
from tape.ir.types import HALVES, broadcast_shapes, float32
from tape.ops.indexing import flat_places
from tape.recorder.tensor import Tensor

Gradients = tuple[Tensor | None, ...]


@register_gradient("Slice")
def slice_(op: Op, grad: Tensor) -> Gradients:
    x, *starts = op.inputs
    return ops.slice_update(ops.zeros_like(x), grad, op.attrs["key"], starts, add=True), *[None] * len(starts)


@register_gradient("SliceUpdate")
def slice_update(op: Op, grad: Tensor) -> Gradients:
    (_, values, *starts), key = op.inputs, op.attrs["key"]
    written = ops.slice_(grad, key, starts)  # read first, so that the write below can be done in place
    kept = grad if op.attrs["add"] else ops.slice_update(grad, ops.zeros_like(values), key, starts)
    return kept, written, *[None] * len(starts)


@register_gradient("Gather")
def gather(op: Op, grad: Tensor) -> Gradients:
    x, *indices = op.inputs
    return ops.scatter(ops.zeros_like(x), grad, indices, op.attrs["axis"], add=True), *[None] * len(indices)


@register_gradient("Scatter")
def scatter(op: Op, grad: Tensor) -> Gradients:
    (x, values, *indices), axis = op.inputs, op.attrs["axis"]
    written = ops.gather(grad, indices, axis)
    if op.attrs["add"]:
        return grad, written, *[None] * len(indices)
    shape = broadcast_shapes(*[index.shape for index in indices])
    if shape:  # a write that a later one replaces gets nothing
        lasting = ops.last_writes(flat_places(indices, x.shape[axis:]))
        written = ops.where(ops.reshaped(lasting, shape + (1,) * (x.ndim - axis - len(indices))), written, 0)
    return ops.scatter(grad, ops.zeros_like(values), indices, axis), written, *[None] * len(indices)


@register_gradient("ScatterExtremum")
def scatter_extremum(op: Op, grad: Tensor) -> Gradients:
    (x, values, *indices), (y,), axis = op.inputs, op.outputs, op.attrs["axis"]
    stays, wins = (x == y) | (x != x), (values == ops.gather(y, indices, axis)) | (values != values)
    counting = float32 if x.dtype in HALVES else x.dtype
    share = grad / ops.scatter(ops.cast(stays, counting), ops.cast(wins, counting), indices, axis, add=True)
    return ops.where(stays, share, 0), ops.where(wins, ops.gather(share, indices, axis), 0), *[None] * len(indices)
