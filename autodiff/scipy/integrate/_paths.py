"""Giving the states that SciPy has found the derivatives of the exact solution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, legendre

from autodiff.dispatch.refusals import followed
from autodiff.scipy._callbacks import REAL, doubles, values, with_slopes
from autodiff.structured.equations import as_root
from backends.kernels.integrals import refuse_jumps
from tape import ops
from tape.errors import user_line
from tape.ir.schema import Signature
from tape.ops.integrals import FLOW, RUNGE_KUTTA, Stepping, switch, with_operands
from tape.recorder.record import apply, intercepting
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace

Slope = Callable[[Any, Tensor], Tensor]
STAGES, FEWEST_STEPS = 5, 32
DEGREE = 12  # the highest of any of SciPy's interpolants


def _real(y: Tensor) -> Tensor:
    return ops.concat([ops.real(y), ops.imag(y)], -1) if y.type.kind == "c" else y


class TracedPath:
    """The solution from `y0` at `t0`, for a `slope(t, y)` that can be traced."""

    def __init__(self, slope: Slope, t0: Tensor, y0: Tensor, stepping: Stepping, name: str) -> None:
        self.t0, self.start, self.size, self.is_complex = t0, _real(y0), y0.size, y0.type.kind == "c"
        self.stepping = stepping._replace(size=self.start.size)
        traced = trace(lambda t, y: [_real(slope(t, self._own(y)))], [REAL, self.start.type], name, intercepted=True)
        self.field, self.operands = with_operands(traced)

    def _own(self, y: Tensor) -> Tensor:
        return ops.complex_(y[..., : self.size], y[..., self.size :]) if self.is_complex else ops.copy(y)

    def slope(self, t: Tensor, y: Tensor) -> Tensor:
        return self._own(replay(self.field)(t, _real(y), *self.operands)[0])

    def _attrs(self) -> dict[str, Any]:
        return {"field": self.field, "stepping": self.stepping, "line": user_line()}

    def integrate(self, end: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """The states, by an explicit method that can be compiled, and the number of evaluations."""
        return apply(RUNGE_KUTTA, self.start, self.t0, end, times, *self.operands, **self._attrs())

    def at(self, times: Tensor, known: Tensor) -> Tensor:
        """`known`, which has a row for each time, with its derivatives."""
        if not known.size:
            return known
        inputs = _real(ops.stop_gradient(known)), self.start, self.t0, times, *self.operands
        return self._own(apply(FLOW, *inputs, **self._attrs()))


def refuse_moving_jumps(f: Callable[[float], Any], mesh: Sequence[float]) -> None:
    """For a function that cannot be traced, what the op NoJumps does for one that can."""

    def probe(t: float) -> list[np.ndarray]:
        switches = [ops.zeros(0)]

        def noting(signature: Signature, inputs: Sequence[Tensor], record: Callable[..., Any]) -> Any:
            result = record(signature, inputs)
            if (
                signature.items is None
                and (found := switch(signature, inputs, result)) is not None
                and followed(*inputs)
            ):
                switches.append(found)
            return result

        with intercepting(noting):
            value = f(t)
        return [np.ravel(values(value)), ops.concat(switches).numpy()]

    refuse_jumps(probe, mesh)


class FixedPath:
    """A solution that depends on nothing that was being differentiated. `dense` is SciPy's interpolant, if any."""

    def __init__(self, dense: Any) -> None:
        self.dense = dense

    def at(self, times: Tensor, known: Tensor) -> Tensor:
        if not followed(times):
            return known
        # Within a step the interpolant is a polynomial, so it is the one through enough of its values.
        steps = _step_of(self.dense.ts, times.numpy())
        start, length = self.dense.ts[steps], np.diff(self.dense.ts)[steps]
        nodes = (1 + chebyshev.chebpts1(DEGREE + 1)) / 2
        samples = self.dense((start + length * nodes[:, None]).ravel()).T.reshape(DEGREE + 1, *known.shape)
        terms = np.tensordot(np.linalg.inv(chebyshev.chebvander(2 * nodes - 1, DEGREE)), samples, 1)
        x, last, before = (2 * (times - start) / length - 1)[:, None], 0, 0
        for term in terms[:0:-1]:  # Clenshaw's recurrence
            last, before = term + 2 * x * last - before, last
        return with_slopes(known, x * last - before)


