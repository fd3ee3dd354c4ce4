"""How dependence passes through one op: by its kind where that is enough, and densely where nothing is known."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
from scipy import sparse

from autodiff.debug.single_ops import computed
from autodiff.structured.dependence import Sets, linked, merged, numbered, on_one_table, require_room, scattered, union
from backends.numpy.plan import Plan
from backends.passes.simplify import simplified
from gradients.flags import spread
from gradients.reverse.tape import pull_back
from tape import ops
from tape.ir.schema import Signature
from tape.ir.schema import signature as signature_of
from tape.ir.types import float64, int64, type_of
from tape.ops.arithmetic import WHERE
from tape.ops.control import AFTER
from tape.ops.indexing import GATHER, SCATTER, SLICE, SLICE_UPDATE
from tape.recorder.record import record
from tape.recorder.tracing import graph_of

Given = Sequence[Any]  # for each operand its Sets, or None if it does not depend on the unknowns
Look = Callable[[int], np.ndarray | None]  # an operand's values, if they are fixed and may shape the pattern


def through(signature: Signature, given: Given, look: Look) -> list[Sets | None]:
    """The dependence of each of an op's results."""
    schema, shape = signature.schema, signature.outputs[0].shape
    if schema is AFTER:
        return [given[0]]
    if schema is WHERE and (mask := look(0)) is not None:
        return [_selected(mask, given[1:], shape)]
    if schema.kind == "elementwise":
        return [union(given, shape)] * len(signature.outputs)
    if schema.kind == "reduction":
        return [merged(given[0], signature.attrs["axes"]).reshaped(shape)]
    if schema.kind == "movement" and (moved := _moved(signature, given, look)) is not None:
        return [moved]
    if schema.name in _COUPLINGS:
        return [union(_COUPLINGS[schema.name](signature, *given), shape)]
    whole = [merged(sets, range(sets.ids.ndim)).reshaped(()) for sets in given if sets is not None]
    return [union(whole, type_.shape) for type_ in signature.outputs]


def _selected(mask: np.ndarray, sides: Given, shape: tuple[int, ...]) -> Sets | None:
    pairs = zip(sides, (mask != 0, mask == 0), strict=True)
    return union([sets and sets.with_ids(np.where(chosen, sets.ids, 0)) for sets, chosen in pairs], shape)


# Data movement: the op's own kernel moves the ids.


def _moved(signature: Signature, given: Given, look: Look) -> Sets | None:
    """None if the op's arguments leave open where its elements go."""
    linear: Any = signature.schema.linear
    count = len(given) if linear is True else len(linear[0]) if linear else 0
    indices = [look(index) for index in range(count, len(given))]
    if any(given[count:]):
        return None
    if all(index is not None for index in indices):
        return _move(signature, given[:count], indices)
    return _moved_anywhere(signature, given[:count], indices)


def _moved_anywhere(signature: Signature, given: Given, indices: Sequence[Any]) -> Sets | None:
    """An index that is None is decided by the unknowns, so it may point anywhere along its axis."""
    if signature.schema in (GATHER, SCATTER):
        indexed: Sequence[int] = range(signature.attrs["axis"], signature.attrs["axis"] + len(indices))
    elif signature.schema in (SLICE, SLICE_UPDATE):
        key = [entry for entry in signature.attrs["key"] if entry is not None]
        indexed = [axis for axis, entry in enumerate(key) if not isinstance(entry, tuple)]
    else:
        return None
    axes = [axis for axis, index in zip(indexed, indices, strict=True) if index is None]
    shape = signature.inputs[0].shape
    pairs = zip(indices, signature.inputs[len(given) :], strict=True)
    indices = [np.zeros(type_.shape, type_.dtype) if index is None else index for index, type_ in pairs]
    if len(given) == 1:
        return _move(signature, [merged(given[0], axes).broadcast(shape)], indices)
    adding = signature_of(signature.schema, signature.inputs, **signature.attrs | {"add": True})
    written = given[1] and _move(adding, [None, given[1]], indices)
    return union([given[0], written and merged(written, axes)], shape)


def _retyped(signature: Signature, count: int, dtype: np.dtype) -> Signature:
    types = [type_of(t.shape, dtype if index < count else t.dtype) for index, t in enumerate(signature.inputs)]
    return signature_of(signature.schema, tuple(types), **signature.attrs)


def _move(signature: Signature, data: Given, indices: Sequence[Any]) -> Sets | None:
    on_ids, shape = _retyped(signature, len(data), int64), signature.type.shape

    def run(arrays: Sequence[Any]) -> np.ndarray:
        whole = [np.broadcast_to(x, type_.shape) for x, type_ in zip(arrays, signature.inputs, strict=False)]
        return computed(on_ids, *whole, *indices)

    depends = [sets is not None for sets in data]
    if np.max(run(list(map(np.int64, depends))), initial=0) <= 1:
        parts = on_one_table(list(compress(data, depends)))
        return parts[0].with_ids(run(spread([part.ids for part in parts], depends, [np.int64(0)] * len(data))))
    # The op adds elements together. Its transpose only copies, and so tells each of them where it goes.
    transpose = _transpose(_retyped(signature, len(data), float64), len(data))
    targets = transpose([numbered(shape, 1).astype(float64), *indices])
    arrivals = [
        scattered(sets.with_ids(sets.ids[places > 0]), places[places > 0].astype(int64) - 1, shape)
        for sets, places in zip(data, map(np.asarray, targets), strict=True)
        if sets is not None
    ]
    return union(arrivals, shape)


