"""Data movement that needs no indices: reshaping, transposing, broadcasting and joining."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tape.ir.attrs import SHAPE, Attr, Derived
from tape.ir.schema import Draw, Schema
from tape.ir.types import Axes, Shape, Type, as_axes, as_shape, broadcast_shapes, promote, type_of
from tape.recorder.composite_cache import cached_composite, record_cached
from tape.recorder.record import apply, as_tensor, identity
from tape.recorder.tensor import Tensor

__all__ = [
    "broadcast_to", "concat", "expand_dims", "expanded", "matrix_transpose", "moveaxis", "permute_dims", "reshape",
    "reshaped", "squeeze", "stack",
]  # fmt: skip

Flags = Sequence[bool]


def batch_size(inputs: Sequence[Tensor], batched: Flags) -> int:
    return next(x.shape[0] for x, flag in zip(inputs, batched, strict=True) if flag)


def with_batch(x: Tensor, batched: bool, size: int) -> Tensor:
    """`x` with a batch axis, whether or not it had one."""
    return x if batched else broadcast_to(x, (size, *x.shape))


def align_batch(inputs: Sequence[Tensor], batched: Flags) -> list[Tensor]:
    """The inputs, with axes of size one after each batch axis, so that examples broadcast as they did alone."""
    rank = max(x.ndim - flag for x, flag in zip(inputs, batched, strict=True))
    return [
        reshaped(x, (x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:])) if flag else x
        for x, flag in zip(inputs, batched, strict=True)
    ]


def _reshape_type(x: Type, *, shape: Shape) -> Type:
    if math.prod(shape) != x.size or any(type(size) is int and size < 0 for size in shape):
        raise ValueError(f"cannot reshape {x}, of size {x.size}, into shape {shape}")
    return x.with_shape(shape)


RESHAPE = Schema(
    "Reshape",
    _reshape_type,
    attrs={"shape": SHAPE},
    kind="movement",
    arity=1,
    linear=True,
    keeps_layout=True,
    batch=lambda inputs, batched, shape: reshaped(inputs[0], (inputs[0].shape[0], *shape)),
    sample=lambda draw: ([draw.array(*(shape := draw.shape()))], {"shape": (1, *shape[::-1])}),
)


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in a new shape. One size may be -1."""
    x, shape = as_tensor(x), as_shape(shape)
    return record_cached((reshape, x._value.type, shape), (x,), _reshape, x, shape)