def _step_of(mesh: np.ndarray, times: np.ndarray) -> np.ndarray:
    sign = 1 if mesh[-1] >= mesh[0] else -1
    return np.clip(np.searchsorted(sign * mesh, sign * times) - 1, 0, len(mesh) - 2)


def untraced_path(fun: Slope, slope: Slope, t0: Tensor, y0: Tensor, dense: Any, *others: Any) -> Any:
    """The path for a right-hand side that needs values. `fun` is the user's, and `slope` its form for Tensors."""
    if not (followed(t0, y0, *others) or any(followed(fun(t, dense(t))) for t in dense.ts.tolist())):
        refuse_moving_jumps(lambda t: fun(t, dense(t)), dense.ts)
        return FixedPath(dense)
    path = SteppedPath(slope, t0, y0, dense)
    zero = path.states[-1] - ops.stop_gradient(path.states[-1])  # a tape follows it if it follows the solution
    refuse_moving_jumps(lambda t: slope(t, dense(t) + zero), dense.ts)
    return path


@functools.cache
def _radau() -> tuple[np.ndarray, np.ndarray]:
    """The nodes and the matrix of Radau collocation, which is stable on stiff equations and of order 2 * STAGES - 1."""
    nodes = (legendre.legroots([*[0] * (STAGES - 1), -1, 1]).real + 1) / 2
    powers = np.arange(1, STAGES + 1)
    return np.append(nodes[:-1], 1), (nodes[:, None] ** powers / powers) @ np.linalg.inv(nodes[:, None] ** (powers - 1))


class SteppedPath:
    """The same for a slope that needs values, as to branch on them. It is run again along SciPy's steps, on the tape.

    Each step is differentiated as the root of its collocation equations. `dense` is SciPy's interpolant.
    """

    def __init__(self, slope: Slope, t0: Tensor, y0: Tensor, dense: Any) -> None:
        self.slope, self.dense, self.t0 = slope, dense, t0
        # At rest SciPy takes steps that are too long for the derivatives.
        pairs = zip(dense.ts[:-1], dense.ts[1:], strict=True)
        longest = (dense.t_max - dense.t_min) / FEWEST_STEPS or 1
        parts = [np.linspace(a, b, 2 + int(abs(b - a) / longest))[1:] for a, b in pairs]
        self.mesh = np.concatenate([dense.ts[:1], *parts])
        self.states = [y0]
        for index, t in enumerate(self.mesh[1:-1].tolist()):
            self.states.append(self._step(index, t))

    def _step(self, index: int, end: Any) -> Tensor:
        start, y = self.t0 if index == 0 else self.mesh[index].item(), self.states[index]
        start, end = (t if followed(t) else float(values(t)) for t in (start, end))  # `math.sin(t)` loses nothing
        (nodes, matrix), h = _radau(), end - start
        times = [start + h * node for node in nodes.tolist()]

        def equations(stages: Tensor) -> list[Tensor]:
            slopes = ops.stack([self.slope(t, ops.copy(row)) for t, row in zip(times, stages, strict=True)])
            return [stages - y - h * (matrix @ slopes)]

        return as_root(equations, [doubles(self.dense(values(times)).T)])[0][-1]

    def at(self, times: Tensor, known: Tensor) -> Tensor:
        if not known.size:
            return known
        pairs = zip(_step_of(self.mesh, times.numpy()).tolist(), times, strict=True)
        return with_slopes(known, ops.stack([self._step(index, t) for index, t in pairs]))
