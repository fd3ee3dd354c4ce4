"""A graph as the text of a file."""

import json
from typing import Any

from autodiff.graphs import attr_json, nesting, numbers
from autodiff.graphs.contents import Contents
from autodiff.graphs.formulas import requirements
from autodiff.graphs.listing import Listing, Value
from autodiff.graphs.reader import FORMAT, VERSION
from autodiff.graphs.rewriting import portable


def _declaration(value: Value) -> dict[str, Any]:
    shape = [size if type(size) is int else str(size) for size in value.type.shape]
    return {"name": value.name, "dtype": value.dtype.name, "shape": shape} | ({"weak": True} if value.type.weak else {})


def _body(listing: Listing) -> dict[str, Any]:
    nodes = []
    for node in listing.nodes:
        written = attr_json.to_json(node.signature, lambda graph: _body(Listing(graph)))
        names = {"inputs": [value.name for value in node.inputs], "outputs": [value.name for value in node.outputs]}
        nodes.append({"op": node.op} | names | ({"attrs": written} if written else {}))
    outputs = [value.name for value in listing.outputs]
    return {"inputs": list(map(_declaration, listing.inputs)), "nodes": nodes, "outputs": outputs}


def write(contents: Contents) -> str:
    """JSON with a line for each input, constant and node. Equal graphs give equal text."""
    listing = Listing(portable(contents.graph), contents.names, len(contents.constants), contents.updated)
    body = _body(listing)
    pairs = zip(listing.constants, contents.constants, strict=True)
    optional = {
        "requires": [f"{formula} >= {least}" for formula, least in requirements(contents.symbols)],
        "constants": [_declaration(value) | numbers.encoded(x._array()) for value, x in pairs],
        "updates": {constant.name: value.name for constant, value in listing.updates.items()},
    }
    document = {"format": FORMAT, "version": VERSION, "inputs": body["inputs"]}
    document |= {key: value for key, value in optional.items() if value} | body
    document |= {"arguments": nesting.to_json(contents.arguments), "result": nesting.to_json(contents.result)}
    if contents.first_backward is not None:
        document["first_backward"] = contents.first_backward

    def member(key: str, value: Any) -> str:
        if key in ("inputs", "constants", "nodes") and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item, allow_nan=False)}" for item in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {member(key, value)}' for key, value in document.items()) + "\n}\n"
