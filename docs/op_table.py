"""Writes ops.md from the registry."""

from pathlib import Path

import autodiff as ad
from gradients.registry import RULES
from gradients.rules.slopes import zero_gradient
from tape.ir.schema import Schema

INTRODUCTION = """\
# Ops

These are the {count} primitive ops. Every other function is composed from them. Their names are what
`ad.register_gradient`, `ad.override_gradient`, `ad.op_schema` and `check_op` take, and what graphs show. To see which
ops a function records, print `ad.trace(f, *args)`. `make ops` writes this page from the registry.

| Column | Meaning |
|---|---|
| Inputs | The length of `op.inputs`. |
| Attrs | The op's other arguments, in `op.attrs`. The command `autodiff ops` gives their defaults. |
| Gradient | The file that holds the formula. A dash means that a tape does not follow the result. |
"""
SECTIONS = {"elementwise": "Elementwise", "reduction": "Reductions", "movement": "Data movement", "other": "Others"}


def row(schema: Schema) -> str:
    attrs = ", ".join(f"`{name}`" for name in schema.file_attrs)
    inputs = "varies" if schema.arity is None else schema.arity
    if RULES.get(schema.name) is zero_gradient:
        gradient = "zero"
    elif schema.name in RULES:
        module = RULES[schema.name].__module__
        gradient = f"[{module.rpartition('.')[2]}](../{module.replace('.', '/')}.py)"
    else:
        gradient = "none" if schema.differentiable else "-"
    return f"| `{schema.name}` | {inputs} | {attrs} | {gradient} |"


def page() -> str:
    schemas = [schema for schema in map(ad.op_schema, ad.list_ops()) if not schema.user_defined]
    lines = [INTRODUCTION.format(count=len(schemas))]
    for kind, title in SECTIONS.items():
        rows = [row(schema) for schema in schemas if schema.kind == kind]
        lines += [f"## {title}", "", "| Op | Inputs | Attrs | Gradient |", "|---|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page(), encoding="utf-8")
