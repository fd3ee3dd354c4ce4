"""How dependence passes through one op: as its schema declares, or for data movement by running the op."""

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
from tape.ir.dependence import ALL, Groups, Prefix, Reads, Window
from tape.ir.schema import Signature
from tape.ir.schema import signature as signature_of
from tape.ir.types import Shape, float64, int64, type_of
from tape.ops.arithmetic import WHERE
from tape.ops.control import AFTER
from tape.ops.indexing import GATHER, SCATTER, SLICE, SLICE_UPDATE
from tape.ops.masks import MASK, MASKED_PRODUCT, REPLACE
from tape.ops.singularities import KINK, STATIONARY
from tape.recorder.record import record
from tape.recorder.tracing import graph_of

Given = Sequence[Any]  # for each operand its Sets, or None if it does not depend on the unknowns
Look = Callable[[int], np.ndarray | None]  # an operand's values, if they are fixed and may shape the pattern


def through(signature: Signature, given: Given, look: Look) -> list[Sets | None]:
    """The dependence of each of an op's results."""
    schema, shape = signature.schema, signature.outputs[0].shape
    if schema is AFTER:
        return [given[0]]
    if schema in (KINK, MASK, MASKED_PRODUCT, REPLACE, STATIONARY):
        # Their other inputs only say where the first is not to be trusted.
        return [union(given[:1], shape)]
    if schema is WHERE and (mask := look(0)) is not None:
        return [_selected(mask, given[1:], shape)]
    if schema.kind == "elementwise":
        return [union(given, shape)] * len(signature.outputs)
    if schema.kind == "movement" and (moved := _moved(signature, given, look)) is not None:
        return [moved]
    reads = schema.depends(signature)
    return [
        union([_read(sets, axes, type_.shape) for sets, axes in zip(given, reads, strict=True) if sets], type_.shape)
        for type_ in signature.outputs
    ]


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


# Every other op: the dependence that its schema declares.


def _read(sets: Sets, reads: Reads, shape: Shape) -> Sets:
    """What each element of a result of this shape gets from one input, in a shape that broadcasts to it."""
    mixed = [axis for axis, read in enumerate(reads) if read is ALL]
    sets, places = merged(sets, mixed), {}
    for axis, read in enumerate(reads):
        if isinstance(read, int):
            places[read] = axis
        elif read is not None:
            places[read.axis] = axis
            sets = linked(sets, axis, _links(read, shape[read.axis], sets.ids.shape[axis]))
    sizes = [sets.ids.shape[places[axis]] if axis in places else 1 for axis in range(len(shape))]
    return sets.with_ids(sets.ids.transpose([*map(places.__getitem__, sorted(places)), *mixed]).reshape(sizes))


def _links(read: Prefix | Window | Groups, rows: int, columns: int) -> sparse.csr_array:
    """For each position of the result along one axis, the positions of the input that it reads."""
    if isinstance(read, Prefix):
        require_room(rows * columns / 2)
        earlier = np.tri(rows, dtype=bool)
        return sparse.csr_array(earlier.T if read.reverse else earlier)
    if isinstance(read, Groups):
        block = np.ones((rows // read.blocks, columns // read.blocks), bool)
        return sparse.csr_array(sparse.kron(sparse.eye_array(read.blocks, dtype=bool), block))
    require_room(rows * read.size)
    reach = np.arange(rows)[:, None] * read.stride + np.arange(read.size) * read.dilation - read.before
    inside = (reach >= 0) & (reach % read.spread == 0) & (reach // read.spread < columns)
    return sparse.csr_array((inside[inside], (np.nonzero(inside)[0], reach[inside] // read.spread)), (rows, columns))
