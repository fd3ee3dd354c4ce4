from collections.abc import Sequence

from gradients.registry import Op, register_gradient
from gradients.reverse.tape import pull_back
from tape import ops
from tape.ir.graph import Graph
from tape.ops.implicit import solve_linear
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay


def _adjoint(op: Op, graph: Graph, point: Tensor, grad: Tensor, operands: Sequence[Tensor], after: Tensor) -> list:
    """Where `graph(x, *operands) = b` defines the op's result `x`: the gradient of `b`, then those of the operands."""
    function, fixed = replay(graph), [False] * len(operands)

    def transposed(v: Tensor) -> Tensor:
        return pull_back(function, [point, *operands], [True, *fixed], [v])[0]  # type: ignore[return-value]

    pulled = solve_linear(transposed, grad, after, op.attrs.get("line"))
    needs = op.needs[len(op.inputs) - len(operands) :]
    return [pulled, *pull_back(function, [op.outputs[0], *operands], [False, *needs], [-pulled])[1:]]


@register_gradient("Root")
def root(op: Op, grad: Tensor) -> list[Tensor | None]:
    (x,) = op.outputs
    return [None, *_adjoint(op, op.attrs["residual"], x, grad, op.inputs[1:], x)[1:]]


@register_gradient("KrylovSolve")
def krylov_solve(op: Op, grad: Tensor) -> list[Tensor | None]:
    _, after, *operands = op.inputs
    to_b, *to_operands = _adjoint(op, op.attrs["operator"], ops.zeros_like(grad), grad, operands, after)
    return [to_b, None, *to_operands]