@lru_cache(256)
def _transpose(signature: Signature, count: int) -> Plan:
    def pulled(grad: Any, *indices: Any) -> list[Any]:
        zeros = [ops.filled(0, type_) for type_ in signature.inputs[:count]]
        return pull_back(lambda *data: [record(signature, [*data, *indices])], zeros, [True] * count, [grad])

    return Plan(simplified(graph_of(pulled, [signature.type, *signature.inputs[count:]])))


# Ops that couple some axes and leave the others apart. Each gives parts that broadcast to the result.


def _contracted(sets: Sets | None, axes: Sequence[int], dropped: Sequence[int] = ()) -> Sets | None:
    if sets is None:
        return None
    result = merged(sets, [axis % sets.ids.ndim for axis in axes])
    return result.with_ids(result.ids.squeeze(tuple(dropped)))


def _matmul(signature: Signature, a: Sets | None, b: Sets | None) -> Given:
    left, right = (type_.ndim for type_ in signature.inputs)
    inner = -min(right, 2)
    return [_contracted(a, [-1], [-1] * (1 in (left, right))), _contracted(b, [inner], [inner] * (1 in (left, right)))]


def _solve(signature: Signature, a: Sets | None, b: Sets | None, *factors: Sets | None) -> Given:
    if signature.inputs[1].ndim == 1:
        return [_contracted(a, [-2, -1], [-1]), _contracted(b, [-1])]
    return [_contracted(a, [-2, -1]), _contracted(b, [-2])]


def _each_matrix(signature: Signature, *given: Sets | None) -> Given:
    return [_contracted(sets, [-2, -1]) for sets in given]


def _along_axes(signature: Signature, *given: Sets | None) -> Given:
    return [_contracted(sets, signature.attrs["axes"]) for sets in given]


def _running(signature: Signature, *given: Sets | None) -> Given:
    axis, sets = signature.attrs["axis"], union(given, signature.type.shape)
    size = signature.type.shape[axis]
    require_room(size * size / 2)
    earlier = np.tri(size, dtype=bool)
    return [sets and linked(sets, axis, sparse.csr_array(earlier.T if signature.attrs["reverse"] else earlier))]


def _bias_add(signature: Signature, x: Sets | None, bias: Sets | None) -> Given:
    after = signature.type.ndim - signature.attrs["channel_axis"] - 1
    return [x, bias and bias.reshaped(bias.ids.shape + (1,) * after)]


def _sliding_dots(signature: Signature, long: Sets | None, short: Sets | None) -> Given:
    count, length = signature.type.shape[-1], signature.inputs[1].shape[-1]
    if long is not None:
        require_room(count * length)
        windows = np.lib.stride_tricks.sliding_window_view(long.ids, length, -1)
        long = _contracted(long.with_ids(windows), [-1], [-1])
    return [long, _contracted(short, [-1])]


def _conv(signature: Signature, x: Sets | None, w: Sets | None) -> Given:
    attrs, (image, kernel), shape = signature.attrs, signature.inputs, signature.type.shape
    if x is not None:
        channels = (*image.shape[:-1], attrs["groups"], kernel.shape[-2])
        x = merged(x.reshaped(channels), [image.ndim])
        geometry = zip(*[attrs[name] for name in ("spread", "padding", "dilation", "stride")], strict=True)
        for axis, (spacing, (before, _), dilation, stride) in enumerate(geometry, 1):
            reach = np.arange(shape[axis])[:, None] * stride + np.arange(kernel.shape[axis - 1]) * dilation - before
            inside = (reach >= 0) & (reach % spacing == 0) & (reach // spacing < image.shape[axis])
            entries = inside[inside], (np.nonzero(inside)[0], reach[inside] // spacing)
            x = linked(x, axis, sparse.csr_array(entries, (shape[axis], image.shape[axis])))
        x = x.with_ids(np.repeat(x.ids[..., 0], shape[-1] // attrs["groups"], -1))
    return [x, _contracted(w, range(kernel.ndim - 1))]


_COUPLINGS: dict[str, Callable[..., Given]] = {
    "BiasAdd": _bias_add,
    "Conv": _conv,
    "MatMul": _matmul,
    "SlidingDots": _sliding_dots,
    **dict.fromkeys(["Cumprod", "Cumsum", "LinearRecurrence"], _running),
    **dict.fromkeys(["Fft", "Irfft", "LogSoftmax", "Rfft", "Softmax"], _along_axes),
    **dict.fromkeys(["Cofactors", "Expm"], _each_matrix),
    **dict.fromkeys(["Solve", "TriangularSolve"], _solve),
}
