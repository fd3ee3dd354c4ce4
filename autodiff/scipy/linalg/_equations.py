"""Matrix equations. The derivative of each solves a Sylvester or a Lyapunov equation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from autodiff import linalg
from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import Function, floats, solved
from autodiff.scipy.linalg._arguments import matrix
from autodiff.structured.equations import as_root
from tape import ops
from tape.errors import user_line
from tape.ops.implicit import solve_with
from tape.ops.linalg import adjoint
from tape.recorder.tensor import Tensor

__all__ = [
    "solve_continuous_are", "solve_continuous_lyapunov", "solve_discrete_are", "solve_discrete_lyapunov",
    "solve_lyapunov", "solve_sylvester",
]  # fmt: skip


def _matrices(*given: Any) -> list[Tensor]:
    results = floats(*map(matrix, given))
    if any(x.ndim > 2 for x in results):
        raise ValueError("with Tensors, a matrix equation takes single matrices. For stacks, use ad.vmap.")
    return results


@dataclass(frozen=True)
class _Solver:
    """SciPy's function of coefficients and a right side. The adjoint equation has the coefficients' adjoints."""

    function: Function

    def __call__(self, q: np.ndarray, *coefficients: np.ndarray, transposed: bool) -> np.ndarray:
        if not np.isfinite(q).all():
            return np.full_like(q, np.nan)
        return self.function(*[a.conj().T if transposed else a for a in coefficients], q)


@stands_for(scipy.linalg.solve_sylvester)
def solve_sylvester(a: Any, b: Any, q: Any) -> Tensor:
    """The `X` for which `a @ X + X @ b == q`."""
    a, b, q = _matrices(a, b, q)
    return solve_with(_Solver(scipy.linalg.solve_sylvester), [a, b], lambda x: a @ x + x @ b, q, user_line())


@stands_for(scipy.linalg.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Any, q: Any) -> Tensor:
    """The `X` for which `a @ X + X @ a.H == q`."""
    (a, q), solver = _matrices(a, q), _Solver(scipy.linalg.solve_continuous_lyapunov)
    return solve_with(solver, [a], lambda x: a @ x + x @ adjoint(a), q, user_line())


@stands_for(scipy.linalg.solve_continuous_lyapunov)
def solve_lyapunov(a: Any, q: Any) -> Tensor:
    """The older name of `solve_continuous_lyapunov`."""
    return solve_continuous_lyapunov(a, q)


@stands_for(scipy.linalg.solve_discrete_lyapunov)
def solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Tensor:
    """The `X` for which `X - a @ X @ a.H == q`."""
    (a, q), solver = _matrices(a, q), _Solver(scipy.linalg.solve_discrete_lyapunov)
    return solve_with(solver, [a], lambda x: x - a @ x @ adjoint(a), q, user_line())


@dataclass(frozen=True)
class _ClosedLoop:
    """A Riccati equation's Jacobian is the Lyapunov operator of the closed loop."""

    discrete: bool

    def __call__(self, vector: Any, x: Any, loop: Any, transposed: bool) -> list[np.ndarray]:
        solver = _Solver(
            scipy.linalg.solve_discrete_lyapunov if self.discrete else scipy.linalg.solve_continuous_lyapunov
        )
        return [solver(-vector[0] if self.discrete else vector[0], loop[0], transposed=not transposed)]


def _riccati(theirs: Function, discrete: bool) -> Function:
    @stands_for(theirs)
    def solve(a: Any, b: Any, q: Any, r: Any, s: Any = None, balanced: bool = True) -> Tensor:
        """The stabilising solution of the algebraic Riccati equation of this name."""
        a, b, q, r, *cross = inputs = _matrices(a, b, q, r, *[s] * (s is not None))

        def run(a: Any, b: Any, q: Any, r: Any, s: Any = None) -> dict[str, Any]:
            return {"x": theirs(a, b, q, r, s=s, balanced=balanced)}

        known = ops.cast(ops.asarray(solved(theirs.__name__, run, inputs, {"x": a.type})["x"]), a.dtype)
        q, r, s = (q + adjoint(q)) / 2, (r + adjoint(r)) / 2, cross[0] if cross else ops.zeros_like(b)

        def gain(x: Tensor) -> Tensor:
            weighted = adjoint(b) @ x
            return (
                linalg.solve(r + weighted @ b, weighted @ a + adjoint(s))
                if discrete
                else linalg.solve(r, weighted + adjoint(s))
            )

        def residual(x: Tensor) -> list[Tensor]:
            loop = a - b @ gain(x)
            return [q - s @ gain(x) + (adjoint(a) @ x @ loop - x if discrete else adjoint(a) @ x + x @ loop)]

        return as_root(residual, [known], None, _ClosedLoop(discrete), [a - b @ gain(known)])[0]

    return solve


solve_continuous_are = _riccati(scipy.linalg.solve_continuous_are, discrete=False)
solve_discrete_are = _riccati(scipy.linalg.solve_discrete_are, discrete=True)
