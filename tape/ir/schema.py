"""What an op is: its schema, and its signature at particular input types and attrs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import count
from operator import attrgetter, itemgetter
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from tape.cache import Interned
from tape.ir import dependence
from tape.ir.attrs import ALL_AXES, Attr
from tape.ir.graph import Graph, Node
from tape.ir.types import HOST, Shape, Type, type_of
from tape.ir.validation import Validate

T = TypeVar("T")
Kind = Literal["elementwise", "reduction", "movement", "other"]
LIGHT_WRITE, LIGHT_RESULT, LIGHT_OPERAND = 1 << 19, 1 << 20, 1 << 20  # bytes. With no plan, a write copies.
_dtype, _serial, _signature = attrgetter("dtype"), attrgetter("serial"), itemgetter(0)
_new_serial = count().__next__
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
    """Everything that is known about an op. Its kernels and its gradient function are registered under its name.

    Only `name` and `infer` are required. Every other default is safe, if perhaps slow.

    Types:
        infer: `(*input types, **attrs)` to the result's type, or a tuple of types. It raises on bad input.
        kind: elementwise ops and reductions get their batching rule and their dependence from it.
        arity: the number of inputs, if it is fixed.
        operands: `(*input types)` to the dtypes that the kernel receives. By default, their own.
        operator: it is a Python operator, so Python scalars give a Python scalar.
        keeps_layout: NumPy orders the result's memory like the operands', as for any elementwise op or reduction.

    Structure:
        depends: which input elements each result element depends on; see `tape.ir.dependence`. Sparse Jacobians and
            the masks of the backward pass follow it.
        batch: `(inputs, batched flags, **attrs)` to the results, with every batch axis first; or
            NotImplemented, for a loop over the examples.
        linear: the groups of inputs in which the op is linear while the rest stay fixed. True is all at once.
        selects: the op leaves some elements out, and its rule gives them exactly zero.
        differentiable: if False, a tape does not follow the result.

    Running:
        can_fail: it can raise on some values. It then takes the attr `line`, the user's line to name in the error. If
            it declares the attr `check`, as files call that, then without a line it gives NaN and does not raise.
        effect: the op runs even if nothing uses its result.
        writes: the result is the first input with a part changed, so a backend may update that in place.
        reads_part: its cost depends on the size of its result, and not on that of its first input.

    Graph files:
        attrs: what each attr holds, and its default; see `tape.ir.attrs`. Other keywords of `infer` may hold anything.
        validate: `(input types, attrs, non_negative)` raises ValueError on what `infer` and the kernels assume.
        index_bounds: `(input types, attrs)` to, for each input that holds indices, the number that they must be below.
        to_file, from_file: convert attrs whose form in a file is not the one in a signature.
        listed: users and files can name it.
        portable: it means the same in another process, so a file may hold it.

    The gradient checker:
        sample: `(draw)` to `(inputs, attrs)`, for ops whose kind does not say what is valid.
        domain: open bounds on each input, within which an elementwise op is real and smooth.
        complex: the gradient function is right for complex inputs too.
        exact: it never rounds; or `(signature)` to that. It is so by default for data movement and selection.
    """

    name: str
    infer: Callable[..., Any]
    _: KW_ONLY
    kind: Kind = "other"
    arity: int | None = None
    operands: Callable[..., Sequence[np.dtype]] | None = None
    operator: bool = False
    keeps_layout: bool = False
    depends: dependence.Depends = dependence.dense
    batch: Callable[..., Any] | None = None
    linear: bool | Sequence[Sequence[int]] = False
    selects: bool = False
    differentiable: bool = True
    can_fail: bool = False
    effect: bool = False
    writes: bool = False
    reads_part: bool = False
    attrs: Mapping[str, Attr] = field(default_factory=dict)
    validate: Validate | None = None
    index_bounds: Callable[[Sequence[Type], dict[str, Any]], dict[int, Any]] | None = None
    to_file: Callable[[Signature, dict[str, Any]], dict[str, Any]] | None = None
    from_file: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    listed: bool = True
    portable: bool = True
    sample: Callable[[Draw], tuple[Sequence[Any], dict[str, Any]]] | None = None
    domain: Sequence[Bounds] = ()
    complex: bool = True
    exact: bool | Callable[[Signature], bool] | None = None
    user_defined: bool = False
    kernels: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind in ("elementwise", "reduction"):
            self.keeps_layout = True
            self.depends = dependence.elementwise if self.kind == "elementwise" else dependence.reduction
        if self.kind == "reduction":
            self.attrs = {"axes": Attr("axis", ALL_AXES, many=True, unordered=True), **self.attrs}
        if self.exact is None:
            self.exact = self.kind == "movement" or self.selects or not self.differentiable
        if self.listed:
            SCHEMAS[self.name] = self
        registry_changed()

    @cached_property
    def file_attrs(self) -> Mapping[str, Attr]:
        """The attrs that a built-in op has in a file: the declared ones, or else the keywords of `infer`."""
        if self.from_file is not None:
            return self.attrs
        keywords = [p for p in inspect.signature(self.infer).parameters.values() if p.kind is p.KEYWORD_ONLY]
        return {p.name: Attr("any", p.default) for p in keywords if p.name != "line"} | dict(self.attrs)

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
        "outline",
        "outputs",
        "schema",
        "serial",
        "sizes",
        "type",
    )  # fmt: skip

    def __init__(self, schema: Schema, inputs: tuple[Type, ...], attrs: dict[str, Any], result: Any) -> None:
        self.schema, self.inputs, self.attrs = schema, inputs, attrs
        self.serial = _new_serial()
        self.type: Any = result  # a Type, or a tuple of them
        self.outputs: tuple[Type, ...] = result if isinstance(result, tuple) else (result,)
        self.graphs: tuple[Graph, ...] = ()
        self.effect = schema.effect
        self.can_fail = schema.can_fail and "line" in attrs
        for value in attrs.values():
            if isinstance(value, Graph):
                self.graphs += (value,)
                self.effect |= value.has_effect()
        self.items = tuple(map(_item, count(), result)) if isinstance(result, tuple) else None
        # Light ops are pure and small, so they can run with no plan, and run again if one fails.
        light = not (self.graphs or self.effect or schema.user_defined or schema is CALL)
        nbytes, inexact = 0, False
        for type_ in self.outputs:
            nbytes, inexact = nbytes + type_.nbytes, inexact or type_.inexact
        for type_ in inputs + self.outputs:
            if type_.device != HOST or (type_.nbytes > LIGHT_OPERAND and not schema.reads_part):
                light = False
        self.light = light and (nbytes <= (LIGHT_WRITE if schema.writes else LIGHT_RESULT) or schema is INPUT)
        self.nbytes, self.differentiable = nbytes, inexact and schema.differentiable
        # What the layers above have worked out, kept here because they ask for it once per node.
        self.derivative: Any = None
        self.kernel: Any = None
        self.immediate: Any = None
        self.cost: Any = None
        self.outline: Any = None  # this and `sizes` are set by `tape.ir.outlines`
        self.sizes: tuple[Any, ...] = ()

    @property
    def operands(self) -> tuple[np.dtype, ...]:
        """The dtypes that the kernel receives."""
        return tuple(self.schema.operands(*self.inputs) if self.schema.operands else map(_dtype, self.inputs))

    def __repr__(self) -> str:
        return f"{self.schema.name}({', '.join(map(str, self.inputs))})"


_signatures: Interned[Signature] = Interned()


def signature(schema: Schema, inputs: tuple[Type, ...], /, **attrs: Any) -> Signature:
    """Check the inputs and infer the result's type, once per distinct call."""
    key = (schema, inputs, *sorted(attrs.items())) if attrs else (schema, inputs)
    found = _signatures.get(key)
    if found is None:
        result = schema.infer(*inputs, **attrs)
        if inputs:
            device = attrs["device"] if schema is TO_DEVICE else _common_device(schema, inputs)
            if isinstance(result, tuple):
                result = tuple([type_of(t.shape, t.dtype, device, t.weak) for t in result])
            elif result.device != device:
                result = type_of(result.shape, result.dtype, device, result.weak)
        found = _signatures.add(key, Signature(schema, inputs, attrs, result))
    return found


def _common_device(schema: Schema, inputs: tuple[Type, ...]) -> str:
    """Host values go along with their companions on another device."""
    device = HOST
    for type_ in inputs:
        if type_.device != HOST:
            if device not in (HOST, type_.device):
                devices = " and ".join(sorted({x.device for x in inputs} - {HOST}))
                raise ValueError(f"{schema.name} got tensors on {devices}. Move one with x.to_device(...).")
            device = type_.device
    return device


def serials(nodes: Sequence[Node]) -> int:
    """To go with the hash of some nodes. That comes from addresses, which new signatures take over from dead ones."""
    return sum(map(_serial, map(_signature, nodes)))


@lru_cache(1024)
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
INPUT = _structural("Input", lambda *, type: type, reads_part=True)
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
    portable=False,
    exact=True,
    sample=lambda draw: ([draw.array(*draw.shape())], {"device": HOST}),
)
