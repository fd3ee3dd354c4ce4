"""The text of a file as a graph. Nothing in it is run or trusted."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from autodiff.graphs import attr_json, nesting, numbers
from autodiff.graphs.contents import Contents
from autodiff.graphs.fields import GraphFormatError, dtype_named, expect, located, members, shown
from autodiff.graphs.formulas import check_solvable, parse_size
from autodiff.graphs.listing import distinct_names
from autodiff.graphs.rewriting import Rewriter
from autodiff.graphs.validation import check_inputs, check_outputs, check_type
from gradients.registry import op_schema
from tape.ir.graph import Graph
from tape.ir.schema import Schema
from tape.ir.symbolic_sizes import Symbol, holds_unknown, require
from tape.ir.types import Type, type_of
from tape.ops.control import SCAN
from tape.recorder.tensor import Tensor, from_numpy
from tape.variable import Variable

FORMAT, VERSION = "autodiff.graph", 1

MAX_BYTES = 1 << 31
MAX_NODES = 1_000_000  # inputs, constants and ops, those of bodies included
MAX_DEPTH = 16  # of bodies within bodies
MAX_SYMBOLS = 64

_OPTIONAL = ("requires", "constants", "updates", "arguments", "result", "first_backward", "metadata", "$schema")


def parse(text: str | bytes) -> Any:
    """JSON, in any encoding that the standard allows."""
    if len(text) > MAX_BYTES:
        raise GraphFormatError(f"a file is limited to {MAX_BYTES >> 30} GiB")
    try:
        return json.loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise GraphFormatError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise GraphFormatError(f"it is not valid JSON: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"an object has a key twice, among {shown([key for key, _ in pairs])}")
    return found


def read(text: str | bytes) -> Contents:
    document = parse(text)
    if type(document) is not dict or document.get("format") != FORMAT:
        raise GraphFormatError(f'it is not a graph: expected a JSON object with "format": "{FORMAT}"')
    version = expect(document.get("version"), int, '"version"')
    if version != VERSION:
        advice = " Upgrade autodiff to open it." if version > VERSION else ""
        raise GraphFormatError(f"it has version {version}, and this release reads version {VERSION}.{advice}")
    members(document, "the graph", ["format", "version", "inputs", "nodes", "outputs"], _OPTIONAL)
    return _Reader().contents(document)


class _Reader:
    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.sizes: dict[str, Any] = {}
        self.sealed = False  # only the graph's inputs bring in symbols
        self.depth = self.count = 0
        self.variants: dict[str, Schema] = {}

    def contents(self, document: dict[str, Any]) -> Contents:
        inputs = self._declarations(document["inputs"], "input")
        with located("inputs"):
            check_solvable([type_ for _, type_ in inputs], list(self.symbols.values()))
        self.sealed = True
        self._require(document.get("requires", []))
        with located("arguments"):
            given = expect(document.get("arguments", list(range(len(inputs)))), list, "it")
            order, arguments = nesting.from_json(given, len(inputs))
        declared = self._declarations(document.get("constants", []), "constant", ("value", "base64"))
        constants = self._constants(declared, document.get("constants", []))
        sources = [*[inputs[index] for index in order], *declared]
        builder, positions = self._nodes(sources, document["nodes"])
        outputs = _named(document["outputs"], positions, "outputs")
        with located("result"):
            default = 0 if len(outputs) == 1 else list(range(len(outputs)))
            order, result = nesting.from_json(document.get("result", default), len(outputs))
        updates = expect(document.get("updates", {}), dict, "updates")
        targets, values = (_named(list(names), positions, "updates") for names in (updates, updates.values()))
        for name, target, value in zip(updates, targets, values, strict=True):
            if not len(inputs) <= target < len(sources) or builder.type(target) is not builder.type(value):
                raise GraphFormatError(f"updates: {shown(name)} must be a constant, and keep its shape and dtype")
            constants[target - len(inputs)] = Variable(constants[target - len(inputs)], name=name, trainable=False)
        first_backward = document.get("first_backward")
        return Contents(
            Graph(builder.nodes, builder.arity, [*[outputs[index] for index in order], *values]),
            arguments,
            result,
            distinct_names(name for name, _ in sources),
            constants,
            [target - len(inputs) for target in targets],
            list(self.symbols.values()),
            None if first_backward is None else expect(first_backward, int, "first_backward"),
            trusted=False,
        )

    def size(self, value: Any) -> Any:
        if type(value) is not str:
            if value is None:
                raise GraphFormatError('a size cannot be null. Name an unknown one, such as "n".')
            return expect(value, int, "a size")
        if value not in self.sizes:
            try:
                size = parse_size(value, self._symbol)
            except ValueError as error:
                raise GraphFormatError(str(error)) from None
            for number in getattr(size, "terms", {(): size}).values():
                expect(number, int, "a number in a size")
            self.sizes[value] = size
        return self.sizes[value]

    def _symbol(self, name: str) -> Symbol:
        if name not in self.symbols:
            if self.sealed:
                raise ValueError(f"the size {name!r} is in no input's shape")
            if len(self.symbols) == MAX_SYMBOLS:
                raise ValueError(f"a graph is limited to {MAX_SYMBOLS} unknown sizes")
            self.symbols[name] = Symbol(name)
        return self.symbols[name]

    def _require(self, conditions: Any) -> None:
        with located("requires"):
            for text in expect(conditions, list, "it"):
                left, sign, right = expect(text, str, "a condition").partition(">=")
                if not sign or not require(self.size(left) - self.size(right)):
                    raise ValueError(f'{shown(text)} is not a condition that can hold, such as "n >= 2"')
        self.sizes.clear()  # formulas may now be simpler

    def _listed(self, items: Any, what: str) -> list[Any]:
        self.count += len(expect(items, list, what))
        if self.count > MAX_NODES:
            raise GraphFormatError(f"a graph is limited to {MAX_NODES:,} nodes")
        return items

    def _declarations(self, items: Any, what: str, more: Sequence[str] = ()) -> list[tuple[str, Type]]:
        found = []
        for index, item in enumerate(self._listed(items, f"{what}s")):
            with located(f"{what} {index}"):
                members(item, "it", ["name", "dtype", "shape"], ["weak", *more])
                shape = tuple(map(self.size, expect(item["shape"], list, "its shape")[:100]))
                weak = expect(item.get("weak", False), bool, "weak")
                check_type(type_ := type_of(shape, dtype_named(item["dtype"]), weak=weak))
                found.append((expect(item["name"], str, "its name"), type_))
        return found

    def _constants(self, declared: Sequence[tuple[str, Type]], items: Sequence[Any]) -> list[Tensor]:
        constants = []
        for (name, type_), item in zip(declared, items, strict=True):
            with located(f"constant {shown(name)}"):
                if holds_unknown(type_.shape):
                    raise ValueError("its shape must be known")
                constants.append(from_numpy(numbers.decoded(item, type_.dtype, type_.shape)))
        return constants

    def body(self, value: Any) -> Graph:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise GraphFormatError(f"graphs within graphs are limited to a depth of {MAX_DEPTH}")
        members(value, "a body", ["inputs", "nodes", "outputs"])
        builder, positions = self._nodes(self._declarations(value["inputs"], "input"), value["nodes"])
        self.depth -= 1
        return Graph(builder.nodes, builder.arity, _named(value["outputs"], positions, "outputs"))

    def _nodes(self, sources: Sequence[tuple[str, Type]], nodes: Any) -> tuple[Rewriter, dict[str, int]]:
        builder, positions = Rewriter([type_ for _, type_ in sources]), dict[str, int]()
        _define([name for name, _ in sources], 0, positions)
        for index, node in enumerate(self._listed(nodes, "nodes")):
            op = node.get("op") if type(node) is dict else None
            place = f"node {index} ({op[:80]})" if type(op) is str else f"node {index}"
            with located(place):
                members(node, "it", ["op", "outputs"], ["inputs", "attrs"])
                self._node(node, builder, positions, f"{place} of a loaded graph")
        return builder, positions

    def _node(self, node: dict[str, Any], builder: Rewriter, positions: dict[str, int], place: str) -> None:
        schema, given = op_schema(expect(node["op"], str, "op")[:80]), node.get("attrs", {})
        if not schema.portable:
            raise ValueError("this op cannot be in a file")
        operands = _named(node.get("inputs", []), positions, "inputs")
        inputs = list(map(builder.type, operands))
        if schema.arity not in (None, len(inputs)) or not (inputs or schema.arity == 0 or schema is SCAN):
            wanted = "some" if schema.arity is None else schema.arity
            raise ValueError(f"it takes {wanted} inputs, and got {len(inputs)}")
        internal = attr_json.from_json(schema, given, inputs, self, place)
        if schema.user_defined:  # 1, 1.0 and true are different attrs, but equal keys
            schema = self.variants.setdefault(f"{schema.name}{given}", copy.copy(schema))
        check_inputs(schema, inputs, internal)
        try:
            position = builder.op(schema, operands, internal)
        except Exception as error:  # a user's kernel, which finds the op's shapes, may raise anything
            raise ValueError(str(error)) from None
        made = builder.nodes[position][0]
        check_outputs(made)
        count = len(given["body"]["outputs"] if schema is SCAN else made.outputs)
        if len(expect(node["outputs"], list, "outputs")) != count:
            raise ValueError(f"it has {count} outputs, and {len(node['outputs'])} are named")
        _define(node["outputs"], position + (made.items is not None), positions)


def _named(names: Any, positions: dict[str, int], what: str) -> list[int]:
    for name in expect(names, list, what):
        if expect(name, str, f"each of {what}") not in positions:
            raise GraphFormatError(f"{what}: no input, constant or earlier node is named {shown(name)}")
    return [positions[name] for name in names]


def _define(names: Sequence[Any], first: int, positions: dict[str, int]) -> None:
    for position, name in enumerate(names, first):
        if positions.setdefault(expect(name, str, "a name"), position) != position:
            raise GraphFormatError(f"the name {shown(name)} is used twice")
