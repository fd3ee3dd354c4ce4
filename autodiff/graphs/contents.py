"""All that a user's Graph consists of, and its calls at particular sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autodiff.containers.structure import Structure
from autodiff.graphs.formulas import requirements, solve
from autodiff.graphs.guarding import guarded
from autodiff.graphs.rewriting import specialised
from tape.ir.graph import Graph
from tape.ir.symbolic_sizes import Symbol, evaluate, require
from tape.ir.types import Type, type_of
from tape.recorder.tensor import Tensor


class Contents(NamedTuple):
    """`graph` maps the inputs and then `constants` to the results and then the new values of `updated`."""

    graph: Graph
    arguments: Structure
    result: Structure
    names: Sequence[str]  # of the inputs and then the constants
    constants: Sequence[Tensor] = ()
    updated: Sequence[int] = ()  # indices into `constants`
    symbols: Sequence[Symbol] = ()
    first_backward: int | None = None  # how many ops come before the backward pass
    trusted: bool = True  # false for a file's, whose indices nothing has checked
    replaced: Sequence[int] = ()  # those of `updated` that are Variables and get new contents, as by `assign`

    @property
    def input_types(self) -> tuple[Type, ...]:
        return self.graph.input_types[: self.arguments.num_leaves]

    def at(self, types: Sequence[Type]) -> Graph:
        """The graph for arguments of these types, which may have unknown sizes of their own."""
        declared = self.input_types
        for name, wanted, given in zip(self.names, declared, types, strict=False):
            if wanted.ndim != given.ndim:
                raise ValueError(f"the graph's input {name} is {wanted}, and got {given}")
            if wanted.dtype != given.dtype:
                raise TypeError(f"the graph's input {name} is {wanted}, and got {given}. Convert it with astype.")
        pairs = [pair for a, b in zip(declared, types, strict=True) for pair in zip(a.shape, b.shape, strict=True)]
        values = solve(pairs, self.symbols)
        for name, wanted, given in zip(self.names, declared, types, strict=False):
            if tuple(evaluate(size, values) for size in wanted.shape) != given.shape:
                raise ValueError(f"the graph's input {name} is {wanted}{_where(values)}, and got {given}")
        for formula, least in [*[(symbol.size, 0) for symbol in self.symbols], *requirements(self.symbols)]:
            if not require(evaluate(formula, values) - least):
                raise ValueError(f"the graph needs {formula} >= {least}, and was called{_where(values, 'with')}")
        inputs = [type_of(b.shape, a.dtype, b.device, a.weak) for a, b in zip(declared, types, strict=True)]
        graph = self.graph
        if values or tuple(inputs) != declared:
            graph = specialised(graph, values, inputs)
        return graph if self.trusted else guarded(graph)


def _where(values: dict[Symbol, Any], word: str = "where") -> str:
    return f" {word} " + ", ".join(f"{symbol} = {value}" for symbol, value in values.items()) if values else ""
