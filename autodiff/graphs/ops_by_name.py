"""Recording any registered op by its name, with its attrs as a graph's nodes show them."""

from collections.abc import Sequence
from typing import Any

from autodiff.debug.single_ops import as_graph
from autodiff.graphs.attrs import internal
from autodiff.graphs.guarding import guarded
from autodiff.graphs.validation import check_inputs
from gradients.registry import op_schema
from tape.errors import user_line
from tape.ir.attrs import REQUIRED
from tape.ir.schema import signature
from tape.ir.symbolic_sizes import require
from tape.recorder.record import as_tensor
from tape.recorder.replay import call


def apply_op(name: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The op is checked as one in a file would be, since no function of the library's has prepared its inputs."""
    schema = op_schema(name)
    if schema.effect:
        raise ValueError(f"{name} has an effect, so it cannot be recorded by name")
    known = schema.file_attrs
    required = {key for key, attr in known.items() if attr.default is REQUIRED}
    declares_attrs = schema.portable and not schema.user_defined
    if declares_attrs and not required <= attrs.keys() <= known.keys():
        raise TypeError(f"{name} takes the attrs {sorted(known)}, and got {sorted(attrs)}")
    inputs = list(map(as_tensor, operands))
    types = tuple(x.type for x in inputs)
    attrs = internal(schema, attrs, types, user_line())
    check_inputs(schema, types, attrs, require)
    op = signature(schema, types, **attrs)
    results = call(guarded(as_graph(op)), inputs)
    return results[0] if op.items is None else tuple(results)
