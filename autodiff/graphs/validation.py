"""Checks on ops that come from a file.

The functions that users call make only valid ops, so schemas and kernels assume a good deal. Here it is verified.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tape.ir.graph import Graph
from tape.ir.schema import SCHEMAS, Schema, Signature
from tape.ir.symbolic_sizes import Size, bounds
from tape.ir.types import Type, bool_
from tape.ops.indexing import INDEX

MAX_AXES = 32
MAX_VALUE_BYTES = 1 << 40
MAX_PROBE_BYTES = 1 << 28  # the shapes of a user's op are found by running it

Holds = Callable[[Any], bool]  # whether a size is not negative


def may_hold(size: Any) -> bool:
    """The test at load. What depends on unknown sizes is tested again when the graph is called."""
    return bounds(size)[1] >= 0 if type(size) is Size else size >= 0


def _need(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_type(type_: Type, holds: Holds = may_hold) -> None:
    _need(type_.ndim <= MAX_AXES, f"a value is limited to {MAX_AXES} axes")
    if not all(map(holds, type_.shape)):
        raise ValueError(f"{type_} has a negative size")
    known = math.prod(size for size in type_.shape if type(size) is int and size)
    if known * type_.dtype.itemsize > MAX_VALUE_BYTES:
        raise ValueError(f"a value is limited to 2**40 bytes, and this is {type_}")


def check_inputs(schema: Schema, inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds = may_hold) -> None:
    """Raise ValueError unless the op may be handed to its schema."""
    if schema.user_defined:
        nbytes = sum(t.nbytes for t in inputs if type(t.nbytes) is int and schema.kind != "elementwise")
        _need(nbytes <= MAX_PROBE_BYTES, "the inputs of a user-defined op are limited to 2**28 bytes in a file")
        return
    axes = [*attrs.get("axes", ()), *[attrs[name] for name in ("axis", "channel_axis") if name in attrs]]
    if axes:
        _need(all(0 <= axis < inputs[0].ndim for axis in axes), f"{inputs[0]} has no axis {max(axes)}")
        _need(len(set(axes)) == len(axes), "an axis is named twice")
    if schema.name in _CHECKS:
        _CHECKS[schema.name](inputs, attrs, holds)


def check_outputs(signature: Signature, holds: Holds = may_hold) -> None:
    for type_ in signature.outputs:
        check_type(type_, holds)


def _alike(first: Sequence[Type], second: Sequence[Type], what: str) -> None:
    same = [(t.shape, t.dtype) for t in first] == [(t.shape, t.dtype) for t in second]
    _need(same, f"{what} must be {list(second)}, not {list(first)}")


def _integers(types: Sequence[Type]) -> None:
    _need(all(t.kind in "iu" for t in types), "indices must be integers")


def _slice(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    entries = [entry for entry in attrs["key"] if entry is not None]
    starts = inputs[1 + ("add" in attrs) :]
    _need(len(entries) == inputs[0].ndim, f"the key has {len(entries)} axes, and the input is {inputs[0]}")
    _need(sum(type(e) is not tuple for e in entries) == len(starts), "the key and the inputs that give starts differ")
    _need(all(t.ndim == 0 for t in starts), "a start must be a scalar")
    _integers(starts)
    for entry, size in zip(entries, inputs[0].shape, strict=True):
        start, length, step = entry if type(entry) is tuple else (0, 1 if entry == INDEX else entry, 1)
        ends = (start, start + (length - 1) * step)
        inside = all(holds(length * end) and holds(length * (size - 1 - end)) for end in ends)
        _need(step != 0 and holds(length) and inside, f"the slice {entry} does not lie in an axis of size {size}")


def _gather(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    indices = inputs[1 + ("add" in attrs) :]
    _need(0 < len(indices) <= inputs[0].ndim - attrs["axis"], f"{inputs[0]} cannot take {len(indices)} index arrays")
    _integers(indices)


def _scan(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    body, count, end = attrs["body"], attrs["carries"], attrs["carries"] + attrs["sliced"]
    _need(end <= len(inputs) and holds(attrs["length"]), "its carries, sliced and length do not fit its inputs")
    _need(all(t.shape[:1] == (attrs["length"],) for t in inputs[count:end]), "a sliced input has another length")
    step = [*inputs[:count], *[t.with_shape(t.shape[1:]) for t in inputs[count:end]], *inputs[end:]]
    _alike(body.input_types, step, "the body's inputs")
    _alike(body.output_types[:count], inputs[:count], "the body's first outputs")


def _cond(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    _need((inputs[0].shape, inputs[0].dtype) == ((), bool_), "the predicate must be a bool scalar")
    for name in ("if_true", "if_false"):
        _alike(attrs[name].input_types, inputs[1:], f"the inputs of {name}")
    _alike(attrs["if_false"].output_types, attrs["if_true"].output_types, "the outputs of if_false")


def _while(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    body, test = attrs["body"], attrs["keep_going"]
    _alike(body.input_types, inputs, "the body's inputs")
    _alike(test.input_types, inputs, "the inputs of keep_going")
    _alike(body.output_types, inputs[: len(body.outputs)], "the body's outputs")
    _need([(t.shape, t.dtype) for t in test.output_types] == [((), bool_)], "keep_going must give one bool scalar")


def _marked(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    count, end = attrs["count"], attrs["count"] + attrs["sources"]
    forward, backward = attrs["forward"], attrs["backward"]
    _need(end <= len(inputs), "its count and sources do not fit its inputs")
    sources = inputs[count:end]
    if forward is not None:
        _need(forward.arity >= len(sources), "forward must take the sources")
        end = count + forward.arity
        _alike(forward.input_types, inputs[count:end], "the inputs of forward")
        _alike(forward.output_types, inputs[:count], "the outputs of forward")
    if isinstance(backward, Graph):
        _alike(backward.input_types, [*inputs[:count], *inputs[end:]], "the inputs of backward")
        _alike(backward.output_types, sources, "the outputs of backward")


def _convolution(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    x, other = inputs
    _need(3 <= x.ndim == other.ndim <= 5, "it takes one to three spatial axes, and two inputs of one rank")
    for name in attrs.keys() - {"groups"}:
        _need(len(attrs[name]) == x.ndim - 2, f"{name} needs one entry for each spatial axis")
    _need(holds(attrs["groups"] - 1), "groups must be positive")
    _need(all(step > 0 for name in ("spread", "dilation", "stride") for step in attrs[name]), "a step must be positive")
    if "window" in attrs:
        kernel = other.with_shape((*attrs["window"], x.shape[-1] // attrs["groups"], other.shape[-1]))
        geometry = {name: value for name, value in attrs.items() if name != "window"}
        _need(SCHEMAS["Conv"].infer(x, kernel, **geometry).shape == other.shape, "its second input has a wrong shape")


def _frame(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    shape, stride = inputs[0].shape[attrs["axis"] :], attrs["stride"]
    _need(type(stride) is int and stride > 0, "stride must be positive")
    length, size = (shape[0], attrs["size"]) if "size" in attrs else (attrs["length"], (*shape, 0)[1])
    _need(holds(size - 1) and holds(length - size), f"windows of size {size} do not fit a length of {length}")
    _need("size" in attrs or (length - size) // stride + 1 == shape[0], "the windows do not cover that length")


def _search(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    table, values = inputs
    _need(table.ndim and table.shape[:-1] == values.shape[: table.ndim - 1], f"cannot search {table} for {values}")


def _squares(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    size = inputs[0].shape[-1:]
    _need(all(t.inexact and t.ndim > 1 and t.shape[-2:] == size * 2 for t in inputs), "it takes square float matrices")


def _labels(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    _need(inputs[0].ndim, "the logits need an axis of classes")
    _integers(inputs[1:])


def _fourier(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    sizes = [inputs[0].shape[axis] for axis in attrs["axes"]]
    _need(sizes and all(holds(size - 1) for size in sizes), "it needs at least one axis, and none that is empty")
    if "length" in attrs:
        _need(holds(attrs["length"] - 1) and attrs["length"] // 2 + 1 == sizes[-1], "the length does not fit the input")


def _flagged(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    _need(len(inputs) in (2, 3) and inputs[0].inexact and inputs[1].dtype == bool_, "it takes floats and their flags")


def _float_vectors(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    _need(inputs[0].ndim and inputs[0].inexact, "it takes vectors of floats")


def _equation(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    (graph,) = [value for value in attrs.values() if isinstance(value, Graph)]
    _need(inputs[0].ndim == 1 and inputs[0].kind == "f", "its first input must be a real vector")
    _need(len(inputs) > 1 or "residual" in attrs, "it takes at least two inputs")
    _alike(graph.input_types, [inputs[0], *inputs[1 + ("operator" in attrs) :]], "the inputs of its graph")
    _need([t.shape for t in graph.output_types] == [inputs[0].shape], "its graph must give one vector like the first")


def _converged(inputs: Sequence[Type], attrs: dict[str, Any], holds: Holds) -> None:
    _need(not {"{", "}"} & set(attrs["message"].replace("{}", "", 1)), "the message may have only one field, {}")


_CHECKS: dict[str, Callable[[Sequence[Type], dict[str, Any], Holds], None]] = {
    **dict.fromkeys(["Slice", "SliceUpdate"], _slice),
    **dict.fromkeys(["Gather", "Scatter"], _gather),
    **dict.fromkeys(["CustomGradient", "Checkpoint"], _marked),
    **dict.fromkeys(["Conv", "ConvBackpropFilter"], _convolution),
    **dict.fromkeys(["Frame", "OverlapAdd"], _frame),
    **dict.fromkeys(["Lu", "Cofactors"], _squares),
    **dict.fromkeys(["ArgMax", "ArgMin"], lambda _, attrs, __: _need(len(attrs["axes"]) == 1, "it takes one axis")),
    **dict.fromkeys(["Fft", "Rfft", "Irfft"], _fourier),
    **dict.fromkeys(["Guard", "Spoil", "Opaque"], _flagged),
    **dict.fromkeys(["Ties", "ShareTies"], _float_vectors),
    "AllNan": lambda inputs, *_: _need(all(t.inexact for t in inputs), "it takes floats"),
    "Norm": lambda inputs, *_: _need(inputs[0].kind != "c", "take the Abs of a complex number first"),
    "Pinv": lambda inputs, *_: _need(inputs[1].shape == inputs[0].shape[:-2], "it takes one cutoff for each matrix"),
    "Solve": lambda inputs, *_: _need(len(inputs) in (2, 4), "it takes a matrix and a right side"),
    **dict.fromkeys(["KrylovSolve", "Root"], _equation),
    "Converged": _converged,
    "Scan": _scan,
    "If": _cond,
    "While": _while,
    "SearchSorted": _search,
    "SparseSoftmaxCrossEntropy": _labels,
    "CheckIndex": lambda inputs, *_: _integers(inputs),
    "LastWrites": lambda inputs, *_: _need(inputs[0].ndim and inputs[0].kind in "iu", "it takes integer vectors"),
    "LinearRecurrence": lambda inputs, *_: _alike(inputs[1:], inputs[:1], "the terms"),
    "IntegerPow": lambda inputs, attrs, _: _need(
        inputs[0].inexact or (attrs["exponent"] >= 0 and inputs[0].kind != "b"), "it cannot take this dtype"
    ),
    "Cast": lambda inputs, attrs, _: _need(
        inputs[0].kind != "c" or attrs["dtype"].kind in "cb", "take the Real of a complex number first"
    ),
}
