"""A graph of light ops as a generated Python function, which calls each kernel for a fifth of a plan's overhead.

That saves 7 to 12% of a whole gradient on the workloads that are too small for XLA (`tiny`, `mlp_small`, `tree`).
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from backends.numpy.plan import Write, bound_kernel
from backends.registry import Bound
from tape.ir.graph import Graph
from tape.recorder.tracing import CONSTANT

MAX_WRITE, MAX_RESULT = 1 << 15, 1 << 18  # bytes. On larger arrays, a plan gains more by reusing buffers.


def suits_codegen(graph: Graph) -> bool:
    """Whether a program would run faster as a generated function than as a plan."""
    return all(op.light and op.nbytes <= (MAX_WRITE if op.schema.writes else MAX_RESULT) for op, *_ in graph.body)


def generate_function(graph: Graph, kernels: Mapping[int, Bound]) -> Callable[..., list[Any]]:
    """From a graph's inputs to its outputs. `kernels` take the place of some nodes' own, or convert inputs.

    The text holds nothing but numbered names, so graphs that are wired alike share their code.
    """
    nodes = graph.nodes
    uses = Counter([*graph.outputs, *[operand for node in nodes for operand in node[1:]]])
    left = uses.copy()
    names = [f"x{position}" for position in range(graph.arity)]
    lines = [f"x{position} = k{position}(x{position})" for position in kernels if position < graph.arity]
    table: dict[str, Any] = {f"k{position}": kernel for position, kernel in kernels.items()}
    free: list[str] = []  # a name is used again once its value is dead, which frees that
    owned: set[int] = set()  # copies that only one op will see
    for position, (op, *operands) in enumerate(graph.body, graph.arity):
        kernel = kernels.get(position) or bound_kernel(op)
        if op.schema is CONSTANT:
            names.append(f"k{position}")
            table[f"k{position}"] = kernel()
            continue
        if type(kernel) is Write:
            kernel = kernel.in_place if operands[0] in owned else kernel.on_copy
            owned.update([position] * (uses[position] == 1))
        left.subtract(operands)
        free += [names[p] for p in dict.fromkeys(operands) if not left[p] and nodes[p][0].schema is not CONSTANT]
        names.append(free.pop() if free else f"x{position}")
        table[f"k{position}"] = kernel
        lines.append(f"{names[position]} = k{position}({', '.join([names[p] for p in operands])})")
    lines.append(f"return [{', '.join([names[position] for position in graph.outputs])}]")
    code = _code(f"def run({', '.join(names[: graph.arity])}):\n " + "\n ".join(lines))
    return FunctionType(code.replace(), table)  # a copy, since Python tunes each code object to one table


@functools.lru_cache(maxsize=256)
def _code(text: str) -> CodeType:
    return compile(text, __file__, "exec").co_consts[0]