def _reshape(x: Tensor, shape: Shape) -> Tensor:
    if shape.count(-1) == 1 and (known := -math.prod(shape)) != 0 and x.size % known == 0:
        shape = tuple([x.size // known if size == -1 else size for size in shape])
    return apply(RESHAPE, x, shape=shape)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`x` itself if it has this shape, and otherwise a reshape."""
    return x if x.shape == shape else apply(RESHAPE, x, shape=shape)


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with a new axis of size one at each given position."""
    x = as_tensor(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    axes, sizes = as_axes(axis, ndim), iter(x.shape)
    return apply(RESHAPE, x, shape=tuple([1 if position in axes else next(sizes) for position in range(ndim)]))


def squeeze(x: Any, /, axis: Axes = None) -> Tensor:
    """`x` without the given axes of size one; by default, without all of them."""
    x = as_tensor(x)
    axes = [a for a, size in enumerate(x.shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"cannot squeeze axis {axis} of {x.type}: its size is not one")
    return apply(RESHAPE, x, shape=tuple([size for a, size in enumerate(x.shape) if a not in axes]))


def _transpose_type(x: Type, *, axes: tuple[int, ...]) -> Type:
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"axes {axes} are not a permutation of the axes of {x}")
    return x.with_shape(tuple(x.shape[axis] for axis in axes))


TRANSPOSE: Schema = Schema(
    "Transpose",
    _transpose_type,
    attrs={"axes": Attr("axis", Derived("reversed", lambda inputs, _: tuple(range(inputs[0].ndim))[::-1]), many=True)},
    kind="movement",
    arity=1,
    linear=True,
    batch=lambda inputs, batched, axes: apply(TRANSPOSE, inputs[0], axes=(0, *[axis + 1 for axis in axes])),
    sample=lambda draw: (
        [draw.array(draw.size(), draw.size(), draw.size())],
        {"axes": draw.choice([(1, 2, 0), (0, 2, 1)])},
    ),
)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the given order; by default, reversed."""
    x, axes = as_tensor(x), None if axes is None else tuple(map(operator.index, axes))
    return record_cached((permute_dims, x._value.type, axes), (x,), _permute, x, axes)


def _permute(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    order = range(x.ndim - 1, -1, -1) if axes is None else [normalize_axis_index(axis, x.ndim) for axis in axes]
    return apply(TRANSPOSE, x, axes=tuple(order))


def matrix_transpose(x: Any, /) -> Tensor:
    """`x` with its last two axes swapped."""
    x = as_tensor(x)
    return record_cached((matrix_transpose, x._value.type), (x,), _swap_last, x)


def _swap_last(x: Tensor) -> Tensor:
    ndim = x.ndim
    if ndim < 2:
        raise ValueError(f"a matrix transpose needs at least two axes, and got {x.type}")
    return apply(TRANSPOSE, x, axes=(*range(ndim - 2), ndim - 1, ndim - 2))


@cached_composite
def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with some axes moved to new positions, and the others in their old order."""
    x = as_tensor(x)
    order = moved_order(x.ndim, source, destination)
    return identity(x) if order == sorted(order) else apply(TRANSPOSE, x, axes=tuple(order))


def moved_order(ndim: int, source: int | Sequence[int], destination: int | Sequence[int]) -> list[int]:
    sources, destinations = normalize_axis_tuple(source, ndim), normalize_axis_tuple(destination, ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis got {len(sources)} sources and {len(destinations)} destinations")
    order = [axis for axis in range(ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return order


def _broadcast_type(x: Type, *, shape: Shape) -> Type:
    if any(type(size) is int and size < 0 for size in shape):
        raise ValueError(f"a shape cannot have a negative size: {shape}")
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast {x} to shape {shape}")
    return x.with_shape(shape)


def _batch_broadcast(inputs: Sequence[Tensor], batched: Flags, shape: Shape) -> Tensor:
    (x,) = inputs
    return expanded(reshaped(x, (x.shape[0], *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])), (x.shape[0], *shape))


BROADCAST = Schema(
    "BroadcastTo",
    _broadcast_type,
    attrs={"shape": SHAPE},
    kind="movement",
    arity=1,
    linear=True,
    batch=_batch_broadcast,
    sample=lambda draw: ([draw.array(n := draw.size(), 1)], {"shape": (draw.size(), n, draw.size())}),
)


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """`x` repeated along new leading axes and along axes of size one."""
    return apply(BROADCAST, as_tensor(x), shape=as_shape(shape))


def expanded(x: Tensor, shape: Shape) -> Tensor:
    """`x` itself if it has this shape, and otherwise a broadcast."""
    return x if x.shape == shape else apply(BROADCAST, x, shape=shape)


def _concat_type(*parts: Type, axis: int) -> Type:
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    for part in parts:
        if (part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (parts[0].ndim, before, after):
            raise ValueError(f"cannot join {parts[0]} and {part} along axis {axis}: their other axes differ")
    return type_of((*before, sum(part.shape[axis] for part in parts), *after), promote(*parts))


def _batch_concat(inputs: Sequence[Tensor], batched: Flags, axis: int) -> Tensor:
    size = batch_size(inputs, batched)
    return concat([with_batch(x, flag, size) for x, flag in zip(inputs, batched, strict=True)], axis=axis + 1)


def _sample_concat(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    rows = draw.size()
    return [draw.array(rows, draw.size()) for _ in range(draw.size(1))], {"axis": 1}


CONCAT = Schema(
    "Concat",
    _concat_type,
    attrs={"axis": Attr("axis", 0)},
    kind="movement",
    operands=lambda *parts: [promote(*parts)] * len(parts),
    linear=True,
    keeps_layout=True,
    batch=_batch_concat,
    sample=_sample_concat,
)


def _parts(arrays: Sequence[Any]) -> list[Tensor]:
    parts = [as_tensor(x) for x in arrays]
    if not parts:
        raise ValueError("need at least one array to join")
    return parts


def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    parts = _parts(arrays)
    if axis is None:
        parts, axis = [reshaped(x, (x.size,)) for x in parts], 0
    return apply(CONCAT, *parts, axis=normalize_axis_index(axis, parts[0].ndim))


@cached_composite
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts(arrays)
    shape = parts[0].shape
    if odd := [x.shape for x in parts if x.shape != shape]:
        raise ValueError(f"cannot stack arrays of shapes {shape} and {odd[0]}: they must all be the same")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return apply(CONCAT, *[reshaped(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis=axis)
