"""The `autodiff` command: graph files for programs in any language."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from autodiff import __version__
from autodiff.graphs import Graph, export, load, numbers, reader, storage
from autodiff.graphs.fields import expect, located, members
from autodiff.graphs.listing import Value
from autodiff.pickles import migrated
from gradients.registry import RULES, list_ops, op_schema
from tape.errors import GradientError, TraceError
from tape.ir.attrs import REQUIRED, Derived

STREAM = "-"


def _graph(path: str) -> Graph:
    return Graph.from_json(_read(path)) if path == STREAM else load(path)


def _read(path: str) -> bytes:
    return sys.stdin.buffer.read(reader.MAX_BYTES + 1) if path == STREAM else storage.read_bytes(path, reader.MAX_BYTES)


def _grad(options: argparse.Namespace) -> str:
    return _graph(options.graph).gradient().to_json()


def _input(given: Any, value: Value) -> np.ndarray:
    with located(f"input {value.name}"):
        if type(given) is dict:
            members(given, "it", ["shape"], ["name", "dtype", "value", "base64"])
            if given.get("dtype", value.dtype.name) != value.dtype.name:
                raise ValueError(f"it must be {value.dtype.name}")
            shape = tuple(expect(size, int, "a size") for size in expect(given["shape"], list, "its shape"))
            return numbers.decoded(given, value.dtype, shape)
        array = numbers.from_json(given, value.dtype, len(value.shape))
        if 0 in array.shape:  # [] does not show the later sizes
            empty = array.shape.index(0) + 1
            return array.reshape([*array.shape[:empty], *[size or 0 for size in value.shape[empty:]]])
        return array


def _run(options: argparse.Namespace) -> str:
    graph = _graph(options.graph)
    if options.graph == options.inputs == STREAM and graph.inputs:
        raise ValueError("the graph and its inputs cannot both come from standard input")
    names = [value.name for value in graph.inputs]
    with located("the inputs"):
        given = reader.parse(_read(options.inputs)) if names else []
        if type(given) is dict:
            given = list(map(members(given, "the object", names).get, names))
        if type(given) is not list or len(given) != len(names):
            raise ValueError(f"expected an array of {len(names)} values, or an object with the keys {', '.join(names)}")
    result = graph(*graph._contents.arguments.unflatten(map(_input, given, graph.inputs)))
    arrays = [x.numpy() for x in graph._contents.result.flatten_up_to(result)]
    outputs = [{"dtype": x.dtype.name, "shape": x.shape, "value": numbers.to_json(x)} for x in arrays]
    return json.dumps(outputs) + "\n"


def _show(options: argparse.Namespace) -> str:
    graph = _graph(options.graph)
    return graph.to_svg() if options.svg or options.output.endswith(".svg") else f"{graph}\n"


def _export(options: argparse.Namespace) -> str | bytes:
    exported = export(_graph(options.graph), options.platforms.split(","), return_ok=options.return_ok)
    text = options.text or options.output.endswith(".mlir") or (options.output == STREAM and sys.stdout.isatty())
    return exported.mlir_module() if text else bytes(exported.serialize())


def _described(default: Any) -> dict[str, Any]:
    if default is REQUIRED:
        return {"required": True}
    return {"derived": default.text} if isinstance(default, Derived) else {"default": default}


def _ops(options: argparse.Namespace) -> str:
    rows: list[dict[str, Any]] = []
    for schema in map(op_schema, options.names or [name for name in list_ops() if op_schema(name).portable]):
        attrs = {} if schema.user_defined else schema.file_attrs
        described = {name: _described(attr.default) for name, attr in attrs.items()}
        rows.append({"op": schema.name, "inputs": schema.arity, "attrs": described, "gradient": schema.name in RULES})
    if options.json:
        return json.dumps(rows, indent=1) + "\n"
    lines = [f"{'op':<28}{'inputs':<8}{'gradient':<10}attrs"]
    for row in rows:
        listed = ", ".join(
            name if "required" in how else f"{name}={how.get('derived') or json.dumps(how['default'])}"
            for name, how in row["attrs"].items()
        )
        inputs = "many" if row["inputs"] is None else row["inputs"]
        lines.append(f"{row['op']:<28}{inputs:<8}{'yes' if row['gradient'] else 'no':<10}{listed}".rstrip())
    return "\n".join(lines) + "\n"


def _schema(options: argparse.Namespace) -> bytes:
    return resources.files("autodiff.graphs").joinpath("graph.schema.json").read_bytes()


def _migrate(options: argparse.Namespace) -> bytes:
    return migrated(
        sys.stdin.buffer.read() if options.file == STREAM else storage.read_bytes(options.file, sys.maxsize)
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autodiff", description="Differentiate, run, show and export graph files.")
    parser.add_argument("--version", action="version", version=f"autodiff {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, action: Any, summary: str, reads: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=action)
        if reads:
            added.add_argument("graph", help="a graph file: a path, an fsspec URL, or - for standard input")
        added.add_argument("-o", "--output", default=STREAM, help="where to write; by default, standard output")
        return added

    command("grad", _grad, "write the graph from the inputs and the outputs' gradients to the inputs' gradients")
    run = command("run", _run, "compute a graph's outputs, as JSON")
    run.add_argument("inputs", nargs="?", default=STREAM, help="JSON, in order or by name; by default, standard input")
    command("show", _show, "list a graph's ops, or draw them").add_argument("--svg", action="store_true", help="draw")
    exporting = command("export", _export, "write StableHLO, as bytes for jax.export.deserialize")
    exporting.add_argument("--platforms", default="cpu,cuda,tpu", help="by default, cpu,cuda,tpu")
    exporting.add_argument("--text", action="store_true", help="write the MLIR text")
    exporting.add_argument("--return-ok", action="store_true", help="also return whether every check held")
    listing = command("ops", _ops, "list the ops that a file may use, with their attrs", reads=False)
    listing.add_argument("names", nargs="*", help="only these ops")
    listing.add_argument("--json", action="store_true", help="write JSON")
    command("schema", _schema, "write the JSON Schema of the format", reads=False)
    migrating = command("migrate", _migrate, "update a pickle of the first release, without running it", reads=False)
    migrating.add_argument("file", help="a path, an fsspec URL, or - for standard input")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 0, 1 for a bad file or a failed run, and 2 for bad arguments."""
    options = _parser().parse_args(arguments)
    try:
        result = options.action(options)
        data = result if isinstance(result, bytes) else result.encode(errors="backslashreplace")
        if options.output == STREAM:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            storage.replace(options.output, data)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (
        OSError, ValueError, TypeError, LookupError, ArithmeticError, MemoryError, ImportError, NotImplementedError,
        GradientError, TraceError,
    ) as error:  # fmt: skip
        print(f"autodiff: {error}", file=sys.stderr)
        return 1
    return 0
