"""Ops that slide a window: convolution, and the frames that pooling reduces.

Images are `[batch, *space, channels]`, and kernels `[*window, channels per group, outputs]`. A convolution
and its gradient in the kernel share these attrs, of which all but `groups` have an entry per spatial axis:

    spread     the distance between the image's elements, with zeros between them
    padding    zeros before and after that; a negative number crops
    dilation   the distance between the kernel's elements
    stride     the distance between windows
    groups     how many separate convolutions lie side by side along the channels
"""

from collections.abc import Sequence
from typing import Any

from tape.ir import dependence
from tape.ir.attrs import AXIS, SHAPE, SIZE, Attr, Derived
from tape.ir.dependence import Groups, Reads, Window
from tape.ir.schema import Draw, Schema, Signature
from tape.ir.types import Shape, Type, promote, type_of
from tape.ir.validation import NonNegative, need
from tape.ops.regions import flip
from tape.ops.shapes import Flags, batch_size, moveaxis, reshaped, with_batch
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

Padding = tuple[tuple[int, int], ...]
Sample = tuple[list[Any], dict[str, Any]]


def span(size: int, distance: int) -> int:
    """The length that `size` elements cover when they are `distance` apart."""
    return (size - 1) * distance + 1


def window_counts(
    space: Shape, window: Shape, spread: Shape, padding: Padding, dilation: Shape, stride: Shape
) -> Shape:
    """How many windows fit along each spatial axis."""
    lengths = [span(n, gap) + sum(pads) for n, gap, pads in zip(space, spread, padding, strict=True)]
    spans = list(map(span, window, dilation))
    counts = tuple((length - size) // step + 1 for length, size, step in zip(lengths, spans, stride, strict=True))
    if any(type(size) is int and size < 1 for size in (*counts, *space, *window)):
        raise ValueError(
            f"a window that spans {tuple(spans)} does not fit an input of spatial shape {space} with padding "
            f"{padding}. The layout is [batch, *space, channels], and no spatial axis may be empty."
        )
    return counts


def _conv_type(x: Type, w: Type, *, groups: int, **geometry: Any) -> Type:
    if x.shape[-1] != groups * w.shape[-2] or w.shape[-1] % groups:
        raise ValueError(
            f"cannot convolve {x} with the kernel {w} in {groups} group{'s' * (groups != 1)}. The input is "
            "[batch, *space, in], the kernel is [*window, in // groups, out], and groups must divide in and out."
        )
    counts = window_counts(x.shape[1:-1], w.shape[:-2], **geometry)
    return type_of((x.shape[0], *counts, w.shape[-1]), promote(x, w))


def _side_by_side(inputs: Sequence[Tensor], batched: Flags) -> list[Tensor]:
    """Each input with its examples joined along the last axis, so that they convolve as separate groups."""
    size = batch_size(inputs, batched)
    moved = [moveaxis(with_batch(x, flag, size), 0, -2) for x, flag in zip(inputs, batched, strict=True)]
    return [reshaped(x, (*x.shape[:-2], size * x.shape[-1])) for x in moved]


def _batch_as_groups(schema: Schema, inputs: Sequence[Tensor], batched: Flags, groups: int, **attrs: Any) -> Tensor:
    size = batch_size(inputs, batched)
    y = apply(schema, *_side_by_side(inputs, batched), groups=groups * size if size != 0 else groups, **attrs)
    alone = schema.infer(
        *[x.type.with_shape(x.shape[flag:]) for x, flag in zip(inputs, batched, strict=True)], groups=groups, **attrs
    )
    return moveaxis(reshaped(y, (*alone.shape[:-1], size, alone.shape[-1])), -2, 0)


def _batch_conv(inputs: Sequence[Tensor], batched: Flags, **attrs: Any) -> Tensor:
    x, w = inputs
    if batched[1]:
        return _batch_as_groups(CONV, inputs, batched, **attrs)
    y = apply(CONV, reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:])), w, **attrs)
    return reshaped(y, (*x.shape[:2], *y.shape[1:]))


def _sample_conv(draw: Draw) -> Sample:
    axes, groups, channels = range(draw.choice([1, 2])), draw.choice([1, 2]), draw.choice([1, 2])
    attrs: dict[str, Any] = {
        name: tuple(draw.choice([1, 2]) for _ in axes) for name in ("spread", "dilation", "stride")
    }
    attrs |= {"padding": tuple(draw.choice([(0, 0), (1, 2), (-1, 1)]) for _ in axes), "groups": groups}
    x = draw.array(draw.choice([1, 2, 0]), *[draw.choice([3, 4]) for _ in axes], groups * channels)
    return [x, draw.array(*[draw.choice([2, 1]) for _ in axes], channels, groups * draw.choice([1, 2]))], attrs


def _sample_kernel_gradient(draw: Draw) -> Sample:
    (x, w), attrs = _sample_conv(draw)
    y = _conv_type(type_of(x.shape, x.dtype), type_of(w.shape, w.dtype), **attrs)
    return [x, draw.array(*y.shape)], attrs | {"window": w.shape[:-2]}


