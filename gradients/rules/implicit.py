from collections.abc import Sequence

from gradients.registry import Op, register_gradient
from gradients.reverse.tape import pull_back
from tape import ops
from tape.ir.graph import Graph
from tape.ops.implicit import solve_linear, solve_with
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay


def _adjoint(op: Op, graph: Graph, point: Tensor, grad: Tensor, data: Sequence[Tensor]) -> list:
    """Where `graph(x, *operands) = b` defines the op's result `x`: the gradient of `b`, then those of the operands.

    `data` is that of the op's solver. A Krylov method needs none, and only waits for its one tensor.
    """
    first = len(op.inputs) - (graph.arity - 1)
    operands, needs = op.inputs[first:], op.needs[first:]
    function, fixed = replay(graph), [False] * len(operands)

    def transposed(v: Tensor) -> Tensor:
        return pull_back(function, [point, *operands], [True, *fixed], [v])[0]  # type: ignore[return-value]

    if "solver" in op.attrs:
        pulled = solve_with(
            op.attrs["solver"], data, transposed, grad, op.attrs["line"], not op.attrs.get("transposed")
        )
    else:
        pulled = solve_linear(transposed, grad, data[0], op.attrs.get("line"))
    to_operands = pull_back(function, [op.outputs[0], *operands], [False, *needs], [-pulled])[1:]
    return [pulled, *[None] * (first - 1), *to_operands]


@register_gradient("Root", "HostRoot")
def root(op: Op, grad: Tensor) -> list[Tensor | None]:
    (x,), data = op.outputs, op.inputs[1 : 1 + op.attrs.get("count", 0)]
    return [None, *_adjoint(op, op.attrs["residual"], x, grad, [x, *data])[1:]]


@register_gradient("KrylovSolve", "HostLinearSolve")
def linear_solve(op: Op, grad: Tensor) -> list[Tensor | None]:
    return _adjoint(op, op.attrs["operator"], ops.zeros_like(grad), grad, op.inputs[1 : 1 + op.attrs.get("count", 1)])
