"""`graph.to_python()`: a graph as the source of a function. Whatever the graph names stays text, and is never code."""

import keyword
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from autodiff.containers.structure import FIXED, LEAF_NODE, MAPPING, Structure
from autodiff.graphs import attrs as file_attrs
from autodiff.graphs.contents import Contents
from autodiff.graphs.fields import GraphFormatError
from autodiff.graphs.formulas import solve
from autodiff.graphs.python_expressions import (
    Code,
    array,
    expression,
    filled,
    number,
    quoted,
    subscript,
    takes_numbers,
)
from tape.ir.graph import Graph
from tape.ir.schema import ITEM, Signature
from tape.ir.symbolic_sizes import Size, Symbol, evaluate
from tape.ir.types import Type
from tape.ops.control import COND, PRINT, SCAN, WHILE
from tape.ops.indexing import SLICE_UPDATE
from tape.packages import OUR_PACKAGES
from tape.recorder.tracing import CONSTANT

INLINE = 56  # characters. A longer expression gets a name, even if it is used once.
_RESERVED = {"ad", "b64decode", "complex", "f", "max", "np"}


class _Writer:
    """Writes statements, with each name used once in the whole text, so that an inner function can use an outer's."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.imports = {"import autodiff as ad": None}
        self.depth = 0
        self.taken: Counter[str] = Counter(_RESERVED)
        self.temporaries = count()
        self.sizes: dict[Symbol, Size] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text if text else "")

    def name(self, wanted: str | None = None) -> str:
        if wanted is None:
            return f"v{next(self.temporaries)}"
        base = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:40] or "x"
        name = base = f"x_{base}" if keyword.iskeyword(base) or re.fullmatch(r"\d.*|v\d+", base) else base
        while name in self.taken:
            self.taken[base] += 1
            name = f"{base}_{self.taken[base]}"
        self.taken[name] = 1
        return name

    def named(self, code: Code) -> Code:
        if code.text.isidentifier() or code.number is not None:
            return code
        self.line(f"{(name := self.name())} = {code}")
        return Code(name)

    def literal(self, value: Any) -> str:
        if type(value) is Size:
            return str(evaluate(value, self.sizes))
        if isinstance(value, tuple) and type(value).__module__.startswith(OUR_PACKAGES):  # an op's options
            self.imports[f"from {type(value).__module__} import {type(value).__name__}"] = None
            self.taken[type(value).__name__] += 1
            return f"{type(value).__name__}({', '.join(map(self.literal, value))})"
        if isinstance(value, tuple):
            return _tuple(list(map(self.literal, value)))
        if isinstance(value, np.dtype):
            return f"np.dtype({quoted(value.name)})"
        if isinstance(value, str):
            return quoted(str(value))
        if isinstance(value, np.generic):
            return f"{array(np.asarray(value))}[()]"
        if type(value) in (float, complex):
            return number(np.asarray(value)[()]).text
        if value is None or type(value) in (bool, int):
            return repr(value)
        raise GraphFormatError(f"an op in the graph holds a {type(value).__name__}, which cannot be written as text")

    def nest(self, structure: Structure, leaves: Iterator[Any]) -> str:
        """Any container but a list or a dict becomes a tuple."""
        if structure.kind in (LEAF_NODE, FIXED):
            return "None" if structure.kind == FIXED else str(next(leaves))
        items = [self.nest(child, leaves) for child in structure.children]
        if structure.kind == MAPPING:
            return f"{{{', '.join(map('{}: {}'.format, map(self.literal, structure.keys), items))}}}"
        return f"[{', '.join(items)}]" if structure.type is list else _tuple(items)

    def body(self, graph: Graph, arguments: Sequence[Code], backward: int | None = None) -> list[Code]:
        """Write a graph's statements, and return its outputs. `backward` ops come before the backward pass."""
        uses = Counter([*graph.outputs, *[operand for node in graph.body for operand in node[1:]]])
        wanted: dict[int, set[int]] = {}  # of each op with several results, those that are used
        for position, (signature, *operands) in enumerate(graph.body, graph.arity):
            if signature.schema is ITEM and uses[position]:
                wanted.setdefault(operands[0], set()).add(signature.attrs["index"])
        values: list[Any] = list(arguments)
        ops = count()
        for position, (signature, *operands) in enumerate(graph.body, graph.arity):
            if signature.schema is ITEM:
                values.append(values[operands[0]].get(signature.attrs["index"]))
                continue
            if next(ops) == backward and backward:
                self.line("# The backward pass")
            result = self.op(signature, [values[p] for p in operands], sorted(wanted.get(position, ())))
            if isinstance(result, Code) and signature.effect:
                self.line(result.text)
                result = filled("()", np.True_)
            elif isinstance(result, Code) and (uses[position] != 1 or len(result.text) > INLINE):
                result = self.named(result)
            values.append(result)
        return [values[position] for position in graph.outputs]

    def op(self, signature: Signature, inputs: list[Code], wanted: list[int]) -> Code | dict[int, Code]:
        """An expression; or for an op with several results, a statement, and the names of the wanted ones."""
        schema = signature.schema
        if schema is CONSTANT:
            value = np.frombuffer(signature.attrs["data"], signature.type.dtype)[0]
            return filled("()", value)._replace(number=value)
        inputs = [_operand(signature, inputs, index) for index in range(len(inputs))]
        if schema in (SCAN, COND, WHILE):
            write = {SCAN: self._scan, COND: self._cond, WHILE: self._while}[schema]
            return write(signature.attrs, list(map(self.named, inputs)), wanted)
        if schema is PRINT:
            return self._print(signature.attrs["format"], inputs)
        if schema is SLICE_UPDATE and signature.type.ndim and (key := subscript(signature, inputs[2:], self.literal)):
            fresh = inputs[0].text.startswith(("ad.zeros(", "ad.full(")) and inputs[0].text.count("ad.") == 1
            target = self.named(inputs[0] if fresh and inputs[0].text[-1] == ")" else Code(f"ad.copy({inputs[0]})"))
            self.line(f"{target}[{key}] {'+=' if signature.attrs['add'] else '='} {inputs[1]}")
            return target
        code = None if schema.user_defined else expression(signature, inputs, self.literal)
        code = code or self._by_name(signature, inputs)
        if signature.items is None:
            return code
        names = self._results(wanted)
        self.line(f"{_targets([names.get(index, '_') for index in range(len(signature.items))])} = {code}")
        return names

    def _results(self, indices: Sequence[int]) -> dict[int, Code]:
        return {index: Code(self.name()) for index in indices}

    def _by_name(self, signature: Signature, inputs: Sequence[Code]) -> Code:
        """The form that every op has."""
        schema, arguments = signature.schema, [quoted(signature.schema.name), *map(str, inputs)]
        if not schema.listed:
            raise GraphFormatError(f"{schema.name} has no name to call it by, so it cannot be written as Python")
        for name, value in file_attrs.public(signature).items():
            if name in schema.attrs and schema.attrs[name].holds == "slice key":
                value = signature.attrs[name]
            text = self._traced(name, value) if isinstance(value, Graph) else self.literal(value)
            plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"
            arguments.append(f"{name}={text}" if plain else f"**{{{quoted(name)}: {text}}}")
        return Code(f"ad.Graph.apply_op({', '.join(arguments)})")

    def _traced(self, role: str, graph: Graph) -> str:
        parameters = [self.name("x") for _ in range(graph.arity)]
        name = self._begin(role, parameters)
        self._end(_tuple(self.body(graph, list(map(Code, parameters)))))
        specs = [f"ad.TensorSpec({self.literal(t.shape)}, {quoted(t.dtype.name)})" for t in graph.input_types]
        return f"ad.trace({', '.join([name, *specs])})"

    def _begin(self, role: str, parameters: Sequence[str]) -> str:
        if self.lines[-1] and not self.lines[-1].endswith(":"):
            self.line("")
        self.line(f"def {(name := self.name(role))}({', '.join(parameters)}):")
        self.depth += 1
        return name

    def _end(self, result: str) -> None:
        self.line(f"return {result}")
        self.depth -= 1
        self.line("")

    def _unpacked(self, parameter: str, size: int) -> list[Code]:
        """Names for the items of a parameter that is a tuple; or the parameter itself, if it stands for one value."""
        if size == 1:
            return [Code(parameter)]
        names = [Code(self.name()) for _ in range(size)]
        if names:
            self.line(f"{_targets(names)} = {parameter}")
        return names

    def _scan(self, attrs: dict[str, Any], inputs: list[Code], wanted: list[int]) -> dict[int, Code]:
        carries, end = attrs["carries"], attrs["carries"] + attrs["sliced"]
        stacked, carry, row = [index for index in wanted if index >= carries], self.name("carry"), self.name("row")
        name = self._begin("step", [carry, row])
        arguments = [*self._unpacked(carry, carries), *self._unpacked(row, end - carries), *inputs[end:]]
        outputs = self.body(attrs["body"].pruned(outputs=[*range(carries), *stacked]), arguments)
        self._end(f"{_packed(outputs[:carries])}, {_packed(outputs[carries:])}")
        names = self._results([*range(carries), *stacked])
        groups = list(names.values())[:carries], list(names.values())[carries:]
        options = [f"length={self.literal(attrs['length'])}"] * (end == carries) + ["reverse=True"] * attrs["reverse"]
        arguments_text = ", ".join([name, _packed(inputs[:carries]), _packed(inputs[carries:end]), *options])
        self.line(f"{', '.join(_packed(group) if group else '_' for group in groups)} = ad.scan({arguments_text})")
        return names

    def _cond(self, attrs: dict[str, Any], inputs: list[Code], wanted: list[int]) -> dict[int, Code]:
        branches = []
        for role in ("if_true", "if_false"):
            branches.append(self._begin(role, []))
            self._end(_packed(self.body(attrs[role].pruned(outputs=wanted), inputs[1:])))
        names = self._results(wanted)
        self.line(f"{_packed(list(names.values())) if names else '_'} = ad.cond({inputs[0]}, {', '.join(branches)})")
        return names

    def _while(self, attrs: dict[str, Any], inputs: list[Code], wanted: list[int]) -> dict[int, Code]:
        carries, functions = len(attrs["body"].outputs), []
        for role in ("keep_going", "body"):
            functions.append(self._begin(role, [carry := self.name("carry")]))
            self._end(_packed(self.body(attrs[role], [*self._unpacked(carry, carries), *inputs[carries:]])))
        names = self._results(range(carries))
        self.line(
            f"{_packed(list(names.values()))} = ad.while_loop({', '.join(functions)}, {_packed(inputs[:carries])})"
        )
        return names

    def _print(self, format_: Any, inputs: Sequence[Code]) -> Code:
        leaves: list[Any] = list(inputs)
        for place, text in format_.texts:
            leaves.insert(place, quoted(text))
        rest = iter(leaves)
        positional, named = (self.nest(part, rest) for part in format_.structure.children)
        return Code(f"ad.debug_print({quoted(format_.text)}, *{positional}" + f", **{named}" * (named != "{}") + ")")


