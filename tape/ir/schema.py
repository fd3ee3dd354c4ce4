"""What an op is: its schema, and its signature at particular input types and attrs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tape.ir.graph import Graph, Node
from tape.ir.types import HOST, Shape, Type, type_of

T = TypeVar("T")
Kind = Literal["elementwise", "reduction", "movement", "other"]
LIGHT_WRITE, LIGHT_RESULT, LIGHT_OPERAND = 1 << 15, 1 << 18, 1 << 20  # bytes. With no plan, a write copies.
_dtype, _nbytes, _inexact, _device = map(attrgetter, ("dtype", "nbytes", "inexact", "device"))
Bounds = tuple[float | None, float | None]


class Draw(Protocol):
    """The choices from which a schema's `sample` makes valid inputs for the gradient checker."""

    def size(self, minimum: int = 0) -> int:
        """The length of a short axis."""

    def shape(self, min_rank: int = 0, min_size: int = 0) -> Shape: ...

    def choice(self, options: Sequence[T]) -> T: ...

    def array(self, *shape: int, low: float | None = None, high: float | None = None) -> np.ndarray:
        """Values to differentiate, in the dtype being checked."""

    def indices(self, size: int, *shape: int) -> np.ndarray:
        """Integers in `range(size)`."""


@dataclass(eq=False, repr=False)
class Schema:
    """An op's types and structure. Its kernels and gradient function are registered under its name.

    Attributes:
        infer: `(*input types, **attrs)` to the result's type, or a tuple of types. It raises on bad input.
        kind: gives elementwise ops and reductions their batching rule, and says how masks pass.
        arity: the number of inputs, if it is fixed.
        operands: `(*input types)` to the dtypes that the kernel receives. By default, their own.
        linear: the groups of inputs in which the op is linear while the rest stay fixed. True is all at once.
        selects: the op leaves some elements out, and its rule gives them exactly zero.
        differentiable: if False, a tape does not follow the result.
        effect: the op runs even if nothing uses its result.
        operator: it is a Python operator, so Python scalars give a Python scalar.
        keeps_layout: NumPy orders the result's memory like the operands', as for any elementwise op or reduction.
        batch: `(inputs, batched flags, **attrs)` to the results, with every batch axis first; or
            NotImplemented, for a loop over the examples.
        domain: open bounds on each input, within which an elementwise op is real and smooth.
        sample: `(draw)` to `(inputs, attrs)`, for ops whose kind does not say what is valid.
        complex: the gradient function is right for complex inputs too.
        listed: users and files can name it.

    An op that can fail on some values has the attr `line`, which names the user's line in the error.
    """

    name: str
    infer: Callable[..., Any]
    _: KW_ONLY
    kind: Kind = "other"
    arity: int | None = None
    operands: Callable[..., Sequence[np.dtype]] | None = None
    linear: bool | Sequence[Sequence[int]] = False
    selects: bool = False
    writes: bool = False
    rounds: bool | Callable[[Signature], bool] | None = None
    differentiable: bool = True
    effect: bool = False
    operator: bool = False
    keeps_layout: bool = False
    batch: Callable[..., Any] | None = None
    domain: Sequence[Bounds] = ()
    sample: Callable[[Draw], tuple[Sequence[Any], dict[str, Any]]] | None = None
    complex: bool = True
    listed: bool = True
    user_defined: bool = False
    kernels: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.keeps_layout |= self.kind in ("elementwise", "reduction")
        if self.listed:
            SCHEMAS[self.name] = self
        registry_changed()

    def __repr__(self) -> str:
        inputs = "" if self.arity is None else f", {self.arity} input{'s' * (self.arity != 1)}"
        return f"<op {self.name}: {self.kind}{inputs}>"


SCHEMAS: dict[str, Schema] = {}
registry_version = 0


def registry_changed() -> None:
    """Outdate everything that was derived from an op's definition or gradient function."""
    global registry_version
    registry_version += 1