def _validate_conv(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    x, other = inputs
    need(3 <= x.ndim == other.ndim <= 5, "it takes one to three spatial axes, and two inputs of one rank")
    for name in attrs.keys() - {"groups"}:
        need(len(attrs[name]) == x.ndim - 2, f"{name} needs one entry for each spatial axis")
    need(non_negative(attrs["groups"] - 1), "groups must be positive")
    need(all(step > 0 for name in ("spread", "dilation", "stride") for step in attrs[name]), "a step must be positive")
    if "window" in attrs:
        kernel = other.with_shape((*attrs["window"], x.shape[-1] // attrs["groups"], other.shape[-1]))
        geometry = {name: value for name, value in attrs.items() if name != "window"}
        need(_conv_type(x, kernel, **geometry).shape == other.shape, "its second input has a wrong shape")


def _conv_depends(op: Signature) -> list[Reads]:
    attrs, (_, kernel), channels = op.attrs, op.inputs, op.type.ndim - 1
    geometry = zip(kernel.shape, *[attrs[name] for name in ("stride", "dilation", "padding", "spread")], strict=False)
    windows = [
        Window(axis, n, step, gap, pads[0], spread) for axis, (n, step, gap, pads, spread) in enumerate(geometry, 1)
    ]
    return [(0, *windows, Groups(channels, attrs["groups"])), (*[dependence.ALL] * channels, channels)]


_STEPS = Attr("integer", Derived("ones", lambda inputs, _: (1,) * (inputs[0].ndim - 2)), many=True, low=1)
_GEOMETRY = {
    "groups": Attr("size", 1),
    **dict.fromkeys(["stride", "dilation", "spread"], _STEPS),
    "padding": Attr("padding", Derived("zeros", lambda inputs, _: ((0, 0),) * (inputs[0].ndim - 2)), many=True),
}

CONV = Schema(
    "Conv",
    _conv_type,
    arity=2,
    operands=lambda x, w: [promote(x, w)] * 2,
    linear=[(0,), (1,)],
    depends=_conv_depends,
    batch=_batch_conv,
    attrs=_GEOMETRY,
    validate=_validate_conv,
    sample=_sample_conv,
)

# Inputs: the image, and the cotangent of its convolution with a kernel whose spatial shape is the attr `window`.
CONV_KERNEL_GRADIENT: Schema = Schema(
    "ConvBackpropFilter",
    lambda x, y, *, window, groups, **attrs: type_of((*window, x.shape[-1] // groups, y.shape[-1]), promote(x, y)),
    arity=2,
    operands=lambda x, y: [promote(x, y)] * 2,
    linear=[(0,), (1,)],
    batch=lambda inputs, batched, **attrs: _batch_as_groups(CONV_KERNEL_GRADIENT, inputs, batched, **attrs),
    attrs={"window": SHAPE, **_GEOMETRY},
    validate=_validate_conv,
    sample=_sample_kernel_gradient,
)


def transposed_conv(
    y: Tensor, w: Tensor, space: Shape, spread: Shape, padding: Padding, dilation: Shape, stride: Shape, groups: int
) -> Tensor:
    """A convolution with the kernel turned round, and with the stride and the spread exchanged."""
    *window, channels, outputs = w.shape
    w = reshaped(flip(w, range(len(window))), (*window, channels, groups, outputs // groups))
    w = reshaped(moveaxis(w, (-3, -1), (-1, -3)), (*window, outputs // groups, groups * channels))
    padding = tuple(
        (
            span(window[a], dilation[a]) - 1 - before,
            span(space[a], spread[a]) + before - span(y.shape[a + 1], stride[a]),
        )
        for a, (before, _) in enumerate(padding)
    )
    return apply(CONV, y, w, spread=stride, padding=padding, dilation=dilation, stride=spread, groups=groups)


def _frame_type(x: Type, *, axis: int, size: int, stride: int) -> Type:
    return x.with_shape((*x.shape[:axis], (x.shape[axis] - size) // stride + 1, size, *x.shape[axis + 1 :]))


def _sample_frame(draw: Draw) -> Sample:
    size = draw.size(1)
    x = draw.array(draw.size(), size + draw.size(), draw.size())
    return [x], {"axis": 1, "size": size, "stride": draw.size(1)}


def _sample_overlap_add(draw: Draw) -> Sample:
    (x,), attrs = _sample_frame(draw)
    frames = draw.array(*_frame_type(type_of(x.shape, x.dtype), **attrs).shape)
    return [frames], {"axis": 1, "length": x.shape[1], "stride": attrs["stride"]}


def _validate_frame(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: NonNegative) -> None:
    shape, stride = inputs[0].shape[attrs["axis"] :], attrs["stride"]
    length, size = (shape[0], attrs["size"]) if "size" in attrs else (attrs["length"], (*shape, 0)[1])
    need(
        non_negative(size - 1) and non_negative(length - size),
        f"windows of size {size} do not fit a length of {length}",
    )
    need("size" in attrs or (length - size) // stride + 1 == shape[0], "the windows do not cover that length")


FRAME = Schema(
    "Frame",
    _frame_type,
    kind="movement",
    arity=1,
    linear=True,
    selects=True,
    batch=lambda inputs, batched, axis, **attrs: frame(inputs[0], axis + 1, **attrs),
    attrs={"axis": AXIS, "size": SIZE, "stride": Attr("integer", low=1)},
    validate=_validate_frame,
    sample=_sample_frame,
)
OVERLAP_ADD = Schema(
    "OverlapAdd",
    lambda x, *, axis, length, stride: x.with_shape((*x.shape[:axis], length, *x.shape[axis + 2 :])),
    kind="movement",
    arity=1,
    linear=True,
    batch=lambda inputs, batched, axis, **attrs: overlap_add(inputs[0], axis + 1, **attrs),
    attrs={"axis": AXIS, "length": SIZE, "stride": Attr("integer", low=1)},
    validate=_validate_frame,
    sample=_sample_overlap_add,
)


def frame(x: Tensor, axis: int, size: int, stride: int) -> Tensor:
    """`x` with an axis replaced by two: which window, and the place within it."""
    return apply(FRAME, x, axis=axis, size=size, stride=stride)


def overlap_add(frames: Tensor, axis: int, length: int, stride: int) -> Tensor:
    """The transpose of `frame`: each window is added back where it came from."""
    return apply(OVERLAP_ADD, frames, axis=axis, length=length, stride=stride)