def _operand(signature: Signature, inputs: Sequence[Code], index: int) -> Code:
    """The text has no weak types. A constant is a bare number only beside an array that gives it the right dtype."""
    code, type_, dtype = inputs[index], signature.inputs[index], signature.operands[index]
    if type_.dtype != dtype and not type_.weak:
        return code
    if code.number is None:
        return code if type_.dtype == dtype else Code(f"ad.astype({code}, {quoted(dtype.name)})")
    with np.errstate(all="ignore"):
        value = np.asarray(code.number).astype(dtype)[()]
    others = [t.dtype for x, t in zip(inputs, signature.inputs, strict=True) if x.number is None]
    bare = takes_numbers(signature) and dtype in others and dtype.kind != "b"
    return (number(value) if bare else filled("()", value))._replace(number=value)


def _tuple(items: Sequence[Any]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def _targets(names: Sequence[Any]) -> str:
    return _tuple(names) if len(names) < 2 else _tuple(names)[1:-1]


def _packed(items: Sequence[Any]) -> str:
    return "None" if not items else str(items[0]) if len(items) == 1 else _tuple(items)


def _described(writer: _Writer, type_: Type) -> str:
    return f"{type_.dtype.name}[{', '.join(map(writer.literal, type_.shape))}]"


def source(contents: Contents) -> str:
    writer, types = _Writer(), contents.input_types
    names = list(map(writer.name, contents.names))
    inputs, constants = names[: len(types)], names[len(types) :]
    for index, (name, x) in enumerate(zip(constants, contents.constants, strict=True)):
        writer.line(f"{name} = ad.{'Variable' if index in contents.updated else 'asarray'}({array(x._array())})")
    writer.lines += [""] * (2 if constants else 1) + [f"def f({', '.join(inputs)}):"]
    writer.depth = 1
    writer.sizes = {symbol: Symbol(writer.name(symbol.name)).size for symbol in contents.symbols}
    pairs = []
    for name, type_ in zip(inputs, types, strict=True):
        writer.line(f"{name} = ad.asarray({name}, {quoted(type_.dtype.name)})  # {_described(writer, type_)}")
        pairs += [(size, Symbol(f"{name}.shape[{axis}]").size) for axis, size in enumerate(type_.shape)]
    for symbol, size in solve(pairs, contents.symbols).items():
        writer.line(f"{writer.sizes[symbol]} = {size}")
    arguments = list(map(Code, names))
    for index in contents.updated:  # the results may use the old values
        arguments[len(types) + index] = writer.named(Code(f"ad.copy({constants[index]})"))
    outputs = writer.body(contents.graph, arguments, contents.first_backward)
    for index, value in zip(contents.updated, outputs[contents.result.num_leaves :], strict=True):
        writer.line(f"{constants[index]}.assign({value})")
    writer.line(f"return {writer.nest(contents.result, iter(outputs))}")
    text = "\n".join(writer.lines)
    imports = ["from base64 import b64decode\n"] * ("b64decode(" in text) + ["import numpy as np\n"] * ("np." in text)
    return "\n".join([*imports, *writer.imports, "", text, ""])