class Signature:
    """An op at particular input types and attrs. Made only by `signature`, so equal ones are identical."""

    __slots__ = (
        "__weakref__",
        "attrs",
        "can_fail",
        "cost",
        "derivative",
        "differentiable",
        "effect",
        "graphs",
        "immediate",
        "inputs",
        "items",
        "kernel",
        "light",
        "nbytes",
        "operands",
        "outputs",
        "schema",
        "type",
    )  # fmt: skip

    def __init__(self, schema: Schema, inputs: tuple[Type, ...], attrs: dict[str, Any], result: Any) -> None:
        self.schema, self.inputs, self.attrs = schema, inputs, attrs
        self.type: Any = result  # a Type, or a tuple of them
        self.outputs: tuple[Type, ...] = result if isinstance(result, tuple) else (result,)
        self.operands = tuple(schema.operands(*inputs) if schema.operands else map(_dtype, inputs))
        self.nbytes = sum(map(_nbytes, self.outputs))
        self.differentiable = schema.differentiable and any(map(_inexact, self.outputs))
        self.graphs: tuple[Graph, ...] = ()
        self.effect = schema.effect
        self.can_fail = "line" in attrs
        for value in attrs.values():
            if isinstance(value, Graph):
                self.graphs += (value,)
                self.effect |= value.has_effect()
        self.items = tuple(map(_item, count(), result)) if isinstance(result, tuple) else None
        # Light ops are pure and small, so they can run with no plan, and run again if one fails.
        self.light = not (self.graphs or self.effect or schema.user_defined or schema.name == "Call")
        if self.nbytes > (LIGHT_WRITE if schema.writes else LIGHT_RESULT) and schema.name != "Input":
            self.light = False
        for type_ in (*inputs, *self.outputs):
            if type_.device != HOST or (type_.nbytes > LIGHT_OPERAND and not _touches_little(schema)):
                self.light = False
        # What the layers above have worked out, kept here because they ask for it once per node.
        self.derivative: Any = None
        self.kernel: Any = None
        self.immediate: Any = None
        self.cost: Any = None

    def __repr__(self) -> str:
        return f"{self.schema.name}({', '.join(map(str, self.inputs))})"


def _touches_little(schema: Schema) -> bool:
    return schema.name in ("Input", "Slice", "Gather")


_signatures: WeakValueDictionary[tuple, Signature] = WeakValueDictionary()
_interning = threading.RLock()


def signature(schema: Schema, inputs: tuple[Type, ...], /, **attrs: Any) -> Signature:
    """Check the inputs and infer the result's type, once per distinct call."""
    key = (schema, inputs, *sorted(attrs.items()))
    found = _signatures.get(key)
    if found is None:
        result = schema.infer(*inputs, **attrs)
        if inputs:
            device = attrs["device"] if schema is TO_DEVICE else _common_device(schema, inputs)
            if isinstance(result, tuple):
                result = tuple(type_of(t.shape, t.dtype, device, t.weak) for t in result)
            elif result.device != device:
                result = type_of(result.shape, result.dtype, device, result.weak)
        made = Signature(schema, inputs, attrs, result)
        with _interning:
            found = _signatures.setdefault(key, made)
    return found


def _common_device(schema: Schema, inputs: tuple[Type, ...]) -> str:
    """Host values go along with their companions on another device."""
    devices = set(map(_device, inputs)) - {HOST}
    if len(devices) > 1:
        raise ValueError(
            f"{schema.name} got tensors on {' and '.join(sorted(devices))}. Move one with x.to_device(...)."
        )
    return devices.pop() if devices else HOST


def _item(index: int, type_: Type) -> Signature:
    return signature(ITEM, (), index=index, type=type_)


def input_node(type_: Type) -> Node:
    if type_.input is None:
        type_.input = (Signature(INPUT, (), {"type": type_}, type_),)  # interning would keep the type alive
    return type_.input


def scalar_node(type_: Type) -> Node:
    if type_.scalar is None:
        type_.scalar = (Signature(SCALAR, (), {"type": type_}, type_),)
    return type_.scalar


# The ops that give graphs their structure. They have no kernels.
_structural = partial(Schema, differentiable=False, listed=False)
INPUT = _structural("Input", lambda *, type: type)
SCALAR = _structural("Scalar", lambda *, type: type)  # an input whose data is a Python number
NUMBER = _structural("Number", lambda *, type, beside_array: type)  # the same, with no tensor to watch
ITEM = _structural("Item", lambda *, index, type: type)
CALL = _structural("Call", lambda *, callee, compile: callee.output_types)
INPUTS = (INPUT, SCALAR, NUMBER)

TO_DEVICE = Schema(
    "ToDevice",
    lambda x, *, device: x,
    kind="elementwise",
    arity=1,
    linear=True,
    sample=lambda draw: ([draw.array(*draw.shape())], {"device": HOST}),
)
